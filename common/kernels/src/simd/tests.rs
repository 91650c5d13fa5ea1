//! A kernel set is tested by being listed in `Kernel::supported`.

use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Kernel, Lanes};
use crate::format::encoding::tests::{StoredMatrix, encoded, encodings, floats};
use crate::format::{BlockScale, Element, Encoding, Format, PANEL};
use crate::matrix::tests::{assert_near_f64, bits, matmul};
use crate::{Activations, Precision, Rows, ThreadPool};

proptest! {
    #![proptest_config(coli_testkit::seeded(600))]

    #[test]
    fn every_kernel_gives_the_scalar_bits_in_any_batch(
        encoding in prop::sample::select(encodings()),
        (rows, cols, tokens) in (1..90_usize, 1..330_usize, 1..15_usize),
        fill in prop::option::weighted(0.3, prop::sample::select(vec![0x00, 0x77, 0x7f, 0x80, 0xff])),
        exact in prop::bool::weighted(0.15),
        seed: u64,
    ) {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let stored = StoredMatrix::random(&mut rng, encoding, rows, cols, fill);
        let panels = stored.panels();
        let matrix = stored.view(&panels);
        let mut input = Rows::from_values(stored.cols, floats(&mut rng, tokens * stored.cols));
        input[0].fill(if seed.is_multiple_of(2) { 3.0 } else { -3.0 });
        // Rotation would undo the extreme first row.
        let form = crate::Form { rotated: false, ..matrix.format().input_form(exact) };
        let rounded = Activations::new(&ThreadPool::new(1), &input, form);

        let reference = matmul(Kernel::SCALAR, matrix, &rounded, 0..tokens);
        assert_near_f64(&stored, &input, form.precision, &reference);
        for kernel in Kernel::testable() {
            let batch = matmul(kernel, matrix, &rounded, 0..tokens);
            prop_assert_eq!(bits(batch.values()), bits(reference.values()));
            let alone = matmul(kernel, matrix, &rounded, tokens - 1..tokens);
            prop_assert_eq!(bits(alone.values()), bits(&reference[tokens - 1]));
        }
    }
}

/// Longer than a decoded stretch and than the tokens that share one, in each block that it can meet.
#[test]
fn every_kernel_gives_the_scalar_bits_in_shorter_blocks_and_long_batches() {
    let mut rng = ChaCha8Rng::seed_from_u64(6);
    for encoding in encodings() {
        let Precision::Int8 { block: own } = encoding.format().input_form(false).precision else {
            continue;
        };
        let stored = StoredMatrix::random(&mut rng, encoding, 33, 600, None);
        let panels = stored.panels();
        for block in [16, 32, 64].into_iter().filter(|&block| block <= own) {
            let tokens = if block == own && rng.random_bool(0.2) { 130 } else { 6 };
            let input = Rows::from_values(stored.cols, floats(&mut rng, tokens * stored.cols));
            let form = crate::Form { precision: Precision::Int8 { block }, rotated: false };
            let rounded = Activations::new(&ThreadPool::new(1), &input, form);
            let run = |kernel| matmul(kernel, stored.view(&panels), &rounded, 0..tokens);
            let reference = run(Kernel::SCALAR);
            assert_near_f64(&stored, &input, form.precision, &reference);
            for kernel in Kernel::testable() {
                assert_eq!(
                    bits(run(kernel).values()),
                    bits(reference.values()),
                    "{encoding}, {kernel:?}"
                );
            }
        }
    }
}

/// One way of widening FP8 scales the inputs up, and must notice when that overflows.
#[test]
fn fp8_weights_keep_their_bits_with_huge_and_tiny_inputs() {
    let mut rng = ChaCha8Rng::seed_from_u64(7);
    let stored = StoredMatrix::random(&mut rng, Encoding::Fp8(BlockScale::F32), 70, 200, None);
    let panels = stored.panels();
    for (tokens, size) in [(1, 6e4), (1, 7e4), (2, -1e20), (2, 1e-30), (1, 1e-42)] {
        let mut input = Rows::from_values(200, floats(&mut rng, tokens * 200));
        input[tokens - 1][130..140].fill(size);
        let rounded = Activations::new(&ThreadPool::new(1), &input, Format::Fp8.input_form(true));
        let run = |kernel| bits(matmul(kernel, stored.view(&panels), &rounded, 0..tokens).values());
        assert!(Kernel::testable().into_iter().all(|kernel| run(kernel) == run(Kernel::SCALAR)));
    }
}

/// Attention reads values with the groups of one step side by side, unlike any panel.
#[test]
fn accumulate_follows_f64_at_the_strides_of_the_kv_cache() {
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    let (depth, groups, start) = (67, 7, 3);
    let width = groups * PANEL;
    for element in [Element::F32, Element::F16, Element::Bf16] {
        let mut values = floats(&mut rng, depth * width);
        let bytes = &encoded(element, &values);
        element.decode(bytes, &mut values);
        let (depth_stride, group_stride) = (width * element.bytes(), PANEL * element.bytes());
        let lanes =
            Lanes { element, bytes, depth, groups, depth_stride, group_stride, prefetch: 0 };
        for tokens in 1..=13 {
            let inputs =
                Rows::from_values(start + depth, floats(&mut rng, tokens * (start + depth)));
            let before = Rows::from_values(width, floats(&mut rng, tokens * width));
            let run = |kernel: Kernel| {
                let mut out = before.clone();
                kernel.accumulate(
                    &lanes,
                    &inputs.iter().collect::<Vec<_>>(),
                    start,
                    &mut out.tile(),
                );
                out
            };
            let scalar = run(Kernel::SCALAR);
            for (index, &ours) in scalar.values().iter().enumerate() {
                let (token, lane) = (index / width, index % width);
                let term =
                    |k| f64::from(inputs[token][start + k]) * f64::from(values[k * width + lane]);
                let terms = (0..depth).map(term).chain([f64::from(before[token][lane])]);
                let bound = terms.clone().map(f64::abs).sum::<f64>()
                    * depth as f64
                    * f64::from(f32::EPSILON);
                assert!((f64::from(ours) - terms.sum::<f64>()).abs() <= bound);
            }
            for kernel in Kernel::testable() {
                assert_eq!(bits(run(kernel).values()), bits(scalar.values()), "{kernel:?}");
            }
        }
    }
}

#[test]
fn every_kernel_set_has_its_own_name_and_a_tiling_that_fits() {
    let kernels = Kernel::testable();
    for (index, kernel) in kernels.iter().enumerate() {
        let tiling = kernel.tiling();
        assert!(!kernels[..index].contains(kernel) && tiling.tokens > 0);
        assert!(tiling.float_streams > 0 && tiling.integer_streams > 0);
    }
}
