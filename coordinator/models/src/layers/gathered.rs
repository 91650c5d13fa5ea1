//! Attention over any list of log entries, each of which holds both a key and a value. It serves
//! latent attention, where many heads share an entry, and every kind of sparse attention.
//!
//! The heads are the SIMD lanes of the scores, so entries need not be neighbours. How the list is
//! cut depends on its length alone, so the bits do not depend on the chunk or the threads.

use std::ops::Range;

use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::{Kernel, Lanes, Tile};
use coli_kernels::{Rows, ThreadPool, vector};

use crate::model::{Batch, Compute};
use crate::state::{Log, LogId, Sequence};

/// Entries that are widened to f32 together, and stay in the second cache for both products.
const BLOCK: usize = 48;
/// One token's entries are shared between at most this many threads.
const MAX_SEGMENTS: usize = 16;
const LEAST_SEGMENT: usize = 2 * BLOCK;
const HEADS_PER_MERGE: usize = 8;
const LINE_BYTES: usize = PANEL * 4;

/// A log and an index in it.
pub type Entry<'a> = (&'a Log, usize);

pub struct Gathered {
    pub heads: usize,
    /// Heads of the logs; each serves an equal share of the query heads.
    pub kv_heads: usize,
    /// Where they lie in an entry. They may overlap.
    pub key: Range<usize>,
    pub value: Range<usize>,
    pub scale: f32,
}

/// Each row's sequence.
pub fn owners<'a>(batch: &'a Batch) -> Vec<&'a Sequence> {
    batch.parts.iter().flat_map(|part| part.rows.clone().map(|_| &*part.sequence)).collect()
}

/// Appends each row to its sequence's log.
pub fn append(batch: &mut Batch, log: LogId, entries: &Rows) {
    for part in &mut batch.parts {
        let log = part.sequence.log_mut(log);
        part.rows.clone().for_each(|row| log.push(&entries[row]));
    }
}

/// Shares out the items if there are enough for every thread. Otherwise each in turn has the thread pool.
pub fn across_or_within<T: Send>(thread_pool: &ThreadPool, items: Vec<T>, task: impl Fn(T) + Sync) {
    if items.len() >= 2 * thread_pool.threads() {
        thread_pool.for_each(items, task);
    } else {
        items.into_iter().for_each(task);
    }
}

