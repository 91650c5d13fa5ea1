//! Downloads from the Hugging Face hub into its standard cache.
//!
//! [`Hub::open`] pins a model id to one commit and lists its files. The resulting [`Repo`]
//! downloads whole files or reads byte ranges of them. Every call blocks, so keep them off an
//! async runtime's threads. This crate does not know which files a model needs.

mod cache;
mod download;
mod http;
mod id;
mod listing;
#[cfg(any(test, feature = "mock"))]
pub mod mock;
mod repo;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use crate::download::{ensure_space, matches_cached_hash};
pub use crate::id::ModelId;
pub use crate::repo::Repo;
pub use crate::settings::Settings;
use crate::{cache::RepoCache, http::Http};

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

    /// The cache's snapshot of this model, whole or not. It never uses the network.
    pub fn cached_folder(&self, id: &ModelId) -> Option<PathBuf> {
        let cache = self.cache(id);
        Some(cache.snapshot(&cache.commit(id)?)).filter(|folder| folder.is_dir())
    }

    /// The commit that the cache knows, if it has its file list. It never uses the network.
    pub fn cached(&self, id: &ModelId) -> Option<Repo> {
        let cache = self.cache(id);
        let commit = cache.commit(id)?;
        let listing = cache.listing(&commit)?;
        Some(Repo::new(self.http.clone(), cache, id.clone(), commit, listing))
    }

    /// The commit that the hub has now for this id.
    pub fn latest(&self, id: &ModelId) -> Result<Repo> {
        let (commit, listing) = listing::fetch(&self.http, id)
            .with_context(|| format!("cannot look up {id} at {}", self.http.settings.endpoint))?;
        Ok(Repo::new(self.http.clone(), self.cache(id), id.clone(), commit, listing))
    }

    /// The commit that the cache knows, or else the latest.
    pub fn open(&self, id: &ModelId) -> Result<Repo> {
        self.cached(id).map_or_else(|| self.latest(id), Ok)
    }

    pub fn is_offline(&self) -> bool {
        self.http.settings.offline
    }

    /// A folder for what other tools must not mistake for this model's files, such as parts of them.
    pub fn assets_folder(&self, id: &ModelId) -> PathBuf {
        self.cache(id).assets()
    }

    fn cache(&self, id: &ModelId) -> RepoCache {
        RepoCache::new(&self.http.settings.cache, id)
    }
}
