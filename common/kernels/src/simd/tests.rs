//! One test covers every kernel: it is tested by being listed in `Kernel::supported`.

use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Kernel;
use crate::format::{BlockScale, Element, Encoding, Format, Source};
use crate::{Activations, Form, Matrix, Precision, Rows, ThreadPool};

fn floats(rng: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0) * rng.random_range(0.0..2.0)).collect()
}

fn encoded(element: Element, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * element.bytes()];
    element.encode(values, &mut bytes);
    bytes
}

/// `fill` gives every code one extreme byte, which would expose a sum that overflows.
fn random_panels(
    rng: &mut ChaCha8Rng,
    encoding: Encoding,
    rows: usize,
    cols: usize,
    fill: Option<u8>,
) -> Vec<u8> {
    let mut weights = match (encoding, encoding.format().element()) {
        (Encoding::Packed(format), _) => {
            let source = random_panels(rng, Encoding::F32, rows, cols, None);
            let mut panels = vec![0; format.matrix_bytes(rows, cols)];
            Matrix::new(Format::F32, rows, cols, &source).convert_into(format, &mut panels);
            return panels;
        }
        (_, Some(element)) if element != Element::Fp8 => {
            encoded(element, &floats(rng, rows * cols))
        }
        _ => (0..rows * encoding.row_bytes(cols))
            .map(|_| fill.unwrap_or_else(|| rng.random()))
            .collect(),
    };
    if encoding == Encoding::E8 {
        weights.chunks_mut(98).for_each(|block| block[97] = 0x2c);
    }
    let scale_bytes = rows * encoding.scale_row_bytes(cols);
    let scales = match encoding {
        Encoding::Mxfp4 | Encoding::Nvfp4 => {
            (0..scale_bytes).map(|_| rng.random_range(112..127)).collect()
        }
        _ => encoded(Element::F32, &floats(rng, scale_bytes / 4)),
    };
    let mut panels = vec![0; encoding.format().matrix_bytes(rows, cols)];
    Source {
        encoding,
        rows,
        cols,
        step: 1,
        scale_phase: 0,
        weights: &weights,
        scales: &scales,
        factor: 0.01,
    }
    .pack(&mut panels);
    panels
}

fn encodings() -> Vec<Encoding> {
    let colibri = [(8, 0), (4, 0), (4, 16), (4, 48), (4, 64), (4, 96), (4, 128), (3, 64), (2, 0)];
    let others = [
        Encoding::F32,
        Encoding::F16,
        Encoding::Bf16,
        Encoding::Fp8(BlockScale::F32),
        Encoding::Mxfp4,
        Encoding::Nvfp4,
        Encoding::E8,
    ];
    let ours = [Format::INT4, Format::INT8].map(Encoding::Packed);
    colibri
        .map(|(bits, group)| Encoding::Colibri { bits, group })
        .into_iter()
        .chain(others)
        .chain(ours)
        .collect()
}

fn product(
    kernel: Kernel,
    matrix: Matrix,
    input: &Activations,
    tokens: std::ops::Range<usize>,
) -> Rows {
    let mut out = Rows::zeros(tokens.len(), matrix.rows());
    matrix.multiply(kernel, input, tokens, &mut out.tile());
    out
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Compares with the sum in f64, allowing what rounding the input and the sum can cost.
fn assert_near_reference(matrix: Matrix, input: &Rows, precision: Precision, result: &Rows) {
    let mut weights = vec![0.0; matrix.cols()];
    for row in 0..matrix.rows() {
        matrix.read_row(row, &mut weights);
        for (input, result) in input.iter().zip(result.iter()) {
            let largest = f64::from(input.iter().fold(0.0_f32, |max, x| max.max(x.abs())));
            let input_error = match precision {
                Precision::F32 => 0.0,
                Precision::Bf16 => largest / 256.0,
                Precision::Int8 { .. } => largest / 254.0,
            };
            let sum_error = largest * f64::from(f32::EPSILON) * (matrix.cols() + 4) as f64;
            let bound =
                weights.iter().map(|w| f64::from(w.abs())).sum::<f64>() * (input_error + sum_error);
            let exact: f64 =
                weights.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            assert!(
                (f64::from(result[row]) - exact).abs() <= bound,
                "{} row {row}",
                matrix.format()
            );
        }
    }
}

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
        let cols = (cols..).find(|&cols| encoding.is_valid(cols)).unwrap();
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let panels = random_panels(&mut rng, encoding, rows, cols, fill);
        let matrix = Matrix::new(encoding.format(), rows, cols, &panels);
        let mut input = Rows::from_values(cols, floats(&mut rng, tokens * cols));
        input[0].fill(if seed.is_multiple_of(2) { 3.0 } else { -3.0 });
        let form = Form { rotated: false, ..matrix.format().input_form(exact) };
        let rounded = Activations::new(&ThreadPool::new(1), &input, form);

        let reference = product(Kernel::supported()[0], matrix, &rounded, 0..tokens);
        assert_near_reference(matrix, &input, form.precision, &reference);
        for kernel in Kernel::supported() {
            prop_assert_eq!(bits(product(kernel, matrix, &rounded, 0..tokens).values()), bits(reference.values()));
            prop_assert_eq!(bits(product(kernel, matrix, &rounded, tokens - 1..tokens).values()), bits(&reference[tokens - 1]));
        }
    }
}

