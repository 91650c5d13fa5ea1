//! Kernel sets: the two matmul kernels that everything else is built from, once for each
//! instruction set.
//!
//! `scalar.rs` defines both results, and every other set gives the same bits. `int8` and `float`
//! are written over the operations of `isa.rs`. To add a set, implement those and [`KernelSet`] in
//! a new file, and list it in [`Kernel::supported`], which also tests it.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod choice;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod int8;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operands;
mod scalar;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::fmt;

pub use choice::Trial;
pub use operands::Lanes;
use operands::{FloatProduct, Order, Panels};
pub use tile::{Tile, TilePart};

use crate::format::{Format, PANEL, PLANAR_BLOCK};

/// The kernels for one instruction set. An implementation keeps its type private, and hands out a
/// value only on a CPU that can run it.
trait KernelSet: Sync {
    /// The name by which `COLI_KERNEL` chooses the set.
    fn name(&self) -> &'static str;

    fn tiling(&self) -> &'static Tiling;

    /// Computes [`Kernel::float_matmul`].
    ///
    /// # Safety
    /// The arguments must have passed that function's checks.
    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>);

    /// Computes [`Kernel::matmul_int8`].
    ///
    /// # Safety
    /// The arguments must have passed that function's checks.
    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], out: Tile<f32>);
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
    /// How far ahead of its reads the float kernel prefetches weights, at least.
    pub prefetch_bytes: usize,
}

/// A kernel set that this CPU can run. Its methods check the bounds that the kernels rely on.
#[derive(Clone, Copy)]
pub struct Kernel(&'static dyn KernelSet);

impl Kernel {
    const SCALAR: Self = Self(&scalar::Scalar);

    /// The sets that this CPU offers, from the scalar one to the widest.
    pub fn supported() -> Vec<Self> {
        let sets: &[Option<&'static dyn KernelSet>] = &[
            Some(&scalar::Scalar),
            #[cfg(target_arch = "x86_64")]
            avx2::detect(),
            #[cfg(target_arch = "x86_64")]
            vnni::detect_avx_vnni(),
            #[cfg(target_arch = "x86_64")]
            vnni::detect_avx512(),
            #[cfg(target_arch = "aarch64")]
            neon::detect(),
        ];
        sets.iter().flatten().copied().map(Self).collect()
    }

    /// The supported sets, and those that can be emulated.
    #[cfg(test)]
    pub(crate) fn testable() -> Vec<Self> {
        let emulated: &[Option<&'static dyn KernelSet>] = &[
            #[cfg(target_arch = "x86_64")]
            vnni::emulated::detect_avx_vnni(),
            #[cfg(target_arch = "x86_64")]
            vnni::emulated::detect_avx512(),
        ];
        Self::supported().into_iter().chain(emulated.iter().flatten().copied().map(Self)).collect()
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
        self.float_matmul(FloatProduct { lanes, inputs, start, order: Order::Chain }, out);
    }

    /// Adds the matmul of f32 `inputs` and panels of a float `format` to `out`, in runs of columns.
    pub(crate) fn add_panels(
        self,
        format: Format,
        panels: &Lanes,
        inputs: &[&[f32]],
        out: &mut Tile<f32>,
    ) {
        self.float_matmul(
            FloatProduct { lanes: panels, inputs, start: 0, order: Order::of_panels(format) },
            out,
        );
    }

    fn float_matmul(self, product: FloatProduct, out: &mut Tile<f32>) {
        let FloatProduct { lanes, inputs, start, order } = product;
        if lanes.depth == 0 || lanes.groups == 0 {
            return;
        }
        let scales =
            lanes.depth.div_ceil(order.run_depth()).saturating_mul(lanes.scale_bytes(order));
        let last = lanes.depth_stride.saturating_mul(lanes.depth - 1).saturating_add(scales);
        let last = last.saturating_add(lanes.group_stride.saturating_mul(lanes.groups - 1));
        assert!(last.saturating_add(PANEL * lanes.element.bytes()) <= lanes.bytes.len());
        assert!(inputs.iter().all(|input| input.len() >= start.saturating_add(lanes.depth)));
        assert!(out.rows() >= inputs.len() && out.cols() / PANEL >= lanes.groups);
        // SAFETY: the bounds were asserted above.
        unsafe { self.0.accumulate(product, out) }
    }

    /// Sets `out` to the matmul of the quantised panels in `bytes` and `inputs`, which were
    /// quantised to int8 in blocks of `block`.
    pub(crate) fn matmul_int8(
        self,
        format: Format,
        cols: usize,
        bytes: &[u8],
        block: usize,
        inputs: &[&[u32]],
        out: &mut Tile<f32>,
    ) {
        let longest = match format {
            Format::Integer(integer) => integer.block(),
            Format::Planar(_) => PLANAR_BLOCK,
            float => panic!("{float} weights take no integer activations"),
        };
        assert!(matches!(block, 16 | 32 | 64) && block <= longest && format.is_valid() && cols > 0);
        let panel_bytes = format.panel_bytes(cols);
        let bytes = &bytes[..out.cols().div_ceil(PANEL) * panel_bytes];
        let weights = Panels { format, cols, block, panel_bytes, bytes };
        assert!(inputs.iter().all(|input| input.len() == weights.blocks() * weights.block_words()));
        // Planar weights meet shorter blocks only if they share their input with NVFP4.
        let rare = matches!(format, Format::Planar(_)) && block < PLANAR_BLOCK;
        let set = if rare { Self::SCALAR.0 } else { self.0 };
        // SAFETY: the panels were sliced to size, and the inputs' lengths were asserted above.
        unsafe { set.matmul_int8(&weights, inputs, out.skip_cols(0)) };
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
