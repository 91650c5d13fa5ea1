//! The store's bookkeeping: what is in memory, who is using it and what to read next.
//!
//! One lock guards all of it, and nothing here reads a file or waits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_host::Pages;

use super::drives::Drives;
use super::keys::Keys;
use super::odds::{Grade, Odds};
use super::policy::Policy;
use super::pool::{Pool, footprint};
use super::source::{Interest, PREFETCH_PIECE};
use crate::ExpertStats;

/// However long a prefill chunk is, it counts as no more uses of the average expert than this.
/// Otherwise its early layers would evict its later ones just before they are needed.
const HEAVIEST_CALL: f64 = 4.0;
/// Prefetches in progress at once; more would only share the drive with the likeliest.
const PREFETCHES_IN_FLIGHT: usize = 2;

pub struct State {
    keys: Arc<Keys>,
    slots: Vec<Slot>,
    policy: Policy,
    pool: Pool,
    /// The pool's room beyond the cache.
    transit: u64,
    most_predictions: usize,
    most_warming: usize,
    demanded: VecDeque<usize>,
    /// The experts that were hinted and are not yet confirmed or refuted, the oldest and likeliest
    /// first.
    predictions: VecDeque<usize>,
    /// When the latest hints came.
    predicted_at: Option<Moment>,
    odds: Odds,
    /// The experts to keep warm, the most deserving first.
    wishes: Vec<usize>,
    /// Whether the wishes were given, rather than derived from saved heat.
    restricted: bool,
    cacheable_bytes: u64,
    warming: VecDeque<usize>,
    /// Reads in progress, by [`Reason`].
    in_flight: [usize; 3],
    pub drives: Drives,
    pub stats: ExpertStats,
    /// Tokens routed to each expert, saved or not.
    pub heat: Vec<f32>,
    pub unsaved_heat: Vec<f32>,
    pub closed: bool,
}

struct Moment {
    time: Instant,
    /// The total of [`ExpertStats::disk_wait`] until then.
    disk_wait: Duration,
}

#[derive(Default)]
struct Slot {
    stage: Stage,
    /// Calls that have yet to compute with it.
    users: u32,
    predicted: bool,
    grade: Grade,
    uncacheable: bool,
    /// A card has it in place of RAM.
    on_card: bool,
    /// A call can do nothing until it arrives, so it may exceed the pool's limit.
    starved_for: bool,
}

#[derive(Default)]
enum Stage {
    #[default]
    Absent,
    Reading(Interest),
    Ready(Arc<Pages>),
    Failed(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Demand,
    Prefetch,
    Warm,
}

/// A read for a reader thread to carry out and hand to [`State::finish`].
pub struct Read {
    pub key: usize,
    pub reason: Reason,
    pub interest: Interest,
    pub record: Result<Pages>,
}

pub enum Next {
    Read(Read),
    /// Nothing to do until woken, or until the given time.
    Wait(Option<Instant>),
}

pub enum Outcome {
    Read,
    GaveUp,
    Failed(String),
}

/// The weight that each of a call's experts has in a cache's policy, given its number of tokens. The
/// experts of the whole call have `whole_tokens` together.
pub fn weighted(keys: &Keys, call: &[(usize, usize)], whole_tokens: usize) -> Vec<(usize, f64)> {
    let experts = call.first().map_or(0.0, |&(first, _)| f64::from(keys.layer(first).count));
    let scale = (HEAVIEST_CALL * experts / whole_tokens.max(1) as f64).min(1.0);
    call.iter().map(|&(key, tokens)| (key, tokens as f64 * scale)).collect()
}

impl Slot {
    fn is_cacheable(&self) -> bool {
        !self.uncacheable && !self.on_card
    }
}

impl State {
    pub fn new(keys: Arc<Keys>, reads: usize, drives: Drives, heat: Vec<f32>) -> Self {
        let count = keys.count();
        let sizes: Vec<u64> = (0..count).map(|key| footprint(keys.record_bytes(key))).collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        let cacheable_bytes = sizes.iter().sum();
        let mut policy = Policy::new(sizes, 0);
        let mut wishes: Vec<usize> = (0..count).filter(|&key| heat[key] > 0.0).collect();
        wishes.sort_by(|&a, &b| heat[b].total_cmp(&heat[a]));
        policy.remember(&heat);
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            keys,
            policy,
            pool: Pool::default(),
            transit: reads as u64 * largest,
            most_predictions: reads / 2,
            most_warming: (super::reader_threads(reads) - 1).max(1),
            demanded: VecDeque::new(),
            predictions: VecDeque::new(),
            predicted_at: None,
            odds: Odds::default(),
            wishes,
            restricted: false,
            cacheable_bytes,
            warming: VecDeque::new(),
            in_flight: [0; 3],
            drives,
            stats: ExpertStats::default(),
            heat,
            unsaved_heat: vec![0.0; count],
            closed: false,
        }
    }

