//! Causal grouped-query attention (GQA) over the KV cache. Prefill and decode are the same code.

use std::ops::Range;

use coli_kernels::format::PANEL;
use coli_kernels::simd::Tile;
use coli_kernels::{Rows, Scratch, vector};

use super::Cpu;
use crate::batch::Batch;
use crate::ops::{Attention, AttentionShape, LogScaling, RelativeBias};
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

/// Entries that a query cannot see get a weight of exactly zero, and the span starts on a multiple
/// of 16. So every sum has the same terms in the same order, whatever the chunk.
fn attend(op: &Attention, task: Task, queries: &Rows, bias: Option<RelativeBias>) {
    let Task { sequence, kv_head, first_row, first_position, mut out } = task;
    let AttentionShape { heads, kv_heads, head_dim, scale, .. } = op.shape;
    let (group, tokens) = (heads / kv_heads, out.rows());
    let span = visible(op.shape, first_position).start / PANEL * PANEL..first_position + tokens;
    let own_heads =
        |token| queries[first_row + token].chunks(head_dim).skip(kv_head * group).take(group);
    let queries: Vec<&[f32]> = (0..tokens).flat_map(own_heads).collect();

    let mut scores = Scratch::zeros(queries.len(), span.len().next_multiple_of(PANEL));
    sequence.kv(op.keys).scores(kv_head, span.clone(), &queries, &mut scores.tile());
    let mut totals = Vec::with_capacity(queries.len());
    for (query, scores) in scores.iter_mut().enumerate() {
        let (token, head) = (query / group, kv_head * group + query % group);
        let visible = visible(op.shape, first_position + token);
        let seen = visible.start - span.start..visible.end - span.start;
        vector::scale(&mut scores[seen.clone()], scale);
        if let Some(bias) = bias {
            add_bias(bias, first_row + token, head, visible.end, &mut scores[seen.clone()]);
        }
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
        totals.push(vector::exponentiate(scores, vector::max(scores)));
    }

    let mut sums = Scratch::zeros(queries.len(), head_dim.next_multiple_of(PANEL));
    let weights: Vec<&[f32]> = scores.iter().collect();
    sequence.kv(op.values).weighted_sum(kv_head, span, &weights, &mut sums.tile());
    for (query, (sum, total)) in sums.iter_mut().zip(totals).enumerate() {
        vector::scale(sum, 1.0 / total);
        out.row(query / group)[query % group * head_dim..][..head_dim]
            .copy_from_slice(&sum[..head_dim]);
    }
}

/// `scores` end at the query's own token, which is the last of `tokens`.
fn add_bias(bias: RelativeBias, row: usize, head: usize, tokens: usize, scores: &mut [f32]) {
    let (profiles, near) = (bias.profiles.chunks(bias.extent), bias.extent.min(scores.len()));
    let weights = &bias.profile_weights.0[row][head * profiles.len()..];
    let mut by_distance = vec![0.0; near];
    for (profile, &weight) in profiles.zip(weights) {
        vector::add_scaled(&mut by_distance, weight, &profile[..near]);
    }
    scores.iter_mut().rev().zip(by_distance).for_each(|(score, bias)| *score += bias);
    if let Some(LogScaling { floor, rate }) = bias.log_scaling {
        let excess = (tokens as f64 / floor).max(1.0);
        vector::scale(scores, (1.0 + rate * excess.ln()) as f32);
    }
}
