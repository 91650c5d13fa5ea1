//! The operands as the int8 kernels take them: bands of panels, and records of activations.

use std::array::from_fn;
use std::mem::MaybeUninit;

use super::shape::Shaped;
use crate::format::{Column, PANEL};
use crate::simd::{Panels, Tile};

/// Two distant streams deliver about 15% more than one, and four less again, since their
/// prefetches crowd each other out.
pub(in crate::simd) const STREAMS: usize = 2;
/// The most tokens that share one decoding of the weights.
pub(super) const MAX_TOKENS: usize = 128;

/// The panels that are multiplied side by side.
#[derive(Clone, Copy)]
pub(super) struct Band {
    /// A missing one repeats the first.
    pub panels: [*const u8; STREAMS],
    pub present: usize,
}

/// Every token's activations, as the records of one shape.
#[derive(Clone, Copy)]
pub(super) struct Records {
    pub start: *const u32,
    pub tokens: usize,
    pub token_words: usize,
}

impl Records {
    /// One block's records for `T` tokens from `token`.
    #[inline(always)]
    pub fn of<S: Shaped, const T: usize>(&self, token: usize, block: usize) -> [*const u32; T] {
        let at = block * const { S::SHAPE.record_words() };
        from_fn(|t| self.start.wrapping_add((token + t) * self.token_words + at))
    }
}

/// Calls `multiply` for each band of `streams` panels, and stores the sums that it adds up. Those
/// start as zeros, a column for each of `tokens` and each stream, and are aligned for any vector.
pub(super) fn for_each_band(
    weights: &Panels,
    streams: usize,
    tokens: usize,
    mut out: Tile<f32>,
    multiply: &mut dyn FnMut(Band, *mut Column),
) {
    #[repr(align(64))]
    struct Aligned([MaybeUninit<Column>; STREAMS * MAX_TOKENS]);
    let mut sums = Aligned([const { MaybeUninit::uninit() }; _]);
    let sums = &mut sums.0[..streams * tokens];
    let spacing = weights.count().div_ceil(streams);
    for first in 0..spacing {
        let present = if first + spacing < weights.count() { streams } else { 1 };
        let panels = from_fn(|stream| weights.panel(first + stream % present * spacing).as_ptr());
        sums.fill(MaybeUninit::new([0.0; PANEL]));
        // SAFETY: these columns were just written.
        let sums = unsafe { sums.assume_init_mut() };
        multiply(Band { panels, present }, sums.as_mut_ptr());
        for (token, sums) in sums.chunks_exact(streams).take(out.rows()).enumerate() {
            for (stream, sums) in sums[..present].iter().enumerate() {
                out.store(token, (first + stream * spacing) * PANEL, sums);
            }
        }
    }
}
