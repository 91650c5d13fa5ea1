//! The cache layout of `huggingface_hub`.
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION          the commit that a branch or tag named
//! models--OWNER--NAME/trees/COMMIT.json      the file list
//! models--OWNER--NAME/blobs/HASH             contents
//! models--OWNER--NAME/snapshots/COMMIT/FILE  links to the contents
//! .locks/models--OWNER--NAME/HASH.lock       held while a blob is written
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coli_host::json;

use crate::ModelId;
use crate::id::is_commit;
use crate::listing::Listing;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

const LOCK_POLL: Duration = Duration::from_millis(100);
/// Another process may hold a blob's lock for as long as its download grows, plus this.
const LOCK_PATIENCE: Duration = Duration::from_secs(600);

pub(crate) struct RepoCache {
    root: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(crate) fn new(cache: &Path, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repo().replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub(crate) fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    /// Inside the model's folder, so that deleting the model deletes these too.
    pub(crate) fn assets(&self) -> PathBuf {
        self.root.join("coli")
    }

    pub(crate) fn commit(&self, id: &ModelId) -> Option<String> {
        if is_commit(id.revision()) {
            return Some(id.revision().to_owned());
        }
        let text = fs::read_to_string(self.reference(id)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(crate) fn listing(&self, commit: &str) -> Option<Listing> {
        json::read::<Listing>(&self.tree(commit)).and_then(Listing::validated).ok()
    }

    /// Makes `commit` the one that this id means from now on.
    pub(crate) fn record(&self, id: &ModelId, commit: &str, listing: &Listing) -> Result<()> {
        if self.listing(commit).is_none() {
            coli_host::write_atomic(&self.tree(commit), &serde_json::to_vec_pretty(listing)?)?;
        }
        if self.commit(id).as_deref() != Some(commit) {
            coli_host::write_atomic(&self.reference(id), commit.as_bytes())?;
        }
        Ok(())
    }

    /// Gives a blob its name in a snapshot.
    pub(crate) fn link(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let to_root: PathBuf = std::iter::repeat_n("..", name.split('/').count() + 1).collect();
        create_parent(&path)?;
        // What is there, if anything, is a dangling link or a damaged copy.
        let _ = fs::remove_file(&path);
        // exFAT and most Windows accounts have no links; the Python client moves the file too.
        symlink(to_root.join("blobs").join(hash), &path)
            .or_else(|_| fs::rename(self.blobs().join(hash), &path))
            .with_context(|| unwritable(&path))
    }

    /// Waits until no other process is writing this blob. Dropping the file releases it.
    pub(crate) fn lock(&self, name: &str, hash: &str) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path)?;
        let file = File::options().append(true).create(true).open(&path);
        let file = file.with_context(|| unwritable(&path))?;
        let (mut seen, mut since) = (None, Instant::now());
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            let written = Some(self.bytes_in_progress(hash));
            if seen.is_none() {
                tracing::info!("another process is downloading {name}; waiting for it");
            }
            if written != seen {
                (seen, since) = (written, Instant::now());
            } else if since.elapsed() > LOCK_PATIENCE {
                bail!("a process holds {} but downloads nothing; stop it", path.display());
            }
            std::thread::sleep(LOCK_POLL);
        }
        // Where the file system has no locks, the checksum still catches a collision.
        Ok(file)
    }

    fn bytes_in_progress(&self, hash: &str) -> u64 {
        let entries = fs::read_dir(self.blobs()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(hash))
            .filter_map(|entry| Some(entry.metadata().ok()?.len()))
            .sum()
    }

    fn reference(&self, id: &ModelId) -> PathBuf {
        self.root.join("refs").join(id.revision())
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.root.join("trees").join(format!("{commit}.json"))
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}; make room or point HF_HOME at a writable disk", path.display())
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(parent).with_context(|| unwritable(parent))
}
