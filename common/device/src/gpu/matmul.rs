//! Recording matmuls, whose weights lie in a bank or pass through the transit bank.

use coli_kernels::Matrix;
use coli_kernels::format::{Format, PANEL, Packing};

use super::card::{Card, Recording, Table};
use super::codes::words;
use super::kernel::{Kernel, Matmul};
use super::memory::{Block, TRANSIT};
use super::schedule::{Access, Job};

/// With more tokens than this, arithmetic is the limit and not memory.
pub const GEMV_TOKENS: usize = 8;
/// The rows, and the tokens, that a GEMM's workgroup takes.
const TILE: usize = 64;

/// Panels in a bank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panels {
    pub bank: usize,
    pub address: usize,
    pub rows: usize,
}

/// Rows in the scratch buffer.
#[derive(Clone, Copy)]
pub struct Strided {
    pub address: usize,
    pub stride: usize,
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matmul: Matmul,
    pub weights: Panels,
    pub cols: usize,
    pub input: Strided,
    pub tokens: usize,
    /// The input's row for each token, unless they are its first rows.
    pub listed: Option<&'a [u32]>,
    pub out: Strided,
    pub flushes: bool,
}

impl<'a> Product<'a> {
    /// The part that starts at the matrix's row `first`, and whose panels are these.
    pub fn part(self, first: usize, weights: Panels) -> Self {
        Self { weights, out: Strided { address: self.out.address + first, ..self.out }, ..self }
    }

    fn work(&self) -> usize {
        self.weights.rows * self.cols * self.tokens
    }

    /// Cuts the tokens so that no part has too much work or too long a list.
    fn cut(self, work_limit: usize, arg_limit: usize) -> impl Iterator<Item = Product<'a>> {
        let most = (work_limit / (self.weights.rows * self.cols) / TILE * TILE).max(TILE);
        let most = if self.listed.is_some() { most.min(arg_limit / 2) } else { most };
        (0..self.tokens).step_by(most).map(move |first| {
            let tokens = most.min(self.tokens - first);
            let listed = self.listed.map(|rows| &rows[first..][..tokens]);
            // Consecutive rows need no list.
            let is_run = listed.is_none_or(|rows| rows.is_sorted_by(|a, b| a + 1 == *b));
            let skipped = if is_run { listed.map_or(first, |rows| rows[0] as usize) } else { 0 };
            Product {
                input: Strided {
                    address: self.input.address + skipped * self.input.stride,
                    ..self.input
                },
                out: Strided { address: self.out.address + first * self.out.stride, ..self.out },
                listed: listed.filter(|_| !is_run),
                tokens,
                ..self
            }
        })
    }

    fn kernel(&self) -> Kernel {
        if self.tokens <= GEMV_TOKENS {
            Kernel::Gemv(self.matmul)
        } else {
            Kernel::Gemm(self.matmul)
        }
    }

    fn job(&self, table: usize) -> Job {
        let Self { matmul, weights, cols, input, tokens, listed, out, flushes } = *self;
        let groups = match self.kernel() {
            Kernel::Gemv(_) => weights.rows.div_ceil(PANEL) * tokens,
            _ => weights.rows.div_ceil(TILE) * tokens.div_ceil(TILE),
        };
        let flags = table << 2 | usize::from(listed.is_some()) << 1 | usize::from(flushes);
        let own = words![
            weights.address,
            matmul.format.panel_bytes(cols) / 4,
            weights.rows,
            cols,
            input.address,
            input.stride,
            tokens,
            out.address,
            out.stride,
            0,
            0,
            0,
            flags
        ];
        Job { groups, args: [&own, listed.unwrap_or_default()].concat() }
    }
}

/// Where a job has the addresses of its weights, input and output, and their steps between repeats.
const ADDRESSES: [usize; 3] = [0, 4, 7];
const STEPS: [usize; 3] = [9, 10, 11];

