//! Whole models into the hub's cache.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coli_hub::{Hub, ModelId, Repo};

/// What the engine and the text layer read beside the weights, where a model has them.
pub(crate) const SUPPORT_FILES: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tiktoken.model",
    "encoding/encoding_dsv4.py",
];
const INDEX_FILE: &str = "model.safetensors.index.json";

/// Downloads the hub's latest commit of a model; offline, it checks the cached one.
pub fn pull(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    if hub.is_offline() { cached_or_pull(hub, id) } else { download(&latest(hub, id)?) }
}

pub(super) fn cached_or_pull(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    let is_whole = |folder: &PathBuf| match hub.cached(id) {
        Some(repo) => needed_files(&repo).iter().all(|name| repo.cached_file(name).is_some()),
        None => looks_whole(folder),
    };
    match hub.cached_folder(id).filter(is_whole) {
        Some(folder) => Ok(folder),
        None => download(&latest(hub, id)?),
    }
}

/// `models/granite` is as likely a mistyped folder as a hub id, so a failure speaks of both.
fn latest(hub: &Hub, id: &ModelId) -> Result<Repo> {
    let repo = hub.latest(id).map_err(|error| {
        let nearby = super::nearby_folders(Path::new(id.repo()));
        error.context(format!("there is no folder {id}{nearby}, so it was taken for a hub id"))
    })?;
    ensure!(
        repo.size("config.json").is_ok() && weight_files(&repo).next().is_some(),
        "{id} lacks config.json or safetensors weights; name the publisher's own repository, \
         not a GGUF or other export"
    );
    Ok(repo)
}

fn download(repo: &Repo) -> Result<PathBuf> {
    let folder = repo.download(&needed_files(repo))?;
    repo.remember()?;
    Ok(folder)
}

fn needed_files(repo: &Repo) -> Vec<&str> {
    let small = SUPPORT_FILES.into_iter().chain([INDEX_FILE]);
    small.filter(|name| repo.size(name).is_ok()).chain(weight_files(repo)).collect()
}

/// Subfolders and `consolidated` files hold other exports of the same weights.
fn weight_files(repo: &Repo) -> impl Iterator<Item = &str> {
    repo.files().map(|(name, _)| name).filter(|name| {
        name.ends_with(".safetensors") && !name.contains('/') && !name.starts_with("consolidated")
    })
}

/// Judges a snapshot that another client left without a file list, by the shards' own names.
fn looks_whole(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let totals = names.iter().filter(|name| has(name)).filter_map(|name| {
        name.strip_suffix(".safetensors")?.rsplit_once("-of-")?.1.parse::<usize>().ok()
    });
    let totals: Vec<_> = totals.collect();
    has("config.json")
        && (has("tokenizer.json") || has("tiktoken.model"))
        && (has("model.safetensors") || totals.first() == Some(&totals.len()))
}
