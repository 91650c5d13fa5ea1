//! The wait for the first workers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coli_host::progress::Progress;

use super::slices::dealing;
use super::{Coordinator, Status, WorkerState, WorkerStatus};

const POLL: Duration = Duration::from_millis(25);
const REMINDER: Duration = Duration::from_secs(10);
const WARMING: Duration = Duration::from_secs(2);
/// Slices only add speed, so the start waits for them only while they keep arriving.
const SLICE_STALL: Duration = Duration::from_secs(10);

pub fn wait(coordinator: &Coordinator, address: SocketAddr, timeout: Duration) -> Result<()> {
    let wanted = coordinator.config.min_workers;
    let (mut progressed_at, mut told_at) = (Instant::now(), Instant::now());
    let (mut told, mut most_held) = (None, 0);
    let mut meter = Meter::default();
    loop {
        let began = Instant::now();
        let status = coordinator.status();
        let count = |state| status.workers.iter().filter(|worker| worker.state == state).count();
        let ready = count(WorkerState::Ready);
        if ready >= wanted && status.missing_experts == 0 {
            coordinator.state.lock().has_started = true;
            if wanted > 0 {
                let_slices_arrive(coordinator);
                let_caches_fill(coordinator);
                tracing::info!("cluster ready: {}", roll_call(&status));
            }
            return Ok(());
        }
        let held = meter.follow(&status);
        if held > most_held {
            (most_held, progressed_at) = (held, Instant::now());
        }
        let all_have_come = wanted > 0 && ready >= wanted && ready == status.workers.len();
        if all_have_come || progressed_at.elapsed() >= timeout {
            bail!(failure(coordinator, &status, ready, address));
        }
        let states: Vec<_> = status.workers.iter().map(|worker| worker.state).collect();
        if told.as_ref() != Some(&states) || told_at.elapsed() > REMINDER {
            let (names, wanted) = (roll_call(&status), wanted.max(1));
            tracing::info!("waiting for workers on {address}, {ready} of {wanted} ready: {names}");
            (told, told_at) = (Some(states), Instant::now());
        }
        // A status of a large model takes a while, and holds a lock that the network needs.
        std::thread::sleep(POLL.max(10 * began.elapsed()));
    }
}

fn let_slices_arrive(coordinator: &Coordinator) {
    let (mut progress, mut least, mut progressed_at) = (None, u64::MAX, Instant::now());
    while progressed_at.elapsed() < SLICE_STALL {
        match dealing::outstanding_bytes(coordinator) {
            Some(0) => return,
            Some(left) if left < least => {
                let bar = progress
                    .get_or_insert_with(|| Progress::bytes("workers fetching dense slices", left));
                bar.add(if least == u64::MAX { 0 } else { least - left });
                (least, progressed_at) = (left, Instant::now());
            }
            _ => {}
        }
        std::thread::sleep(POLL);
    }
}

/// Gives a small model's workers the moment that they need to load their shares. A large one's go
/// on loading while they work.
fn let_caches_fill(coordinator: &Coordinator) {
    let is_warm = |worker: &WorkerStatus| {
        let grain = worker.share_bytes / worker.share_experts.max(1) as u64;
        let most = worker.share_bytes.min((worker.cache_bytes / 10 * 9).saturating_sub(grain));
        worker.state != WorkerState::Ready || worker.resident_bytes >= most
    };
    let start = Instant::now();
    while start.elapsed() < WARMING && !coordinator.status().workers.iter().all(is_warm) {
        std::thread::sleep(POLL);
    }
    coordinator.changed.notify_one();
}

/// The progress of all shares together.
#[derive(Default)]
struct Meter {
    progress: Option<Progress>,
    total: u64,
    shown: u64,
}

impl Meter {
    /// Moves the progress bar, and returns the bytes that the workers hold.
    fn follow(&mut self, status: &Status) -> u64 {
        let total = status.workers.iter().map(|worker| worker.share_bytes).sum();
        let held: u64 = status.workers.iter().map(|worker| worker.held_bytes).sum();
        match &self.progress {
            Some(progress) if total == self.total => progress.add(held.saturating_sub(self.shown)),
            _ if total > 0 => {
                self.progress.insert(Progress::bytes("workers fetching experts", total)).skip(held);
            }
            _ => {}
        }
        (self.total, self.shown) = (total, held);
        held
    }
}

fn roll_call(status: &Status) -> String {
    let describe = |worker: &WorkerStatus| {
        let trouble = worker.trouble.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        format!("{} ({}, {} experts{trouble})", worker.name, worker.state, worker.share_experts)
    };
    match status.workers.as_slice() {
        [] => "nobody has joined".into(),
        workers => workers.iter().map(describe).collect::<Vec<_>>().join(", "),
    }
}

fn failure(
    coordinator: &Coordinator,
    status: &Status,
    ready: usize,
    address: SocketAddr,
) -> String {
    let (wanted, names) = (coordinator.config.min_workers, roll_call(status));
    let mut parts = Vec::new();
    if ready < wanted.max(1) {
        parts.push(format!(
            "only {ready} of {} workers were ready at --join-timeout: {names}; start them with \
             `coli worker --coordinator HOST:{}` and the same COLI_CLUSTER_TOKEN, and let that \
             port through the firewall",
            wanted.max(1),
            address.port()
        ));
    }
    let missing = coordinator.state.lock().missing();
    if !missing.is_empty() {
        parts.push(format!(
            "no machine has {} of the {} experts ({}); start workers with --model (a copy or the \
             hub id) and enough --store-gb between them",
            missing.len(),
            status.experts,
            coordinator.keys.describe(&missing)
        ));
    }
    parts.join("; ")
}
