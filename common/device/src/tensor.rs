//! Activations as layers see them.

use coli_kernels::Rows;

/// A row of f32 values for each token, which only a device can read or change.
#[derive(Default)]
pub struct Tensor {
    pub(crate) rows: Rows,
}

impl From<Rows> for Tensor {
    fn from(rows: Rows) -> Self {
        Self { rows }
    }
}

impl Tensor {
    pub fn width(&self) -> usize {
        self.rows.width()
    }
}
