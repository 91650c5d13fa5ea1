//! Measuring the bandwidth of a worker's link, with padded pings.

use std::time::Duration;

use coli_proto::Message;
use coli_proto::wire::Ping;

/// The paddings of a joining worker's pings. TCP needs the first few to open its window.
pub const PADDINGS: [usize; 5] = [32 << 10, 256 << 10, 1 << 20, 1 << 20, 1 << 20];
/// No larger ping follows one that took this long beyond the round trip.
pub const SLOW_SECONDS: f64 = 0.02;
/// A worker may have seemed slow only because it was busy, so an idle link is measured this often.
pub const REPEAT: Duration = Duration::from_secs(45);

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
