//! The worker service: it dials a coordinator, fetches its share of the experts, and computes them
//! on request, as it does slices of the dense matrices. It knows no model family, and takes no
//! decision about placement.
//!
//! Heartbeats and fetching share the calling thread. Calls have a thread and a connection of their
//! own, so that neither waits for the other.

mod calls;
mod copy;
mod disk;
mod fetch;
mod folder;
mod measure;
mod model;
mod session;
mod slices;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_device::gpu::{Check, Demand, Part, RamChange, TABLE_BYTES, Workload};
use coli_kernels::ThreadPool;
use coli_proto::{Contact, Reactor, Refused, SILENCE_LIMIT};
use coli_store::StoreOptions;
use coli_store::budget::{Budget, Limits, Needs, Refusal};
use tokio::sync::watch;

pub use copy::ModelCopy;
pub use folder::Folder;

/// The longest prefill step that a coordinator chooses by itself.
const CALL_TOKENS: usize = 8192;
/// A decoded token is taken to ask one worker for this many experts in a layer.
const EXPERTS_PER_CALL: usize = 4;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
const REMINDER: Duration = Duration::from_secs(30);

/// Sizes the store once the coordinator has said what the experts are like.
pub type Sizing = Box<dyn Fn(&Catalog) -> Result<StoreOptions> + Send + Sync>;

pub struct Config {
    pub contact: Contact,
    pub name: String,
    pub folder: Folder,
    /// The most that fetched experts may take; by default, most of the free space.
    pub store_bytes: Option<u64>,
    pub copy: Option<ModelCopy>,
    pub thread_pool: Arc<ThreadPool>,
    pub sizing: Sizing,
}

/// How a worker divides its RAM ceiling; its expert cache gets `cache_bytes(0, 0)`.
pub fn worker_budget(catalog: &Catalog, ceiling: u64, card: RamChange) -> Result<Budget, Refusal> {
    let buffers = |layer: &ExpertLayer| {
        // An input exists as frames, as one message, and unpacked.
        let input = 3 * CALL_TOKENS * layer.input_form(false).wire_bytes(layer.width);
        input + 2 * fetch::LANES * layer.resident_bytes() + 8 * calls::SLICE_OUTPUT_BYTES
    };
    let largest = |size: &dyn Fn(&ExpertLayer) -> usize| {
        catalog.layers.iter().map(size).max().unwrap_or(0) as u64
    };
    let needs = Needs {
        scratch_fixed: largest(&buffers),
        largest_expert: largest(&ExpertLayer::resident_bytes),
        all_experts: catalog.resident_bytes(),
        ..Needs::default()
    };
    Budget::new(&needs.with_card(card), Limits { ceiling, context: None, chunk: None })
}

/// What a worker asks of a card. It does not know whether calls will be exact, or how they are routed.
pub fn worker_workload(catalog: &Catalog) -> Workload {
    let layers = catalog.layers.last().map_or(0, |layer| layer.layer as usize + 1);
    let row_bytes =
        catalog.layers.iter().map(|layer| 4 * (layer.width + layer.inner)).max().unwrap_or(0);
    let demand = Demand {
        parts: vec![Part::default(); layers + 1],
        scratch_fixed: TABLE_BYTES,
        scratch_per_token: 2 * row_bytes as u64,
        chunk: CALL_TOKENS / 2,
        ..Demand::default()
    };
    let mut workload =
        Workload { demand, weights: Vec::new(), checks: vec![Check::Rows], exact: false };
    coli_store::add_experts(&mut workload, catalog, EXPERTS_PER_CALL, &[false, true]);
    workload
}

/// Serves until `stop`, then finishes the calls in hand.
///
/// An absent coordinator is retried forever; only a refusal is an error.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<()> {
    let (leave, leaving) = watch::channel(false);
    let worker = session::Worker::new(config, Reactor::new()?, leaving);
    let mut serving = pin!(serve_forever(worker));
    tokio::select! {
        outcome = &mut serving => return outcome,
        () = stop => leave.send_replace(true),
    };
    // Whatever is unfinished after this, the coordinator sends elsewhere.
    tokio::time::timeout(SILENCE_LIMIT, serving).await.unwrap_or(Ok(()))
}

async fn serve_forever(mut worker: session::Worker) -> Result<()> {
    let address = worker.config.contact.address.clone();
    let (mut pause, mut next_reminder) = (FIRST_RETRY, Instant::now());
    loop {
        let mut leaving = worker.leaving.clone();
        let joined = tokio::select! {
            joined = worker.join() => joined,
            _ = leaving.changed() => return Ok(()),
        };
        let error = match joined {
            Ok(session) => {
                (pause, next_reminder) = (FIRST_RETRY, Instant::now());
                worker.serve(session).await
            }
            Err(error) => error,
        };
        if *leaving.borrow() {
            tracing::info!("left the cluster");
            return Ok(());
        }
        if error.is::<Refused>() {
            let whom = address.as_deref().unwrap_or("the coordinator that was announced");
            return Err(error).with_context(|| format!("refused: cannot work for {whom}"));
        }
        if Instant::now() >= next_reminder {
            next_reminder = Instant::now() + REMINDER;
            match &address {
                Some(address) => tracing::warn!(
                    "no coordinator at {address} ({error:#}); trying until there is one"
                ),
                None => tracing::warn!(
                    "no coordinator found ({error:#}); trying until there is one. If it runs on another \
                     network or this one drops multicast, give --coordinator HOST:PORT"
                ),
            }
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_RETRY.min(2 * pause);
    }
}
