//! The expert store: the [`Experts`] trait, the expert cache with its prefetch, and the RAM budget.
//! It knows experts only as a catalog describes them, and nothing of model families or networks.
//!
//! A call takes its experts into use and queues the absent ones ([`state`]). Reader threads fetch
//! those from whichever [`Source`] is quickest ([`drives`]) into recycled memory ([`pool`]), while
//! the caller computes with what is there ([`call`]). Afterwards the [`policy`] decides what stays.
//! A card is a further cache in front of all that ([`tier`]).

pub mod budget;
mod call;
mod compute;
mod drives;
mod files;
mod heat;
mod interface;
mod keys;
mod loader;
pub mod measure;
mod meeting;
mod mirror;
mod odds;
mod policy;
mod pool;
mod records;
mod saver;
mod source;
mod speed;
mod state;
#[cfg(test)]
mod tests;
mod tier;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_device::gpu::Gpu;
use coli_host::Buffer;
use coli_host::progress::Progress;
use coli_kernels::ThreadPool;

use drives::Drives;
use heat::HeatFile;
use loader::Loader;
use saver::Saver;
use state::State;
use tier::Tier;

pub use compute::{Job, compute};
pub use files::Files;
pub use interface::{
    Collected, ExpertCall, ExpertOutputs, ExpertStats, Experts, Group, Pending, Unavailable,
};
pub use keys::Keys;
pub use mirror::Mirror;
pub use records::{Record, RecordFolder};
pub use source::{Reader, Source};
pub use speed::ReadTest;
pub use tier::add_experts;

/// Bytes a second; a lower limit would take days over a single token.
const LOWEST_DISK_LIMIT: f64 = 1e3;

#[derive(Clone)]
pub struct StoreOptions {
    /// The cache's capacity, until [`Experts::set_cache_bytes`] changes it.
    pub cache_bytes: u64,
    /// A further bound on the cache, in experts a layer on average.
    pub cap: Option<usize>,
    /// Experts in memory beside the cache; see [`transit_bytes`].
    pub reads_in_flight: usize,
    /// The most to read from each source, in bytes a second.
    pub disk_limit: Option<f64>,
    /// Whether to bypass the page cache. By default it is used only if there is room for every
    /// expert twice, where it makes the next start quicker.
    pub direct: Option<bool>,
    pub lookahead: bool,
    /// The only experts to cache, until [`Store::cache_only`] names others.
    pub cache_only: Option<Vec<ExpertId>>,
    /// Further copies of the model, for [`Store::open`].
    pub mirrors: Vec<PathBuf>,
    /// Where [`Store::open`] keeps expert heat.
    pub state_dir: Option<PathBuf>,
    /// A card that was started with room for these experts; see [`add_experts`].
    pub gpu: Option<Arc<Gpu>>,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            cache_bytes: 0,
            cap: None,
            reads_in_flight: 16,
            disk_limit: None,
            direct: None,
            lookahead: true,
            cache_only: None,
            mirrors: Vec::new(),
            state_dir: None,
            gpu: None,
        }
    }
}

/// The memory that a store needs beside its cache, for `reads` reads in flight.
pub fn transit_bytes(reads: usize, largest_expert: u64) -> u64 {
    // Each reader may stage a publisher's bytes, and a starved call may overdraw by one expert.
    largest_expert.saturating_mul((reads + reader_threads(reads) + 1) as u64)
}

fn reader_threads(reads: usize) -> usize {
    (reads / 2).clamp(1, 8)
}

/// Runs experts on this machine, from memory or from disk.
pub struct Store {
    loader: Arc<Loader>,
    thread_pool: Arc<ThreadPool>,
    /// The largest cache that `--cap` allows.
    most_cache_bytes: u64,
    lookahead: bool,
    tier: Option<Arc<Tier>>,
    /// The saver's thread runs until the sender is dropped.
    saver: Option<(Arc<Saver>, mpsc::Sender<()>)>,
}

impl Store {
    /// A store over a model's folder and its mirrors, which learns and recalls expert heat.
    pub fn open(
        checkpoint: Arc<Checkpoint>,
        catalog: Arc<Catalog>,
        thread_pool: Arc<ThreadPool>,
        options: StoreOptions,
    ) -> Result<Arc<Self>> {
        let (keys, fingerprint) = (Keys::new(catalog.clone()), checkpoint.fingerprint()?);
        let mut sources: Vec<Arc<dyn Source>> =
            vec![Arc::new(Files::new(checkpoint.clone(), catalog.clone()))];
        for folder in &options.mirrors {
            let mirror = Mirror::usable(Mirror::open(folder, &checkpoint, &fingerprint, &catalog));
            sources.extend(mirror.map(|mirror| Arc::new(mirror) as Arc<dyn Source>));
        }
        let mut files = Vec::new();
        if let Some(folder) = &options.state_dir {
            // Heat changes no answer, so what is under the sampled fingerprint needs no check.
            let mut names = vec![fingerprint, checkpoint.sampled_fingerprint()?];
            names.dedup();
            files.extend(names.iter().map(|name| HeatFile::new(folder, name, keys.count())));
        }
        let heat = heat::initial(&files, &checkpoint, &keys);
        let mut store = Self::start(sources, keys, heat, thread_pool, &options)?;
        if let Some(file) = files.into_iter().next() {
            let saver = Arc::new(Saver::new(store.loader.clone(), file));
            let (open, closing) = mpsc::channel();
            store.saver = Some((saver.clone(), open));
            spawn("coli-heat", move || saver.watch(&closing))?;
        }
        Ok(Arc::new(store))
    }

