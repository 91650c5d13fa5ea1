//! ggml's quantised types, as GGUF files hold them: each row is a run of blocks, scales inside.

#[cfg(test)]
mod reference;
mod repack;
mod transpose;

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Codec, Encoding, PanelRows};
use crate::format::{Codes, Format, Integer, Planar, Scale};

/// A quantised ggml type that the kernels can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ggml {
    Q8_0,
    Q4_0,
    Mxfp4,
    Nvfp4,
    Planar(Planar),
}

/// What a file's reader must know of a type, whether or not the kernels can run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GgmlType {
    pub name: &'static str,
    pub block_cols: usize,
    pub block_bytes: usize,
}

/// The type with this id, if its size is known.
pub fn ggml_type(id: u32) -> Option<GgmlType> {
    let (name, block_cols, block_bytes) = match id {
        0 => ("F32", 1, 4),
        1 => ("F16", 1, 2),
        2 => ("Q4_0", 32, 18),
        3 => ("Q4_1", 32, 20),
        6 => ("Q5_0", 32, 22),
        7 => ("Q5_1", 32, 24),
        8 => ("Q8_0", 32, 34),
        10 => ("Q2_K", 256, 84),
        11 => ("Q3_K", 256, 110),
        12 => ("Q4_K", 256, 144),
        13 => ("Q5_K", 256, 176),
        14 => ("Q6_K", 256, 210),
        15 => ("Q8_K", 256, 292),
        16 => ("IQ2_XXS", 256, 66),
        17 => ("IQ2_XS", 256, 74),
        18 => ("IQ3_XXS", 256, 98),
        19 => ("IQ1_S", 256, 50),
        20 => ("IQ4_NL", 32, 18),
        21 => ("IQ3_S", 256, 110),
        22 => ("IQ2_S", 256, 82),
        23 => ("IQ4_XS", 256, 136),
        24 => ("I8", 1, 1),
        25 => ("I16", 1, 2),
        26 => ("I32", 1, 4),
        27 => ("I64", 1, 8),
        28 => ("F64", 1, 8),
        29 => ("IQ1_M", 256, 56),
        30 => ("BF16", 1, 2),
        34 => ("TQ1_0", 256, 54),
        35 => ("TQ2_0", 256, 66),
        39 => ("MXFP4", 32, 17),
        40 => ("NVFP4", 64, 36),
        41 => ("Q1_0", 128, 18),
        42 => ("Q2_0", 64, 18),
        43 => ("F8_E4M3", 1, 1),
        _ => return None,
    };
    Some(GgmlType { name, block_cols, block_bytes })
}

impl Encoding {
    /// The encoding of a matrix with this ggml type id, or the reason why it has none.
    pub fn from_ggml(id: u32) -> Result<Self> {
        if let Some(ggml) = Ggml::all().find(|ggml| ggml.id() == id) {
            return Ok(Self::Ggml(ggml));
        }
        let name = match (id, ggml_type(id)) {
            (0, _) => return Ok(Self::F32),
            (1, _) => return Ok(Self::F16),
            (30, _) => return Ok(Self::Bf16),
            (34 | 35, Some(known)) => format!("the ternary type {}", known.name),
            (_, Some(known)) => format!("the type {}", known.name),
            (65 | 66, _) => format!("Unsloth's private type {id}"),
            (133, _) => "ik_llama.cpp's type Q6_0".into(),
            (137..=141, _) => format!("ik_llama.cpp's type IQ{}_K", id - 135),
            (144..=146 | 152 | 156 | 157, _) => format!("one of ik_llama.cpp's KS types ({id})"),
            (153..=155 | 158, _) => format!("one of ik_llama.cpp's trellis types ({id})"),
            (202..=399, _) => format!("one of ik_llama.cpp's row-interleaved types ({id})"),
            _ => format!("the unknown type {id}"),
        };
        bail!(
            "it has {name}, which is not supported; choose a file in one of llama.cpp's usual \
             types, such as Q4_K_M, IQ4_XS or Q8_0"
        )
    }
}

impl Ggml {
    pub fn all() -> impl Iterator<Item = Self> {
        let integers = [Self::Q8_0, Self::Q4_0, Self::Mxfp4, Self::Nvfp4];
        integers.into_iter().chain(Planar::ALL.map(Self::Planar))
    }

