//! Dense matmuls: rounding each input once, and sharing one parallel region.

use std::ops::Range;
use std::sync::Arc;

use coli_kernels::{Activations, Matrix, Rows, Throttled};
use smallvec::SmallVec;

use super::Cpu;
use crate::offload::Offload;
use crate::tensor::Tensor;
use crate::weights::Weight;

impl Cpu {
    /// Hands every dense matmul to `offload`, if there is one.
    pub fn with_offload(self, offload: Option<Arc<dyn Offload>>) -> Self {
        Self { offload, ..self }
    }

    /// The products with some runs of a weight's rows, each of which must start a panel.
    pub fn matmul_rows(&self, weight: &Weight, runs: &[Range<usize>], x: &Tensor) -> Vec<Rows> {
        let x = Activations::new(&self.threads, &x.rows, weight.format.input_form(self.exact));
        let part = |run: &Range<usize>| (weight.matrix().slice(run.start, run.len()), &x);
        let products: Vec<_> = runs.iter().map(part).collect();
        let _throttled = self.charge(products.iter().map(|(part, _)| part.bytes().len()).sum());
        Matrix::matmul_all(&self.threads, &products)
    }

    /// Counts weights that an operation multiplies by itself, and holds it to the compute limit.
    pub(super) fn charge(&self, weight_bytes: usize) -> Option<Throttled<'_>> {
        self.offload.iter().for_each(|offload| offload.count_local(weight_bytes));
        self.threads.throttle(weight_bytes)
    }
}

pub(super) fn run<'a>(
    cpu: &Cpu,
    products: impl Iterator<Item = (&'a Weight, &'a Tensor)>,
) -> Vec<Tensor> {
    let mut rounded = SmallVec::<[(&Tensor, Activations); 4]>::new();
    let mut matrices = SmallVec::<[_; 8]>::new();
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
    let products: SmallVec<[_; 8]> =
        matrices.into_iter().map(|(matrix, input)| (matrix, &rounded[input].1)).collect();
    let outputs = match &cpu.offload {
        Some(offload) => offload.matmul_all(&products),
        None => Matrix::matmul_all_throttled(&cpu.threads, &products),
    };
    outputs.into_iter().map(Tensor::from).collect()
}
