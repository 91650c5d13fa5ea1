//! Finding a finished download in the hub's cache, without using the network.

use std::path::{Path, PathBuf};

use coli_checkpoint::{CONFIG_FILE, INDEX_FILE, choose_shards, partial};
use coli_gguf::{files_under, names};
use coli_hub::{Hub, ModelCache, ModelId, Repo};

use super::files::{
    OPTIONAL_FILES, has_safetensors, is_full_set, shard_names, shards_in, small_files,
};

/// How many levels of folders a repository may put around a GGUF.
pub(super) const REPO_DEPTH: usize = 4;

/// A download that can run.
pub(super) struct Download {
    /// Of a whole GGUF, this is its first file.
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
        // Each quant of a repository may have been fetched at another commit.
        if download.commit != commits[0] && id.tag().is_none() {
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
        let snapshot = Snapshot::new(hub, id, commit);
        if id.tag().is_some() {
            return snapshot.gguf(names::choose(&snapshot.gguf_models(), id.tag()).ok()?);
        }
        if snapshot.repo.as_ref().is_some_and(has_safetensors) {
            return snapshot.safetensors();
        }
        snapshot.safetensors().or_else(|| {
            let mut here = snapshot.gguf_models();
            here.retain(|model| snapshot.gguf(model).is_some());
            snapshot.gguf(names::choose(&here, None).ok()?)
        })
    }
}

/// What the cache has of one commit.
pub(super) struct Snapshot {
    cache: ModelCache,
    commit: String,
    /// Older clients keep no file list.
    repo: Option<Repo>,
}

impl Snapshot {
    pub fn new(hub: &Hub, id: &ModelId, commit: &str) -> Self {
        Self { cache: hub.cache(id), commit: commit.to_owned(), repo: hub.cached(id, commit) }
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn safetensors(&self) -> Option<Download> {
        let is_whole = match &self.repo {
            Some(repo) => has_safetensors(repo) && has_every_file(repo),
            None => looks_whole(&self.folder()),
        };
        self.whole_or_dense(is_whole.then(|| self.folder()), None)
    }

    /// The commit's GGUF models as far as they are known, whether or not they are here.
    pub fn gguf_models(&self) -> Vec<String> {
        match &self.repo {
            Some(repo) => names::models(repo.files()),
            None => names::models(files_under(&self.folder(), REPO_DEPTH)),
        }
    }

    pub fn gguf(&self, model: &str) -> Option<Download> {
        let has = |part: &String| match &self.repo {
            Some(repo) => repo.cached_file(part).is_some(),
            None => self.folder().join(part).is_file(),
        };
        let whole = names::parts(model).iter().all(has).then(|| self.folder().join(model));
        self.whole_or_dense(whole, Some(model))
    }

    fn whole_or_dense(&self, whole: Option<PathBuf>, gguf: Option<&str>) -> Option<Download> {
        let (is_whole, dense) = (whole.is_some(), dense_folder(&self.cache, &self.commit, gguf));
        let folder = whole.or_else(|| partial::is_in(&dense).then_some(dense))?;
        Some(Download { folder, commit: self.commit.clone(), is_whole })
    }
}

/// The folder that a run would use, or else a snapshot that lacks files.
pub fn cached_folder(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    Download::find(hub, id).map(|download| download.folder).or_else(|| {
        let cache = id.tag().is_none().then(|| hub.cache(id))?;
        cache.commits().iter().map(|commit| cache.snapshot(commit)).find(|folder| folder.is_dir())
    })
}

/// Where the dense-only download of the safetensors lies, or that of a GGUF with this first part.
pub(super) fn dense_folder(cache: &ModelCache, commit: &str, gguf: Option<&str>) -> PathBuf {
    let model = gguf.map(|model| format!("-{}", names::stem(model))).unwrap_or_default();
    cache.assets().join(format!("dense-{commit}{model}"))
}

fn has_every_file(repo: &Repo) -> bool {
    let has = |name: &str| repo.cached_file(name).is_some();
    // The index comes first, since naming the shards would otherwise fetch it.
    small_files().filter(|&name| repo.has(name) && !OPTIONAL_FILES.contains(&name)).all(has)
        && shard_names(repo).is_ok_and(|names| names.iter().all(|name| has(name)))
}

/// Judges a snapshot that another client left without a file list, by its index or else by the
/// shards' own names.
fn looks_whole(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let indexed = || {
        let index = coli_host::text::read(&folder.join(INDEX_FILE));
        index.and_then(|index| choose_shards(&[], Some(&index)))
    };
    has(CONFIG_FILE)
        && ["tokenizer.json", "tiktoken.model", "qwen.tiktoken"].into_iter().any(has)
        && match indexed() {
            // The index comes first, since gpt-oss has three shards that are numbered `-of-00002`.
            Ok(names) if names.iter().any(|name| has(name)) => names.iter().all(|name| has(name)),
            _ => is_full_set(&shards_in(folder)),
        }
}