/// Makes `next` one more repeat of `job`, if it has the same shape and follows at the same distances.
fn repeat(job: &mut Job, next: &Job) -> bool {
    let varies = |index: &usize| ADDRESSES.contains(index) || STEPS.contains(index);
    let mut fixed = (0..next.args.len()).filter(|index| !varies(index));
    if job.args.len() != next.args.len() || fixed.any(|index| job.args[index] != next.args[index]) {
        return false;
    }
    let repeats = (job.groups / next.groups) as u32;
    let distances = ADDRESSES.map(|index| next.args[index].wrapping_sub(job.args[index]));
    if repeats == 1 {
        STEPS.into_iter().zip(distances).for_each(|(index, distance)| job.args[index] = distance);
    } else if distances != STEPS.map(|index| job.args[index].wrapping_mul(repeats)) {
        return false;
    }
    job.groups += next.groups;
    true
}

impl Recording<'_> {
    /// Records products, with a dispatch for each kernel and bank.
    pub fn multiply(&mut self, products: &[Product], access: Access) {
        let (work_limit, arg_limit) = (self.card.work_limit, self.arg_limit());
        let mut rest: Vec<_> =
            products.iter().flat_map(|product| product.cut(work_limit, arg_limit)).collect();
        while let Some(&first) = rest.first() {
            let (kernel, bank, mut work) = (first.kernel(), first.weights.bank, 0);
            let grid = match first.matmul.format {
                Format::Planar(planar) => match planar.layout().codes {
                    Packing::Grid(grid) => Some(grid.points),
                    Packing::Planes { .. } => None,
                },
                _ => None,
            };
            let grid = grid
                .map(|points| self.table(Table::Grid(points.as_ptr().addr()), || points.to_vec()));
            let mut jobs: Vec<Job> = Vec::new();
            rest.retain(|product| {
                let fits = jobs.is_empty() || work + product.work() <= work_limit;
                let joins = fits && (product.kernel(), product.weights.bank) == (kernel, bank);
                if joins {
                    work += product.work();
                    let job = product.job(grid.as_ref().map_or(0, |grid| grid.address));
                    if !jobs.last_mut().is_some_and(|last| repeat(last, &job)) {
                        jobs.push(job);
                    }
                }
                !joins
            });
            let reads: Vec<&Block> =
                access.reads.iter().copied().chain(grid.iter().map(|grid| &*grid.block)).collect();
            self.dispatch(kernel, Some(bank), jobs, work, Access { reads: &reads, ..access });
        }
    }
}

impl Card {
    /// Multiplies by matrices that are in RAM, as many rows at a time as a parcel takes. The
    /// products' own weights are disregarded.
    pub fn stream(&self, products: &[(Matrix, Product)], access: Access) {
        let (mut rest, mut first_row) = (products, 0);
        while !rest.is_empty() && self.driver.failure().is_none() {
            let (mut parcel, mut parts) = (self.parcel(), Vec::new());
            while let Some(&(matrix, product)) = rest.first() {
                let fitting = parcel.room() / matrix.format().panel_bytes(matrix.cols()) * PANEL;
                let rows = fitting.min(matrix.rows() - first_row);
                if rows == 0 {
                    break;
                }
                let address = parcel.push(matrix.slice(first_row, rows).bytes());
                parts.push(product.part(first_row, Panels { bank: TRANSIT, address, rows }));
                first_row += rows;
                if first_row == matrix.rows() {
                    (rest, first_row) = (&rest[1..], 0);
                }
            }
            if parts.is_empty() {
                return self.driver.fail("a matrix is too wide for its memory");
            }
            let mut recording = self.record();
            let transit = recording.transit.clone();
            recording.deliver(parcel, TRANSIT, 0, &[&transit]);
            recording.multiply(
                &parts,
                Access { reads: &[access.reads, &[&transit]].concat(), ..access },
            );
            recording.submit();
        }
    }
}
