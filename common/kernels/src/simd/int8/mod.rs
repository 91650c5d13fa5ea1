//! The matmul of quantised weights and int8 activations, written once for every instruction set.
//!
//! Decoding is compiled for each format. Register tiles are compiled only for each [`Shape`], which
//! many formats share. Both work on `G` vectors of rows, which make one panel or two.

mod bands;
mod decoder;
mod fold;
mod integer;
mod planar;
mod shape;
mod stream;
mod tiles;

use std::mem::MaybeUninit;
use std::ops::Range;

pub(super) use bands::STREAMS;
use bands::{Band, MAX_TOKENS, Records, for_each_band};
use decoder::Decoder;
use integer::{BYTES, IntegerDecoder, NIBBLES, TABLE};
use planar::PlanarDecoder;
use shape::{Listed, SHAPES, Shape, Shaped, WHOLE_SPAN_SHAPES, write_records};
use stream::stream;
use tiles::{STRETCH_VECTORS, STRETCH_WEIGHTS, Stretch, TILE_TOKENS};

use super::isa::{Dot, Isa};
use super::{Panels, Tile};
use crate::AlignedScratch;
use crate::format::{Codes, Format, PANEL};

/// Sets `out` to the product of `weights` and `inputs`.
///
/// # Safety
/// The CPU must have `I`'s features, and the arguments must pass the checks of
/// `Kernel::matmul_int8`. Planar weights need blocks of 32.
pub(super) unsafe fn matmul<I: Isa, const G: usize>(
    weights: &Panels,
    inputs: &[&[u32]],
    mut out: Tile<f32>,
) {
    let format = FormatRoutines::<I, G>::of(weights);
    let shape = ShapeRoutines::<I, G>::of(format.shape);
    let token_words = weights.blocks() * format.shape.record_words();
    for inputs in inputs.chunks(MAX_TOKENS) {
        let (tokens, streams) = (inputs.len(), format.streams);
        // A second pass finds the panels in the cache, and still beats decoding them into it.
        let streamed =
            tokens <= if streams.len() == TILE_TOKENS { 2 * TILE_TOKENS } else { streams.len() };
        let room = if streamed { tokens } else { tokens.next_multiple_of(TILE_TOKENS) };
        let mut scratch = AlignedScratch::new(room * token_words);
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut scratch);
        words[tokens * token_words..].fill(0);
        // SAFETY: the caller promises the CPU's features.
        unsafe { (shape.write_records)(format.offset, inputs, &mut words[..tokens * token_words]) };
        let records = Records { start: words.as_ptr(), tokens, token_words };
        let out = out.take_rows(tokens);
        if !streamed {
            // SAFETY: the routines are those of this format, and the records are of its shape.
            unsafe { in_stretches(weights, &format, &shape, records, out) };
            continue;
        }
        for_each_band(weights, STREAMS, tokens, out, &mut |band, sums| {
            for first in (0..tokens).step_by(streams.len()) {
                let stream = streams[streams.len().min(tokens - first) - 1];
                // SAFETY: the kernel is for this format, and its tokens have records and sums.
                unsafe {
                    let records =
                        Records { start: records.start.add(first * token_words), ..records };
                    stream(weights, band, records, sums.add(first * STREAMS).cast());
                }
            }
        });
    }
}

/// # Safety
/// As for [`matmul`], with routines and records that suit the weights.
#[inline(never)]
unsafe fn in_stretches<I: Isa, const G: usize>(
    weights: &Panels,
    format: &FormatRoutines<I, G>,
    shape: &ShapeRoutines<I, G>,
    records: Records,
    out: Tile<f32>,
) {
    let (streams, blocks) = (G * I::LANES / PANEL, weights.blocks());
    let stretch_blocks = STRETCH_WEIGHTS / (streams * PANEL * weights.block);
    assert!(stretch_blocks * format.shape.vectors() <= STRETCH_VECTORS);
    let mut buffer = [const { MaybeUninit::<[I::Vector; G]>::uninit() }; STRETCH_VECTORS];
    let (decoded, pace) = (buffer.as_mut_ptr().cast::<I::Vector>(), weights.panel_bytes / blocks);
    for_each_band(
        weights,
        streams,
        records.tokens.next_multiple_of(TILE_TOKENS),
        out,
        &mut |band, sums| {
            for first in (0..blocks).step_by(stretch_blocks) {
                let count = stretch_blocks.min(blocks - first);
                let panels = band.panels.map(|panel| panel.wrapping_add((first + count) * pace));
                let stretch =
                    Stretch { decoded, blocks: count, ahead: Band { panels, ..band }, pace };
                let start = records.start.wrapping_add(first * format.shape.record_words());
                // SAFETY: the buffer's size was asserted above, and each token has `G` vectors of sums.
                unsafe {
                    (format.decode)(weights, band, first..first + count, decoded);
                    (shape.multiply)(stretch, Records { start, ..records }, sums.cast());
                }
            }
        },
    );
}

