//! The digests of files that have been hashed, each with the stamp that the file had then.
//!
//! They are kept in the state folder, because a model's folder may be read-only. Every file has
//! an entry of its own, so processes need no lock and interrupted hashing resumes.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use anyhow::Result;
use coli_host::{Stamp, json};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::digest::Digest;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub stamp: Stamp,
    pub sha256: Digest,
}

/// Names the state folder for the whole process. Until then, no digest outlives its checkpoint.
pub fn keep_digests_in(state_dir: &Path) {
    FOLDER.get_or_init(|| state_dir.join("digests"));
}

/// Spares the hashing of a file that the caller has just verified, such as a download.
pub fn record_digest(path: &Path, sha256: Digest) {
    if let Ok(stamp) = File::open(path).and_then(|file| Stamp::of(&file)) {
        put(path, &Entry { stamp, sha256 });
    }
}

pub(crate) fn get(path: &Path) -> Option<Entry> {
    json::read(&entry_path(path)?).ok()
}

/// A failure costs only time, so it is a warning.
pub(crate) fn put(path: &Path, entry: &Entry) {
    static WARNING: Once = Once::new();
    let write =
        |to: PathBuf| -> Result<()> { coli_host::write_atomic(&to, &serde_json::to_vec(entry)?) };
    if let Some(Err(error)) = entry_path(path).map(write) {
        WARNING.call_once(|| {
            tracing::warn!(
                "{error:#}; every start will hash the weights until --state-dir is writable"
            );
        });
    }
}

fn entry_path(file: &Path) -> Option<PathBuf> {
    let folder = FOLDER.get()?;
    let name = xxh3_128(file.canonicalize().ok()?.as_os_str().as_encoded_bytes());
    Some(folder.join(format!("{name:032x}.json")))
}
