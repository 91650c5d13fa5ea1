//! The weights' side of each matmul kernel.

use super::Tile;
use crate::format::{BLOCK_HEADER, Column, Element, Integer};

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

/// Integer panels that are read side by side.
pub(super) struct IntegerPanels<'a> {
    pub format: Integer,
    pub cols: usize,
    /// The columns in each block of the quantised activations.
    pub block: usize,
    pub blocks: usize,
    pub blocks_per_group: usize,
    pub panels: &'a [&'a [u8]],
    /// The output columns from one panel's sums to the next one's.
    pub spacing: usize,
}

/// Where one block's scales and codes start, in bytes from the start of a panel.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) struct BlockOffsets {
    pub scales_at: usize,
    pub codes_at: usize,
}

impl IntegerPanels<'_> {
    /// The 32-bit words in one block of activations.
    #[inline]
    pub fn block_words(&self) -> usize {
        BLOCK_HEADER + self.block / 4
    }

    /// Writes one panel's sums for each token.
    #[inline(always)]
    pub fn store(&self, panel: usize, sums: &[Column], out: &mut Tile<f32>) {
        for (token, sums) in sums.iter().enumerate() {
            out.store(token, panel * self.spacing, sums);
        }
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    pub fn block_offsets(&self) -> impl Iterator<Item = BlockOffsets> {
        let Integer { codes, scale, .. } = self.format;
        let per_group = self.blocks_per_group;
        let block_bytes = self.block / crate::format::UNIT * codes.unit_bytes();
        let (mut scales, mut next, mut left_in_group) = (0, scale.header_bytes(), 0);
        (0..self.blocks).map(move |_| {
            if left_in_group == 0 {
                (scales, next, left_in_group) = (next, next + scale.group_bytes(), per_group);
            }
            left_in_group -= 1;
            next += block_bytes;
            BlockOffsets { scales_at: scales, codes_at: next - block_bytes }
        })
    }
}
