//! An indexer's scores, and the choice of the best keys.

use std::ops::Range;

use coli_kernels::format::PANEL;
use coli_kernels::{Rows, Scratch, top_k, vector};

use super::Cpu;
use super::runs::Few;
use crate::batch::Batch;
use crate::kv_cache::KvCache;
use crate::ops::{Blocks, Candidates, Selection, TopK};

/// The scores of this many keys, for all heads, stay in the L2 cache.
const MOST_KEYS_PER_TASK: usize = 512;
/// The scores of so many rows for each thread exist at a time.
pub(super) const ROWS_PER_THREAD: usize = 4;

pub(super) fn run(
    cpu: &Cpu,
    op: &TopK,
    candidates: Candidates,
    batch: &Batch,
    queries: &Rows,
    head_weights: Option<&Rows>,
) -> Selection {
    let visible = |row: usize| (batch.positions[row] + 1) / op.group;
    let (sequences, threads) = (batch.sequences(), cpu.threads.threads());
    let room = |row| (visible(row) > op.budget).then(|| Vec::with_capacity(op.budget));
    let mut rows: Vec<_> = (0..batch.tokens.len()).map(room).collect();
    let mut nominees = vec![None; rows.len()];
    let crowded = rows.iter_mut().zip(&mut nominees).enumerate();
    let crowded = crowded.filter_map(|(row, (list, own))| Some((row, (list.as_mut()?, own))));
    for band in crowded.collect::<Vec<_>>().chunks_mut(ROWS_PER_THREAD * threads) {
        let counts: Vec<_> = band.iter().map(|&(row, _)| (row, visible(row))).collect();
        let longest = counts.iter().map(|&(_, count)| count).max().unwrap_or(0);
        let mut scores = Rows::zeros_on(&cpu.threads, band.len(), longest);
        let share = (band.len() * longest).div_ceil(4 * threads).next_multiple_of(PANEL);
        let step = share.clamp(PANEL, MOST_KEYS_PER_TASK);
        let tasks = counts.iter().zip(scores.iter_mut()).flat_map(|(&(row, count), scores)| {
            scores[..count].chunks_mut(step).enumerate().map(move |(at, own)| (row, at * step, own))
        });
        cpu.threads.for_each(tasks, |(row, first, scores)| {
            let weights = head_weights.map(|all| &all[row]);
            let score = |first, scores: &mut [f32]| {
                score(sequences[row].kv(op.keys), first, &queries[row], weights, scores);
            };
            match candidates.of_row(row) {
                Some((size, blocks)) => score_blocks(size, blocks, first, scores, score),
                None => score(first, scores),
            }
        });
        cpu.threads.for_each(band.iter_mut().zip(scores.iter()), |((row, (chosen, own)), all)| {
            let scores = &all[..visible(*row)];
            top_k::for_each(scores, op.budget, |key| chosen.push(key as u32));
            **own = candidates.to_nominate().and_then(|blocks| nominate(scores, blocks));
        });
    }
    candidates.nominate(Selection { rows: nominees, ..Selection::default() });
    Selection { rows, group: op.group, drops_tail: op.drops_tail, ..Selection::default() }
}

/// Adds the scores of the keys from `first` on.
fn score(
    keys: &KvCache,
    first: usize,
    query: &[f32],
    head_weights: Option<&[f32]>,
    scores: &mut [f32],
) {
    let (heads, count) = (Few::from_iter(query.chunks(keys.shape().width)), scores.len());
    let mut dots = Scratch::zeros(heads.len(), count.next_multiple_of(PANEL));
    keys.scores(0, first..first + count, &heads, &mut dots.tile());
    for (head, dots) in dots.iter().enumerate() {
        let weight = head_weights.map_or(1.0, |weights| weights[head]);
        vector::combine(scores, &dots[..count], |score, dot| score + weight * dot.max(0.0));
    }
    vector::flush_all(scores);
}

/// Scores the keys from `first` on that lie in `blocks` of `size`, and gives the others the least
/// score. Only the panels that a block touches are computed.
fn score_blocks(
    size: usize,
    blocks: &[u32],
    first: usize,
    scores: &mut [f32],
    score: impl Fn(usize, &mut [f32]),
) {
    let end = first + scores.len();
    let before = blocks.partition_point(|&block| (block as usize + 1) * size <= first);
    let starts = blocks[before..].iter().map(|&block| block as usize * size);
    let own = |start: usize| start.max(first) - first..(start + size).min(end) - first;
    let kept: Few<Range<usize>> = starts.take_while(|&start| start < end).map(own).collect();
    for near in kept.chunk_by(|a, b| b.start / PANEL <= a.end.div_ceil(PANEL)) {
        let (from, to) = (near[0].start / PANEL * PANEL, near[near.len() - 1].end);
        score(first + from, &mut scores[from..to]);
    }
    let mut done = 0;
    for keys in kept {
        scores[done..keys.start].fill(f32::MIN);
        done = keys.end;
    }
    scores[done..].fill(f32::MIN);
}

/// The blocks with the best keys, unless all fit.
fn nominate(scores: &[f32], blocks: Blocks) -> Option<Vec<u32>> {
    blocks.leave_out_some(scores.len()).then_some(())?;
    let peak = |block: &[f32]| block.iter().copied().max_by(f32::total_cmp);
    let mut peaks: Vec<f32> = scores.chunks(blocks.size).filter_map(peak).collect();
    *peaks.last_mut()? = f32::INFINITY;
    let mut chosen = Vec::new();
    top_k::for_each(&peaks, blocks.count, |block| chosen.push(block as u32));
    Some(chosen)
}
