//! The memory that sequences are made of, counted so that the expert cache can make room for it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

const CACHE_LINE: usize = 64;

/// Process-wide, like the RAM ceiling. A page that snapshots share counts once.
static LIVE_BYTES: AtomicU64 = AtomicU64::new(0);

/// Bytes that all sequences hold now.
pub fn live_bytes() -> u64 {
    LIVE_BYTES.load(Ordering::Relaxed)
}

/// Zeroed bytes that start on a cache line.
pub(super) struct Page {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Page {
    pub fn zeroed(len: usize) -> Self {
        LIVE_BYTES.fetch_add(len as u64, Ordering::Relaxed);
        let memory = vec![0; len + CACHE_LINE];
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Self { memory, start, len }
    }
}

impl Clone for Page {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.len as u64, Ordering::Relaxed);
    }
}

impl Deref for Page {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Page {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}