    /// A store over the given copies, which saves nothing.
    pub fn with_sources(
        sources: Vec<Arc<dyn Source>>,
        catalog: Arc<Catalog>,
        thread_pool: Arc<ThreadPool>,
        options: StoreOptions,
    ) -> Result<Arc<Self>> {
        let keys = Keys::new(catalog);
        let heat = vec![0.0; keys.count()];
        Self::start(sources, keys, heat, thread_pool, &options).map(Arc::new)
    }

    fn start(
        sources: Vec<Arc<dyn Source>>,
        keys: Keys,
        heat: Vec<f32>,
        thread_pool: Arc<ThreadPool>,
        options: &StoreOptions,
    ) -> Result<Self> {
        ensure!(
            options.disk_limit.is_none_or(|limit| limit >= LOWEST_DISK_LIMIT),
            "--disk-limit must be at least 0.001 MB/s"
        );
        let (keys, reads) = (Arc::new(keys), options.reads_in_flight.max(1));
        let one_a_layer: u64 = keys.record_sizes().map(pool::footprint).sum();
        let most_cache_bytes =
            options.cap.map_or(u64::MAX, |cap| one_a_layer.saturating_mul(cap as u64));
        let (all, cache_bytes) =
            (keys.catalog().resident_bytes(), options.cache_bytes.min(most_cache_bytes));
        let roomy = cache_bytes >= all && options.cache_bytes / 2 >= all;

        let drives = Drives::new(sources.len(), options.disk_limit, Instant::now());
        let mut state = State::new(keys.clone(), reads, drives, heat);
        state.resize(cache_bytes);
        let buffered = !options.direct.unwrap_or(!roomy);
        let loader = Arc::new(Loader::new(keys, sources, state, buffered));
        let gpu = options.gpu.clone().filter(|gpu| !gpu.placement().is_empty());
        let store = Self {
            tier: gpu.map(|gpu| Arc::new(Tier::new(gpu, Arc::clone(&loader)))),
            loader,
            thread_pool,
            most_cache_bytes,
            lookahead: options.lookahead,
            saver: None,
        };
        match &options.cache_only {
            Some(ids) => store.cache_only(ids),
            None => {
                let by_heat =
                    store.tier.as_ref().map(|tier| (tier, store.loader.state.lock().by_heat()));
                by_heat.iter().for_each(|(tier, keys)| tier.warm(keys));
                store.loader.state.lock().plan_warming();
            }
        }
        if let Some(tier) = store.tier.clone() {
            spawn("coli-promote", move || tier.serve())?;
        }
        for _ in 0..reader_threads(reads) {
            let loader = store.loader.clone();
            spawn("coli-read", move || loader.serve())?;
        }
        Ok(store)
    }

    /// Submits some of the groups of a call that has `whole_rows` output rows. The cache weighs the
    /// parts as it would the whole, so that a long prefill does not count for more by being cut.
    pub fn submit_part(
        self: Arc<Self>,
        part: ExpertCall,
        whole_rows: usize,
    ) -> Result<Box<dyn Pending>> {
        call::submit(self, part, whole_rows)
    }

    /// Caches only these experts from now on, and warms them in the order given as far as free
    /// room goes. Others still run, from disk.
    pub fn cache_only(&self, ids: &[ExpertId]) {
        let keys: Vec<_> = ids.iter().filter_map(|&id| self.loader.keys.key(id).ok()).collect();
        self.tier.iter().for_each(|tier| tier.warm(&keys));
        let mut state = self.loader.state.lock();
        state.restrict(keys);
        state.plan_warming();
        self.loader.wake_readers(&state);
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.tier.as_ref().map(|tier| &*tier.gpu)
    }

    /// The experts on the card, in rising order.
    pub fn on_card(&self) -> Vec<ExpertId> {
        self.tier.iter().flat_map(|tier| tier.held()).map(|key| self.loader.keys.id(key)).collect()
    }

    pub fn bytes_on_card(&self) -> u64 {
        self.tier.as_ref().map_or(0, |tier| tier.bytes())
    }

