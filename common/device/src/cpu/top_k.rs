//! An indexer's scores, and the choice of the best keys.

use coli_kernels::format::PANEL;
use coli_kernels::{Rows, vector};

use super::Cpu;
use crate::batch::Batch;
use crate::kv_cache::KvCache;
use crate::ops::{Selection, TopK};

/// The scores of this many keys, for all heads, stay in the L2 cache.
const KEYS_PER_TASK: usize = 512;

pub(super) fn run(
    cpu: &Cpu,
    op: &TopK,
    batch: &Batch,
    queries: &Rows,
    head_weights: Option<&Rows>,
) -> Selection {
    let visible = |row: usize| (batch.positions[row] + 1) / op.group;
    let (sequences, mut rows) = (batch.sequences(), vec![None; batch.tokens.len()]);
    let crowded = rows.iter_mut().enumerate().filter(|&(row, _)| visible(row) > op.budget);
    cpu.across_or_within(crowded.collect(), |(row, chosen)| {
        let (keys, weights) = (sequences[row].kv(op.keys), head_weights.map(|all| &all[row]));
        let best = vector::top_indices(
            &scores(cpu, keys, visible(row), &queries[row], weights),
            op.budget,
        );
        *chosen = Some(best.iter().map(|&key| key as u32).collect());
    });
    Selection { rows, group: op.group, drops_tail: op.drops_tail }
}

fn scores(
    cpu: &Cpu,
    keys: &KvCache,
    count: usize,
    query: &[f32],
    head_weights: Option<&[f32]>,
) -> Vec<f32> {
    let heads: Vec<_> = query.chunks(keys.shape().width).collect();
    let mut scores = vec![0.0; count];
    cpu.threads.for_each(scores.chunks_mut(KEYS_PER_TASK).enumerate(), |(task, scores)| {
        let (first, count) = (task * KEYS_PER_TASK, scores.len());
        let mut dots = Rows::zeros(heads.len(), count.next_multiple_of(PANEL));
        keys.scores(0, first..first + count, &heads, &mut dots.tile());
        for (head, dots) in dots.iter().enumerate() {
            let weight = head_weights.map_or(1.0, |weights| weights[head]);
            vector::combine(scores, &dots[..count], |score, dot| score + weight * dot.max(0.0));
        }
        vector::flush_all(scores);
    });
    scores
}
