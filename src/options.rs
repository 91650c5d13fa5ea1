//! The flags that commands share, and the way from them to a loaded engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use coli_convert::source::{self, Approve, Source, conversions};
use coli_engine::{CacheRoute, Draft, Engine, Local, Options, Shortcuts, Weights};
use coli_hub::Hub;
use coli_kernels::simd::Kernel;
use coli_models::{Blueprint, Quant};
use coli_store::budget::{self, Limits};
use coli_store::{Experts, StoreOptions};
use indicatif::DecimalBytes;

use crate::cluster_options::{self, Link};
use crate::download;
use crate::gpu_options::{self, GpuArgs};
use crate::quantity::amount;

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// Which model, and where its learned state goes.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A folder, a GGUF file, a hub id such as owner/name or owner/name:Q4_K_M, or a name from
    /// `coli list`
    #[arg(long, env = "COLI_MODEL", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Quantise once into the state folder, and run that: int4 or int8
    #[arg(long, value_name = "FORMAT")]
    pub quant: Option<Quant>,
    /// The release, a folder or a hub id, that supplies the indexer which colibri's GLM containers
    /// lack [default: the publisher's, for GLM-5.2]
    #[arg(long, value_name = "MODEL")]
    pub indexer_from: Option<String>,
    /// Where converted models, expert heat, chats and saved prompts go [default: the user's cache folder]
    #[arg(long, env = "COLI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

/// What this machine may use. Workers take these too.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Resources")]
pub struct ResourceArgs {
    /// Threads for matmuls and attention, at most one for each CPU; 0 is one for each physical core
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(0..=1024))]
    pub threads: Option<usize>,
    /// A ceiling on the whole process, in GB of 10^9 bytes; 0 is automatic
    #[arg(long, value_name = "GB", value_parser = amount)]
    pub ram: Option<f64>,
    #[command(flatten)]
    pub gpu: GpuArgs,
    /// Cache at most N experts a layer in RAM on average; 0 is no cache
    #[arg(long, value_name = "N")]
    pub cap: Option<usize>,
    /// Cap expert reads from each folder; 0 is no cap
    #[arg(long, value_name = "MB_PER_S", value_parser = amount)]
    pub disk_limit: Option<f64>,
    /// Cap the weights that this process multiplies, by sleeping; 0 is no cap
    #[arg(long, value_name = "GB_PER_S", value_parser = compute_limit)]
    compute_limit: Option<f64>,
    /// Also read experts from this full or partial copy; may be repeated
    #[arg(long, env = "COLI_MODEL_MIRROR", value_name = "DIR")]
    pub mirror: Vec<PathBuf>,
    /// Whether expert reads bypass the page cache [default: when RAM is short]
    #[arg(long, value_name = "on|off", hide_possible_values = true, value_parser = clap::builder::BoolishValueParser::new())]
    pub direct: Option<bool>,
    /// Do not read the next layer's likely experts ahead
    #[arg(long)]
    pub no_lookahead: bool,
}

#[derive(Clone, clap::Args)]
pub struct EngineArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Keep activations, expert outputs and the KV cache in f32
    #[arg(long)]
    pub exact: bool,
    /// The longest sequence in tokens; 0 is what the model and the RAM allow
    #[arg(long, value_name = "N")]
    pub ctx: Option<usize>,
    /// Tokens in one prefill step; 0 is automatic
    #[arg(long, value_name = "N")]
    pub chunk: Option<usize>,
    /// Tokens to guess and verify in each step, or auto; the text is the same [default: auto, but
    /// 0 for benchmarks]
    #[arg(long, value_name = "N|auto")]
    pub draft: Option<Draft>,
    /// The most tokens that an image may take; a larger one is shrunk
    #[arg(long, value_name = "N", default_value_t = coli_image::DEFAULT_TOKENS)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    image_tokens: usize,
    /// A command that has images sets this, so that a model which cannot see is not loaded.
    #[arg(skip)]
    pub must_see: bool,
    #[command(flatten)]
    shortcuts: ShortcutArgs,
    #[command(flatten)]
    pub resources: ResourceArgs,
    #[command(flatten)]
    pub cluster: cluster_options::Args,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Lossy shortcuts")]
