//! Panels of small integers with a scale per group of columns.
//!
//! A panel is a header (only with [`Scale::E4m3`]) and then, group by group, sixteen scales and
//! the group's *units*. A unit is eight columns. With 4-bit codes it is 64 bytes, four for each
//! row, even columns in the low nibbles. With 8-bit codes it is 64 bytes for the even columns and
//! 64 for the odd. Columns are padded to a whole block.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::element::{widen_f16, widen_fp8};
use super::{Column, PANEL};
use crate::cpu::vectorised_narrowly;

/// The columns in a unit.
pub(crate) const UNIT: usize = 8;
/// The order of a unit's columns, in weights and in rounded activations alike.
pub(crate) const UNIT_ORDER: [usize; UNIT] = [0, 2, 4, 6, 1, 3, 5, 7];

/// A block-quantised format: each weight is an integer code times its group's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Integer {
    pub codes: Codes,
    /// The columns that share a scale: a multiple of 16, or 0 for the whole row.
    pub group: u16,
    pub scale: Scale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codes {
    /// A code is a byte in two's complement.
    Int8,
    /// A code is its nibble minus 8.
    Int4,
    /// A code is its nibble's E2M1 value, doubled to make it an integer.
    Fp4,
    /// A nibble is a sign and one of the eight magnitudes of the E8 grid. Rows are stored rotated.
    Lattice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    F16,
    F32,
    /// A byte `s` means 2^(s - 128), which is MXFP4's scale, halved because its codes are doubled.
    E8m0,
    /// An FP8 byte is multiplied by the row's f32 in the panel's header.
    E4m3,
}

impl Codes {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Int8) { 8 } else { 4 }
    }

    pub(crate) const fn unit_bytes(self) -> usize {
        PANEL * self.bits()
    }

    /// The integer that each nibble stands for.
    pub const fn values(self) -> [i8; 16] {
        match self {
            Self::Int8 | Self::Int4 => [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7],
            Self::Fp4 => [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
            Self::Lattice => [2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31],
        }
    }

    /// The longest block for which half of a 4-bit dot product still fits 16 bits. Blocks decide
    /// how activations are rounded, so kernel sets with wider sums must use the same ones.
    const fn longest_block(self) -> usize {
        match self {
            Self::Int8 | Self::Int4 => 64,
            Self::Fp4 => 32,
            Self::Lattice => 16,
        }
    }

    /// Decodes a unit's integers as `[row][place in UNIT_ORDER]`.
    #[inline(always)]
    pub(crate) fn decode_unit(self, unit: &[u8]) -> [[i8; UNIT]; PANEL] {
        let values = self.values();
        std::array::from_fn(|row| {
            std::array::from_fn(|place| {
                let (odd, at) = (place / 4, row * 4 + place % 4);
                match self {
                    Self::Int8 => unit[odd * PANEL * 4 + at] as i8,
                    _ => values[usize::from(unit[at] >> (4 * odd) & 15)],
                }
            })
        })
    }
}

impl Scale {
    pub const fn header_bytes(self) -> usize {
        if matches!(self, Self::E4m3) { PANEL * 4 } else { 0 }
    }

    /// The bytes of one group's sixteen scales.
    pub const fn group_bytes(self) -> usize {
        match self {
            Self::F32 => PANEL * 4,
            Self::F16 => PANEL * 2,
            Self::E8m0 | Self::E4m3 => PANEL,
        }
    }

    #[inline(always)]
    pub(crate) fn decode(self, header: &[u8], scales: &[u8]) -> Column {
        let float = |bytes: &[u8], row: usize| f32::from_le_bytes(bytes.as_chunks().0[row]);
        std::array::from_fn(|row| match self {
            Self::F32 => float(scales, row),
            Self::F16 => widen_f16(u16::from_le_bytes(scales.as_chunks().0[row])),
            Self::E8m0 => f32::from_bits(u32::from(scales[row]) << 23) * 0.5,
            Self::E4m3 => widen_fp8(scales[row]) * float(header, row),
        })
    }
}

impl Integer {
    pub(super) fn is_valid(self) -> bool {
        self.group.is_multiple_of(16)
    }

    /// The columns whose activations share a scale, and whose dot product is exact.
    pub(crate) fn block(self) -> usize {
        let fits = |block: &usize| usize::from(self.group).is_multiple_of(*block);
        [64, 32].into_iter().find(fits).unwrap_or(16).min(self.codes.longest_block())
    }

    pub(crate) fn padded(self, cols: usize) -> usize {
        cols.next_multiple_of(self.block())
    }

    pub(crate) fn group_cols(self, cols: usize) -> usize {
        if self.group == 0 { self.padded(cols).max(UNIT) } else { usize::from(self.group) }
    }

    /// The bytes of a full group with its scales.
    pub fn group_bytes(self, cols: usize) -> usize {
        self.scale.group_bytes() + self.group_cols(cols) / UNIT * self.codes.unit_bytes()
    }

    pub(crate) fn panel_bytes(self, cols: usize) -> usize {
        let padded = self.padded(cols);
        let scales = padded.div_ceil(self.group_cols(cols)) * self.scale.group_bytes();
        self.scale.header_bytes() + scales + padded / UNIT * self.codes.unit_bytes()
    }

    /// Yields each group's decoded scales and the bytes of its units.
    #[inline(always)]
    pub(crate) fn groups(self, panel: &[u8], cols: usize) -> impl Iterator<Item = (Column, &[u8])> {
        let (header, groups) = panel.split_at(self.scale.header_bytes());
        groups.chunks(self.group_bytes(cols)).map(move |group| {
            let (scales, units) = group.split_at(self.scale.group_bytes());
            (self.scale.decode(header, scales), units)
        })
    }

    pub(super) fn decode_panel(self, panel: &[u8], columns: &mut [Column]) {
        let cols = columns.len();
        let groups = self.groups(panel, cols).zip(columns.chunks_mut(self.group_cols(cols)));
        let values = self.codes.values().map(f32::from);
        vectorised_narrowly(
            #[inline(always)]
            || {
                for ((scales, units), columns) in groups {
                    for (index, column) in columns.iter_mut().enumerate() {
                        let (odd, byte) = (index % 2, index % UNIT / 2);
                        let wide = self.codes == Codes::Int8;
                        let start = index / UNIT * self.codes.unit_bytes()
                            + usize::from(wide) * odd * PANEL * 4;
                        let words: &[[u8; 4]] = &units[start..].as_chunks().0[..PANEL];
                        for row in 0..PANEL {
                            let code = u32::from_le_bytes(words[row]) >> (8 * byte);
                            let value = if wide {
                                f32::from(code as i8)
                            } else {
                                values[(code >> (4 * odd) & 15) as usize]
                            };
                            column[row] = value * scales[row];
                        }
                    }
                }
            },
        );
    }
}

impl fmt::Display for Integer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.codes, self.scale, self.group) {
            (Codes::Fp4, Scale::E4m3, _) => out.write_str("nvfp4"),
            (Codes::Fp4, ..) => out.write_str("mxfp4"),
            (Codes::Lattice, ..) => out.write_str("e8"),
            (codes, _, 0) => write!(out, "int{}-row", codes.bits()),
            (codes, _, group) => write!(out, "int{}-g{group}", codes.bits()),
        }
    }
}
