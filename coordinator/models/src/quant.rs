//! The quantisation recipe: a format for each part that a matrix can play.

use std::fmt;
use std::str::FromStr;

use coli_kernels::format::Format;

/// What `--quant` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    Int8,
    Int4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// These are most of the bytes: experts, MLPs, query and output projections.
    Bulk,
    /// These are small and fragile, so they never go below int8: keys, values, low-rank projections, gates, the head.
    Sensitive,
    /// This is rounded as `Sensitive` is, but only one row is read for a token.
    Embedding,
    /// These are left as stored, since rounding would change decisions: routers, indexers' weights.
    Wide,
}

impl Quant {
    /// The most faithful comes first.
    pub const ALL: [Self; 2] = [Self::Int8, Self::Int4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// A draft layer in int4 guesses too badly to be worth running.
    pub fn of_layer(self, draft: bool) -> Self {
        if draft { Self::Int8 } else { self }
    }

    /// The format for a matrix that the file holds as `stored`. Rounding that saves no bits is left undone.
    pub fn format(self, role: Role, stored: Format) -> Format {
        let wanted = match (self, role) {
            (_, Role::Wide) => stored,
            (Self::Int4, Role::Bulk) => Format::INT4,
            _ => Format::INT8,
        };
        // FP8 is no smaller as int8, but its kernel is slower.
        let is_fp8 = matches!(stored, Format::Fp8 | Format::Mxfp8);
        if wanted.bits() < stored.bits() || is_fp8 { wanted } else { stored }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl FromStr for Quant {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|quant| quant.name().eq_ignore_ascii_case(name))
            .ok_or("use int4 or int8")
    }
}