    /// Waits until the card has filled in the background, but no longer than the deadline.
    pub fn wait_for_card(&self, deadline: Instant) {
        self.tier.iter().for_each(|tier| tier.wait_until_warm(deadline));
    }

    pub fn thread_pool(&self) -> &ThreadPool {
        &self.thread_pool
    }

    pub fn keys(&self) -> &Arc<Keys> {
        &self.loader.keys
    }

    /// Saves the heat now. That also happens after every pause in the calls, and on drop.
    pub fn save_heat(&self) {
        if let Some((saver, _)) = &self.saver {
            saver.save();
        }
    }

    /// An expert's checked record, read on this thread under the disk limit and not cached.
    pub fn read(&self, id: ExpertId) -> Result<Buffer> {
        let key = self.loader.keys.key(id)?;
        let mut record = Buffer::zeroed(self.loader.keys.record_bytes(key))?;
        self.loader.fetch(key, &mut record, &mut self.loader.reader())?;
        Ok(record)
    }

    /// The experts whose latest read failed from every source.
    pub fn unreadable(&self) -> BTreeSet<ExpertId> {
        self.loader.unreadable.lock().clone()
    }

    /// Bytes a second that the sources together have lately delivered while busy, within the
    /// disk limit; `None` before the first read.
    pub fn disk_speed(&self) -> Option<f64> {
        self.loader.state.lock().drives.speed()
    }
}

impl Experts for Store {
    fn submit(self: Arc<Self>, call: ExpertCall) -> Result<Box<dyn Pending>> {
        let rows = call.output_rows();
        self.submit_part(call, rows)
    }

    fn check_available(&self) -> Result<(), Unavailable> {
        let keys = &self.loader.keys;
        let missing: Vec<usize> =
            keys.select(|id| self.holds(id) || self.is_cached(id)).zeroes().collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Unavailable(format!(
            "{} of the {} experts are missing, or in files that have changed since coli opened them \
             ({}); start coli again with the whole model",
            missing.len(),
            keys.count(),
            keys.describe(&missing)
        )))
    }

    fn stats(&self) -> ExpertStats {
        self.loader.state.lock().stats
    }

    fn are_all_in_ram(&self) -> bool {
        self.tier.is_none() && self.loader.state.lock().everything_fits()
    }

    fn wants_hints(&self) -> bool {
        self.lookahead && self.loader.state.lock().wants_hints()
    }

    fn cache_bytes(&self) -> u64 {
        self.loader.state.lock().cache_bytes()
    }

    fn set_cache_bytes(&self, bytes: u64) {
        let bytes = bytes.min(self.most_cache_bytes);
        let mut state = self.loader.state.lock();
        let (before, fitted) = (state.cache_bytes(), state.everything_fits());
        if bytes != before {
            state.resize(bytes);
        }
        let smallest = self.loader.keys.record_sizes().min().unwrap_or(0) as u64;
        if !fitted && bytes > before && (bytes - before >= smallest || state.everything_fits()) {
            // The room comes from freed scratch or state, which the allocator may still hold.
            coli_host::release_free_memory();
            state.plan_warming();
            self.loader.wake_readers(&state);
        }
    }

    fn wait_until_warm(&self) {
        self.wait_for_card(Instant::now() + self.loader.deadline);
        let mut state = self.loader.state.lock();
        let (mut left, mut advanced) = (state.left_to_warm(), Instant::now());
        let progress = Progress::items("loading experts", left as u64);
        while left > 0 && advanced.elapsed() < self.loader.deadline {
            self.loader.arrived.wait_for(&mut state, Duration::from_millis(20));
            if state.left_to_warm() < left {
                progress.add((left - state.left_to_warm()) as u64);
                (left, advanced) = (state.left_to_warm(), Instant::now());
            }
        }
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.loader.sources.iter().any(|source| source.holds(id))
    }

    fn is_cached(&self, id: ExpertId) -> bool {
        let on_card = |key| self.tier.as_ref().is_some_and(|tier| tier.holds(key));
        self.loader
            .keys
            .key(id)
            .is_ok_and(|key| on_card(key) || self.loader.state.lock().is_resident(key))
    }

    fn resident(&self) -> Vec<ExpertId> {
        let on_card = self.on_card();
        let (keys, state) = (&self.loader.keys, self.loader.state.lock());
        let in_ram =
            (0..keys.count()).filter(|&key| state.is_resident(key)).map(|key| keys.id(key));
        in_ram.chain(on_card).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn heat(&self) -> Vec<f32> {
        self.loader.state.lock().heat.clone()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.tier.iter().for_each(|tier| tier.close());
        // The readers are not joined, since one may be stuck on a dead drive.
        self.loader.close();
        self.save_heat();
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread; raise the limit on processes")
}
