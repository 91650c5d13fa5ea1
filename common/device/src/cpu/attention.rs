//! Causal grouped-query attention (GQA) over the KV cache. Prefill and decode are the same code.

use std::ops::Range;

use coli_kernels::format::PANEL;
use coli_kernels::{Rows, Scratch, vector};

use super::Cpu;
use super::online_softmax::OnlineSoftmax;
use super::runs::{self, Few, Queries, Task};
use crate::batch::Batch;
use crate::ops::{Attention, AttentionShape, RelativeBias, SOFTMAX_RUN};
use crate::sequence::Sequence;

/// About this many queries share one pass over a KV head's keys and values.
const QUERIES_PER_TASK: usize = 24;
/// With fewer, reading the keys and values takes as long as with this many.
const LEAST_HEADS_PER_TASK: usize = 4;
/// The KV cache's pages are asked for so many runs before they are read.
const RUNS_AHEAD: usize = 2;

/// Some consecutive tokens of one sequence, and some of the query heads of one KV head.
struct Group<'a> {
    op: &'a Attention,
    queries: &'a Rows,
    bias: Option<RelativeBias<'a>>,
    sequence: &'a Sequence,
    kv_head: usize,
    heads: Range<usize>,
    first_row: usize,
    positions: Range<usize>,
}

pub(super) fn tokens_per_task(shape: AttentionShape) -> usize {
    QUERIES_PER_TASK.div_ceil(shape.heads / shape.kv_heads)
}

pub(super) fn run(
    cpu: &Cpu,
    op: &Attention,
    batch: &Batch,
    queries: &Rows,
    bias: Option<RelativeBias>,
) -> Rows {
    let AttentionShape { heads, kv_heads, head_dim, .. } = op.shape;
    let runs = |&position: &usize| visible(op.shape, position).len().div_ceil(SOFTMAX_RUN);
    let runs = batch.positions.iter().map(runs).sum::<usize>() * kv_heads;
    let (group, threads) = (heads / kv_heads, cpu.threads.threads());
    let step = heads_per_task(group, runs, threads);
    let mut output = Rows::zeros_on(&cpu.threads, queries.len(), heads * head_dim);
    let (mut rest, mut tasks) = (output.tile(), Vec::new());
    for segment in &batch.segments {
        let own = rest.take_rows(segment.rows.len());
        for part in own.split(tokens_per_task(op.shape), step * head_dim) {
            let first_row = segment.rows.start + part.first_row;
            let (head, first) = (part.first_col / head_dim, batch.positions[first_row]);
            let (kv_head, heads) = (head / group, head..head + step);
            let (sequence, positions) = (&*segment.sequence, first..first + part.tile.rows());
            let queries =
                Group { op, queries, bias, sequence, kv_head, heads, first_row, positions };
            tasks.push(Task { queries, out: part.tile });
        }
    }
    // A thread then stays with one KV head, whose keys and values are in its cache, and the
    // shortest tasks are left for the end.
    tasks.sort_by_key(|task| (task.queries.kv_head, std::cmp::Reverse(task.queries.runs())));
    runs::attend(&cpu.threads, head_dim, tasks);
    output
}

/// Heads that share a KV head read it together, unless its `runs` would leave threads idle.
fn heads_per_task(group: usize, runs: usize, threads: usize) -> usize {
    let fits = |&heads: &usize| group.is_multiple_of(heads) && runs * (group / heads) <= threads;
    (LEAST_HEADS_PER_TASK..group).find(fits).unwrap_or(group)
}

fn visible(shape: AttentionShape, position: usize) -> Range<usize> {
    shape.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

impl Group<'_> {
    fn span(&self) -> Range<usize> {
        visible(self.op.shape, self.positions.start).start / PANEL * PANEL..self.positions.end
    }
}

