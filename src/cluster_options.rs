//! The flags that make a command coordinate a cluster.

use std::sync::Arc;

use anyhow::Result;
use coli_coordinator::engine::Local;
use coli_worker::Experts;
use coli_worker::store::StoreOptions;

#[derive(Clone, clap::Args)]
#[group(id = "cluster")]
pub struct Args {}

/// The experts that an engine will use.
pub struct Link {
    pub experts: Arc<dyn Experts>,
}

impl Args {
    /// Adjusts the local store before it opens.
    pub fn prepare(&self, _store: &mut StoreOptions) -> Result<()> {
        Ok(())
    }

    /// Starts listening for workers, if asked to. `model` is what `--model` said.
    pub fn listen(&self, _model: &str, local: &Local) -> Result<Link> {
        Ok(Link { experts: local.store.clone() })
    }
}

impl Link {
    /// Returns once work may start.
    pub fn wait_for_workers(&self) -> Result<()> {
        Ok(())
    }
}
