//! Encodings: the ways in which a matrix lies in a file.
//!
//! Each has a file here with its sizes, its recognition, its lossless repacking into a [`Format`]
//! and a reference decoder. To add one, implement [`Codec`] in a new file, give it a variant of
//! [`Encoding`], and list it in [`RECOGNISERS`] and in the tests' `encodings`.

mod colibri;
mod compressed;
mod e8;
mod evidence;
mod float;
mod fp8;
mod ggml;
mod interleave;
mod mxfp4;
mod mxfp8;
mod nvfp4;
mod packed;
#[cfg(test)]
pub(crate) mod tests;

use std::array::from_fn;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

pub use evidence::{Dtype, Evidence, FlatSizes};
pub use float::Transposed;
pub use fp8::BlockScale;
pub use ggml::{Ggml, GgmlType, ggml_type};

use super::{Format, PANEL};
use crate::cpu::vectorised_narrowly;

/// The first match wins, so where colibri's sizes are ambiguous this is its order of preference.
const RECOGNISERS: &[fn(&Evidence) -> Option<Encoding>] = &[
    float::recognise,
    e8::recognise,
    colibri::recognise,
    compressed::recognise,
    fp8::recognise,
    mxfp4::recognise,
    mxfp8::recognise,
    nvfp4::recognise,
];

/// How a matrix lies in a file. The serialised names are stored and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    /// E4M3 with a scale for each 128 × 128 weights.
    Fp8(BlockScale),
    /// E4M3 with a scale for each row.
    Fp8Rows(BlockScale),
    /// E4M3 with a power-of-two scale for each 32 × 32 weights.
    Mxfp8,
    /// compressed-tensors' 4-bit integers, with a bf16 scale for each group of columns.
    CompressedInt4 {
        group: u16,
    },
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
    /// A quantised type of GGUF files.
    Ggml(Ggml),
    /// Our own container: panels, ready for the kernels.
    Packed(Format),
}

/// The bytes of some rows of a stored matrix.
pub struct Source<'a> {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    /// Every `step`th stored row is wanted.
    pub step: usize,
    /// The number of stored rows before the first wanted one that share its row of scales.
    pub scale_phase: usize,
    pub weights: &'a [u8],
    pub scales: &'a [u8],
    /// The scale of the whole matrix, if [`Encoding::has_factor`].
    pub factor: f32,
}

/// The sixteen stored rows that become one panel.
struct PanelRows<'a> {
    cols: usize,
    weights: [&'a [u8]; PANEL],
    scales: [&'a [u8]; PANEL],
    factor: f32,
}

/// What one encoding defines. The methods of [`Encoding`] with the same names say what each means.
trait Codec {
    fn format(&self) -> Format;

    fn name(&self) -> String {
        self.format().to_string()
    }

    fn is_valid(&self, _cols: usize) -> bool {
        true
    }

    fn row_bytes(&self, cols: usize) -> usize {
        cols * self.format().bits() / 8
    }

    fn scale_row_bytes(&self, _cols: usize) -> usize {
        0
    }

    fn rows_per_scale(&self) -> usize {
        1
    }

    fn has_factor(&self) -> bool {
        false
    }

    fn stored_bytes(&self, rows: usize, cols: usize) -> usize {
        let scales = rows.div_ceil(self.rows_per_scale()) * self.scale_row_bytes(cols);
        rows * self.row_bytes(cols) + scales
    }

    /// Writes one panel. Mark it `#[inline(always)]`, so that it is compiled for wide vectors.
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]);

    fn pack(&self, source: &Source, out: &mut [u8]) {
        let Source { rows, cols, step, scale_phase, factor, .. } = *source;
        let (row_bytes, scale_bytes) = (self.row_bytes(cols), self.scale_row_bytes(cols));
        for (index, panel) in out.chunks_exact_mut(self.format().panel_bytes(cols)).enumerate() {
            // A short last panel repeats its last row; those lanes' results are never used.
            let stored = |lane: usize| (index * PANEL + lane).min(rows - 1) * step;
            let scale_row = |lane| (scale_phase + stored(lane)) / self.rows_per_scale();
            let weights = from_fn(|lane| &source.weights[stored(lane) * row_bytes..][..row_bytes]);
            let scales =
                from_fn(|lane| &source.scales[scale_row(lane) * scale_bytes..][..scale_bytes]);
            vectorised_narrowly(
                #[inline(always)]
                || self.pack_panel(&PanelRows { cols, weights, scales, factor }, panel),
            );
        }
    }

    /// The reference decoder, which reads one weight from its stored row without any panel.
    #[cfg(test)]
    fn decode(&self, row: &tests::StoredRow, col: usize) -> f64;
}

