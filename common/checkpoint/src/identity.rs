//! Which model a checkpoint is: a digest of each file, and a fingerprint of them all.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_host::progress::Progress;
use rayon::prelude::*;
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128};

use crate::{Checkpoint, Digest, Extent, Manifest, WeightFile};

const SAMPLES_PER_FILE: u64 = 16;
const SAMPLE_BYTES: u64 = 256;
const HASHING: &str = "hashing the weights (only once)";

impl Checkpoint {
    /// 32 hex digits that name the model. They cover the config and every byte of the weights,
    /// and do not depend on where the files are or on how much of them was downloaded.
    ///
    /// A container's manifest has checksums, which every read is held to, so its files need not
    /// be hashed.
    pub fn fingerprint(&self) -> Result<String> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(known.clone());
        }
        let fingerprint = match self.manifest {
            Some(_) => self.sampled_fingerprint()?,
            None => self.hash_with_config(self.digests()?)?,
        };
        Ok(self.fingerprint.get_or_init(|| fingerprint).clone())
    }

    /// The fingerprint under which version-1 data is stored. It covers only 4 KB of each file's
    /// weights, so a fine-tune can share it: check whatever it finds against the weights.
    pub fn sampled_fingerprint(&self) -> Result<String> {
        let files = (0..self.shards.len()).into_par_iter();
        let digests =
            files.filter(|&file| !self.is_tower_file(file)).map(|file| self.sampled_digest(file));
        self.hash_with_config(digests.collect::<Result<Vec<_>>>()?)
    }

    fn hash_with_config(&self, digests: impl Serialize) -> Result<String> {
        let manifest = self.manifest.as_ref().map(Manifest::fingerprinted);
        let json = serde_json::to_vec(&(&self.config, manifest, digests))?;
        Ok(format!("{:032x}", xxh3_128(&json)))
    }

    /// The digest of each of [`Self::files`], by which a partial copy is recognised. It is the
    /// file's SHA-256, except in a container, where it hashes the manifest and the file's samples.
    pub fn digests(&self) -> Result<Vec<Digest>> {
        if let Some(known) = self.digests.get() {
            return Ok(known.clone());
        }
        let files = (0..self.shards.len()).into_par_iter();
        let digests = if let Some(manifest) = &self.manifest {
            let manifest = Digest::of(&serde_json::to_vec(&manifest.fingerprinted())?);
            let digest = |sampled: u64| Digest::of(format!("{manifest}{sampled}").as_bytes());
            files.map(|file| self.sampled_digest(file).map(digest)).collect::<Result<_>>()?
        } else {
            let known: Vec<_> = files.clone().map(|file| self.known_sha256(file)).collect();
            let unknown = self.shards.iter().zip(&known).filter(|(_, known)| known.is_none());
            let progress = Progress::bytes(HASHING, unknown.map(|(shard, _)| shard.len).sum());
            let digest = |file: usize| known[file].map_or_else(|| self.sha256(file, &progress), Ok);
            files.with_max_len(1).map(digest).collect::<Result<_>>()?
        };
        Ok(self.digests.get_or_init(|| digests).clone())
    }

    /// One of [`Self::digests`].
    pub fn digest(&self, file: usize) -> Result<Digest> {
        self.digests.get().map_or_else(|| Ok(self.digests()?[file]), |known| Ok(known[file]))
    }

    fn known_sha256(&self, file: usize) -> Option<Digest> {
        match self.weight_file(file) {
            Some(local) => local.known_digest(),
            None => self.source.sha256(&self.shards[file].name),
        }
    }

    fn sha256(&self, file: usize, progress: &Progress) -> Result<Digest> {
        if let Some(local) = self.weight_file(file) {
            return local.compute_digest(progress);
        }
        let shard = &self.shards[file];
        let digest = Digest::of_reads(shard.len, |offset, buffer, needed| {
            progress.add(needed as u64);
            self.source.read_at(&shard.name, offset, &mut buffer[..needed])
        });
        digest.with_context(|| format!("the hub lists no hash of {}", shard.name))
    }

    /// The file at `path`, if it is a copy of one of [`Self::files`].
    pub fn copy_at(&self, file: usize, path: &Path) -> Result<Option<Arc<WeightFile>>> {
        let (shard, copy) = (&self.shards[file], WeightFile::open(path)?);
        let read = |extent: Extent| {
            let mut bytes = vec![0; extent.len as usize];
            copy.read_at(extent.offset, &mut bytes, false).map(|()| bytes)
        };
        let header = Extent { file, offset: 8, len: shard.data_start - 8 };
        // The samples turn most other files away before they are read whole.
        if copy.stamp().size != shard.len
            || self.hash_samples(file, xxh3_64(&read(header)?), read)?
                != self.sampled_digest(file)?
        {
            return Ok(None);
        }
        let is_copy = if self.manifest.is_some() {
            // The tail catches a copy that reserved its length and was then interrupted.
            let len = shard.len.min(SAMPLE_BYTES);
            let tail = Extent { file, offset: shard.len - len, len };
            !self.holds(tail) || read(tail)? == self.read(tail)?
        } else {
            let hash = || copy.compute_digest(&Progress::bytes(HASHING, shard.len));
            copy.known_digest().map_or_else(hash, Ok)? == self.digest(file)?
        };
        Ok(is_copy.then(|| Arc::new(copy)))
    }

    /// The bytes of a file that [`Self::sampled_fingerprint`] covers, besides the header.
    pub fn samples(&self, file: usize) -> Vec<Extent> {
        let shard = &self.shards[file];
        let stride = (shard.len - shard.data_start) / SAMPLES_PER_FILE;
        let sample = |index| Extent {
            file,
            offset: shard.data_start + index * stride + stride / 2,
            len: SAMPLE_BYTES.min(stride / 2),
        };
        (0..SAMPLES_PER_FILE).map(sample).filter(|extent| extent.len > 0).collect()
    }

    fn sampled_digest(&self, file: usize) -> Result<u64> {
        self.hash_samples(file, self.shards[file].header_hash, |sample| self.read(sample))
    }

    fn hash_samples(
        &self,
        file: usize,
        header_hash: u64,
        read: impl Fn(Extent) -> Result<Vec<u8>>,
    ) -> Result<u64> {
        let mut hash = Xxh3::with_seed(header_hash);
        for sample in self.samples(file) {
            hash.update(&read(sample)?);
        }
        Ok(hash.digest())
    }
}
