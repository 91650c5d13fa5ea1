//! A weight matrix in panels.

mod matmul;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;

use crate::AlignedScratch;
use crate::format::{Column, Format, PANEL};

pub use tasks::Product;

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

    /// The panels, which are the same bytes for every kernel set and device.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    fn panels(&self) -> std::slice::ChunksExact<'a, u8> {
        self.bytes.chunks_exact(self.format.panel_bytes(self.cols))
    }

    /// Borrows `count` rows from `first`, which must start a panel.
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

    /// Dequantises one row, as an embedding lookup does.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let mut columns = AlignedScratch::new(self.cols * PANEL);
        let columns: &mut [Column] = columns.as_chunks_mut().0;
        self.format.decode_panel(self.slice(row / PANEL * PANEL, 1).bytes, columns);
        out.iter_mut().zip(columns).for_each(|(out, column)| *out = column[row % PANEL]);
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
}