struct ShortcutArgs {
    /// In decode, prefer cached experts to slightly better ones on disk
    #[arg(long)]
    cache_route: bool,
    /// With --cache-route, always keep each token's J best experts
    #[arg(long, value_name = "J", default_value_t = 2)]
    route_j: usize,
    /// With --cache-route, take substitutes only from its M best [default: 1.5 times its experts]
    #[arg(long, value_name = "M")]
    route_m: Option<usize>,
    /// Keep only the heaviest experts that carry this share of a token's weight
    #[arg(long, value_name = "P", value_parser = share)]
    expert_top_p: Option<f32>,
    /// Keep only each token's K heaviest experts
    #[arg(long, value_name = "K")]
    expert_top_k: Option<usize>,
    /// In decode, drop a token's lightest uncached experts until it has N
    #[arg(long, value_name = "N")]
    expert_budget: Option<usize>,
}

impl ShortcutArgs {
    fn shortcuts(&self) -> Shortcuts {
        Shortcuts {
            cache_route: self
                .cache_route
                .then_some(CacheRoute { keep: self.route_j, within: self.route_m }),
            top_p: unless_zero(self.expert_top_p).filter(|share| *share < 1.0),
            top_k: unless_zero(self.expert_top_k),
            budget: unless_zero(self.expert_budget),
        }
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("use a number from 0 to 1")
}

/// A lower limit would take hours over a single token of the smallest model.
fn compute_limit(text: &str) -> Result<f64, &'static str> {
    let is_usable = |limit: &f64| *limit == 0.0 || *limit >= 1e-6;
    amount(text).ok().filter(is_usable).ok_or("use 0, or a number from 0.000001 such as 2.5")
}

/// Many flags take 0 to mean "automatic" or "off".
fn unless_zero<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

impl ModelArgs {
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(coli_host::default_state_dir)
    }

    /// Takes the model that a command's first argument names, which outranks `--model`.
    pub fn prefer(&mut self, first_argument: Option<String>) {
        if let Some(model) = first_argument {
            self.model = model;
        }
    }

    /// The model's own folder or GGUF file, downloaded first if need be.
    pub fn folder(&self) -> Result<PathBuf> {
        self.resolve(&download::ask_if_large)
    }

    fn resolve(&self, approve: Approve) -> Result<PathBuf> {
        if let (Some(quant), Source::Hub(id)) = (self.quant, Source::parse(&self.model)?)
            && let Some(copy) =
                conversions::kept_copy(&self.state_dir(), &Hub::from_env()?, &id, quant)
        {
            return Ok(copy);
        }
        source::resolve(&self.model, approve)
    }

    /// The weights in `folder`, converted first if `--quant` asks for that.
    pub fn weights(&self, folder: &Path) -> Result<Weights> {
        let (mut weights, state_dir) = (Weights::open(folder)?, self.state_dir());
        if let Some(quant) = self.quant {
            let blueprint = Blueprint::new(&weights.dense)?;
            let container = coli_convert::quantised(&weights.dense, &blueprint, quant, &state_dir)?;
            weights = weights.converted(&container)?;
        }
        weights.dense =
            source::with_indexer(&weights.dense, self.indexer_from.as_deref(), &state_dir)?;
        Ok(weights)
    }
}

impl ResourceArgs {
    pub fn threads(&self) -> Option<usize> {
        unless_zero(self.threads)
    }

    pub fn ram_bytes(&self) -> Option<u64> {
        unless_zero(self.ram).map(|gigabytes| (gigabytes * 1e9) as u64)
    }

    /// The limit in bytes a second.
    pub fn compute_limit(&self) -> Option<f64> {
        unless_zero(self.compute_limit).map(|gigabytes| gigabytes * 1e9)
    }

