//! Matmul: cutting it into tasks, and running each task on a kernel set.

use super::Matrix;
use crate::format::{Element, FP8_GROUP, FP8_SCALE_BYTES, PANEL};
use crate::simd::{Kernel, Lanes, MAX_STREAMS, Tile, TilePart};
use crate::{Activations, Precision, Rows, Scratch, ThreadPool, vector};

/// A task may take this many bytes of weights, so that its streams can reach full speed.
const MAX_TASK_WEIGHT_BYTES: usize = 320 * 1024;
/// A task with fewer bytes of weights than this would be done sooner than it is handed out.
const MIN_TASK_WEIGHT_BYTES: usize = 32 * 1024;
/// A task's activations are limited to about this size, so that they stay in the L2 cache.
const TASK_INPUT_BYTES: usize = 128 * 1024;

/// A float product is summed in runs of this many columns, and the runs are then added in order. One
/// chain for each row would give a GPU too few threads.
const RUN: usize = FP8_GROUP;

/// How many tokens, and how many of a matrix's rows, one task takes.
pub struct TaskShape {
    pub tokens: usize,
    pub rows: usize,
}

impl Matrix<'_> {
    /// What one task should take when `matrices` matmuls of this size run
    /// in one parallel region.
    pub fn task_shape(
        &self,
        thread_pool: &ThreadPool,
        matrices: usize,
        input: &Activations,
    ) -> TaskShape {
        let tiling = Kernel::selected().tiling();
        let tokens = (TASK_INPUT_BYTES / input.row_bytes()).max(1).next_multiple_of(tiling.tokens);
        let tasks_per_thread = if input.rows() > tiling.integer_gemv_tokens { 8 } else { 2 };
        let even_share = self.bytes.len() * matrices / (thread_pool.threads() * tasks_per_thread);
        let bytes = even_share.clamp(MIN_TASK_WEIGHT_BYTES, MAX_TASK_WEIGHT_BYTES);
        // The parts are of equal size, since a short last task would leave its thread idle.
        let parts = self.bytes.len().div_ceil(bytes).max(1);
        let streams = tiling.float_streams.max(tiling.integer_streams);
        TaskShape { tokens, rows: self.rows.div_ceil(parts).next_multiple_of(streams * PANEL) }
    }

    /// Runs several matmuls, each of a matrix and its input, in one parallel region. Tiny
    /// results are flushed.
    pub fn matmul_all(thread_pool: &ThreadPool, products: &[(Matrix, &Activations)]) -> Vec<Rows> {
        let mut outputs: Vec<_> =
            products.iter().map(|(matrix, input)| Rows::zeros(input.rows(), matrix.rows)).collect();
        let tasks = products.iter().zip(&mut outputs).flat_map(|(product, output)| {
            let (matrix, input) = product;
            let TaskShape { tokens, rows } = matrix.task_shape(thread_pool, products.len(), input);
            output.tile().split(tokens, rows).into_iter().map(move |part| (product, part))
        });
        thread_pool.for_each(tasks, |((matrix, input), part)| {
            let TilePart { first_row: token, first_col: row, tile: mut out } = part;
            let tokens = token..token + out.rows();
            matrix.slice(row, out.cols()).matmul(Kernel::selected(), input, tokens, &mut out);
            (0..out.rows()).for_each(|token| vector::flush_all(out.row(token)));
        });
        outputs
    }

    /// Sets `out` to the matmul of this matrix and the given rows of `input`, on this thread.
    pub fn matmul(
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
            return self.matmul_f32(kernel, &inputs, out);
        };
        kernel.matmul_int8(self.format, self.cols, self.bytes, block.into(), &inputs, out);
    }

    fn matmul_f32(&self, kernel: Kernel, inputs: &[&[f32]], out: &mut Tile<f32>) {
        let panel_bytes = self.format.panel_bytes(self.cols);
        let tiling = kernel.tiling();
        let panels =
            if inputs.len() <= tiling.float_gemv_tokens { tiling.float_streams } else { 1 };
        let lanes = |element: Element, bytes, depth, groups| Lanes {
            element,
            bytes,
            depth,
            groups,
            depth_stride: PANEL * element.bytes(),
            group_stride: panel_bytes,
            prefetch: tiling.prefetch_bytes,
        };
        let Some(element) = self.format.element() else {
            // Integer weights meet f32 activations by being dequantised a panel at a time.
            let [mut sums, mut partial] = [(); 2].map(|()| Scratch::zeros(inputs.len(), PANEL));
            return self.decode_panels(|index, columns| {
                sums.values_mut().fill(0.0);
                for (start, run) in (0..).step_by(RUN).zip(columns.chunks(RUN)) {
                    let bytes = bytemuck::cast_slice(run);
                    let decoded = Lanes { bytes, ..lanes(Element::F32, &[], run.len(), 1) };
                    partial.values_mut().fill(0.0);
                    kernel.accumulate(&decoded, inputs, start, &mut partial.tile());
                    vector::add_scaled(sums.values_mut(), 1.0, partial.values());
                }
                store_all(sums.values(), PANEL, index * PANEL, out);
            });
        };
        let width = panels * PANEL;
        let [mut sums, mut partial] = [(); 2].map(|()| Scratch::zeros(inputs.len(), width));
        let scales = &mut [0.0; MAX_STREAMS * PANEL][..width];
        let scale_bytes = if element == Element::Fp8 { FP8_SCALE_BYTES } else { 0 };
        let run_bytes = scale_bytes + RUN * PANEL * element.bytes();
        for (index, bytes) in self.bytes.chunks(panels * panel_bytes).enumerate() {
            let groups = bytes.len() / panel_bytes;
            sums.values_mut().fill(0.0);
            for start in (0..self.cols).step_by(RUN) {
                let (run, depth) = (&bytes[start / RUN * run_bytes..], RUN.min(self.cols - start));
                let weights = lanes(element, &run[scale_bytes..], depth, groups);
                partial.values_mut().fill(0.0);
                kernel.accumulate(&weights, inputs, start, &mut partial.tile());
                if element != Element::Fp8 {
                    vector::add_scaled(sums.values_mut(), 1.0, partial.values());
                    continue;
                }
                for (scales, panel) in scales.chunks_exact_mut(PANEL).zip(run.chunks(panel_bytes)) {
                    bytemuck::cast_slice_mut(scales).copy_from_slice(&panel[..FP8_SCALE_BYTES]);
                }
                vector::add_products(sums.values_mut(), partial.values(), scales);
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