impl Encoding {
    #[inline(always)]
    fn with_codec<R>(self, call: impl FnOnce(&dyn Codec) -> R) -> R {
        match self {
            Self::F32 => call(&float::Float(Format::F32)),
            Self::F16 => call(&float::Float(Format::F16)),
            Self::Bf16 => call(&float::Float(Format::Bf16)),
            Self::Fp8(scale) => call(&fp8::Fp8 { scale, by_row: false }),
            Self::Fp8Rows(scale) => call(&fp8::Fp8 { scale, by_row: true }),
            Self::CompressedInt4 { group } => call(&compressed::CompressedInt4 { group }),
            Self::Mxfp4 => call(&mxfp4::Mxfp4),
            Self::Mxfp8 => call(&mxfp8::Mxfp8),
            Self::Nvfp4 => call(&nvfp4::Nvfp4),
            Self::Colibri { bits, group } => call(&colibri::Colibri { bits, group }),
            Self::E8 => call(&e8::E8),
            Self::Ggml(ggml) => call(&ggml),
            Self::Packed(format) => call(&packed::Packed(format)),
        }
    }

    /// The encoding of a matrix of `cols` columns, or the reason why it has none.
    pub fn recognise(evidence: &Evidence, cols: usize) -> Result<Self> {
        let found = RECOGNISERS.iter().find_map(|recognise| recognise(evidence));
        let encoding = found.ok_or_else(|| anyhow!(evidence.objection()))?;
        ensure!(encoding.is_valid(cols), "it cannot be {encoding} with {cols} columns");
        Ok(encoding)
    }

    /// False for a description, from a file or a peer, that cannot be read at this width.
    pub fn is_valid(self, cols: usize) -> bool {
        self.with_codec(|codec| codec.is_valid(cols) && codec.format().is_valid())
    }

    /// The kernel format that holds these weights without loss.
    pub fn format(self) -> Format {
        self.with_codec(|codec| codec.format())
    }

    /// The bytes of one row of weights. This is 0 for panels, whose rows are interleaved.
    pub fn row_bytes(self, cols: usize) -> usize {
        self.with_codec(|codec| codec.row_bytes(cols))
    }

    /// The bytes of one row of the scale tensor, or 0 if there is none.
    pub fn scale_row_bytes(self, cols: usize) -> usize {
        self.with_codec(|codec| codec.scale_row_bytes(cols))
    }

    /// How many rows of weights share a row of the scale tensor.
    pub fn rows_per_scale(self) -> usize {
        self.with_codec(|codec| codec.rows_per_scale())
    }

    /// Whether a third tensor holds one f32 that scales the whole matrix.
    pub fn has_factor(self) -> bool {
        self.with_codec(|codec| codec.has_factor())
    }

    /// The bytes of a matrix in the file, with its scales.
    pub fn stored_bytes(self, rows: usize, cols: usize) -> usize {
        self.with_codec(|codec| codec.stored_bytes(rows, cols))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.with_codec(|codec| codec.name()))
    }
}

impl Source<'_> {
    /// Repacks the rows into panels of [`Encoding::format`].
    pub fn pack(&self, out: &mut [u8]) {
        assert_eq!(out.len(), self.encoding.format().matrix_bytes(self.rows, self.cols));
        self.encoding.with_codec(|codec| codec.pack(self, out));
    }
}
