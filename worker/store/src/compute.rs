//! The arithmetic of experts that are in RAM.

use coli_checkpoint::expert::Expert;
use coli_kernels::simd::{Tile, TilePart};
use coli_kernels::{Activations, Load, Matrix, Precision, Product, Rows, ThreadPool, vector};

use crate::interface::{ExpertOutputs, Values};

/// The projections, in the order of an expert's biases.
const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// With up to this many rows to an expert, each task of the down projection rounds its own.
const MOST_ROWS_ROUNDED_IN_TASKS: usize = 2;

/// What the down projection multiplies.
enum Inner {
    Plain { rows: Rows, exact: bool },
    Rounded(Activations),
}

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
    let inner = activate(thread_pool, input, &jobs);
    let inner = match inner.len() <= MOST_ROWS_ROUNDED_IN_TASKS * jobs.len() {
        true => Inner::Plain { rows: inner, exact },
        false => {
            let form = first.expert.down.format().input_form(exact);
            Inner::Rounded(Activations::new(thread_pool, &{ inner }, form))
        }
    };
    let width = outputs.width();
    match &mut outputs.values {
        Values::F32(values) => {
            project(thread_pool, &inner, &jobs, Tile::new(values, width), vector::flush_into)
        }
        Values::Bf16(values) => {
            project(thread_pool, &inner, &jobs, Tile::new(values, width), vector::round_to_bf16)
        }
    }
}

/// `activation(gate x, up x)` for each job's rows, one job after another.
fn activate(thread_pool: &ThreadPool, input: &Activations, jobs: &[Job]) -> Rows {
    let pairs = jobs.iter().map(|job| job.rows.len()).sum();
    let Expert { gate, activation, .. } = jobs[0].expert;
    let multiply = |job: &Job, projection, matrix: Matrix, part: &TilePart<f32>| {
        let tokens = job.rows[part.first_row..][..part.tile.rows()].iter();
        let mut sums = matrix.sums(input, tokens.map(|&row| row as usize));
        job.add_bias(projection, part.first_col, &mut Tile::new(&mut sums, matrix.rows()));
        sums
    };
    let mut inner = Rows::zeros_on(thread_pool, pairs, gate.rows());
    let gates = products(jobs, inner.tile(), GATE);
    let load = Load::of(jobs.iter().map(|job| (gate.bytes().len(), job.rows.len())));
    if thread_pool.nodes() > 1 && load.is_decode() {
        // Memory is the limit, and the same rows of the two matrices may lie on different nodes.
        let mut ups = Rows::zeros_on(thread_pool, pairs, gate.rows());
        let both = gates.chain(products(jobs, ups.tile(), UP));
        Matrix::for_each_part(thread_pool, both, |(job, projection), matrix, mut part| {
            let sums = multiply(job, projection, matrix, &part);
            part.tile.copy_from(&sums);
        });
        inner.update(thread_pool, |row, gate| activation.apply(gate, &ups[row]));
        return inner;
    }
    Matrix::for_each_part(thread_pool, gates, |(job, _), matrix, mut part| {
        let mut gate = multiply(job, GATE, matrix, &part);
        let up = multiply(job, UP, job.expert.up.slice(part.first_col, matrix.rows()), &part);
        activation.apply(&mut gate, &up);
        part.tile.copy_from(&gate);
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
    inner: &Inner,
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
        let tokens = token..token + out.rows();
        let mut sums = match inner {
            Inner::Plain { rows, exact } => down.sums_of(tokens.map(|row| &rows[row]), *exact),
            Inner::Rounded(rounded) => down.sums(rounded, tokens),
        };
        job.add_bias(DOWN, part.first_col, &mut Tile::new(&mut sums, down.rows()));
        for (token, sums) in sums.chunks_exact(down.rows()).enumerate() {
            store(sums, out.row(token));
        }
    });
}
