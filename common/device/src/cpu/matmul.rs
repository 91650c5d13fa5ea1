//! Dense matmuls: rounding each input once, and sharing one parallel region.

use coli_kernels::{Activations, Matrix};

use super::Cpu;
use crate::tensor::Tensor;
use crate::weights::Weight;

pub(super) fn run<'a>(
    cpu: &Cpu,
    products: impl Iterator<Item = (&'a Weight, &'a Tensor)>,
) -> Vec<Tensor> {
    let mut rounded: Vec<(&Tensor, Activations)> = Vec::new();
    let mut matrices = Vec::new();
    for (weight, input) in products {
        let form = weight.format.input_form(cpu.exact);
        let known = rounded
            .iter()
            .position(|(tensor, done)| std::ptr::eq(*tensor, input) && done.form() == form);
        matrices.push((weight.matrix(), known.unwrap_or(rounded.len())));
        if known.is_none() {
            rounded.push((input, Activations::new(&cpu.threads, &input.rows, form)));
        }
    }
    let products: Vec<_> =
        matrices.into_iter().map(|(matrix, input)| (matrix, &rounded[input].1)).collect();
    Matrix::matmul_all(&cpu.threads, &products).into_iter().map(Tensor::from).collect()
}

pub(super) fn by_head(cpu: &Cpu, weights: &[Weight], input: &Tensor) -> Tensor {
    let (head_dim, Weight { rows: made, cols: taken, .. }) =
        (input.width() / weights.len(), &weights[0]);
    let starts = (0..input.width()).step_by(head_dim);
    let heads: Vec<_> =
        starts.map(|start| Tensor::from(input.rows.columns(start..start + taken))).collect();
    let products = run(cpu, weights.iter().zip(&heads));
    drop(heads);
    let out_dim = made + head_dim - taken;
    cpu.fill(input.rows.len(), weights.len() * out_dim, |row, out| {
        let heads = input.rows[row].chunks(head_dim).zip(&products);
        for (out, (head, product)) in out.chunks_mut(out_dim).zip(heads) {
            out[..*made].copy_from_slice(&product.rows[row]);
            out[*made..].copy_from_slice(&head[*taken..]);
        }
    })
}
