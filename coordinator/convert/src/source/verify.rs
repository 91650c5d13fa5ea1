//! Checking every byte of a download against the hashes that the cache has for it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coli_checkpoint::partial::{self, Index, ranges_path};
use coli_gguf::names;
use coli_host::progress::Progress;
use coli_hub::{ModelCache, file_matches};
use rayon::prelude::*;

use super::cached::REPO_DEPTH;
use super::files::{shards_in, small_files};

/// What a download's files turned out to be. Links are followed, so each path is the real file's.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The number of files that match their hash.
    pub sound: usize,
    /// The weights that differ from their hash or cannot be read.
    pub damaged: Vec<PathBuf>,
    /// The configs and other small files that differ from the hub's, perhaps on purpose.
    pub edited: Vec<PathBuf>,
    /// The files whose hash is not known.
    pub unchecked: Vec<PathBuf>,
    /// The command that makes every file the hub's again.
    pub repair: String,
}

struct Expected {
    path: PathBuf,
    hash: Option<String>,
    is_weights: bool,
}

/// Reads all of a snapshot or a GGUF in the hub's cache, or of a dense-only download. Any other
/// path gives `None`.
pub fn verify_download(folder: &Path) -> Result<Option<Verdict>> {
    let small = small_files().filter(|name| folder.join(name).exists()).map(String::from).collect();
    let (files, repair) = if partial::is_in(folder) {
        let index = Index::read(folder)?;
        let commit = index.model.rsplit('@').next().unwrap_or_default();
        let cache = ModelCache::of_snapshot(&folder.join("../../snapshots").join(commit));
        let mut files = listed(cache.as_ref(), folder, small, false);
        files.extend(index.shards.iter().map(|(name, shard)| Expected {
            path: ranges_path(folder, name),
            hash: shard.ranges_sha256.map(|digest| digest.to_string()),
            is_weights: true,
        }));
        (files, index.repair_command())
    } else if let Some(InSnapshot { cache, snapshot, name }) = InSnapshot::of_file(folder) {
        let repair = format!("coli pull {}", cache.id().with_tag(Some(names::stem(&name))));
        (listed(Some(&cache), snapshot, names::parts(&name), true), repair)
    } else if let Some(cache) = ModelCache::of_snapshot(folder) {
        let mut files = listed(Some(&cache), folder, small, false);
        files.extend(listed(Some(&cache), folder, shards_in(folder), true));
        (files, format!("coli pull {}", cache.id()))
    } else {
        return Ok(None);
    };

    let total = files.iter().filter_map(|file| Some(file.path.metadata().ok()?.len())).sum();
    let progress = Progress::bytes("checking files", total);
    let check = |file: &Expected| {
        Some(file_matches(&file.path, file.hash.as_ref()?, |read| progress.add(read)))
    };
    let results: Vec<_> = files.par_iter().with_max_len(1).map(check).collect();
    let mut verdict = Verdict { repair, ..Verdict::default() };
    for (file, result) in files.into_iter().zip(results) {
        let path = coli_host::canonical(&file.path).unwrap_or(file.path);
        match result {
            None => verdict.unchecked.push(path),
            Some(Ok(true)) => verdict.sound += 1,
            Some(Ok(false)) if !file.is_weights => verdict.edited.push(path),
            Some(Ok(false)) => verdict.damaged.push(path),
            Some(Err(error)) => {
                tracing::warn!("{error:#}");
                verdict.damaged.push(path);
            }
        }
    }
    Ok(Some(verdict))
}

/// A file of the hub's cache.
struct InSnapshot<'a> {
    cache: ModelCache,
    snapshot: &'a Path,
    name: String,
}

impl<'a> InSnapshot<'a> {
    fn of_file(path: &'a Path) -> Option<Self> {
        let mut folders = path.is_file().then(|| path.ancestors().skip(1).take(REPO_DEPTH + 1))?;
        folders.find_map(|snapshot| {
            let name = path.strip_prefix(snapshot).ok()?.to_str()?.replace('\\', "/");
            Some(Self { cache: ModelCache::of_snapshot(snapshot)?, snapshot, name })
        })
    }
}

fn listed(
    cache: Option<&ModelCache>,
    folder: &Path,
    names: Vec<String>,
    is_weights: bool,
) -> Vec<Expected> {
    let hashes = cache.map(|cache| cache.hashes(cache.id().revision(), &names));
    let hashes = hashes.unwrap_or_else(|| vec![None; names.len()]);
    let expected = |(name, hash)| Expected { path: folder.join(name), hash, is_weights };
    names.into_iter().zip(hashes).map(expected).collect()
}
