//! Finding a finished download in the hub's cache, without using the network.

use std::path::{Path, PathBuf};

use coli_checkpoint::{CONFIG_FILE, INDEX_FILE, choose_shards, partial};
use coli_hub::{Hub, ModelCache, ModelId, Repo};

use super::files::{TOOL_TEMPLATE, is_full_set, shard_names, shards_in, small_files};

/// A download that can run.
pub(super) struct Download {
    pub folder: PathBuf,
    pub commit: String,
    /// A download that is not whole is dense-only.
    pub is_whole: bool,
}

impl Download {
    /// The download that `id` means, even if another program has begun on a later commit.
    pub fn find(hub: &Hub, id: &ModelId) -> Option<Self> {
        let commits = hub.cache(id).commits();
        let download = commits.iter().find_map(|commit| Self::at(hub, id, commit))?;
        if download.commit != commits[0] {
            tracing::info!(
                "the cache has only part of a later commit of {id}, so {} is used; `coli pull{}` \
                 updates it",
                download.commit,
                if download.is_whole { "" } else { " --dense-only" }
            );
        }
        Some(download)
    }

    pub fn at(hub: &Hub, id: &ModelId, commit: &str) -> Option<Self> {
        let cache = hub.cache(id);
        let (snapshot, dense) = (cache.snapshot(commit), dense_folder(&cache, commit));
        let is_whole = match hub.cached(id, commit) {
            Some(repo) => has_every_file(&repo),
            None => looks_whole(&snapshot),
        };
        let folder = if is_whole { snapshot } else { partial::is_in(&dense).then_some(dense)? };
        Some(Self { folder, commit: commit.to_owned(), is_whole })
    }
}

/// The folder that a run would use, or else a snapshot that lacks files.
pub fn cached_folder(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    Download::find(hub, id).map(|download| download.folder).or_else(|| {
        let cache = hub.cache(id);
        cache.commits().iter().map(|commit| cache.snapshot(commit)).find(|folder| folder.is_dir())
    })
}

pub(super) fn dense_folder(cache: &ModelCache, commit: &str) -> PathBuf {
    cache.assets().join(format!("dense-{commit}"))
}

fn has_every_file(repo: &Repo) -> bool {
    let has = |name: &str| repo.cached_file(name).is_some();
    // The index comes first, since naming the shards would otherwise fetch it.
    small_files().filter(|&name| repo.has(name) && name != TOOL_TEMPLATE).all(has)
        && shard_names(repo).is_ok_and(|names| names.iter().all(|name| has(name)))
}

/// Judges a snapshot that another client left without a file list, by the shards' own names or by
/// their index.
fn looks_whole(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let indexed = || {
        let index = coli_host::text::read(&folder.join(INDEX_FILE));
        index.and_then(|index| choose_shards(&[], Some(&index)))
    };
    has(CONFIG_FILE)
        && (has("tokenizer.json") || has("tiktoken.model"))
        && (is_full_set(&shards_in(folder))
            || indexed().is_ok_and(|names| names.iter().all(|name| has(name))))
}
