//! A family's handles to its dense weights. They are made first and filled later, all at once, so
//! that describing a model reads no weight.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use coli_checkpoint::{Checkpoint, Tensor};
use coli_host::Buffer;
use coli_kernels::format::Format;
use coli_kernels::{Activations, Matrix, Rows};

use super::Compute;

/// One allocation for all dense weights, so that they get huge pages.
pub(super) type Memory = Arc<OnceLock<Buffer>>;

#[derive(Clone)]
pub(super) struct Place {
    pub memory: Memory,
    pub range: Range<usize>,
}

impl Place {
    fn bytes(&self) -> &[u8] {
        &self.memory.get().expect("the engine loads weights before any step")[self.range.clone()]
    }
}

/// A dense matrix.
#[derive(Clone)]
pub struct Linear {
    pub(super) place: Place,
    pub(super) format: Format,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl Linear {
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.format, self.rows, self.cols, self.place.bytes())
    }

    pub fn forward(&self, compute: Compute, input: &Rows) -> Rows {
        let [output] = Self::forward_all(compute, [self], input);
        output
    }

    /// Several matrices on one input: it is rounded once, and they share a parallel region.
    pub fn forward_all<const N: usize>(
        compute: Compute,
        linears: [&Self; N],
        input: &Rows,
    ) -> [Rows; N] {
        let mut outputs =
            Self::forward_each(compute, linears.map(|linear| (linear, input))).into_iter();
        std::array::from_fn(|_| outputs.next().unwrap_or_default())
    }

    /// Each matrix on its own input, in one parallel region.
    pub fn forward_each<'a>(
        compute: Compute,
        products: impl IntoIterator<Item = (&'a Self, &'a Rows)>,
    ) -> Vec<Rows> {
        let mut rounded: Vec<(&Rows, Activations)> = Vec::new();
        let mut matrices = Vec::new();
        for (linear, input) in products {
            let form = linear.format.input_form(compute.exact);
            let known = rounded
                .iter()
                .position(|(rows, done)| std::ptr::eq(*rows, input) && done.form() == form);
            matrices.push((linear.matrix(), known.unwrap_or(rounded.len())));
            if known.is_none() {
                rounded.push((input, Activations::new(compute.thread_pool, input, form)));
            }
        }
        let products: Vec<_> =
            matrices.into_iter().map(|(matrix, input)| (matrix, &rounded[input].1)).collect();
        Matrix::multiply_all(compute.thread_pool, &products)
    }

    /// Each token's row of an embedding table.
    pub fn lookup(&self, compute: Compute, tokens: &[u32]) -> Rows {
        let mut rows = Rows::zeros(tokens.len(), self.cols);
        rows.update(compute.thread_pool, |index, row| {
            self.matrix().read_row(tokens[index] as usize, row)
        });
        rows
    }
}

/// A small float tensor, flat and widened to f32.
#[derive(Clone)]
pub struct Vector(pub(super) Place);

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

/// An integer tensor, flat and widened to i64.
#[derive(Clone)]
pub struct Integers(pub(super) Place);

impl Deref for Integers {
    type Target = [i64];

    fn deref(&self) -> &[i64] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

/// A table too large for RAM, which its family reads by row.
#[derive(Clone)]
pub struct OnDisk(pub(super) Option<(Arc<Checkpoint>, Tensor)>);

impl OnDisk {
    /// Absent when only a config is being described.
    pub fn tensor(&self) -> Option<&Tensor> {
        self.0.as_ref().map(|(_, tensor)| tensor)
    }

    /// Reads from byte `start` of the tensor.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let (checkpoint, tensor) = self.0.as_ref().expect("only a model with a checkpoint runs");
        anyhow::ensure!(
            (start + bytes.len()) as u64 <= tensor.extent.len,
            "a row lies outside its table"
        );
        checkpoint.read_into(tensor.extent.part(start, bytes.len()), bytes)
    }
}
