//! A matrix in panels, and its product with a batch of vectors.

use crate::format::{Column, Element, FP8_GROUP, FP8_GROUP_BYTES, FP8_SCALE_BYTES, Format, PANEL};
use crate::simd::{Kernel, Lanes, PREFETCH_BYTES, STREAMED_TOKENS, Tile};
use crate::{Activations, Precision, Rows, Scratch, ThreadPool, vector};

/// The most weights in a task. Each of its streams must be long enough to get going.
const TASK_WEIGHT_BYTES: usize = 320 * 1024;
/// The fewest; less is done sooner than it is handed out.
const LEAST_TASK_WEIGHT_BYTES: usize = 32 * 1024;
/// A task's share of the activations, which must stay in the second cache.
const TASK_INPUT_BYTES: usize = 128 * 1024;
/// Float panels read side by side for one token, so that eight sums are in flight.
const STREAMS: usize = 4;

/// Borrowed weights in a [`Format`]; `rows` are outputs and `cols` inputs.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    format: Format,
    rows: usize,
    cols: usize,
    bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    pub fn new(format: Format, rows: usize, cols: usize, bytes: &'a [u8]) -> Self {
        assert!(format.is_valid() && cols > 0 && bytes.len() == format.matrix_bytes(rows, cols));
        Self { format, rows, cols, bytes }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    fn panels(&self) -> std::slice::ChunksExact<'a, u8> {
        self.bytes.chunks_exact(self.format.panel_bytes(self.cols))
    }

    /// `count` rows from `first`, which must start a panel.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        assert!(first.is_multiple_of(PANEL) && first + count <= self.rows);
        let bytes = |rows| self.format.matrix_bytes(rows, self.cols);
        Self { rows: count, bytes: &self.bytes[bytes(first)..bytes(first + count)], ..*self }
    }

    /// Calls `visit` with each panel's index and decoded columns.
    fn decode_panels(&self, mut visit: impl FnMut(usize, &[Column])) {
        let mut columns = vec![[0.0; PANEL]; self.cols];
        for (index, panel) in self.panels().enumerate() {
            self.format.decode_panel(panel, &mut columns);
            visit(index, &columns);
        }
    }

    /// One row's weights, as an embedding needs them.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        self.slice(row / PANEL * PANEL, 1).decode_panels(|_, columns| {
            for (out, column) in out.iter_mut().zip(columns) {
                *out = column[row % PANEL];
            }
        });
    }

    /// Writes the same weights, rounded to `format`.
    pub fn convert_into(&self, format: Format, out: &mut [u8]) {
        assert_eq!(out.len(), format.matrix_bytes(self.rows, self.cols));
        if format == self.format {
            return out.copy_from_slice(self.bytes);
        }
        let size = format.panel_bytes(self.cols);
        self.decode_panels(|index, columns| {
            format.encode_panel(columns, &mut out[index * size..][..size])
        });
    }

    /// Writes the transposed matrix, rounded to `format`.
    pub fn transpose_into(&self, format: Format, out: &mut [u8]) {
        assert_eq!(out.len(), format.matrix_bytes(self.cols, self.rows));
        let mut transposed = vec![[0.0; PANEL]; self.cols.div_ceil(PANEL) * self.rows];
        self.decode_panels(|index, columns| {
            for (col, column) in columns.iter().enumerate() {
                for (row, &weight) in (index * PANEL..self.rows).zip(column) {
                    transposed[col / PANEL * self.rows + row][col % PANEL] = weight;
                }
            }
        });
        let bytes = bytemuck::cast_slice(&transposed);
        Matrix::new(Format::F32, self.cols, self.rows, bytes).convert_into(format, out);
    }

    /// The tokens and rows that one task should take, when the thread pool shares `matrices` like this.
    pub fn task_shape(
        &self,
        thread_pool: &ThreadPool,
        matrices: usize,
        input: &Activations,
    ) -> (usize, usize) {
        // Twelve is a whole number of every kernel's token tiles.
        let tokens = (TASK_INPUT_BYTES / input.row_bytes()).max(1).next_multiple_of(12);
        let tasks_per_thread = if input.rows() > STREAMED_TOKENS { 8 } else { 2 };
        let even_share = self.bytes.len() * matrices / (thread_pool.threads() * tasks_per_thread);
        let bytes = even_share.clamp(LEAST_TASK_WEIGHT_BYTES, TASK_WEIGHT_BYTES);
        // Parts of equal size, or the last task would be short and the threads uneven.
        let parts = self.bytes.len().div_ceil(bytes).max(1);
        (tokens, self.rows.div_ceil(parts).next_multiple_of(STREAMS * PANEL))
    }

    /// Multiplies several matrices, each by its input, in one parallel region.
    pub fn multiply_all(
        thread_pool: &ThreadPool,
        products: &[(Matrix, &Activations)],
    ) -> Vec<Rows> {
        let mut outputs: Vec<_> =
            products.iter().map(|(matrix, input)| Rows::zeros(input.rows(), matrix.rows)).collect();
        let tasks = products.iter().zip(&mut outputs).flat_map(|(product, output)| {
            let (tokens, rows) = product.0.task_shape(thread_pool, products.len(), product.1);
            output.tile().split(tokens, rows).into_iter().map(move |part| (product, part))
        });
        thread_pool.for_each(tasks, |((matrix, input), (token, row, mut out))| {
            let tokens = token..token + out.rows();
            matrix.slice(row, out.cols()).multiply(Kernel::selected(), input, tokens, &mut out);
        });
        outputs
    }

    /// Sets the rows of `out` to this matrix times the given rows of `input`, on this thread.
    pub fn multiply(
        &self,
        kernel: Kernel,
        input: &Activations,
        tokens: impl Iterator<Item = usize>,
        out: &mut Tile<f32>,
    ) {
        let inputs: Vec<&[u32]> = tokens.map(|token| input.row(token)).collect();
        assert_eq!((input.cols(), inputs.len(), self.rows), (self.cols, out.rows(), out.cols()));
        let Precision::Int8 { block } = input.form().precision else {
            let inputs: Vec<&[f32]> = inputs.into_iter().map(bytemuck::cast_slice).collect();
            return self.multiply_floats(kernel, &inputs, out);
        };
        let Format::Integer(format) = self.format else {
            panic!("{} weights take no integer activations", self.format);
        };
        kernel.multiply_integers((format, self.cols, self.bytes), block.into(), &inputs, out);
    }

    fn multiply_floats(&self, kernel: Kernel, inputs: &[&[f32]], out: &mut Tile<f32>) {
        let panel_bytes = self.format.panel_bytes(self.cols);
        let panels = if inputs.len() <= 2 { STREAMS } else { 1 };
        let lanes = |element: Element, bytes, depth, groups| Lanes {
            element,
            bytes,
            depth,
            groups,
            depth_stride: PANEL * element.bytes(),
            group_stride: panel_bytes,
            prefetch: PREFETCH_BYTES,
        };
        let Some(element) = self.format.element() else {
            let mut sums = vec![0.0; inputs.len() * PANEL];
            return self.decode_panels(|index, columns| {
                sums.fill(0.0);
                let decoded = Lanes {
                    bytes: bytemuck::cast_slice(columns),
                    ..lanes(Element::F32, &[], self.cols, 1)
                };
                kernel.accumulate(&decoded, inputs, 0, &mut Tile::new(&mut sums, PANEL));
                store_all(&sums, PANEL, index * PANEL, out);
            });
        };
        let width = panels * PANEL;
        let mut sums = Scratch::zeros(inputs.len(), width);
        let partial_rows = if element == Element::Fp8 { inputs.len() } else { 0 };
        let mut partial = Scratch::zeros(partial_rows, width);
        for (index, run) in self.bytes.chunks(panels * panel_bytes).enumerate() {
            let groups = run.len() / panel_bytes;
            sums.values_mut().fill(0.0);
            if element != Element::Fp8 {
                let weights = lanes(element, run, self.cols, groups);
                kernel.accumulate(&weights, inputs, 0, &mut sums.tile());
            } else {
                // Each group of columns is summed alone and joins the total with its scale.
                for start in (0..self.cols).step_by(FP8_GROUP) {
                    let group = &run[start / FP8_GROUP * FP8_GROUP_BYTES..];
                    let codes = lanes(
                        element,
                        &group[FP8_SCALE_BYTES..],
                        FP8_GROUP.min(self.cols - start),
                        groups,
                    );
                    partial.values_mut().fill(0.0);
                    kernel.accumulate(&codes, inputs, start, &mut partial.tile());
                    let mut scales = [0.0; STREAMS * PANEL];
                    for (scales, panel) in scales.chunks_mut(PANEL).zip(group.chunks(panel_bytes)) {
                        bytemuck::cast_slice_mut(scales).copy_from_slice(&panel[..FP8_SCALE_BYTES]);
                    }
                    vector::add_products(sums.values_mut(), partial.values(), &scales[..width]);
                }
            }
            store_all(sums.values(), width, index * width, out);
        }
    }
}

/// Copies each token's `width` sums to column `first`, but for those of a last panel's padding.
fn store_all(sums: &[f32], width: usize, first: usize, out: &mut Tile<f32>) {
    for (token, sums) in sums.chunks_exact(width).enumerate() {
        let columns = (first..out.cols()).step_by(PANEL);
        for (column, sums) in columns.zip(sums.as_chunks::<PANEL>().0) {
            out.store(token, column, sums);
        }
    }
}
