//! Runs placement when the members change, and tells each worker its share.

use std::sync::Arc;
use std::time::Duration;

use coli_proto::{bits, wire};
use coli_store::Experts;

use super::Coordinator;
use super::policy::member::{COORDINATOR, Member, Standing, grace_seconds};
use super::policy::placement;
use super::policy::shares::SAME_DISTANCE;
use super::roster::Roster;
use super::slices::dealing;
use super::state::{History, State};

const TICK: Duration = Duration::from_millis(500);
/// Workers that join within this many seconds of each other are placed together.
const SETTLING: f64 = 0.4;
/// Without `--min-workers`, the time for running workers to find a restarted coordinator, so that
/// the first to arrive is not told to fetch what the others have.
const REGROUPING: f64 = 3.0;
/// How often, in seconds, caching follows heat.
const RECACHING: f64 = 60.0;

pub async fn run(coordinator: Arc<Coordinator>, mut roster: Roster) {
    let mut recached_at = 0.0;
    loop {
        tokio::time::timeout(TICK, coordinator.changed.notified()).await.ok();
        let coordinator = coordinator.clone();
        let review = move || {
            let recached_at = review(&coordinator, recached_at);
            let replicas = coordinator.config.replicas;
            if roster.update(&coordinator.state.lock(), replicas, coordinator.now()) {
                roster.write();
            }
            dealing::review(&coordinator);
            (recached_at, roster)
        };
        let Ok(reviewed) = tokio::task::spawn_blocking(review).await else { return };
        (recached_at, roster) = reviewed;
    }
}

/// Deals storage or caching again if that is due, and returns when caching was last dealt.
fn review(coordinator: &Coordinator, recached_at: f64) -> f64 {
    let now = coordinator.now();
    let resident = coordinator.keys.select(|id| coordinator.store.is_cached(id));
    let mut held = coordinator.keys.select(|id| coordinator.store.holds(id));
    held.union_with(&resident);
    let mut state = coordinator.state.lock();
    state.members[COORDINATOR].held = held;
    state.members[COORDINATOR].resident = resident;
    state.members[COORDINATOR].cache_bytes = coordinator.store.cache_bytes();
    state.members[COORDINATOR].speed.heard_heartbeat(0.0);
    forget_the_departed(coordinator, &mut state, now);
    // A worker may have seemed far away only because it was busy while it joined.
    let is_nearer = |worker: usize| {
        state.members[worker].speed.round_trip() + SAME_DISTANCE
            < state.peers[worker].placed_round_trip / 2.0
    };
    if state.workers().any(is_nearer) {
        state.unplanned_since.get_or_insert(now);
    }
    state.all_resident = (0..coordinator.keys.count()).all(|expert| state.is_resident(expert));

    let moves_storage = storage_is_due(coordinator, &state, now);
    let is_untold = |worker: usize| {
        state.peers[worker].outbox.as_ref().is_some_and(|outbox| outbox.share.borrow().is_none())
    };
    // A worker that cannot fetch may be waiting to hear what has become spare.
    let needs_news = |worker: usize| is_untold(worker) || !state.peers[worker].trouble.is_empty();
    let is_settled = state.has_plan && state.unplanned_since.is_none();
    let recaches = is_settled && (now > recached_at + RECACHING || state.workers().any(needs_news));
    if !moves_storage && !recaches {
        return recached_at;
    }
    // Placing a large model takes a while, and calls must go on meanwhile.
    let (mut members, heat, cause) =
        (state.members.clone(), state.heat.clone(), state.unplanned_since);
    drop(state);
    let shares = place(coordinator, &mut members, &heat, moves_storage);

    let mut state = coordinator.state.lock();
    if state.unplanned_since == cause {
        (state.unplanned_since, state.has_plan) = (None, true);
        adopt(&mut state, members, shares, moves_storage);
    }
    now
}

fn forget_the_departed(coordinator: &Coordinator, state: &mut State, now: f64) {
    let is_alone = !state.workers().any(|worker| state.members[worker].is_connected());
    let is_replaced = has_newcomer(state) && now >= REGROUPING;
    for worker in state.workers().collect::<Vec<_>>() {
        let (member, peer) = (&mut state.members[worker], &mut state.peers[worker]);
        if member.standing != Standing::Absent {
            continue;
        }
        let grace = grace_seconds(coordinator.keys.bytes(member.share.intersection(&member.held)));
        let is_needed_now = match peer.history {
            // Its time runs only while there is somebody to take its share.
            History::Remembered { absent_seconds } if is_alone => {
                peer.absent_since = now - absent_seconds;
                continue;
            }
            History::Remembered { .. } => is_replaced || now > peer.absent_since + grace_seconds(0),
            _ => state.unplanned_since.is_some(),
        };
        if !state.has_started && is_needed_now || now > peer.absent_since + grace {
            tracing::info!("worker {} has not returned; its share goes to the others", peer.name);
            member.standing = Standing::Forgotten;
            state.unplanned_since = Some(now);
        }
    }
}

/// Whether a worker has come that the last coordinator did not have.
fn has_newcomer(state: &State) -> bool {
    state.workers().any(|worker| {
        state.members[worker].is_connected() && state.peers[worker].history == History::Newcomer
    })
}

fn storage_is_due(coordinator: &Coordinator, state: &State, now: f64) -> bool {
    let Some(changed_at) = state.unplanned_since else { return false };
    let connected = state.workers().filter(|&worker| state.members[worker].is_connected()).count();
    let is_awaited =
        |worker: usize| matches!(state.peers[worker].history, History::Remembered { .. });
    let awaits_members = now < REGROUPING && state.workers().any(is_awaited);
    match (state.has_plan, coordinator.config.min_workers) {
        (true, least) if !state.has_started && (connected < least.max(1) || awaits_members) => {
            false
        }
        (true, _) => now >= changed_at + SETTLING,
        (false, 0) => now >= REGROUPING.max(changed_at + SETTLING),
        (false, least) => connected >= least,
    }
}

/// Updates shares and homes in `members`, and returns what to tell each.
fn place(
    coordinator: &Coordinator,
    members: &mut [Member],
    heat: &[u32],
    moves: bool,
) -> Vec<wire::Share> {
    if moves {
        let shares =
            placement::storage(members, &coordinator.layers, heat, coordinator.config.replicas);
        members.iter_mut().zip(shares).for_each(|(member, share)| member.share = share);
    }
    let homes = placement::homes(members, &coordinator.layers, heat);
    members.iter_mut().zip(homes).for_each(|(member, home)| member.home = home);
    let share = |(index, member): (usize, &Member)| {
        let mut experts = placement::cache_order(member, heat);
        if member.is_connected() {
            experts.extend(placement::orphans(members, index).ones());
        }
        let experts = experts.into_iter().map(|expert| expert as u32);
        let spare = placement::spare(members, index);
        wire::Share { experts: experts.collect(), spare: bits::encode(&spare) }
    };
    members.iter().enumerate().map(share).collect()
}

fn adopt(state: &mut State, planned: Vec<Member>, shares: Vec<wire::Share>, moved: bool) {
    for (index, (planned, share)) in planned.into_iter().zip(shares).enumerate() {
        if moved {
            state.peers[index].placed_round_trip = planned.speed.round_trip();
        }
        let member = &mut state.members[index];
        (member.share, member.home) = (planned.share, planned.home);
        if let Some(outbox) = &state.peers[index].outbox {
            outbox.share.send_if_modified(|told| told.replace(share) != *told);
        }
    }
}
