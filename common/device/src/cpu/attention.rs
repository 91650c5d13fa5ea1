//! Causal grouped-query attention (GQA) over the KV cache. Prefill and decode are the same code.

use std::ops::Range;

use coli_kernels::format::PANEL;
use coli_kernels::simd::Tile;
use coli_kernels::{Rows, Scratch, vector};

use super::Cpu;
use super::online_softmax::OnlineSoftmax;
use crate::batch::Batch;
use crate::ops::{Attention, AttentionShape, RelativeBias, SOFTMAX_RUN};
use crate::sequence::Sequence;

/// About this many queries share one pass over a KV head's keys and values.
const QUERIES_PER_TASK: usize = 24;

/// Some consecutive tokens of one sequence, and the query heads of one KV head.
struct Task<'a> {
    sequence: &'a Sequence,
    kv_head: usize,
    first_row: usize,
    first_position: usize,
    out: Tile<'a, f32>,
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
    let group_width = heads / kv_heads * head_dim;
    let mut output = Rows::zeros(queries.len(), heads * head_dim);
    let (mut rest, mut tasks) = (output.tile(), Vec::new());
    for segment in &batch.segments {
        let own = rest.take_rows(segment.rows.len());
        for part in own.split(tokens_per_task(op.shape), group_width) {
            let first_row = segment.rows.start + part.first_row;
            let (kv_head, first_position) =
                (part.first_col / group_width, batch.positions[first_row]);
            tasks.push(Task {
                sequence: segment.sequence,
                kv_head,
                first_row,
                first_position,
                out: part.tile,
            });
        }
    }
    // A thread then stays with one KV head, whose keys and values are in its cache.
    tasks.sort_by_key(|task| task.kv_head);
    cpu.threads.for_each(tasks, |task| attend(op, task, queries, bias));
    output
}

fn visible(shape: AttentionShape, position: usize) -> Range<usize> {
    shape.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

/// Runs are counted from position zero. Entries that a query cannot see get a weight of exactly
/// zero, and the span starts on a multiple of 16. So every sum has the same terms in the same order,
/// whatever the chunk.
fn attend(op: &Attention, task: Task, queries: &Rows, bias: Option<RelativeBias>) {
    let Task { sequence, kv_head, first_row, first_position, mut out } = task;
    let AttentionShape { heads, kv_heads, head_dim, scale, .. } = op.shape;
    let (group, tokens) = (heads / kv_heads, out.rows());
    let span = visible(op.shape, first_position).start / PANEL * PANEL..first_position + tokens;
    let own_heads =
        |token| queries[first_row + token].chunks(head_dim).skip(kv_head * group).take(group);
    let queries: Vec<&[f32]> = (0..tokens).flat_map(own_heads).collect();

    let mut scores = Scratch::zeros(queries.len(), SOFTMAX_RUN);
    let [mut sums, mut run_sums] =
        [(); 2].map(|()| Scratch::zeros(queries.len(), head_dim.next_multiple_of(PANEL)));
    let mut softmaxes = vec![OnlineSoftmax::new(None); queries.len()];
    let mut of_run = softmaxes.clone();
    for first in (span.start / SOFTMAX_RUN * SOFTMAX_RUN..span.end).step_by(SOFTMAX_RUN) {
        let run = first.max(span.start)..span.end.min(first + SOFTMAX_RUN);
        scores.values_mut().fill(0.0);
        sequence.kv(op.keys).scores(kv_head, run.clone(), &queries, &mut scores.tile());
        for (query, scores) in scores.iter_mut().enumerate() {
            let (token, head) = (query / group, kv_head * group + query % group);
            let scores = &mut scores[..run.len().next_multiple_of(PANEL)];
            let visible = visible(op.shape, first_position + token);
            let [start, end] = [visible.start, visible.end].map(|at| at.clamp(run.start, run.end));
            let seen = start - run.start..end - run.start;
            vector::scale(&mut scores[seen.clone()], scale);
            if let Some(bias) = bias.filter(|_| !seen.is_empty()) {
                let place = Place { row: first_row + token, head, tokens: visible.end };
                add_bias(bias, place, visible.end - end, &mut scores[seen.clone()]);
            }
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
            of_run[query] = OnlineSoftmax::weigh(scores);
        }
        run_sums.values_mut().fill(0.0);
        let weights: Vec<&[f32]> = scores.iter().collect();
        sequence.kv(op.values).weighted_sum(kv_head, run, &weights, &mut run_sums.tile());
        for (query, softmax) in softmaxes.iter_mut().enumerate() {
            softmax.fold(&mut sums[query], of_run[query], &run_sums[query]);
        }
    }
    for (query, (sum, softmax)) in sums.iter_mut().zip(softmaxes).enumerate() {
        softmax.finish(sum);
        out.row(query / group)[query % group * head_dim..][..head_dim]
            .copy_from_slice(&sum[..head_dim]);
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
