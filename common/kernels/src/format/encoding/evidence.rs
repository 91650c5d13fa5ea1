//! What a file's header tells of a matrix's encoding.

use std::fmt;

use serde::Deserialize;

use super::Encoding;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    #[serde(rename = "F8_E4M3")]
    E4m3,
    #[serde(rename = "F8_E8M0")]
    E8m0,
    I8,
    U8,
    I32,
    I64,
    /// Any other type, which is tolerated in tensors that are never read.
    #[serde(other)]
    Other,
}

impl Dtype {
    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::I64 => Some(8),
            Self::F32 | Self::I32 => Some(4),
            Self::F16 | Self::Bf16 => Some(2),
            Self::E4m3 | Self::E8m0 | Self::I8 | Self::U8 => Some(1),
            Self::Other => None,
        }
    }
}

/// Types are spelled as in safetensors.
impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::E4m3 => out.write_str("F8_E4M3"),
            Self::E8m0 => out.write_str("F8_E8M0"),
            Self::Other => out.write_str("an unsupported type"),
            plain => out.write_str(&format!("{plain:?}").to_uppercase()),
        }
    }
}

/// The facts from which [`Encoding::recognise`] decides.
#[derive(Clone, Copy, Debug)]
pub enum Evidence<'a> {
    /// Publishers give each encoding its own pair of types.
    Dtypes { weights: Dtype, scales: Option<Dtype> },
    /// compressed-tensors gives each row its own scales, one for every `group` columns. 0 is the
    /// whole row.
    RowScales { weights: Dtype, scales: Dtype, group: usize },
    /// FP8 whose scales have the shape for blocks of 32 × 32.
    SmallBlocks { scales: Dtype },
    /// colibri stores every encoding as flat bytes and f32 scales, so only the sizes differ.
    Sizes(FlatSizes<'a>),
}

#[derive(Clone, Copy, Debug)]
pub struct FlatSizes<'a> {
    pub rows: usize,
    pub cols: usize,
    pub weight_bytes: u64,
    pub scale_bytes: u64,
    /// colibri's name for the encoding, which only some of its files record.
    pub stamp: Option<&'a str>,
}

impl FlatSizes<'_> {
    /// Whether the weights fit `encoding`, and any stamp is one of its `names`.
    pub(super) fn weights_fit(&self, encoding: Encoding, names: &[&str]) -> bool {
        encoding.is_valid(self.cols)
            && (self.rows * encoding.row_bytes(self.cols)) as u64 == self.weight_bytes
            && self.stamp.is_none_or(|stamp| names.contains(&stamp))
    }

    /// Like [`Self::weights_fit`], and the scales must fit too.
    pub(super) fn fit(&self, encoding: Encoding, names: &[&str]) -> bool {
        let total = encoding.stored_bytes(self.rows, self.cols) as u64;
        self.weights_fit(encoding, names) && total - self.weight_bytes == self.scale_bytes
    }
}

impl Evidence<'_> {
    /// What to tell the user when no encoding matches.
    pub(super) fn objection(&self) -> String {
        match *self {
            Self::Dtypes { weights, scales: None } => {
                format!("it is {weights}, and its scales are missing")
            }
            Self::Dtypes { weights, scales: Some(scales) }
            | Self::RowScales { weights, scales, .. } => {
                format!("it is {weights} with {scales} scales, which is not supported")
            }
            Self::SmallBlocks { scales } => {
                format!(
                    "it is FP8 in blocks of 32 x 32, whose scales must be F8_E8M0 and not {scales}"
                )
            }
            Self::Sizes(FlatSizes { stamp: Some(stamp @ "int4-rans256-g0"), .. }) => format!(
                "it is in colibri's entropy-coded archive form {stamp}; unpack it with colibri first"
            ),
            Self::Sizes(FlatSizes { stamp: Some(stamp), .. }) => {
                format!("it is stamped {stamp:?}, which contradicts its sizes")
            }
            Self::Sizes(FlatSizes { rows, cols, weight_bytes, scale_bytes, .. }) => format!(
                "{weight_bytes} bytes and {} scales fit no format at the shape {rows} x {cols} that the config implies",
                scale_bytes / 4
            ),
        }
    }
}
