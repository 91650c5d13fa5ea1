//! Decoding one block of some of a panel's rows into vectors, for each kind of format.

use std::marker::PhantomData;

use super::shape::{Fold, Raised, Shape, Shaped, reach};
use crate::format::{
    Codes, Element, Format, Grid, HALF_LINE_BYTES, LINE_BYTES, Layout, PANEL, PLANAR_BLOCK,
    Packing, Planar, Scale, Values,
};
use crate::simd::Panels;
use crate::simd::isa::{Dot, Isa};

/// A block's vectors, in the order of [`Shape::vectors`].
pub(super) type Decoded<V> = [V; 17];

/// A place in the panels of one format, which moves from block to block.
pub(super) trait Decoder: Shaped + Copy {
    type Isa: Isa;
    /// The cache lines that a block takes at most, with its share of the scales.
    const LINES: usize;

    /// Starts at this block of `weights`, which must have the decoder's format.
    fn new(weights: &Panels, block: usize) -> Self;

    /// See [`Raised::offset`].
    fn offset(&self) -> i32;

    fn advance(&mut self);

    /// Decodes the rows from `lane`.
    ///
    /// # Safety
    /// As for [`Isa`], and `panel` must be one that has this block.
    unsafe fn decode(&self, panel: *const u8, lane: usize) -> Decoded<<Self::Isa as Isa>::Vector>;
}

/// Whether an instruction set multiplies this shape's codes as signed bytes.
const fn is_signed(dot: Dot, shape: Shape) -> bool {
    matches!(dot, Dot::Signed) || shape.run == 1
}

// An integer code is a signed byte, an offset nibble, or a nibble that indexes a table of values.
pub(super) const BYTES: u8 = 0;
pub(super) const NIBBLES: u8 = 1;
pub(super) const TABLE: u8 = 2;

/// Decodes [`Format::Integer`] in blocks of `WORDS` words.
pub(super) struct IntegerDecoder<I, const KIND: u8, const WORDS: usize> {
    scale: Scale,
    raised: &'static Raised,
    blocks_per_group: usize,
    left_in_group: usize,
    scales_at: usize,
    codes_at: usize,
    isa: PhantomData<I>,
}

impl<I, const KIND: u8, const WORDS: usize> Copy for IntegerDecoder<I, KIND, WORDS> {}

impl<I, const KIND: u8, const WORDS: usize> Clone for IntegerDecoder<I, KIND, WORDS> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I: Isa, const KIND: u8, const WORDS: usize> Shaped for IntegerDecoder<I, KIND, WORDS> {
    // A format's blocks are short enough for the sums of its nibbles to fit 16 bits.
    const SHAPE: Shape =
        Shape::new(I::DOT, WORDS, 1, Fold::Integer, if KIND == BYTES { 128 } else { 8 });
}

impl<I: Isa, const KIND: u8, const WORDS: usize> IntegerDecoder<I, KIND, WORDS> {
    const BLOCK_BYTES: usize = WORDS * LINE_BYTES / if KIND == BYTES { 1 } else { 2 };
    const SIGNED: bool = is_signed(I::DOT, Self::SHAPE);

    const fn raised(codes: Codes) -> Raised {
        match KIND {
            BYTES => Raised { offset: if Self::SIGNED { 0 } else { 128 }, table: None },
            NIBBLES => Raised::new(Values::Offset(8), Self::SIGNED),
            _ => Raised::new(Values::Table(codes.values()), Self::SIGNED),
        }
    }
}

impl<I: Isa, const KIND: u8, const WORDS: usize> Decoder for IntegerDecoder<I, KIND, WORDS> {
    type Isa = I;
    const LINES: usize = Self::BLOCK_BYTES / LINE_BYTES + 1;

    #[inline(always)]
    fn new(weights: &Panels, block: usize) -> Self {
        let Format::Integer(format) = weights.format else {
            unreachable!("the format was matched")
        };
        let blocks_per_group = format.group_cols(weights.cols) / (4 * WORDS);
        let (group, within) = (block / blocks_per_group, block % blocks_per_group);
        let scales_at = format.scale.header_bytes() + group * format.group_bytes(weights.cols);
        Self {
            scale: format.scale,
            raised: match format.codes {
                Codes::Int8 | Codes::Int4 => &const { Self::raised(Codes::Int4) },
                Codes::Fp4 => &const { Self::raised(Codes::Fp4) },
                Codes::Lattice => &const { Self::raised(Codes::Lattice) },
            },
            blocks_per_group,
            left_in_group: blocks_per_group - within,
            scales_at,
            codes_at: scales_at + format.scale.group_bytes() + within * Self::BLOCK_BYTES,
            isa: PhantomData,
        }
    }

    fn offset(&self) -> i32 {
        self.raised.offset
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.codes_at += Self::BLOCK_BYTES;
        self.left_in_group -= 1;
        if self.left_in_group == 0 {
            (self.scales_at, self.left_in_group) = (self.codes_at, self.blocks_per_group);
            self.codes_at += self.scale.group_bytes();
        }
    }

