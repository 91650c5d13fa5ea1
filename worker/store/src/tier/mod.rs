//! The expert tier on a card. A miss never waits for it: the CPU computes the expert, and a thread
//! then promotes it, within a quarter of the bus's time.

mod plan;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_device::gpu::{Check, ExpertShape, Gpu, Workload};
use coli_host::{Buffer, Pages};
use coli_kernels::Precision;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::loader::Loader;
use plan::Plan;

/// The CPU repeats one in so many of the card's results, starting with the first.
const RECHECK_EVERY: u64 = 1000;
/// Records that wait for promotion hold on to RAM, so there are few.
const MOST_OFFERS: usize = 2;
/// Between calls that come this often, a promotion is followed by three times its time of rest.
const BUSY: Duration = Duration::from_millis(200);
/// RAM hears of promotions in batches, since that takes a pass over its cache.
const PROMOTIONS_AT_ONCE: usize = 32;

/// Whether a layer's experts can run on a card, which packs their outputs in pairs.
fn suits_card(layer: &ExpertLayer) -> bool {
    layer.width.is_multiple_of(2)
}

/// Adds a catalog's experts to what a card is asked for, in each of the given modes of `--exact`.
/// Layers past the last part go with it.
pub fn add_experts(
    workload: &mut Workload,
    catalog: &Catalog,
    experts_per_token: usize,
    modes: &[bool],
) {
    let demand = &mut workload.demand;
    for layer in catalog.layers.iter().filter(|layer| suits_card(layer)) {
        let (part, bytes) =
            ((layer.layer as usize).min(demand.parts.len() - 1), layer.resident_bytes() as u64);
        demand.parts[part].experts += bytes * u64::from(layer.count);
        demand.largest_expert = demand.largest_expert.max(bytes);
        demand.routed_bytes = demand.routed_bytes.max(bytes * experts_per_token as u64);
        for &exact in modes {
            let ([gate, up, down], form) = (layer.formats(), layer.input_form(exact));
            let inner = down.input_form(form.precision == Precision::F32);
            for check in
                [Check::Matmul(gate, form), Check::Matmul(up, form), Check::Matmul(down, inner)]
            {
                workload.checks.extend((!workload.checks.contains(&check)).then_some(check));
            }
        }
    }
}

pub fn card_shape(layer: &ExpertLayer) -> Option<ExpertShape> {
    let ExpertLayer { width, inner, activation, .. } = *layer;
    let offsets = layer.record_ranges().map(|range| range.start);
    suits_card(layer).then(|| ExpertShape {
        formats: layer.formats(),
        offsets,
        biases: layer.bias_ranges().map(|[gate, ..]| gate.start),
        width,
        inner,
        activation,
    })
}

pub struct Tier {
    pub gpu: Arc<Gpu>,
    loader: Arc<Loader>,
    /// An expert on the card gives up its place in RAM, unless RAM has room for all beside it.
    is_exclusive: bool,
    state: Mutex<State>,
    changed: Condvar,
    results: AtomicU64,
}

struct State {
    plan: Plan,
    /// Each is a use of its expert, which ends once it has been promoted.
    offers: VecDeque<(usize, Arc<Pages>)>,
    /// Promoted experts that RAM has not heard of.
    promoted: Vec<usize>,
    is_promoting: bool,
    last_call: Option<Instant>,
    closed: bool,
}

impl Tier {
    pub fn new(gpu: Arc<Gpu>, loader: Arc<Loader>) -> Self {
        let (placement, keys, ram) = (gpu.placement(), &loader.keys, loader.state.lock());
        let bank_of = |key| {
            let layer = Some(keys.layer(key))
                .filter(|layer| placement.caches_experts && suits_card(layer))?;
            placement.bank_of(placement.part(layer.layer as usize))
        };
        let experts = (0..keys.count()).map(|key| (bank_of(key), keys.record_bytes(key) as u64));
        let plan = Plan::new(experts.collect(), placement.banks.len(), &ram.heat);
        let is_exclusive = gpu.description().is_unified() || !ram.everything_fits();
        drop(ram);
        let state = State {
            plan,
            offers: VecDeque::new(),
            promoted: Vec::new(),
            is_promoting: false,
            last_call: None,
            closed: false,
        };
        Self {
            gpu,
            loader,
            is_exclusive,
            state: Mutex::new(state),
            changed: Condvar::new(),
            results: AtomicU64::new(0),
        }
    }

    /// Caches only these experts from here on, and fills the card's free room with them in order.
    pub fn warm(&self, wishes: &[usize]) {
        let mut state = self.state.lock();
        let rooms: Vec<u64> =
            (0..self.gpu.placement().banks.len()).map(|bank| self.gpu.expert_room(bank)).collect();
        let coming = state.plan.restrict(wishes, &rooms);
        self.tell_ram(&coming, true);
        self.changed.notify_all();
    }

    fn tell_ram(&self, keys: &[usize], on_card: bool) {
        if self.is_exclusive && !keys.is_empty() {
            self.loader.state.lock().set_on_card(keys, on_card);
        }
    }

