//! Panels with two levels of scales and narrow codes, which hold ggml's types at about their size.
//!
//! A *line* is a 32-bit word for each of a panel's rows. A *unit* is eight columns, and decodes to
//! a line of nibbles, lowest column first. A *block* is four units. `docs/formats.md` gives the
//! layout that [`Layout`] describes.

use std::array::from_fn;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Column, Element, PANEL, UNIT, grids};

/// The columns in a block, which are also those of a block of activations.
pub(crate) const PLANAR_BLOCK: usize = 32;
pub(crate) const LINE_BYTES: usize = PANEL * 4;
/// The bytes of an f16 for each row.
pub(crate) const HALF_LINE_BYTES: usize = PANEL * 2;

pub(super) type Line = [u32; PANEL];

/// A format whose codes lie in bit planes or index a grid, named after the ggml type that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Planar {
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_0,
    Q1_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Iq3Xxs,
    Iq3S,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq1S,
    Iq1M,
}

/// All that a kernel knows of a [`Planar`] format. A weight is its code's value times its span's
/// scale, plus its span's minimum.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The columns that share an f16 scale, and an f16 minimum.
    pub group: usize,
    /// The columns that share the small *fields* by which those two are multiplied: 16 or 32.
    pub span: usize,
    /// The bits of a field: 8, 4, or 0 if every field is 1.
    pub scale_bits: usize,
    pub has_min: bool,
    /// A power of two by which every scale is multiplied.
    pub factor: f32,
    pub codes: Packing,
    pub values: Values,
}

#[derive(Clone, Copy, Debug)]
pub enum Packing {
    /// A code's `low` bits lie in as many lines of its block, and its `high` bits in the next.
    Planes {
        low: usize,
        high: usize,
    },
    Grid(Grid),
}

/// Codes that come several at a time from a table of points.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// A nibble for each of `width` columns. There are `256 << high_bits` points.
    pub points: &'static [u32],
    pub width: usize,
    /// The bits of an index above its low byte.
    pub high_bits: usize,
    /// Whether each block ends in a plane that gives the top bit of each code.
    pub signed: bool,
}

/// The integer that a code stands for.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// The code minus this.
    Offset(i8),
    Table([i8; 16]),
}

/// One block of a panel, decoded.
pub(crate) struct Block {
    /// Column after column.
    pub values: [[i8; PANEL]; PLANAR_BLOCK],
    /// One for each span.
    pub scales: [Column; 2],
    pub mins: [Column; 2],
}

impl Planar {
    /// In the order of their discriminants.
    pub const ALL: [Self; 19] = {
        use Planar::*;
        [
            Q4_1, Q5_0, Q5_1, Q2_0, Q1_0, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Iq3Xxs, Iq3S,
            Iq2Xxs, Iq2Xs, Iq2S, Iq1S, Iq1M,
        ]
    };

