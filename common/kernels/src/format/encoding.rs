//! The row-major encodings that publishers and colibri write.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::fp8::FP8_GROUP;
use super::{Codes, Format, Integer, Scale, lattice};

/// How a matrix lies in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    /// E4M3 with a scale for each 128 × 128 weights.
    Fp8(BlockScale),
    /// E2M1 nibbles with a power-of-two scale for each 32 columns.
    Mxfp4,
    /// E2M1 nibbles with an E4M3 scale for each 16 columns, and one f32 for the matrix.
    Nvfp4,
    /// colibri's integers of 8, 4, 3 or 2 bits, with an f32 scale per group; 0 is the whole row.
    Colibri {
        bits: u8,
        group: u16,
    },
    /// colibri's lattice code.
    E8,
    /// Our own container: panels, ready for the kernels.
    Packed(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockScale {
    F32,
    Bf16,
    E8m0,
}

impl BlockScale {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::E8m0 => 1,
        }
    }
}

impl Encoding {
    /// False for a description, from a file or a peer, that cannot be read at this width.
    pub fn is_valid(self, cols: usize) -> bool {
        let sound = match self {
            Self::Colibri { bits, group } => matches!((bits, group), (2 | 4 | 8, _) | (3, 64)),
            Self::E8 => cols.is_multiple_of(lattice::BLOCK),
            Self::Mxfp4 => cols.is_multiple_of(32),
            Self::Nvfp4 => cols.is_multiple_of(16),
            _ => true,
        };
        sound && self.format().is_valid()
    }

    /// The kernels' layout that holds these weights without loss.
    pub fn format(self) -> Format {
        let integer = |codes, group, scale| Format::Integer(Integer { codes, group, scale });
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
            Self::Fp8(_) => Format::Fp8,
            Self::Mxfp4 => integer(Codes::Fp4, 32, Scale::E8m0),
            Self::Nvfp4 => integer(Codes::Fp4, 16, Scale::E4m3),
            Self::Colibri { bits: 8, group } => integer(Codes::Int8, group, Scale::F32),
            Self::Colibri { group, .. } => integer(Codes::Int4, group, Scale::F32),
            Self::E8 => integer(Codes::Lattice, lattice::GROUP as u16, Scale::F32),
            Self::Packed(format) => format,
        }
    }

    /// Bytes of one row's weights; panels have no rows of their own.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self {
            Self::Colibri { bits: 3, .. } => cols.div_ceil(64) * 24,
            Self::Colibri { bits, .. } => (cols * usize::from(bits)).div_ceil(8),
            Self::E8 => cols / lattice::BLOCK * lattice::BLOCK_BYTES,
            Self::Packed(_) => 0,
            _ => cols * self.format().bits() / 8,
        }
    }

    /// Bytes of one row of the scale tensor.
    pub fn scale_row_bytes(self, cols: usize) -> usize {
        match self {
            Self::Fp8(scale) => cols.div_ceil(FP8_GROUP) * scale.bytes(),
            Self::Mxfp4 => cols / 32,
            Self::Nvfp4 => cols / 16,
            Self::Colibri { group: 0, .. } => 4,
            Self::Colibri { group, .. } => cols.div_ceil(usize::from(group)) * 4,
            _ => 0,
        }
    }

    /// Rows of weights that share a row of the scale tensor.
    pub fn rows_per_scale(self) -> usize {
        if matches!(self, Self::Fp8(_)) { FP8_GROUP } else { 1 }
    }

    /// Bytes of a matrix in the file, with its scales.
    pub fn stored_bytes(self, rows: usize, cols: usize) -> usize {
        if let Self::Packed(format) = self {
            return format.matrix_bytes(rows, cols);
        }
        let scales = rows.div_ceil(self.rows_per_scale()) * self.scale_row_bytes(cols);
        rows * self.row_bytes(cols) + scales
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Colibri { bits: 3, .. } => out.write_str("int3-g64"),
            Self::Colibri { bits: 2, .. } => out.write_str("int2-row"),
            _ => self.format().fmt(out),
        }
    }
}
