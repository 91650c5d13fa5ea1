//! The members and the calls in flight, and what changes when a worker comes, reports or goes.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use coli_kernels::MatmulRate;
use coli_proto::wire::{self, Holdings, Offer};
use coli_proto::{Message, Transport, bits, printable, wire_bytes};
use coli_store::{ExpertStats, Keys, Unavailable};
use fixedbitset::FixedBitSet;
use tokio::sync::{mpsc, oneshot, watch};

use super::Coordinator;
use super::call::Call;
use super::policy::member::{COORDINATOR, Member, Standing};
use super::policy::speed::Speed;
use super::slices::Slicing;
use super::slices::holder::Holder;
use super::status::{Counters, Place, Profile, Status, WorkerState, WorkerStatus};

const MAX_WORKERS: usize = 1024;
const NAME_CHARS: usize = 64;
pub const REASON_CHARS: usize = 500;
/// Measured rates outside this range, in bytes a second, are mistakes.
const RATES: std::ops::RangeInclusive<f64> = 1e-3..=1e15;

pub struct State {
    pub members: Vec<Member>,
    /// The connection and counters of each of `members`.
    pub peers: Vec<Peer>,
    pub calls: HashMap<u64, Call>,
    pub next_call: u64,
    /// Handshakes that wait for their calls link, by session.
    pub awaited: HashMap<u64, oneshot::Sender<coli_proto::Link>>,
    /// How often each expert has been used.
    pub heat: Vec<u32>,
    /// What workers have done, and the time spent waiting for them.
    pub remote: ExpertStats,
    pub slicing: Slicing,
    pub profile: Profile,
    pub last_collected: Option<Collected>,
    /// The share of recent experts that went to workers.
    pub recently_remote: f64,
    /// Whether every expert is in some ready member's RAM.
    pub all_resident: bool,
    /// When the members last changed in a way that storage has yet to follow.
    pub unplanned_since: Option<f64>,
    pub has_plan: bool,
    /// Whether the wait for the first workers is over.
    pub has_started: bool,
}

/// The end of a call.
#[derive(Clone, Copy)]
pub struct Collected {
    pub layer: u32,
    pub at: f64,
}

/// What is known of a member besides what decisions need.
#[derive(Default)]
pub struct Peer {
    pub name: String,
    pub address: String,
    pub transport: Transport,
    pub outbox: Option<Outbox>,
    pub trouble: String,
    pub absent_since: f64,
    pub counters: Counters,
    pub hits: u64,
    /// Messages heard on the control link.
    pub heard: u64,
    /// The worker's round trip when the shares were last decided.
    pub placed_round_trip: f64,
    pub disk_limit: f64,
    pub compute_limit: f64,
    pub slices: Holder,
    pub history: History,
}

/// How a member came to be one.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum History {
    #[default]
    Newcomer,
    /// An earlier coordinator had it, and had then missed it for this long. It has not come back.
    Remembered {
        absent_seconds: f64,
    },
    Returned,
}

/// A worker of an earlier coordinator. What its offer says that it holds is its share.
pub struct Remembered {
    pub offer: Offer,
    pub address: String,
    pub transport: Transport,
    pub absent_seconds: f64,
}

/// The way to a connected worker. Dropping it ends the session.
pub struct Outbox {
    pub session: u64,
    /// Bounded by the calls in flight: a worker that stops reading stops being chosen.
    pub calls: mpsc::UnboundedSender<Message>,
    pub share: watch::Sender<Option<wire::Share>>,
    pub slices: watch::Sender<Option<wire::SliceShare>>,
}

/// A worker that has passed the handshake.
pub struct Arrival {
    pub offer: Offer,
    pub address: SocketAddr,
    pub transport: Transport,
    pub round_trips: Vec<f64>,
    /// Bytes a second.
    pub link_rate: f64,
    pub outbox: Outbox,
}

impl Peer {
    pub fn send(&mut self, message: Message) {
        if let Some(outbox) = &self.outbox {
            self.counters.sent_bytes += wire_bytes(&message);
            // If the session is just ending, its end closes the attempt.
            outbox.calls.send(message).ok();
        }
    }
}

