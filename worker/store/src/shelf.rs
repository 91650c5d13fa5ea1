//! A folder of finished records, one file each: a worker's share, or a mirror's hottest experts.
//!
//! A record is `experts-v1/FINGERPRINT/LAYER-EXPERT-CHECKSUM.record`. It appears atomically, so
//! an interrupted copy resumes by listing the folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::checksum;
use coli_checkpoint::expert::{Catalog, ExpertId};
use parking_lot::RwLock;

use super::keys::Keys;
use super::source::{Reader, RefusesDirect, Source};

const VERSION_FOLDER: &str = "experts-v1";

pub struct Shelf {
    folder: PathBuf,
    keys: Keys,
    checksums: RwLock<BTreeMap<ExpertId, u64>>,
    refuses_direct: RefusesDirect,
}

impl Shelf {
    /// Lists one model's records under `root`. Nothing is written, and `root` need not exist.
    pub fn open(root: &Path, fingerprint: &str, catalog: Arc<Catalog>) -> Result<Self> {
        let plain = fingerprint.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(plain && (1..=64).contains(&fingerprint.len()), "the fingerprint is malformed");
        let shelf = Self {
            folder: root.join(VERSION_FOLDER).join(fingerprint),
            keys: Keys::new(catalog),
            checksums: RwLock::default(),
            refuses_direct: RefusesDirect::default(),
        };
        for path in shelf.list()? {
            if let Some((id, checksum)) = parse_name(&path)
                && path.metadata().map(|file| file.len()).ok() == Some(shelf.record_bytes(id))
                && shelf.keys.key(id).is_ok()
            {
                shelf.checksums.write().insert(id, checksum);
            }
        }
        Ok(shelf)
    }

    pub fn put(&self, id: ExpertId, record: &[u8]) -> Result<()> {
        let expected = self.keys.record_bytes(self.keys.key(id)?);
        ensure!(record.len() == expected, "{id} has {} bytes, not {expected}", record.len());
        let checksum = checksum(record);
        coli_host::write_atomic(&self.path(id, checksum), record)?;
        self.checksums.write().insert(id, checksum);
        Ok(())
    }

    pub fn remove(&self, id: ExpertId) -> Result<()> {
        let Some(checksum) = self.checksums.write().remove(&id) else { return Ok(()) };
        remove_file(&self.path(id, checksum))
    }

    /// Deletes what interrupted writes left, and records of the wrong size. Only the one process that
    /// writes to the shelf may call this.
    pub fn remove_leftovers(&self) -> Result<()> {
        let is_held = |(id, checksum)| self.checksums.read().get(&id) == Some(&checksum);
        let is_leftover = |path: &PathBuf| match parse_name(path) {
            Some(record) => !is_held(record),
            None => path.extension().is_some_and(|extension| extension == "tmp"),
        };
        self.list()?.into_iter().filter(is_leftover).try_for_each(|path| remove_file(&path))
    }

    /// In rising order.
    pub fn held(&self) -> Vec<ExpertId> {
        self.checksums.read().keys().copied().collect()
    }

    pub fn bytes(&self) -> u64 {
        self.checksums.read().keys().map(|&id| self.record_bytes(id)).sum()
    }

    fn record_bytes(&self, id: ExpertId) -> u64 {
        self.keys.key(id).map_or(0, |key| self.keys.record_bytes(key) as u64)
    }

    fn path(&self, id: ExpertId, checksum: u64) -> PathBuf {
        self.folder.join(format!("{}-{}-{checksum:016x}.record", id.layer, id.expert))
    }

    fn list(&self) -> Result<Vec<PathBuf>> {
        match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
                .with_context(|| format!("cannot list {}", self.folder.display())),
        }
    }
}

impl Source for Shelf {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.checksums.read().contains_key(&id)
    }

    /// A record that is damaged or unreadable is deleted, so that it is copied again.
    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        let Some(expected) = self.checksums.read().get(&id).copied() else {
            bail!("{} lacks it", self.folder.display());
        };
        let path = self.path(id, expected);
        let result = reader.read((&path, &self.refuses_direct), 0, record, record.len());
        let result = result.and_then(|()| {
            let sound = checksum(record) == expected;
            ensure!(sound, "{} is damaged: {id} fails its checksum", path.display());
            Ok(())
        });
        if result.is_err() && !reader.gave_up {
            // It is forgotten even if a read-only or failing drive keeps the file.
            let _ = self.remove(id);
        }
        result
    }
}

fn parse_name(path: &Path) -> Option<(ExpertId, u64)> {
    let (layer, rest) = path.file_name()?.to_str()?.strip_suffix(".record")?.split_once('-')?;
    let (expert, checksum) = rest.split_once('-')?;
    let id = ExpertId { layer: layer.parse().ok()?, expert: expert.parse().ok()? };
    Some((id, u64::from_str_radix(checksum, 16).ok()?))
}

fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot delete {}", path.display())),
    }
}
