//! The two products that everything else is built from, once per instruction set.
//!
//! `scalar.rs` defines both results, and every other kernel gives the same bits.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::OnceLock;

use anyhow::{Result, anyhow};

pub use tile::Tile;

use crate::activations::BLOCK_HEADER;
use crate::format::{Column, Element, Integer, PANEL};

/// Far enough ahead to hide the latency of memory, near enough to stay in the first cache.
pub(crate) const PREFETCH_BYTES: usize = 768;
/// Integer panels read side by side while memory is the limit. Two distant streams deliver about
/// 15% more than one, and four less again, since their prefetches crowd each other out.
const STREAMS: usize = 2;
/// With more tokens arithmetic is the limit, and a single panel stays in the first cache.
pub(crate) const STREAMED_TOKENS: usize = 8;

/// A kernel set. Holding one proves that this CPU can run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Isa);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Isa {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// The right-hand side of [`Kernel::accumulate`]: `depth` steps of `groups` × 16 numbers.
#[derive(Clone, Copy)]
pub struct Lanes<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub depth: usize,
    pub groups: usize,
    /// Bytes from one step to the next.
    pub depth_stride: usize,
    /// Bytes from one group of sixteen lanes to the next.
    pub group_stride: usize,
    /// Bytes from what is read now to what will be read soon, with wrapping. Only a hint.
    pub prefetch: usize,
}

/// Integer panels that are read side by side.
struct IntegerPanels<'a> {
    format: Integer,
    cols: usize,
    /// The block in which the activations were rounded.
    block: usize,
    blocks: usize,
    blocks_per_group: usize,
    panels: &'a [&'a [u8]],
    /// Output columns from one panel's sums to the next one's.
    spacing: usize,
}

impl IntegerPanels<'_> {
    fn block_words(&self) -> usize {
        BLOCK_HEADER + self.block / 4
    }

    /// Writes one panel's sums for each token.
    #[inline(always)]
    fn store(&self, panel: usize, sums: &[Column], out: &mut Tile<f32>) {
        for (token, sums) in sums.iter().enumerate() {
            out.store(token, panel * self.spacing, sums);
        }
    }

    /// For each block in turn, where its scales and its codes lie in a panel.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    fn block_offsets(&self) -> impl Iterator<Item = (usize, usize)> {
        let Integer { codes, scale, .. } = self.format;
        let per_group = self.blocks_per_group;
        let block_bytes = self.block / crate::format::UNIT * codes.unit_bytes();
        let (mut scales, mut next, mut left_in_group) = (0, scale.header_bytes(), 0);
        (0..self.blocks).map(move |_| {
            if left_in_group == 0 {
                (scales, next, left_in_group) = (next, next + scale.group_bytes(), per_group);
            }
            left_in_group -= 1;
            next += block_bytes;
            (scales, next - block_bytes)
        })
    }
}

impl Kernel {
    /// Slowest first.
    pub fn supported() -> Vec<Self> {
        let mut kernels = vec![Self(Isa::Scalar)];
        #[cfg(target_arch = "x86_64")]
        kernels.extend(avx2::detected().then_some(Self(Isa::Avx2)));
        #[cfg(target_arch = "aarch64")]
        kernels.extend(neon::detected().then_some(Self(Isa::Neon)));
        kernels
    }

    /// The one that `COLI_KERNEL` names, or else the fastest.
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
        *SELECTED.get_or_init(|| Self::from_env().unwrap_or(Self(Isa::Scalar)))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Isa::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => "neon",
        }
    }

    /// For each step `k` in order: `out[t][lane] = fma(inputs[t][start + k], lanes[k][lane], ..)`.
    pub fn accumulate(self, lanes: &Lanes, inputs: &[&[f32]], start: usize, out: &mut Tile<f32>) {
        if lanes.depth == 0 || lanes.groups == 0 {
            return;
        }
        let last = lanes.depth_stride.saturating_mul(lanes.depth - 1);
        let last = last.saturating_add(lanes.group_stride.saturating_mul(lanes.groups - 1));
        assert!(last.saturating_add(PANEL * lanes.element.bytes()) <= lanes.bytes.len());
        assert!(inputs.iter().all(|input| input.len() >= start.saturating_add(lanes.depth)));
        assert!(out.rows() >= inputs.len() && out.cols() / PANEL >= lanes.groups);
        match self.0 {
            Isa::Scalar => scalar::accumulate(lanes, inputs, start, out),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `self` proves the CPU's features, and the bounds were asserted above.
            Isa::Avx2 => unsafe { avx2::accumulate(lanes, inputs, start, out) },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as for AVX2.
            Isa::Neon => unsafe { neon::accumulate(lanes, inputs, start, out) },
        }
    }

    /// Sets each row of `out` to the product of a matrix and that row of activations, which were
    /// rounded in blocks of `block`.
    pub(crate) fn multiply_integers(
        self,
        (format, cols, bytes): (Integer, usize, &[u8]),
        block: usize,
        inputs: &[&[u32]],
        out: &mut Tile<f32>,
    ) {
        assert!(matches!(block, 16 | 32 | 64) && block <= format.block());
        assert!(format.group_cols(cols).is_multiple_of(block));
        let streams = if inputs.len() > STREAMED_TOKENS { 1 } else { STREAMS };
        let (count, size) = (out.cols().div_ceil(PANEL), format.panel_bytes(cols));
        let run = count.div_ceil(streams);
        let (blocks, blocks_per_group) = (cols.div_ceil(block), format.group_cols(cols) / block);
        let spacing = run * PANEL;
        let layout =
            IntegerPanels { format, cols, block, blocks, blocks_per_group, panels: &[], spacing };
        assert!(inputs.iter().all(|input| input.len() == blocks * layout.block_words()));

        for first in 0..run {
            let (mut panels, mut used) = ([&bytes[..0]; STREAMS], 0);
            while used < streams && first + used * run < count {
                panels[used] = &bytes[(first + used * run) * size..][..size];
                used += 1;
            }
            let weights = IntegerPanels { panels: &panels[..used], ..layout };
            let out = out.skip_cols(first * PANEL);
            match self.0 {
                Isa::Scalar => scalar::multiply_integers(&weights, inputs, out),
                #[cfg(target_arch = "x86_64")]
                // SAFETY: `self` proves the CPU's features. There are one or two panels, and each
                // panel and input holds `blocks` blocks.
                Isa::Avx2 => unsafe { avx2::multiply_integers(&weights, inputs, out) },
                #[cfg(target_arch = "aarch64")]
                // SAFETY: as for AVX2.
                Isa::Neon => unsafe { neon::multiply_integers(&weights, inputs, out) },
            }
        }
    }
}

/// Widens F16 values if the CPU can and they come in whole runs of eight, and says whether it did.
/// `half` would make a call for each eight, unless the whole program is compiled for F16C.
#[cfg(target_arch = "x86_64")]
pub(crate) fn try_widen_f16(bytes: &[u8], values: &mut [f32]) -> bool {
    let suits = avx2::detected() && values.len().is_multiple_of(8);
    if suits {
        // SAFETY: the CPU's features were just checked.
        unsafe { avx2::widen_f16(bytes, values) };
    }
    suits
}

/// Runs plain Rust compiled for the widest vectors at hand; its results cannot change. Only code
/// that is inlined gains, so mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if avx2::detected() {
        // SAFETY: the CPU's features were just checked.
        return unsafe { avx2::with_features(work) };
    }
    work()
}
