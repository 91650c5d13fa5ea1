//! Sharing attention between threads: by queries where there are enough of them, and else by runs
//! of entries too, as in flash decoding. The runs are folded in the same order either way.

use std::cell::RefCell;
use std::ops::Range;

use coli_kernels::simd::Tile;
use coli_kernels::{Rows, ThreadPool};
use smallvec::SmallVec;

use super::online_softmax::OnlineSoftmax;

/// A short list that needs no allocation.
pub(super) type Few<T> = SmallVec<[T; 128]>;

thread_local! {
    /// The weighed runs of one wave. Keeping them spares the calling thread from zeroing them.
    static WAVE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Queries that share a pass over the same entries.
pub(super) trait Queries: Send + Sync {
    fn runs(&self) -> usize;

    fn sink(&self, query: usize) -> Option<f32>;

    /// Calls `take` for each of `runs`, with every query's softmax and weighted sum of that run.
    fn weigh(&self, runs: Range<usize>, take: impl FnMut(&[OnlineSoftmax], &Rows));
}

pub(super) struct Task<'a, Q> {
    pub queries: Q,
    /// Zeros, with the queries' values side by side and row after row.
    pub out: Tile<'a, f32>,
}

impl<Q: Queries> Task<'_, Q> {
    fn count(&self, width: usize) -> usize {
        self.out.rows() * self.out.cols() / width
    }

    fn start(&self, width: usize) -> impl Iterator<Item = OnlineSoftmax> {
        (0..self.count(width)).map(|query| OnlineSoftmax::new(self.queries.sink(query)))
    }
}

/// So many runs are weighed before they are folded, which bounds their memory.
pub(super) fn runs_in_a_wave(threads: usize) -> usize {
    4 * threads.max(4)
}

/// Each query's values are `width` wide.
#[track_caller]
pub(super) fn attend<Q: Queries>(pool: &ThreadPool, width: usize, tasks: Vec<Task<Q>>) {
    let costs = tasks.iter().map(|task| task.queries.runs() * task.count(width));
    let (longest, total) = (costs.clone().max().unwrap_or(0), costs.sum::<usize>());
    let rounds = tasks.len().div_ceil(pool.threads());
    let unsplit = longest.max(rounds * total / tasks.len().max(1));
    // Splitting costs a second region and a copy of each run's sums, which is about an eighth.
    let is_even = 8 * unsplit * pool.threads() <= 9 * total;
    if is_even || tasks.iter().all(|task| task.queries.runs() <= 1) {
        pool.for_each(tasks, |task| attend_whole(width, task));
    } else {
        let mut wave = WAVE.take();
        attend_in_waves(pool, width, tasks, &mut wave);
        WAVE.set(wave);
    }
}

fn attend_whole<Q: Queries>(width: usize, task: Task<Q>) {
    let mut softmaxes: Few<_> = task.start(width).collect();
    let Task { queries, mut out } = task;
    let heads = out.cols() / width;
    queries.weigh(0..queries.runs(), |runs, sums| {
        for (query, softmax) in softmaxes.iter_mut().enumerate() {
            let out = &mut out.row(query / heads)[query % heads * width..][..width];
            softmax.fold(out, runs[query], &sums[query][..width]);
        }
    });
    for (query, softmax) in softmaxes.iter().enumerate() {
        softmax.finish(&mut out.row(query / heads)[query % heads * width..][..width]);
    }
}

struct Progress<'a, Q> {
    task: Task<'a, Q>,
    softmaxes: Vec<OnlineSoftmax>,
    /// The runs of the current wave.
    runs: Range<usize>,
}

#[track_caller]
fn attend_in_waves<Q: Queries>(
    pool: &ThreadPool,
    width: usize,
    tasks: Vec<Task<Q>>,
    wave: &mut Vec<f32>,
) {
    // A weighed run has, for each query, its sums and then its softmax.
    let record = width + OnlineSoftmax::VALUES;
    let stride = record * tasks.iter().map(|task| task.count(width)).max().unwrap_or(1);
    let mut left: usize = tasks.iter().map(|task| task.queries.runs()).sum();
    let mut tasks: Vec<_> = tasks
        .into_iter()
        .map(|task| Progress { softmaxes: task.start(width).collect(), task, runs: 0..0 })
        .collect();
    while left > 0 {
        let mut room = left.min(runs_in_a_wave(pool.threads()));
        left -= room;
        if wave.len() < room * stride {
            *wave = vec![0.0; room * stride];
        }
        for Progress { task, runs, .. } in &mut tasks {
            *runs = runs.end..task.queries.runs().min(runs.end + room);
            room -= runs.len();
        }
        let runs =
            tasks.iter().flat_map(|own| own.runs.clone().map(|run| (&own.task.queries, run)));
        pool.for_each(runs.zip(wave.chunks_mut(stride)), |((queries, run), out)| {
            queries.weigh(run..run + 1, |softmaxes, sums| {
                for ((out, sums), softmax) in out.chunks_mut(record).zip(sums.iter()).zip(softmaxes)
                {
                    out[..width].copy_from_slice(&sums[..width]);
                    out[width..].copy_from_slice(&softmax.to_values());
                }
            });
        });

        let mut rest = &wave[..];
        let folds = tasks.iter_mut().filter(|own| !own.runs.is_empty()).flat_map(|own| {
            let weighed;
            (weighed, rest) = rest.split_at(own.runs.len() * stride);
            let is_last = own.runs.end == own.task.queries.runs();
            let outs = own.task.out.skip_cols(0).split(1, width).into_iter();
            let queries = outs.zip(&mut own.softmaxes).enumerate();
            queries.map(move |(query, (out, softmax))| {
                (&weighed[query * record..], out.tile, softmax, is_last)
            })
        });
        pool.for_each(folds, |(weighed, mut out, softmax, is_last)| {
            for run in weighed.chunks(stride) {
                let of_run = OnlineSoftmax::from_values([run[width], run[width + 1]]);
                softmax.fold(out.row(0), of_run, &run[..width]);
            }
            if is_last {
                softmax.finish(out.row(0));
            }
        });
    }
}
