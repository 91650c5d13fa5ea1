//! Experts spread over workers, behind the same interface as the local store, and slices of the
//! dense matrices behind the CPU's matmul.
//!
//! [`policy`] makes the decisions. The other modules carry them out, around one shared [`State`].
//! This crate knows no model family and no engine: it sees experts only as the store describes
//! them.

mod answers;
mod call;
mod joining;
mod link_rate;
mod planner;
pub mod policy;
mod roster;
mod session;
mod slices;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod ticket;
mod weights;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::{ExpertId, ExpertLayer};
use coli_kernels::MatmulRate;
use coli_proto::discovery::{self, Announcement};
use coli_proto::wire::{Purpose, Welcome};
use coli_proto::{Credentials, Dialer, Listener, Message, Reactor, SILENCE_LIMIT};
use coli_store::{ExpertCall, ExpertStats, Experts, Keys, Pending, Store, Unavailable, measure};
use parking_lot::Mutex;
use tokio::sync::Notify;

use policy::member::{Member, Standing};
use policy::speed::Speed;
use roster::Roster;
use slices::Slicing;
use state::State;

pub use status::{Counters, Place, Status, Wait, Waits, WorkerState, WorkerStatus};

/// Assumed of the coordinator's disk until it has been seen at work.
const LOCAL_DISK_RATE: f64 = 1e9;

pub struct Config {
    /// `HOST:PORT`, for TCP and UDP.
    pub listen: String,
    pub credentials: Credentials,
    /// Shares are first dealt when this many workers have joined.
    pub min_workers: usize,
    pub replicas: usize,
    /// False if the coordinator computes an expert only when no worker can.
    pub local_experts: bool,
    /// How fast the coordinator multiplies the matrices that may be sliced. Without it, none is.
    pub matmul_rate: Option<MatmulRate>,
    /// Whether workers may find the coordinator by mDNS.
    pub announce: bool,
    /// Where the members are remembered.
    pub state_dir: PathBuf,
}

pub struct Cluster {
    reactor: Reactor,
    coordinator: Arc<Coordinator>,
    address: SocketAddr,
    _announcement: Option<Announcement>,
    /// Its sender is dropped once the listener has said goodbye to the workers.
    closed: Mutex<std::sync::mpsc::Receiver<()>>,
}

/// What the engine's thread and the network's tasks have in common.
struct Coordinator {
    config: Config,
    keys: Keys,
    layers: Vec<policy::Layer>,
    store: Arc<Store>,
    /// What every worker is told, but for its session.
    welcome: Welcome,
    state: Mutex<State>,
    dense: slices::Dense,
    weights: weights::Gate,
    /// Wakes the planner.
    changed: Notify,
    closing: Notify,
    start: Instant,
}

impl Coordinator {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }
}

