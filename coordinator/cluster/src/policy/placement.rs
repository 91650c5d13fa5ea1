//! Who stores each expert, and who caches it.
//!
//! Storage starts from what workers already hold and moves only what balance needs. Caching is
//! dealt out separately, so that the copies of an expert do not each spend RAM on it.

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::member::{COORDINATOR, Member, Standing};
use super::shares::{self, Costs};
use super::{Layer, least};

/// Weights move only when some worker is this far, as a factor, from its due.
const IMBALANCE: f64 = 1.33;

/// Each member's share: `replicas` copies of every expert among the workers, as far as they have
/// room and a source. The coordinator's is what it holds.
pub fn storage(
    members: &[Member],
    layers: &[Layer],
    heat: &[u32],
    replicas: usize,
) -> Vec<FixedBitSet> {
    let mut plan = Storage::new(members, layers, replicas);
    let order: Vec<(usize, usize)> = (layers.iter().enumerate())
        .flat_map(|(index, layer)| hottest_first(layer, heat).into_iter().map(move |e| (index, e)))
        .collect();
    // Copy by copy, so that scarce room goes to covering the model before repeating it.
    for copy in 1..=replicas.min(plan.workers.len()) {
        for only_holders in [true, false] {
            for &(layer, expert) in &order {
                if plan.copies[expert] < copy {
                    plan.add_copy(layer, expert, only_holders);
                }
            }
        }
    }
    plan.rebalance();
    let mut shares = vec![FixedBitSet::with_capacity(heat.len()); members.len()];
    shares[COORDINATOR] = members[COORDINATOR].held.clone();
    for worker in plan.workers {
        shares[worker.index] = worker.share;
    }
    shares
}

/// For each member, the experts that it is the one to cache.
///
/// Each layer is dealt hottest first, in proportion to RAM. What is already in RAM stays there.
pub fn homes(members: &[Member], layers: &[Layer], heat: &[u32]) -> Vec<FixedBitSet> {
    let mut homes = vec![FixedBitSet::with_capacity(heat.len()); members.len()];
    let mut dealt = vec![0.0; members.len()];
    for layer in layers {
        for expert in hottest_first(layer, heat) {
            let copies = (0..members.len()).filter(|&index| {
                members[index].standing == Standing::Ready && members[index].share.contains(expert)
            });
            let fullness = |&index: &usize| {
                (dealt[index] + layer.bytes as f64) / (members[index].cache_bytes as f64 + 1.0)
            };
            let warm = copies.clone().filter(|&index| members[index].resident.contains(expert));
            if let Some(home) = least(warm, fullness).or_else(|| least(copies, fullness)) {
                homes[home].set(expert, true);
                dealt[home] += layer.bytes as f64;
            }
        }
    }
    homes
}

/// A member's share in the order in which RAM should be spent on it.
pub fn cache_order(member: &Member, heat: &[u32]) -> Vec<usize> {
    let mut order: Vec<usize> = member.share.ones().collect();
    // Equal heat is shuffled, so that a small cache is not spent on the first layers alone.
    order.sort_by_cached_key(|&expert| {
        (!member.home.contains(expert), Reverse(heat[expert]), scatter(0, expert).to_bits())
    });
    order
}

/// Experts in a worker's own copy of the model that are meant for absent workers alone. It is asked
/// for them meanwhile, so they are worth whatever RAM it has left.
pub fn orphans(members: &[Member], worker: usize) -> FixedBitSet {
    let mut orphans = FixedBitSet::with_capacity(members[worker].own.len());
    let workers = &members[COORDINATOR + 1..];
    workers
        .iter()
        .filter(|other| other.standing == Standing::Absent)
        .for_each(|other| orphans.union_with(&other.share));
    workers
        .iter()
        .filter(|other| other.is_connected())
        .for_each(|other| orphans.difference_with(&other.share));
    orphans.intersect_with(&members[worker].own);
    orphans
}

