//! One task of a matmul, on a kernel set.

use smallvec::SmallVec;

use super::Matrix;
use super::tasks::MAX_TASK_TOKENS;
use crate::format::{Element, FP8_GROUP, FP8_SCALE_BYTES, PANEL};
use crate::simd::{Kernel, Lanes, MAX_STREAMS, Tile};
use crate::{Activations, Precision, Scratch, vector};

/// A task takes its tokens in bands whose activations are about this size, and stay in the L2 cache.
const BAND_BYTES: usize = 128 * 1024;

/// A float product is summed in runs of this many columns, and the runs are then added in order. One
/// chain for each row would give a GPU too few threads.
const RUN: usize = FP8_GROUP;

impl Matrix<'_> {
    /// Sets `out` to the matmul of this matrix and the given rows of `input`, on this thread.
    pub fn matmul(
        &self,
        kernel: Kernel,
        input: &Activations,
        mut tokens: impl Iterator<Item = usize>,
        out: &mut Tile<f32>,
    ) {
        assert_eq!((input.cols(), self.rows), (self.cols, out.cols()));
        let band = (BAND_BYTES / input.row_bytes()).max(1).next_multiple_of(kernel.tiling().tokens);
        let mut rest = out.skip_cols(0);
        while rest.rows() > 0 {
            let out = &mut rest.take_rows(band.min(MAX_TASK_TOKENS));
            let rows =
                (0..out.rows()).map(|_| input.row(tokens.next().expect("a token for each row")));
            let Precision::Int8 { block } = input.form().precision else {
                let mut inputs = SmallVec::<[&[f32]; MAX_TASK_TOKENS]>::new();
                inputs.extend(rows.map(bytemuck::cast_slice));
                self.matmul_f32(kernel, &inputs, out);
                continue;
            };
            let mut inputs = SmallVec::<[&[u32]; MAX_TASK_TOKENS]>::new();
            inputs.extend(rows);
            kernel.matmul_int8(self.format, self.cols, self.bytes, block.into(), &inputs, out);
        }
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
