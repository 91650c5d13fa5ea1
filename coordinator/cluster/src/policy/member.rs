//! What the coordinator believes about one machine.

use fixedbitset::FixedBitSet;

use super::speed::Speed;

/// The coordinator's own place among the members.
pub const COORDINATOR: usize = 0;

/// Seconds between heartbeats.
pub const HEARTBEAT: f64 = 0.25;
/// Heartbeats are counted, not timed, so a coordinator that was itself paused blames nobody.
const MISSED_UNTIL_SILENT: u32 = 6;
const MISSED_UNTIL_EVICTED: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Ready,
    /// Used only when no worker can serve: the coordinator under `--no-local-experts`.
    Reserve,
    /// Connected, but not answering heartbeats.
    Silent,
    /// Finishing its calls before it stops.
    Leaving,
    /// Disconnected. Its share is kept for it, in case it is only restarting.
    Absent,
    /// Absent for so long that its share has gone to others.
    Forgotten,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub id: u64,
    pub standing: Standing,
    pub speed: Speed,
    pub store_bytes: u64,
    pub cache_bytes: u64,
    /// Whether it can fetch experts that the coordinator lacks.
    pub has_origin: bool,
    /// What it can compute now.
    pub held: FixedBitSet,
    /// The part of `held` that takes no room in its store.
    pub own: FixedBitSet,
    /// What it probably has on disk, but must check before it counts as held.
    pub unchecked: FixedBitSet,
    pub resident: FixedBitSet,
    /// What it was told to prefetch for the next call.
    pub hinted: Vec<usize>,
    /// What placement wants it to store.
    pub share: FixedBitSet,
    /// The part of `share` that it, of all the copies, should cache.
    pub home: FixedBitSet,
    /// Seconds of work sent and not yet answered.
    pub backlog: f64,
    /// When that work should be done.
    pub free_at: f64,
    /// How long it kept a call waiting, if it has not been heard from since.
    pub overdue: f64,
    missed_heartbeats: u32,
}

impl Member {
    /// A ready member that holds none of the model's `experts`.
    pub fn new(id: u64, speed: Speed, experts: usize) -> Self {
        let none = || FixedBitSet::with_capacity(experts);
        Self {
            id,
            standing: Standing::Ready,
            speed,
            store_bytes: 0,
            cache_bytes: 0,
            has_origin: false,
            held: none(),
            own: none(),
            unchecked: none(),
            resident: none(),
            hinted: Vec::new(),
            share: none(),
            home: none(),
            backlog: 0.0,
            free_at: 0.0,
            overdue: 0.0,
            missed_heartbeats: 0,
        }
    }

    pub fn is_connected(&self) -> bool {
        !matches!(self.standing, Standing::Absent | Standing::Forgotten)
    }

    /// Whether the expert can be added to its share without a transfer.
    pub fn has_on_disk(&self, expert: usize) -> bool {
        self.held.contains(expert) || self.unchecked.contains(expert)
    }

    pub fn holds_its_share(&self) -> bool {
        self.share.is_subset(&self.held)
    }

    /// The seconds for which new work would queue. Work that is late will hardly end this instant.
    pub fn wait(&self, now: f64) -> f64 {
        (self.free_at - now).min(self.backlog).max(self.backlog / 4.0)
    }

    /// Any message proves that it lives.
    pub fn heard(&mut self) {
        self.missed_heartbeats = 0;
        self.overdue = 0.0;
        if self.standing == Standing::Silent {
            self.standing = Standing::Ready;
        }
    }

    /// Notes that a heartbeat was sent. False means that it is time to disconnect.
    pub fn pinged(&mut self) -> bool {
        self.missed_heartbeats += 1;
        if self.missed_heartbeats > MISSED_UNTIL_SILENT && self.standing == Standing::Ready {
            self.standing = Standing::Silent;
        }
        self.missed_heartbeats <= MISSED_UNTIL_EVICTED
    }
}

/// How long an absent worker's share is kept for it: about as long as moving it over gigabit.
pub fn grace_seconds(share_bytes: u64) -> f64 {
    (share_bytes as f64 / 100e6).clamp(120.0, 1800.0)
}
