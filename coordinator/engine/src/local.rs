//! Opening a model on this machine: checking it, sharing out the RAM and starting the store.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::Catalog;
use coli_convert::source;
use coli_kernels::ThreadPool;
use coli_kernels::simd::Kernel;
use coli_models::model::Blueprint;
use coli_store::budget::{self, Budget, Limits};
use coli_store::{Store, StoreOptions};

use super::Shortcuts;
use crate::draft::Draft;

/// A model's checkpoints. They differ when only the dense part has been converted.
#[derive(Clone)]
pub struct Weights {
    pub dense: Arc<Checkpoint>,
    pub experts: Arc<Checkpoint>,
}

impl Weights {
    pub fn open(folder: &Path) -> Result<Self> {
        let checkpoint = Arc::new(source::open(folder)?);
        Ok(Self { dense: Arc::clone(&checkpoint), experts: checkpoint })
    }

    /// Takes from a container that was converted from these weights whatever it holds.
    pub fn converted(self, container: &Path) -> Result<Self> {
        let converted = Self::open(container)?;
        let has_experts =
            converted.experts.manifest().is_none_or(|manifest| !manifest.experts.is_empty());
        Ok(if has_experts { converted } else { Self { dense: converted.dense, ..self } })
    }
}

/// `None` is automatic.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Activations, expert outputs and caches stay in f32.
    pub exact: bool,
    pub threads: Option<usize>,
    /// The ceiling, in bytes.
    pub ram: Option<u64>,
    pub context: Option<usize>,
    pub chunk: Option<usize>,
    /// Leaves room for the logits of every token of a step.
    pub all_logits: bool,
    pub draft: Draft,
    pub shortcuts: Shortcuts,
    /// The budget sets the cache's size and the reads in flight.
    pub store: StoreOptions,
}

/// A checked model with its store, before the dense weights are read. A cluster can be put
/// around the store at this point.
pub struct Local {
    pub weights: Weights,
    pub blueprint: Blueprint,
    pub catalog: Arc<Catalog>,
    pub ceiling: u64,
    pub budget: Budget,
    pub thread_pool: Arc<ThreadPool>,
    pub store: Arc<Store>,
    pub draft: Draft,
    pub shortcuts: Shortcuts,
}

impl Local {
    pub fn open(weights: Weights, options: Options) -> Result<Self> {
        Kernel::from_env()?;
        let Options { draft, shortcuts, .. } = options;
        let mut blueprint =
            Blueprint::with_experts(&weights.dense, &weights.experts, options.exact)?;
        blueprint.set_drafting(options.draft != Draft::OFF);
        let ceiling =
            options.ram.unwrap_or_else(|| budget::default_ceiling(coli_host::available_memory()));
        let limits = Limits { ceiling, context: options.context, chunk: options.chunk };
        if draft == Draft::Auto && Budget::new(&blueprint.needs(), limits).is_err() {
            // The model may still fit without its draft layer.
            blueprint.set_drafting(false);
        }
        let mut needs = blueprint.needs();
        if options.all_logits {
            needs.scratch_per_token += 4 * needs.vocab as u64;
        }
        let longest = needs.model_context;
        ensure!(
            options.context.is_none_or(|context| context <= longest),
            "the context asked for is longer than the {longest} tokens that this model supports; lower --ctx"
        );
        let budget = Budget::new(&needs, limits)?;
        let thread_pool =
            Arc::new(ThreadPool::new(options.threads.unwrap_or_else(coli_host::default_threads)));
        let catalog = Arc::new(blueprint.running_catalog());
        let store = StoreOptions {
            cache_bytes: budget.cache_bytes(0, 1),
            reads_in_flight: budget.reads_in_flight,
            ..options.store
        };
        let store = Store::open(
            Arc::clone(&weights.experts),
            Arc::clone(&catalog),
            Arc::clone(&thread_pool),
            store,
        )?;
        Ok(Self {
            weights,
            blueprint,
            catalog,
            ceiling,
            budget,
            thread_pool,
            store,
            draft,
            shortcuts,
        })
    }
}
