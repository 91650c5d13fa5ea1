//! The memory of all records, cached or in transit, under one limit.

use std::collections::HashMap;

use anyhow::{Context, Result};
use coli_host::Pages;

/// Address space is reserved in runs of about this size, so that few huge pages are cut.
const RUN_BYTES: usize = 64 << 20;
const MOST_PER_RUN: usize = 128;

#[derive(Default)]
pub struct Pool {
    limit: u64,
    lent: u64,
    /// Buffers that were given back and are still resident, so that the next read takes no page
    /// faults.
    spare: Vec<Pages>,
    spare_bytes: u64,
    /// Buffers that are reserved and were never touched, by their length.
    untouched: HashMap<usize, Vec<Pages>>,
}

pub fn footprint(len: usize) -> u64 {
    Pages::footprint(len) as u64
}

impl Pool {
    pub fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
        self.trim();
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.lent + footprint(len) <= self.limit
    }

    pub fn is_overdrawn(&self) -> bool {
        self.lent > self.limit
    }

    /// A buffer with any contents, whether or not there is room for it.
    pub fn take(&mut self, len: usize) -> Result<Pages> {
        let pages = self.recycle(len).map_or_else(|| self.reserve(len), Ok)?;
        self.lent += footprint(len);
        self.trim();
        Ok(pages)
    }

    pub fn give(&mut self, pages: Pages) {
        self.lent -= footprint(pages.len());
        self.spare_bytes += footprint(pages.len());
        self.spare.push(pages);
        self.trim();
    }

    /// A spare buffer of this length. Where a new one would displace a spare one, that is resized
    /// instead: layers of a GGUF differ a little in size, and new pages must be zeroed.
    fn recycle(&mut self, len: usize) -> Option<Pages> {
        let is_full = self.lent + self.spare_bytes + footprint(len) > self.limit;
        let nearest = || (0..self.spare.len()).min_by_key(|&at| self.spare[at].len().abs_diff(len));
        let same = self.spare.iter().rposition(|pages| pages.len() == len);
        let index = same.or_else(|| is_full.then(nearest)?)?;
        let mut pages = self.spare.swap_remove(index);
        self.spare_bytes -= footprint(pages.len());
        (pages.len() == len || pages.try_resize(len)).then_some(pages)
    }

    fn reserve(&mut self, len: usize) -> Result<Pages> {
        let run = self.untouched.entry(len).or_default();
        if run.is_empty() {
            *run = Pages::adjacent((RUN_BYTES / len).clamp(1, MOST_PER_RUN), len)
                .context("cannot reserve memory for an expert; lower --ram")?;
        }
        run.pop().context("an empty run of memory")
    }

    fn trim(&mut self) {
        while self.lent + self.spare_bytes > self.limit
            && let Some(pages) = self.spare.pop()
        {
            self.spare_bytes -= footprint(pages.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: usize = 1 << 16;

    #[test]
    fn buffers_are_recycled_until_another_size_or_a_lower_limit_needs_their_room() {
        let mut pool = Pool::default();
        pool.set_limit(3 * UNIT as u64);
        let [mut first, second] = [(); 2].map(|()| pool.take(UNIT).unwrap());
        assert!(pool.has_room(UNIT) && !pool.has_room(2 * UNIT));
        first[0] = 9;
        pool.give(first);
        let again = pool.take(UNIT).unwrap();
        assert_eq!(again[0], 9);
        pool.give(again);

        let wide = pool.take(2 * UNIT).unwrap();
        assert_eq!((pool.spare_bytes, pool.is_overdrawn()), (0, false));
        pool.set_limit(UNIT as u64);
        assert!(pool.is_overdrawn());
        pool.give(wide);
        pool.give(second);
        assert_eq!((pool.lent, pool.spare_bytes), (0, UNIT as u64));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_pool_resizes_a_buffer_and_leaves_its_neighbours_alone() {
        let mut pool = Pool::default();
        pool.set_limit(4 * UNIT as u64);
        let [mut before, mut own, mut after] = [(); 3].map(|()| pool.take(UNIT).unwrap());
        [&mut before, &mut own, &mut after].into_iter().for_each(|pages| pages.fill(9));
        for len in [2 * UNIT, UNIT / 2 + 1, 2 * UNIT - 1] {
            pool.give(own);
            own = pool.take(len).unwrap();
            assert!(own.len() == len && own[..UNIT / 2] == [9; UNIT / 2]);
            own[UNIT / 2..].fill(1);
            assert_eq!((pool.lent, pool.spare_bytes), (2 * UNIT as u64 + footprint(len), 0));
        }
        assert!(*before == [9; UNIT] && *after == [9; UNIT]);
    }
}
