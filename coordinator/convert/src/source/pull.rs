//! Downloading a model into the hub's cache, whole or without its experts.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coli_checkpoint::{CONFIG_FILE, record_digest};
use coli_hub::{Hub, ModelId, Repo};

use super::cached::{Download, dense_folder};
use super::files::{shard_names, small_files};
use super::remote::Remote;
use super::verify::verify_download;
use super::{dense_only, latest};

/// Downloads the hub's latest commit of a model, and replaces any cached file of it that is
/// damaged. Offline, it only checks the cached download.
pub fn pull(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    match Download::find(hub, id).filter(|download| download.is_whole && hub.is_offline()) {
        Some(download) => check_offline(download.folder),
        None => download_and_repair(latest(hub, id)?),
    }
}

/// As [`pull`], but without the routed experts, for a coordinator whose workers hold those.
pub fn pull_dense_only(hub: &Hub, id: &ModelId) -> Result<PathBuf> {
    if let Some(download) = Download::find(hub, id).filter(|_| hub.is_offline()) {
        return check_offline(download.folder);
    }
    let repo = latest(hub, id)?;
    let pinned = repo.pinned_id();
    if Download::at(hub, id, pinned.revision()).is_some_and(|download| download.is_whole) {
        tracing::info!("the cache holds all of {id} already");
        return download_and_repair(repo);
    }
    // The Python client takes a model with no snapshot for a corrupt one.
    repo.repair(&[CONFIG_FILE])?;
    let (remote, folder) = (Remote::new(repo)?, dense_folder(&hub.cache(id), pinned.revision()));
    dense_only::fetch(&remote, &folder)?;
    remote.repo.remember()?;
    Ok(folder)
}

/// Downloads what the cache lacks, and trusts the files that it has.
pub(super) fn download_missing(repo: Repo) -> Result<PathBuf> {
    bring(repo, Repo::download)
}

fn download_and_repair(repo: Repo) -> Result<PathBuf> {
    bring(repo, |repo, names| repo.repair(names).map(|()| names.to_vec()))
}

/// `fetch` brings files into the cache, and returns the names of those whose hash it has checked.
fn bring(
    repo: Repo,
    fetch: impl for<'a> Fn(&Repo, &[&'a str]) -> Result<Vec<&'a str>>,
) -> Result<PathBuf> {
    // The config comes first, since it says whether the rest is worth fetching.
    if repo.cached_file(CONFIG_FILE).is_some() {
        fetch(&repo, &[CONFIG_FILE])?;
    }
    let repo = Remote::new(repo)?.repo;
    fetch(&repo, &small_files().filter(|name| repo.has(name)).collect::<Vec<_>>())?;
    let shards = shard_names(&repo)?;
    for name in fetch(&repo, &shards.iter().map(String::as_str).collect::<Vec<_>>())? {
        if let Some(sha256) = repo.sha256(name) {
            record_digest(&repo.folder().join(name), sha256.parse()?);
        }
    }
    repo.remember()?;
    Ok(repo.folder())
}

fn check_offline(folder: PathBuf) -> Result<PathBuf> {
    let damaged = verify_download(&folder)?.map(|verdict| verdict.damaged).unwrap_or_default();
    let list: String = damaged.iter().map(|path| format!("\n  {}", path.display())).collect();
    ensure!(
        damaged.is_empty(),
        "these files are damaged; unset HF_HUB_OFFLINE to fetch them:{list}"
    );
    Ok(folder)
}