type WriteRecords = unsafe fn(i32, &[&[u32]], &mut [u32]);
type Multiply<V, const G: usize> = unsafe fn(Stretch<V>, Records, *mut [V; G]);
type Stream<V> = unsafe fn(&Panels, Band, Records, *mut V);

/// The code that is compiled for each format.
struct FormatRoutines<I: Isa, const G: usize> {
    shape: Shape,
    offset: i32,
    /// The kernels for one token, for two, and so on.
    streams: &'static [Stream<[I::Vector; G]>],
    decode: unsafe fn(&Panels, Band, Range<usize>, *mut I::Vector),
}

impl<I: Isa, const G: usize> FormatRoutines<I, G> {
    fn of(weights: &Panels) -> Self {
        macro_rules! planars {
            ($($index:literal)*) => { [$(Self::with::<PlanarDecoder<I, $index>>),*] };
        }
        let routines = match weights.format {
            Format::Integer(integer) => match (integer.codes, weights.block) {
                (Codes::Int8, 64) => Self::with::<IntegerDecoder<I, BYTES, 16>>,
                (Codes::Int8, 32) => Self::with::<IntegerDecoder<I, BYTES, 8>>,
                (Codes::Int8, _) => Self::with::<IntegerDecoder<I, BYTES, 4>>,
                (Codes::Int4, 64) => Self::with::<IntegerDecoder<I, NIBBLES, 16>>,
                (Codes::Int4, 32) => Self::with::<IntegerDecoder<I, NIBBLES, 8>>,
                (_, 32) => Self::with::<IntegerDecoder<I, TABLE, 8>>,
                _ => Self::with::<IntegerDecoder<I, TABLE, 4>>,
            },
            Format::Planar(planar) => {
                planars!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)[planar as usize]
            }
            float => unreachable!("{float} weights take no integer activations"),
        };
        routines(weights)
    }

    fn with<D: Decoder<I>>(weights: &Panels) -> Self {
        let streams: &[Stream<_>] = if const { D::STREAMED_TOKENS == 1 } {
            &[stream::<I, D, G, 1>]
        } else if const { D::STREAMED_TOKENS == 2 } {
            &[stream::<I, D, G, 1>, stream::<I, D, G, 2>]
        } else {
            &[
                stream::<I, D, G, 1>,
                stream::<I, D, G, 2>,
                stream::<I, D, G, 3>,
                stream::<I, D, G, 4>,
            ]
        };
        let offset = D::new(weights, 0).offset();
        Self { shape: D::SHAPE, offset, streams, decode: tiles::decode::<I, D, G> }
    }
}

/// The code that is compiled for each shape.
struct ShapeRoutines<I: Isa, const G: usize> {
    write_records: WriteRecords,
    multiply: Multiply<I::Vector, G>,
}

impl<I: Isa, const G: usize> ShapeRoutines<I, G> {
    fn of(shape: Shape) -> Self {
        macro_rules! listed {
            ($($index:literal)*) => { [$(Self::with::<Listed<$index>>),*] };
        }
        let index = SHAPES.iter().position(|&listed| listed == shape).expect("a listed shape");
        if const { matches!(I::DOT, Dot::Pairs) } && index >= WHOLE_SPAN_SHAPES {
            return listed!(7 8 9 10 11 12 13 14)[index - WHOLE_SPAN_SHAPES]();
        }
        listed!(0 1 2 3 4 5 6)[index]()
    }

    fn with<S: Shaped>() -> Self {
        Self { write_records: write_records::<I, S>, multiply: tiles::multiply::<I, S, G> }
    }
}
