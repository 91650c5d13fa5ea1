//! The kernel for many tokens, whose limit is arithmetic: it decodes a *stretch* of blocks into the
//! L1 cache once, and multiplies that in register tiles.

use std::array::from_fn;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::bands::{Band, Records};
use super::decoder::{Block, Decoder};
use super::fold::add_block;
use super::shape::Shaped;
use crate::format::{LINE_BYTES, PANEL};
use crate::simd::Panels;
use crate::simd::isa::Isa;

/// The tokens in a register tile.
pub(super) const TILE_TOKENS: usize = 4;
/// The weights in a stretch.
pub(super) const STRETCH_WEIGHTS: usize = 8192;
/// The most vectors that a stretch takes for each vector of its rows.
pub(super) const STRETCH_VECTORS: usize = 192;

/// Decoded blocks, and the stored ones that follow them.
#[derive(Clone, Copy)]
pub(super) struct Stretch<V> {
    pub decoded: *const V,
    pub blocks: usize,
    pub ahead: Band,
    /// The stored bytes for each block.
    pub pace: usize,
}

/// A block of shape `S` that has been decoded: its words, its scales and then its minimums.
struct Decoded<V, S>(*const V, PhantomData<S>);

impl<V, S> Copy for Decoded<V, S> {}

impl<V, S> Clone for Decoded<V, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I: Isa, S: Shaped> Block<I> for Decoded<I::Vector, S> {
    #[inline(always)]
    unsafe fn unit(&self, unit: usize) -> [I::Vector; 2] {
        // SAFETY: the caller promises that the shape has this unit.
        unsafe { [*self.0.add(2 * unit), *self.0.add(2 * unit + 1)] }
    }

    #[inline(always)]
    unsafe fn scale(&self, span: usize, min: bool) -> I::Vector {
        // SAFETY: the caller promises that the shape has this scale.
        unsafe { *self.0.add(S::SHAPE.words + usize::from(min) * S::SHAPE.spans + span) }
    }
}

/// Writes, block after block, `G` decoded vectors of the band's rows.
///
/// # Safety
/// As for [`super::matmul`], with a decoder that suits the weights and room at `out`.
pub(super) unsafe fn decode<I: Isa, D: Decoder<I>, const G: usize>(
    weights: &Panels,
    band: Band,
    blocks: Range<usize>,
    out: *mut I::Vector,
) {
    let (start, blocks) = (D::new(weights, blocks.start), blocks.len());
    // SAFETY: the caller's promise is passed on.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let (words, spans, vectors) =
                    (D::SHAPE.words, D::SHAPE.spans, const { D::SHAPE.vectors() });
                let (mut decoder, mut out) = (start, out);
                let place = |g: usize| (band.panels[g * I::LANES / PANEL], g * I::LANES % PANEL);
                let mut staged = [[const { MaybeUninit::uninit() }; 4]; G];
                for (g, staged) in staged.iter_mut().enumerate() {
                    let (panel, lane) = place(g);
                    decoder.stage(panel, lane, staged);
                }
                for left in (0..blocks).rev() {
                    let mut next = decoder;
                    next.advance();
                    for (g, staged) in staged.iter_mut().enumerate() {
                        let (panel, lane) = place(g);
                        let block = decoder.block(panel, lane, staged);
                        for unit in 0..words / 2 {
                            out.add(2 * unit).cast::<[I::Vector; 2]>().write(block.unit(unit));
                        }
                        for span in 0..spans {
                            out.add(words + span).write(block.scale(span, false));
                            if const { D::SHAPE.has_min() } {
                                out.add(words + spans + span).write(block.scale(span, true));
                            }
                        }
                        if left > 0 {
                            next.stage(panel, lane, staged);
                        }
                        out = out.add(vectors);
                    }
                    decoder = next;
                }
            },
        );
    }
}

/// Adds a stretch to each token's sums.
///
/// # Safety
/// As for [`super::matmul`]. The stretch and the records must be of this shape, and start together.
/// The records and the sums must have room for a whole number of tiles.
pub(super) unsafe fn multiply<I: Isa, S: Shaped, const G: usize>(
    mut stretch: Stretch<I::Vector>,
    records: Records,
    sums: *mut [I::Vector; G],
) {
    // SAFETY: each tile's tokens are among the records'.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let mut token = 0;
                while token < records.tokens {
                    // One idle token costs less than three tiles of one.
                    if token + TILE_TOKENS <= records.tokens + 1 {
                        tile::<I, S, G, TILE_TOKENS>(stretch, records, token, sums);
                        token += TILE_TOKENS;
                    } else {
                        tile::<I, S, G, 1>(stretch, records, token, sums);
                        token += 1;
                    }
                    // The first tile has fetched the next stretch.
                    stretch.pace = 0;
                }
            },
        );
    }
}

/// # Safety
/// As for [`multiply`], and there must be `T` tokens from `token`.
#[inline(always)]
unsafe fn tile<I: Isa, S: Shaped, const G: usize, const T: usize>(
    stretch: Stretch<I::Vector>,
    records: Records,
    token: usize,
    sums: *mut [I::Vector; G],
) {
    // SAFETY: the caller's promise is passed on. A prefetch may point anywhere.
    unsafe {
        let sums = from_fn(|t| sums.add(token + t));
        for block in 0..stretch.blocks {
            let mut fetched = 0;
            while fetched < stretch.pace {
                for ahead in &stretch.ahead.panels[..G * I::LANES / PANEL] {
                    I::prefetch(ahead.wrapping_add(block * stretch.pace + fetched));
                }
                fetched += LINE_BYTES;
            }
            let parts: [Decoded<I::Vector, S>; G] = from_fn(|g| {
                let at = (block * G + g) * const { S::SHAPE.vectors() };
                Decoded(stretch.decoded.add(at), PhantomData)
            });
            add_block::<I, S, G, T>(&parts, records.of::<S, T>(token, block), sums, |_| {});
        }
    }
}
