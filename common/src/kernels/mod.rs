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
pub(crate) const PREFETCH_BYTES: usize = 2048;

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

/// One integer panel, checked against the activations that it will meet.
struct IntegerPanel<'a> {
    format: Integer,
    bytes: &'a [u8],
    cols: usize,
    block: usize,
}

impl IntegerPanel<'_> {
    fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block)
    }

    fn block_words(&self) -> usize {
        BLOCK_HEADER + self.block / 4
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

    /// Multiplies one panel by rows of activations that were rounded in blocks of `block`.
    pub(crate) fn integer_panel(
        self,
        (format, bytes, cols): (Integer, &[u8], usize),
        block: usize,
        inputs: &[&[u32]],
        out: &mut [Column],
    ) {
        let panel = IntegerPanel { format, bytes, cols, block };
        assert!(matches!(block, 16 | 32 | 64) && block <= format.block());
        assert!(
            format.group_cols(cols).is_multiple_of(block)
                && bytes.len() == format.panel_bytes(cols)
        );
        let words = panel.blocks() * panel.block_words();
        assert!(inputs.len() == out.len() && inputs.iter().all(|input| input.len() == words));
        match self.0 {
            Isa::Scalar => scalar::integer_panel(&panel, inputs, out),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `self` proves the CPU's features, and the lengths were asserted above.
            Isa::Avx2 => unsafe { avx2::integer_panel(&panel, inputs, out) },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as for AVX2.
            Isa::Neon => unsafe { neon::integer_panel(&panel, inputs, out) },
        }
    }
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