    pub fn cache_bytes(&self) -> u64 {
        self.policy.budget()
    }

    pub fn everything_fits(&self) -> bool {
        self.cacheable_bytes <= self.policy.budget()
    }

    pub fn wants_hints(&self) -> bool {
        !self.everything_fits() && self.odds.is_worth_predicting()
    }

    pub fn is_resident(&self, key: usize) -> bool {
        matches!(self.slots[key].stage, Stage::Ready(_)) && self.policy.contains(key)
    }

    pub fn resize(&mut self, cache_bytes: u64) {
        let mut evicted = Vec::new();
        self.policy.resize(cache_bytes, &mut evicted);
        self.pool.set_limit(cache_bytes.saturating_add(self.transit));
        evicted.into_iter().for_each(|key| self.tidy(key));
    }

    /// Caches only `wishes` from now on.
    pub fn restrict(&mut self, wishes: Vec<usize>) {
        self.slots.iter_mut().for_each(|slot| slot.uncacheable = true);
        wishes.iter().for_each(|&key| self.slots[key].uncacheable = false);
        let cacheable = (0..self.slots.len()).filter(|&key| self.slots[key].is_cacheable());
        self.cacheable_bytes = cacheable.map(|key| footprint(self.keys.record_bytes(key))).sum();
        (self.wishes, self.restricted) = (wishes, true);
        self.policy.retain(|key| self.slots[key].is_cacheable());
        (0..self.slots.len()).for_each(|key| self.tidy(key));
    }

    /// Experts that a card has lose their place in RAM, and may win one again once it has not.
    pub fn set_on_card(&mut self, keys: &[usize], on_card: bool) {
        for &key in keys {
            let (slot, bytes) = (&mut self.slots[key], footprint(self.keys.record_bytes(key)));
            self.cacheable_bytes -= if slot.is_cacheable() { bytes } else { 0 };
            slot.on_card = on_card;
            self.cacheable_bytes += if slot.is_cacheable() { bytes } else { 0 };
        }
        if on_card {
            self.policy.retain(|key| self.slots[key].is_cacheable());
            keys.iter().for_each(|&key| self.tidy(key));
        }
    }

    /// Every expert, the hottest first.
    pub fn by_heat(&self) -> Vec<usize> {
        let mut keys: Vec<usize> = (0..self.slots.len()).collect();
        keys.sort_by(|&a, &b| self.heat[b].total_cmp(&self.heat[a]));
        keys
    }

    /// Counts the uses that a card serves, each with its number of tokens.
    pub fn note_served(&mut self, call: &[(usize, usize)]) {
        self.stats.hits += call.len() as u64;
        call.iter().for_each(|&(key, tokens)| self.note_use(key, tokens));
    }

    fn note_use(&mut self, key: usize, tokens: usize) {
        self.stats.uses += 1;
        self.heat[key] += tokens as f32;
        self.unsaved_heat[key] += tokens as f32;
    }

    /// Gives the cache's free room to the wishes, and queues those that are not in memory.
    pub fn plan_warming(&mut self) {
        // With room for all, layer order keeps the reads just ahead of the first prompt.
        self.warming = match self.everything_fits() && !self.restricted {
            true => (0..self.slots.len()).collect(),
            false => self.wishes.iter().copied().collect(),
        };
        self.warming.retain(|&key| {
            let slot = &self.slots[key];
            !slot.on_card && self.policy.offer(key) && matches!(slot.stage, Stage::Absent)
        });
    }

    pub fn left_to_warm(&self) -> usize {
        self.warming.len() + self.in_flight[Reason::Warm as usize]
    }

