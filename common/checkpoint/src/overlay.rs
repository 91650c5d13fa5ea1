//! A checkpoint with one more file laid over it, which supplies tensors that its own files lack.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use crate::{Checkpoint, Digest, Files, Header, Shard, WeightFile};

struct Overlaid {
    base: Arc<Checkpoint>,
    /// The added file goes by its whole path, which no shard's name can equal.
    name: String,
    file: Arc<WeightFile>,
}

impl Files for Overlaid {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match file == self.name {
            true => self.file.read_at(offset, buffer, false),
            false => self.base.source.read_at(file, offset, buffer),
        }
    }

    fn read_once(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match file == self.name {
            true => self.read_at(file, offset, buffer),
            false => self.base.source.read_once(file, offset, buffer),
        }
    }

    fn holds(&self, file: &str, offset: u64, len: u64) -> bool {
        file == self.name || self.base.source.holds(file, offset, len)
    }

    fn sha256(&self, file: &str) -> Option<Digest> {
        (file != self.name).then(|| self.base.source.sha256(file))?
    }

    fn weight_file(&self, file: &str) -> Option<&Arc<WeightFile>> {
        if file == self.name { Some(&self.file) } else { self.base.source.weight_file(file) }
    }
}

impl Checkpoint {
    /// This checkpoint with the tensors of the safetensors file at `path` added, and so with
    /// another fingerprint. Its own tensors and files keep their numbers, and win a clash of names.
    pub fn overlaid(self: &Arc<Self>, path: &Path) -> Result<Self> {
        let name = std::path::absolute(path)?.display().to_string();
        let unreadable = || format!("cannot read {name}");
        let file = Arc::new(WeightFile::open(path).with_context(unreadable)?);
        let read = |offset, buffer: &mut [u8]| file.read_at(offset, buffer, false);
        let header = Header::read(&name, file.stamp().size, read).with_context(unreadable)?;

        let (mut shards, mut tensors) = (self.shards.clone(), self.tensors.clone());
        for listed in header.tensors {
            let (name, tensor) = listed.numbered(tensors.len(), shards.len());
            tensors.entry(name).or_insert(tensor);
        }
        let Header { len, data_start, hash: header_hash, .. } = header;
        shards.push(Shard { name: name.clone(), len, data_start, header_hash });
        Ok(Self {
            folder: self.folder.clone(),
            location: self.location.clone(),
            config: self.config.clone(),
            manifest: self.manifest.clone(),
            shards,
            missing: self.missing.clone(),
            tensors,
            stamps: self.stamps.clone(),
            source: Box::new(Overlaid { base: Arc::clone(self), name, file }),
            digests: OnceLock::new(),
            fingerprint: OnceLock::new(),
        })
    }
}