    pub fn store_options(&self) -> StoreOptions {
        StoreOptions {
            cap: self.cap,
            disk_limit: unless_zero(self.disk_limit).map(|megabytes| megabytes * 1e6),
            direct: self.direct,
            lookahead: !self.no_lookahead,
            mirrors: self.mirror.clone(),
            ..StoreOptions::default()
        }
    }
}

impl EngineArgs {
    /// As [`ModelArgs::folder`], but a model that would not fit the RAM is not downloaded.
    pub fn folder(&self) -> Result<PathBuf> {
        self.model.resolve(&|pending| {
            let Options { ram, context, chunk, .. } = self.options();
            let ceiling =
                ram.unwrap_or_else(|| budget::default_ceiling(coli_host::available_memory()));
            download::ensure_fit(pending, self.model.quant, Limits { ceiling, context, chunk })?;
            download::ask_if_large(pending)
        })
    }

    /// Loads the model in `folder`, which comes from [`Self::folder`].
    pub fn load(&self, folder: &Path) -> Result<Arc<Engine>> {
        self.load_with(folder, |_| {})
    }

    /// As [`Self::load`], with a command's own changes to the options.
    pub fn load_with(
        &self,
        folder: &Path,
        adjust: impl FnOnce(&mut Options),
    ) -> Result<Arc<Engine>> {
        self.load_watched(folder, adjust, |_| {})
    }

    /// As [`Self::load_with`]. `watch` is shown the link to the cluster before any wait for workers.
    pub fn load_watched(
        &self,
        folder: &Path,
        adjust: impl FnOnce(&mut Options),
        watch: impl FnOnce(&Link),
    ) -> Result<Arc<Engine>> {
        let mut options = self.options();
        adjust(&mut options);
        self.cluster.prepare(&mut options.store)?;
        let mut local = Local::open(self.model.weights(folder)?, options)?;
        if self.must_see {
            local.sees()?;
        }
        log_settings(&self.model.model, &local);
        let link = self.cluster.listen(&mut local, self.model.state_dir())?;
        watch(&link);
        let engine = Arc::new(Engine::load(local, Arc::clone(&link.experts))?);
        link.wait_for_workers()?;
        Ok(engine)
    }

    pub fn options(&self) -> Options {
        Options {
            image_tokens: Some(self.image_tokens),
            exact: self.exact,
            threads: self.resources.threads(),
            compute_limit: self.resources.compute_limit(),
            ram: self.resources.ram_bytes(),
            context: unless_zero(self.ctx),
            chunk: unless_zero(self.chunk),
            all_logits: false,
            reserved: 0,
            draft: self.draft.unwrap_or(Draft::Auto),
            shortcuts: self.shortcuts.shortcuts(),
            gpu: self.resources.gpu.settings(self.model.state_dir()),
            store: StoreOptions {
                state_dir: Some(self.model.state_dir()),
                ..self.resources.store_options()
            },
        }
    }
}

fn log_settings(model: &str, local: &Local) {
    let Local { blueprint, catalog, budget, .. } = local;
    let format = catalog
        .layers
        .last()
        .map(|layer| format!(", experts in {}", layer.encodings[0]))
        .unwrap_or_default();
    tracing::info!(
        "{model}: {}{format}{}",
        blueprint.family,
        if blueprint.exact { ", exact" } else { "" }
    );
    if local.shortcuts != Shortcuts::default() {
        tracing::warn!("routing shortcuts are on, so the answers are not the model's own");
    }
    let experts = catalog.resident_bytes();
    tracing::info!(
        "{} ({}), RAM ceiling {}, dense weights {}, cache for {} of {} of experts, context {}, chunk {}, draft {}",
        local.thread_pool,
        Kernel::selected().name(),
        DecimalBytes(local.ceiling),
        DecimalBytes(
            blueprint.dense_bytes(None) - local.card.as_ref().map_or(0, |card| card.ram.freed)
        ),
        DecimalBytes(Experts::cache_bytes(&*local.store).min(experts)),
        DecimalBytes(experts),
        budget.context,
        budget.chunk,
        local.draft,
    );
    local
        .card
        .iter()
        .for_each(|card| tracing::info!("{}", gpu_options::summary(&card.gpu, experts)));
}
