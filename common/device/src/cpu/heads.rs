//! A matmul for each head, straight from and into the rows that hold all heads.

use coli_kernels::simd::{Tile, TilePart};
use coli_kernels::{Matrix, Product, Rows, vector};

use super::Cpu;
use crate::weights::Weight;

/// The width of a result for inputs of `width`. What a matrix does not take of its head is kept.
fn output_width(weights: &[Weight], width: usize) -> usize {
    width + weights.len() * weights[0].rows - weights.len() * weights[0].cols
}

/// `input` has whole rows of `width`.
pub(super) fn matmul(cpu: &Cpu, weights: &[Weight], input: &[f32], width: usize) -> Rows {
    let mut output =
        Rows::zeros_on(&cpu.threads, input.len() / width, output_width(weights, width));
    matmul_into(cpu, weights, input, width, output.values_mut());
    output
}

pub(super) fn matmul_into(
    cpu: &Cpu,
    weights: &[Weight],
    input: &[f32],
    width: usize,
    out: &mut [f32],
) {
    let (heads, &Weight { rows: made, cols: taken, format, .. }) = (weights.len(), &weights[0]);
    let (head_dim, out_width) = (width / heads, output_width(weights, width));
    let _throttled = cpu.charge(heads * format.matrix_bytes(made, taken));
    // Each head of each token is one row of this.
    let own = |row: usize| &input[row * head_dim..][..head_dim];

    let mut rest = Tile::new(out, out_width);
    let products = weights.iter().enumerate().map(|(head, weight)| {
        let out = rest.take_cols(out_width / heads).take_cols(made);
        Product { key: head, matrix: weight.matrix(), out }
    });
    Matrix::for_each_part(&cpu.threads, products, |head, matrix, part| {
        let TilePart { first_row, tile: mut out, .. } = part;
        let rows = (first_row..first_row + out.rows()).map(|token| own(token * heads + head));
        for (token, sums) in matrix.sums_of(rows, cpu.exact).chunks_exact(out.cols()).enumerate() {
            vector::flush_into(sums, out.row(token));
        }
    });
    if taken < head_dim {
        cpu.threads.for_each(out.chunks_mut(out_width).enumerate(), |(token, out)| {
            for (row, out) in (token * heads..).zip(out.chunks_mut(out_width / heads)) {
                out[made..].copy_from_slice(&own(row)[taken..]);
            }
        });
    }
}
