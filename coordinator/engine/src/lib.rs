//! The engine: a loaded model, steps over batches of sequences, and the scheduling of requests.
//!
//! This crate knows no HTTP API and no hub, and reaches the routed experts through [`Experts`] alone.

pub mod card;
pub mod draft;
mod draft_setting;
pub mod generate;
mod local;
mod micro_batch;
pub mod quiz;
mod routing;
pub mod scheduler;
pub mod score;
mod shortcuts;
mod stats;
mod step;
mod union;
mod vision;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::expert::ExpertId;
use coli_device::gpu::Gpu;
use coli_device::{Cpu, Offload};
use coli_kernels::{NUMERICS_VERSION, Rows, ThreadPool};
use coli_models::Blueprint;
use coli_store::budget::Budget;
use coli_store::{Experts, Store};

use card::{Card, CardStats};
use shortcuts::LayerShortcuts;
use stats::{Clocks, Phase};
use vision::{Loans, Vision};

pub use draft_setting::Draft;
pub use local::{Local, Options, Weights, needs};
pub use routing::Routing;
pub use shortcuts::{CacheRoute, Shortcuts};
pub use stats::{RouteCounts, Stats};
pub use step::{Entry, Logits, Output, Step};
pub use vision::{Audience, Images};

pub use coli_device::Sequence;

/// A start waits this long for a card to fill with experts, which goes on afterwards.
const CARD_WARMING: Duration = Duration::from_secs(2);

pub struct Engine {
    weights: Weights,
    cpu: Cpu,
    card: Option<Card>,
    /// Its name lives as long as the figures that carry it.
    card_name: &'static str,
    /// The RAM that has gone back to the weights of a card that failed.
    returned_bytes: AtomicU64,
    store: Arc<Store>,
    lossy_past: Option<usize>,
    blueprint: Blueprint,
    budget: Budget,
    thread_pool: Arc<ThreadPool>,
    experts: Arc<dyn Experts>,
    offload: Option<Arc<dyn Offload>>,
    state_key: String,
    draft: Draft,
    shortcuts: Shortcuts,
    clocks: Clocks,
    routing: Routing,
    running_tokens: AtomicUsize,
    /// The error says why the model cannot see.
    vision: Result<Vision>,
    loans: Loans,
}

impl Engine {
    /// An engine whose experts all run on this machine.
    pub fn open(weights: Weights, options: Options) -> Result<Self> {
        let local = Local::open(weights, options)?;
        let store = Arc::clone(&local.store);
        Self::load(local, store)
    }

    /// Reads the dense weights. `experts` is the local store, or something around it.
    pub fn load(local: Local, experts: Arc<dyn Experts>) -> Result<Self> {
        let Local {
            weights,
            blueprint,
            catalog,
            budget,
            thread_pool,
            draft,
            shortcuts,
            lossy_past,
            offload,
            card,
            store,
            vision,
            ..
        } = local;
        let cpu = Cpu::new(Arc::clone(&thread_pool), blueprint.exact).with_offload(offload.clone());
        let deadline = Instant::now() + CARD_WARMING;
        weights.dense.verify_tensors()?;
        card.iter().try_for_each(|card| blueprint.load_onto(&weights.dense, &card.gpu))?;
        blueprint.load(&weights.dense, &cpu)?;
        store.wait_for_card(deadline);
        card.iter().for_each(|card| card.gpu.reset_counts());
        let mode = if blueprint.exact { "exact" } else { "rounded" };
        let state_key = format!(
            "{}-{mode}-{NUMERICS_VERSION}{}{}",
            weights.fingerprint()?,
            shortcuts.key(),
            if lossy_past.is_some() { "-lossy-no-indexer" } else { "" }
        );
        offload.iter().for_each(|offload| offload.adopt(&state_key, blueprint.matmul_groups()));
        coli_host::release_free_memory();
        let (clocks, running_tokens) = Default::default();
        Ok(Self {
            weights,
            cpu,
            card_name: card.as_ref().map_or("", |card| card.gpu.description().name.clone().leak()),
            card,
            returned_bytes: AtomicU64::new(0),
            store,
            lossy_past,
            blueprint,
            budget,
            thread_pool,
            experts,
            offload,
            state_key,
            draft,
            shortcuts,
            clocks,
            routing: Routing::new(&catalog),
            running_tokens,
            vision: vision.map(Vision::from),
            loans: Loans::default(),
        })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The length past which answers are not the model's own, if the context is longer than that.
    pub fn lossy_past(&self) -> Option<usize> {
        self.lossy_past
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    pub fn experts(&self) -> &dyn Experts {
        &*self.experts
    }

    pub fn thread_pool(&self) -> &Arc<ThreadPool> {
        &self.thread_pool
    }

    /// The card, even if it has failed.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.card.as_ref().map(|card| &*card.gpu)
    }

    /// The experts on this machine's card, in rising order.
    pub fn experts_on_card(&self) -> Vec<ExpertId> {
        self.store.on_card()
    }

    /// The card, unless it has failed. The weights that only it had are then back in RAM.
    fn working_gpu(&self) -> Result<Option<&Gpu>> {
        let Some(card) = self.card.as_ref().filter(|card| card.gpu.failure().is_some()) else {
            return Ok(self.gpu());
        };
        card.gpu.retire();
        if self.returned_bytes.load(Ordering::Relaxed) < card.returning_bytes() {
            card.ensure_weights_can_return(
                self.budget.cache_bytes(coli_device::live_bytes(), self.chunk()),
            )?;
            self.returned_bytes.store(card.returning_bytes(), Ordering::Relaxed);
            self.make_room(0, self.running_tokens.load(Ordering::Relaxed));
        }
        self.blueprint.restore(&self.weights.dense)?;
        Ok(None)
    }

    pub fn layers(&self) -> usize {
        self.blueprint.dimensions.layers
    }

    pub fn vocab(&self) -> usize {
        self.blueprint.dimensions.vocab
    }

    /// The longest sequence.
    pub fn context(&self) -> usize {
        self.budget.context
    }

    /// The most tokens that running steps should hold together.
    pub fn chunk(&self) -> usize {
        self.budget.chunk
    }

    /// The RAM for all sequences together; at least one full context.
    pub fn state_budget(&self) -> u64 {
        self.budget.state_bytes
    }

    pub fn sequence_bytes(&self, tokens: usize) -> u64 {
        self.blueprint.state.bytes(tokens)
    }

    /// A file name that is the same only where saved sequences are interchangeable.
    pub fn state_key(&self) -> &str {
        &self.state_key
    }

    pub fn stats(&self) -> Stats {
        let dense = self.offload.as_ref().map(|offload| offload.counts()).unwrap_or_default();
        let gpu = self.gpu().map(|gpu| {
            let (failed, held) = (
                gpu.failure().is_some(),
                gpu.placement().weight_bytes + self.store.bytes_on_card(),
            );
            CardStats {
                device: self.card_name,
                weight_bytes: if failed { 0 } else { held },
                failed,
                counts: gpu.counts(),
            }
        });
        Stats { dense, gpu, lossy_past: self.lossy_past, ..self.clocks.stats(self.experts.stats()) }
    }

    /// The part of [`Self::stats`] that asks no worker.
    pub fn route_counts(&self) -> RouteCounts {
        self.clocks.routes()
    }

    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    pub fn new_sequence(&self) -> Sequence {
        Sequence::new(Arc::clone(&self.blueprint.state))
    }

    pub fn start(&self, entries: Vec<Entry>) -> Result<Step<'_>> {
        Step::start(self, &self.blueprint.model, entries, Rows::default())
    }

