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
