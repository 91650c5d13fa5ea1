//! Deals the slices when the workers or their speeds change, and tells each worker its own.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use coli_device::{MatmulGroup, NumberedWeight};
use coli_proto::wire;

use super::Model;
use super::holder::Slice;
use crate::Coordinator;
use crate::policy::member::Standing;
use crate::policy::slicing::{self, Candidate, ExpertCache};
use crate::policy::split::Work;
use crate::state::State;

/// For this many seconds, an absent worker's rows are kept for it and computed at home.
const ABSENCE: f64 = 10.0;
/// How often, in seconds, the deal is compared with one for the speeds that have been seen since.
/// Machines are busy while they join, so the first reviews come soon, at doubling intervals.
const REVIEWS: RangeInclusive<f64> = 0.5..=60.0;
/// Slices move only for a deal that is predicted to cut their time to this share.
const BETTER: f64 = 0.9;

pub(super) struct Deal {
    /// The workers' identities, in rising order.
    workers: Vec<u64>,
    /// For each group, the fraction that each of `workers` holds.
    fractions: Vec<Vec<f64>>,
    reviewed_at: f64,
    interval: f64,
}

impl Deal {
    pub(super) fn slices_anything(&self) -> bool {
        self.fractions.iter().flatten().any(|&fraction| fraction > 0.0)
    }
}

impl State {
    /// The workers that slices are dealt to. The order of arrival must not matter.
    fn slice_workers(&self, now: f64) -> Vec<usize> {
        let takes_part = |&worker: &usize| {
            let peer = &self.peers[worker];
            self.members[worker].is_connected()
                || !peer.slices.dealt.is_empty() && now < peer.absent_since + ABSENCE
        };
        let mut workers: Vec<usize> = self.workers().filter(takes_part).collect();
        workers.sort_by_key(|&worker| self.members[worker].id);
        workers
    }

    fn current_deal(&self, workers: &[usize]) -> Option<&Deal> {
        let ids = || workers.iter().map(|&worker| &self.members[worker].id);
        self.slicing.deal.as_ref().filter(|deal| ids().eq(&deal.workers))
    }

    /// Has the slices dealt afresh, because a worker has come back as another kind of machine.
    pub fn forget_deal(&mut self) {
        self.slicing.deal.iter_mut().for_each(|deal| deal.workers.clear());
    }
}

/// The bytes that ready workers have yet to fetch, or `None` while a deal is due.
pub fn outstanding_bytes(coordinator: &Coordinator) -> Option<u64> {
    let state = coordinator.state.lock();
    if coordinator.dense.model.get().is_some() {
        state.current_deal(&state.slice_workers(coordinator.now()))?;
    }
    let ready = state.workers().filter(|&worker| state.members[worker].standing == Standing::Ready);
    let holders = ready.map(|worker| &state.peers[worker].slices);
    Some(holders.map(|holder| holder.dealt_bytes() - holder.held_bytes()).sum())
}

pub fn review(coordinator: &Coordinator) {
    let (model, mut state) = (coordinator.dense.model.get(), coordinator.state.lock());
    state.slicing.home.forgive();
    state.peers.iter_mut().for_each(|peer| peer.slices.gauge.forgive());
    // The room for slices depends on the shares of experts.
    let is_settled = state.has_plan && state.unplanned_since.is_none();
    drop(state);
    match model {
        Some(model) if is_settled => {
            let has_changed = deal(coordinator, model);
            tell(coordinator, Some(model), has_changed);
        }
        // A worker may still hold the slices of an earlier coordinator.
        None if coordinator.config.matmul_rate.is_none() => tell(coordinator, None, false),
        _ => {}
    }
}

