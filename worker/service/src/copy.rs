//! A worker's own way to the model's files, and the check that they are the coordinator's model.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_proto::wire::Welcome;
use coli_store::{Files, Keys, Reader, Source};
use fixedbitset::FixedBitSet;
use parking_lot::RwLock;

/// Somewhere other than the coordinator to get experts from.
pub enum ModelCopy {
    /// Whole or partial, and read in place.
    Local(Arc<Checkpoint>),
    /// Read by ranges into the store.
    Remote(Arc<Checkpoint>),
}

/// A local copy that stops holding an expert it fails to read, so that a sound one is fetched.
pub struct OwnFiles {
    files: Files,
    keys: Arc<Keys>,
    held: RwLock<FixedBitSet>,
}

impl OwnFiles {
    pub fn new(checkpoint: Arc<Checkpoint>, keys: Arc<Keys>) -> Self {
        let files = Files::new(checkpoint, keys.catalog().clone());
        Self { held: RwLock::new(keys.select(|id| files.holds(id))), files, keys }
    }

    pub fn held(&self) -> FixedBitSet {
        self.held.read().clone()
    }
}

impl Source for OwnFiles {
    fn folder(&self) -> &Path {
        self.files.folder()
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.keys.key(id).is_ok_and(|number| self.held.read().contains(number))
    }

    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        self.files.read(id, record, reader).inspect_err(|_| {
            if let Some(number) = self.keys.key(id).ok().filter(|_| !reader.gave_up()) {
                self.held.write().set(number, false);
            }
        })
    }
}

/// A whole copy must have the coordinator's fingerprint. In a partial one, every file that experts
/// would be read from must have the header and sampled bytes of one of the coordinator's.
pub fn check(copy: &Checkpoint, catalog: &Catalog, welcome: &Welcome) -> Result<()> {
    let files = copy.files().len();
    let is_same = if files == welcome.file_digests.len() && copy.missing_files().is_empty() {
        copy.fingerprint()? == welcome.fingerprint
    } else {
        let matches = |file| Ok(welcome.file_digests.contains(&copy.sampled_digest(file)?));
        let known: Vec<bool> = (0..files).map(matches).collect::<Result<_>>()?;
        let mut extents = catalog.layers.iter().flat_map(|layer| {
            let locations = (0..layer.count).filter_map(|expert| layer.locate(copy, expert).ok());
            locations.flat_map(|location| location.extents)
        });
        known.contains(&true) && extents.all(|extent| known[extent.file])
    };
    ensure!(
        is_same,
        "the worker's --model {} is a different model from the coordinator's (fingerprint {}); \
         give it a copy of the files that the coordinator runs, after any --quant, or leave \
         --model out",
        copy.folder().display(),
        welcome.fingerprint
    );
    Ok(())
}
