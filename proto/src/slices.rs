//! What both ends must agree on about dense slices.

use std::ops::Range;

use crate::wire::Slice;

/// The most input and output, in bytes, that one round of a dense matmul has.
pub const MATMUL_BYTES: usize = 32 << 20;
/// They exist about this many times over: in the transport, as a message, and as numbers.
const COPIES: u64 = 4;

/// How a worker divides the RAM that its expert cache would otherwise have.
#[derive(Clone, Copy, Debug)]
pub struct SliceBudget {
    pub ram_bytes: u64,
}

impl SliceBudget {
    /// What matmuls need beside the slices.
    pub fn scratch_bytes(self) -> u64 {
        (self.ram_bytes / 4).min(COPIES * MATMUL_BYTES as u64)
    }

    /// The most input and output that one matmul may have.
    pub fn matmul_bytes(self) -> u64 {
        self.scratch_bytes() / COPIES
    }

    /// The most that slices may take. New ones then fit beside those that they replace.
    pub fn slice_bytes(self) -> u64 {
        (self.ram_bytes - self.scratch_bytes()) / 2
    }

    /// What is left for experts beside slices of this size.
    pub fn cache_bytes(self, slice_bytes: u64) -> u64 {
        match slice_bytes {
            0 => self.ram_bytes,
            _ => (self.ram_bytes - self.scratch_bytes()).saturating_sub(slice_bytes),
        }
    }
}

impl Slice {
    pub fn new(matrix: u32, rows: Range<usize>) -> Self {
        Self { matrix, first_row: rows.start as u32, rows: rows.len() as u32 }
    }

    pub fn range(&self) -> Range<usize> {
        self.first_row as usize..self.first_row as usize + self.rows as usize
    }
}