    pub fn forward(&self, entries: Vec<Entry>) -> Result<Vec<Output>> {
        self.start(entries)?.finish()
    }

    /// One step of one sequence.
    pub fn extend(&self, sequence: Sequence, tokens: &[u32], logits: Logits) -> Result<Output> {
        Ok(self.forward(vec![Entry::new(sequence, tokens.to_vec(), logits)])?.remove(0))
    }

    pub fn draft(&self) -> Draft {
        self.draft
    }

    /// An empty sequence for the model's own drafter, if one is loaded.
    pub fn new_draft_sequence(&self) -> Option<Sequence> {
        self.blueprint.drafter().map(|drafter| Sequence::new(Arc::clone(&drafter.state)))
    }

    /// One step of the drafter. `states` has the final state at the token before each of the
    /// entry's, and its logits are for the token after each.
    pub fn run_drafter(&self, entry: Entry, states: Rows) -> Result<Output> {
        let drafter = self.blueprint.drafter().context("no drafter is loaded")?;
        ensure!(states.len() == entry.tokens.len(), "a drafter needs a state for each token");
        Ok(Step::start(self, drafter, vec![entry], states)?.finish()?.remove(0))
    }

    /// As [`Self::run_drafter`], for tokens that later ones only attend to. No expert is asked.
    fn feed_drafter(&self, entry: Entry, states: Rows) -> Result<Sequence> {
        let drafter = self.blueprint.drafter().context("no drafter is loaded")?;
        Step::start(self, drafter, vec![entry], states)?.fill_caches()
    }

    /// Whether a sequence can take these tokens, which bring it to `length`.
    pub fn check_tokens(&self, tokens: &[u32], length: usize) -> Result<()> {
        let (context, vocab) = (self.context(), self.vocab());
        ensure!(!tokens.is_empty(), "there are no tokens to run; give at least one");
        ensure!(
            length <= context,
            "{length} tokens do not fit the context of {context}; shorten the input, or raise --ctx and --ram"
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
            bail!(
                "token {token} is outside this model's vocabulary of {vocab}; use ids from its own tokenizer"
            );
        }
        Ok(())
    }

    /// Shrinks the expert cache before a step allocates, so that the ceiling holds throughout.
    fn make_room(&self, state_growth: u64, running_tokens: usize) {
        let spare = self.spare_bytes(state_growth, running_tokens);
        self.experts.set_cache_bytes(spare.saturating_sub(self.recall_loans(spare)));
    }

    /// What the ceiling leaves for the expert cache and for images.
    fn spare_bytes(&self, state_growth: u64, running_tokens: usize) -> u64 {
        // State in unified memory has been counted with the card.
        let unified =
            self.gpu().filter(|gpu| gpu.description().is_unified() && gpu.failure().is_none());
        let state = coli_device::live_bytes().saturating_sub(unified.map_or(0, Gpu::state_bytes));
        let cache = self.budget.cache_bytes(state + state_growth, running_tokens);
        cache.saturating_sub(self.returned_bytes.load(Ordering::Relaxed))
    }

    fn shortcuts_at(&self, layer: u32, rows: usize) -> LayerShortcuts {
        let is_cached = |expert| self.experts.is_cached(ExpertId { layer, expert });
        let experts = self.blueprint.catalog.layer(layer);
        self.shortcuts.at(rows, || Some((0..experts?.count).map(is_cached).collect()))
    }

    fn timed<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        self.clocks.time(phase, work)
    }
}
