//! The worker's store folder: locked to one process, and the seat of its identity.

use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const IDENTITY_FILE: &str = "worker";
const IDENTITY_PREFIX: &str = "coli worker 1 ";

pub struct Folder {
    path: PathBuf,
    id: u64,
    _lock: File,
}

impl Folder {
    /// Fails if another worker has the folder.
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path)?.with_context(|| {
            format!("another worker is using {}; give each its own --store", path.display())
        })
    }

    /// The first numbered folder under `parent` that no worker has. Workers that restart on one
    /// host may swap folders, which is harmless: identity and share go with the folder.
    pub fn first_free(parent: &Path) -> Result<Self> {
        let mut number = 0;
        loop {
            match Self::try_open(&parent.join(number.to_string()))? {
                Some(folder) => return Ok(folder),
                None => number += 1,
            }
        }
    }

    fn try_open(path: &Path) -> Result<Option<Self>> {
        let unusable = || format!("cannot use {}; give a writable --store", path.display());
        std::fs::create_dir_all(path).with_context(unusable)?;
        let lock = File::create(path.join("lock")).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => bail!("{}: {error}", unusable()),
        }
        let id = identity(&path.join(IDENTITY_FILE)).with_context(unusable)?;
        Ok(Some(Self { path: path.to_owned(), id, _lock: lock }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The host's name, with enough of the identity to tell its workers apart.
    pub fn default_name(&self) -> String {
        format!("{}-{:04x}", coli_host::name(), self.id >> 48)
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }
}

/// A lost identity costs nothing but a new name: the coordinator still learns what is held.
fn identity(path: &Path) -> Result<u64> {
    let saved = if path.try_exists()? { std::fs::read(path)? } else { Vec::new() };
    let saved = String::from_utf8_lossy(&saved);
    let digits = saved.trim_end().strip_prefix(IDENTITY_PREFIX);
    if let Some(id) = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        return Ok(id);
    }
    let id = RandomState::new().hash_one(path);
    coli_host::write_atomic(path, format!("{IDENTITY_PREFIX}{id:016x}\n").as_bytes())?;
    Ok(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_worker_on_a_host_finds_its_own_folder_and_keeps_its_identity() {
        let parent = tempfile::tempdir().unwrap();
        let open = || Folder::first_free(parent.path()).unwrap();
        let (first, second) = (open(), open());
        assert!(first.path() != second.path() && first.id() != second.id());
        let error = Folder::open(first.path()).err().unwrap();
        assert!(error.to_string().contains("another worker"), "{error}");
        let id = first.id();
        drop(first);
        assert_eq!(open().id(), id);
    }

    #[test]
    fn a_version_1_identity_is_read() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("worker"), "coli worker 1 00000000c0ffee42\n").unwrap();
        assert_eq!(Folder::open(folder.path()).unwrap().id(), 0xc0ffee42);
    }
}
