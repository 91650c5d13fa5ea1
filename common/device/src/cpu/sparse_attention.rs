//! Attention over any list of KV cache entries. It serves MLA, where many heads share an entry, and
//! every kind of sparse attention.
//!
//! The heads are the SIMD lanes of the scores, so entries need not be neighbours. Runs are counted
//! from the start of the list, so the bits do not depend on the chunk or the threads.

use aligned_vec::{AVec, ConstAlign};
use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::{Kernel, Lanes, TilePart};
use coli_kernels::{Rows, vector};

use super::Cpu;
use super::online_softmax::OnlineSoftmax;
use crate::Device;
use crate::batch::Batch;
use crate::kv_cache::KvCache;
use crate::ops::{KvView, LatentAttention, SOFTMAX_RUN, Selection, SparseAttention};
use crate::sequence::Sequence;
use crate::tensor::Tensor;

/// So many runs of one token's entries are computed side by side, as in flash decoding.
pub(super) const RUNS_AT_ONCE: usize = 16;
/// MLA's absorbed queries are several times wider than the hidden state, so few exist at a time.
pub(super) const LATENT_ROWS_AT_ONCE: usize = 36;
const HEADS_PER_FOLD: usize = 8;
const LINE_BYTES: usize = PANEL * 4;

/// Whole cache lines of values, so that no vector load spans two.
type Aligned = AVec<[f32; PANEL], ConstAlign<LINE_BYTES>>;

pub(super) struct KvEntry<'a> {
    cache: &'a KvCache,
    index: usize,
}

pub(super) fn latent(
    cpu: &Cpu,
    op: &LatentAttention,
    batch: &Batch,
    queries: &Rows,
    view: KvView,
) -> Rows {
    let width = op.attention.heads * op.value_up[0].rows;
    let mut output = Rows::zeros(queries.len(), width);
    for (band, out) in output.values_mut().chunks_mut(LATENT_ROWS_AT_ONCE * width).enumerate() {
        let first = band * LATENT_ROWS_AT_ONCE;
        let own = Tensor::from(queries.select(first..first + out.len() / width));
        let absorbed = cpu.matmul_heads(&op.key_up, &own);
        let latents = Tensor::from(run(cpu, &op.attention, batch, first, &absorbed.rows, &[view]));
        out.copy_from_slice(cpu.matmul_heads(&op.value_up, &latents).rows.values());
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
    let (sequences, mut output) =
        (batch.sequences(), Rows::zeros(queries.len(), op.heads * value_width));
    let tasks = output.tile().split(1, group * value_width);
    cpu.across_or_within(tasks, |TilePart { first_row: index, first_col: col, tile: mut out }| {
        let (row, first_head) = (first_row + index, col / value_width);
        let queries = transpose(op, &queries[index][first_head * key_width..][..group * key_width]);
        let entries = visible(views, sequences[row], row, batch.positions[row] + 1);
        let sink = |head: usize| op.sinks.as_ref().map(|sinks| sinks[first_head + head]);
        let mut softmaxes: Vec<_> = (0..group).map(|head| OnlineSoftmax::new(sink(head))).collect();
        for wave in entries.chunks(RUNS_AT_ONCE * SOFTMAX_RUN) {
            let mut runs = vec![Run::default(); wave.len().div_ceil(SOFTMAX_RUN)];
            cpu.threads.for_each(
                runs.iter_mut().zip(wave.chunks(SOFTMAX_RUN)),
                |(run, entries)| {
                    *run = attend(op, &queries, first_head / group, entries);
                },
            );
            let bands = out.row(0).chunks_mut(HEADS_PER_FOLD * value_width);
            let bands = bands.zip(softmaxes.chunks_mut(HEADS_PER_FOLD)).enumerate();
            cpu.threads.for_each(bands, |(band, (out, softmaxes))| {
                let heads = out.chunks_mut(value_width).zip(softmaxes);
                for (head, (out, softmax)) in (band * HEADS_PER_FOLD..).zip(heads) {
                    for run in &runs {
                        softmax.fold(out, run.softmaxes[head], &run.sums[head][..value_width]);
                    }
                }
            });
        }
        let heads = out.row(0).chunks_mut(value_width).zip(softmaxes);
        heads.for_each(|(out, softmax)| softmax.finish(out));
    });
    output
}

/// The entries that a row attends to, when its own token is the last of `tokens`.
fn visible<'a>(
    views: &[KvView],
    sequence: &'a Sequence,
    row: usize,
    tokens: usize,
) -> Vec<KvEntry<'a>> {
    let mut entries = Vec::new();
    for &view in views {
        let (KvView::Window { cache, .. }
        | KvView::Tokens { cache, .. }
        | KvView::Groups { cache, .. }) = view;
        let cache = sequence.kv(cache);
        let entry = |index| KvEntry { cache, index };
        match view {
            KvView::Window { tokens: window, .. } => {
                entries.extend((tokens.saturating_sub(window)..tokens).map(entry));
            }
            KvView::Groups { selection, .. } => {
                let complete = tokens / cache.shape().tokens_per_entry;
                entries.extend(selected(selection, row, complete).map(entry));
            }
            KvView::Tokens { selection, .. } => {
                let size = selection.group.max(1);
                let tail = if selection.drops_tail { tokens } else { tokens / size * size }..tokens;
                let groups = selected(selection, row, tokens / size);
                let members = groups.flat_map(|group| group * size..(group + 1) * size);
                entries.extend(members.chain(tail).map(entry));
            }
        }
    }
    entries
}

