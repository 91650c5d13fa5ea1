//! Where a matrix's bytes lie, and reading them into panels.

mod resolve;
mod transposed;

use anyhow::Result;
use coli_kernels::Matrix;
use coli_kernels::format::{Encoding, Format, PANEL, Source, Transposed};
use rayon::prelude::*;

use crate::{Checkpoint, Extent, checksum};

/// Reads of this size reach a drive's full speed, and are repacked while still in the CPU's cache.
const READ_BYTES: usize = 1 << 20;
/// A core repacks this much in about the time that it takes to wake another.
const PACK_BYTES: usize = 256 << 10;
/// Panels go straight to their place, so their reads cost no scratch.
const PANEL_READ_BYTES: usize = 32 << 20;

/// A matrix in a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    /// Every `step`th row of the extents belongs to the matrix.
    step: usize,
    /// The number of stored rows before the first that share its row of scales.
    scale_phase: usize,
    /// If it lies column after column, the number of values from one to the next.
    column_stride: Option<usize>,
    /// The extents of parts that the encoding lacks are empty.
    extents: Parts<Extent>,
    checksum: Option<u64>,
    tensors: Vec<usize>,
}

/// One value for each tensor that an encoded matrix may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Parts<T> {
    weights: T,
    scales: T,
    /// The scale of the whole matrix, as in NVFP4.
    factor: T,
}

impl<T> Parts<T> {
    fn map<U>(self, change: impl Fn(T) -> U) -> Parts<U> {
        Parts {
            weights: change(self.weights),
            scales: change(self.scales),
            factor: change(self.factor),
        }
    }

    fn into_array(self) -> [T; 3] {
        [self.weights, self.scales, self.factor]
    }
}

impl Stored {
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.extents.into_array().into_iter().filter(|extent| extent.len > 0)
    }

    /// The [`crate::Tensor::index`] of each tensor that belongs to it.
    pub fn tensors(&self) -> &[usize] {
        &self.tensors
    }

    /// Keeps rows `first`, `first + step` and so on. A matrix in panels can be cut only where a
    /// panel starts.
    pub fn select(&self, first: usize, step: usize, rows: usize) -> Self {
        assert!(rows > 0 && first + (rows - 1) * step < self.rows);
        let Self { encoding, cols, extents: Parts { weights, scales, factor }, .. } = *self;
        let part = Self { rows, checksum: None, ..self.clone() };
        if let Encoding::Packed(format) = encoding {
            assert!(step == 1 && first.is_multiple_of(PANEL));
            let weights =
                weights.part(format.matrix_bytes(first, cols), format.matrix_bytes(rows, cols));
            return Self { extents: Parts { weights, scales, factor }, ..part };
        }
        let (first, step) = (first * self.step, step * self.step);
        let span = (rows - 1) * step + 1;
        if let Some(stride) = self.column_stride {
            let size = encoding.row_bytes(1);
            let weights = weights.part(first * size, ((cols - 1) * stride + span) * size);
            return Self { step, extents: Parts { weights, scales, factor }, ..part };
        }
        let (row_bytes, scale_bytes) = (encoding.row_bytes(cols), encoding.scale_row_bytes(cols));
        let (shared, phased) = (encoding.rows_per_scale(), self.scale_phase + first);
        let scale_rows = (phased % shared + span).div_ceil(shared);
        let extents = Parts {
            weights: weights.part(first * row_bytes, span * row_bytes),
            scales: scales.part(phased / shared * scale_bytes, scale_rows * scale_bytes),
            factor,
        };
        Self { step, scale_phase: phased % shared, extents, ..part }
    }

    /// Whether it is repacked sooner than it could be handed to other cores and back.
    pub(crate) fn is_small(&self) -> bool {
        self.encoding.format().matrix_bytes(self.rows, self.cols) <= 2 * PACK_BYTES
    }

    /// Writes the panels of [`Encoding::format`], on every core unless it is small, since a step may
    /// be waiting for this one matrix. `bytes` supplies any part of [`Self::extents`].
    pub(crate) fn pack<'a>(&self, bytes: impl Fn(Extent) -> &'a [u8] + Sync, out: &mut [u8]) {
        let pack = |piece: &Self, out: &mut [u8]| {
            let parts =
                piece.extents.map(|extent| if extent.len > 0 { bytes(extent) } else { &[] });
            piece.pack_parts(parts, out);
        };
        if self.is_small() {
            return pack(self, out);
        }
        let panel_bytes = self.encoding.format().panel_bytes(self.cols);
        let panels = PACK_BYTES.div_ceil(panel_bytes);
        out.par_chunks_mut(panels * panel_bytes).enumerate().for_each(|(index, out)| {
            let first = index * panels * PANEL;
            pack(&self.select(first, 1, (panels * PANEL).min(self.rows - first)), out);
        });
    }

    fn pack_parts(&self, Parts { weights, scales, factor }: Parts<&[u8]>, out: &mut [u8]) {
        let factor = factor.first_chunk().map_or(1.0, |bytes| f32::from_le_bytes(*bytes));
        let Self { encoding, rows, cols, step, scale_phase, .. } = *self;
        if let (Some(stride), Some(element)) = (self.column_stride, encoding.format().element()) {
            return Transposed { element, rows, stride, step, values: weights }.pack(out);
        }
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
        let rows_per_read = match self.column_stride {
            // Any of its rows is spread over all of its bytes.
            Some(_) => self.rows,
            None => read_bytes.div_ceil(own.panel_bytes(self.cols)) * PANEL,
        };
        let pieces = out.par_chunks_mut(format.matrix_bytes(rows_per_read, self.cols)).enumerate();
        pieces.try_for_each_init(ReadBuffers::default, |buffers, (index, out)| {
            let first = index * rows_per_read;
            self.select(first, 1, rows_per_read.min(self.rows - first))
                .load_piece(checkpoint, format, buffers, out)
        })?;
        if self.checksum.is_some_and(|expected| checksum(out) != expected) {
            let Extent { file, offset, .. } = self.extents.weights;
            return Err(checkpoint.damaged(file, format_args!("the matrix at byte {offset}")));
        }
        Ok(())
    }

    fn load_piece(
        &self,
        checkpoint: &Checkpoint,
        format: Format,
        buffers: &mut ReadBuffers,
        out: &mut [u8],
    ) -> Result<()> {
        if self.encoding == Encoding::Packed(format) {
            return checkpoint.read_into(self.extents.weights, out);
        }
        let ReadBuffers { stored: Parts { weights, scales, factor }, panels } = buffers;
        let stored = [&mut *weights, &mut *scales, &mut *factor];
        for (extent, bytes) in self.extents.into_array().into_iter().zip(stored) {
            bytes.resize(extent.len as usize, 0);
            checkpoint.read_into(extent, bytes)?;
        }
        let read = Parts::<&[u8]> { weights, scales, factor };
        let own = self.encoding.format();
        if format == own {
            self.pack_parts(read, out);
        } else {
            panels.resize(own.matrix_bytes(self.rows, self.cols), 0);
            self.pack_parts(read, panels);
            Matrix::new(own, self.rows, self.cols, panels).convert_into(format, out);
        }
        Ok(())
    }
}

/// One thread's buffers, which it reuses from piece to piece.
#[derive(Default)]
struct ReadBuffers {
    stored: Parts<Vec<u8>>,
    panels: Vec<u8>,
}
