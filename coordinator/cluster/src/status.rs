//! What the cluster looks like from outside.

use serde::{Deserialize, Serialize};

/// Older time counts for less once this many seconds of work have been seen.
const RECENT_SECONDS: f64 = 30.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub experts: usize,
    /// Experts that no machine can compute now.
    pub missing_experts: usize,
    pub replicas: usize,
    /// The share of dense weight bytes that workers have multiplied.
    pub dense_remote_share: f64,
    pub workers: Vec<WorkerStatus>,
    /// One sentence on what limits speed now.
    pub bottleneck: String,
}

/// Counters run from the coordinator's start, through the worker's restarts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// The worker chooses it, so it must be shown as text and never as markup.
    pub name: String,
    pub address: String,
    pub transport: String,
    pub state: WorkerState,
    pub share_experts: usize,
    pub share_bytes: u64,
    /// The part of its share that it has fetched.
    pub held_bytes: u64,
    pub resident_bytes: u64,
    pub cache_bytes: u64,
    /// The rows of dense matrices that it should keep in RAM, and the part that it has fetched.
    pub slice_bytes: u64,
    pub held_slice_bytes: u64,
    pub hit_rate: Option<f64>,
    pub round_trip_seconds: f64,
    /// Why it cannot fetch its share, if it cannot.
    pub trouble: Option<String>,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    /// Waiting to be given a share.
    Joined,
    Fetching,
    Ready,
    /// The worker is connected, but does not answer heartbeats.
    Silent,
    Leaving,
    Absent,
}

impl std::fmt::Display for WorkerState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    /// Experts computed, each counted once a call.
    pub expert_calls: u64,
    /// Dense weights multiplied.
    pub dense_bytes: u64,
    /// Time in which the coordinator had nothing to do but wait for this worker.
    pub waited_seconds: f64,
    /// Calls that it was given and that had to be sent to another machine.
    pub failovers: u64,
    pub disk_bytes: u64,
    /// Messages of the calls link, before TLS and packet headers.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// The machine that is best placed to compute an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Coordinator,
    /// `index` is into [`Status::workers`].
    Worker {
        index: usize,
        in_ram: bool,
    },
    Nowhere,
}

/// What the engine's time goes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Dense,
    LocalExperts,
    Disk(usize),
    Compute(usize),
    Network(usize),
}

/// One reason for which the engine has lately waited for workers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wait {
    pub seconds: f64,
    /// The worker with the most of it.
    pub worker: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waits {
    pub disk: Wait,
    pub compute: Wait,
    pub network: Wait,
}

/// Where recent time went.
#[derive(Default)]
pub(super) struct Profile(Vec<(Cause, f64)>);

impl Profile {
    pub fn add(&mut self, cause: Cause, seconds: f64) {
        match self.0.iter_mut().find(|entry| entry.0 == cause) {
            Some(entry) => entry.1 += seconds,
            None => self.0.push((cause, seconds)),
        }
        if self.total(|_| true) > RECENT_SECONDS {
            self.0.iter_mut().for_each(|entry| entry.1 /= 2.0);
        }
    }

    fn total(&self, counts: impl Fn(Cause) -> bool) -> f64 {
        self.0.iter().filter(|entry| counts(entry.0)).map(|entry| entry.1).sum()
    }

    pub fn waits<'a>(&self, name: impl Fn(usize) -> &'a str) -> Waits {
        let (mut waits, mut entries) = (Waits::default(), self.0.clone());
        entries.sort_by(|a, b| a.1.total_cmp(&b.1));
        for (cause, seconds) in entries {
            let (wait, worker) = match cause {
                Cause::Disk(worker) => (&mut waits.disk, worker),
                Cause::Compute(worker) => (&mut waits.compute, worker),
                Cause::Network(worker) => (&mut waits.network, worker),
                Cause::Dense | Cause::LocalExperts => continue,
            };
            *wait = Wait { seconds: wait.seconds + seconds, worker: Some(name(worker).into()) };
        }
        waits
    }

    /// Names the largest kind of cause, and the worker with the most of it.
    pub fn bottleneck<'a>(&self, name: impl Fn(usize) -> &'a str) -> String {
        let kind = std::mem::discriminant;
        let of_kind = |cause: Cause| self.total(|other| kind(&other) == kind(&cause));
        let largest = self
            .0
            .iter()
            .max_by(|a, b| of_kind(a.0).total_cmp(&of_kind(b.0)).then(a.1.total_cmp(&b.1)));
        let Some(&(cause, seconds)) = largest.filter(|entry| entry.1 > 0.0) else {
            return "none yet: nothing has been computed".into();
        };
        let percent = |seconds: f64| (100.0 * seconds / self.total(|_| true)).round();
        let (what, worker, remedy) = match cause {
            Cause::Dense => (
                "the coordinator's dense layers",
                None,
                "workers help with those only over fast links",
            ),
            Cause::LocalExperts => ("experts on the coordinator", None, "add workers"),
            Cause::Disk(worker) => ("workers' disks", Some(worker), "add RAM or workers"),
            Cause::Compute(worker) => ("workers' arithmetic", Some(worker), "add cores or workers"),
            Cause::Network(worker) => ("the network", Some(worker), "use faster, wired links"),
        };
        let most = worker.map(|worker| format!(", {}% for {}", percent(seconds), name(worker)));
        let (share, most) = (percent(of_kind(cause)), most.unwrap_or_default());
        format!("{what} ({share}% of recent time{most}); {remedy}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bottleneck_is_the_largest_kind_of_wait_and_follows_changes() {
        let name = |worker| ["", "box1", "box2"][worker];
        let mut profile = Profile::default();
        assert!(profile.bottleneck(name).starts_with("none yet"));
        profile.add(Cause::Dense, 4.0);
        profile.add(Cause::Disk(1), 2.5);
        profile.add(Cause::Disk(2), 3.5);
        assert_eq!(
            profile.bottleneck(name),
            "workers' disks (60% of recent time, 35% for box2); add RAM or workers"
        );
        assert_eq!(profile.waits(name).disk, Wait { seconds: 6.0, worker: Some("box2".into()) });
        (0..1000).for_each(|_| profile.add(Cause::Disk(1), 1.0));
        (0..60).for_each(|_| profile.add(Cause::Dense, 1.0));
        assert!(profile.bottleneck(name).starts_with("the coordinator's dense layers"));
    }
}