    #[inline(always)]
    unsafe fn decode(&self, panel: *const u8, lane: usize) -> Decoded<I::Vector> {
        // SAFETY: these are the rows' scales and the block's lines in the caller's panel.
        unsafe {
            let mut decoded = [I::splat(0); _];
            let scales = panel.add(self.scales_at);
            decoded[WORDS] = match self.scale {
                Scale::F16 => I::floats(Element::F16, scales.add(2 * lane)),
                Scale::F32 => I::load(scales.add(4 * lane)),
                Scale::E8m0 => {
                    let exponents = I::and(I::bytes(scales.add(lane)), I::splat(255));
                    I::mul(I::shift_left(exponents, 23), I::splat(0.5_f32.to_bits()))
                }
                Scale::E4m3 => {
                    I::mul(I::floats(Element::Fp8, scales.add(lane)), I::load(panel.add(4 * lane)))
                }
            };
            let lines = panel.add(self.codes_at + 4 * lane);
            for (word, codes) in decoded[..WORDS].iter_mut().enumerate() {
                *codes = match (KIND, &self.raised.table) {
                    (BYTES, _) if Self::SIGNED => I::load(lines.add(word * LINE_BYTES)),
                    (BYTES, _) => {
                        I::xor(I::load(lines.add(word * LINE_BYTES)), I::splat(0x8080_8080))
                    }
                    (TABLE, Some(table)) => I::look_up(table, plane::<I>(lines, 4, word, 0)),
                    _ => plane::<I>(lines, 4, word, 0),
                };
            }
            decoded
        }
    }
}

/// A word's codes from a plane of `bits` bits, at bit `to` of each byte.
///
/// # Safety
/// As for [`Isa`], and the plane's lines must start at `lines`.
#[inline(always)]
unsafe fn plane<I: Isa>(lines: *const u8, bits: usize, word: usize, to: usize) -> I::Vector {
    let (unit, odd) = (word / 2, word % 2);
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let line = I::load(lines.add(unit * bits / 4 * LINE_BYTES));
        let from = unit * bits % 4 + 4 * odd;
        let moved = if from < to {
            I::shift_left(line, to - from)
        } else {
            I::shift_right(line, from - to)
        };
        I::and(moved, I::splat(0x0101_0101 * (((1 << bits) - 1) << to)))
    }
}

/// Decodes the entry of [`Planar::ALL`] with this index.
pub(super) struct PlanarDecoder<I, const INDEX: usize> {
    block: usize,
    isa: PhantomData<I>,
}

impl<I, const INDEX: usize> Copy for PlanarDecoder<I, INDEX> {}

impl<I, const INDEX: usize> Clone for PlanarDecoder<I, INDEX> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I: Isa, const INDEX: usize> Shaped for PlanarDecoder<I, INDEX> {
    const SHAPE: Shape = {
        let layout = Self::LAYOUT;
        let bits = if let Packing::Planes { low, high } = layout.codes { low + high } else { 4 };
        let fold = if layout.has_min { Fold::PlanarWithMin } else { Fold::Planar };
        Shape::new(I::DOT, PLANAR_BLOCK / 4, layout.spans(), fold, reach(layout.values, bits))
    };
}

impl<I: Isa, const INDEX: usize> PlanarDecoder<I, INDEX> {
    const LAYOUT: Layout = Planar::ALL[INDEX].layout();
    const RAISED: Raised = Raised::new(Self::LAYOUT.values, is_signed(I::DOT, Self::SHAPE));

