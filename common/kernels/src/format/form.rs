//! The forms in which a matmul takes its activations.

use serde::{Deserialize, Serialize};

/// The words before the codes of an int8 block. The first is its scale. The second is two i16: the
/// sums of the first and of the second half of each four codes, with which a kernel that offsets
/// the weights takes the offset out again.
pub(crate) const BLOCK_HEADER: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    F32,
    Bf16,
    /// Each block of 16, 32 or 64 values is quantised with an f32 scale of its own.
    Int8 {
        block: u8,
    },
}

/// What a weight format needs done to its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Form {
    pub precision: Precision,
    pub rotated: bool,
}

impl Form {
    /// A form that serves the formats of both, if there is one.
    pub fn shared_with(self, other: Self) -> Option<Self> {
        let precision = match (self.precision, other.precision) {
            (Precision::Int8 { block: a }, Precision::Int8 { block: b }) => {
                Precision::Int8 { block: a.min(b) }
            }
            (a, b) if a == b => a,
            _ => Precision::F32,
        };
        (self.rotated == other.rotated).then_some(Self { precision, ..self })
    }

    /// The 32-bit words of one row in memory.
    pub fn row_words(self, cols: usize) -> usize {
        match self.precision {
            Precision::Int8 { block } => {
                cols.div_ceil(block.into()) * (BLOCK_HEADER + usize::from(block) / 4)
            }
            _ => cols,
        }
    }

    /// The bytes of one row on the wire.
    pub fn wire_bytes(self, cols: usize) -> usize {
        match self.precision {
            Precision::F32 => cols * 4,
            Precision::Bf16 => cols * 2,
            Precision::Int8 { block } => cols.div_ceil(block.into()) * (4 + usize::from(block)),
        }
    }
}
