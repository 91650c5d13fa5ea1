//! The expert store: disk, cache and prefetch.

#[cfg(test)]
mod drives;
#[cfg(test)]
mod policy;

/// The memory that a store needs beside its cache, for `reads` reads in flight.
pub fn transit_bytes(reads: usize, largest_expert: u64) -> u64 {
    // Each reader may stage a publisher's bytes, and a starved call may overdraw by one expert.
    largest_expert.saturating_mul((reads + reader_threads(reads) + 1) as u64)
}

fn reader_threads(reads: usize) -> usize {
    (reads / 2).clamp(1, 8)
}
