//! Attention over any list of KV cache entries. It serves MLA, where many heads share an entry, and
//! every kind of sparse attention.
//!
//! The heads are the SIMD lanes of the scores, so entries need not be neighbours. Runs are counted
//! from the start of the list, so the bits do not depend on the chunk or the threads.

use std::ops::Range;

use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::{Kernel, Lanes};
use coli_kernels::{AlignedScratch, Rows, Scratch, vector};

use super::online_softmax::OnlineSoftmax;
use super::runs::{self, Few, Queries, Task};
use super::{Cpu, heads};
use crate::batch::Batch;
use crate::kv_cache::KvCache;
use crate::ops::{KvView, LatentAttention, SOFTMAX_RUN, Selection, SparseAttention};
use crate::sequence::Sequence;

/// With more, a task's queries, entries and sums would not fit the L2 cache.
pub(super) const MOST_HEADS_PER_TASK: usize = 64;
/// Widening a run's entries takes as long as attending with this many heads.
const WIDENING_COST: usize = 6;
const LINE_BYTES: usize = PANEL * 4;

/// MLA's absorbed queries are several times wider than the hidden state, so few exist at a time.
pub(super) fn latent_rows_at_once(threads: usize) -> usize {
    (2 * threads).max(36)
}

pub(super) fn latent(
    cpu: &Cpu,
    op: &LatentAttention,
    batch: &Batch,
    queries: &Rows,
    view: KvView,
) -> Rows {
    let (width, rows) =
        (op.attention.heads * op.value_up[0].rows, latent_rows_at_once(cpu.threads.threads()));
    let mut output = Rows::zeros_on(&cpu.threads, queries.len(), width);
    let bands = queries.values().chunks(rows * queries.width());
    for (band, (own, out)) in bands.zip(output.values_mut().chunks_mut(rows * width)).enumerate() {
        let absorbed = heads::matmul(cpu, &op.key_up, own, queries.width());
        let latents = run(cpu, &op.attention, batch, band * rows, &absorbed, &[view]);
        heads::matmul_into(cpu, &op.value_up, latents.values(), latents.width(), out);
    }
    output
}

/// `queries` belong to the batch's rows from `first_row` on.
pub(super) fn run(
    cpu: &Cpu,
    op: &SparseAttention,
    batch: &Batch,
    first_row: usize,
    queries: &Rows,
    views: &[KvView],
) -> Rows {
    let (group, key_width, value_width) = (op.heads / op.kv_heads, op.key.len(), op.value.len());
    let sequences = batch.sequences();
    let visible: Vec<_> = (first_row..first_row + queries.len())
        .flat_map(|row| {
            let (sequence, tokens) = (sequences[row], batch.positions[row] + 1);
            views.iter().map(move |&view| Entries::visible(view, sequence, row, tokens))
        })
        .collect();
    let runs = visible.chunks(views.len()).map(run_count).sum::<usize>() * op.kv_heads;
    let step = heads_per_task(group, queries.len() * op.kv_heads, runs, cpu.threads.threads());

    let mut output = Rows::zeros_on(&cpu.threads, queries.len(), op.heads * value_width);
    let (mut rest, mut tasks) = (output.tile(), Vec::new());
    for (entries, row) in visible.chunks(views.len()).zip(queries.iter()) {
        let mut out = rest.take_rows(1);
        for end in (group..=op.heads).step_by(group) {
            for first_head in (end - group..end).step_by(step) {
                let count = step.min(end - first_head);
                let queries = &row[first_head * key_width..][..count * key_width];
                let queries = Heads { op, entries, first_head, queries };
                tasks.push(Task { queries, out: out.take_cols(count * value_width) });
            }
        }
    }
    runs::attend(&cpu.threads, value_width, tasks);
    output
}

/// The quickest cut of each `group` of heads, for so many lists of entries with `runs` runs in all.
fn heads_per_task(group: usize, lists: usize, runs: usize, threads: usize) -> usize {
    let pieces = if lists < threads { runs } else { lists };
    // Scores take whole panels of heads, so half a panel halves only the weighted sums.
    let cost = |heads: usize| (heads.max(PANEL) + heads) / 2 + WIDENING_COST;
    let time = |&heads: &usize| (pieces * group.div_ceil(heads)).div_ceil(threads) * cost(heads);
    let cuts = (PANEL..=MOST_HEADS_PER_TASK).step_by(PANEL).chain([PANEL / 2]);
    cuts.min_by_key(time).unwrap_or(PANEL)
}

/// What a row attends to in one cache: the members of some groups, and then a range.
struct Entries<'a> {
    cache: &'a KvCache,
    groups: &'a [u32],
    group_size: usize,
    rest: Range<usize>,
}

impl<'a> Entries<'a> {
    /// The row's own token is the last of `tokens`.
    fn visible(view: KvView<'a>, sequence: &'a Sequence, row: usize, tokens: usize) -> Self {
        let (KvView::Window { cache, .. }
        | KvView::Tokens { cache, .. }
        | KvView::Groups { cache, .. }) = view;
        let cache = sequence.kv(cache);
        let range = |rest| Self { cache, groups: &[], group_size: 1, rest };
        let chosen = |selection: &'a Selection| selection.rows.get(row)?.as_deref();
        match view {
            KvView::Window { tokens: window, .. } => range(tokens.saturating_sub(window)..tokens),
            KvView::Groups { selection, .. } => match chosen(selection) {
                Some(groups) => Self { groups, ..range(0..0) },
                None => range(0..tokens / cache.shape().tokens_per_entry),
            },
            KvView::Tokens { selection, .. } => {
                let group_size = selection.group.max(1);
                let grouped = tokens / group_size * group_size;
                let end = if selection.drops_tail { grouped } else { tokens };
                match chosen(selection) {
                    Some(groups) => Self { groups, group_size, ..range(grouped..end) },
                    None => range(0..end),
                }
            }
        }
    }

