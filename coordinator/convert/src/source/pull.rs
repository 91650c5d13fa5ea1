//! Downloading a model into the hub's cache, whole or without its experts.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{CONFIG_FILE, record_digest};
use coli_hub::{Hub, ModelId, Repo, cannot_write};
use coli_models::has_tower;

use super::cached::{Download, Snapshot, dense_folder};
use super::files::{gguf_parts, small_files};
use super::remote::{Approve, Pending, Remote};
use super::verify::verify_download;
use super::{dense_only, latest};

/// Downloads the hub's latest commit of a model, and replaces any cached file of it that is
/// damaged. Offline, it only checks the cached download.
pub fn pull(hub: &Hub, id: &ModelId, approve: Approve) -> Result<PathBuf> {
    match Download::find(hub, id).filter(|download| download.is_whole && hub.is_offline()) {
        Some(download) => check_offline(download.folder),
        None => download_and_repair(latest(hub, id)?, approve),
    }
}

/// As [`pull`], but without the routed experts, for a coordinator whose workers hold those.
pub fn pull_dense_only(hub: &Hub, id: &ModelId, approve: Approve) -> Result<PathBuf> {
    if let Some(download) = Download::find(hub, id).filter(|_| hub.is_offline()) {
        return check_offline(download.folder);
    }
    let repo = latest(hub, id)?;
    let (pinned, gguf) = (repo.pinned_id(), gguf_parts(&repo)?.map(|parts| parts[0].clone()));
    let snapshot = Snapshot::new(hub, id, pinned.revision());
    let cached = gguf.as_ref().map_or_else(|| snapshot.safetensors(), |own| snapshot.gguf(own));
    if cached.is_some_and(|download| download.is_whole) {
        tracing::info!("the cache holds all of {id} already");
        return download_and_repair(repo, approve);
    }
    // The Python client takes a model with no snapshot for a corrupt one.
    match gguf {
        Some(_) => {
            fs::create_dir_all(repo.folder()).with_context(|| cannot_write(&repo.folder()))?
        }
        None => repo.repair(&[CONFIG_FILE])?,
    }
    let remote = Remote::new(repo)?;
    let folder = dense_folder(&hub.cache(id), pinned.revision(), remote.gguf());
    dense_only::fetch(&remote, &folder, approve)?;
    remote.repo.remember()?;
    Ok(folder)
}

/// Downloads what the cache lacks, and trusts the files that it has.
pub(super) fn download_missing(repo: Repo, approve: Approve) -> Result<PathBuf> {
    bring(repo, approve, Repo::download)
}

fn download_and_repair(repo: Repo, approve: Approve) -> Result<PathBuf> {
    bring(repo, approve, |repo, names| repo.repair(names).map(|()| names.to_vec()))
}

/// `fetch` brings files into the cache, and returns the names of those whose hash it has checked.
fn bring(
    repo: Repo,
    approve: Approve,
    fetch: impl for<'a> Fn(&Repo, &[&'a str]) -> Result<Vec<&'a str>>,
) -> Result<PathBuf> {
    // The config comes first, since it says whether the rest is worth fetching.
    if repo.cached_file(CONFIG_FILE).is_some() {
        fetch(&repo, &[CONFIG_FILE])?;
    }
    let remote = Remote::new(repo)?;
    let (repo, gguf) = (&remote.repo, remote.gguf());
    fetch(
        repo,
        &small_files().filter(|name| gguf.is_none() && repo.has(name)).collect::<Vec<_>>(),
    )?;
    let fetch_shards = |names: &[&str]| {
        for name in fetch(repo, names)? {
            if let Some(sha256) = repo.sha256(name) {
                record_digest(&repo.folder().join(name), sha256.parse()?);
            }
        }
        anyhow::Ok(())
    };
    let shards = remote.shard_names()?;
    let (cached, missing): (Vec<_>, Vec<_>) =
        shards.iter().map(String::as_str).partition(|name| repo.cached_file(name).is_some());
    // The checks below read the headers of cached shards, so those are repaired first.
    fetch_shards(&cached)?;
    if !missing.is_empty() {
        let pending = Pending::new(&remote, repo.room_for(&missing)?);
        if gguf.is_some() {
            pending.blueprint()?;
        }
        approve(&pending)?;
        fetch_shards(&missing)?;
    }
    if let Some(tower) = remote.mmproj()
        && has_tower(remote.open()?.config())
    {
        fetch_shards(&[tower])?;
    }
    repo.remember()?;
    Ok(gguf.map_or(repo.folder(), |first| repo.folder().join(first)))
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
