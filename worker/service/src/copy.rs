//! A worker's own way to the model's files, and the check that they are the coordinator's model.

use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_checkpoint::{Checkpoint, Digest};
use coli_proto::wire::Welcome;

/// Somewhere other than the coordinator to get experts from.
pub enum ModelCopy {
    /// A whole or partial copy, which is read in place.
    Local(Arc<Checkpoint>),
    /// The hub's copy, which is read by ranges into the store.
    Remote(Arc<Checkpoint>),
}

impl ModelCopy {
    /// Fails unless each of the copy's files is one of the coordinator's.
    pub(super) fn check(&self, welcome: &Welcome) -> Result<()> {
        let (Self::Local(copy) | Self::Remote(copy)) = self;
        let is_known = |digest: &Digest| welcome.digests.iter().any(|known| *known == digest.0[..]);
        let mut digests = copy.digests()?.into_iter().enumerate();
        ensure!(
            digests.all(|(file, digest)| copy.is_tower_file(file) || is_known(&digest)),
            "the worker's --model {} is a different model from the coordinator's (fingerprint {}); \
             give it a copy of the files that the coordinator runs, after any --quant, or leave \
             --model out",
            copy.folder().display(),
            welcome.fingerprint
        );
        Ok(())
    }
}