    fn len(&self) -> usize {
        self.groups.len() * self.group_size + self.rest.len()
    }

    /// The index in the cache of the `at`th entry.
    fn index(&self, at: usize) -> usize {
        match self.groups.get(at / self.group_size) {
            Some(&group) => group as usize * self.group_size + at % self.group_size,
            None => self.rest.start + at - self.groups.len() * self.group_size,
        }
    }
}

fn run_count(entries: &[Entries]) -> usize {
    entries.iter().map(Entries::len).sum::<usize>().div_ceil(SOFTMAX_RUN)
}

/// Some of one token's heads, which share a KV head.
struct Heads<'a> {
    op: &'a SparseAttention,
    entries: &'a [Entries<'a>],
    first_head: usize,
    queries: &'a [f32],
}

impl Heads<'_> {
    /// Scales the queries, and lays them out in panels of sixteen heads.
    fn transpose(&self) -> AlignedScratch {
        let width = self.op.key.len();
        let mut panels = AlignedScratch::new(self.queries.len().next_multiple_of(PANEL * width));
        for (panel, queries) in
            panels.chunks_mut(PANEL * width).zip(self.queries.chunks(PANEL * width))
        {
            if queries.len() < panel.len() {
                panel.fill(0.0);
            }
            for (lane, query) in (0..PANEL).zip(queries.chunks(width)) {
                let columns = panel.as_chunks_mut::<PANEL>().0.iter_mut();
                columns.zip(query).for_each(|(column, value)| column[lane] = *value);
            }
        }
        let scale = self.op.scale;
        vector::map(&mut panels, move |value| vector::flush(value * scale));
        panels
    }

    /// Widens one run's entries to the rows of `block`, and returns how many they are.
    fn widen(&self, run: usize, block: &mut [f32], stride: usize) -> usize {
        let (op, mut skip, mut count) = (self.op, run * SOFTMAX_RUN, 0);
        let (kv_head, width) =
            (self.first_head / (op.heads / op.kv_heads), op.key.end.max(op.value.end));
        for entries in self.entries {
            for (at, out) in (skip..entries.len()).zip(block[count * stride..].chunks_mut(stride)) {
                entries.cache.read(kv_head, entries.index(at), &mut out[..width]);
                // The last panel of values may reach into this.
                out[width..].fill(0.0);
                count += 1;
            }
            skip = skip.saturating_sub(entries.len());
        }
        count
    }
}

impl Queries for Heads<'_> {
    fn runs(&self) -> usize {
        run_count(self.entries)
    }

    fn sink(&self, query: usize) -> Option<f32> {
        self.op.sinks.as_ref().map(|sinks| sinks[self.first_head + query])
    }

    fn weigh(&self, runs: Range<usize>, mut take: impl FnMut(&[OnlineSoftmax], &Rows)) {
        let (op, kernel, queries) = (self.op, Kernel::selected(), self.transpose());
        let heads = self.queries.len() / op.key.len();
        // An odd number of cache lines spreads a column of the block over the cache's sets.
        let stride = ((op.key.end.max(op.value.end).div_ceil(PANEL) + 1) | 1) * PANEL;
        // A run is widened to f32 once, and stays in the L2 cache for both products.
        let mut block = AlignedScratch::new(SOFTMAX_RUN * stride);
        let query_lanes = Lanes {
            element: Element::F32,
            bytes: bytemuck::cast_slice(&queries),
            depth: op.key.len(),
            groups: heads.div_ceil(PANEL),
            depth_stride: LINE_BYTES,
            group_stride: op.key.len() * LINE_BYTES,
            prefetch: 8 * LINE_BYTES,
        };
        for run in runs {
            let count = self.widen(run, &mut block, stride);
            let keys: Few<_> = block.chunks(stride).take(count).collect();
            let mut scores = Scratch::zeros(count, heads.next_multiple_of(PANEL));
            kernel.accumulate(&query_lanes, &keys, op.key.start, &mut scores.tile());
            let mut weights = Scratch::zeros(heads, count);
            let weigh = |(head, weights): (usize, &mut [f32])| {
                for (weight, scores) in weights.iter_mut().zip(scores.iter()) {
                    *weight = scores[head];
                }
                OnlineSoftmax::weigh(weights)
            };
            let softmaxes: Few<_> = weights.iter_mut().enumerate().map(weigh).collect();

            let value_lanes = Lanes {
                element: Element::F32,
                bytes: bytemuck::cast_slice(&block[op.value.start..]),
                depth: count,
                groups: op.value.len().div_ceil(PANEL),
                depth_stride: stride * 4,
                group_stride: LINE_BYTES,
                prefetch: LINE_BYTES,
            };
            let weights: Few<_> = weights.iter().collect();
            let mut sums = Scratch::zeros(heads, op.value.len().next_multiple_of(PANEL));
            kernel.accumulate(&value_lanes, &weights, 0, &mut sums.tile());
            take(&softmaxes, &sums);
        }
    }
}
