//! How much memory, how many sockets and how much time clients may take.

use std::time::Duration;

use coli_engine::scheduler::MAX_UNREAD_BYTES;

/// The most that a connection buffers of a request's headers, and of a response.
pub const BUFFER_BYTES: usize = 32 << 10;
/// Both of a connection's buffers, with room for them to overshoot.
const CONNECTION_BYTES: usize = 2 * BUFFER_BYTES;
/// Connections beyond those of the replies, for probes, scrapes and dashboards.
const SPARE_CONNECTIONS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The memory that all open requests share.
    pub(crate) request_bytes: usize,
    pub(crate) connections: usize,
    /// How long a connection may be idle, take over a request's headers, or pause in its body.
    pub(crate) idle_timeout: Duration,
    /// How long a whole body may take to arrive.
    pub(crate) body_timeout: Duration,
    /// How long a client may take none of the bytes that wait for it.
    pub(crate) write_timeout: Duration,
}

impl Limits {
    /// The limits for a process with this RAM ceiling and this many file descriptors, whose
    /// scheduler takes `replies` at once.
    pub fn new(ceiling: u64, descriptors: u64, replies: usize) -> Self {
        // Steps, so that the `--ram` which a refusal advises does not raise the reserve again.
        let (request_bytes, connections) = match ceiling {
            ..400_000_000 => (8_000_000, 128),
            400_000_000..4_000_000_000 => (32_000_000, 256),
            _ => (192_000_000, 1024),
        };
        // The other half of the descriptors is for weights, prefixes and workers.
        let sockets = usize::try_from(descriptors / 2).unwrap_or(usize::MAX);
        let for_replies = replies.saturating_add(SPARE_CONNECTIONS).min(4 * connections);
        Self {
            request_bytes,
            connections: connections.max(for_replies).min(sockets),
            idle_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(120),
            write_timeout: Duration::from_secs(60),
        }
    }

    /// The RAM that the engine must leave to the server.
    pub fn reserved_bytes(&self) -> u64 {
        (self.request_bytes + self.connections * CONNECTION_BYTES + MAX_UNREAD_BYTES) as u64
    }
}
