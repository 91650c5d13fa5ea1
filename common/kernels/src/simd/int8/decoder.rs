//! What the int8 kernels need of a format.

use std::mem::MaybeUninit;

use super::shape::Shaped;
use crate::format::LINE_BYTES;
use crate::simd::Panels;
use crate::simd::isa::Isa;

pub(super) type Staged<V> = [MaybeUninit<V>; 4];

/// A place in the panels of one format, which moves from block to block.
pub(super) trait Decoder<I: Isa>: Shaped + Copy {
    type Block: Block<I>;
    /// The cache lines that a block takes at most, with its share of the scales.
    const LINES: usize;
    /// The most tokens that are multiplied as it decodes: 1, 2 or 4. Each costs code.
    const STREAMED_TOKENS: usize;

    /// Starts at this block of `weights`, which must have the decoder's format.
    fn new(weights: &Panels, block: usize) -> Self;

    /// What each decoded code exceeds its value by.
    fn offset(&self) -> i32;

    fn advance(&mut self);

    /// Works out ahead of time what [`Self::block`] will read back from memory.
    ///
    /// # Safety
    /// As for [`Self::block`].
    #[inline(always)]
    unsafe fn stage(&self, _panel: *const u8, _lane: usize, _staged: &mut Staged<I::Vector>) {}

    /// The present block's rows from `lane`.
    ///
    /// # Safety
    /// As for [`Isa`], and `panel` must be one that has this block. `staged` must have been given
    /// to [`Self::stage`] for the same rows, and stay as it is while the block is used.
    unsafe fn block(
        &self,
        panel: *const u8,
        lane: usize,
        staged: &Staged<I::Vector>,
    ) -> Self::Block;
}

/// One vector of rows of a block. Its parts are decoded as they are asked for, so that none waits
/// in a register.
///
/// # Safety
/// As for [`Isa`], and the block's shape must have the part.
pub(super) trait Block<I: Isa>: Copy {
    /// Each row's codes for the even and for the odd ones of eight columns.
    unsafe fn unit(&self, unit: usize) -> [I::Vector; 2];
    /// A span's scale, or its minimum.
    unsafe fn scale(&self, span: usize, min: bool) -> I::Vector;
}

/// A unit's even and odd codes from a plane of `bits` bits, at bit `to` of each byte.
///
/// # Safety
/// As for [`Isa`], and the plane's lines must start at `lines`.
#[inline(always)]
pub(super) unsafe fn plane<I: Isa>(
    lines: *const u8,
    bits: usize,
    unit: usize,
    to: usize,
) -> [I::Vector; 2] {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let line = I::load(lines.add(unit * bits / 4 * LINE_BYTES));
        let mask = I::splat(0x0101_0101 * (((1 << bits) - 1) << to));
        let from = unit * bits % 4;
        let even = if from < to {
            I::shift_left(line, to - from)
        } else {
            I::shift_right(line, from - to)
        };
        [I::and(even, mask), I::and(I::shift_right(line, from + 4 - to), mask)]
    }
}
