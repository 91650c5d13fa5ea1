//! Dividing the card's buffers into blocks. Addresses and sizes count 32-bit words.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

/// The buffer of tensors, which every kernel is given.
pub const SCRATCH: usize = 0;
/// The bank through which weights that do not stay on the card pass.
pub const TRANSIT: usize = 1;
/// Blocks start on a multiple of this.
const ALIGN: usize = 16;

struct Freed {
    buffer: usize,
    range: Range<usize>,
}

/// A part of a buffer, which is free again once this is dropped.
pub struct Block {
    pub buffer: usize,
    pub range: Range<usize>,
    /// When it was last written and read, in the times of `schedule.rs`.
    pub written: AtomicU64,
    pub read: AtomicU64,
    freed: Arc<Mutex<Vec<Freed>>>,
}

impl Block {
    /// Makes whatever uses this block wait for the last write to another.
    pub fn follow(&self, other: &Self) {
        self.written.fetch_max(other.written.load(Relaxed), Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.freed.lock().push(Freed { buffer: self.buffer, range: self.range.clone() });
    }
}

/// Rows of one width that lie one after another in a block.
#[derive(Clone)]
pub struct CardRows {
    pub block: Arc<Block>,
    pub address: usize,
    pub rows: usize,
    pub width: usize,
}

impl CardRows {
    pub fn new(block: Arc<Block>, rows: usize, width: usize) -> Self {
        Self { address: block.range.start, block, rows, width }
    }

    pub fn words(&self) -> usize {
        self.rows * self.width
    }

    pub fn row(&self, row: usize) -> usize {
        self.address + row * self.width
    }

    pub fn band(&self, rows: Range<usize>) -> Self {
        Self { address: self.row(rows.start), rows: rows.len(), ..self.clone() }
    }
}

/// Which end of a buffer a block is taken from. What stays long is kept away from what does not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Low,
    High,
}

struct Heap {
    /// The start and end of each free range.
    free: BTreeMap<usize, usize>,
    capacity: usize,
    used: usize,
    /// The free ranges may still be in use until this time.
    idle_from: u64,
}

pub struct Memory {
    heaps: Vec<Heap>,
    freed: Arc<Mutex<Vec<Freed>>>,
}

impl Memory {
    pub fn new(buffer_bytes: impl IntoIterator<Item = u64>) -> Self {
        let heap = |bytes: u64| {
            let capacity = bytes as usize / 4 / ALIGN * ALIGN;
            Heap { free: BTreeMap::from([(0, capacity)]), capacity, used: 0, idle_from: 0 }
        };
        Self { heaps: buffer_bytes.into_iter().map(heap).collect(), freed: Arc::default() }
    }

    pub fn capacity(&self, buffer: usize) -> usize {
        self.heaps[buffer].capacity
    }

    pub fn used(&self, buffer: usize) -> usize {
        let freed = self.freed.lock();
        let own = freed.iter().filter(|freed| freed.buffer == buffer);
        self.heaps[buffer].used - own.map(|freed| freed.range.len()).sum::<usize>()
    }

    /// A block that may be used from the time `now` at the latest. Small blocks come from memory that
    /// nothing recorded has used, so that their operations can join earlier dispatches.
    pub fn take(&mut self, buffer: usize, words: usize, end: End, now: u64) -> Option<Arc<Block>> {
        let words = words.max(1).next_multiple_of(ALIGN);
        let is_small = words <= self.heaps[buffer].capacity / 64;
        let range =
            is_small.then(|| self.heaps[buffer].take(words, end)).flatten().or_else(|| {
                self.reclaim(now);
                self.heaps[buffer].take(words, end)
            })?;
        Some(self.block(buffer, range))
    }

    /// A block of no size, which stands in where there was no room.
    pub fn nothing(&self) -> Arc<Block> {
        self.block(SCRATCH, 0..0)
    }

    fn block(&self, buffer: usize, range: Range<usize>) -> Arc<Block> {
        let (written, freed) = (self.heaps[buffer].idle_from.into(), Arc::clone(&self.freed));
        Arc::new(Block { buffer, range, written, read: 0.into(), freed })
    }

    /// Takes back the dropped blocks, whose last use is no later than `now`.
    pub fn reclaim(&mut self, now: u64) {
        for Freed { buffer, range } in std::mem::take(&mut *self.freed.lock()) {
            self.heaps[buffer].give(range);
            self.heaps[buffer].idle_from = now;
        }
    }
}

impl Heap {
    fn take(&mut self, words: usize, from: End) -> Option<Range<usize>> {
        let mut fitting = self.free.iter().filter(|&(start, end)| end - start >= words);
        let (&start, &end) = if from == End::Low { fitting.next() } else { fitting.next_back() }?;
        self.free.remove(&start);
        let (taken, rest) = match from {
            End::Low => (start..start + words, start + words..end),
            End::High => (end - words..end, start..end - words),
        };
        if !rest.is_empty() {
            self.free.insert(rest.start, rest.end);
        }
        self.used += words;
        Some(taken)
    }

    fn give(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        self.used -= range.len();
        let end = self.free.remove(&range.end).unwrap_or(range.end);
        let before =
            self.free.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        self.free.insert(before.map_or(range.start, |(start, _)| *start), end);
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_memory_comes_back() {
        let (mut memory, mut held) = (Memory::new([1 << 18]), Vec::<Arc<Block>>::new());
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for time in 0..3000 {
            let end = if rng.random() { End::Low } else { End::High };
            match memory.take(0, rng.random_range(0..3000), end, time) {
                Some(new) => {
                    let apart = |old: &Arc<Block>| {
                        old.range.end <= new.range.start || new.range.end <= old.range.start
                    };
                    assert!(held.iter().all(apart) && new.range.end <= 1 << 16);
                    held.push(new);
                }
                None => held.retain(|_| rng.random()),
            }
            assert_eq!(memory.used(0), held.iter().map(|block| block.range.len()).sum::<usize>());
        }
        held.clear();
        assert!(memory.take(0, 1 << 16, End::Low, 0).is_some());
    }
}