/// What a worker may delete to make room: experts outside its share whose new owners have them.
pub fn spare(members: &[Member], worker: usize) -> FixedBitSet {
    let member = &members[worker];
    let mut spare = FixedBitSet::with_capacity(member.held.len());
    spare.extend(member.held.difference(&member.share).filter(|&expert| {
        let is_safe = |other: &Member| {
            other.is_connected() && other.share.contains(expert) && other.held.contains(expert)
        };
        member.has_origin || members.iter().any(is_safe)
    }));
    spare
}

fn hottest_first(layer: &Layer, heat: &[u32]) -> Vec<usize> {
    let mut experts: Vec<usize> = layer.experts.clone().collect();
    experts.sort_by_key(|&expert| Reverse(heat[expert]));
    experts
}

/// A fixed pseudo-random number in `0..1`.
fn scatter(member: u64, expert: usize) -> f64 {
    (xxh3_64_with_seed(&(expert as u64).to_le_bytes(), member) >> 11) as f64 / (1u64 << 53) as f64
}

struct Storage<'a> {
    layers: &'a [Layer],
    workers: Vec<Worker<'a>>,
    copies: Vec<usize>,
}

struct Worker<'a> {
    index: usize,
    member: &'a Member,
    /// What it holds or could fetch.
    obtainable: FixedBitSet,
    share: FixedBitSet,
    per_layer: Vec<usize>,
    bytes: f64,
    due_bytes: f64,
    free_bytes: u64,
}

impl<'a> Worker<'a> {
    fn new(index: usize, members: &'a [Member], layers: &[Layer]) -> Self {
        let member = &members[index];
        let experts = Layer::total_experts(layers);
        let has_source = |expert| member.has_origin || members[COORDINATOR].held.contains(expert);
        Self {
            index,
            member,
            obtainable: (0..experts)
                .filter(|&e| member.held.contains(e) || member.is_connected() && has_source(e))
                .collect(),
            share: FixedBitSet::with_capacity(experts),
            per_layer: vec![0; layers.len()],
            bytes: 0.0,
            due_bytes: 0.0,
            free_bytes: member.store_bytes,
        }
    }

    fn most_bytes(&self, layers: &[Layer]) -> f64 {
        let bytes = |set: &FixedBitSet| -> f64 {
            let count = |layer: &Layer| layer.experts.clone().filter(|&e| set.contains(e)).count();
            layers.iter().map(|layer| count(layer) as f64 * layer.bytes as f64).sum()
        };
        bytes(&self.obtainable).min(bytes(&self.member.own) + self.member.store_bytes as f64)
    }

    fn room_for(&self, expert: usize, bytes: u64) -> u64 {
        if self.member.own.contains(expert) { 0 } else { bytes }
    }

    fn can_take(&self, expert: usize, bytes: u64) -> bool {
        self.obtainable.contains(expert)
            && !self.share.contains(expert)
            && self.room_for(expert, bytes) <= self.free_bytes
    }

    fn take(&mut self, layer: usize, expert: usize, bytes: u64) {
        self.share.set(expert, true);
        self.per_layer[layer] += 1;
        self.bytes += bytes as f64;
        self.free_bytes -= self.room_for(expert, bytes);
    }

    fn give_up(&mut self, layer: usize, expert: usize, bytes: u64) {
        self.share.set(expert, false);
        self.per_layer[layer] -= 1;
        self.bytes -= bytes as f64;
        self.free_bytes += self.room_for(expert, bytes);
    }

    fn excess(&self) -> f64 {
        self.bytes - self.due_bytes
    }
}