/// Those of the `complete` groups that were selected for the row, in rising order.
fn selected(selection: &Selection, row: usize, complete: usize) -> impl Iterator<Item = usize> {
    let chosen = selection.rows.get(row).and_then(Option::as_ref);
    let all = 0..if chosen.is_some() { 0 } else { complete };
    all.chain(chosen.into_iter().flatten().map(|&group| group as usize))
}

fn aligned_zeros(len: usize) -> Aligned {
    Aligned::from_iter(LINE_BYTES, std::iter::repeat_n([0.0; PANEL], len / PANEL))
}

/// Scales one KV head's queries, and lays them out in panels of sixteen heads.
fn transpose(op: &SparseAttention, queries: &[f32]) -> Aligned {
    let width = op.key.len();
    let mut panels = aligned_zeros((op.heads / op.kv_heads).next_multiple_of(PANEL) * width);
    for (head, query) in queries.chunks(width).enumerate() {
        for (column, value) in panels[head / PANEL * width..].iter_mut().zip(query) {
            column[head % PANEL] = vector::flush(value * op.scale);
        }
    }
    panels
}

/// One run of entries, as each head sees it.
#[derive(Clone, Default)]
struct Run {
    softmaxes: Vec<OnlineSoftmax>,
    sums: Rows,
}

fn attend(op: &SparseAttention, queries: &Aligned, kv_head: usize, entries: &[KvEntry]) -> Run {
    let (group, kernel) = (op.heads / op.kv_heads, Kernel::selected());
    let width = op.key.end.max(op.value.end);
    // An odd number of cache lines spreads a column of the block over the cache's sets.
    let stride = ((width.div_ceil(PANEL) + 1) | 1) * PANEL;
    // The run is widened to f32 once, and stays in the L2 cache for both products.
    let mut block = aligned_zeros(entries.len() * stride);
    let block = block.as_flattened_mut();
    for (entry, out) in entries.iter().zip(block.chunks_mut(stride)) {
        entry.cache.read(kv_head, entry.index, &mut out[..width]);
    }

    let query_lanes = Lanes {
        element: Element::F32,
        bytes: bytemuck::cast_slice(queries),
        depth: op.key.len(),
        groups: group.div_ceil(PANEL),
        depth_stride: LINE_BYTES,
        group_stride: op.key.len() * LINE_BYTES,
        prefetch: 8 * LINE_BYTES,
    };
    let keys: Vec<_> = block.chunks(stride).collect();
    let mut scores = Rows::zeros(entries.len(), group.next_multiple_of(PANEL));
    kernel.accumulate(&query_lanes, &keys, op.key.start, &mut scores.tile());
    let mut weights = Rows::zeros(group, entries.len());
    let weigh = |(head, weights): (usize, &mut [f32])| {
        for (weight, scores) in weights.iter_mut().zip(scores.iter()) {
            *weight = scores[head];
        }
        OnlineSoftmax::weigh(weights)
    };
    let softmaxes = weights.iter_mut().enumerate().map(weigh).collect();

    let value_lanes = Lanes {
        element: Element::F32,
        bytes: bytemuck::cast_slice(&block[op.value.start..]),
        depth: entries.len(),
        groups: op.value.len().div_ceil(PANEL),
        depth_stride: stride * 4,
        group_stride: LINE_BYTES,
        prefetch: LINE_BYTES,
    };
    let weights: Vec<_> = weights.iter().collect();
    let mut sums = Rows::zeros(group, op.value.len().next_multiple_of(PANEL));
    kernel.accumulate(&value_lanes, &weights, 0, &mut sums.tile());
    Run { softmaxes, sums }
}
