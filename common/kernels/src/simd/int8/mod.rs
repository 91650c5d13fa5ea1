//! The matmul of quantised weights and int8 activations, written once for every instruction set.
//!
//! A few tokens wait for memory, so each block is multiplied as it is decoded, from two distant
//! panels by turns. For more tokens, a stretch of blocks is decoded into the L1 cache and then
//! multiplied in register tiles of `G` vectors of rows.

mod decode;
mod fold;
mod shape;

use std::array::from_fn;
use std::mem::MaybeUninit;

use decode::{BYTES, Decoder, IntegerDecoder, NIBBLES, PlanarDecoder, TABLE};
use fold::add_block;
use shape::{Listed, SHAPES, Shape, Shaped, WHOLE_SPAN_SHAPES, write_records};

use super::isa::{Dot, Isa};
use super::{Panels, Tile};
use crate::Scratch;
use crate::format::{Codes, Column, Format, LINE_BYTES, PANEL};

/// Two distant streams deliver about 15% more than one, and four less again, since their
/// prefetches crowd each other out.
pub(super) const STREAMS: usize = 2;
/// This is far enough to hide the latency of memory, and near enough to stay in the L1 cache.
pub(super) const PREFETCH_BYTES: usize = 768;
/// The tokens in a register tile.
const TILE_TOKENS: usize = 4;
/// The most tokens that are multiplied without tiles.
const FEW_TOKENS: usize = 3;
/// The most tokens that share one decoding of the weights.
const MAX_TOKENS: usize = 128;
/// The weights in a decoded stretch.
const STRETCH_WEIGHTS: usize = 8192;
/// The most vectors that a stretch takes for each vector of its rows.
const STRETCH_VECTORS: usize = 192;

/// The panels that are multiplied side by side. A missing one repeats the first.
type Band = [*const u8; STREAMS];

/// Every token's activations, as the records of one [`Shape`].
#[derive(Clone, Copy)]
struct Records {
    start: *const u32,
    tokens: usize,
    token_words: usize,
}

/// Sets `out` to the product of `weights` and `inputs`. `G` vectors make one or two panels.
///
/// # Safety
/// The CPU must have `I`'s features, and the arguments must pass the checks of
/// `Kernel::matmul_int8`. Planar weights need blocks of 32.
pub(super) unsafe fn matmul<I: Isa, const G: usize>(
    weights: &Panels,
    inputs: &[&[u32]],
    mut out: Tile<f32>,
) {
    let format = FormatRoutines::<I::Vector>::of::<I, G>(weights);
    let shape = ShapeRoutines::<I::Vector, G>::of::<I>(format.shape);
    let token_words = weights.blocks() * format.shape.record_words();
    for inputs in inputs.chunks(MAX_TOKENS) {
        let mut scratch = Scratch::zeros(inputs.len(), token_words);
        let words: &mut [u32] = bytemuck::cast_slice_mut(scratch.values_mut());
        // SAFETY: the caller promises the CPU's features.
        unsafe { (shape.write_records)(format.offset, inputs, words) };
        let records = Records { start: words.as_ptr(), tokens: inputs.len(), token_words };
        let out = out.take_rows(inputs.len());
        // SAFETY: the routines are those of this format, and the records are of its shape.
        unsafe {
            if inputs.len() <= FEW_TOKENS {
                few_tokens(weights, &format, records, out);
            } else {
                many_tokens::<I, G>(weights, &format, &shape, records, out);
            }
        }
    }
}

/// Calls `multiply` for each band of `streams` panels, and stores the sums that it leaves: for
/// each token, a column for each stream.
#[inline(always)]
fn for_each_band(
    weights: &Panels,
    streams: usize,
    sums: &mut [Column],
    mut out: Tile<f32>,
    mut multiply: impl FnMut(Band, usize, &mut [Column]),
) {
    let spacing = weights.count().div_ceil(streams);
    for first in 0..spacing {
        let present = if first + spacing < weights.count() { streams } else { 1 };
        let band = from_fn(|stream| weights.panel(first + stream % present * spacing).as_ptr());
        sums.fill([0.0; PANEL]);
        multiply(band, present, sums);
        for (token, sums) in sums.chunks_exact(streams).enumerate() {
            for (stream, sums) in sums[..present].iter().enumerate() {
                out.store(token, (first + stream * spacing) * PANEL, sums);
            }
        }
    }
}

/// Aligns sums for any vector.
#[repr(align(64))]
struct Aligned<T>(T);

/// # Safety
/// As for [`matmul`], with routines and records that suit the weights.
unsafe fn few_tokens<V>(
    weights: &Panels,
    format: &FormatRoutines<V>,
    records: Records,
    out: Tile<f32>,
) {
    let mut sums = Aligned([[0.0; PANEL]; STREAMS * FEW_TOKENS]);
    let sums = &mut sums.0[..STREAMS * records.tokens];
    for_each_band(weights, STREAMS, sums, out, |band, present, sums| {
        // SAFETY: the band's panels are the weights', and there are sums for each token and stream.
        unsafe { (format.stream)(weights, &band[..present], records, sums.as_mut_ptr().cast()) }
    });
}

