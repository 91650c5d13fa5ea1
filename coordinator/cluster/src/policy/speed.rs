//! What a member's work is expected to cost, learned from its answers.

use std::collections::VecDeque;

/// Assumed of a link until it has been seen at work, in bytes a second.
const UNSEEN_RATE: f64 = 1e9;
/// The weight of a new sample.
const LEARNING: f64 = 0.1;
/// One stall must not make a member look slow for long.
const WORST_SAMPLE: f64 = 8.0;
/// How far an unused estimate moves back towards its first value at each heartbeat. Without this,
/// a member that once looked slow would never be tried again.
const FORGIVENESS: f64 = 0.01;
const ROUND_TRIPS_KEPT: usize = 12;
/// Smaller answers say more about latency than about bandwidth.
const BULK_BYTES: f64 = 512e3;

/// An amount of work, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Weights multiplied, counting extra rows at their lower cost.
    pub computed: f64,
    pub read: f64,
    pub returned: f64,
}

impl Load {
    /// `unread` is the share of the expert that has yet to come from disk.
    pub fn of_expert(bytes: u64, rows: usize, row_bytes: usize, unread: f64) -> Self {
        Self {
            computed: bytes as f64 * (0.7 + 0.3 * rows as f64),
            read: bytes as f64 * unread,
            returned: (rows * row_bytes) as f64,
        }
    }
}

impl std::ops::AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.computed += other.computed;
        self.read += other.read;
        self.returned += other.returned;
    }
}

/// A learned cost, in seconds for each byte.
#[derive(Clone, Debug)]
struct Pace {
    current: f64,
    first: f64,
    used: bool,
}

impl Pace {
    fn new(rate: f64) -> Self {
        Self { current: 1.0 / rate, first: 1.0 / rate, used: false }
    }

    fn learn(&mut self, sample: f64) {
        self.current += LEARNING * (sample.min(WORST_SAMPLE * self.current) - self.current);
        self.current = self.current.max(1e-13);
        self.used = true;
    }

    fn forgive(&mut self) {
        if !std::mem::take(&mut self.used) && self.current > self.first {
            self.current *= (self.first / self.current).powf(FORGIVENESS);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Speed {
    compute: Pace,
    disk: Pace,
    /// No disk is faster than its `--disk-limit`, however well prefetching hides that.
    disk_floor: f64,
    link: Pace,
    round_trips: VecDeque<f64>,
    round_trip: f64,
    /// The usual excess of an answer's time over the prediction.
    lateness: f64,
}

impl Speed {
    /// From a member's own measurements and the cap on its disk, all in bytes a second.
    pub fn new(compute_rate: f64, disk_rate: f64, disk_limit: Option<f64>) -> Self {
        Self {
            compute: Pace::new(compute_rate),
            disk: Pace::new(disk_limit.map_or(disk_rate, |limit| limit.min(disk_rate))),
            disk_floor: disk_limit.map_or(0.0, f64::recip),
            link: Pace::new(UNSEEN_RATE),
            round_trips: VecDeque::new(),
            round_trip: 0.0,
            lateness: 0.0,
        }
    }

    /// The same member with no network in between.
    pub fn without_link(self) -> Self {
        Self { link: Pace::new(f64::INFINITY), ..self }
    }

    pub fn round_trip(&self) -> f64 {
        self.round_trip
    }

    /// Seconds to compute and to read `bytes`, by the member's own measurements. Unlike what is
    /// learned under load, these compare fairly with a newcomer's.
    pub fn rated_seconds(&self, bytes: f64) -> (f64, f64) {
        (bytes * self.compute.first, bytes * self.disk.first)
    }

    pub fn compute_seconds(&self, bytes: f64) -> f64 {
        bytes * self.compute.current
    }

    pub fn disk_seconds(&self, bytes: f64) -> f64 {
        bytes * self.disk.current.max(self.disk_floor)
    }

    /// The time for `load`, without the round trip.
    pub fn seconds(&self, load: Load) -> f64 {
        self.compute_seconds(load.computed)
            + self.disk_seconds(load.read)
            + load.returned * self.link.current
    }

    /// How long to wait for an answer that should take `expected` before asking someone else too.
    pub fn patience(&self, expected: f64) -> f64 {
        0.025 + 3.0 * expected + 4.0 * self.lateness
    }

    /// Keeps the least of the recent samples: the others measure queues, not distance.
    pub fn heard_heartbeat(&mut self, round_trip: f64) {
        if self.round_trips.len() == ROUND_TRIPS_KEPT {
            self.round_trips.pop_front();
        }
        self.round_trips.push_back(round_trip);
        self.round_trip = self.round_trips.iter().copied().fold(f64::INFINITY, f64::min);
        [&mut self.compute, &mut self.disk, &mut self.link].into_iter().for_each(Pace::forgive);
    }

    /// Learns from `load` having kept the member `busy`, and its answer taking `elapsed` in all.
    pub fn answered(&mut self, load: Load, busy: f64, elapsed: f64) {
        let late = (elapsed - self.round_trip - self.seconds(load)).clamp(0.0, self.patience(0.0));
        self.lateness += LEARNING * (late - self.lateness);
        if load.read > 0.0 {
            self.disk.learn((busy - self.compute_seconds(load.computed)).max(0.0) / load.read);
        } else if load.computed > 0.0 {
            self.compute.learn(busy / load.computed);
        }
        if load.returned >= BULK_BYTES && self.link.first > 0.0 {
            self.link.learn((elapsed - busy - self.round_trip).max(0.0) / load.returned);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_disk_is_learned_and_then_waited_for() {
        let mut speed = Speed::new(1e10, 1e9, None);
        let load = Load::of_expert(10_000_000, 1, 1000, 1.0);
        (0..60).for_each(|_| speed.answered(load, 0.5, 0.5));
        assert!((speed.seconds(load) - 0.5).abs() < 0.02, "{}", speed.seconds(load));
        assert!(speed.patience(speed.seconds(load)) > 1.0);
    }

    #[test]
    fn one_stall_is_soon_forgotten() {
        let mut speed = Speed::new(1e10, 1e9, None);
        let load = Load::of_expert(1_000_000, 1, 0, 0.0);
        speed.answered(load, 30.0, 30.0);
        assert!(speed.seconds(load) < 2e-4 && speed.patience(0.0) < 0.05);
        (0..400).for_each(|_| speed.heard_heartbeat(1e-4));
        assert!(speed.seconds(load) < 1.05e-4);
    }
}
