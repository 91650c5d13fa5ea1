//! The folders of saved prefixes, one for each model: listing, adding and deleting their files.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coli_kernels::NUMERICS_VERSION;

use super::file::{self, Header, Unusable};
use super::index::Cached;
use super::prefix::{Prefix, hash_label};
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
pub fn scan(folder: &Path) -> Result<Vec<Cached<PathBuf>>> {
    // These were left by a writer that was killed.
    delete(files(folder, PARTIAL_EXTENSION)?);
    let describe = |path: &PathBuf| -> Result<_, Unusable> {
        let (metadata, Header { prefix, .. }) = (path.metadata()?, file::describe(path)?);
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

/// Adds to the file if it holds the first `saved` tokens, and else writes it whole or not at all. It
/// is not synced: one that a power cut tore fails a checksum, and is computed again.
pub fn write(
    folder: &Path,
    path: &Path,
    prefix: &Prefix,
    sequence: &Sequence,
    saved: usize,
) -> Result<()> {
    let ensure_room = |saved| {
        let fits = sequence.bytes_since(saved) < coli_host::free_space(folder)? / 2;
        ensure!(fits, "it would take over half of the free space");
        Ok(())
    };
    if saved > 0 {
        ensure_room(saved)?;
        if file::append(path, prefix, sequence, saved)? {
            return Ok(());
        }
    }
    ensure_room(0)?;
    let fill = |partial: &fs::File| file::write(partial, prefix, sequence);
    Ok(coli_host::write_private_with(path, PARTIAL_EXTENSION, fill)?)
}

pub fn delete(paths: impl IntoIterator<Item = PathBuf>) {
    for path in paths {
        // Another process that shares the folder may have been first.
        let _ = fs::remove_file(path);
    }
}

/// Deletes the files of a [`Caching::conversation`](crate::scheduler::Caching::conversation), for
/// every model. Those of release 0.1.0 name no conversation, and all go.
pub fn forget(state_dir: &Path, conversation: &str) -> Result<()> {
    let label = hash_label(conversation);
    for folder in model_folders(state_dir)? {
        for path in [files(&folder, EXTENSION)?, files(&folder, PARTIAL_EXTENSION)?].concat() {
            let outcome = match file::describe(&path) {
                Ok(header) if header.prefix.tags.conversation == label => fs::remove_file(&path),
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

/// Deletes the prefixes of every model that earlier numerics computed. Nothing can use them, no
/// budget counts them, and they hold their conversations' text.
pub fn delete_outdated(state_dir: &Path) -> Result<()> {
    let is_outdated = |folder: &PathBuf| {
        let key = folder.file_name().unwrap_or_default().to_string_lossy();
        let mut parts = key.split('-').skip_while(|part| !["rounded", "exact"].contains(part));
        let numerics = parts.nth(1).and_then(|number| number.parse::<u32>().ok());
        numerics.is_some_and(|numerics| numerics < NUMERICS_VERSION)
    };
    for folder in model_folders(state_dir)?.into_iter().filter(is_outdated) {
        unless_missing(fs::remove_dir_all(&folder))
            .with_context(|| format!("cannot delete {}; delete it by hand", folder.display()))?;
    }
    Ok(())
}

fn model_folders(state_dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(list(&state_dir.join(ROOT))?.into_iter().filter(|path| path.is_dir()).collect())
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
