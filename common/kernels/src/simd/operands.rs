//! The weights' side of each matmul kernel.

use crate::format::{
    BLOCK_HEADER, Element, FP8_GROUP, FP8_SCALE_BYTES, Format, MXFP8_GROUP, PANEL,
};

/// A strided float matrix of `depth` steps of `groups` × 16 numbers, such as panels of weights or
/// a page of the KV cache.
#[derive(Clone, Copy)]
pub struct Lanes<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub depth: usize,
    pub groups: usize,
    /// The bytes from one step to the next.
    pub depth_stride: usize,
    /// The bytes from one group of sixteen lanes to the next.
    pub group_stride: usize,
    /// The bytes from what is read now to what will be read soon. It is a hint, and may wrap.
    pub prefetch: usize,
}

/// How a float kernel orders a sum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// One chain of fused multiply-adds, from the value that the output has.
    Chain,
    /// A chain from zero for each [`Run`], which then joins the output. FP8 has sixteen scales
    /// before each run, and its chains join by a fused multiply-add with those.
    Runs,
    /// The same for MXFP8, whose runs are shorter and whose scales are E8M0.
    ShortRuns,
}

impl Order {
    pub fn of_panels(format: Format) -> Self {
        if format == Format::Mxfp8 { Self::ShortRuns } else { Self::Runs }
    }

    /// The steps in a run, if there are runs.
    #[inline(always)]
    pub fn run_depth(self) -> usize {
        if self == Self::ShortRuns { MXFP8_GROUP } else { FP8_GROUP }
    }
}

/// The steps of one chain. One chain for a matmul's whole row would give a GPU too few threads.
pub(super) struct Run {
    pub first: usize,
    pub depth: usize,
    /// The bytes from a group's start to the run's first step.
    pub at: usize,
}

impl Lanes<'_> {
    /// The bytes that lie before each run's steps.
    #[inline(always)]
    pub(super) fn scale_bytes(&self, order: Order) -> usize {
        match (self.element, order) {
            (Element::Fp8, Order::Runs) => FP8_SCALE_BYTES,
            (Element::Fp8, Order::ShortRuns) => PANEL,
            _ => 0,
        }
    }

    #[inline(always)]
    pub(super) fn runs(&self, order: Order) -> impl Iterator<Item = Run> + use<> {
        let (Self { depth, depth_stride, .. }, scale_bytes) = (*self, self.scale_bytes(order));
        let (count, longest) = match order {
            Order::Chain => (1, depth),
            Order::Runs | Order::ShortRuns => {
                (depth.div_ceil(order.run_depth()), order.run_depth())
            }
        };
        (0..count).map(move |index| {
            let first = index * longest;
            let at = first * depth_stride + (index + 1) * scale_bytes;
            Run { first, depth: longest.min(depth - first), at }
        })
    }
}

/// The arguments of a float kernel, which have passed the checks of `Kernel::float_matmul`.
#[derive(Clone, Copy)]
pub(super) struct FloatProduct<'a> {
    pub lanes: &'a Lanes<'a>,
    pub inputs: &'a [&'a [f32]],
    /// The first of each input's values that is used.
    pub start: usize,
    pub order: Order,
}

/// Quantised panels, and how their activations are cut.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub format: Format,
    pub cols: usize,
    /// The columns in each block of the quantised activations.
    pub block: usize,
    pub panel_bytes: usize,
    pub bytes: &'a [u8],
}

impl<'a> Panels<'a> {
    #[inline]
    pub fn count(&self) -> usize {
        self.bytes.len() / self.panel_bytes
    }

    #[inline]
    pub fn panel(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }

    /// The blocks in a row.
    #[inline]
    pub fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block)
    }

    /// The 32-bit words in one block of activations.
    #[inline]
    pub fn block_words(&self) -> usize {
        BLOCK_HEADER + self.block / 4
    }
}
