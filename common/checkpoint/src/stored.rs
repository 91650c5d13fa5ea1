//! Where a matrix's bytes lie, and reading them into panels.

use anyhow::{Result, ensure};
use coli_kernels::Matrix;
use coli_kernels::format::{Encoding, Format, PANEL, Source};
use rayon::prelude::*;

use super::{Checkpoint, Extent, checksum};

/// Large enough for a drive's full speed, small enough to be repacked while still in cache.
const READ_BYTES: usize = 1 << 20;
/// Panels go straight to their place, so their reads cost no scratch.
const PANEL_READ_BYTES: usize = 32 << 20;

/// A matrix in a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    pub(super) step: usize,
    pub(super) scale_phase: usize,
    /// Weights, scales and NVFP4's factor; those that the encoding lacks are empty.
    pub(super) extents: [Extent; 3],
    pub(super) checksum: Option<u64>,
    pub(super) tensors: Vec<usize>,
}

impl Stored {
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.extents.into_iter().filter(|extent| extent.len > 0)
    }

    /// The [`super::Tensor::index`] of each tensor that belongs to it.
    pub fn tensors(&self) -> &[usize] {
        &self.tensors
    }

    /// Rows `first`, `first + step` and so on. Panels can only be cut between them.
    pub fn select(&self, first: usize, step: usize, rows: usize) -> Self {
        assert!(rows > 0 && first + (rows - 1) * step < self.rows);
        let (encoding, cols, [weights, scales, factor]) = (self.encoding, self.cols, self.extents);
        let part = Self { rows, checksum: None, ..self.clone() };
        if let Encoding::Packed(format) = encoding {
            assert!(step == 1 && first.is_multiple_of(PANEL));
            let weights =
                weights.part(format.matrix_bytes(first, cols), format.matrix_bytes(rows, cols));
            return Self { extents: [weights, scales, factor], ..part };
        }
        let (first, step) = (first * self.step, step * self.step);
        let span = (rows - 1) * step + 1;
        let (row_bytes, scale_bytes) = (encoding.row_bytes(cols), encoding.scale_row_bytes(cols));
        let (shared, phased) = (encoding.rows_per_scale(), self.scale_phase + first);
        let scale_rows = (phased % shared + span).div_ceil(shared);
        let extents = [
            weights.part(first * row_bytes, span * row_bytes),
            scales.part(phased / shared * scale_bytes, scale_rows * scale_bytes),
            factor,
        ];
        Self { step, scale_phase: phased % shared, extents, ..part }
    }

    /// Writes the panels of [`Encoding::format`]; `bytes` supplies each of [`Self::extents`].
    pub(crate) fn pack<'a>(&self, bytes: impl Fn(Extent) -> &'a [u8], out: &mut [u8]) {
        let [weights, scales, factor] =
            self.extents.map(|extent| if extent.len > 0 { bytes(extent) } else { &[] });
        let factor = factor.first_chunk().map_or(1.0, |bytes| f32::from_le_bytes(*bytes));
        let Self { encoding, rows, cols, step, scale_phase, .. } = *self;
        Source { encoding, rows, cols, step, scale_phase, weights, scales, factor }.pack(out);
    }

    /// Reads the matrix as `format` on every core, with a few megabytes of scratch for each.
    /// `format` is the encoding's own, or one that is writable.
    pub fn load(&self, checkpoint: &Checkpoint, format: Format, out: &mut [u8]) -> Result<()> {
        assert_eq!(out.len(), format.matrix_bytes(self.rows, self.cols));
        let own = self.encoding.format();
        if self.checksum.is_some() && format != own {
            // The checksum covers the whole matrix, so it is read whole before it is converted.
            let mut panels = vec![0; own.matrix_bytes(self.rows, self.cols)];
            self.load(checkpoint, own, &mut panels)?;
            Matrix::new(own, self.rows, self.cols, &panels).convert_into(format, out);
            return Ok(());
        }
        let is_ready = self.encoding == Encoding::Packed(format);
        let read_bytes = if is_ready { PANEL_READ_BYTES } else { READ_BYTES };
        let rows_per_read = read_bytes.div_ceil(own.panel_bytes(self.cols)) * PANEL;
        let pieces = out.par_chunks_mut(format.matrix_bytes(rows_per_read, self.cols)).enumerate();
        pieces.try_for_each_init(Scratch::default, |scratch, (index, out)| {
            let first = index * rows_per_read;
            self.select(first, 1, rows_per_read.min(self.rows - first))
                .load_piece(checkpoint, format, scratch, out)
        })?;
        let weights = self.extents[0];
        ensure!(
            self.checksum.is_none_or(|expected| checksum(out) == expected),
            "{} is damaged: the matrix at byte {} fails its checksum; convert the model again",
            checkpoint.path(weights.file).display(),
            weights.offset
        );
        Ok(())
    }

    fn load_piece(
        &self,
        checkpoint: &Checkpoint,
        format: Format,
        scratch: &mut Scratch,
        out: &mut [u8],
    ) -> Result<()> {
        if self.encoding == Encoding::Packed(format) {
            return checkpoint.read_into(self.extents[0], out);
        }
        for (extent, bytes) in self.extents.iter().zip(&mut scratch.read) {
            bytes.resize(extent.len as usize, 0);
            checkpoint.read_into(*extent, bytes)?;
        }
        let read = |wanted| {
            &scratch.read[self.extents.iter().take_while(|extent| **extent != wanted).count()][..]
        };
        let own = self.encoding.format();
        if format == own {
            self.pack(read, out);
        } else {
            scratch.panels.resize(own.matrix_bytes(self.rows, self.cols), 0);
            self.pack(read, &mut scratch.panels);
            Matrix::new(own, self.rows, self.cols, &scratch.panels).convert_into(format, out);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Scratch {
    read: [Vec<u8>; 3],
    panels: Vec<u8>,
}
