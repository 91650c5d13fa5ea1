//! The arithmetic of experts that are in RAM.

use coli_checkpoint::expert::Expert;
use coli_kernels::simd::{Kernel, Tile, TilePart};
use coli_kernels::{
    Activations, Load, Matrix, Precision, Product, Rows, Scratch, ThreadPool, vector,
};

use crate::interface::{ExpertOutputs, Values};

/// The projections, in the order of an expert's biases.
const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// One expert's part of a call.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub expert: Expert<'a>,
    /// The rows of the input that were routed to the expert.
    pub rows: &'a [u32],
    /// The output row for the first of them.
    pub first_output: usize,
}

impl Job<'_> {
    /// Adds any bias of a projection to the sums of its rows from `first` on.
    fn add_bias(&self, projection: usize, first: usize, sums: &mut Tile<f32>) {
        let Some(biases) = self.expert.biases else { return };
        let bias = &biases[projection][first..][..sums.cols()];
        for token in 0..sums.rows() {
            vector::combine(
                sums.row(token),
                bias,
                #[inline(always)]
                |sum, bias| vector::flush(sum + f32::from_le_bytes(bias)),
            );
        }
    }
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
    let matrices = [first.expert.gate, first.expert.up, first.expert.down];
    let expert_bytes: usize = matrices.iter().map(|matrix| matrix.bytes().len()).sum();
    let _throttled = thread_pool.throttle(jobs.len() * expert_bytes);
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
    let (kernel, Expert { gate, activation, .. }) = (Kernel::selected(), jobs[0].expert);
    let multiply = |job: &Job, matrix: Matrix, token: usize, out: &mut Tile<f32>| {
        let tokens = job.rows[token..][..out.rows()].iter().map(|&row| row as usize);
        matrix.matmul(kernel, input, tokens, out);
    };
    let mut inner = Rows::zeros_on(thread_pool, pairs, gate.rows());
    let gates = products(jobs, inner.tile(), GATE);
    let load = Load::of(jobs.iter().map(|job| (gate.bytes().len(), job.rows.len())));
    if thread_pool.nodes() > 1 && load.is_decode() {
        // Memory is the limit, and the same rows of the two matrices may lie on different nodes.
        let mut ups = Rows::zeros_on(thread_pool, pairs, gate.rows());
        let both = gates.chain(products(jobs, ups.tile(), UP));
        Matrix::for_each_part(thread_pool, both, |(job, projection), matrix, mut part| {
            multiply(job, matrix, part.first_row, &mut part.tile);
            job.add_bias(projection, part.first_col, &mut part.tile);
        });
        inner.update(thread_pool, |row, gate| activation.apply(gate, &ups[row]));
        return inner;
    }
    Matrix::for_each_part(thread_pool, gates, |(job, _), matrix, part| {
        let TilePart { first_row: token, first_col: row, tile: mut gate } = part;
        let mut up = Scratch::zeros(gate.rows(), gate.cols());
        multiply(job, matrix, token, &mut gate);
        multiply(job, job.expert.up.slice(row, gate.cols()), token, &mut up.tile());
        job.add_bias(GATE, row, &mut gate);
        job.add_bias(UP, row, &mut up.tile());
        for (token, up) in up.iter().enumerate() {
            activation.apply(gate.row(token), up);
        }
    });
    inner
}

/// Each job's gate or up matrix, with the job's rows of `out`.
fn products<'a>(
    jobs: &'a [Job<'a>],
    mut out: Tile<'a, f32>,
    projection: usize,
) -> impl Iterator<Item = Product<'a, (&'a Job<'a>, usize), f32>> {
    jobs.iter().map(move |job| Product {
        key: (job, projection),
        matrix: [job.expert.gate, job.expert.up][projection],
        out: out.take_rows(job.rows.len()),
    })
}

/// The down projection; `store` rounds each piece into the output.
fn project<T: Send>(
    thread_pool: &ThreadPool,
    inner: &Activations,
    jobs: &[Job],
    mut rest: Tile<T>,
    store: impl Fn(&[f32], &mut [T]) + Sync,
) {
    let (mut next_output, mut next_inner) = (0, 0);
    let products = jobs.iter().map(|job| {
        rest.take_rows(job.first_output - next_output);
        let (out, first_inner) = (rest.take_rows(job.rows.len()), next_inner);
        next_output = job.first_output + job.rows.len();
        next_inner += job.rows.len();
        Product { key: (job, first_inner), matrix: job.expert.down, out }
    });
    Matrix::for_each_part(thread_pool, products, |(job, first_inner), down, part| {
        let (token, mut out) = (first_inner + part.first_row, part.tile);
        let mut sums = Scratch::zeros(out.rows(), out.cols());
        down.matmul(Kernel::selected(), inner, token..token + out.rows(), &mut sums.tile());
        job.add_bias(DOWN, part.first_col, &mut sums.tile());
        for (token, sums) in sums.iter().enumerate() {
            store(sums, out.row(token));
        }
    });
}
