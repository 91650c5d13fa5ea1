//! A local file of weights as it was when it was opened, and the proof that it still is.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use coli_host::Stamp;
use coli_host::progress::Progress;
use parking_lot::Mutex;

use crate::digest::Digest;
use crate::digest_cache::{self, Fact, StampedDigest};

/// The file no longer holds the bytes that the model was opened with.
#[derive(Debug, thiserror::Error)]
#[error("{} has changed since coli opened it; start coli again once it is written", .0.display())]
pub struct Changed(PathBuf);

/// It holds no descriptor, because a model can have more shards than a process may keep open.
pub struct WeightFile {
    path: PathBuf,
    stamp: Stamp,
    stamped_at: Instant,
    digest: OnceLock<Digest>,
    /// For each other stamp that was met, whether the file still had the same bytes.
    verdicts: Mutex<HashMap<Stamp, bool>>,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        Ok(Self {
            path: path.to_owned(),
            stamp: Stamp::of(&File::open(path)?)?,
            stamped_at: Instant::now(),
            digest: OnceLock::new(),
            verdicts: Mutex::default(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Call this after each read from `file`, which was opened at [`Self::path`]. It fails with
    /// [`Changed`] if the read may have given other weights.
    ///
    /// A new stamp alone proves nothing: `chmod`, a hard link and losing its name to another file
    /// all change it. So the file is hashed again, once for each stamp.
    pub fn verify(&self, file: &File) -> Result<()> {
        let stamp = Stamp::of(file)?;
        if stamp == self.stamp {
            return Ok(());
        }
        let digest = self.digest.get().filter(|_| stamp.size == self.stamp.size);
        let digest = digest.ok_or_else(|| self.changed())?;
        let mut verdicts = self.verdicts.lock();
        let is_same = match verdicts.get(&stamp) {
            Some(&verdict) => verdict,
            None => self.hash(file, stamp, Instant::now(), None)? == *digest,
        };
        verdicts.insert(stamp, is_same);
        ensure!(is_same, self.changed());
        Ok(())
    }

    /// With `uncached`, the bytes bypass the page cache.
    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8], uncached: bool) -> Result<()> {
        let mut file = File::open(&self.path)?;
        let read = if uncached {
            let read = coli_host::read_uncached(&self.path, buffer, offset);
            // That call opens the path itself, so the path must lead to these bytes afterwards too.
            self.verify(&file)?;
            file = File::open(&self.path)?;
            read
        } else {
            coli_host::read_exact_at(&file, buffer, offset)
        };
        // A file that was cut short fails the read, and the change is the better explanation.
        self.verify(&file)?;
        Ok(read?)
    }

    /// The digest, if it can be had without reading the file.
    pub fn known_digest(&self) -> Option<Digest> {
        if let Some(&digest) = self.digest.get() {
            return Some(digest);
        }
        match digest_cache::get::<StampedDigest>(Fact::Sha256, &self.path) {
            Some(entry) if entry.stamp == self.stamp => {
                Some(*self.digest.get_or_init(|| entry.sha256))
            }
            // The file has been touched since it was last seen, so a blob's name is no proof.
            Some(_) => None,
            None => self.blob_name().map(|digest| self.remember(digest)),
        }
    }

    /// Hashes the whole file, whatever is known of it.
    pub fn read_digest(&self, progress: &Progress) -> Result<Digest> {
        let hash = |file| self.hash(&file, self.stamp, self.stamped_at, Some(progress));
        let digest = File::open(&self.path).map_err(Into::into).and_then(hash);
        digest.with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Hashes the whole file, and spares later starts the work.
    pub(crate) fn compute_digest(&self, progress: &Progress) -> Result<Digest> {
        Ok(self.remember(self.read_digest(progress)?))
    }

    fn remember(&self, sha256: Digest) -> Digest {
        digest_cache::put(Fact::Sha256, &self.path, &StampedDigest { stamp: self.stamp, sha256 });
        *self.digest.get_or_init(|| sha256)
    }

    /// A snapshot in the hub's cache links to `blobs/SHA256`. The link is made once the blob is
    /// whole, so the name holds unless the blob has been touched since.
    fn blob_name(&self) -> Option<Digest> {
        let blob = fs::read_link(&self.path).ok()?;
        let linked_at = self.path.symlink_metadata().ok()?.modified().ok()?;
        let holds = blob.parent()?.ends_with("blobs") && !self.stamp.is_newer_than(linked_at);
        blob.file_name()?.to_str()?.parse().ok().filter(|_| holds)
    }

    /// The digest of the bytes that go with `stamp`, which was seen at `stamped_at`.
    fn hash(
        &self,
        file: &File,
        stamp: Stamp,
        stamped_at: Instant,
        progress: Option<&Progress>,
    ) -> Result<Digest> {
        // A write within the same tick of the file system's clock would leave the stamp as it is
        // (git's "racily clean" files). Once the tick has passed, every write shows.
        std::thread::sleep(stamp.tick().saturating_sub(stamped_at.elapsed()));
        let digest = Digest::of_reads(stamp.size, |offset, buffer, needed| {
            progress.inspect(|progress| progress.add(needed as u64));
            Ok(coli_host::read_at_least(file, buffer, offset, needed)?)
        });
        ensure!(Stamp::of(file)? == stamp, self.changed());
        digest
    }

    fn changed(&self) -> Changed {
        Changed(self.path.clone())
    }
}
