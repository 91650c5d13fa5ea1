//! The kernels, and the WGSL that each is put together from.

use std::fmt;

use coli_kernels::format::{Codes, Format, Integer, Layout, MXFP8_GROUP, Packing, Values};
use coli_kernels::{Form, Precision};
use serde::{Deserialize, Serialize};

use super::codes::{self, Number};

macro_rules! wgsl {
    ($($file:literal),*) => { concat!($(include_str!(concat!("shaders/", $file, ".wgsl"))),*) };
}

/// The columns that float activations are summed over at a time, but in MXFP8.
const RUN: usize = 128;
/// The group size that stands for a whole row.
const WHOLE_ROW: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Runs a list of instructions on each row.
    Rows,
    Gemv(Matmul),
    Gemm(Matmul),
    Attention(Number),
    FoldRuns,
    UnmaskedAttention,
    IndexScores(Number),
    DeltaRule,
    CopyState,
    ReadBank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmul {
    pub format: Format,
    /// The size of the activations' int8 blocks, unless they are floats.
    pub block: Option<u8>,
}

impl Matmul {
    pub fn new(format: Format, form: Form) -> Self {
        let block = match form.precision {
            Precision::Int8 { block } => Some(block),
            Precision::F32 | Precision::Bf16 => None,
        };
        Self { format, block }
    }
}

/// How the kernels are written for one driver. Every variant gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variant {
    /// The driver rounds twice in `fma`, so it is emulated.
    pub unfused: bool,
    /// Int8 codes are multiplied in f32.
    pub float_dot: bool,
    /// The threads that work on one row; at least 64.
    pub row_threads: u32,
}

impl Kernel {
    pub fn source(self, variant: Variant) -> String {
        let own = match self {
            Self::Rows => {
                format!("const THREADS = {}u;\n", variant.row_threads)
                    + wgsl!("rows", "elementwise", "state")
            }
            Self::Gemv(matmul) if matmul.block.is_some() => {
                weights(matmul, variant) + wgsl!("gemv", "gemv_int8")
            }
            Self::Gemv(matmul) => weights(matmul, variant) + wgsl!("gemv", "gemv_f32"),
            Self::Gemm(matmul) if matmul.block.is_some() => {
                weights(matmul, variant) + wgsl!("gemm_int8")
            }
            Self::Gemm(matmul) => weights(matmul, variant) + wgsl!("gemm_f32"),
            Self::Attention(number) => {
                constants(&[("ELEMENT", number as usize)]) + wgsl!("keys", "softmax", "attention")
            }
            Self::FoldRuns => wgsl!("softmax", "fold_runs").into(),
            Self::IndexScores(number) => {
                constants(&[("ELEMENT", number as usize)]) + wgsl!("keys", "index_scores")
            }
            Self::UnmaskedAttention => wgsl!("unmasked_attention").into(),
            Self::DeltaRule => wgsl!("delta_rule").into(),
            Self::CopyState => wgsl!("copy_state").into(),
            Self::ReadBank => wgsl!("read_bank").into(),
        };
        let unfused = format!("const UNFUSED = {};\n", variant.unfused);
        [&unfused, &codes::declarations(), wgsl!("common"), &own].concat()
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemv(matmul) => write!(out, "GEMV of {}", matmul.format),
            Self::Gemm(matmul) => write!(out, "GEMM of {}", matmul.format),
            other => write!(out, "{other:?}"),
        }
    }
}

fn constants(named: &[(&str, usize)]) -> String {
    named.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}

/// The functions that decode a format, and the rest that both matmul kernels build on.
fn weights(Matmul { format, block }: Matmul, variant: Variant) -> String {
    let floats = |quad: &str, words: usize, widened: &str| {
        format!(
            "alias Quad = {quad};\nfn widen(quad: Quad) -> vec4<f32> {{ return {widened}; }}\n{}{}",
            constants(&[("QUAD_WORDS", words)]),
            wgsl!("floats")
        )
    };
    let quantised = |own: String| {
        let dot = if variant.float_dot { wgsl!("float_dot") } else { wgsl!("packed_dot") };
        let block = constants(&[("BLOCK", block.unwrap_or(16).into())]);
        [&own, &block, wgsl!("quantised"), dot].concat()
    };
    let decoder = match format {
        Format::F32 => floats("vec4<f32>", 4, "quad"),
        Format::F16 => {
            floats("vec2<u32>", 2, "vec4(unpack2x16float(quad.x), unpack2x16float(quad.y))")
        }
        Format::Bf16 => floats("vec2<u32>", 2, "vec4(widen_bf16(quad.x), widen_bf16(quad.y))"),
        Format::Fp8 => wgsl!("fp8").into(),
        Format::Mxfp8 => wgsl!("mxfp8").into(),
        Format::Integer(own) => quantised(integer(own)),
        Format::Planar(own) => quantised(planar(own.layout())),
    };
    let run = if format == Format::Mxfp8 { MXFP8_GROUP } else { RUN };
    decoder + &constants(&[("RUN", run)]) + wgsl!("product")
}

fn integer(Integer { codes, group, scale }: Integer) -> String {
    let values = match codes {
        Codes::Int8 | Codes::Int4 => Values::Offset(8),
        Codes::Fp4 | Codes::Lattice => Values::Table(codes.values()),
    };
    let sizes = constants(&[
        ("CODE_BITS", codes.bits()),
        ("GROUP", if group == 0 { WHOLE_ROW } else { group.into() }),
        ("HEADER_WORDS", scale.header_bytes() / 4),
        ("SCALE_WORDS", scale.group_bytes() / 4),
    ]);
    sizes + &code_values(values) + wgsl!("integer")
}

fn planar(layout: Layout) -> String {
    let (low_bits, high_bits, index_lines) = match layout.codes {
        Packing::Planes { low, high } => (low, high, 0),
        // A sign is the fourth bit of a code.
        Packing::Grid(grid) => (3, grid.high_bits, grid.index_lines()),
    };
    let sizes = constants(&[
        ("GROUP", layout.group),
        ("GROUP_WORDS", layout.group_bytes() / 4),
        ("SCALE_SPAN", layout.span),
        ("FIELD_BITS", layout.scale_bits),
        ("FIELDS_AT", layout.scales_at() / 4),
        ("HIGH_AT", layout.high_at() / 4),
        ("BLOCKS_AT", layout.blocks_at() / 4),
        ("BLOCK_LINES", layout.block_bytes() / 64),
        ("LOW_BITS", low_bits),
        ("HIGH_BITS", high_bits),
        ("INDEX_LINES", index_lines),
    ]);
    let scales =
        format!("const HAS_MIN = {};\nconst FACTOR = {:?}f;\n", layout.has_min, layout.factor);
    sizes + &scales + &code_values(layout.values) + wgsl!("planar")
}

fn code_values(values: Values) -> String {
    let (offset, table) = match values {
        Values::Offset(offset) => (offset, None),
        Values::Table(table) => (0, Some(table)),
    };
    let mut text = format!("const TABULATED = {};\nconst OFFSET = {offset}u;\n", table.is_some());
    for (index, four) in table.unwrap_or_default().as_chunks::<4>().0.iter().enumerate() {
        let [a, b, c, d] = four.map(|value| value as u8);
        text += &format!("const VALUES_{index} = vec4<u32>({a}, {b}, {c}, {d});\n");
    }
    text
}
