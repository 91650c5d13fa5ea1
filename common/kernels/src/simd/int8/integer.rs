//! Decoding integer panels into vectors.

use std::marker::PhantomData;

use super::decoder::{Block, Decoder, Staged, plane};
use super::shape::{Fold, Raised, Shape, Shaped};
use crate::format::{Codes, Element, Format, LINE_BYTES, Scale, Values};
use crate::simd::Panels;
use crate::simd::isa::Isa;

// A code is a signed byte, an offset nibble, or a nibble that indexes a table of values.
pub(super) const BYTES: u8 = 0;
pub(super) const NIBBLES: u8 = 1;
pub(super) const TABLE: u8 = 2;

/// Decodes [`Format::Integer`] in blocks of `WORDS` words.
#[derive(Clone, Copy)]
pub(super) struct IntegerDecoder<I, const KIND: u8, const WORDS: usize> {
    scale: Scale,
    raised: &'static Raised,
    blocks_per_group: usize,
    left_in_group: usize,
    scales_at: usize,
    codes_at: usize,
    isa: PhantomData<I>,
}

#[derive(Clone, Copy)]
pub(super) struct IntegerBlock<I, const KIND: u8, const WORDS: usize> {
    decoder: IntegerDecoder<I, KIND, WORDS>,
    panel: *const u8,
    lane: usize,
}

impl<I: Isa, const KIND: u8, const WORDS: usize> Shaped for IntegerDecoder<I, KIND, WORDS> {
    // A format's blocks are short enough for the sums of its nibbles to fit 16 bits.
    const SHAPE: Shape =
        Shape::new(I::DOT, WORDS, 1, Fold::Integer, if KIND == BYTES { 128 } else { 8 });
}

impl<I: Isa, const KIND: u8, const WORDS: usize> IntegerDecoder<I, KIND, WORDS> {
    const BLOCK_BYTES: usize = WORDS * LINE_BYTES / if KIND == BYTES { 1 } else { 2 };
    const SIGNED: bool = Self::SHAPE.is_signed(I::DOT);

    const fn raised(codes: Codes) -> Raised {
        match KIND {
            BYTES => Raised { offset: if Self::SIGNED { 0 } else { 128 }, table: [0; 16] },
            NIBBLES => Raised::new(Values::Offset(8), Self::SIGNED),
            _ => Raised::new(Values::Table(codes.values()), Self::SIGNED),
        }
    }
}

impl<I: Isa, const KIND: u8, const WORDS: usize> Decoder<I> for IntegerDecoder<I, KIND, WORDS> {
    type Block = IntegerBlock<I, KIND, WORDS>;
    const LINES: usize = Self::BLOCK_BYTES / LINE_BYTES + 1;
    const STREAMED_TOKENS: usize = match (KIND, WORDS) {
        (BYTES, 4) => 1,
        (BYTES, 8) | (_, 4) => 2,
        _ => 4,
    };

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
    unsafe fn block(&self, panel: *const u8, lane: usize, _: &Staged<I::Vector>) -> Self::Block {
        IntegerBlock { decoder: *self, panel, lane }
    }
}

impl<I: Isa, const KIND: u8, const WORDS: usize> Block<I> for IntegerBlock<I, KIND, WORDS> {
    #[inline(always)]
    unsafe fn unit(&self, unit: usize) -> [I::Vector; 2] {
        // SAFETY: these are the block's lines in its panel.
        unsafe {
            let lines = self.panel.add(self.decoder.codes_at + 4 * self.lane);
            if KIND == BYTES {
                let signed = IntegerDecoder::<I, KIND, WORDS>::SIGNED;
                let (even, flip) =
                    (lines.add(2 * unit * LINE_BYTES), if signed { 0 } else { 0x8080_8080 });
                let (flip, odd) = (I::splat(flip), even.add(LINE_BYTES));
                return [I::xor(I::load(even), flip), I::xor(I::load(odd), flip)];
            }
            let ([even, odd], table) = (plane::<I>(lines, 4, unit, 0), &self.decoder.raised.table);
            if KIND == TABLE {
                [I::look_up(table, even), I::look_up(table, odd)]
            } else {
                [even, odd]
            }
        }
    }

    #[inline(always)]
    unsafe fn scale(&self, _span: usize, _min: bool) -> I::Vector {
        let Self { decoder, panel, lane } = *self;
        // SAFETY: these are the rows' scales for the block's group, and their factors in the header.
        unsafe {
            let scales = panel.add(decoder.scales_at);
            match decoder.scale {
                Scale::F16 => I::floats(Element::F16, scales.add(2 * lane)),
                Scale::F32 => I::load(scales.add(4 * lane)),
                Scale::E8m0 => {
                    let exponents = I::and(I::bytes(scales.add(lane)), I::splat(255));
                    I::mul(I::shift_left(exponents, 23), I::splat(0.5_f32.to_bits()))
                }
                Scale::E4m3 => {
                    I::mul(I::floats(Element::Fp8, scales.add(lane)), I::load(panel.add(4 * lane)))
                }
            }
        }
    }
}
