//! Rows of the coordinator's dense matrices, kept in RAM and multiplied on request. A worker knows
//! them by number, shape and format alone.

pub mod fetch;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use coli_host::Buffer;
use coli_kernels::format::{Format, PANEL};
use coli_kernels::{Activations, Matrix, ThreadPool};
use coli_proto::{SliceBudget, wire};
use parking_lot::Mutex;

/// No layer multiplies more matrices at once.
const MAX_PRODUCTS: usize = 256;

pub struct Slices {
    budget: SliceBudget,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    key: String,
    by_matrix: HashMap<u32, Arc<Slice>>,
}

/// Whole panels of one matrix.
#[derive(Clone, PartialEq)]
struct Shape {
    format: Format,
    cols: usize,
    rows: Range<usize>,
}

struct Slice {
    shape: Shape,
    panels: Buffer,
}

impl Shape {
    fn bytes(&self) -> usize {
        self.format.matrix_bytes(self.rows.len(), self.cols)
    }

    /// Where some of its rows lie among its bytes.
    fn place(&self, rows: &Range<usize>) -> Range<usize> {
        let offset = |row: usize| self.format.matrix_bytes(row - self.rows.start, self.cols);
        offset(rows.start)..offset(rows.end)
    }
}

impl Slice {
    fn matrix(&self, rows: Range<usize>) -> Option<Matrix<'_>> {
        let Shape { format, cols, rows: own } = &self.shape;
        let is_held =
            own.start <= rows.start && rows.end <= own.end && rows.start.is_multiple_of(PANEL);
        (is_held && !rows.is_empty())
            .then(|| Matrix::new(*format, rows.len(), *cols, &self.panels[self.shape.place(&rows)]))
    }
}

impl Slices {
    pub fn new(budget: SliceBudget) -> Self {
        Self { budget, held: Mutex::default() }
    }

    /// The answer is empty if the matmul cannot be done, and the coordinator then does it itself.
    pub fn answer(&self, thread_pool: &ThreadPool, matmul: &wire::Matmul) -> wire::Products {
        let start = Instant::now();
        let data = self.multiply(thread_pool, matmul).unwrap_or_else(|error| {
            tracing::debug!("a dense matmul was declined: {error:#}");
            Vec::new()
        });
        wire::Products {
            id: matmul.id,
            data: data.into(),
            busy_nanos: start.elapsed().as_nanos() as u64,
        }
    }

    fn multiply(&self, thread_pool: &ThreadPool, matmul: &wire::Matmul) -> Result<Vec<u8>> {
        let wire::Matmul { inputs: wire_inputs, products, exact, .. } = matmul;
        ensure!(products.len().max(wire_inputs.len()) <= MAX_PRODUCTS, "it has too many products");
        let find = |product: &wire::Product| {
            let asked = product.slice?;
            Some((self.held.lock().by_matrix.get(&asked.matrix)?.clone(), asked.range()))
        };
        let slices = products.iter().map(find).collect::<Option<Vec<_>>>();
        let slices = slices.context("a matrix is not held")?;
        let matrices = slices.iter().map(|(slice, rows)| slice.matrix(rows.clone()));
        let matrices = matrices.collect::<Option<Vec<_>>>().context("some rows are not held")?;

        let mut bytes: usize = wire_inputs.iter().map(|input| input.len()).sum();
        let fits = |bytes: usize| bytes as u64 <= self.budget.matmul_bytes();
        ensure!(fits(bytes), "its input is too large");
        let mut inputs: Vec<Option<Activations>> = vec![None; wire_inputs.len()];
        for (matrix, product) in matrices.iter().zip(products) {
            let (index, form) = (product.input as usize, matrix.format().input_form(*exact));
            let input = match inputs.get_mut(index).context("an input is missing")? {
                Some(input) => input,
                empty => {
                    empty.insert(Activations::from_wire(form, matrix.cols(), &wire_inputs[index])?)
                }
            };
            ensure!(
                (input.form(), input.cols()) == (form, matrix.cols()) && input.rows() > 0,
                "an input does not fit"
            );
            bytes += 4 * input.rows() * matrix.rows();
            ensure!(fits(bytes), "its output is too large");
        }
        let inputs = products.iter().flat_map(|product| &inputs[product.input as usize]);
        let outputs = Matrix::matmul_all_throttled(
            thread_pool,
            &matrices.into_iter().zip(inputs).collect::<Vec<_>>(),
        );
        Ok(outputs
            .iter()
            .map(|rows| bytemuck::cast_slice(rows.values()))
            .collect::<Vec<&[u8]>>()
            .concat())
    }
}

#[cfg(test)]
mod tests {
    use coli_kernels::Rows;
    use prost::Message as _;

    use super::*;

    const COLS: usize = 64;

    /// Rows 32 to 80 of matrix 5, whose row `r` is all `r`.
    fn slices() -> Slices {
        let slices = Slices::new(SliceBudget { ram_bytes: 1 << 20 });
        let shape = Shape { format: Format::F32, cols: COLS, rows: 32..80 };
        let mut panels = Buffer::zeroed(shape.bytes()).unwrap();
        for (index, weight) in
            bytemuck::cast_slice_mut::<u8, f32>(&mut panels).iter_mut().enumerate()
        {
            *weight = (32 + index / (PANEL * COLS) * PANEL + index % PANEL) as f32;
        }
        slices.held.lock().by_matrix.insert(5, Arc::new(Slice { shape, panels }));
        slices
    }

    /// One token of ones, and one of halves.
    fn matmul(rows: Range<usize>) -> wire::Matmul {
        let input = Rows::from_values(COLS, [[1.0; COLS], [0.5; COLS]].concat());
        let product = wire::Product { slice: Some(wire::Slice::new(5, rows)), input: 0 };
        let inputs = vec![bytemuck::cast_slice(input.values()).to_vec().into()];
        wire::Matmul { id: 1, inputs, exact: false, products: vec![product] }
    }

    #[test]
    fn held_rows_are_multiplied_and_others_are_declined() {
        let answer = |rows| slices().answer(&ThreadPool::new(1), &matmul(rows)).data;
        let expected =
            [64.0, 32.0].into_iter().flat_map(|sum| (48..64).map(move |row| row as f32 * sum));
        assert_eq!(answer(48..64), expected.flat_map(f32::to_le_bytes).collect::<Vec<_>>());
        assert!([16..48, 64..96, 40..56, 48..48].into_iter().all(|rows| answer(rows).is_empty()));
    }

    #[test]
    fn a_fuzzed_matmul_is_declined_or_computed() {
        let (slices, thread_pool) = (slices(), ThreadPool::new(1));
        coli_testkit::fuzz::run(2000, [matmul(32..64).encode_to_vec()], |bytes| {
            wire::Matmul::decode(bytes)
                .is_ok_and(|matmul| !slices.answer(&thread_pool, &matmul).data.is_empty())
        });
    }
}
