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
        let pages = match self.spare.iter().rposition(|pages| pages.len() == len) {
            Some(index) => {
                self.spare_bytes -= footprint(len);
                self.spare.swap_remove(index)
            }
            None => self.reserve(len)?,
        };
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
}