    /// Takes a call's experts into use, each with its number of tokens, and queues the absent. They
    /// may be part of a larger call, whose experts have `whole_tokens` tokens together.
    pub fn acquire(&mut self, call: &[(usize, usize)], whole_tokens: usize, now: Instant) {
        let Some(&(first, _)) = call.first() else { return };
        let (layer, hits_before) = (self.keys.layer(first).layer, self.stats.hits);
        for &(key, tokens) in call {
            self.note_use(key, tokens);
            let slot = &mut self.slots[key];
            slot.users += 1;
            match &slot.stage {
                Stage::Ready(_) => self.stats.hits += u64::from(!slot.predicted),
                Stage::Reading(interest) => interest.set(Interest::NEEDED),
                Stage::Absent => self.demanded.push_back(key),
                Stage::Failed(_) => {}
            }
        }
        let mut weighted = weighted(&self.keys, call, whole_tokens);
        weighted.retain(|&(key, _)| self.slots[key].is_cacheable());
        let mut evicted = Vec::new();
        self.policy.record(&weighted, &mut evicted);
        evicted.into_iter().for_each(|key| self.tidy(key));
        self.odds.note_call(call.len() - (self.stats.hits - hits_before) as usize);
        self.settle_predictions(layer, now);
    }

    fn settle_predictions(&mut self, layer: u32, now: Instant) {
        if let Some(then) = self.predicted_at.take() {
            self.odds
                .note_lead((now - then.time).saturating_sub(self.stats.disk_wait - then.disk_wait));
        }
        for _ in 0..self.predictions.len() {
            let Some(key) = self.predictions.pop_front() else { break };
            if self.keys.layer(key).layer == layer {
                self.odds.note_outcome(self.slots[key].grade, self.slots[key].users > 0);
                self.forget_prediction(key);
            } else {
                self.predictions.push_back(key);
            }
        }
    }

    pub fn hint(&mut self, keys: &[usize], now: Instant) {
        if !keys.is_empty() {
            self.odds.note_hints();
        }
        let mut taken = 0;
        for (position, &key) in keys.iter().enumerate() {
            let slot = &mut self.slots[key];
            let unknown = matches!(slot.stage, Stage::Absent) && slot.users == 0 && !slot.predicted;
            if unknown && !slot.on_card && taken < self.most_predictions {
                (slot.predicted, slot.grade) = (true, Grade::new(position, keys.len()));
                taken += 1;
                self.predictions.push_back(key);
                self.predicted_at = Some(Moment { time: now, disk_wait: self.stats.disk_wait });
            }
        }
        while self.predictions.len() > self.most_predictions
            && let Some(oldest) = self.predictions.pop_front()
        {
            self.forget_prediction(oldest);
        }
    }

    fn forget_prediction(&mut self, key: usize) {
        self.slots[key].predicted = false;
        self.tidy(key);
    }

    /// The record of an expert in use, once it has arrived.
    pub fn record(&self, key: usize) -> Result<Option<Arc<Pages>>, String> {
        match &self.slots[key].stage {
            Stage::Ready(record) => Ok(Some(record.clone())),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Absent | Stage::Reading(_) => Ok(None),
        }
    }

    /// For a call that has nothing to compute. If none of its experts is on its way either, one
    /// goes first, room or not: the memory may be held by a call that is collected after it.
    pub fn hurry(&mut self, mut awaited: impl Iterator<Item = usize> + Clone) {
        let coming = |slot: &Slot| slot.starved_for || !matches!(slot.stage, Stage::Absent);
        if !awaited.clone().any(|key| coming(&self.slots[key]))
            && let Some(key) = awaited.next()
        {
            self.slots[key].starved_for = true;
            self.demanded.push_front(key);
        }
    }

    /// Ends one use. The caller has dropped its handle on the record.
    pub fn release(&mut self, key: usize) {
        self.slots[key].users -= 1;
        self.tidy(key);
    }

    /// Frees or cancels an expert that nothing has a claim on.
    fn tidy(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        if slot.users > 0 {
            return;
        }
        slot.starved_for = false;
        let keep = (slot.predicted || self.policy.contains(key)) && !self.pool.is_overdrawn();
        match &slot.stage {
            Stage::Ready(_) | Stage::Reading(_) if keep => {}
            Stage::Reading(interest) => interest.set(Interest::DROPPED),
            _ => {
                if let Stage::Ready(record) = std::mem::take(&mut slot.stage) {
                    self.pool.give(Arc::into_inner(record).expect("it has no users"));
                }
            }
        }
    }