impl<'a> Storage<'a> {
    fn new(members: &'a [Member], layers: &'a [Layer], replicas: usize) -> Self {
        let mut workers: Vec<Worker> = (COORDINATOR + 1..members.len())
            .filter(|&index| members[index].standing != Standing::Forgotten)
            .map(|index| Worker::new(index, members, layers))
            .collect();
        // The order of arrival must not matter.
        workers.sort_by_key(|worker| worker.member.id);
        let (total, experts) = (Layer::total_bytes(layers), Layer::total_experts(layers));
        if !workers.is_empty() && total > 0.0 {
            let costs = |worker: &Worker| {
                let Member { speed, cache_bytes, .. } = worker.member;
                let (compute, disk) = speed.rated_seconds(total / experts as f64);
                let (cache, room) =
                    (*cache_bytes as f64 / total, worker.most_bytes(layers) / total);
                Costs { distance: speed.round_trip(), compute, disk, cache, room }
            };
            let fractions =
                shares::fractions(&workers.iter().map(costs).collect::<Vec<_>>(), replicas);
            for (worker, fraction) in workers.iter_mut().zip(fractions) {
                worker.due_bytes = (fraction * total).max(1e-9);
            }
        }
        Self { layers, workers, copies: vec![0; experts] }
    }

    /// Deals the expert to the emptiest worker. The scatter varies who shares copies with whom,
    /// which spreads a failed worker's load over all the others.
    fn add_copy(&mut self, layer: usize, expert: usize, only_holders: bool) {
        let bytes = self.layers[layer].bytes;
        let able = self.workers.iter_mut().filter(|worker| {
            (!only_holders || worker.member.has_on_disk(expert)) && worker.can_take(expert, bytes)
        });
        let emptiest = least(able, |worker| {
            let scatter = 0.01 + scatter(worker.member.id, expert);
            (worker.bytes + scatter * bytes as f64) / worker.due_bytes
        });
        if let Some(worker) = emptiest {
            worker.take(layer, expert, bytes);
            self.copies[expert] += 1;
        }
    }

    fn rebalance(&mut self) {
        let grain = self.layers.iter().map(|layer| layer.bytes).max().unwrap_or(0) as f64;
        let is_off = |worker: &Worker| {
            worker.bytes + grain < worker.due_bytes / IMBALANCE
                || worker.bytes - grain > worker.due_bytes * IMBALANCE
                || worker.bytes == 0.0 && worker.due_bytes >= grain
        };
        if !self.workers.iter().any(is_off) {
            return;
        }
        let mut takers: Vec<usize> = (0..self.workers.len()).collect();
        while let Some(taker) = least(takers.iter().copied(), |&w| self.workers[w].excess()) {
            let floor = self.workers[taker].excess() + 1.01 * grain;
            let mut givers: Vec<usize> = (0..self.workers.len()).collect();
            givers.retain(|&giver| self.workers[giver].excess() > floor.max(0.0));
            givers.sort_by(|&a, &b| self.workers[b].excess().total_cmp(&self.workers[a].excess()));
            let is_short = self.workers[taker].excess() < 0.0;
            if !(is_short && givers.into_iter().any(|giver| self.move_one(giver, taker))) {
                takers.retain(|&worker| worker != taker);
            }
        }
    }

    /// Moves an expert from the layer in which the two are most unequal.
    fn move_one(&mut self, giver: usize, taker: usize) -> bool {
        let (from, to) = (&self.workers[giver], &self.workers[taker]);
        let gap = |layer: usize| {
            let part = |worker: &Worker| worker.per_layer[layer] as f64 / worker.due_bytes;
            (part(from) - part(to)) / self.layers[layer].experts.len() as f64
        };
        let mut layers: Vec<usize> = (0..self.layers.len()).collect();
        layers.retain(|&layer| from.per_layer[layer] > 0);
        layers.sort_by(|&a, &b| gap(b).total_cmp(&gap(a)));
        let found = layers.into_iter().find_map(|layer| {
            let Layer { experts, bytes } = self.layers[layer].clone();
            let movable = experts.filter(|&e| from.share.contains(e) && to.can_take(e, bytes));
            let cost = |&expert: &usize| {
                f64::from(u8::from(!to.member.has_on_disk(expert))) + scatter(to.member.id, expert)
            };
            least(movable, cost).map(|expert| (layer, expert, bytes))
        });
        let Some((layer, expert, bytes)) = found else { return false };
        self.workers[giver].give_up(layer, expert, bytes);
        self.workers[taker].take(layer, expert, bytes);
        true
    }
}
