//! The memory that sequences are made of, counted so that the expert cache can make room for it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

use aligned_vec::{AVec, ConstAlign};

const CACHE_LINE: usize = 64;

/// The count is process-wide, like the RAM ceiling. A page that snapshots share counts once.
static LIVE_BYTES: AtomicU64 = AtomicU64::new(0);

/// How many bytes all sequences hold together.
pub fn live_bytes() -> u64 {
    LIVE_BYTES.load(Ordering::Relaxed)
}

/// Zeroed bytes that start on a cache line.
pub(crate) struct Page {
    lines: AVec<[u8; CACHE_LINE], ConstAlign<CACHE_LINE>>,
    len: usize,
}

impl Page {
    pub fn zeroed(len: usize) -> Self {
        LIVE_BYTES.fetch_add(len as u64, Ordering::Relaxed);
        let zeros = std::iter::repeat_n([0; CACHE_LINE], len.div_ceil(CACHE_LINE));
        Self { lines: AVec::from_iter(CACHE_LINE, zeros), len }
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
        &self.lines.as_flattened()[..self.len]
    }
}

impl DerefMut for Page {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.lines.as_flattened_mut()[..self.len]
    }
}
