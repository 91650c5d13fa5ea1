//! Experts read in place from a model's files: our container's records or a publisher's tensors.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer, Location};
use coli_checkpoint::{Changed, Checkpoint, Extent, WeightFile};
use coli_host::DIRECT_ALIGN;
use fixedbitset::FixedBitSet;

use super::keys::Keys;
use super::source::{Reader, RefusesDirect, Source, read_error};

/// A folder has no file for an expert, as a dense-only download has for none.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} lacks it; fetch the whole model with `coli pull`, or let workers hold the experts",
    .0.display()
)]
pub(super) struct Absent(PathBuf);

/// A folder with some or all of a checkpoint's files.
pub struct Files {
    checkpoint: Arc<Checkpoint>,
    keys: Keys,
    folder: PathBuf,
    /// For each of the checkpoint's files, the copy in this folder.
    shards: Vec<Option<LocalShard>>,
    /// The experts that the files have. Finding them takes a name lookup for every tensor.
    held: OnceLock<FixedBitSet>,
    /// Whether any shard has changed, so that `held` may be out of date.
    is_changed: AtomicBool,
}

struct LocalShard {
    opened: Arc<WeightFile>,
    refuses_direct: RefusesDirect,
    /// Whether a read has found other weights under the file's name.
    is_changed: AtomicBool,
}

impl Files {
    /// The checkpoint's own folder.
    pub fn new(checkpoint: Arc<Checkpoint>, catalog: Arc<Catalog>) -> Self {
        let files = (0..checkpoint.files().len()).map(|file| checkpoint.weight_file(file).cloned());
        Self::of(checkpoint.clone(), catalog, checkpoint.folder(), files)
    }

    /// Those files of `folder` that are copies of the checkpoint's, and the names of the files
    /// that ought to be but differ or cannot be read.
    pub(super) fn copies(
        checkpoint: &Arc<Checkpoint>,
        catalog: Arc<Catalog>,
        folder: &Path,
    ) -> (Self, Vec<String>) {
        let mut different = Vec::new();
        let copies = checkpoint.files().iter().enumerate().map(|(file, shard)| {
            let path = Some(folder.join(&shard.name)).filter(|path| path.exists())?;
            let copy = checkpoint.copy_at(file, &path).ok().flatten();
            different.extend(copy.is_none().then(|| shard.name.clone()));
            copy
        });
        (Self::of(checkpoint.clone(), catalog, folder, copies), different)
    }

    fn of(
        checkpoint: Arc<Checkpoint>,
        catalog: Arc<Catalog>,
        folder: &Path,
        files: impl Iterator<Item = Option<Arc<WeightFile>>>,
    ) -> Self {
        let shard = |opened| LocalShard {
            opened,
            refuses_direct: RefusesDirect::default(),
            is_changed: AtomicBool::new(false),
        };
        let shards = files.map(|file| file.map(shard)).collect();
        let (keys, held) = (Keys::new(catalog), OnceLock::new());
        Self {
            checkpoint,
            keys,
            folder: folder.to_owned(),
            shards,
            held,
            is_changed: AtomicBool::new(false),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shards.iter().all(Option::is_none)
    }

    fn locate(&self, id: ExpertId) -> Result<(&ExpertLayer, Location)> {
        let layer = self.keys.layer(self.keys.key(id)?);
        let location = layer.locate(&self.checkpoint, id.expert)?;
        let is_here = |extent: &Extent| self.shards[extent.file].is_some();
        ensure!(location.extents.iter().all(is_here), Absent(self.folder.clone()));
        Ok((layer, location))
    }

    fn shard(&self, extent: &Extent) -> &LocalShard {
        self.shards[extent.file].as_ref().expect("`locate` checked it")
    }
}

impl Source for Files {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn holds(&self, id: ExpertId) -> bool {
        let held = self.held.get_or_init(|| self.keys.select(|id| self.locate(id).is_ok()));
        let is_changed = |shard: &LocalShard| shard.is_changed.load(Relaxed);
        let is_lost = |(_, location): (_, Location)| {
            location.extents.iter().any(|extent| is_changed(self.shard(extent)))
        };
        self.keys.key(id).is_ok_and(|key| held.contains(key))
            && !(self.is_changed.load(Relaxed) && self.locate(id).is_ok_and(is_lost))
    }

    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        let (layer, location) = self.locate(id)?;
        let first = &location.extents[0];
        let shard = self.shard(first);
        let is_own_record = location.checksum.is_some() && self.folder == self.checkpoint.folder();
        let damaged = |error: anyhow::Error| match is_own_record {
            // This also tells the next start that the container needs repair.
            true => self.checkpoint.damaged(first.file, id),
            false => error.context(format!("{} is damaged", shard.opened.path().display())),
        };
        if location.checksum.is_some() && lead_in(first) == 0 {
            // The checksum comes from the manifest as it was opened, so other weights fail it.
            let path = shard.opened.path();
            let read = reader.read(path, &shard.refuses_direct, first.offset, record, record.len());
            read.map_err(|error| read_error(path, &error))?;
            return location.verify(record).map_err(damaged);
        }
        let room = location.extents.iter().map(window_len).sum();
        reader.with_staging(room, |reader, mut staging| {
            let read = |extent: &Extent| {
                let window = staging.split_off_mut(..window_len(extent));
                self.read_unchanged(extent, window.expect("there is room for all"), reader)
            };
            layer.assemble(&location, read, record)?;
            location.verify(record).map_err(damaged)
        })
    }
}

impl Files {
    /// Reads an extent through `window`, and fails unless the file is still the one that was
    /// opened.
    fn read_unchanged<'a>(
        &self,
        extent: &Extent,
        window: &'a mut [u8],
        reader: &mut Reader,
    ) -> Result<&'a [u8]> {
        let LocalShard { opened, refuses_direct, is_changed } = self.shard(extent);
        let (path, skip) = (opened.path(), lead_in(extent));
        let end = skip + extent.len as usize;
        let read = reader.read(path, refuses_direct, extent.offset - skip as u64, window, end);
        let verdict = match &read {
            Ok(file) => opened.verify(file),
            // A shorter file fails the read, and then the change is the better explanation.
            Err(_) => File::open(path).map_or(Ok(()), |file| opened.verify(&file)),
        };
        if let Err(error) = verdict {
            is_changed.fetch_or(error.is::<Changed>(), Relaxed);
            self.is_changed.fetch_or(error.is::<Changed>(), Relaxed);
            return Err(error);
        }
        read.map_err(|error| read_error(path, &error))?;
        Ok(&window[skip..end])
    }
}

/// Bytes between the last aligned offset and the extent.
fn lead_in(extent: &Extent) -> usize {
    (extent.offset % DIRECT_ALIGN as u64) as usize
}

fn window_len(extent: &Extent) -> usize {
    (lead_in(extent) + extent.len as usize).next_multiple_of(DIRECT_ALIGN)
}
