//! A checkpoint that stays on the hub and is read by byte range.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::gguf::Part;
use coli_checkpoint::{
    CONFIG_FILE, Checkpoint, Digest, Files, Header, MANIFEST_FILE, Manifest,
    unsupported_quant_method,
};
use coli_host::progress::Progress;
use coli_hub::{ModelId, Repo};
use coli_models::Blueprint;
use rayon::prelude::*;

use super::files::{gguf_parts, read_text, shard_names};

/// Ranged reads wait on the network, not on the processor.
const CONNECTIONS: usize = 12;

#[derive(Clone)]
pub(crate) struct Remote {
    pub(crate) repo: Arc<Repo>,
    weights: Weights,
}

#[derive(Clone)]
enum Weights {
    Safetensors { config: serde_json::Value },
    Gguf { parts: Vec<String> },
}

/// A download that fits the disk and is about to start.
pub struct Pending<'a> {
    pub bytes: u64,
    remote: &'a Remote,
    blueprint: OnceCell<Blueprint>,
}

/// Stops a download by failing.
pub type Approve<'a> = &'a dyn Fn(&Pending) -> Result<()>;

impl<'a> Pending<'a> {
    pub(crate) fn new(remote: &'a Remote, bytes: u64) -> Self {
        Self { bytes, remote, blueprint: OnceCell::new() }
    }

    pub fn id(&self) -> ModelId {
        self.remote.repo.pinned_id()
    }

    /// Describes the model from its headers, which the first call fetches.
    pub fn blueprint(&self) -> Result<&Blueprint> {
        if let Some(known) = self.blueprint.get() {
            return Ok(known);
        }
        let blueprint = Blueprint::new(&Arc::new(self.remote.open()?))?;
        Ok(self.blueprint.get_or_init(|| blueprint))
    }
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
    /// Refuses a model whose config shows that coli cannot run it. A GGUF has no config, and is
    /// judged when its headers are read.
    pub(crate) fn new(repo: Repo) -> Result<Self> {
        if let Some(parts) = gguf_parts(&repo)? {
            return Ok(Self { repo: Arc::new(repo), weights: Weights::Gguf { parts } });
        }
        let name = repo.pinned_id().repo().to_owned();
        let config = serde_json::from_str(&read_text(&repo, CONFIG_FILE)?)
            .with_context(|| format!("{CONFIG_FILE} of {name} is not JSON"))?;
        Blueprint::from_config(&config).with_context(|| format!("cannot run {name}"))?;
        let is_doubtful = unsupported_quant_method(&config).is_some();
        let remote = Self { repo: Arc::new(repo), weights: Weights::Safetensors { config } };
        if is_doubtful {
            // Only the headers can tell whether the weights are what the config says.
            remote.open()?;
        }
        Ok(remote)
    }

    /// The first part of the GGUF, if the model is one.
    pub(crate) fn gguf(&self) -> Option<&str> {
        match &self.weights {
            Weights::Safetensors { .. } => None,
            Weights::Gguf { parts } => parts.first().map(String::as_str),
        }
    }

    /// The vision tower that the repository has for its GGUF.
    pub(crate) fn mmproj(&self) -> Option<&str> {
        coli_gguf::names::mmproj(&self.repo.files().collect::<Vec<_>>(), self.gguf()?)
    }

    pub(crate) fn shard_names(&self) -> Result<Vec<String>> {
        match &self.weights {
            Weights::Safetensors { .. } => shard_names(&self.repo),
            Weights::Gguf { parts } => Ok(parts.clone()),
        }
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
        let folder = Path::new(id.repo());
        let Weights::Safetensors { config } = &self.weights else {
            let parts = self.headers(|name, len, read| Part::read(name, len, len, read))?;
            let location = folder.join(self.gguf().unwrap_or_default());
            return Checkpoint::from_gguf(folder, &location, parts, files);
        };
        let manifest = repo.has(MANIFEST_FILE).then(|| read_text(repo, MANIFEST_FILE));
        let manifest = manifest.map(|text| Manifest::parse(&text?)).transpose()?;
        let headers = self.headers(|name, len, read| Header::read(name, len, read))?;
        Checkpoint::from_headers(folder, config.clone(), manifest, headers, files)
    }

    /// What `parse` makes of each shard's name, length and bytes.
    fn headers<T: Send>(
        &self,
        parse: impl Fn(&str, u64, &ReadAt) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (repo, names) = (&*self.repo, self.shard_names()?);
        let progress = Progress::items("fetching headers", names.len() as u64);
        let header = |name: &String| {
            let read = |offset, buffer: &mut [u8]| repo.read_at(name, offset, buffer);
            let header = parse(name, repo.size(name)?, &read);
            progress.add(1);
            header.with_context(|| format!("{name} of {} on the hub", repo.pinned_id().repo()))
        };
        with_connections(|| names.par_iter().map(header).collect())
    }
}

type ReadAt<'a> = dyn Fn(u64, &mut [u8]) -> Result<()> + 'a;

/// Runs `work` with its parallel iterators on enough threads to hide the network's latency.
pub(crate) fn with_connections<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build()?.install(work)
}
