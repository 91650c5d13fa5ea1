//! Experts spread over workers, behind the same interface as the local store.
//!
//! [`policy`] makes the decisions. The other modules carry them out, around one shared [`State`].

mod call;
#[cfg(test)]
mod fuzz;
mod joining;
mod planner;
pub mod policy;
mod session;
mod state;
mod status;
mod weights;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer};
use coli_engine::Local;
use coli_proto::wire::{Purpose, Welcome};
use coli_proto::{Credentials, Dialer, Listener, Message, Reactor, SILENCE_LIMIT};
use coli_service::Numbering;
use coli_store::budget::{Budget, Limits, Needs, Refusal};
use coli_store::{ExpertCall, ExpertStats, Experts, Pending, Store};
use parking_lot::Mutex;
use rayon::prelude::*;
use tokio::sync::Notify;

use policy::member::{Member, Standing};
use policy::speed::Speed;
use state::State;

pub use status::{Counters, Place, Status, WorkerState, WorkerStatus};

/// Assumed of the coordinator's disk until it has been seen at work.
const LOCAL_DISK_RATE: f64 = 1e9;
/// The longest prefill step that a coordinator chooses by itself.
const CALL_TOKENS: usize = 8192;

pub struct Config {
    /// `HOST:PORT`, for TCP and UDP.
    pub listen: String,
    pub credentials: Credentials,
    /// Shares are first dealt when this many workers have joined.
    pub min_workers: usize,
    pub replicas: usize,
    /// False if the coordinator computes an expert only when no worker can.
    pub local_experts: bool,
}

pub struct Cluster {
    reactor: Reactor,
    shared: Arc<Shared>,
    address: SocketAddr,
    /// Disconnected once the listener has said goodbye.
    closed: Mutex<std::sync::mpsc::Receiver<()>>,
}

/// What the engine's thread and the network's tasks have in common.
struct Shared {
    config: Config,
    numbering: Numbering,
    layers: Vec<policy::Layer>,
    store: Arc<Store>,
    /// What every worker is told, but for its session.
    welcome: Welcome,
    state: Mutex<State>,
    weights: weights::Gate,
    /// Wakes the planner.
    changed: Notify,
    closing: Notify,
    start: Instant,
}

impl Shared {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }
}

impl Cluster {
    /// Starts listening. Workers may join from now on.
    pub fn start(config: Config, local: &Local) -> Result<Arc<Self>> {
        let numbering = Numbering::new(local.catalog.clone())?;
        let layer = |layer: &ExpertLayer| {
            let experts = numbering.layer(layer.layer)?.1;
            Ok(policy::Layer { experts, bytes: layer.resident_bytes() as u64 })
        };
        let layers = local.catalog.layers.iter().map(layer).collect::<Result<_>>()?;
        let files = (0..local.weights.experts.files().len()).into_par_iter();
        let welcome = Welcome {
            session: 0,
            fingerprint: local.weights.experts.fingerprint()?,
            catalog: serde_json::to_string(&local.catalog)?,
            file_digests: files
                .map(|file| local.weights.experts.digest(file))
                .collect::<Result<_>>()?,
        };
        let heat = local.store.heat().into_iter().map(|uses| uses as u32).collect();
        let state = State::new(coordinator(&config, local, &numbering)?, heat);

        let reactor = Reactor::new()?;
        let listener = reactor.block_on(Listener::bind(&config.listen, &config.credentials))?;
        let address = listener.address();
        tracing::info!("cluster listening on {address}");
        let shared = Arc::new(Shared {
            config,
            numbering,
            layers,
            store: local.store.clone(),
            welcome,
            state: Mutex::new(state),
            weights: weights::Gate::default(),
            changed: Notify::new(),
            closing: Notify::new(),
            start: Instant::now(),
        });
        let (open, closed) = std::sync::mpsc::channel();
        let accepting = session::accept(shared.clone(), listener);
        reactor.handle().spawn(async move {
            accepting.await;
            drop(open);
        });
        reactor.handle().spawn(planner::run(shared.clone()));
        Ok(Arc::new(Self { reactor, shared, address, closed: Mutex::new(closed) }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until `min_workers` hold their shares and every expert can be computed. The timeout
    /// starts again whenever a share grows, since fetching one may take an hour.
    pub fn wait_for_workers(&self, timeout: Duration) -> Result<()> {
        joining::wait(&self.shared, self.address, timeout)
    }

    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Where each expert is at hand, in catalog order.
    pub fn places(&self) -> Vec<Place> {
        self.shared.places()
    }
}

fn coordinator(config: &Config, local: &Local, numbering: &Numbering) -> Result<Member> {
    let compute_rate = coli_service::compute_rate(&local.thread_pool, &local.catalog.layers[0])?;
    let speed = Speed::new(compute_rate, LOCAL_DISK_RATE, None).without_link();
    let mut member = Member::new(0, speed, numbering.count());
    member.held = numbering.select(|id| local.store.holds(id));
    member.share = member.held.clone();
    member.standing = if config.local_experts { Standing::Ready } else { Standing::Reserve };
    Ok(member)
}

impl Experts for Cluster {
    fn submit(self: Arc<Self>, call: ExpertCall) -> Box<dyn Pending> {
        call::submit(self, call)
    }

    fn stats(&self) -> ExpertStats {
        let (local, remote) = (self.shared.store.stats(), self.shared.state.lock().remote);
        ExpertStats {
            uses: local.uses + remote.uses,
            hits: local.hits + remote.hits,
            remote_uses: remote.uses,
            bytes_read: local.bytes_read + remote.bytes_read,
            disk_wait: local.disk_wait,
            network_wait: remote.network_wait,
        }
    }

    fn wants_hints(&self) -> bool {
        !self.shared.state.lock().all_resident
    }

    fn is_cached(&self, id: ExpertId) -> bool {
        let is_in_a_worker = |expert| self.shared.state.lock().is_resident(expert);
        self.shared.store.is_resident(id)
            || self.shared.numbering.number(id).is_ok_and(is_in_a_worker)
    }

    fn wants_micro_batches(&self) -> bool {
        let state = self.shared.state.lock();
        state.all_resident && state.recently_remote > 0.5
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.shared.closing.notify_one();
        self.closed.get_mut().recv_timeout(Duration::from_secs(1)).ok();
    }
}

/// How a worker with a RAM ceiling divides it; its cache is `cache_bytes(0, 0)`.
pub fn worker_budget(catalog: &Catalog, ceiling: u64) -> Result<Budget, Refusal> {
    let largest = catalog.layers.iter().map(ExpertLayer::resident_bytes).max();
    let needs = Needs {
        dense: coli_service::buffer_bytes(catalog, CALL_TOKENS),
        largest_expert: largest.unwrap_or(0) as u64,
        all_experts: catalog.resident_bytes(),
        ..Needs::default()
    };
    Budget::new(&needs, Limits { ceiling, context: None, chunk: None })
}

/// Asks a running coordinator for its status.
pub async fn query(dialer: &Dialer) -> Result<Status> {
    let mut link = dialer.dial(coli_service::hello(Purpose::Status, 0)).await?;
    match link.receiver.recv_within(SILENCE_LIMIT).await? {
        Message::Report(report) => Ok(serde_json::from_str(&report.json)?),
        _ => bail!("the coordinator sent an unexpected message"),
    }
}
