//! Opening a model on this machine: checking it, sharing out the RAM and starting the store.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::Catalog;
use coli_device::gpu;
use coli_kernels::ThreadPool;
use coli_kernels::simd::Kernel;
use coli_models::{Blueprint, Footprint, Quant};
use coli_store::budget::{self, Budget, Limits, Needs};
use coli_store::{Store, StoreOptions};

use crate::card::Card;
use crate::draft_setting::Draft;
use crate::shortcuts::Shortcuts;
use crate::vision::Source;

/// A model's checkpoints. They differ when only the dense part has been converted.
#[derive(Clone)]
pub struct Weights {
    pub dense: Arc<Checkpoint>,
    pub experts: Arc<Checkpoint>,
}

impl Weights {
    /// A name for these weights, which a change to any byte of them changes.
    pub fn fingerprint(&self) -> Result<String> {
        let (dense, experts) = (self.dense.fingerprint()?, self.experts.fingerprint()?);
        Ok(if dense == experts { dense } else { format!("{dense}-{experts}") })
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let checkpoint = Arc::new(Checkpoint::open(folder)?);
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

/// How to run a model. Whatever is `None` is chosen automatically.
#[derive(Clone, Default)]
pub struct Options {
    /// Activations, expert outputs and caches stay in f32.
    pub exact: bool,
    pub threads: Option<usize>,
    /// The most weight bytes to multiply in a second; `None` is no limit.
    pub compute_limit: Option<f64>,
    /// The ceiling, in bytes.
    pub ram: Option<u64>,
    /// RAM within the ceiling that the caller keeps for itself, such as a server's requests.
    pub reserved: u64,
    pub context: Option<usize>,
    pub chunk: Option<usize>,
    /// Leaves room for the logits of every token of a step.
    pub all_logits: bool,
    /// The most tokens that an image becomes.
    pub image_tokens: Option<usize>,
    pub draft: Draft,
    pub shortcuts: Shortcuts,
    /// Unless this says otherwise, no card is used.
    pub gpu: gpu::Settings,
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
    /// The context is longer than this, past which the weights depart from the model.
    pub lossy_past: Option<usize>,
    pub budget: Budget,
    pub thread_pool: Arc<ThreadPool>,
    pub store: Arc<Store>,
    pub card: Option<Card>,
    /// The error says why the model cannot see.
    pub vision: Result<Source>,
    /// A cluster sets this to have its workers take slices of the dense matrices.
    pub offload: Option<Arc<dyn coli_device::Offload>>,
    pub draft: Draft,
    pub shortcuts: Shortcuts,
}

impl Local {
    /// As [`Engine::sees`](crate::Engine::sees), before the dense weights are read.
    pub fn sees(&self) -> Result<()> {
        self.vision.as_ref().map(drop).map_err(|reason| anyhow!("{reason:#}"))
    }

    pub fn open(weights: Weights, options: Options) -> Result<Self> {
        Kernel::from_env()?;
        let Options { draft, shortcuts, .. } = options;
        let mut blueprint =
            Blueprint::with_experts(&weights.dense, &weights.experts, options.exact)?;
        blueprint.set_drafting(options.draft != Draft::OFF);
        let ceiling =
            options.ram.unwrap_or_else(|| budget::default_ceiling(coli_host::available_memory()));
        let limits = Limits { ceiling, context: options.context, chunk: options.chunk };
        let thread_pool =
            ThreadPool::new(options.threads.unwrap_or_else(coli_host::default_threads));
        let thread_pool = Arc::new(thread_pool.with_compute_limit(options.compute_limit));
        let needs_of = |blueprint: &Blueprint| {
            let mut needs = needs(blueprint, thread_pool.threads());
            needs.scratch_fixed += options.reserved;
            needs.scratch_per_token += if options.all_logits { 4 * needs.vocab as u64 } else { 0 };
            if let (Some(limit), None) = (blueprint.lossy_past, options.context) {
                needs.model_context = needs.model_context.min(limit);
            }
            needs
        };
        if draft == Draft::Auto && Budget::new(&needs_of(&blueprint), limits).is_err() {
            // The model may still fit without its draft layer.
            blueprint.set_drafting(false);
        }
        let (needs, longest) = (needs_of(&blueprint), blueprint.dimensions.max_context);
        ensure!(
            options.context.is_none_or(|context| context <= longest),
            "the context asked for is longer than the {longest} tokens that this model supports; lower --ctx"
        );
        let vision =
            Source::find([&weights.dense, &weights.experts], &blueprint, options.image_tokens);
        let tower = vision.as_ref().ok().map(|source| &source.described);
        let card = Card::start(&options.gpu, &blueprint, tower, &needs, limits, &thread_pool)?;
        let budget = match &card {
            Some(card) => card.budget(&needs, limits)?,
            None => Budget::new(&needs, limits)?,
        };
        let lossy_past = blueprint.lossy_past.filter(|&limit| budget.context > limit);
        warn_of_a_missing_indexer(blueprint.lossy_past, lossy_past.is_some());
        let catalog = Arc::new(blueprint.running_catalog());
        let store = StoreOptions {
            cache_bytes: budget.cache_bytes(0, 1),
            reads_in_flight: budget.reads_in_flight,
            gpu: card.as_ref().map(|card| Arc::clone(&card.gpu)),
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
            lossy_past,
            budget,
            thread_pool,
            store,
            offload: None,
            card,
            vision,
            draft,
            shortcuts,
        })
    }
}

fn warn_of_a_missing_indexer(limit: Option<usize>, lossy: bool) {
    let lack = "these weights lack the sparse-attention indexer";
    match limit {
        Some(limit) if lossy => {
            tracing::warn!("{lack}, so past {limit} tokens the answers are not the model's own");
        }
        Some(limit) => {
            tracing::warn!(
                "{lack}, so the context ends at {limit} tokens; a longer --ctx is lossy"
            );
        }
        None => {}
    }
}

/// The figures that the RAM budget starts from, for a model that runs on so many threads.
pub fn needs(blueprint: &Blueprint, threads: usize) -> Needs {
    let Footprint { state_fixed, state_per_token, scratch_per_token, workspace } =
        blueprint.footprint();
    let catalog = blueprint.running_catalog();
    let expert_sizes = catalog.layers.iter().map(|layer| layer.resident_bytes() as u64);
    Needs {
        dense: blueprint.dense_bytes(None),
        dense_by_quant: Quant::ALL
            .map(|quant| (quant.name(), blueprint.dense_bytes(Some(quant))))
            .to_vec(),
        state_fixed,
        state_per_token,
        scratch_per_token,
        scratch_fixed: workspace.fixed_bytes(threads),
        scratch_per_position: workspace.bytes_per_position(threads),
        largest_expert: expert_sizes.max().unwrap_or(0),
        all_experts: catalog.resident_bytes(),
        vocab: blueprint.dimensions.vocab,
        model_context: blueprint.dimensions.max_context,
    }
}