impl Gathered {
    /// Each query's heads side by side. A head's sink takes a share of its softmax and adds nothing.
    pub fn forward<'a>(
        &self,
        compute: Compute,
        queries: &Rows,
        sinks: Option<&[f32]>,
        entries: impl Fn(usize) -> Vec<Entry<'a>> + Sync,
    ) -> Rows {
        let (group, key_width, value_width) = (self.group(), self.key.len(), self.value.len());
        let mut output = Rows::zeros(queries.len(), self.heads * value_width);
        let tasks = output.tile().split(1, group * value_width);
        across_or_within(compute.thread_pool, tasks, |(row, col, mut out)| {
            let first_head = col / value_width;
            let queries =
                self.transposed(&queries[row][first_head * key_width..][..group * key_width]);
            let parts =
                self.attend(compute.thread_pool, &queries, first_head / group, &entries(row));
            let bands = out.row(0).chunks_mut(HEADS_PER_MERGE * value_width).enumerate();
            compute.thread_pool.for_each(bands, |(band, out)| {
                for (head, out) in (band * HEADS_PER_MERGE..).zip(out.chunks_mut(value_width)) {
                    merge(&parts, head, sinks.map(|sinks| sinks[first_head + head]), out);
                }
            });
        });
        output
    }

    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Scaled, in panels of sixteen heads.
    fn transposed(&self, queries: &[f32]) -> Aligned {
        let width = self.key.len();
        let mut panels = Aligned::zeros(self.group().next_multiple_of(PANEL) * width);
        let columns = panels.values_mut().as_chunks_mut::<PANEL>().0;
        for (head, query) in queries.chunks(width).enumerate() {
            for (column, value) in columns[head / PANEL * width..].iter_mut().zip(query) {
                column[head % PANEL] = value * self.scale;
            }
        }
        panels
    }

    /// The sums of each segment.
    fn attend(
        &self,
        thread_pool: &ThreadPool,
        queries: &Aligned,
        kv_head: usize,
        entries: &[Entry],
    ) -> Vec<Sums> {
        let length =
            entries.len().div_ceil(MAX_SEGMENTS).next_multiple_of(BLOCK).max(LEAST_SEGMENT);
        let mut parts: Vec<_> = entries.chunks(length).map(|segment| (segment, None)).collect();
        thread_pool.for_each(&mut parts, |(segment, sums)| {
            *sums = Some(self.attend_segment(queries, kv_head, segment));
        });
        parts.into_iter().flat_map(|(_, sums)| sums).collect()
    }

    fn attend_segment(&self, queries: &Aligned, kv_head: usize, entries: &[Entry]) -> Sums {
        let (group, kernel) = (self.group(), Kernel::selected());
        let width = self.key.end.max(self.value.end);
        // An odd number of cache lines, so that a column of the block spreads over the cache's sets.
        let stride = ((width.div_ceil(PANEL) + 1) | 1) * PANEL;
        let mut sums = Sums::new(group, self.value.len());
        let mut block = Aligned::zeros(BLOCK.min(entries.len()) * stride);
        let mut scores = Rows::zeros(BLOCK, group.next_multiple_of(PANEL));
        let mut weights = Rows::zeros(group, BLOCK);
        let query_lanes = Lanes {
            element: Element::F32,
            bytes: bytemuck::cast_slice(queries.values()),
            depth: self.key.len(),
            groups: group.div_ceil(PANEL),
            depth_stride: LINE_BYTES,
            group_stride: self.key.len() * LINE_BYTES,
            prefetch: 8 * LINE_BYTES,
        };
        for entries in entries.chunks(BLOCK) {
            for (&(log, index), out) in entries.iter().zip(block.values_mut().chunks_mut(stride)) {
                log.read(kv_head, index, &mut out[..width]);
            }
            let keys: Vec<_> = block.values().chunks(stride).take(entries.len()).collect();
            scores.values_mut().fill(0.0);
            kernel.accumulate(&query_lanes, &keys, self.key.start, &mut scores.tile());

            for (head, weights) in weights.iter_mut().enumerate() {
                let weights = &mut weights[..entries.len()];
                weights.iter_mut().zip(scores.iter()).for_each(|(weight, row)| *weight = row[head]);
                sums.raise_peak(head, vector::max(weights));
                sums.totals[head] += vector::exponentiate(weights, sums.peaks[head]);
            }

            let value_lanes = Lanes {
                element: Element::F32,
                bytes: bytemuck::cast_slice(&block.values()[self.value.start..]),
                depth: entries.len(),
                groups: self.value.len().div_ceil(PANEL),
                depth_stride: stride * 4,
                group_stride: LINE_BYTES,
                prefetch: LINE_BYTES,
            };
            let (weights, out): (Vec<_>, &mut Tile<f32>) =
                (weights.iter().collect(), &mut sums.values.tile());
            kernel.accumulate(&value_lanes, &weights, 0, out);
        }
        sums
    }
}

/// A softmax in progress. For each head: the highest score so far, and the sums of the weights and
/// of the weighted values, where that score has the weight 1.
struct Sums {
    peaks: Vec<f32>,
    totals: Vec<f32>,
    values: Rows,
}

impl Sums {
    fn new(heads: usize, width: usize) -> Self {
        let values = Rows::zeros(heads, width.next_multiple_of(PANEL));
        Self { peaks: vec![f32::MIN; heads], totals: vec![0.0; heads], values }
    }

    fn raise_peak(&mut self, head: usize, score: f32) {
        if score > self.peaks[head] {
            let factor = vector::exp(self.peaks[head] - score);
            self.peaks[head] = score;
            // Before the first entry there is nothing to scale.
            if self.totals[head] != 0.0 {
                self.totals[head] *= factor;
                vector::scale(&mut self.values[head], factor);
            }
        }
    }
}

/// Finishes one head's softmax over all segments, into zeroed values.
fn merge(parts: &[Sums], head: usize, sink: Option<f32>, out: &mut [f32]) {
    let peak = parts.iter().map(|part| part.peaks[head]).chain(sink).fold(f32::MIN, f32::max);
    let mut total = sink.map_or(0.0, |sink| vector::exp(sink - peak));
    for part in parts {
        let factor = vector::exp(part.peaks[head] - peak);
        total += part.totals[head] * factor;
        vector::add_scaled(out, factor, &part.values[head][..out.len()]);
    }
    vector::scale(out, if total == 0.0 { 0.0 } else { 1.0 / total });
}

/// Values that start on a cache line, so that no vector load spans two.
struct Aligned {
    memory: Vec<f32>,
    used: Range<usize>,
}

impl Aligned {
    fn zeros(len: usize) -> Self {
        let memory = vec![0.0; len + PANEL];
        let start = memory.as_ptr().addr().wrapping_neg() % LINE_BYTES / 4;
        Self { memory, used: start..start + len }
    }

    fn values(&self) -> &[f32] {
        &self.memory[self.used.clone()]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.used.clone()]
    }
}
