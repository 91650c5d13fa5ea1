//! A second drive's copy of some experts: whole files of the model, staged records, or both.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_checkpoint::{Checkpoint, checksum};
use coli_host::Buffer;
use coli_host::progress::Progress;

use super::files::Files;
use super::keys::Keys;
use super::records::RecordFolder;
use super::source::{Reader, Source};

pub struct Mirror {
    pub files: Files,
    pub staged: RecordFolder,
    /// Files that bear the name of one of the model's but are no copy of it, and are not used.
    pub different: Vec<String>,
}

impl Mirror {
    /// Records that were staged under the model's sampled fingerprint, which a fine-tune can share,
    /// are taken over once they have been compared with the weights.
    pub fn open(
        folder: &Path,
        checkpoint: &Arc<Checkpoint>,
        fingerprint: &str,
        catalog: &Arc<Catalog>,
    ) -> Result<Self> {
        let (files, different) = Files::copies(checkpoint, catalog.clone(), folder);
        let keys = Arc::new(Keys::new(catalog.clone()));
        let staged = RecordFolder::open(folder, fingerprint, keys.clone())?;
        let sampled = checkpoint.sampled_fingerprint()?;
        if sampled != fingerprint {
            let unchecked = RecordFolder::open(folder, &sampled, keys.clone())?;
            let original = Files::new(checkpoint.clone(), catalog.clone());
            // Its name keeps the verdict, so that the next start does not compare them again.
            let other_model = unchecked.folder().join(format!("not-{fingerprint}"));
            if !other_model.exists() && !adopt(&staged, &unchecked, &original, &keys)? {
                tracing::info!("{} is of another model", unchecked.folder().display());
                std::fs::write(other_model, "").ok();
            }
        }
        Ok(Self { files, staged, different })
    }

    /// The mirror if it is of any use. It only adds speed, so its faults are warnings.
    pub fn usable(opened: Result<Self>) -> Option<Self> {
        let mirror = opened.inspect_err(|error| tracing::warn!("{error:#}; not using it")).ok()?;
        let folder = mirror.folder().display();
        if let [first, ..] = mirror.different.as_slice() {
            tracing::warn!(
                "{} of the files in the mirror {folder} differ from the model's and are not used, \
                 such as {first}; copy them again",
                mirror.different.len()
            );
        }
        let empty = mirror.files.is_empty() && mirror.staged.bytes() == 0;
        if empty && mirror.different.is_empty() {
            tracing::warn!(
                "the mirror {folder} holds nothing of this model; fill it with `coli mirror stage`"
            );
        }
        (!empty).then_some(mirror)
    }
}

/// Moves records from `unchecked` to `staged`. If one differs from the original's, all are left for
/// the model that they belong to, and the result is false.
fn adopt(
    staged: &RecordFolder,
    unchecked: &RecordFolder,
    original: &Files,
    keys: &Keys,
) -> Result<bool> {
    let mut records = unchecked.held();
    records.retain(|record| original.holds(record.id) && !staged.holds(record.id));
    if records.is_empty() {
        return Ok(true);
    }
    let progress = Progress::items("checking the mirror's experts", records.len() as u64);
    let mut reader = Reader::default();
    for record in &records {
        let mut bytes = Buffer::zeroed(keys.record_bytes(keys.key(record.id)?))?;
        original.read(record.id, &mut bytes, &mut reader)?;
        if checksum(&bytes) != record.checksum {
            return Ok(false);
        }
        progress.add(1);
    }
    records.iter().for_each(|record| staged.adopt(record.id, unchecked));
    Ok(true)
}

impl Source for Mirror {
    fn folder(&self) -> &Path {
        self.files.folder()
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.staged.holds(id) || self.files.holds(id)
    }

    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        match self.staged.holds(id) {
            true => self.staged.read(id, record, reader),
            false => self.files.read(id, record, reader),
        }
    }
}
