use std::ops::Range;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::Matrix;
use crate::format::encoding::tests::{StoredMatrix, encodings, floats, read_row};
use crate::format::{Encoding, Format, rotate};
use crate::simd::Kernel;
use crate::{Activations, Precision, Recorded, Rows, ThreadPool};

/// Runs a whole matmul as one task.
pub fn matmul(kernel: Kernel, matrix: Matrix, input: &Activations, tokens: Range<usize>) -> Rows {
    let mut out = Rows::zeros(tokens.len(), matrix.rows());
    matrix.matmul(kernel, input, tokens, &mut out.tile());
    out
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Compares with the naive matmul in f64, allowing what rounding the input and the sum can cost.
pub fn assert_near_f64(stored: &StoredMatrix, input: &Rows, precision: Precision, result: &Rows) {
    let largest = |input: &[f32]| f64::from(input.iter().fold(0.0_f32, |max, x| max.max(x.abs())));
    let input_error = match precision {
        Precision::F32 => 0.0,
        Precision::Bf16 => 1.0 / 256.0,
        Precision::Int8 { .. } => 1.0 / 254.0,
    };
    let sum_error = f64::from(f32::EPSILON) * (stored.cols + 4) as f64;
    let errors: Vec<f64> =
        input.iter().map(|row| largest(row) * (input_error + sum_error)).collect();
    for row in 0..stored.rows {
        let weights = stored.reference_row(row);
        let norm: f64 = weights.iter().map(|w| w.abs()).sum();
        for (token, input) in input.iter().enumerate() {
            let exact: f64 = weights.iter().zip(input).map(|(w, &x)| w * f64::from(x)).sum();
            let error = (f64::from(result[token][row]) - exact).abs();
            assert!(error <= norm * errors[token], "{} row {row}", stored.encoding);
        }
    }
}

#[test]
fn a_matmul_cut_into_tasks_follows_f64_and_has_the_same_bits_on_any_number_of_threads() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let pools = [1, 5, 128].map(ThreadPool::new);
    // Unlike the last of those, this one has all of its threads on a small machine too.
    let crowd = ThreadPool::on(&coli_host::Topology::uniform(128), 128);
    for encoding in encodings() {
        // Narrow codes need more rows to be worth several tasks.
        let rows = if encoding.format().bits() < 2 { 200 } else { 70 };
        let stored = StoredMatrix::random(&mut rng, encoding, rows, 2100, None);
        let panels = stored.panels();
        let matrix = stored.view(&panels);
        let form = matrix.format().input_form(false);
        for tokens in [1, 63] {
            let input = Rows::from_values(stored.cols, floats(&mut rng, tokens * stored.cols));
            let rounded = Activations::new(&pools[0], &input, form);
            let (_, trace) = crowd
                .record(Recorded::AllTasks, || Matrix::matmul_all(&crowd, &[(matrix, &rounded)]));
            assert!(trace.regions[0].tasks.len() > if tokens == 1 { 1 } else { 5 });

            let whole = matmul(Kernel::selected(), matrix, &rounded, 0..tokens);
            let mut seen = input.clone();
            seen.iter_mut().filter(|_| form.rotated).for_each(rotate);
            assert_near_f64(&stored, &seen, form.precision, &whole);
            for pool in pools.iter().chain([&crowd]) {
                let rounded = Activations::new(pool, &input, form);
                let head = matrix.slice(0, 20);
                let results = Matrix::matmul_all(pool, &[(head, &rounded), (matrix, &rounded)]);
                assert!(results[0].iter().map(bits).eq(whole.iter().map(|row| bits(&row[..20]))));
                assert_eq!(bits(results[1].values()), bits(whole.values()), "{encoding}, {pool}");
            }
        }
    }
}

#[test]
fn quantised_weights_beat_plain_rounding() {
    let (rows, cols) = (20, 640);
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    let stored = StoredMatrix::random(&mut rng, Encoding::F32, rows, cols, None);
    let panels = stored.panels();
    let weights: Vec<f32> = bytemuck::pod_collect_to_vec(&stored.weights);
    for (format, reach, allowance) in [(Format::INT4, 7.0, 0.85), (Format::INT8, 127.0, 1.03)] {
        let mut quantised = vec![0; format.matrix_bytes(rows, cols)];
        stored.view(&panels).convert_into(format, &mut quantised);
        let matrix = Matrix::new(format, rows, cols, &quantised);
        let decoded = (0..rows).flat_map(|row| read_row(matrix, row));
        let ours: f32 = weights.iter().zip(decoded).map(|(a, b)| (a - b).powi(2)).sum();
        let plain = weights.chunks(64).flat_map(|group| {
            let step = group.iter().fold(0.0_f32, |max, w| max.max(w.abs())) / reach;
            group.iter().map(move |w| (w - (w / step).round() * step).powi(2))
        });
        assert!(ours < allowance * plain.sum::<f32>(), "{format}");
    }
}

#[test]
fn transposing_swaps_rows_and_columns() {
    let (rows, cols, encoding) = (21, 70, Encoding::Colibri { bits: 4, group: 64 });
    let stored =
        StoredMatrix::random(&mut ChaCha8Rng::seed_from_u64(4), encoding, rows, cols, None);
    let mut swapped = vec![0; Format::F32.matrix_bytes(cols, rows)];
    stored.view(&stored.panels()).transpose_into(Format::F32, &mut swapped);
    for col in 0..cols {
        let expected: Vec<_> = (0..rows).map(|row| stored.reference_row(row)[col] as f32).collect();
        assert_eq!(read_row(Matrix::new(Format::F32, cols, rows, &swapped), col), expected);
    }
}
