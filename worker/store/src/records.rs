//! A folder of finished records, one file each: a worker's share, or a mirror's hottest experts.
//!
//! A record is `experts-v1/FINGERPRINT/LAYER-EXPERT-CHECKSUM.record`. It appears atomically, so
//! an interrupted copy resumes by listing the folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use coli_checkpoint::checksum;
use coli_checkpoint::expert::ExpertId;
use parking_lot::RwLock;

use super::keys::Keys;
use super::source::{Reader, RefusesDirect, Source, read_error};

const VERSION_FOLDER: &str = "experts-v1";

pub struct RecordFolder {
    folder: PathBuf,
    keys: Arc<Keys>,
    records: RwLock<BTreeMap<ExpertId, Record>>,
    refuses_direct: RefusesDirect,
}

/// One record's file, and what its name says.
#[derive(Clone)]
pub struct Record {
    pub id: ExpertId,
    pub checksum: u64,
    pub path: PathBuf,
}

impl RecordFolder {
    /// Lists one model's records under `root`. Nothing is written, and `root` need not exist.
    pub fn open(root: &Path, fingerprint: &str, keys: Arc<Keys>) -> Result<Self> {
        let plain = fingerprint.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(plain && (1..=64).contains(&fingerprint.len()), "the fingerprint is malformed");
        let folder = root.join(VERSION_FOLDER).join(fingerprint);
        let is_usable = |record: &Record| keys.key(record.id).is_ok() && !record.is_cut(&keys);
        let records = list(&folder)?.into_iter().filter_map(Record::parse).filter(is_usable);
        let records = RwLock::new(records.map(|record| (record.id, record)).collect());
        Ok(Self { folder, keys, records, refuses_direct: RefusesDirect::default() })
    }

    /// Every record under `root`, whatever its model.
    pub fn of_all_models(root: &Path) -> Result<Vec<Record>> {
        let folders = list(&root.join(VERSION_FOLDER))?.into_iter().filter(|path| path.is_dir());
        let paths = folders.map(|folder| list(&folder)).collect::<Result<Vec<_>>>()?;
        Ok(paths.into_iter().flatten().filter_map(Record::parse).collect())
    }

    pub fn get(&self, id: ExpertId) -> Option<Record> {
        self.records.read().get(&id).cloned()
    }

    /// The records, in rising order of expert.
    pub fn held(&self) -> Vec<Record> {
        self.records.read().values().cloned().collect()
    }

    pub fn bytes(&self) -> u64 {
        self.keys.bytes(self.records.read().keys().flat_map(|&id| self.keys.key(id)))
    }

    pub fn put(&self, id: ExpertId, bytes: &[u8]) -> Result<()> {
        let expected = self.keys.record_bytes(self.keys.key(id)?);
        ensure!(bytes.len() == expected, "{id} has {} bytes, not {expected}", bytes.len());
        let record = self.name(id, checksum(bytes));
        coli_host::write_atomic(&record.path, bytes)?;
        self.records.write().insert(id, record);
        Ok(())
    }

    /// Takes over a record whose checksum is known to be this model's. On a drive that cannot be
    /// written, it is read where it lies.
    pub fn adopt(&self, id: ExpertId, from: &Self) {
        let Some(old) = from.records.write().remove(&id) else { return };
        let new = self.name(id, old.checksum);
        let moved =
            fs::create_dir_all(&self.folder).and_then(|()| fs::rename(&old.path, &new.path));
        // Another process may have moved it first.
        let is_moved = moved.is_ok() || new.path.exists();
        self.records.write().insert(id, if is_moved { new } else { old });
    }

    pub fn remove(&self, id: ExpertId) -> Result<()> {
        let record = self.records.write().remove(&id);
        record.map_or(Ok(()), |record| record.delete())
    }

    /// Deletes what interrupted writes left, and records of the wrong size. Only the one process
    /// that writes to the folder may call this.
    pub fn remove_leftovers(&self) -> Result<()> {
        let is_leftover = |path: &&PathBuf| match Record::parse(path.to_path_buf()) {
            Some(record) => record.is_cut(&self.keys),
            None => path.extension().is_some_and(|extension| extension == "tmp"),
        };
        list(&self.folder)?.iter().filter(is_leftover).try_for_each(|path| remove_file(path))
    }

    fn name(&self, id: ExpertId, checksum: u64) -> Record {
        let name = format!("{}-{}-{checksum:016x}.record", id.layer, id.expert);
        Record { id, checksum, path: self.folder.join(name) }
    }
}

impl Source for RecordFolder {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.records.read().contains_key(&id)
    }

    /// A record that proves damaged is deleted, so that it is copied again. Any other error says
    /// nothing about the file: the process may be short of descriptors, or the drive unplugged.
    fn read(&self, id: ExpertId, bytes: &mut [u8], reader: &mut Reader) -> Result<()> {
        let record = self.get(id).with_context(|| format!("{} lacks it", self.folder.display()))?;
        let path = &record.path;
        let damage = match reader.read(path, &self.refuses_direct, 0, bytes, bytes.len()) {
            Ok(_) if checksum(bytes) == record.checksum => return Ok(()),
            Ok(_) => anyhow!("{} is damaged: {id} fails its checksum", path.display()),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => read_error(path, &error),
            Err(error) => return Err(read_error(path, &error)),
        };
        // It is forgotten even if a read-only or failing drive keeps the file.
        self.remove(id).ok();
        Err(damage)
    }
}

impl Record {
    fn parse(path: PathBuf) -> Option<Self> {
        let (layer, rest) = path.file_name()?.to_str()?.strip_suffix(".record")?.split_once('-')?;
        let (expert, checksum) = rest.split_once('-')?;
        let id = ExpertId { layer: layer.parse().ok()?, expert: expert.parse().ok()? };
        Some(Self { id, checksum: u64::from_str_radix(checksum, 16).ok()?, path })
    }

    pub fn delete(&self) -> Result<()> {
        remove_file(&self.path)
    }

    /// Whether the file is seen to have the wrong size. An expert that `keys` lacks may belong to
    /// a draft layer, which only some runs load, so nothing is known of its size.
    fn is_cut(&self, keys: &Keys) -> bool {
        let (Ok(key), Ok(file)) = (keys.key(self.id), self.path.metadata()) else { return false };
        file.len() != keys.record_bytes(key) as u64
    }
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
            .with_context(|| format!("cannot list {}", folder.display())),
    }
}

fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot delete {}", path.display())),
    }
}
