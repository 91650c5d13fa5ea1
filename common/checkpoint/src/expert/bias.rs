//! The bias of one of an expert's projections, in a publisher's tensors.

use anyhow::{Context, Result};
use coli_kernels::format::{Element, Encoding};

use crate::{Checkpoint, Extent, Slice};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bias {
    /// The [`crate::Tensor::index`] of its tensor.
    pub tensor: usize,
    pub extent: Extent,
    element: Element,
    /// Every `step`th value of the extent belongs to it.
    step: usize,
}

/// The name of the bias of the matrix `X.weight` or `X`, and its shape.
pub fn bias_tensor(matrix: &Slice) -> (String, Vec<usize>) {
    let Slice { tensor, shape: (rows, _), stack, .. } = matrix;
    let name = match tensor.strip_suffix(".weight") {
        Some(module) => format!("{module}.bias"),
        None => format!("{tensor}_bias"),
    };
    (name, stack.iter().map(|&(_, count)| count).chain([*rows]).collect())
}

impl Bias {
    /// Finds the values that belong to the rows of `matrix`.
    pub fn of(checkpoint: &Checkpoint, matrix: &Slice) -> Result<Self> {
        matrix.check()?;
        let (name, shape) = bias_tensor(matrix);
        let tensor = checkpoint.require(&name)?;
        if !tensor.fits(&shape) {
            checkpoint.shaped(&name, &shape)?;
        }
        let element = tensor.element().with_context(|| {
            format!("tensor {name} cannot be {}", tensor.type_name().to_uppercase())
        })?;
        let Slice { shape: (all_rows, _), stack, first, step, rows, .. } = *matrix;
        let (start, size) =
            (stack.map_or(0, |(index, _)| index) * all_rows + first, element.bytes());
        let extent = tensor.extent.part(start * size, ((rows - 1) * step + 1) * size);
        Ok(Self { tensor: tensor.index, extent, element, step })
    }

    pub fn encoding(&self) -> Encoding {
        match self.element {
            Element::F16 => Encoding::F16,
            Element::Bf16 => Encoding::Bf16,
            _ => Encoding::F32,
        }
    }

    /// Writes it in f32, given the bytes of its extent.
    pub fn widen(&self, bytes: &[u8], out: &mut [u8]) {
        let mut values = vec![0.0; bytes.len() / self.element.bytes()];
        self.element.decode(bytes, &mut values);
        let own: Vec<f32> = values.into_iter().step_by(self.step).collect();
        Element::F32.encode(&own, out);
    }
}
