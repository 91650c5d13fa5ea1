//! Downloads from the Hugging Face hub into the cache that `huggingface_hub` uses too.
//!
//! [`Hub::latest`] pins a model id to one commit and lists its files. The resulting [`Repo`]
//! downloads whole files or reads byte ranges of them. Every call blocks, so keep them off an
//! async runtime's threads, and the program must have installed a `rustls` provider. This crate
//! does not know which files a model needs.

mod cache;
mod download;
mod hash;
mod http;
mod id;
mod listing;
mod refusal;
mod repo;
mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};

pub use crate::cache::{ModelCache, lock};
pub use crate::download::{cannot_write, incomplete_path};
pub use crate::hash::file_matches;
use crate::http::Http;
pub use crate::id::ModelId;
pub use crate::refusal::AccessDenied;
pub use crate::repo::Repo;
pub use crate::settings::Settings;

/// A hub and the cache of what came from it. Making one does not touch the network.
#[derive(Clone)]
pub struct Hub {
    http: Arc<Http>,
}

impl Hub {
    pub fn new(settings: Settings) -> Self {
        Self { http: Arc::new(Http::new(settings)) }
    }

    /// The hub that the `HF_*` environment variables describe.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Settings::from_env()?))
    }

    pub fn is_offline(&self) -> bool {
        self.http.settings.offline
    }

    pub fn cache(&self, id: &ModelId) -> ModelCache {
        ModelCache::new(&self.http.settings.cache, id)
    }

    /// Every repository of which the cache has anything.
    pub fn cached_ids(&self) -> Vec<ModelId> {
        ModelCache::ids_in(&self.http.settings.cache)
    }

    /// One commit of a model, if the cache has its file list. This never uses the network.
    pub fn cached(&self, id: &ModelId, commit: &str) -> Option<Repo> {
        let cache = self.cache(id);
        let listing = cache.listing(commit)?;
        Some(Repo::new(self.http.clone(), cache, commit.to_owned(), listing))
    }

    /// The commit that the hub has now for this id.
    pub fn latest(&self, id: &ModelId) -> Result<Repo> {
        let (commit, listing) = listing::fetch(&self.http, id)
            .with_context(|| format!("cannot look up {id} at {}", self.http.settings.endpoint))?;
        Ok(Repo::new(self.http.clone(), self.cache(id), commit, listing))
    }
}
