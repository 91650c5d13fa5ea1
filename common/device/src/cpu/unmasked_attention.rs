//! Attention in which every query sees every key, as the patches of an image do.
//!
//! One SIMD lane is one query. A head of any width then wastes no lane, and the online softmax
//! adds nothing across lanes.

use std::array::from_fn;

use coli_kernels::cpu::vectorised;
use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::{Kernel, Lanes, Tile, TilePart};
use coli_kernels::vector::{exp, flush};
use coli_kernels::{Rows, Scratch, ThreadPool};

use super::runs::Few;
use crate::kv_run::KvRun;

/// The queries of one task. They fill the widest kernel's tile, and their scores fit the L1 cache.
const QUERIES: usize = 4 * PANEL;

/// A number for each query of a task.
type PerQuery = [f32; QUERIES];

pub(super) fn run(threads: &ThreadPool, queries: &Rows, runs: &[KvRun]) -> Rows {
    let mut output = Rows::zeros_on(threads, queries.len(), queries.width());
    let mut parts = output.tile().split(QUERIES, runs[0].head_dim());
    // A thread then stays with one head, whose keys and values are in its cache.
    parts.sort_by_key(|part| part.first_col);
    threads.for_each(parts, |part| attend(queries, runs, part));
    output
}

fn attend(all: &Rows, runs: &[KvRun], part: TilePart<f32>) {
    let TilePart { first_row, first_col, tile: mut out } = part;
    let (head_dim, scale) = (out.cols(), runs[0].scale());
    let [mut queries, mut sums] = [(); 2].map(|()| Scratch::zeros(head_dim, QUERIES));
    for query in 0..out.rows() {
        for (lanes, value) in queries.iter_mut().zip(&all[first_row + query][first_col..]) {
            lanes[query] = flush(value * scale);
        }
    }
    let mut scores = Scratch::zeros(KvRun::ENTRIES, QUERIES);
    let mut softmax = Softmax { peaks: [f32::MIN; QUERIES], totals: [0.0; QUERIES] };
    for run in runs {
        let (keys, values) = run.heads[first_col / head_dim].split_at(run.entries * head_dim);
        let scores = &mut scores.values_mut()[..run.entries * QUERIES];
        scores.fill(0.0);
        accumulate(keys, queries.values(), scores);
        softmax.weigh(scores.as_chunks_mut().0, sums.values_mut().as_chunks_mut().0);
        accumulate(values, scores, sums.values_mut());
    }
    for query in 0..out.rows() {
        let factor = 1.0 / softmax.totals[query];
        for (out, lanes) in out.row(query).iter_mut().zip(sums.iter()) {
            *out = flush(lanes[query] * factor);
        }
    }
}

/// Adds the product of `matrix` and `right` to `out`. The rows of those two have a lane for each query.
fn accumulate(matrix: &[f32], right: &[f32], out: &mut [f32]) {
    let lanes = Lanes {
        element: Element::F32,
        bytes: bytemuck::cast_slice(right),
        depth: right.len() / QUERIES,
        groups: QUERIES / PANEL,
        depth_stride: size_of::<PerQuery>(),
        group_stride: size_of::<[f32; PANEL]>(),
        prefetch: 0,
    };
    let mut rows = Few::new();
    rows.extend(matrix.chunks(lanes.depth));
    Kernel::selected().accumulate(&lanes, &rows, 0, &mut Tile::new(out, QUERIES));
}

/// Each query's highest score so far, and the sum of its weights where that score weighs 1.
struct Softmax {
    peaks: PerQuery,
    totals: PerQuery,
}

impl Softmax {
    /// Replaces a run's scores by their weights, and brings the earlier `sums` to the same scale.
    fn weigh(&mut self, scores: &mut [PerQuery], sums: &mut [PerQuery]) {
        vectorised(
            #[inline(always)]
            || {
                let mut peaks = self.peaks;
                for scores in &*scores {
                    for (peak, &score) in peaks.iter_mut().zip(scores) {
                        *peak = if score > *peak { score } else { *peak };
                    }
                }
                let mut totals = [0.0; QUERIES];
                for scores in scores {
                    for lane in 0..QUERIES {
                        scores[lane] = flush(exp(scores[lane] - peaks[lane]));
                        totals[lane] += scores[lane];
                    }
                }
                let factors: PerQuery = from_fn(
                    #[inline(always)]
                    |lane| flush(exp(self.peaks[lane] - peaks[lane])),
                );
                for sums in sums {
                    for (sum, factor) in sums.iter_mut().zip(&factors) {
                        *sum = flush(*sum * factor);
                    }
                }
                for lane in 0..QUERIES {
                    self.totals[lane] = self.totals[lane].mul_add(factors[lane], totals[lane]);
                }
                self.peaks = peaks;
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::random;
    use super::*;

    #[test]
    fn it_follows_f64_with_the_same_bits_for_any_threads_and_bands() {
        let (heads, head_dim, entries, count) = (2, 72, 300, 70);
        let [mut queries, keys, values] = [(1, count), (2, entries), (3, entries)]
            .map(|(seed, rows)| random(seed, rows, heads * head_dim));
        queries.values_mut().iter_mut().for_each(|value| *value *= 12.0);
        let [one, three] = [1, 3].map(ThreadPool::new);
        let found = run(&one, &queries, &KvRun::all(&one, heads, &keys, &values));

        let runs = KvRun::all(&three, heads, &keys, &values);
        let mut banded = run(&three, &queries.select(0..5), &runs);
        banded.append(run(&three, &queries.select(5..count), &runs));
        assert_eq!(found, banded);

        for (query, head) in (0..count * heads).map(|index| (index / heads, index % heads)) {
            let dims = head * head_dim..(head + 1) * head_dim;
            let weight = |key: &[f32]| {
                let term = |dim: usize| f64::from(queries[query][dim]) * f64::from(key[dim]);
                (dims.clone().map(term).sum::<f64>() / (head_dim as f64).sqrt()).exp()
            };
            let weights: Vec<f64> = keys.iter().map(weight).collect();
            let total: f64 = weights.iter().sum();
            for dim in dims.clone() {
                let terms = weights.iter().zip(values.iter());
                let sum: f64 = terms.map(|(weight, value)| weight * f64::from(value[dim])).sum();
                assert!((f64::from(found[query][dim]) - sum / total).abs() < 1e-5);
            }
        }
    }
}
