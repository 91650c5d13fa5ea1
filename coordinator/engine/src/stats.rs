//! Where the engine's time went.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use coli_device::DenseCounts;
use coli_store::ExpertStats;

use crate::card::CardStats;

#[derive(Clone, Copy)]
pub(super) enum Phase {
    Dense,
    Experts,
    Head,
}

#[derive(Default)]
pub(super) struct Clocks {
    /// Nanoseconds spent in each [`Phase`].
    phases: [AtomicU64; 3],
    routes: AtomicU64,
    routes_changed: AtomicU64,
}

impl Clocks {
    pub fn time<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.phases[phase as usize].fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }

    pub fn count_routes(&self, counts: RouteCounts) {
        self.routes.fetch_add(counts.seen, Ordering::Relaxed);
        self.routes_changed.fetch_add(counts.changed, Ordering::Relaxed);
    }

    /// All routes that shortcuts have looked at, and those that they changed.
    pub fn routes(&self) -> RouteCounts {
        RouteCounts {
            seen: self.routes.load(Ordering::Relaxed),
            changed: self.routes_changed.load(Ordering::Relaxed),
        }
    }

    pub fn stats(&self, experts: ExpertStats) -> Stats {
        let [attention, in_experts, head] =
            self.phases.each_ref().map(|nanos| Duration::from_nanos(nanos.load(Ordering::Relaxed)));
        let expert_compute = in_experts.saturating_sub(experts.disk_wait + experts.network_wait);
        Stats {
            experts,
            attention,
            expert_compute,
            head,
            routes: self.routes(),
            ..Stats::default()
        }
    }
}

/// Running totals. The times, with the two waits in `experts`, add up to the time in steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub experts: ExpertStats,
    /// This is counted only where workers may take dense slices.
    pub dense: DenseCounts,
    pub gpu: Option<CardStats>,
    /// This is attention, and the layers' other dense work.
    pub attention: Duration,
    pub expert_compute: Duration,
    pub head: Duration,
    pub routes: RouteCounts,
    /// The context is longer than this, past which the weights depart from the model.
    pub lossy_past: Option<usize>,
}

/// Pairs of a token and an expert that routing shortcuts saw, and that they replaced or dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RouteCounts {
    pub(crate) seen: u64,
    pub(crate) changed: u64,
}

impl RouteCounts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            seen: self.seen - earlier.seen,
            changed: self.changed.saturating_sub(earlier.changed),
        }
    }

    /// Without shortcuts there is no such share.
    pub fn share_changed(self) -> Option<f64> {
        (self.seen > 0).then(|| self.changed as f64 / self.seen as f64)
    }
}

impl Stats {
    /// What has happened since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            experts: self.experts.since(&earlier.experts),
            dense: self.dense.since(earlier.dense),
            gpu: self.gpu.map(|now| CardStats {
                counts: now.counts.since(earlier.gpu.map(|then| then.counts).unwrap_or_default()),
                ..now
            }),
            attention: self.attention.saturating_sub(earlier.attention),
            expert_compute: self.expert_compute.saturating_sub(earlier.expert_compute),
            head: self.head.saturating_sub(earlier.head),
            routes: self.routes.since(earlier.routes),
            lossy_past: self.lossy_past,
        }
    }

    /// Each phase's name and time.
    pub fn phases(&self) -> [(&'static str, Duration); 5] {
        [
            ("attention", self.attention),
            ("experts", self.expert_compute),
            ("disk wait", self.experts.disk_wait),
            ("network wait", self.experts.network_wait),
            ("head", self.head),
        ]
    }
}
