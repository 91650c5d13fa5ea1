//! The arithmetic of one block, which many formats share, and the activations as it reads them.

use crate::format::{BLOCK_HEADER, Values};
use crate::simd::isa::{Dot, Isa};

/// How a block's dot products join a row's sum; `scalar.rs` defines each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fold {
    Integer,
    Planar,
    PlanarWithMin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    /// The words of four codes in a block.
    pub words: usize,
    /// The parts of a block that have scales of their own.
    pub spans: usize,
    /// The words whose products are summed in one chain. Sums of 16 bits may wrap on the way, so
    /// only their true value must fit. A run of one word has signed codes.
    pub run: usize,
    pub fold: Fold,
}

/// A shape that is known when compiling.
pub(super) trait Shaped {
    const SHAPE: Shape;
}

/// Every shape that a format has. Those up to [`WHOLE_SPAN_SHAPES`] sum each span in one run.
pub(super) const SHAPES: [Shape; 15] = {
    const fn shape(words: usize, spans: usize, run: usize, fold: Fold) -> Shape {
        Shape { words, spans, run, fold }
    }
    [
        shape(16, 1, 16, Fold::Integer),
        shape(8, 1, 8, Fold::Integer),
        shape(4, 1, 4, Fold::Integer),
        shape(8, 1, 8, Fold::Planar),
        shape(8, 2, 4, Fold::Planar),
        shape(8, 1, 8, Fold::PlanarWithMin),
        shape(8, 2, 4, Fold::PlanarWithMin),
        shape(16, 1, 1, Fold::Integer),
        shape(8, 1, 1, Fold::Integer),
        shape(4, 1, 1, Fold::Integer),
        shape(8, 1, 1, Fold::Planar),
        shape(8, 1, 2, Fold::Planar),
        shape(8, 2, 2, Fold::Planar),
        shape(8, 1, 4, Fold::Planar),
        shape(8, 1, 4, Fold::PlanarWithMin),
    ]
};
pub(super) const WHOLE_SPAN_SHAPES: usize = 7;

/// The entry of [`SHAPES`] with this index.
pub(super) struct Listed<const INDEX: usize>;

impl<const INDEX: usize> Shaped for Listed<INDEX> {
    const SHAPE: Shape = SHAPES[INDEX];
}

impl Shape {
    /// The shape for weights whose values are at most `reach` in size.
    pub const fn new(dot: Dot, words: usize, spans: usize, fold: Fold, reach: usize) -> Self {
        let mut run = words / spans;
        while matches!(dot, Dot::Pairs) && 2 * run * reach * 127 > i16::MAX as usize {
            run /= 2;
        }
        Self { words, spans, run, fold }
    }

    pub const fn has_min(self) -> bool {
        matches!(self.fold, Fold::PlanarWithMin)
    }

    /// Whether an instruction set multiplies the codes as signed bytes.
    pub const fn is_signed(self, dot: Dot) -> bool {
        matches!(dot, Dot::Signed) || self.run == 1
    }

    /// Whether codes are their values plus an offset, which each run's first sum takes out again.
    pub const fn has_offset(self) -> bool {
        !self.has_min() && self.run > 1
    }

    /// The vectors of a decoded block: its words, each span's scale, and each span's minimum.
    pub const fn vectors(self) -> usize {
        self.words + self.spans * (1 + self.has_min() as usize)
    }

    /// Where in a record its codes start. Before them lie the block's scale, and either each
    /// run's first sum or each span's sum of activations, as an f32.
    pub const fn codes_at(self) -> usize {
        1 + if self.has_offset() {
            self.words / self.run
        } else {
            self.spans * self.has_min() as usize
        }
    }

    /// The words of a *record*, which is one block of one token's activations.
    pub const fn record_words(self) -> usize {
        self.codes_at() + self.words
    }
}

/// A format's codes as an instruction set multiplies them.
#[derive(Clone, Copy)]
pub(super) struct Raised {
    /// What each code exceeds its value by.
    pub offset: i32,
    /// What to multiply for each stored code, if values come from a table.
    pub table: [i8; 16],
}

impl Raised {
    pub const fn new(values: Values, signed: bool) -> Self {
        let mut table = match values {
            Values::Offset(offset) => return Self { offset: offset as i32, table: [0; 16] },
            Values::Table(table) => table,
        };
        let (offset, mut code) = (if signed { 0 } else { reach(values, 4) as i32 }, 0);
        while code < table.len() {
            table[code] = (table[code] as i32 + offset) as i8;
            code += 1;
        }
        Self { offset, table }
    }
}

/// The largest size of the values that codes of `bits` bits have.
pub(super) const fn reach(values: Values, bits: usize) -> usize {
    match values {
        Values::Offset(0) => (1 << bits) - 1,
        Values::Offset(offset) => {
            let above = (1 << bits) - 1 - offset as usize;
            if above > offset as usize { above } else { offset as usize }
        }
        Values::Table(table) => {
            let (mut largest, mut code) = (0, 0);
            while code < table.len() {
                if table[code].unsigned_abs() > largest {
                    largest = table[code].unsigned_abs();
                }
                code += 1;
            }
            largest as usize
        }
    }
}

/// Writes the records of every token's activations, for codes that exceed their values by `offset`.
///
/// # Safety
/// The CPU must have `I`'s features.
pub(super) unsafe fn write_records<I: Isa, S: Shaped>(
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
                    write_token::<S>(I::DOT, offset, input, records);
                }
            },
        );
    }
}

#[inline(always)]
fn write_token<S: Shaped>(dot: Dot, offset: i32, input: &[u32], records: &mut [u32]) {
    let shape = S::SHAPE;
    let blocks = input.chunks_exact(BLOCK_HEADER + shape.words);
    for (block, record) in blocks.zip(records.chunks_exact_mut(shape.record_words())) {
        let (header, codes) = block.split_at(BLOCK_HEADER);
        record[0] = header[0];
        record[shape.codes_at()..].copy_from_slice(codes);
        let parts = shape.codes_at() - 1;
        for part in 0..parts {
            let [first, second] = match parts {
                1 => [i32::from(header[1] as i16), header[1] as i32 >> 16],
                _ => half_sums(&codes[part * shape.words / parts..][..shape.words / parts]),
            };
            record[1 + part] = match (shape.has_min(), dot) {
                (true, _) => ((first + second) as f32).to_bits(),
                (_, Dot::Pairs) => {
                    (-offset * first) as u32 & 0xffff | ((-offset * second) as u32) << 16
                }
                _ => (-offset * (first + second)) as u32,
            };
        }
    }
}

/// The sums of the first two and of the last two codes of each word.
#[inline(always)]
fn half_sums(words: &[u32]) -> [i32; 2] {
    let mut sums = 0;
    for word in words {
        let raised = word ^ 0x8080_8080;
        sums += (raised & 0x00ff_00ff) + (raised >> 8 & 0x00ff_00ff);
    }
    let excess = 256 * words.len() as i32;
    [(sums & 0xffff) as i32 - excess, (sums >> 16) as i32 - excess]
}
