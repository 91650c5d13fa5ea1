//! The models on this machine, and which files of the hub's cache each of them takes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use coli_checkpoint::partial;
use coli_gguf::{files_under, names};
use coli_hub::{Hub, ModelCache, ModelId};

use super::cached::{Download, REPO_DEPTH, Snapshot, dense_folder};
use super::{apps, conversions};

pub struct Installed {
    /// It works as `--model`.
    pub name: String,
    /// Whose folder it is in.
    pub home: &'static str,
    /// The folder, or the first file of a GGUF.
    pub path: PathBuf,
    pub bytes: u64,
    /// What is known to keep it from running, before it is opened.
    pub obstacle: Option<&'static str>,
}

pub fn list(hub: &Hub, state_dir: &Path) -> Vec<Installed> {
    let installed = |name, home, path: PathBuf, obstacle| Installed {
        name,
        home,
        bytes: model_bytes(&path),
        path,
        obstacle,
    };
    let mut found = Vec::new();
    for repo in hub.cached_ids() {
        let models = cached_models(hub, &repo);
        if models.is_empty() {
            let path = hub.cache(&repo).folder().to_owned();
            let obstacle = Some("the cache has no whole safetensors or GGUF model of it");
            let (name, bytes) = (repo.to_string(), disk_bytes(&path));
            found.push(Installed { name, home: "hub cache", path, bytes, obstacle });
        }
        for Cached { id, path, .. } in models {
            // A file's name may hold characters that a tag cannot.
            let name = id.to_string().parse::<ModelId>().map(|id| id.to_string());
            let name = name.unwrap_or_else(|_| path.display().to_string());
            found.push(installed(name, "hub cache", path, None));
        }
    }
    let converted = conversions::all(state_dir).into_iter();
    found.extend(converted.map(|one| installed(one.name, "conversion", one.folder, None)));
    let of_apps = apps::all().into_iter();
    found.extend(of_apps.map(|one| installed(one.name, one.app, one.file, one.obstacle)));
    found
}

/// The bytes of a folder's files or of a GGUF's parts, with links followed.
fn model_bytes(path: &Path) -> u64 {
    let (folder, files) = match path.file_name().filter(|_| !path.is_dir()) {
        Some(name) => (path.with_file_name(""), names::parts(&name.to_string_lossy())),
        None => (path.to_owned(), files_under(path, 1)),
    };
    let files = files.iter().filter(|name| !path.is_dir() || !names::has_extension(name));
    files.filter_map(|name| folder.join(name).metadata().ok()).map(|file| file.len()).sum()
}

/// The bytes that deleting a file or a folder frees. Links are not followed.
pub fn disk_bytes(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            path.read_dir().into_iter().flatten().flatten().map(|it| disk_bytes(&it.path())).sum()
        }
        found => found.map_or(0, |file| file.len()),
    }
}

/// A model in the hub's cache that is whole or dense-only.
pub struct Cached {
    /// The shortest id that means it.
    pub id: ModelId,
    pub path: PathBuf,
    commit: String,
    /// The first part of a GGUF.
    gguf: Option<String>,
}

fn cached_models(hub: &Hub, repo: &ModelId) -> Vec<Cached> {
    let mut found = Vec::new();
    for commit in hub.cache(repo).snapshots() {
        let snapshot = Snapshot::new(hub, repo, &commit);
        let models = snapshot.gguf_models();
        let ggufs = models.iter().filter_map(|model| Some((Some(model), snapshot.gguf(model)?)));
        for (gguf, download) in snapshot.safetensors().map(|it| (None, it)).into_iter().chain(ggufs)
        {
            let id = repo.with_tag(gguf.map(|model| names::tag_of(&models, model)));
            let mut meant = hub.cache(&id).commits().into_iter();
            let meant = meant.find_map(|commit| Download::at(hub, &id, &commit));
            let is_meant = meant.is_some_and(|meant| meant.folder == download.folder);
            found.push(Cached {
                id: if is_meant { id } else { id.at(&commit) },
                path: download.folder,
                commit: commit.clone(),
                gguf: gguf.cloned(),
            });
        }
    }
    found
}

