//! One task of a matmul, on a kernel set.

use smallvec::SmallVec;

use super::Matrix;
use super::tasks::MAX_TASK_TOKENS;
use crate::format::{Element, PANEL};
use crate::simd::{Kernel, Lanes, Tile};
use crate::{Activations, AlignedScratch, Precision, Scratch, cpu};

/// A task takes its tokens in bands whose activations are about this size, and stay in the L2 cache.
const BAND_BYTES: usize = 128 * 1024;

impl Matrix<'_> {
    /// As [`Self::matmul`], into this thread's scratch. A kernel writes a few values for each token
    /// at a time, and the rows of a whole result lie so far apart that they share cache sets.
    pub fn sums(
        &self,
        input: &Activations,
        tokens: impl ExactSizeIterator<Item = usize>,
    ) -> AlignedScratch {
        let mut sums = AlignedScratch::new(tokens.len() * self.rows);
        self.matmul(Kernel::selected(), input, tokens, &mut Tile::new(&mut sums, self.rows));
        sums
    }

    /// As [`Self::sums`], for inputs that are not yet rounded; see [`Activations::lend`].
    pub fn sums_of<'a>(
        &self,
        input: impl ExactSizeIterator<Item = &'a [f32]>,
        exact: bool,
    ) -> AlignedScratch {
        let form = self.format.input_form(exact);
        Activations::lend(input, self.cols, form, |input| self.sums(input, 0..input.rows()))
    }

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
        let streamed = inputs.len() <= tiling.float_gemv_tokens && self.format.element().is_some();
        let (panels, factor) =
            if streamed { (tiling.float_streams, cpu::prefetch_factor()) } else { (1, 1) };
        let mut sums = Scratch::zeros(inputs.len(), panels * PANEL);
        let mut multiply = |element: Element, bytes: &[u8], groups, first_row| {
            let lanes = Lanes {
                element,
                bytes,
                depth: self.cols,
                groups,
                depth_stride: PANEL * element.bytes(),
                group_stride: panel_bytes,
                prefetch: tiling.prefetch_bytes * factor,
            };
            sums.values_mut().fill(0.0);
            kernel.add_panels(self.format, &lanes, inputs, &mut sums.tile());
            store_all(sums.values(), panels * PANEL, first_row, out);
        };
        let Some(element) = self.format.element() else {
            // Integer weights meet f32 activations by being dequantised a panel at a time.
            return self.decode_panels(|index, columns| {
                multiply(Element::F32, bytemuck::cast_slice(columns), 1, index * PANEL);
            });
        };
        for (index, bytes) in self.bytes.chunks(panels * panel_bytes).enumerate() {
            multiply(element, bytes, bytes.len() / panel_bytes, index * panels * PANEL);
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