/// Deals again if that is due, and says whether it did.
fn deal(coordinator: &Coordinator, model: &Model) -> bool {
    let (now, state) = (coordinator.now(), coordinator.state.lock());
    let workers = state.slice_workers(now);
    let current = state.current_deal(&workers);
    if current.is_some_and(|deal| now < deal.reviewed_at + deal.interval) {
        return false;
    }
    let interval = current.map_or(*REVIEWS.start(), |deal| REVIEWS.end().min(2.0 * deal.interval));
    let (home, current) = (state.slicing.home.current, current.map(|deal| deal.fractions.clone()));
    let candidates: Vec<_> = workers.iter().map(|&w| candidate(coordinator, &state, w)).collect();
    let ids: Vec<u64> = workers.iter().map(|&worker| state.members[worker].id).collect();
    // Dealing a large model takes a while, and calls must go on meanwhile.
    drop(state);
    let groups: Vec<Work> = model.groups.iter().map(work).collect();
    let fractions = slicing::deal(&groups, home, &candidates);
    let seconds = |dealt: &[Vec<f64>]| slicing::seconds(&groups, home, &candidates, dealt);
    let kept = current.filter(|current| seconds(&fractions) > BETTER * seconds(current));

    let mut state = coordinator.state.lock();
    let has_changed = kept.is_none();
    if has_changed {
        state.peers.iter_mut().for_each(|peer| peer.slices.dealt.clear());
        state.slicing.trials.clear();
        for (&worker, slices) in workers.iter().zip(cut(model, &fractions, &candidates)) {
            state.peers[worker].slices.dealt = slices;
        }
        let bytes: u64 = state.peers.iter().map(|peer| peer.slices.dealt_bytes()).sum();
        if bytes > 0 {
            let share =
                100.0 * bytes as f64 / groups.iter().map(|work| work.weight_bytes).sum::<f64>();
            tracing::info!("workers take slices of {share:.0}% of the dense matrices");
        }
    }
    state.slicing.deal = Some(Deal {
        workers: ids,
        fractions: kept.unwrap_or(fractions),
        reviewed_at: now,
        interval,
    });
    has_changed
}

fn candidate(coordinator: &Coordinator, state: &State, worker: usize) -> Candidate {
    let (member, holder) = (&state.members[worker], &state.peers[worker].slices);
    let cache = ExpertCache {
        bytes: coordinator.keys.bytes(member.share.ones()).min(member.cache_bytes) as f64,
        experts_per_layer: coordinator.keys.count() as f64 / coordinator.layers.len() as f64,
        disk_pace: member.speed.disk_seconds(1.0),
    };
    let room_bytes = slicing::room_bytes(holder.budget, cache, state.slicing.home.current);
    Candidate { helper: holder.helper(member), room_bytes }
}

/// One token through the group.
fn work(group: &MatmulGroup) -> Work {
    Work::of_token(
        group.iter().map(|NumberedWeight { weight, .. }| (weight.format, weight.rows, weight.cols)),
    )
}

/// Each candidate's rows. Rounding them to panels must not take it past its room.
fn cut(
    model: &Model,
    fractions: &[Vec<f64>],
    candidates: &[Candidate],
) -> Vec<HashMap<u32, Slice>> {
    let mut dealt = vec![HashMap::new(); candidates.len()];
    let mut room: Vec<u64> =
        candidates.iter().map(|candidate| candidate.room_bytes as u64).collect();
    for (group, fractions) in model.groups.iter().zip(fractions) {
        for NumberedWeight { number, weight } in group {
            for (index, rows) in slicing::cut(weight.rows, fractions).enumerate() {
                let bytes = weight.format.matrix_bytes(rows.len(), weight.cols) as u64;
                if (1..=room[index]).contains(&bytes) {
                    room[index] -= bytes;
                    dealt[index].insert(*number, Slice { rows, bytes });
                }
            }
        }
    }
    dealt
}

/// Sends their slices to the workers that have not heard of them, or to all.
fn tell(coordinator: &Coordinator, model: Option<&Model>, all: bool) {
    for peer in &coordinator.state.lock().peers {
        let Some(outbox) = &peer.outbox else { continue };
        if all || outbox.slices.borrow().is_none() {
            let share = model.map(|model| describe(model, &peer.slices.dealt)).unwrap_or_default();
            outbox.slices.send_if_modified(|told| told.replace(share) != *told);
        }
    }
}

/// In the order of the groups, so that one after another becomes usable.
fn describe(model: &Model, dealt: &HashMap<u32, Slice>) -> wire::SliceShare {
    let described = |NumberedWeight { number, weight }: &NumberedWeight| {
        Some(wire::DescribedSlice {
            slice: Some(wire::Slice::new(*number, dealt.get(number)?.rows.clone())),
            cols: weight.cols as u32,
            format: serde_json::to_string(&weight.format).ok()?,
        })
    };
    let slices = model.groups.iter().flatten().filter_map(described).collect();
    wire::SliceShare { key: model.key.clone(), slices }
}
