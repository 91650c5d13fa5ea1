//! What hashing has shown about files, so that the next start need not read them again.
//!
//! It is kept in the state folder, because a model's folder may be read-only. Every fact has a
//! file of its own, so processes need no lock and interrupted hashing resumes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use anyhow::Result;
use coli_host::{Stamp, json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::digest::Digest;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// What can be remembered about a path.
#[derive(Clone, Copy)]
pub(crate) enum Fact {
    /// A file's [`StampedDigest`].
    Sha256,
    /// The state of a container's folder when all of its checksums held.
    SoundContainer,
    /// The state of a container's folder when the checksums of its largest tensors held.
    SoundTables,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StampedDigest {
    pub stamp: Stamp,
    pub sha256: Digest,
}

/// Names the state folder for the whole process. Until then, no digest outlives its checkpoint.
pub fn keep_digests_in(state_dir: &Path) {
    FOLDER.get_or_init(|| state_dir.join("digests"));
}

/// The state folder of the whole process, once it has been named.
pub fn state_dir() -> Option<&'static Path> {
    FOLDER.get()?.parent()
}

/// Spares the hashing of a file that the caller has just verified, such as a download.
pub fn record_digest(path: &Path, sha256: Digest) {
    if let Ok(stamp) = File::open(path).and_then(|file| Stamp::of(&file)) {
        put(Fact::Sha256, path, &StampedDigest { stamp, sha256 });
    }
}

pub(crate) fn get<T: DeserializeOwned>(fact: Fact, about: &Path) -> Option<T> {
    json::read(&entry_path(fact, about)?).ok()
}

/// A failure costs only time, so it is a warning.
pub(crate) fn put(fact: Fact, about: &Path, value: &impl Serialize) {
    static WARNING: Once = Once::new();
    let write =
        |to: PathBuf| -> Result<()> { coli_host::write_atomic(&to, &serde_json::to_vec(value)?) };
    if let Some(Err(error)) = entry_path(fact, about).map(write) {
        WARNING.call_once(|| {
            tracing::warn!(
                "{error:#}; every start will hash the weights until --state-dir is writable"
            );
        });
    }
}

pub(crate) fn forget(fact: Fact, about: &Path) {
    let _ = entry_path(fact, about).map(fs::remove_file);
}

fn entry_path(fact: Fact, about: &Path) -> Option<PathBuf> {
    let folder = FOLDER.get()?;
    let name = xxh3_128(about.canonicalize().ok()?.as_os_str().as_encoded_bytes());
    let extension = match fact {
        Fact::Sha256 => "sha256",
        Fact::SoundContainer => "container",
        Fact::SoundTables => "tables",
    };
    Some(folder.join(format!("{name:032x}.{extension}")))
}

#[cfg(test)]
mod tests {
    use coli_host::progress::Progress;

    use super::*;
    use crate::{Checkpoint, WeightFile};

    /// The state folder belongs to the process, so one test covers all that is kept in it.
    #[test]
    fn what_is_remembered_ends_with_a_write_or_with_damage() {
        let root = tempfile::tempdir().unwrap();
        keep_digests_in(root.path());

        // Each write has the size of the last, and follows its hashing as closely as it can.
        let path = root.path().join("weights");
        for byte in 0..5 {
            fs::write(&path, [byte; 100]).unwrap();
            let file = WeightFile::open(&path).unwrap();
            assert_eq!(file.known_digest(), None);
            file.compute_digest(&Progress::bytes("hashing", 100)).unwrap();
            let remembered = WeightFile::open(&path).unwrap().known_digest();
            assert_eq!(remembered, Some(Digest::of(&[byte; 100])));
        }

        let folder =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/container-v1");
        let container = || Checkpoint::open(&folder).unwrap();
        assert!(!container().is_known_sound());
        container().note_sound();
        assert!(container().is_known_sound());
        let _ = container().damaged(0, "a matrix");
        assert!(!container().is_known_sound());
    }
}
