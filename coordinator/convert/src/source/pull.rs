//! Models into the hub's cache, whole or without their experts.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coli_checkpoint::{CONFIG_FILE, INDEX_FILE, MANIFEST_FILE};
use coli_hub::{Hub, ModelId, Repo};

use super::partial;
use super::remote::{Remote, is_full_set, shard_names};

/// What the engine and the text layer read beside the weights, where a model has them.
pub(crate) const SUPPORT_FILES: [&str; 9] = [
    CONFIG_FILE,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tiktoken.model",
    "encoding/encoding_dsv4.py",
];

/// Downloads the hub's latest commit of a model; offline, it checks the cached one.
pub fn pull(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    match cached(hub, id).filter(|_| hub.is_offline()) {
        Some(folder) => Ok(folder),
        None => download(&Remote::new(latest(hub, id)?)?.repo),
    }
}

/// Fetches all of a model but its routed experts, for a coordinator whose workers hold those.
pub fn pull_dense_only(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    if let Some(folder) = cached(hub, id) {
        tracing::info!("the cache holds all of {id} already");
        return Ok(folder);
    }
    if let Some(folder) = cached_dense(hub, id).filter(|_| hub.is_offline()) {
        return Ok(folder);
    }
    let remote = Remote::new(latest(hub, id)?)?;
    let folder = dense_folder(hub, &remote.repo);
    partial::fetch(&remote, &folder)?;
    // The Python client takes a model with no snapshot for a corrupt one.
    remote.repo.download(&[CONFIG_FILE])?;
    remote.repo.remember()?;
    Ok(folder)
}

pub(super) fn cached_or_pull(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    if let Some(folder) = cached(hub, id) {
        return Ok(folder);
    }
    if let Some(folder) = cached_dense(hub, id) {
        tracing::info!("only the dense part of {id} is here; `coli pull` fetches its experts too");
        return Ok(folder);
    }
    download(&Remote::new(latest(hub, id)?)?.repo)
}

/// The snapshot folder, if the cache has every file that we need. It never uses the network.
pub(crate) fn cached(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    hub.cached_folder(id).filter(|folder| match hub.cached(id) {
        Some(repo) => {
            let has = |name: &str| repo.cached_file(name).is_some();
            // The index comes first, since naming the shards may read it.
            small_files(&repo).all(has)
                && shard_names(&repo).is_ok_and(|names| names.iter().all(|name| has(name)))
        }
        None => looks_whole(folder),
    })
}

pub(super) fn cached_dense(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    Some(dense_folder(hub, &hub.cached(id)?))
        .filter(|folder| coli_checkpoint::partial::is_in(folder))
}

fn dense_folder(hub: &Hub, repo: &Repo) -> PathBuf {
    let id = repo.pinned_id();
    hub.assets_folder(&id).join(format!("dense-{}", id.revision()))
}

/// `models/granite` is as likely a mistyped folder as a hub id, so a failure speaks of both.
pub(crate) fn latest(hub: &Hub, id: &ModelId) -> Result<Repo> {
    let repo = hub.latest(id).map_err(|error| {
        let nearby = super::nearby_folders(Path::new(id.repo()));
        error.context(format!("there is no folder {id}{nearby}, so it was taken for a hub id"))
    })?;
    ensure!(
        repo.size(CONFIG_FILE).is_ok() && repo.files().any(|(name, _)| is_shard(name)),
        "{id} lacks {CONFIG_FILE} or safetensors weights; name the publisher's own repository, \
         not a GGUF or other export"
    );
    Ok(repo)
}

/// Subfolders hold other exports of the same weights.
pub(super) fn is_shard(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.contains('/') && !name.starts_with('.')
}

fn download(repo: &Repo) -> Result<PathBuf> {
    repo.download(&small_files(repo).collect::<Vec<_>>())?;
    let shards = shard_names(repo)?;
    let folder = repo.download(&shards.iter().map(String::as_str).collect::<Vec<_>>())?;
    repo.remember()?;
    Ok(folder)
}

fn small_files(repo: &Repo) -> impl Iterator<Item = &str> {
    let names = SUPPORT_FILES.into_iter().chain([INDEX_FILE, MANIFEST_FILE]);
    names.filter(|name| repo.size(name).is_ok())
}

/// Judges a snapshot that another client left without a file list, by the shards' own names.
fn looks_whole(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    has(CONFIG_FILE)
        && (has("tokenizer.json") || has("tiktoken.model"))
        && is_full_set(&names.filter(|name| is_shard(name) && has(name)).collect::<Vec<_>>())
}
