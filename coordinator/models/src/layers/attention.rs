//! Causal grouped-query attention over a sequence's logs. Prefill and decode are the same code.

use std::ops::Range;

use anyhow::{Result, ensure};
use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::Tile;
use coli_kernels::{Rows, Scratch, vector};

use crate::model::{Batch, Compute, Scope};
use crate::state::{LogId, LogShape, Order, Sequence};

/// Queries that share one pass over a head's keys and values.
const QUERIES_PER_TASK: usize = 24;

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// A query sees this many tokens, itself included.
    pub window: Option<usize>,
    pub cache: Element,
}

/// The attention itself, between its projections.
pub struct Attention {
    shape: AttentionShape,
    keys: LogId,
    values: LogId,
}

/// Changes one query's scaled scores, given its row, its head and the first score's position.
pub type Adjust<'a> = &'a (dyn Fn(usize, usize, usize, &mut [f32]) + Sync);

/// Some consecutive tokens of one sequence, and the query heads of one key head.
struct Task<'a> {
    sequence: &'a Sequence,
    kv_head: usize,
    first_row: usize,
    first_position: usize,
    out: Tile<'a, f32>,
}

impl Attention {
    pub fn new(scope: &Scope, shape: AttentionShape) -> Result<Self> {
        let AttentionShape { heads, kv_heads, head_dim, window, cache, .. } = shape;
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads) && head_dim > 0 && window != Some(0),
            "config.json implies {heads} query heads over {kv_heads} key heads of width {head_dim}, which is impossible"
        );
        let log = |order| {
            scope.log(LogShape {
                window,
                element: cache,
                ..LogShape::new(order, kv_heads, head_dim)
            })
        };
        Ok(Self { shape, keys: log(Order::Keys), values: log(Order::Values) })
    }

    /// Appends the batch's keys and values, and returns each query's heads side by side.
    pub fn forward(
        &self,
        compute: Compute,
        batch: &mut Batch,
        [queries, keys, values]: [&Rows; 3],
        adjust: Option<Adjust>,
    ) -> Rows {
        for part in &mut batch.parts {
            for (log, entries) in [(self.keys, keys), (self.values, values)] {
                let log = part.sequence.log_mut(log);
                part.rows.clone().for_each(|row| log.push(&entries[row]));
            }
        }
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.shape;
        let (group_width, tokens) =
            (heads / kv_heads * head_dim, QUERIES_PER_TASK.div_ceil(heads / kv_heads));
        let mut output = Rows::zeros(queries.len(), heads * head_dim);
        let (mut rest, mut tasks) = (output.tile(), Vec::new());
        for part in &batch.parts {
            for (token, col, out) in rest.take_rows(part.rows.len()).split(tokens, group_width) {
                let first_row = part.rows.start + token;
                let first_position = batch.positions[first_row];
                tasks.push(Task {
                    sequence: part.sequence,
                    kv_head: col / group_width,
                    first_row,
                    first_position,
                    out,
                });
            }
        }
        // A thread then stays with one head, whose keys and values are in its cache.
        tasks.sort_by_key(|task| task.kv_head);
        compute.thread_pool.for_each(tasks, |task| self.attend(task, queries, adjust));
        output
    }

    fn visible(&self, position: usize) -> Range<usize> {
        self.shape.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// Entries that a query cannot see get a weight of exactly zero, and the span starts on a
    /// multiple of 16. So every sum has the same terms in the same order, whatever the chunk.
    fn attend(&self, mut task: Task, queries: &Rows, adjust: Option<Adjust>) {
        let AttentionShape { heads, kv_heads, head_dim, scale, .. } = self.shape;
        let (group, tokens) = (heads / kv_heads, task.out.rows());
        let span =
            self.visible(task.first_position).start / PANEL * PANEL..task.first_position + tokens;
        let own_heads = |token| {
            queries[task.first_row + token].chunks(head_dim).skip(task.kv_head * group).take(group)
        };
        let queries: Vec<&[f32]> = (0..tokens).flat_map(own_heads).collect();

        let mut scores = Scratch::zeros(queries.len(), span.len().next_multiple_of(PANEL));
        task.sequence.log(self.keys).scores(
            task.kv_head,
            span.clone(),
            &queries,
            &mut scores.tile(),
        );
        let mut totals = Vec::with_capacity(queries.len());
        for (query, scores) in scores.iter_mut().enumerate() {
            let (token, head) = (query / group, task.kv_head * group + query % group);
            let visible = self.visible(task.first_position + token);
            let seen = visible.start - span.start..visible.end - span.start;
            vector::scale(&mut scores[seen.clone()], scale);
            if let Some(adjust) = adjust {
                adjust(task.first_row + token, head, visible.start, &mut scores[seen.clone()]);
            }
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
            totals.push(vector::exponentiate(scores, vector::max(scores)));
        }

        let mut mixed = Scratch::zeros(queries.len(), head_dim.next_multiple_of(PANEL));
        let weights: Vec<&[f32]> = scores.iter().collect();
        task.sequence.log(self.values).mix(task.kv_head, span, &weights, &mut mixed.tile());
        for (query, (mixed, total)) in mixed.iter_mut().zip(totals).enumerate() {
            vector::scale(mixed, 1.0 / total);
            task.out.row(query / group)[query % group * head_dim..][..head_dim]
                .copy_from_slice(&mixed[..head_dim]);
        }
    }
}
