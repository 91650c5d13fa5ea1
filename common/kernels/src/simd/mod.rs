//! Kernel sets: the two matmul kernels that everything else is built from, once for each
//! instruction set.
//!
//! `scalar.rs` defines both results, and every other set gives the same bits. To add a set,
//! implement [`KernelSet`] in a new file and list it in [`Kernel::supported`], which also tests it.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operands;
mod scalar;
#[cfg(test)]
mod tests;
mod tile;

use std::fmt;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operands::BlockOffsets;
use operands::IntegerPanels;
pub use operands::Lanes;
pub use tile::{Tile, TilePart};

use crate::format::{Integer, PANEL};

/// The most panels that any kernel set may read side by side.
pub(crate) const MAX_STREAMS: usize = 8;

/// The kernels for one instruction set. An implementation keeps its type private, and hands out a
/// value only on a CPU that can run it.
trait KernelSet: Sync {
    /// The name by which `COLI_KERNEL` chooses the set.
    fn name(&self) -> &'static str;

    fn tiling(&self) -> &'static Tiling;

    /// Computes [`Kernel::accumulate`].
    ///
    /// # Safety
    /// The arguments must have passed that function's checks.
    unsafe fn accumulate(
        &self,
        lanes: &Lanes,
        inputs: &[&[f32]],
        start: usize,
        out: &mut Tile<f32>,
    );

    /// Computes [`Kernel::matmul_int8`] for at most [`Tiling::integer_streams`] panels.
    ///
    /// # Safety
    /// Each panel and each input must hold `weights.blocks` blocks.
    unsafe fn matmul_int8(&self, weights: &IntegerPanels, inputs: &[&[u32]], out: Tile<f32>);
}

/// The sizes in which a kernel set wants a matmul cut. They decide its speed, and never its bits.
///
/// With few tokens (a GEMV) memory is the limit, and several panels are read side by side as
/// *streams*. With more (a GEMM) arithmetic is the limit, and a single panel stays in the L1 cache.
pub(crate) struct Tiling {
    /// A task takes a multiple of this many tokens, which fills whole register tiles.
    pub tokens: usize,
    /// The streams of a GEMV with f32 activations.
    pub float_streams: usize,
    /// The most tokens that count as such a GEMV.
    pub float_gemv_tokens: usize,
    /// The streams of a GEMV with int8 activations.
    pub integer_streams: usize,
    /// The most tokens that count as such a GEMV.
    pub integer_gemv_tokens: usize,
    /// How far ahead of its reads a kernel prefetches weights.
    pub prefetch_bytes: usize,
}

/// A kernel set that this CPU can run. Its methods check the bounds that the kernels rely on.
#[derive(Clone, Copy)]
pub struct Kernel(&'static dyn KernelSet);

impl Kernel {
    /// The sets that this CPU can run, slowest first.
    pub fn supported() -> Vec<Self> {
        let sets: &[Option<&'static dyn KernelSet>] = &[
            Some(&scalar::Scalar),
            #[cfg(target_arch = "x86_64")]
            avx2::detect(),
            #[cfg(target_arch = "aarch64")]
            neon::detect(),
        ];
        sets.iter().flatten().copied().map(Self).collect()
    }

    /// The set that `COLI_KERNEL` names, or else the fastest.
    pub fn from_env() -> Result<Self> {
        let wanted = std::env::var("COLI_KERNEL").unwrap_or_default().trim().to_ascii_lowercase();
        let kernels = Self::supported();
        let suits = |kernel: &&Self| ["", "auto", kernel.name()].contains(&wanted.as_str());
        kernels.iter().rfind(suits).copied().ok_or_else(|| {
            let names: Vec<_> = kernels.iter().map(|kernel| kernel.name()).collect();
            anyhow!(
                "COLI_KERNEL={wanted} cannot run here; unset it or choose from {}",
                names.join(", ")
            )
        })
    }

    /// The process's kernel set. A program reports [`Self::from_env`]'s error when it starts.
    pub fn selected() -> Self {
        static SELECTED: OnceLock<Kernel> = OnceLock::new();
        *SELECTED.get_or_init(|| Self::from_env().unwrap_or(Self(&scalar::Scalar)))
    }

    pub fn name(self) -> &'static str {
        self.0.name()
    }

    pub(crate) fn tiling(self) -> &'static Tiling {
        self.0.tiling()
    }

    /// Adds the matmul of f32 `inputs` and `lanes` to `out`. For each step `k` in order, it sets
    /// `out[t][lane] = fma(inputs[t][start + k], lanes[k][lane], out[t][lane])`.
    pub fn accumulate(self, lanes: &Lanes, inputs: &[&[f32]], start: usize, out: &mut Tile<f32>) {
        if lanes.depth == 0 || lanes.groups == 0 {
            return;
        }
        let last = lanes.depth_stride.saturating_mul(lanes.depth - 1);
        let last = last.saturating_add(lanes.group_stride.saturating_mul(lanes.groups - 1));
        assert!(last.saturating_add(PANEL * lanes.element.bytes()) <= lanes.bytes.len());
        assert!(inputs.iter().all(|input| input.len() >= start.saturating_add(lanes.depth)));
        assert!(out.rows() >= inputs.len() && out.cols() / PANEL >= lanes.groups);
        // SAFETY: the bounds were asserted above.
        unsafe { self.0.accumulate(lanes, inputs, start, out) }
    }

    /// Sets `out` to the matmul of the integer panels in `bytes` and `inputs`, which were quantised
    /// to int8 in blocks of `block`.
    pub(crate) fn matmul_int8(
        self,
        format: Integer,
        cols: usize,
        bytes: &[u8],
        block: usize,
        inputs: &[&[u32]],
        out: &mut Tile<f32>,
    ) {
        assert!(matches!(block, 16 | 32 | 64) && block <= format.block());
        assert!(format.group_cols(cols).is_multiple_of(block));
        let Tiling { integer_streams, integer_gemv_tokens, .. } = *self.tiling();
        let streams = if inputs.len() > integer_gemv_tokens { 1 } else { integer_streams };
        let (count, size) = (out.cols().div_ceil(PANEL), format.panel_bytes(cols));
        let run = count.div_ceil(streams);
        let (blocks, blocks_per_group) = (cols.div_ceil(block), format.group_cols(cols) / block);
        let spacing = run * PANEL;
        let layout =
            IntegerPanels { format, cols, block, blocks, blocks_per_group, panels: &[], spacing };
        assert!(inputs.iter().all(|input| input.len() == blocks * layout.block_words()));

        let mut panels = [&bytes[..0]; MAX_STREAMS];
        for first in 0..run {
            let mut used = 0;
            while used < streams && first + used * run < count {
                panels[used] = &bytes[(first + used * run) * size..][..size];
                used += 1;
            }
            let weights = IntegerPanels { panels: &panels[..used], ..layout };
            let out = out.skip_cols(first * PANEL);
            // SAFETY: the panels were sliced to size, and the inputs' lengths were asserted above.
            unsafe { self.0.matmul_int8(&weights, inputs, out) };
        }
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