impl State {
    pub fn new(coordinator: Member, heat: Vec<u32>, slicing: Slicing) -> Self {
        Self {
            members: vec![coordinator],
            peers: vec![Peer { name: "the coordinator".into(), ..Peer::default() }],
            calls: HashMap::new(),
            next_call: 0,
            awaited: HashMap::new(),
            heat,
            remote: ExpertStats::default(),
            slicing,
            profile: Profile::default(),
            last_collected: None,
            recently_remote: 0.0,
            all_resident: false,
            unplanned_since: None,
            has_plan: false,
            has_started: false,
        }
    }

    /// The indices of the workers that are connected or expected back.
    pub fn workers(&self) -> impl Iterator<Item = usize> {
        (COORDINATOR + 1..self.members.len())
            .filter(|&worker| self.members[worker].standing != Standing::Forgotten)
    }

    pub fn worker_with_id(&self, id: u64) -> Option<usize> {
        self.workers().find(|&worker| self.members[worker].id == id)
    }

    pub fn worker_in(&self, session: u64) -> Option<usize> {
        let is_it = |peer: &Peer| peer.outbox.as_ref().is_some_and(|open| open.session == session);
        self.peers.iter().position(is_it)
    }

    /// Whether a member that would be asked has the expert in RAM.
    pub fn is_resident(&self, expert: usize) -> bool {
        let has_it = |m: &Member| m.standing == Standing::Ready && m.resident.contains(expert);
        self.members.iter().any(has_it)
    }

    /// Experts that no member could be asked for now, in rising order.
    pub fn missing(&self) -> Vec<usize> {
        let mut held = FixedBitSet::with_capacity(self.heat.len());
        let answers =
            |member: &&Member| matches!(member.standing, Standing::Ready | Standing::Reserve);
        self.members.iter().filter(answers).for_each(|member| held.union_with(&member.held));
        held.zeroes().collect()
    }

    /// Says why nobody can compute these experts. `failure` is what the last to try reported.
    pub fn unavailable(
        &self,
        keys: &Keys,
        experts: &[usize],
        failure: Option<String>,
    ) -> Unavailable {
        let had_one = |&worker: &usize| {
            let member = &self.members[worker];
            experts.iter().any(|&e| member.held.contains(e) || member.share.contains(e))
        };
        let names: Vec<&str> =
            self.workers().filter(had_one).map(|worker| &*self.peers[worker].name).collect();
        let cause = failure.unwrap_or_else(|| match names.as_slice() {
            [] => "no worker has them".into(),
            names => format!("worker {} had the only copy and is gone", names.join(", ")),
        });
        Unavailable(format!(
            "no machine can compute {} ({cause}); restart the worker, and use --replicas 2 to \
             survive such a loss",
            keys.describe(experts)
        ))
    }

    /// Seats an earlier coordinator's workers as absent members. Unless their shares are still right,
    /// those are dealt again from where they were.
    pub fn remember(&mut self, workers: Vec<Remembered>, shares_are_right: bool) -> Result<()> {
        ensure!(workers.len() <= MAX_WORKERS, "it has more than {MAX_WORKERS} workers");
        let members = workers.iter().map(|worker| member_from(&worker.offer, self.heat.len()));
        for (mut member, worker) in members.collect::<Result<Vec<_>>>()?.into_iter().zip(workers) {
            let Remembered { offer, address, transport, absent_seconds } = worker;
            if self.worker_with_id(offer.id).is_some() {
                continue;
            }
            (member.share, member.standing) = (member.held.clone(), Standing::Absent);
            self.members.push(member);
            self.peers.push(Peer {
                name: printable(&offer.name, NAME_CHARS),
                address: printable(&address, NAME_CHARS),
                transport,
                absent_since: -absent_seconds,
                disk_limit: offer.disk_limit,
                compute_limit: offer.compute_limit,
                history: History::Remembered { absent_seconds },
                ..Peer::default()
            });
            self.has_plan = true;
        }
        self.unplanned_since = (self.has_plan && !shares_are_right).then_some(0.0);
        Ok(())
    }