/// Runs lie on multiples of their length. Entries that a query cannot see get a weight of exactly
/// zero, and the span starts on a multiple of 16. So every sum has the same terms in the same order,
/// whatever the chunk.
impl Queries for Group<'_> {
    fn runs(&self) -> usize {
        self.positions.end.div_ceil(SOFTMAX_RUN) - self.span().start / SOFTMAX_RUN
    }

    fn sink(&self, query: usize) -> Option<f32> {
        self.op.sinks.as_ref().map(|sinks| sinks[self.heads.start + query % self.heads.len()])
    }

    fn weigh(&self, runs: Range<usize>, mut take: impl FnMut(&[OnlineSoftmax], &Rows)) {
        let &Self { op, queries, bias, sequence, kv_head, first_row, .. } = self;
        let AttentionShape { head_dim, scale, .. } = op.shape;
        let (first_head, group, span) = (self.heads.start, self.heads.len(), self.span());
        let own_heads =
            |token| queries[first_row + token].chunks(head_dim).skip(first_head).take(group);
        let queries: Few<&[f32]> = (0..self.positions.len()).flat_map(own_heads).collect();

        let mut scores = Scratch::zeros(queries.len(), SOFTMAX_RUN);
        let mut sums = Scratch::zeros(queries.len(), head_dim.next_multiple_of(PANEL));
        let mut softmaxes = Few::new();
        let runs = runs.map(|run| {
            let first = (span.start / SOFTMAX_RUN + run) * SOFTMAX_RUN;
            first.max(span.start)..span.end.min(first + SOFTMAX_RUN)
        });
        let mut ahead = runs.clone();
        for (index, run) in runs.enumerate() {
            for run in ahead.by_ref().take(if index == 0 { 1 + RUNS_AHEAD } else { 1 }) {
                sequence.kv(op.keys).prefetch(kv_head, run.clone());
                sequence.kv(op.values).prefetch(kv_head, run);
            }
            if index == 0 {
                sequence.kv(op.keys).prefetch_start(kv_head, run.clone());
                sequence.kv(op.values).prefetch_start(kv_head, run.clone());
            }
            scores.values_mut().fill(0.0);
            sequence.kv(op.keys).scores(kv_head, run.clone(), &queries, &mut scores.tile());
            softmaxes.clear();
            for (query, scores) in scores.iter_mut().enumerate() {
                let (token, head) = (query / group, first_head + query % group);
                let scores = &mut scores[..run.len().next_multiple_of(PANEL)];
                let visible = visible(op.shape, self.positions.start + token);
                let [start, end] =
                    [visible.start, visible.end].map(|at| at.clamp(run.start, run.end));
                let seen = start - run.start..end - run.start;
                vector::scale(&mut scores[seen.clone()], scale);
                if let Some(bias) = bias.filter(|_| !seen.is_empty()) {
                    let place = Place { row: first_row + token, head, tokens: visible.end };
                    add_bias(bias, place, visible.end - end, &mut scores[seen.clone()]);
                }
                scores[..seen.start].fill(f32::NEG_INFINITY);
                scores[seen.end..].fill(f32::NEG_INFINITY);
                softmaxes.push(OnlineSoftmax::weigh(scores));
            }
            sums.values_mut().fill(0.0);
            let mut weights = Few::new();
            weights.extend(scores.iter());
            sequence.kv(op.values).weighted_sum(kv_head, run, &weights, &mut sums.tile());
            take(&softmaxes, &sums);
        }
    }
}

/// A query, whose own token is the last of `tokens`.
struct Place {
    row: usize,
    head: usize,
    tokens: usize,
}

/// The last of `scores` is that of the token `nearest` before the query's.
fn add_bias(bias: RelativeBias, place: Place, nearest: usize, scores: &mut [f32]) {
    let profiles = bias.profiles.chunks(bias.extent);
    let near = nearest.min(bias.extent)..(nearest + scores.len()).min(bias.extent);
    let weights = &bias.profile_weights.rows[place.row][place.head * profiles.len()..];
    let by_distance = &mut [0.0; SOFTMAX_RUN][..near.len()];
    for (profile, &weight) in profiles.zip(weights) {
        vector::add_scaled(by_distance, weight, &profile[near.clone()]);
    }
    scores.iter_mut().rev().zip(by_distance).for_each(|(score, bias)| *score += *bias);
    if let Some(scaling) = bias.log_scaling {
        vector::scale(scores, scaling.factor(place.tokens));
    }
}
