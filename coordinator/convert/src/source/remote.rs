//! A checkpoint that stays on the hub and is read by byte range.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{
    CONFIG_FILE, Checkpoint, Digest, Files, Header, INDEX_FILE, MANIFEST_FILE, Manifest,
    indexed_shards,
};
use coli_host::progress::Progress;
use coli_hub::Repo;
use coli_models::model::Blueprint;
use rayon::prelude::*;

use super::pull::is_shard;

/// Ranged reads wait on the network, not on the processor.
const CONNECTIONS: usize = 12;
const MAX_SMALL_FILE_BYTES: u64 = 500_000_000;

#[derive(Clone)]
pub(crate) struct Remote {
    pub(crate) repo: Arc<Repo>,
    config: serde_json::Value,
}

impl Files for Remote {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.repo.read_at(file, offset, buffer)
    }

    fn sha256(&self, file: &str) -> Option<Digest> {
        self.repo.sha256(file)?.parse().ok()
    }
}

impl Remote {
    /// Refuses a model that we cannot run, before any of its weights is fetched.
    pub(crate) fn new(repo: Repo) -> Result<Self> {
        let name = repo.pinned_id().repo().to_owned();
        let config = serde_json::from_str(&text(&repo, CONFIG_FILE)?)
            .with_context(|| format!("{CONFIG_FILE} of {name} on the hub is not JSON"))?;
        Blueprint::from_config(&config).with_context(|| format!("cannot run {name}"))?;
        Ok(Self { repo: Arc::new(repo), config })
    }

    pub(crate) fn small_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.repo.size(name).is_ok().then(|| whole(&self.repo, name)).transpose()
    }

    pub(crate) fn open(&self) -> Result<Checkpoint> {
        self.open_with(Box::new(self.clone()))
    }

    /// Fetches the config and the headers; tensors then come from `files`.
    pub(crate) fn open_with(&self, files: Box<dyn Files>) -> Result<Checkpoint> {
        let (repo, id) = (&*self.repo, self.repo.pinned_id());
        let config = self.config.clone();
        let manifest = repo.size(MANIFEST_FILE).is_ok().then(|| text(repo, MANIFEST_FILE));
        let manifest = manifest.map(|text| Manifest::parse(&text?)).transpose()?;
        let names = shard_names(repo)?;
        let progress = Progress::items("fetching headers", names.len() as u64);
        let header = |name: &String| {
            let read = |offset, buffer: &mut [u8]| repo.read_at(name, offset, buffer);
            let header = Header::read(name, repo.size(name)?, read);
            progress.add(1);
            header.with_context(|| format!("{name} of {} on the hub", id.repo()))
        };
        let headers = with_connections(|| names.par_iter().map(header).collect())?;
        Checkpoint::from_headers(Path::new(id.repo()), config, manifest, headers, files)
    }
}

/// Runs `work` with its parallel iterators on enough threads to hide the network's latency.
pub(crate) fn with_connections<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build()?.install(work)
}

fn whole(repo: &Repo, name: &str) -> Result<Vec<u8>> {
    if let Some(path) = repo.cached_file(name) {
        return std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
    }
    let size = repo.size(name)?;
    ensure!(size <= MAX_SMALL_FILE_BYTES, "{name} on the hub is absurdly large ({size} bytes)");
    let mut bytes = vec![0; size as usize];
    repo.read_at(name, 0, &mut bytes)?;
    Ok(bytes)
}

fn text(repo: &Repo, name: &str) -> Result<String> {
    let text =
        String::from_utf8(whole(repo, name)?).with_context(|| format!("{name} is not text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The shards that a whole copy would open: those of the index, or else all. An index can run to
/// 60 MB, so it is read only if the names leave a doubt.
pub(super) fn shard_names(repo: &Repo) -> Result<Vec<String>> {
    let shards = repo.files().filter(|(name, _)| is_shard(name));
    let names: Vec<_> = shards.map(|(name, _)| name.to_owned()).collect();
    if is_full_set(&names) || repo.size(INDEX_FILE).is_err() {
        return Ok(names);
    }
    let indexed = indexed_shards(&text(repo, INDEX_FILE)?);
    let indexed = indexed.with_context(|| format!("{INDEX_FILE} on the hub is damaged"))?;
    Ok(names.into_iter().filter(|name| indexed.contains(name)).collect())
}

/// Whether these are one unsharded file, or as many files as each `-of-N` says.
pub(super) fn is_full_set(names: &[String]) -> bool {
    let total = |name: &str| name.strip_suffix(".safetensors")?.rsplit_once("-of-")?.1.parse().ok();
    names == ["model.safetensors"]
        || (!names.is_empty() && names.iter().all(|name| total(name) == Some(names.len())))
}
