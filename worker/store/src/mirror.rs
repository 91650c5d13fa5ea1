//! A second drive's copy of some experts: whole files of the model, staged records, or both.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::{Catalog, ExpertId};

use super::files::Files;
use super::shelf::Shelf;
use super::source::{Reader, Source};

pub struct Mirror {
    pub files: Files,
    pub shelf: Shelf,
    /// Files that bear the name of one of the model's but are no copy of it, and are not used.
    pub different: Vec<String>,
}

impl Mirror {
    pub fn open(
        folder: &Path,
        checkpoint: &Arc<Checkpoint>,
        fingerprint: &str,
        catalog: &Arc<Catalog>,
    ) -> Result<Self> {
        let (files, different) = Files::copies(checkpoint, catalog.clone(), folder);
        Ok(Self { files, shelf: Shelf::open(folder, fingerprint, catalog.clone())?, different })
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
        let empty = mirror.files.is_empty() && mirror.shelf.bytes() == 0;
        if empty && mirror.different.is_empty() {
            tracing::warn!(
                "the mirror {folder} holds nothing of this model; fill it with `coli mirror stage`"
            );
        }
        (!empty).then_some(mirror)
    }
}

impl Source for Mirror {
    fn folder(&self) -> &Path {
        self.files.folder()
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.shelf.holds(id) || self.files.holds(id)
    }

    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        match self.shelf.holds(id) {
            true => self.shelf.read(id, record, reader),
            false => self.files.read(id, record, reader),
        }
    }
}
