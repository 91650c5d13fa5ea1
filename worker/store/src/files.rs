//! Experts read in place from a model's files: our container's records or a publisher's tensors.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer, Location};
use coli_checkpoint::{Checkpoint, Extent, Files as _, Folder};
use coli_host::DIRECT_ALIGN;

use super::source::{Reader, RefusesDirect, Source};

/// A folder with some or all of a checkpoint's files.
pub struct Files {
    checkpoint: Arc<Checkpoint>,
    catalog: Arc<Catalog>,
    folder: PathBuf,
    /// For each of the checkpoint's files, the copy in this folder.
    files: Vec<Option<(PathBuf, RefusesDirect)>>,
}

impl Files {
    /// The checkpoint's own folder.
    pub fn new(checkpoint: Arc<Checkpoint>, catalog: Arc<Catalog>) -> Self {
        let folder = checkpoint.folder().to_owned();
        Self::select(checkpoint, catalog, folder, |_| true)
    }

    /// Those files of `folder` that are copies of the checkpoint's, and the names of the files
    /// that ought to be but differ in length, header or samples.
    pub(super) fn copies(
        checkpoint: &Arc<Checkpoint>,
        catalog: Arc<Catalog>,
        folder: &Path,
    ) -> (Self, Vec<String>) {
        let mut different = Vec::new();
        let files = Self::select(checkpoint.clone(), catalog, folder.to_owned(), |file| {
            let name = &checkpoint.files()[file].name;
            let same = is_copy(checkpoint, file, folder).unwrap_or(false);
            if !same && folder.join(name).exists() {
                different.push(name.clone());
            }
            same
        });
        (files, different)
    }

    fn select(
        checkpoint: Arc<Checkpoint>,
        catalog: Arc<Catalog>,
        folder: PathBuf,
        mut present: impl FnMut(usize) -> bool,
    ) -> Self {
        let files = (checkpoint.files().iter().enumerate())
            .map(|(file, shard)| present(file).then(|| (folder.join(&shard.name), <_>::default())))
            .collect();
        Self { checkpoint, catalog, folder, files }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.files.iter().all(Option::is_none)
    }

    fn locate(&self, id: ExpertId) -> Result<(&ExpertLayer, Location)> {
        let layer = self.catalog.layer(id.layer).with_context(|| format!("there is no {id}"))?;
        let location = layer.locate(&self.checkpoint, id.expert)?;
        // A partial download's gaps are its own; a copy elsewhere is made of whole files.
        let is_copy = self.folder != self.checkpoint.folder();
        let held = |&extent: &Extent| {
            self.files[extent.file].is_some() && (is_copy || self.checkpoint.holds(extent))
        };
        ensure!(location.extents.iter().all(held), "{} lacks it", self.folder.display());
        Ok((layer, location))
    }

    fn file(&self, extent: Extent) -> (&Path, &RefusesDirect) {
        let (path, refuses) = self.files[extent.file].as_ref().expect("`locate` checked it");
        (path, refuses)
    }
}

impl Source for Files {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.locate(id).is_ok()
    }

    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        let (layer, location) = self.locate(id)?;
        let first = location.extents[0];
        let damaged = || format!("{} is damaged", self.file(first).0.display());
        if location.checksum.is_some() && lead_in(&first) == 0 {
            reader.read(self.file(first), first.offset, record, record.len())?;
            return location.verify(record).with_context(damaged);
        }
        let room = location.extents.iter().map(window_len).sum();
        reader.with_staging(room, |reader, mut staging| {
            let mut parts = Vec::new();
            for extent in &location.extents {
                let window;
                (window, staging) = staging.split_at_mut(window_len(extent));
                let (skip, end) = (lead_in(extent), lead_in(extent) + extent.len as usize);
                reader.read(self.file(*extent), extent.offset - skip as u64, window, end)?;
                parts.push(&window[skip..end]);
            }
            layer.assemble(&location, &parts, record).with_context(damaged)
        })
    }
}

/// Bytes between the last aligned offset and the extent.
fn lead_in(extent: &Extent) -> usize {
    (extent.offset % DIRECT_ALIGN as u64) as usize
}

fn window_len(extent: &Extent) -> usize {
    (lead_in(extent) + extent.len as usize).next_multiple_of(DIRECT_ALIGN)
}

fn is_copy(checkpoint: &Checkpoint, file: usize, folder: &Path) -> Result<bool> {
    let shard = &checkpoint.files()[file];
    if folder.join(&shard.name).metadata()?.len() != shard.len {
        return Ok(false);
    }
    let copy = Folder(folder.to_owned());
    // The tail catches a copy that reserved its length and was then interrupted.
    let tail = shard.len.min(256);
    let ends = [(0, shard.data_start), (shard.len - tail, tail)];
    let ends = ends.map(|(offset, len)| Extent { file, offset, len });
    for extent in ends.into_iter().chain(checkpoint.samples(file)) {
        let mut bytes = vec![0; extent.len as usize];
        copy.read_at(&shard.name, extent.offset, &mut bytes)?;
        if checkpoint.holds(extent) && bytes != checkpoint.read(extent)? {
            return Ok(false);
        }
    }
    Ok(true)
}