    /// Seats a worker, in its old place if it has one, and returns that place.
    pub fn admit(&mut self, arrival: Arrival, now: f64) -> Result<usize> {
        let Arrival { offer, address, transport, round_trips, link_rate, outbox } = arrival;
        let mut slices = holder_from(&offer, link_rate)?;
        let mut member = member_from(&offer, self.heat.len())?;
        let known = self.worker_with_id(offer.id);
        let mut is_as_before = false;
        if let Some(worker) = known {
            self.disconnect(worker, now);
            let before = &self.members[worker];
            is_as_before = self.has_plan
                && self.peers[worker].disk_limit == offer.disk_limit
                && self.peers[worker].compute_limit == offer.compute_limit
                && is_equivalent(before, &member);
            if is_as_before && !matches!(self.peers[worker].history, History::Remembered { .. }) {
                member.speed = before.speed.clone();
            }
            (member.share, member.home) = (before.share.clone(), before.home.clone());
        }
        round_trips.into_iter().for_each(|seconds| member.speed.heard_heartbeat(seconds));

        let vacant = self.members.iter().position(|m| m.standing == Standing::Forgotten);
        let worker = known.or(vacant).unwrap_or(self.members.len());
        ensure!(worker <= MAX_WORKERS, "the cluster already has {MAX_WORKERS} workers");
        if worker == self.members.len() {
            self.members.push(member);
            self.peers.push(Peer::default());
        } else {
            self.members[worker] = member;
        }
        let earlier = known.map(|_| std::mem::take(&mut self.peers[worker])).unwrap_or_default();
        let history = match earlier.history {
            History::Newcomer => History::Newcomer,
            _ => History::Returned,
        };
        if is_as_before && earlier.slices.dealt_bytes() <= slices.budget.slice_bytes() {
            slices.dealt = earlier.slices.dealt;
        } else {
            self.forget_deal();
        }
        self.peers[worker] = Peer {
            name: printable(&offer.name, NAME_CHARS),
            address: address.to_string(),
            transport,
            outbox: Some(outbox),
            trouble: printable(&offer.holdings.unwrap_or_default().trouble, REASON_CHARS),
            disk_limit: offer.disk_limit,
            compute_limit: offer.compute_limit,
            slices,
            history,
            ..earlier
        };
        if !is_as_before {
            self.unplanned_since = Some(now);
        }
        Ok(worker)
    }

    pub fn update_holdings(&mut self, worker: usize, holdings: &Holdings, now: f64) -> Result<()> {
        let room = self.members[worker].store_bytes;
        apply_holdings(&mut self.members[worker], holdings, self.heat.len())?;
        if self.members[worker].store_bytes != room {
            self.unplanned_since.get_or_insert(now);
        }
        self.peers[worker].trouble = printable(&holdings.trouble, REASON_CHARS);
        Ok(())
    }

    /// Ends the worker's session and frees its calls to go elsewhere.
    pub fn disconnect(&mut self, worker: usize, now: f64) {
        if self.peers[worker].outbox.take().is_none() {
            return;
        }
        self.peers[worker].absent_since = now;
        self.peers[worker].slices.disconnect();
        self.members[worker].standing = Standing::Absent;
        self.calls.values_mut().for_each(|call| call.lose(worker, &mut self.members));
    }
}

fn member_from(offer: &Offer, experts: usize) -> Result<Member> {
    let disk_limit = (offer.disk_limit != 0.0).then_some(offer.disk_limit);
    let mut rates = [offer.compute_rate, offer.disk_rate].into_iter().chain(disk_limit);
    ensure!(rates.all(|rate| RATES.contains(&rate)), "the worker's speeds are impossible");
    let speed = Speed::new(offer.compute_rate, offer.disk_rate, disk_limit);
    let mut member = Member::new(offer.id, speed, experts);
    member.cache_bytes = offer.cache_bytes;
    member.has_origin = offer.has_origin;
    apply_holdings(&mut member, &offer.holdings.clone().unwrap_or_default(), experts)?;
    Ok(member)
}

fn holder_from(offer: &Offer, link_rate: f64) -> Result<Holder> {
    let Some(offer) = offer.slices else { return Ok(Holder::default()) };
    let rate = MatmulRate { single: offer.single_rate, batched: offer.batched_rate };
    ensure!(
        [rate.single, rate.batched].iter().all(|rate| RATES.contains(rate)),
        "the worker's speeds are impossible"
    );
    Ok(Holder::new(rate, offer.ram_bytes, link_rate))
}

