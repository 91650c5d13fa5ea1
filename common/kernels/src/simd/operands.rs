//! The weights' side of each matmul kernel.

use crate::format::{BLOCK_HEADER, Element, Format};

/// A strided float matrix of `depth` steps of `groups` × 16 numbers, such as panels of weights or
/// a page of the KV cache.
#[derive(Clone, Copy)]
pub struct Lanes<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub depth: usize,
    pub groups: usize,
    /// The bytes from one step to the next.
    pub depth_stride: usize,
    /// The bytes from one group of sixteen lanes to the next.
    pub group_stride: usize,
    /// The bytes from what is read now to what will be read soon. It is a hint, and may wrap.
    pub prefetch: usize,
}

/// Quantised panels, and how their activations are cut.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub format: Format,
    pub cols: usize,
    /// The columns in each block of the quantised activations.
    pub block: usize,
    pub panel_bytes: usize,
    pub bytes: &'a [u8],
}

impl<'a> Panels<'a> {
    #[inline]
    pub fn count(&self) -> usize {
        self.bytes.len() / self.panel_bytes
    }

    #[inline]
    pub fn panel(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }

    /// The blocks in a row.
    #[inline]
    pub fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block)
    }

    /// The 32-bit words in one block of activations.
    #[inline]
    pub fn block_words(&self) -> usize {
        BLOCK_HEADER + self.block / 4
    }
}