    /// Notes a call's experts, each with its weight, and says which of them the card has. Their bank is
    /// returned too.
    pub fn note_call(&self, call: &[(usize, f64)]) -> Option<(usize, Vec<bool>)> {
        let mut state = self.state.lock();
        let gone = match self.gpu.failure() {
            Some(_) => state.plan.held(),
            None => self.gpu.take_evicted(),
        };
        state.plan.note_evicted(&gone);
        self.tell_ram(&gone, false);
        state.last_call = Some(Instant::now());
        let bank = state.plan.bank_of(call.first()?.0).filter(|_| self.gpu.failure().is_none())?;
        state.plan.record(bank, self.gpu.expert_room(bank), call);
        Some((bank, call.iter().map(|&(key, _)| state.plan.holds(key)).collect()))
    }

    /// Counts results from the card, and gives the index of one that the CPU should repeat.
    pub fn count_results(&self, count: usize) -> Option<usize> {
        let before = self.results.fetch_add(count as u64, Relaxed);
        Some((before.next_multiple_of(RECHECK_EVERY) - before) as usize)
            .filter(|&index| index < count)
    }

    /// Takes over the use of an expert that has been missed, if it is to be promoted.
    pub fn offer(&self, key: usize, record: Arc<Pages>) -> Option<Arc<Pages>> {
        let mut state = self.state.lock();
        let is_known = state.offers.iter().any(|(known, _)| *known == key);
        if state.offers.len() >= MOST_OFFERS || is_known || !state.plan.wants(key) || state.closed {
            return Some(record);
        }
        state.offers.push_back((key, record));
        self.changed.notify_all();
        None
    }

    pub fn holds(&self, key: usize) -> bool {
        self.state.lock().plan.holds(key)
    }

    pub fn held(&self) -> Vec<usize> {
        self.state.lock().plan.held()
    }

    pub fn bytes(&self) -> u64 {
        self.state.lock().plan.held_bytes()
    }

    /// Waits until the card is as full as it will get without calls, or until the deadline.
    pub fn wait_until_warm(&self, deadline: Instant) {
        let mut state = self.state.lock();
        let is_warming =
            |state: &mut State| !state.closed && (state.is_promoting || state.plan.is_warming());
        self.changed.wait_while_until(&mut state, is_warming, deadline);
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.changed.notify_all();
        // A process that exits in the middle of a call to the driver may crash.
        self.changed.wait_while_for(&mut state, |state| state.is_promoting, Duration::from_secs(5));
    }

    /// The life of the thread that promotes.
    pub fn serve(&self) {
        let (mut state, mut reader) = (self.state.lock(), self.loader.reader());
        while !state.closed && self.gpu.failure().is_none() {
            let offer = state.offers.pop_front();
            let next = offer.as_ref().map(|(key, _)| *key).or_else(|| state.plan.next_to_warm());
            if next.is_none() || state.promoted.len() >= PROMOTIONS_AT_ONCE {
                let promoted = std::mem::take(&mut state.promoted);
                let held: Vec<_> =
                    promoted.into_iter().filter(|&key| state.plan.holds(key)).collect();
                self.tell_ram(&held, true);
            }
            let Some(key) = next else {
                self.changed.wait(&mut state);
                continue;
            };
            state.is_promoting = true;
            let busy = MutexGuard::unlocked(&mut state, || match offer {
                Some((_, record)) => {
                    let busy = self.promote(key, &record);
                    drop(record);
                    self.release(key);
                    busy
                }
                None => match self.read(key, &mut reader) {
                    Ok(record) => self.promote(key, &record),
                    Err(_) => Duration::ZERO,
                },
            });
            if !state.plan.holds(key) {
                self.tell_ram(&[key], false);
            }
            state.is_promoting = false;
            self.changed.notify_all();
            if state.last_call.is_some_and(|time| time.elapsed() < BUSY) {
                MutexGuard::unlocked(&mut state, || std::thread::sleep(3 * busy));
            }
        }
        state.closed = true;
        self.tell_ram(&state.plan.cancel_warming(), false);
        for (key, record) in std::mem::take(&mut state.offers) {
            drop(record);
            self.release(key);
        }
        self.changed.notify_all();
    }

    fn release(&self, key: usize) {
        let mut ram = self.loader.state.lock();
        ram.release(key);
        self.loader.wake_readers(&ram);
    }

    /// A call that needs an unreadable expert will say why.
    fn read(&self, key: usize, reader: &mut crate::Reader) -> anyhow::Result<Buffer> {
        let mut record = Buffer::zeroed(self.loader.keys.record_bytes(key))?;
        self.loader.fetch(key, &mut record, reader)?;
        self.loader.keys.layer(key).flush_tiny(&mut record);
        Ok(record)
    }

    /// Makes room and sends a record, and returns how long that took.
    fn promote(&self, key: usize, record: &[u8]) -> Duration {
        let (start, state) = (Instant::now(), self.state.lock());
        let Some(bank) = state.plan.bank_of(key).filter(|_| state.plan.wants(key)) else {
            return Duration::ZERO;
        };
        drop(state);
        while !self.gpu.promote(bank, key, record) {
            let mut state = self.state.lock();
            let Some(victim) = state.plan.take_victim(bank) else { return start.elapsed() };
            self.gpu.evict(bank, victim);
            self.tell_ram(&[victim], false);
        }
        let mut state = self.state.lock();
        state.plan.note_promoted(key);
        state.promoted.push(key);
        start.elapsed()
    }
}
