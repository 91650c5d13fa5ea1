//! A checkpoint that stays on the hub and is read by byte range.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::{
    CONFIG_FILE, Checkpoint, Digest, Files, Header, MANIFEST_FILE, Manifest,
    unsupported_quant_method,
};
use coli_host::progress::Progress;
use coli_hub::Repo;
use coli_models::Blueprint;
use rayon::prelude::*;

use super::files::{read_text, shard_names};

/// Ranged reads wait on the network, not on the processor.
const CONNECTIONS: usize = 12;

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
    /// Refuses a model that coli cannot run, before any of its weights is fetched.
    pub(crate) fn new(repo: Repo) -> Result<Self> {
        let name = repo.pinned_id().repo().to_owned();
        let config = serde_json::from_str(&read_text(&repo, CONFIG_FILE)?)
            .with_context(|| format!("{CONFIG_FILE} of {name} is not JSON"))?;
        Blueprint::from_config(&config).with_context(|| format!("cannot run {name}"))?;
        let remote = Self { repo: Arc::new(repo), config };
        if unsupported_quant_method(&remote.config).is_some() {
            // Only the headers can tell whether the weights are what the config says.
            remote.open()?;
        }
        Ok(remote)
    }

    pub(crate) fn small_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.repo.has(name).then(|| self.repo.read(name)).transpose()
    }

    pub(crate) fn open(&self) -> Result<Checkpoint> {
        self.open_with(Box::new(self.clone()))
    }

    /// Fetches the headers. The tensors then come from `files`.
    pub(crate) fn open_with(&self, files: Box<dyn Files>) -> Result<Checkpoint> {
        let (repo, id) = (&*self.repo, self.repo.pinned_id());
        let config = self.config.clone();
        let manifest = repo.has(MANIFEST_FILE).then(|| read_text(repo, MANIFEST_FILE));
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