/// # Safety
/// As for [`matmul`], with routines and records that suit the weights.
#[inline(never)]
unsafe fn many_tokens<I: Isa, const G: usize>(
    weights: &Panels,
    format: &FormatRoutines<I::Vector>,
    shape: &ShapeRoutines<I::Vector, G>,
    records: Records,
    out: Tile<f32>,
) {
    let (streams, blocks) = (G * I::LANES / PANEL, weights.blocks());
    let stretch_blocks = STRETCH_WEIGHTS / (streams * PANEL * weights.block);
    assert!(stretch_blocks * format.shape.vectors() <= STRETCH_VECTORS);
    let mut stretch = [const { MaybeUninit::<[I::Vector; G]>::uninit() }; STRETCH_VECTORS];
    let mut sums = Aligned([const { MaybeUninit::<Column>::uninit() }; STREAMS * MAX_TOKENS]);
    let sums = &mut sums.0[..streams * records.tokens];
    sums.fill(MaybeUninit::new([0.0; PANEL]));
    // SAFETY: these columns were just written.
    let sums = unsafe { sums.assume_init_mut() };
    let (decoded, pace) = (stretch.as_mut_ptr().cast::<I::Vector>(), weights.panel_bytes / blocks);
    for_each_band(weights, streams, sums, out, |band, _, sums| {
        for first in (0..blocks).step_by(stretch_blocks) {
            let count = stretch_blocks.min(blocks - first);
            let ahead = band.map(|panel| panel.wrapping_add((first + count) * pace));
            let start = records.start.wrapping_add(first * format.shape.record_words());
            let stretch = Stretch { decoded, blocks: count, ahead, pace };
            // SAFETY: the buffer's size was asserted above, and each token has `G` vectors of sums.
            unsafe {
                (format.decode)(weights, band, first..first + count, decoded);
                (shape.multiply)(stretch, Records { start, ..records }, sums.as_mut_ptr().cast());
            }
        }
    });
}

/// The code that is compiled for each format.
struct FormatRoutines<V> {
    shape: Shape,
    offset: i32,
    stream: unsafe fn(&Panels, &[*const u8], Records, *mut V),
    decode: unsafe fn(&Panels, Band, std::ops::Range<usize>, *mut V),
}

impl<V> FormatRoutines<V> {
    fn of<I: Isa<Vector = V>, const G: usize>(weights: &Panels) -> Self {
        macro_rules! planars {
            ($($index:literal)*) => { [$(Self::with::<PlanarDecoder<I, $index>, G>),*] };
        }
        let routines = match weights.format {
            Format::Integer(integer) => match (integer.codes, weights.block) {
                (Codes::Int8, 64) => Self::with::<IntegerDecoder<I, BYTES, 16>, G>,
                (Codes::Int8, 32) => Self::with::<IntegerDecoder<I, BYTES, 8>, G>,
                (Codes::Int8, _) => Self::with::<IntegerDecoder<I, BYTES, 4>, G>,
                (Codes::Int4, 64) => Self::with::<IntegerDecoder<I, NIBBLES, 16>, G>,
                (Codes::Int4, 32) => Self::with::<IntegerDecoder<I, NIBBLES, 8>, G>,
                (_, 32) => Self::with::<IntegerDecoder<I, TABLE, 8>, G>,
                _ => Self::with::<IntegerDecoder<I, TABLE, 4>, G>,
            },
            Format::Planar(planar) => {
                planars!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)[planar as usize]
            }
            float => unreachable!("{float} weights take no integer activations"),
        };
        routines(weights)
    }

    fn with<D: Decoder<Isa: Isa<Vector = V>>, const G: usize>(weights: &Panels) -> Self {
        let offset = D::new(weights, 0).offset();
        Self {
            shape: D::SHAPE,
            offset,
            stream: stream::<D::Isa, D>,
            decode: decode::<D::Isa, D, G>,
        }
    }
}

/// Adds whole panels to each token's sums, which have room for [`STREAMS`] panels.
///
/// # Safety
/// As for [`matmul`], with a decoder and records that suit the weights.
unsafe fn stream<I: Isa, D: Decoder<Isa = I>>(
    weights: &Panels,
    panels: &[*const u8],
    records: Records,
    sums: *mut I::Vector,
) {
    let (mut decoder, blocks) = (D::new(weights, 0), weights.blocks());
    let pace = weights.panel_bytes / blocks;
    // SAFETY: the panels and the records have this many blocks. A prefetch may point anywhere.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let parts = PANEL / I::LANES;
                for block in 0..blocks {
                    let first = records.start.add(block * const { D::SHAPE.record_words() });
                    for (stream, &panel) in panels.iter().enumerate() {
                        let ahead = panel.wrapping_add(block * pace + PREFETCH_BYTES);
                        for line in 0..D::LINES {
                            I::prefetch(ahead.wrapping_add(line * LINE_BYTES));
                        }
                        for part in 0..parts {
                            let decoded = decoder.decode(panel, part * I::LANES);
                            let (mut token, mut record) = (0, first);
                            loop {
                                let sum = sums.add((token * STREAMS + stream) * parts + part);
                                add_block::<I, D, 1, 1>(
                                    [decoded.as_ptr()],
                                    [record],
                                    &mut *sum.cast(),
                                );
                                (token, record) =
                                    (token + 1, record.wrapping_add(records.token_words));
                                if token == records.tokens {
                                    break;
                                }
                            }
                        }
                    }
                    decoder.advance();
                }
            },
        );
    }
}

