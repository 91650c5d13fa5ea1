//! The folders of saved prefixes, one for each model: listing, adding and deleting their files.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::file::{self, Header, Unusable};
use super::index::Cached;
use super::prefix::{Prefix, hash_label, message_ends};
use crate::Sequence;

const ROOT: &str = "prefixes";
const EXTENSION: &str = "prefix";
const PARTIAL_EXTENSION: &str = "partial";

/// Creates the folder of a model's state key, which only its owner may read.
pub fn create(state_dir: &Path, key: &str) -> Result<PathBuf> {
    let folder = state_dir.join(ROOT).join(key);
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    let created = builder.recursive(true).create(&folder);
    created.with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Lists a folder's usable prefixes, least recently used first, and clears it of damaged files.
pub fn scan(folder: &Path, stop_ids: &[u32]) -> Result<Vec<Cached<PathBuf>>> {
    // These were left by a writer that was killed.
    delete(files(folder, PARTIAL_EXTENSION)?);
    let describe = |path: &PathBuf| -> Result<_, Unusable> {
        let (metadata, Header { version, mut prefix }) = (path.metadata()?, file::describe(path)?);
        if version == 1 {
            prefix.tags.boundaries.extend(message_ends(&prefix.tokens, stop_ids));
        }
        Ok((metadata.modified()?, Cached { prefix, bytes: metadata.len(), state: path.clone() }))
    };
    let mut found = Vec::new();
    for path in files(folder, EXTENSION)? {
        found.extend(describe(&path).inspect_err(|cause| reject(&path, cause)));
    }
    found.sort_by_key(|(used, _)| *used);
    Ok(found.into_iter().map(|(_, entry)| entry).collect())
}

/// Warns of a file that cannot be used, and deletes it only if it is proved damaged.
pub fn reject(path: &Path, cause: &Unusable) {
    if let Unusable::Damaged(_) = cause {
        tracing::warn!("discarding {}: {cause}", path.display());
        delete([path.to_owned()]);
    } else {
        tracing::warn!("passing over {}: {cause}", path.display());
    }
}

/// A name for a new file. It is random, so that no other process's or release's file is replaced.
pub fn new_path(folder: &Path) -> PathBuf {
    folder.join(format!("{:016x}.{EXTENSION}", RandomState::new().hash_one(())))
}

/// Writes a file whole or not at all. It is not synced: one that a power cut tore fails its
/// checksum, and is computed again.
pub fn write(folder: &Path, path: &Path, prefix: &Prefix, sequence: &Sequence) -> Result<()> {
    let free = coli_host::free_space(folder)?;
    ensure!(sequence.bytes() < free / 2, "it would take over half of the free space");
    let partial = tempfile::NamedTempFile::with_suffix_in(format!(".{PARTIAL_EXTENSION}"), folder)?;
    file::write(partial.as_file(), prefix, sequence)?;
    partial.persist(path)?;
    Ok(())
}

pub fn delete(paths: impl IntoIterator<Item = PathBuf>) {
    for path in paths {
        // Another process that shares the folder may have been first.
        let _ = fs::remove_file(path);
    }
}

/// Deletes the files of a [`Caching::conversation`](crate::scheduler::Caching::conversation), for
/// every model.
pub fn forget(state_dir: &Path, conversation: &str) -> Result<()> {
    let label = hash_label(conversation);
    delete_where(state_dir, "", |header| header.prefix.tags.conversation == label)
}

/// Deletes the version 1 files, which name no conversation, in the folders whose names start with
/// `key`.
pub fn forget_unlabelled(state_dir: &Path, key: &str) -> Result<()> {
    delete_where(state_dir, key, |header| header.version == 1)
}

fn delete_where(state_dir: &Path, key: &str, unwanted: impl Fn(&Header) -> bool) -> Result<()> {
    let named = |folder: &PathBuf| {
        folder.is_dir() && folder.file_name().is_some_and(|n| n.to_string_lossy().starts_with(key))
    };
    for folder in list(&state_dir.join(ROOT))?.into_iter().filter(named) {
        for path in [files(&folder, EXTENSION)?, files(&folder, PARTIAL_EXTENSION)?].concat() {
            let outcome = match file::describe(&path) {
                Ok(header) if unwanted(&header) => fs::remove_file(&path),
                Ok(_) | Err(Unusable::Newer(_)) => Ok(()),
                // It may hold the text that is to go, and nothing can use it.
                Err(Unusable::Damaged(_)) => fs::remove_file(&path),
                Err(Unusable::Unreadable(error)) => Err(error),
            };
            unless_missing(outcome).with_context(|| {
                format!("cannot check or delete {}; delete it by hand", path.display())
            })?;
        }
    }
    Ok(())
}

fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = list(folder)?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    Ok(paths)
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    unless_missing(paths).with_context(|| format!("cannot list {}", folder.display()))
}

fn unless_missing<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}