    /// Multiplies the rows' f16 by their field. Of a span's two, `which` is 1 for the minimum.
    ///
    /// # Safety
    /// As for [`Isa`], and `group` must start a group that has this span.
    #[inline(always)]
    unsafe fn scaled(group: *const u8, lane: usize, span: usize, which: usize) -> I::Vector {
        let field = span * const { Self::LAYOUT.span_fields() } + which;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let mut half = I::floats(Element::F16, group.add(which * HALF_LINE_BYTES + 2 * lane));
            if const { Self::LAYOUT.scale_bits == 0 } {
                return half;
            }
            if const { Self::LAYOUT.factor != 1.0 } {
                half = I::mul(half, I::splat(const { Self::LAYOUT.factor.to_bits() }));
            }
            let at =
                const { Self::LAYOUT.scales_at() } + field * Self::LAYOUT.scale_bits / 8 * PANEL;
            let mut fields = I::bytes(group.add(at + lane));
            if const { Self::LAYOUT.scale_bits == 4 } {
                fields = I::and(I::shift_right(fields, field % 2 * 4), I::splat(15));
                if const { matches!(Self::LAYOUT.codes, Packing::Grid(_)) } {
                    fields = I::or(I::shift_left(fields, 1), I::splat(1));
                }
            }
            I::mul(half, I::to_float(fields))
        }
    }

    /// The nibbles of a block's units.
    ///
    /// # Safety
    /// As for [`Isa`]. `lines` and `high` must be the rows' first words in this block of a group,
    /// and in the group's high bits.
    #[inline(always)]
    unsafe fn points(lines: *const u8, high: *const u8, block: usize) -> [I::Vector; 4] {
        let grid: &Grid = const {
            match &Self::LAYOUT.codes {
                Packing::Grid(grid) => grid,
                Packing::Planes { .. } => {
                    &Grid { points: &[], width: 8, high_bits: 0, signed: false }
                }
            }
        };
        let (points, index_lines) = (grid.points.as_ptr(), grid.index_lines());
        // SAFETY: these are the block's lines, and there is a point for each index of this many bits.
        unsafe {
            let mut found = [I::splat(0); 8];
            for line in 0..index_lines {
                let low = lines.add(line * LINE_BYTES);
                let mut indices = [I::splat(0); 2];
                if grid.high_bits > 0 {
                    let bit = (block * index_lines + line) * grid.high_bits;
                    let high = I::shift_right(I::load(high.add(bit / 8 * LINE_BYTES)), bit % 8);
                    let (low, low_mask) = (I::load(low), I::splat(0x00ff_00ff));
                    let high_mask = I::splat(0x0100_0100 * ((1 << grid.high_bits) - 1));
                    indices = [
                        I::or(I::and(low, low_mask), I::and(I::shift_left(high, 8), high_mask)),
                        I::or(I::and(I::shift_right(low, 8), low_mask), I::and(high, high_mask)),
                    ];
                }
                // Plain loads beat gather instructions, and volatile ones beat extracting lanes.
                let indices = indices.as_ptr().cast::<u16>();
                for byte in 0..4 {
                    found[4 * line + byte] = I::from_lanes(
                        #[inline(always)]
                        |lane| {
                            *points.add(match grid.high_bits {
                                0 => low.add(4 * lane + byte).read_volatile().into(),
                                _ => {
                                    let at = 2 * (byte % 2 * I::LANES + lane) + byte / 2;
                                    indices.add(at).read_volatile().into()
                                }
                            })
                        },
                    );
                }
            }
            let mut units = [I::splat(0); 4];
            for (unit, nibbles) in units.iter_mut().enumerate() {
                *nibbles = match index_lines {
                    1 => found[unit],
                    _ => I::or(found[2 * unit], I::shift_left(found[2 * unit + 1], 16)),
                };
                if grid.signed {
                    let signs =
                        I::shift_left(I::load(lines.add(index_lines * LINE_BYTES)), 3 - unit);
                    *nibbles = I::or(*nibbles, I::and(signs, I::splat(0x8888_8888)));
                }
            }
            units
        }
    }
}

impl<I: Isa, const INDEX: usize> Decoder for PlanarDecoder<I, INDEX> {
    type Isa = I;
    const LINES: usize = Self::LAYOUT.group_bytes().div_ceil(Self::LAYOUT.blocks() * LINE_BYTES);

    #[inline(always)]
    fn new(_weights: &Panels, block: usize) -> Self {
        Self { block, isa: PhantomData }
    }

    fn offset(&self) -> i32 {
        Self::RAISED.offset
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.block += 1;
    }

    #[inline(always)]
    unsafe fn decode(&self, panel: *const u8, lane: usize) -> Decoded<I::Vector> {
        let (Shape { words, spans, .. }, blocks) = (Self::SHAPE, const { Self::LAYOUT.blocks() });
        let block = self.block % blocks;
        // SAFETY: these are the parts of the block's group in the caller's panel.
        unsafe {
            let group = panel.add(self.block / blocks * const { Self::LAYOUT.group_bytes() });
            let block_at =
                const { Self::LAYOUT.blocks_at() } + block * const { Self::LAYOUT.block_bytes() };
            let lines = group.add(block_at + 4 * lane);
            let mut decoded = [I::splat(0); _];
            if const { matches!(Self::LAYOUT.codes, Packing::Grid(_)) } {
                let high = group.add(const { Self::LAYOUT.high_at() } + 4 * lane);
                let (units, mask) = (Self::points(lines, high, block), I::splat(0x0f0f_0f0f));
                for word in 0..words {
                    decoded[word] = I::and(I::shift_right(units[word / 2], word % 2 * 4), mask);
                }
            } else if let Packing::Planes { low, high } = const { Self::LAYOUT.codes } {
                for (word, codes) in decoded[..words].iter_mut().enumerate() {
                    *codes = plane::<I>(lines, low, word, 0);
                    if high > 0 {
                        *codes =
                            I::or(*codes, plane::<I>(lines.add(low * LINE_BYTES), high, word, low));
                    }
                }
            }
            if let Some(table) = &Self::RAISED.table {
                for codes in &mut decoded[..words] {
                    *codes = I::look_up(table, *codes);
                }
            }
            for which in 0..const { Self::LAYOUT.span_fields() } {
                for span in 0..spans {
                    decoded[words + which * spans + span] =
                        Self::scaled(group, lane, block * spans + span, which);
                }
            }
            decoded
        }
    }
}
