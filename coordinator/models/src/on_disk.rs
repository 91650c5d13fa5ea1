//! Tensors that stay in their files.

use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::{Checkpoint, Tensor};

/// A table too large for RAM, which its family reads by row.
#[derive(Clone)]
pub struct OnDisk(pub(crate) Option<(Arc<Checkpoint>, Tensor)>);

impl OnDisk {
    /// There is none when only a config is being described.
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
