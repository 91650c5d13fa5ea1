//! The arithmetic of experts that are in RAM.

use coli_checkpoint::expert::Expert;
use coli_kernels::simd::{Kernel, Tile, TilePart};
use coli_kernels::{Activations, Precision, Rows, Scratch, TaskShape, ThreadPool, vector};

use crate::interface::{ExpertOutputs, Values};

/// One expert's part of a call.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub expert: Expert<'a>,
    /// The rows of the input that were routed to the expert.
    pub rows: &'a [u32],
    /// The output row for the first of them.
    pub first_output: usize,
}

/// Runs any subset of one call's experts, in two parallel regions for all of them together.
pub fn compute(
    thread_pool: &ThreadPool,
    input: &Activations,
    jobs: &[Job],
    outputs: &mut ExpertOutputs,
) {
    let mut jobs = jobs.to_vec();
    jobs.sort_unstable_by_key(|job| (job.first_output, job.rows.len()));
    let Some(first) = jobs.first() else { return };
    let exact = input.form().precision == Precision::F32;
    let inner = Activations::new(
        thread_pool,
        &activate(thread_pool, input, &jobs),
        first.expert.down.format().input_form(exact),
    );
    let width = outputs.width();
    match &mut outputs.values {
        Values::F32(values) => {
            project(thread_pool, &inner, &jobs, Tile::new(values, width), |row, out| {
                out.copy_from_slice(row);
                vector::flush_all(out);
            })
        }
        Values::Bf16(values) => {
            project(thread_pool, &inner, &jobs, Tile::new(values, width), vector::round_to_bf16)
        }
    }
}

/// `activation(gate x, up x)` for each job's rows, one job after another.
fn activate(thread_pool: &ThreadPool, input: &Activations, jobs: &[Job]) -> Rows {
    let pairs = jobs.iter().map(|job| job.rows.len()).sum();
    let mut inner = Rows::zeros(pairs, jobs[0].expert.gate.rows());
    let TaskShape { tokens, rows } = jobs[0].expert.gate.task_shape(thread_pool, jobs.len(), input);
    let mut rest = inner.tile();
    let tasks = jobs.iter().flat_map(|job| {
        rest.take_rows(job.rows.len()).split(tokens, rows).into_iter().map(move |part| (job, part))
    });
    thread_pool.for_each(tasks, |(job, part)| {
        let TilePart { first_row: token, first_col: row, tile: mut gate } = part;
        let (kernel, expert, count) = (Kernel::selected(), job.expert, gate.cols());
        let tokens = job.rows[token..][..gate.rows()].iter().map(|&row| row as usize);
        let mut up = Scratch::zeros(gate.rows(), count);
        expert.gate.slice(row, count).matmul(kernel, input, tokens.clone(), &mut gate);
        expert.up.slice(row, count).matmul(kernel, input, tokens, &mut up.tile());
        for (token, up) in up.iter().enumerate() {
            expert.activation.apply(gate.row(token), up);
        }
    });
    inner
}

/// The down projection; `store` rounds each piece into the output.
fn project<T: Send>(
    thread_pool: &ThreadPool,
    inner: &Activations,
    jobs: &[Job],
    mut rest: Tile<T>,
    store: impl Fn(&[f32], &mut [T]) + Sync,
) {
    let TaskShape { tokens, rows } = jobs[0].expert.down.task_shape(thread_pool, jobs.len(), inner);
    let (mut next_output, mut next_inner) = (0, 0);
    let tasks = jobs.iter().flat_map(|job| {
        rest.take_rows(job.first_output - next_output);
        let (own, first_inner) = (rest.take_rows(job.rows.len()), next_inner);
        next_output = job.first_output + job.rows.len();
        next_inner += job.rows.len();
        own.split(tokens, rows).into_iter().map(move |part| (job, first_inner, part))
    });
    thread_pool.for_each(tasks, |(job, first_inner, part)| {
        let (token, row, mut out) = (first_inner + part.first_row, part.first_col, part.tile);
        let mut sums = Scratch::zeros(out.rows(), out.cols());
        let tokens = token..token + out.rows();
        job.expert.down.slice(row, out.cols()).matmul(
            Kernel::selected(),
            inner,
            tokens,
            &mut sums.tile(),
        );
        for (token, sums) in sums.iter().enumerate() {
            store(sums, out.row(token));
        }
    });
}