    /// How many readers might find something to do.
    pub fn startable(&self) -> usize {
        if !self.demanded.is_empty() || self.in_flight[Reason::Demand as usize] > 0 {
            return self.demanded.len();
        }
        usize::from(self.next_prediction().is_some() || !self.warming.is_empty())
    }

    /// Demand comes first. Prefetches, and then warming, use only the time that it leaves idle.
    pub fn next(&mut self, now: Instant) -> Next {
        while let Some(&key) = self.demanded.front() {
            let slot = &self.slots[key];
            if slot.users == 0 || !matches!(slot.stage, Stage::Absent) {
                self.demanded.pop_front();
            } else if slot.starved_for || self.has_room(key) {
                self.demanded.pop_front();
                return self.start(key, Reason::Demand);
            } else if let Some(prediction) = self.predictions.pop_back() {
                self.forget_prediction(prediction);
            } else {
                return Next::Wait(None);
            }
        }
        while self.warming.front().is_some_and(|&key| {
            !self.policy.contains(key) || !matches!(self.slots[key].stage, Stage::Absent)
        }) {
            self.warming.pop_front();
        }
        let (key, reason, most, gain) = match (self.next_prediction(), self.warming.front()) {
            (Some((key, gain)), _) => (key, Reason::Prefetch, PREFETCHES_IN_FLIGHT, gain),
            (None, Some(&key)) => (key, Reason::Warm, self.most_warming, 0.0),
            (None, None) => return Next::Wait(None),
        };
        let [demanded, predicting, warming] = self.in_flight;
        let busy = self.in_flight[reason as usize] >= most
            || self.drives.limited_count().is_some_and(|count| predicting + warming >= count);
        if demanded > 0 || busy || !self.has_room(key) {
            return Next::Wait(None);
        }
        match self.drives.free_at() {
            Some(later) if later > now => Next::Wait(Some(later)),
            _ => {
                self.odds.note_read(gain);
                self.start(key, reason)
            }
        }
    }

    /// The first predicted expert that is worth reading, and what that is expected to gain.
    fn next_prediction(&self) -> Option<(usize, f64)> {
        let is_absent = |&&key: &&usize| matches!(self.slots[key].stage, Stage::Absent);
        self.predictions.iter().filter(is_absent).find_map(|&key| {
            let bytes = self.keys.record_bytes(key);
            let committed = self.drives.commitment(bytes as u64, bytes.min(PREFETCH_PIECE) as u64);
            Some((key, self.odds.gain(self.slots[key].grade, committed)?))
        })
    }

    fn has_room(&self, key: usize) -> bool {
        self.pool.has_room(self.keys.record_bytes(key))
    }

    fn start(&mut self, key: usize, reason: Reason) -> Next {
        let interest = Interest::default();
        match reason {
            Reason::Demand => {}
            Reason::Prefetch => interest.set(Interest::PREDICTED),
            Reason::Warm => drop(self.warming.pop_front()),
        }
        self.slots[key].stage = Stage::Reading(interest.clone());
        self.slots[key].starved_for = false;
        self.in_flight[reason as usize] += 1;
        let record = self.pool.take(self.keys.record_bytes(key));
        Next::Read(Read { key, reason, interest, record })
    }

    pub fn finish(&mut self, Read { key, reason, record, .. }: Read, outcome: Outcome) {
        self.in_flight[reason as usize] -= 1;
        let slot = &mut self.slots[key];
        slot.stage = match (record, outcome) {
            (Err(error), _) => Stage::Failed(format!("{error:#}")),
            (Ok(record), Outcome::Read) => Stage::Ready(Arc::new(record)),
            (Ok(record), Outcome::GaveUp) => {
                self.pool.give(record);
                self.demanded.extend((slot.users > 0).then_some(key));
                Stage::Absent
            }
            (Ok(record), Outcome::Failed(error)) => {
                self.pool.give(record);
                Stage::Failed(error)
            }
        };
        self.tidy(key);
        // A prediction that came to nothing is not tried again; a call that needs it will say why.
        if matches!(self.slots[key].stage, Stage::Absent) && self.slots[key].predicted {
            self.slots[key].predicted = false;
            self.predictions.retain(|&prediction| prediction != key);
        }
    }
}
