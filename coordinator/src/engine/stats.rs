//! Where the engine's time went.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use coli_worker::ExpertStats;

#[derive(Clone, Copy)]
pub(super) enum Phase {
    Dense,
    Experts,
    Head,
}

/// Nanoseconds spent in each [`Phase`].
#[derive(Default)]
pub(super) struct Clocks([AtomicU64; 3]);

impl Clocks {
    pub fn time<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.0[phase as usize].fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }

    pub fn stats(&self, experts: ExpertStats) -> Stats {
        let [attention, in_experts, head] =
            self.0.each_ref().map(|nanos| Duration::from_nanos(nanos.load(Ordering::Relaxed)));
        let expert_compute = in_experts.saturating_sub(experts.disk_wait + experts.network_wait);
        Stats { experts, attention, expert_compute, head }
    }
}

/// Running totals. The times, with the two waits in `experts`, add up to the time in steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub experts: ExpertStats,
    /// Attention, and the layers' other dense work.
    pub attention: Duration,
    pub expert_compute: Duration,
    pub head: Duration,
}

impl Stats {
    /// What has happened since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            experts: self.experts.since(&earlier.experts),
            attention: self.attention.saturating_sub(earlier.attention),
            expert_compute: self.expert_compute.saturating_sub(earlier.expert_compute),
            head: self.head.saturating_sub(earlier.head),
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