fn apply_holdings(member: &mut Member, holdings: &Holdings, experts: usize) -> Result<()> {
    member.held = bits::decode(&holdings.held, experts)?;
    member.own = bits::decode(&holdings.own, experts)?;
    member.store_bytes = holdings.store_bytes.min(1 << 60);
    member.unchecked = bits::decode(&holdings.unchecked, experts)?;
    member.resident = bits::decode(&holdings.resident, experts)?;
    Ok(())
}

/// Whether a returning worker can simply take up its old share. Free RAM and disk always drift.
fn is_equivalent(before: &Member, after: &Member) -> bool {
    let is_near = |a: u64, b: u64, parts: u64| a.abs_diff(b) <= a.max(b) / parts;
    before.own == after.own
        && before.has_origin == after.has_origin
        && is_near(before.cache_bytes, after.cache_bytes, 3)
        && is_near(before.store_bytes, after.store_bytes, 10)
}

impl Coordinator {
    pub(super) fn status(&self) -> Status {
        let state = self.state.lock();
        let missing_experts = state.missing().len();
        let bottleneck = match missing_experts {
            0 => state.profile.bottleneck(|worker| &state.peers[worker].name),
            count => format!("no connected machine has {count} of the experts"),
        };
        Status {
            experts: self.keys.count(),
            missing_experts,
            replicas: self.config.replicas,
            dense_remote_share: self.dense.counts().remote_share(),
            workers: state.workers().map(|worker| self.worker_status(&state, worker)).collect(),
            bottleneck,
        }
    }

    /// Of several copies, one in RAM comes first, then the one that is meant to be cached.
    pub(super) fn places(&self) -> Vec<Place> {
        // Copies, so that calls do not wait for the walk over every expert.
        let state = self.state.lock();
        let own = state.members[COORDINATOR].held.clone();
        let workers = state.workers().map(|worker| &state.members[worker]).enumerate();
        let workers = workers.filter(|(_, member)| member.standing == Standing::Ready);
        let workers: Vec<_> = workers.map(|(index, member)| (index, member.clone())).collect();
        drop(state);
        let place = |expert| {
            let holders = workers.iter().filter(|(_, member)| member.held.contains(expert));
            let ranks = holders.map(|(index, member)| {
                (member.resident.contains(expert), member.home.contains(expert), *index)
            });
            match ranks.max() {
                Some((in_ram, _, index)) => Place::Worker { index, in_ram },
                None if own.contains(expert) => Place::Coordinator,
                None => Place::Nowhere,
            }
        };
        (0..self.keys.count()).map(place).collect()
    }

    fn worker_status(&self, state: &State, worker: usize) -> WorkerStatus {
        let (member, peer) = (&state.members[worker], &state.peers[worker]);
        let bytes = |set: &FixedBitSet| self.keys.bytes(set.ones());
        let is_settled = state.has_plan && state.unplanned_since.is_none();
        // A worker that gets nothing because it is slow has its share; one without room does not.
        let has_share = !member.share.is_clear() || is_settled && peer.trouble.is_empty();
        let uses = peer.counters.expert_calls;
        WorkerStatus {
            name: peer.name.clone(),
            address: peer.address.clone(),
            transport: peer.transport.to_string(),
            state: match member.standing {
                Standing::Silent => WorkerState::Silent,
                Standing::Leaving => WorkerState::Leaving,
                Standing::Absent | Standing::Forgotten => WorkerState::Absent,
                _ if !has_share => WorkerState::Joined,
                _ if member.holds_its_share() => WorkerState::Ready,
                _ => WorkerState::Fetching,
            },
            share_experts: member.share.count_ones(..),
            share_bytes: bytes(&member.share),
            held_bytes: self.keys.bytes(member.share.intersection(&member.held)),
            resident_bytes: bytes(&member.resident),
            cache_bytes: match peer.slices.dealt.is_empty() {
                true => member.cache_bytes,
                false => member.cache_bytes.min(peer.slices.cache_room()),
            },
            slice_bytes: peer.slices.dealt_bytes(),
            held_slice_bytes: peer.slices.held_bytes(),
            hit_rate: (uses > 0).then(|| peer.hits as f64 / uses as f64),
            round_trip_seconds: member.speed.round_trip(),
            trouble: Some(peer.trouble.clone()).filter(|trouble| !trouble.is_empty()),
            counters: peer.counters,
        }
    }
}