/// Writes, block after block, `G` decoded vectors of the band's rows.
///
/// # Safety
/// As for [`matmul`], with a decoder that suits the weights and room at `out`.
unsafe fn decode<I: Isa, D: Decoder<Isa = I>, const G: usize>(
    weights: &Panels,
    band: Band,
    blocks: std::ops::Range<usize>,
    mut out: *mut I::Vector,
) {
    let mut decoder = D::new(weights, blocks.start);
    // SAFETY: the caller's promise is passed on.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                for _ in blocks {
                    for row in (0..G).map(|g| g * I::LANES) {
                        let decoded = decoder.decode(band[row / PANEL], row % PANEL);
                        for &vector in &decoded[..const { D::SHAPE.vectors() }] {
                            out.write(vector);
                            out = out.add(1);
                        }
                    }
                    decoder.advance();
                }
            },
        );
    }
}

/// Decoded blocks, and the stored ones that follow them.
#[derive(Clone, Copy)]
struct Stretch<V> {
    decoded: *const V,
    blocks: usize,
    ahead: Band,
    /// The stored bytes for each block.
    pace: usize,
}

/// The code that is compiled for each shape.
struct ShapeRoutines<V, const G: usize> {
    write_records: unsafe fn(i32, &[&[u32]], &mut [u32]),
    multiply: unsafe fn(Stretch<V>, Records, *mut [V; G]),
}

impl<V, const G: usize> ShapeRoutines<V, G> {
    fn of<I: Isa<Vector = V>>(shape: Shape) -> Self {
        macro_rules! listed {
            ($($index:literal)*) => { [$(Self::with::<I, Listed<$index>>),*] };
        }
        let index = SHAPES.iter().position(|&listed| listed == shape).expect("a listed shape");
        if const { matches!(I::DOT, Dot::Pairs) } && index >= WHOLE_SPAN_SHAPES {
            return listed!(7 8 9 10 11 12 13 14)[index - WHOLE_SPAN_SHAPES]();
        }
        listed!(0 1 2 3 4 5 6)[index]()
    }

    fn with<I: Isa<Vector = V>, S: Shaped>() -> Self {
        Self { write_records: write_all_records::<I, S>, multiply: multiply::<I, S, G> }
    }
}

/// # Safety
/// The CPU must have `I`'s features.
unsafe fn write_all_records<I: Isa, S: Shaped>(
    offset: i32,
    inputs: &[&[u32]],
    records: &mut [u32],
) {
    let tokens = records.chunks_exact_mut(records.len() / inputs.len());
    // SAFETY: the caller's promise is passed on.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                for (input, records) in inputs.iter().zip(tokens) {
                    write_records::<S>(I::DOT, offset, input, records);
                }
            },
        );
    }
}

/// Adds a stretch to each token's sums.
///
/// # Safety
/// As for [`matmul`]. The stretch and the records must be of this shape, and start together.
unsafe fn multiply<I: Isa, S: Shaped, const G: usize>(
    mut stretch: Stretch<I::Vector>,
    records: Records,
    sums: *mut [I::Vector; G],
) {
    // SAFETY: each tile's tokens are among the records'.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let tiled = records.tokens / TILE_TOKENS * TILE_TOKENS;
                for token in (0..tiled).step_by(TILE_TOKENS) {
                    tile::<I, S, G, TILE_TOKENS>(stretch, records, token, sums);
                    // The first tile has fetched the next stretch.
                    stretch.pace = 0;
                }
                for token in tiled..records.tokens {
                    tile::<I, S, G, 1>(Stretch { pace: 0, ..stretch }, records, token, sums);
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
    let (vectors, record_words) = const { (S::SHAPE.vectors(), S::SHAPE.record_words()) };
    // SAFETY: the caller's promise is passed on. A prefetch may point anywhere.
    unsafe {
        let sums = &mut *sums.add(token).cast::<[[I::Vector; G]; T]>();
        let first = records.start.add(token * records.token_words);
        for block in 0..stretch.blocks {
            let mut fetched = 0;
            while fetched < stretch.pace {
                for ahead in &stretch.ahead[..G * I::LANES / PANEL] {
                    I::prefetch(ahead.wrapping_add(block * stretch.pace + fetched));
                }
                fetched += LINE_BYTES;
            }
            let weights = from_fn(|g| stretch.decoded.add((block * G + g) * vectors));
            let records = from_fn(|t| first.add(t * records.token_words + block * record_words));
            add_block::<I, S, G, T>(weights, records, sums);
        }
    }
}