/// What an id stands for in the hub's cache: one quant if it has a tag, one commit if it has a
/// revision, and else the whole repository.
pub struct Holding {
    pub models: Vec<Cached>,
    /// The files and folders that nothing else in the cache needs.
    pub paths: Vec<PathBuf>,
}

impl Holding {
    pub fn of(hub: &Hub, id: &ModelId) -> Option<Self> {
        let cache = hub.cache(id);
        let mut models = cached_models(hub, &id.repo().parse().ok()?);
        let whole = vec![cache.folder().to_owned()];
        if id.tag().is_none() && !id.is_pinned() {
            return cache.folder().is_dir().then_some(Self { models, paths: whole });
        }
        let commits = match id.is_pinned() {
            true => cache.commits().into_iter().take(1).collect(),
            false => cache.snapshots(),
        };
        let mut paths = Vec::new();
        let mut chosen = Vec::new();
        for commit in commits {
            let snapshot = Snapshot::new(hub, id, &commit);
            let all = snapshot.gguf_models();
            let ggufs: Vec<_> = match id.tag() {
                Some(_) => names::choose(&all, id.tag()).into_iter().map(Some).collect(),
                None => all.iter().map(|model| Some(&**model)).chain([None]).collect(),
            };
            for gguf in ggufs {
                paths.push(dense_folder(&cache, &commit, gguf));
                let parts = gguf.into_iter().flat_map(names::parts);
                paths.extend(parts.map(|part| snapshot.folder().join(part)));
                chosen.push((commit.clone(), gguf.map(str::to_owned)));
            }
            if id.tag().is_none() {
                paths.retain(|path| !path.starts_with(snapshot.folder()));
                paths.push(snapshot.folder());
            }
        }
        paths.retain(|path| path.symlink_metadata().is_ok());
        let count = models.len();
        models.retain(|model| chosen.contains(&(model.commit.clone(), model.gguf.clone())));
        if paths.is_empty() {
            return None;
        }
        let (going, staying): (Vec<_>, Vec<_>) =
            files(&cache).into_iter().partition(|file| paths.iter().any(|it| file.starts_with(it)));
        // A vision tower goes with the last of the quants that share it.
        let is_tower = |file: &PathBuf| {
            names::is_mmproj(&file.file_name().unwrap_or_default().to_string_lossy())
        };
        if models.len() == count && staying.iter().all(is_tower) && !is_fetching(&cache, &paths) {
            return Some(Self { models, paths: whole });
        }
        let needed = blobs(&cache, &staying);
        paths.extend(blobs(&cache, &going).into_iter().filter(|blob| !needed.contains(blob)));
        Some(Self { models, paths })
    }
}

/// Every file of every snapshot.
fn files(cache: &ModelCache) -> Vec<PathBuf> {
    let of_snapshot = |commit: &String| {
        let folder = cache.snapshot(commit);
        files_under(&folder, REPO_DEPTH).into_iter().map(move |name| folder.join(name))
    };
    cache.snapshots().iter().flat_map(of_snapshot).collect()
}

/// The repository's blobs that these files link to.
fn blobs(cache: &ModelCache, files: &[PathBuf]) -> HashSet<PathBuf> {
    let blob = |file: &PathBuf| {
        let target = file.read_link().ok().filter(|it| it.with_file_name("").ends_with("blobs"))?;
        Some(cache.folder().join("blobs").join(target.file_name()?))
    };
    files.iter().filter_map(blob).collect()
}

/// Whether some download outside `paths` has been begun and not finished.
fn is_fetching(cache: &ModelCache, paths: &[PathBuf]) -> bool {
    let blobs = files_under(&cache.folder().join("blobs"), 0);
    let mut dense = cache.assets().read_dir().into_iter().flatten().flatten().map(|it| it.path());
    blobs.iter().any(|name| name.ends_with(".incomplete"))
        || dense.any(|it| it.join("lock").exists() && !partial::is_in(&it) && !paths.contains(&it))
}
