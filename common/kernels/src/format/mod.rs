//! Weight formats: the layouts that kernels read, and the encodings that publishers write.
//!
//! Kernels read *panels* of sixteen rows, interleaved so that one SIMD lane is one output row.
//! A result then has the same bits at any vector width and batch size.

mod element;
pub(crate) mod encoding;
mod form;
mod fp8;
mod grids;
mod integer;
mod mxfp8;
mod planar;
mod quantise;
mod rotation;
mod tiny;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use element::{Element, FP8_FACTOR};
pub use encoding::{
    BlockScale, Dtype, Encoding, Evidence, FlatSizes, Ggml, GgmlType, Source, Transposed, ggml_type,
};
pub(crate) use form::BLOCK_HEADER;
pub use form::{Form, Precision};
pub(crate) use fp8::{FP8_GROUP, FP8_GROUP_BYTES, FP8_SCALE_BYTES};
pub use integer::{Codes, Integer, Scale};
pub(crate) use integer::{UNIT, UNIT_ORDER};
pub(crate) use mxfp8::MXFP8_GROUP_BYTES;
pub use mxfp8::{MXFP8_GROUP, widen_e8m0};
pub use planar::{Grid, Layout, Packing, Planar, Values};
pub(crate) use planar::{HALF_LINE_BYTES, LINE_BYTES, PLANAR_BLOCK};
pub(crate) use rotation::rotate;
pub use rotation::rotation_segments;

/// The rows in a panel.
pub const PANEL: usize = 16;

/// One column of a panel.
pub type Column = [f32; PANEL];

/// A layout that the kernels read directly. Each costs code in every kernel set, so there are few,
/// and many encodings share one. The serialised names are stored and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    F32,
    F16,
    Bf16,
    Fp8,
    Mxfp8,
    Integer(Integer),
    Planar(Planar),
}

impl Format {
    /// This and [`Self::INT8`] are what `--quant` writes.
    pub const INT4: Self =
        Self::Integer(Integer { codes: Codes::Int4, group: 64, scale: Scale::F16 });
    pub const INT8: Self =
        Self::Integer(Integer { codes: Codes::Int8, group: 64, scale: Scale::F16 });

    /// False for a description, from a file or a peer, that no kernel can run.
    pub fn is_valid(self) -> bool {
        match self {
            Self::Integer(integer) => integer.is_valid(),
            _ => true,
        }
    }

    /// The bits of a weight, without its share of the scales.
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(integer) => integer.codes.bits(),
            Self::Planar(planar) => planar.layout().bits(),
            _ => self.element().map_or(0, |element| element.bytes() * 8),
        }
    }

    /// The type of each weight, unless the format is an integer one.
    pub fn element(self) -> Option<Element> {
        match self {
            Self::F32 => Some(Element::F32),
            Self::F16 => Some(Element::F16),
            Self::Bf16 => Some(Element::Bf16),
            Self::Fp8 | Self::Mxfp8 => Some(Element::Fp8),
            Self::Integer(_) | Self::Planar(_) => None,
        }
    }

    pub fn panel_bytes(self, cols: usize) -> usize {
        match self {
            Self::Integer(integer) => integer.panel_bytes(cols),
            Self::Planar(planar) => planar.layout().panel_bytes(cols),
            Self::Fp8 => fp8::panel_bytes(cols),
            Self::Mxfp8 => mxfp8::panel_bytes(cols),
            float => cols * PANEL * float.bits() / 8,
        }
    }

    pub fn matrix_bytes(self, rows: usize, cols: usize) -> usize {
        rows.div_ceil(PANEL) * self.panel_bytes(cols)
    }

    /// The form in which a matmul with these weights takes its activations.
    pub fn input_form(self, exact: bool) -> Form {
        let precision = match self {
            Self::Integer(integer) if !exact => Precision::Int8 { block: integer.block() as u8 },
            Self::Planar(_) if !exact => Precision::Int8 { block: PLANAR_BLOCK as u8 },
            Self::Fp8 | Self::Mxfp8 if !exact => Precision::Bf16,
            _ => Precision::F32,
        };
        let rotated = matches!(self, Self::Integer(Integer { codes: Codes::Lattice, .. }));
        Form { precision, rotated }
    }

    /// Dequantises one panel. This is the reference for what its bytes mean.
    pub fn decode_panel(self, panel: &[u8], columns: &mut [Column]) {
        match self {
            Self::F32 => Element::F32.decode(panel, columns.as_flattened_mut()),
            Self::F16 => Element::F16.decode(panel, columns.as_flattened_mut()),
            Self::Bf16 => Element::Bf16.decode(panel, columns.as_flattened_mut()),
            Self::Fp8 => fp8::decode_panel(panel, columns),
            Self::Mxfp8 => mxfp8::decode_panel(panel, columns),
            Self::Integer(integer) => integer.decode_panel(panel, columns),
            Self::Planar(planar) => planar.decode_panel(panel, columns),
        }
    }

    /// Whether weights can be rounded to this format here; the rest only come from publishers.
    pub fn is_writable(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
            || self == Self::INT4
            || self == Self::INT8
    }

    /// Rounds one panel to this format, which must be writable.
    pub fn encode_panel(self, columns: &[Column], panel: &mut [u8]) {
        assert!(self.is_writable(), "weights cannot be rounded to {self}");
        match (self, self.element()) {
            (Self::Integer(integer), _) => quantise::encode_panel(integer, columns, panel),
            (_, Some(element)) => element.encode(columns.as_flattened(), panel),
            (_, None) => unreachable!("only integer formats lack an element"),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => out.write_str("f32"),
            Self::F16 => out.write_str("f16"),
            Self::Bf16 => out.write_str("bf16"),
            Self::Fp8 => out.write_str("fp8"),
            Self::Mxfp8 => out.write_str("mxfp8"),
            Self::Integer(integer) => integer.fmt(out),
            Self::Planar(planar) => planar.fmt(out),
        }
    }
}
