//! The tokens of one step.

use std::ops::Range;

use crate::page;
use crate::sequence::{KvId, Sequence};

/// A ragged batch with one token to a row. Several sequences may each bring any number.
pub struct Batch<'a> {
    pub tokens: &'a [u32],
    pub positions: &'a [usize],
    pub segments: Vec<Segment<'a>>,
}

/// One sequence's consecutive rows in a batch.
pub struct Segment<'a> {
    pub rows: Range<usize>,
    pub sequence: &'a mut Sequence,
}

impl Batch<'_> {
    /// Each row's sequence.
    pub fn sequences(&self) -> Vec<&Sequence> {
        let mut sequences = Vec::with_capacity(self.tokens.len());
        for segment in &self.segments {
            sequences.resize(segment.rows.end, &*segment.sequence);
        }
        sequences
    }

    /// Brings these caches' pages into RAM together, which is quicker than one by one.
    pub(crate) fn fetch_kv(&self, caches: &[KvId]) {
        let caches =
            self.segments.iter().flat_map(|own| caches.iter().map(|&id| own.sequence.kv(id)));
        // A failure stays with the card, whose next read reports it.
        let _ = page::fetch(caches.flat_map(|cache| cache.pages()).map(|page| &*page.0));
    }

    /// The first position of each group of `group` tokens that this batch completes.
    pub fn completed_groups(&self, group: usize) -> Vec<usize> {
        let ends = self.positions.iter().map(|position| position + 1);
        ends.filter(|end| end.is_multiple_of(group)).map(|end| end - group).collect()
    }
}