#[test]
fn threads_change_no_bit() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let (rows, cols) = (333, 1100);
    let input = Rows::from_values(cols, floats(&mut rng, 170 * cols));
    for encoding in [Encoding::Bf16, Encoding::Packed(Format::INT4)] {
        let panels = random_panels(&mut rng, encoding, rows, cols, None);
        let matrix = Matrix::new(encoding.format(), rows, cols, &panels);
        let round = |thread_pool: &ThreadPool| {
            Activations::new(thread_pool, &input, matrix.format().input_form(false))
        };
        let alone =
            product(Kernel::selected(), matrix, &round(&ThreadPool::new(1)), 0..input.len());
        for thread_pool in [1, 2, 5].map(ThreadPool::new) {
            assert_eq!(
                bits(
                    Matrix::multiply_all(&thread_pool, &[(matrix, &round(&thread_pool))])[0]
                        .values()
                ),
                bits(alone.values())
            );
        }
    }
}

#[test]
fn quantised_weights_beat_plain_rounding() {
    let (rows, cols) = (20, 640);
    let weights = floats(&mut ChaCha8Rng::seed_from_u64(3), rows * cols);
    let mut panels = vec![0; Format::F32.matrix_bytes(rows, cols)];
    let bytes = bytemuck::cast_slice(&weights);
    Source {
        encoding: Encoding::F32,
        rows,
        cols,
        step: 1,
        scale_phase: 0,
        weights: bytes,
        scales: &[],
        factor: 1.0,
    }
    .pack(&mut panels);
    for (format, reach, allowance) in [(Format::INT4, 7.0, 0.85), (Format::INT8, 127.0, 1.03)] {
        let mut quantised = vec![0; format.matrix_bytes(rows, cols)];
        Matrix::new(Format::F32, rows, cols, &panels).convert_into(format, &mut quantised);
        let mut decoded = Rows::zeros(rows, cols);
        (0..rows).for_each(|row| {
            Matrix::new(format, rows, cols, &quantised).read_row(row, &mut decoded[row])
        });
        let ours: f32 = weights.iter().zip(decoded.values()).map(|(a, b)| (a - b).powi(2)).sum();
        let plain = weights.chunks(64).flat_map(|group| {
            let step = group.iter().fold(0.0_f32, |max, w| max.max(w.abs())) / reach;
            group.iter().map(move |w| (w - (w / step).round() * step).powi(2))
        });
        assert!(ours < allowance * plain.sum::<f32>(), "{format}");
    }
}

#[test]
fn transposing_swaps_rows_and_columns() {
    let (rows, cols) = (21, 70);
    let panels = random_panels(
        &mut ChaCha8Rng::seed_from_u64(4),
        Encoding::Colibri { bits: 4, group: 64 },
        rows,
        cols,
        None,
    );
    let matrix =
        Matrix::new(Encoding::Colibri { bits: 4, group: 64 }.format(), rows, cols, &panels);
    let mut swapped = vec![0; Format::F32.matrix_bytes(cols, rows)];
    matrix.transpose_into(Format::F32, &mut swapped);
    let (mut row, mut column) = (vec![0.0; cols], vec![0.0; rows]);
    for (r, c) in [(0, 0), (20, 69), (17, 3), (2, 64)] {
        matrix.read_row(r, &mut row);
        Matrix::new(Format::F32, cols, rows, &swapped).read_row(c, &mut column);
        assert_eq!(row[c], column[r]);
    }
}