    /// The number by which a file names the type.
    pub fn id(self) -> u32 {
        match self {
            Self::Q4_0 => 2,
            Self::Planar(Planar::Q4_1) => 3,
            Self::Planar(Planar::Q5_0) => 6,
            Self::Planar(Planar::Q5_1) => 7,
            Self::Q8_0 => 8,
            Self::Planar(Planar::Q2K) => 10,
            Self::Planar(Planar::Q3K) => 11,
            Self::Planar(Planar::Q4K) => 12,
            Self::Planar(Planar::Q5K) => 13,
            Self::Planar(Planar::Q6K) => 14,
            Self::Planar(Planar::Iq2Xxs) => 16,
            Self::Planar(Planar::Iq2Xs) => 17,
            Self::Planar(Planar::Iq3Xxs) => 18,
            Self::Planar(Planar::Iq1S) => 19,
            Self::Planar(Planar::Iq4Nl) => 20,
            Self::Planar(Planar::Iq3S) => 21,
            Self::Planar(Planar::Iq2S) => 22,
            Self::Planar(Planar::Iq4Xs) => 23,
            Self::Planar(Planar::Iq1M) => 29,
            Self::Mxfp4 => 39,
            Self::Nvfp4 => 40,
            Self::Planar(Planar::Q1_0) => 41,
            Self::Planar(Planar::Q2_0) => 42,
        }
    }

    fn kind(self) -> GgmlType {
        ggml_type(self.id()).expect("every type that runs has a size")
    }
}

impl fmt::Display for Ggml {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.kind().name)
    }
}

impl Codec for Ggml {
    fn format(&self) -> Format {
        let in_32s = |codes| Format::Integer(Integer { codes, group: 32, scale: Scale::F16 });
        match *self {
            Self::Q8_0 => in_32s(Codes::Int8),
            Self::Q4_0 => in_32s(Codes::Int4),
            Self::Mxfp4 => Encoding::Mxfp4.format(),
            Self::Nvfp4 => Encoding::Nvfp4.format(),
            Self::Planar(planar) => Format::Planar(planar),
        }
    }

    fn name(&self) -> String {
        self.to_string()
    }

    fn is_valid(&self, cols: usize) -> bool {
        cols.is_multiple_of(self.kind().block_cols)
    }

    fn row_bytes(&self, cols: usize) -> usize {
        cols / self.kind().block_cols * self.kind().block_bytes
    }

    fn has_factor(&self) -> bool {
        *self == Self::Nvfp4
    }

    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        repack::pack_panel(*self, rows, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        let GgmlType { block_cols, block_bytes, .. } = self.kind();
        let block = &row.weights[col / block_cols * block_bytes..][..block_bytes];
        reference::decode(*self, block, col % block_cols)
    }
}

#[cfg(test)]
pub(super) use reference::make_scales_ordinary;

#[cfg(test)]
mod tests {
    use super::super::tests::{FACTOR, decode_row};
    use super::*;

    #[test]
    fn every_type_gives_the_values_of_ggmls_dequantisers() {
        let (rows, cols) = (3, 512);
        let file = std::fs::read(coli_testkit::fixture("ggml-blocks.bin")).unwrap();
        let (mut rest, mut seen) = (&file[..], Vec::new());
        while let Some(id) = rest.split_off(..4) {
            let encoding = Encoding::from_ggml(bytemuck::pod_read_unaligned(id)).unwrap();
            let stored = rest.split_off(..encoding.stored_bytes(rows, cols)).unwrap();
            let values: Vec<f32> =
                bytemuck::pod_collect_to_vec(rest.split_off(..rows * cols * 4).unwrap());
            let factor = if encoding.has_factor() { FACTOR } else { 1.0 };
            for (stored, values) in stored.chunks(stored.len() / rows).zip(values.chunks(cols)) {
                let expected: Vec<f32> = values.iter().map(|value| value * factor).collect();
                assert_eq!(decode_row(encoding, cols, stored, &[]), expected, "{encoding}");
            }
            seen.push(encoding);
        }
        assert!(Ggml::all().all(|ggml| seen.contains(&Encoding::Ggml(ggml))));
    }

    #[test]
    fn panels_are_little_larger_than_the_file_and_keep_its_name() {
        for encoding in Ggml::all().map(Encoding::Ggml) {
            let (format, stored) = (encoding.format(), encoding.stored_bytes(512, 512));
            assert!(format.matrix_bytes(512, 512) * 100 <= stored * 109, "{encoding}");
            if let Format::Planar(planar) = format {
                assert_eq!(planar.to_string(), encoding.to_string());
                assert_eq!(Planar::ALL[planar as usize], planar);
            }
        }
    }

    #[test]
    fn other_types_are_refused_by_name() {
        for (id, name) in [
            (35, "the ternary type TQ2_0"),
            (43, "F8_E4M3"),
            (66, "Unsloth's"),
            (139, "ik_llama.cpp's type IQ4_K"),
            (153, "trellis"),
            (u32::MAX, "unknown type 4294967295"),
        ] {
            assert!(Encoding::from_ggml(id).unwrap_err().to_string().contains(name), "{id}");
        }
    }
}
