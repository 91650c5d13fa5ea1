//! Measuring the bandwidth of a worker's link, with padded pings.

use std::time::Duration;

use coli_proto::Message;
use coli_proto::wire::Ping;

/// The paddings of a joining worker's pings.
pub const PADDINGS: [usize; 3] = [32 << 10, 256 << 10, 1 << 20];
/// Each is sent so often, since TCP must open its window and a busy moment must not count.
pub const TRIES: usize = 3;
/// No larger pings follow some that took this long beyond the round trip.
pub const SLOW_SECONDS: f64 = 0.02;
/// A worker may have seemed slow only because it was busy, so an idle link is measured this often.
pub const REPEAT: Duration = Duration::from_secs(20);

pub fn ping(stamp: u64, padding: usize) -> Message {
    Message::Ping(Ping { stamp, padding: vec![0; padding].into() })
}

/// A padding that a link of this rate carries without holding up its heartbeats.
pub fn padding_for(rate: f64) -> usize {
    ((rate * 2.0 * SLOW_SECONDS) as usize).clamp(PADDINGS[0], PADDINGS[PADDINGS.len() - 1])
}

/// Bytes a second, from the time of a padded ping and that of a bare one.
pub fn rate(padding: usize, seconds: f64, round_trip: f64) -> f64 {
    padding as f64 / (seconds - round_trip).max(seconds / 4.0).max(1e-6)
}