    pub const fn layout(self) -> Layout {
        const IQ4: Values = Values::Table([
            -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
        ]);
        const IQ3_XXS: Values = Values::signed([2, 6, 10, 14, 18, 22, 26, 31]);
        const IQ3_S: Values = Values::signed([1, 3, 5, 7, 9, 11, 13, 15]);
        const IQ2: Values = Values::signed([8, 25, 43, 0, 0, 0, 0, 0]);
        const IQ1: Values = Values::Table([-7, 1, 9, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        const SIGN: Values = Values::Table([-1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        use Values::Offset;
        match self {
            Self::Q4_1 => Layout::planes(4, 0, Offset(0)).with_min(),
            Self::Q5_0 => Layout::planes(4, 1, Offset(16)),
            Self::Q5_1 => Layout::planes(4, 1, Offset(0)).with_min(),
            Self::Q2_0 => Layout { group: 64, ..Layout::planes(2, 0, Offset(1)) },
            Self::Q1_0 => Layout { group: 128, ..Layout::planes(1, 0, SIGN) },
            Self::Q2K => Layout::planes(2, 0, Offset(0)).with_fields(16, 4).with_min(),
            Self::Q3K => Layout::planes(2, 1, Offset(4)).with_fields(16, 8),
            Self::Q4K => Layout::planes(4, 0, Offset(0)).with_fields(32, 8).with_min(),
            Self::Q5K => Layout::planes(4, 1, Offset(0)).with_fields(32, 8).with_min(),
            Self::Q6K => Layout::planes(4, 2, Offset(32)).with_fields(16, 8),
            Self::Iq4Nl => Layout::planes(4, 0, IQ4),
            Self::Iq4Xs => Layout::planes(4, 0, IQ4).with_fields(32, 8),
            Self::Iq3Xxs => Layout::grid(&grids::IQ3_XXS, 4, IQ3_XXS, 0.5).with_fields(32, 4),
            Self::Iq3S => Layout::grid(&grids::IQ3_S, 4, IQ3_S, 1.0).with_fields(32, 4),
            Self::Iq2Xxs => Layout::grid(&grids::IQ2_XXS, 8, IQ2, 0.125).with_fields(32, 4),
            Self::Iq2Xs => Layout::grid(&grids::IQ2_XS, 8, IQ2, 0.125).with_fields(16, 4),
            Self::Iq2S => Layout::grid(&grids::IQ2_S, 8, IQ2, 0.125).with_fields(16, 4),
            Self::Iq1S => Layout::grid(&grids::IQ1, 8, IQ1, 0.125).with_fields(32, 4),
            Self::Iq1M => Layout::grid(&grids::IQ1, 8, IQ1, 0.125).with_fields(16, 4),
        }
    }

    pub(super) fn decode_panel(self, panel: &[u8], columns: &mut [Column]) {
        let layout = self.layout();
        for (index, columns) in columns.chunks_mut(PLANAR_BLOCK).enumerate() {
            let Block { values, scales, mins } = layout.decode_block(panel, index);
            for (at, (column, values)) in columns.iter_mut().zip(values).enumerate() {
                let span = usize::from(at >= layout.span);
                *column =
                    from_fn(|row| f32::from(values[row]) * scales[span][row] + mins[span][row]);
            }
        }
    }
}

impl Values {
    /// The table in which a code's top bit means minus.
    const fn signed(magnitudes: [i8; 8]) -> Self {
        let (mut table, mut rank) = ([0; 16], 0);
        while rank < 8 {
            (table[rank], table[8 + rank]) = (magnitudes[rank], -magnitudes[rank]);
            rank += 1;
        }
        Self::Table(table)
    }
}

impl Grid {
    /// The lines of a block that hold the low bytes of its indices.
    pub const fn index_lines(&self) -> usize {
        UNIT / self.width
    }
}

impl Layout {
    const fn planes(low: usize, high: usize, values: Values) -> Self {
        let (group, span, codes) = (PLANAR_BLOCK, PLANAR_BLOCK, Packing::Planes { low, high });
        Self { group, span, scale_bits: 0, has_min: false, factor: 1.0, codes, values }
    }

    const fn grid(points: &'static [u32], width: usize, values: Values, factor: f32) -> Self {
        let high_bits = (points.len() / 256).ilog2() as usize;
        let signed = matches!(values, Values::Table(table) if table[8] != 0);
        let codes = Packing::Grid(Grid { points, width, high_bits, signed });
        Self { codes, factor, ..Self::planes(0, 0, values) }
    }

    const fn with_fields(self, span: usize, scale_bits: usize) -> Self {
        Self { group: 256, span, scale_bits, ..self }
    }

    const fn with_min(self) -> Self {
        Self { has_min: true, ..self }
    }

    /// The blocks in a group.
    pub const fn blocks(&self) -> usize {
        self.group / PLANAR_BLOCK
    }

    /// The spans in a block.
    pub const fn spans(&self) -> usize {
        PLANAR_BLOCK / self.span
    }

    /// The fields of a span: its scale's, and perhaps its minimum's.
    pub const fn span_fields(&self) -> usize {
        1 + self.has_min as usize
    }

    /// Where in a group its fields start.
    pub const fn scales_at(&self) -> usize {
        self.span_fields() * HALF_LINE_BYTES
    }

    /// Where in a group the high bits of its grid indices start.
    pub const fn high_at(&self) -> usize {
        let fields = self.group / self.span * self.span_fields();
        self.scales_at() + fields * self.scale_bits / 8 * PANEL
    }

    /// Where in a group its first block starts.
    pub const fn blocks_at(&self) -> usize {
        let high_lines = match self.codes {
            Packing::Planes { .. } => 0,
            Packing::Grid(grid) => self.blocks() * grid.index_lines() * grid.high_bits / 8,
        };
        self.high_at() + high_lines * LINE_BYTES
    }

    pub const fn block_bytes(&self) -> usize {
        match self.codes {
            Packing::Planes { low, high } => (low + high) * LINE_BYTES,
            Packing::Grid(grid) => (grid.index_lines() + grid.signed as usize) * LINE_BYTES,
        }
    }

    pub const fn group_bytes(&self) -> usize {
        self.blocks_at() + self.blocks() * self.block_bytes()
    }

    pub(super) fn panel_bytes(&self, cols: usize) -> usize {
        cols.div_ceil(self.group) * self.group_bytes()
    }

    /// The whole bits of a weight's code.
    pub(super) fn bits(&self) -> usize {
        (self.group_bytes() - self.high_at()) * 8 / (self.group * PANEL)
    }

    /// Decodes a panel's block. This is the reference for what its bytes mean.
    #[inline(never)]
    pub(crate) fn decode_block(&self, panel: &[u8], index: usize) -> Block {
        let (group, block) =
            (&panel[index / self.blocks() * self.group_bytes()..], index % self.blocks());
        let mut halves = [[0.0; PANEL]; 2];
        Element::F16.decode(group, halves[..self.span_fields()].as_flattened_mut());
        let (mut scales, mut mins) = ([[0.0; PANEL]; 2], [[0.0; PANEL]; 2]);
        for span in 0..self.spans() {
            let first = (block * self.spans() + span) * self.span_fields();
            let fields = self.fields(group, first);
            scales[span] = from_fn(|row| halves[0][row] * self.factor * fields[row]);
            if self.has_min {
                let fields = self.fields(group, first + 1);
                mins[span] = from_fn(|row| halves[1][row] * fields[row]);
            }
        }
        let mut values = [[0; PANEL]; PLANAR_BLOCK];
        for (unit, columns) in values.chunks_exact_mut(UNIT).enumerate() {
            let [low, high] = self.nibbles(group, block, unit);
            for (at, column) in columns.iter_mut().enumerate() {
                let nibble = |word: u32| word >> (4 * at) & 15;
                let codes: Line = from_fn(|row| nibble(low[row]) | nibble(high[row]) << 4);
                *column = match self.values {
                    Values::Offset(offset) => codes.map(|code| code as i8 - offset),
                    Values::Table(table) => codes.map(|code| table[code as usize & 15]),
                };
            }
        }
        Block { values, scales, mins }
    }

    /// Each row's field of this number.
    #[inline(never)]
    fn fields(&self, group: &[u8], field: usize) -> Column {
        if self.scale_bits == 0 {
            return [1.0; PANEL];
        }
        let bytes = group[self.scales_at()..].as_chunks::<PANEL>().0[field * self.scale_bits / 8];
        let nibble = |byte: u8| f32::from(byte >> (4 * (field % 2)) & 15);
        match (self.scale_bits, self.codes) {
            (8, _) => bytes.map(|byte| f32::from(byte as i8)),
            (_, Packing::Planes { .. }) => bytes.map(nibble),
            (_, Packing::Grid(_)) => bytes.map(|byte| 2.0 * nibble(byte) + 1.0),
        }
    }

    /// The low and the high nibbles of a unit's codes.
    #[inline(never)]
    fn nibbles(&self, group: &[u8], block: usize, unit: usize) -> [Line; 2] {
        let lines = &group[self.blocks_at() + block * self.block_bytes()..];
        let grid = match self.codes {
            Packing::Grid(grid) => grid,
            Packing::Planes { low, high } => {
                let mut nibbles = [plane(lines, low, unit), [0; PANEL]];
                if high > 0 {
                    let above = plane(&lines[low * LINE_BYTES..], high, unit);
                    add_shifted(&mut nibbles[low / 4], above, low % 4);
                }
                return nibbles;
            }
        };
        let mut nibbles = [0; PANEL];
        for part in 0..grid.index_lines() {
            let index = unit * grid.index_lines() + part;
            let mut indices = line(lines, index / 4).map(|word| word >> (index % 4 * 8) & 255);
            if grid.high_bits > 0 {
                let bit = (block * grid.index_lines() + index / 4) * grid.high_bits;
                let high = line(&group[self.high_at()..], bit / 8)
                    .map(|word| word >> (index % 4 * 8 + bit % 8) & ((1 << grid.high_bits) - 1));
                add_shifted(&mut indices, high, 8);
            }
            add_shifted(&mut nibbles, indices.map(|index| grid.points[index as usize]), 16 * part);
        }
        if grid.signed {
            add_shifted(&mut nibbles, plane(&lines[grid.index_lines() * LINE_BYTES..], 1, unit), 3);
        }
        [nibbles, [0; PANEL]]
    }
}

#[inline(always)]
fn line(lines: &[u8], index: usize) -> Line {
    bytemuck::pod_read_unaligned(&lines[index * LINE_BYTES..][..LINE_BYTES])
}

/// A unit's nibbles from a plane of `bits` bits, in which `4 / bits` units share each line.
#[inline(always)]
fn plane(lines: &[u8], bits: usize, unit: usize) -> Line {
    let mask = 0x1111_1111 * ((1 << bits) - 1);
    line(lines, unit * bits / 4).map(|word| word >> (unit * bits % 4) & mask)
}

/// Sets in each word of `line` the bits of `more`, moved up by `shift`.
#[inline(always)]
pub(super) fn add_shifted(line: &mut Line, more: Line, shift: usize) {
    for row in 0..PANEL {
        line[row] |= more[row] << shift;
    }
}

impl fmt::Display for Planar {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Q4_1 => "Q4_1",
            Self::Q5_0 => "Q5_0",
            Self::Q5_1 => "Q5_1",
            Self::Q2_0 => "Q2_0",
            Self::Q1_0 => "Q1_0",
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
            Self::Iq4Nl => "IQ4_NL",
            Self::Iq4Xs => "IQ4_XS",
            Self::Iq3Xxs => "IQ3_XXS",
            Self::Iq3S => "IQ3_S",
            Self::Iq2Xxs => "IQ2_XXS",
            Self::Iq2Xs => "IQ2_XS",
            Self::Iq2S => "IQ2_S",
            Self::Iq1S => "IQ1_S",
            Self::Iq1M => "IQ1_M",
        })
    }
}
