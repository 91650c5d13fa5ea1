//! Holding a container's bytes to the checksums in its manifest.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::{Checkpoint, Extent};

const READ_BYTES: usize = 1 << 20;

impl Checkpoint {
    /// The [`crate::checksum`] of an extent of any size.
    pub fn checksum(&self, extent: Extent) -> Result<u64> {
        let (mut hash, len) = (Xxh3::new(), extent.len as usize);
        for start in (0..len).step_by(READ_BYTES) {
            hash.update(&self.read(extent.part(start, READ_BYTES.min(len - start)))?);
        }
        Ok(hash.digest())
    }

    /// Checks the tensors that a container holds unpacked, such as norms. Matrices and experts
    /// are checked as they are read.
    pub fn verify_tensors(&self) -> Result<()> {
        let Some(manifest) = &self.manifest else { return Ok(()) };
        manifest.tensors.par_iter().try_for_each(|(name, &expected)| {
            let extent = self.require(name)?.extent;
            ensure!(
                self.checksum(extent)? == expected,
                "{} is damaged: tensor {name} fails its checksum; convert the model again",
                self.path(extent.file).display()
            );
            Ok(())
        })
    }
}