impl Cluster {
    /// Starts listening. Workers may join from now on. `store` reads its experts from `checkpoint`.
    pub fn start(config: Config, store: Arc<Store>, checkpoint: &Checkpoint) -> Result<Arc<Self>> {
        let catalog = store.keys().catalog();
        let keys = Keys::validated(catalog.clone())?;
        let layer = |layer: &ExpertLayer| {
            let experts = keys.range(layer.layer)?;
            Ok(policy::Layer { experts, bytes: layer.resident_bytes() as u64 })
        };
        let layers = catalog.layers.iter().map(layer).collect::<Result<_>>()?;
        let digests = checkpoint.digests()?;
        let welcome = Welcome {
            session: 0,
            fingerprint: checkpoint.fingerprint()?,
            sampled_fingerprint: checkpoint.sampled_fingerprint()?,
            catalog: serde_json::to_string(catalog)?,
            digests: digests.iter().map(|digest| digest.0.to_vec().into()).collect(),
        };
        let heat = store.heat().into_iter().map(|uses| uses as u32).collect();
        let slicing = Slicing::new(config.matmul_rate.unwrap_or(MatmulRate::NONE));
        let mut state = State::new(own_member(&config, &store)?, heat, slicing);
        let roster =
            Roster::open(&config.state_dir, &welcome.fingerprint, &mut state, config.replicas);

        let reactor = Reactor::new()?;
        let listener = reactor.block_on(Listener::bind(&config.listen, &config.credentials))?;
        let address = listener.address();
        tracing::info!("cluster listening on {address}");
        let _announcement = announce(&config, address);
        let coordinator = Arc::new(Coordinator {
            config,
            keys,
            layers,
            store,
            welcome,
            state: Mutex::new(state),
            dense: slices::Dense::default(),
            weights: weights::Gate::default(),
            changed: Notify::new(),
            closing: Notify::new(),
            start: Instant::now(),
        });
        let (open, closed) = std::sync::mpsc::channel();
        let accepting = session::accept(coordinator.clone(), listener);
        reactor.handle().spawn(async move {
            accepting.await;
            drop(open);
        });
        reactor.handle().spawn(planner::run(coordinator.clone(), roster));
        Ok(Arc::new(Self {
            reactor,
            coordinator,
            address,
            _announcement,
            closed: Mutex::new(closed),
        }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until `min_workers` hold their shares and every expert can be computed. The timeout
    /// starts again whenever a share grows, since fetching one may take an hour.
    pub fn wait_for_workers(&self, timeout: Duration) -> Result<()> {
        joining::wait(&self.coordinator, self.address, timeout)
    }

    pub fn status(&self) -> Status {
        self.coordinator.status()
    }

    /// What recent waits for workers were spent on.
    pub fn waits(&self) -> Waits {
        let state = self.coordinator.state.lock();
        state.profile.waits(|worker| &state.peers[worker].name)
    }

    /// Where each expert is at hand, in catalog order.
    pub fn places(&self) -> Vec<Place> {
        self.coordinator.places()
    }
}

/// Workers that are given the address need no announcement, so a failure stops nothing.
fn announce(config: &Config, address: SocketAddr) -> Option<Announcement> {
    let announced = config.announce.then(|| discovery::announce(address, &config.credentials))?;
    let warn = |error: &anyhow::Error| {
        tracing::warn!(
            "cannot announce the cluster by mDNS, so workers need --coordinator: {error:#}"
        );
    };
    announced.inspect_err(warn).ok()?.inspect(|_| tracing::info!("announcing the cluster by mDNS"))
}

fn own_member(config: &Config, store: &Store) -> Result<Member> {
    let keys = store.keys();
    let compute_rate = measure::compute_rate(store.thread_pool(), keys.layer(0))?;
    let speed = Speed::new(compute_rate, LOCAL_DISK_RATE, None).without_link();
    let mut member = Member::new(0, speed, keys.count());
    member.held = keys.select(|id| store.holds(id));
    member.share = member.held.clone();
    member.standing = if config.local_experts { Standing::Ready } else { Standing::Reserve };
    Ok(member)
}

impl Experts for Cluster {
    fn submit(self: Arc<Self>, call: ExpertCall) -> Result<Box<dyn Pending>> {
        ticket::submit(self, call)
    }

    fn check_available(&self) -> Result<(), Unavailable> {
        let state = self.coordinator.state.lock();
        match state.missing().as_slice() {
            [] => Ok(()),
            missing => Err(state.unavailable(&self.coordinator.keys, missing, None)),
        }
    }

    fn stats(&self) -> ExpertStats {
        let (local, remote) =
            (self.coordinator.store.stats(), self.coordinator.state.lock().remote);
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
        !self.coordinator.state.lock().all_resident
    }

    fn is_cached(&self, id: ExpertId) -> bool {
        let is_in_a_worker = |expert| self.coordinator.state.lock().is_resident(expert);
        self.coordinator.store.is_cached(id)
            || self.coordinator.keys.key(id).is_ok_and(is_in_a_worker)
    }

    fn wants_micro_batches(&self) -> bool {
        let state = self.coordinator.state.lock();
        state.all_resident && state.recently_remote > 0.5
    }

    fn cache_bytes(&self) -> u64 {
        self.coordinator.store.cache_bytes()
    }

    fn set_cache_bytes(&self, bytes: u64) {
        let bytes = self.coordinator.state.lock().slicing.take_scratch(bytes);
        self.coordinator.store.set_cache_bytes(bytes);
    }

    fn wait_until_warm(&self) {
        self.coordinator.store.wait_until_warm();
    }

    fn resident(&self) -> Vec<ExpertId> {
        self.coordinator.store.resident()
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.coordinator.store.holds(id)
    }

    fn heat(&self) -> Vec<f32> {
        self.coordinator.store.heat()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.coordinator.closing.notify_one();
        self.closed.get_mut().recv_timeout(Duration::from_secs(1)).ok();
    }
}

/// Asks a running coordinator for its status.
pub async fn query(dialer: &Dialer) -> Result<Status> {
    let mut link = dialer.dial(Purpose::Status, 0).await?;
    match link.receiver.recv_within(SILENCE_LIMIT).await? {
        Message::Report(report) => Ok(serde_json::from_str(&report.json)?),
        _ => bail!("the coordinator sent an unexpected message"),
    }
}
