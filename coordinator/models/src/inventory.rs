//! The dense tensors that a family has declared: where each is stored, and what it takes in RAM.

use std::ops::Range;

use anyhow::Result;
use coli_checkpoint::{Slice, Stored};
use coli_kernels::format::{Encoding, Format};

use crate::quant::{Quant, Role};

/// A dense matrix.
#[derive(Clone, Debug)]
pub struct MatrixPlan {
    pub slice: Slice,
    pub role: Role,
    /// It is transposed as it is loaded.
    pub transposed: bool,
    pub draft: bool,
    /// The layer that multiplies it, or `usize::MAX` for the head and a drafter.
    pub layer: usize,
    /// This is BF16 when only a config is described.
    pub encoding: Encoding,
    pub stored: Option<Stored>,
    /// Its place among the loaded weights.
    pub(crate) range: Range<usize>,
}

/// A tensor that conversion copies as it is.
#[derive(Clone, Debug)]
pub struct TensorPlan {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: TensorKind,
    pub draft: bool,
    /// When only a config is described, a table on disk is taken to be FP8.
    pub stored_bytes: u64,
    /// The file holds `-exp(x)` for each value `x`, as a GGUF does for rates of decay.
    pub(crate) is_negated_exp: bool,
    /// Its place among the loaded weights.
    pub(crate) range: Range<usize>,
}

/// Values that are loaded as a tensor's are, but that come from the config or the tokenizer.
pub(crate) struct ConstantPlan {
    pub bytes: Box<dyn Fn() -> Result<Vec<u8>> + Send + Sync>,
    /// Their offset among the loaded weights.
    pub start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    Floats,
    Integers,
    OnDisk,
}

impl TensorKind {
    /// The size of one value in RAM.
    pub fn resident_bytes(self) -> usize {
        match self {
            Self::Floats => 4,
            Self::Integers => 8,
            Self::OnDisk => 0,
        }
    }
}

impl MatrixPlan {
    /// Its rows and columns in RAM.
    pub fn resident_shape(&self) -> (usize, usize) {
        let (rows, cols) = (self.slice.rows, self.slice.cols());
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    /// Its format in RAM when the file holds it as `stored`.
    pub fn resident_format(&self, stored: Format, exact: bool) -> Format {
        match stored {
            Format::F32 | Format::F16 | Format::Bf16 => stored,
            _ if self.transposed && exact => Format::F32,
            _ if self.transposed => Format::F16,
            _ => stored,
        }
    }

    /// Its format in the file, after any `quant`.
    pub fn converted_format(&self, quant: Option<Quant>) -> Format {
        let stored = self.encoding.format();
        quant.map_or(stored, |quant| quant.of_layer(self.draft).format(self.role, stored))
    }

    pub fn resident_bytes(&self, quant: Option<Quant>, exact: bool) -> u64 {
        let (stored, (rows, cols)) = (self.converted_format(quant), self.resident_shape());
        self.resident_format(stored, exact).matrix_bytes(rows, cols) as u64
    }
}
