//! The kernel set for AArch64 with the dot-product extension. A panel is four vectors wide.

use std::arch::aarch64::*;
use std::arch::asm;
use std::array::from_fn;

use super::{BlockOffsets, IntegerPanels, KernelSet, Lanes, Tile, Tiling};
use crate::format::{BLOCK_HEADER, Codes, Element, PANEL, Scale, UNIT};

/// Sixteen sums and their operands fit the 32 registers.
const MAX_TOKENS: usize = 4;
const STREAMS: usize = 2;

const TILING: Tiling = Tiling {
    tokens: 3 * MAX_TOKENS,
    float_streams: 4,
    float_gemv_tokens: 2,
    integer_streams: STREAMS,
    integer_gemv_tokens: 8,
    // These kernels leave prefetching to the hardware.
    prefetch_bytes: 0,
};

type Floats = [float32x4_t; 4];

/// Only [`detect`] makes one, so holding it proves that the CPU has the features.
struct Neon;

pub(super) fn detect() -> Option<&'static dyn KernelSet> {
    std::arch::is_aarch64_feature_detected!("dotprod").then_some(&Neon)
}

impl KernelSet for Neon {
    fn name(&self) -> &'static str {
        "neon"
    }

    fn tiling(&self) -> &'static Tiling {
        &TILING
    }

    unsafe fn accumulate(
        &self,
        lanes: &Lanes,
        inputs: &[&[f32]],
        start: usize,
        out: &mut Tile<f32>,
    ) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { accumulate(lanes, inputs, start, out) }
    }

    unsafe fn matmul_int8(&self, weights: &IntegerPanels, inputs: &[&[u32]], out: Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { matmul_int8(weights, inputs, out) }
    }
}

/// Adds to each lane the dot product of its four weights with word `WORD` of `input`. This is
/// assembly because the intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot<const WORD: usize>(mut sum: int32x4_t, weights: int8x16_t, input: int8x8_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) weights, in(vreg) input, const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(halves: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: the instructions touch only these registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h",
            out(vreg) low, out(vreg) high, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

/// # Safety
/// Sixteen elements must be readable at `at`.
#[inline]
#[target_feature(enable = "neon")]
unsafe fn load(element: Element, at: *const u8) -> Floats {
    // SAFETY: each arm reads sixteen of its elements.
    let [[a, b], [c, d]] = unsafe {
        let halves = |half: usize| vreinterpretq_u16_u8(vld1q_u8(at.add(16 * half)));
        match element {
            Element::F32 => return at.cast::<Floats>().read_unaligned(),
            Element::F16 => [widen_f16(halves(0)), widen_f16(halves(1))],
            Element::Bf16 => from_fn(|half| {
                let bits = halves(half);
                [vshll_n_u16::<16>(vget_low_u16(bits)), vshll_high_n_u16::<16>(bits)]
                    .map(|wide| vreinterpretq_f32_u32(wide))
            }),
            Element::Fp8 => from_fn(|half| {
                let shifted =
                    vreinterpretq_u16_s16(vshll_n_s8::<7>(vld1_s8(at.add(8 * half).cast())));
                widen_f16(vandq_u16(shifted, vdupq_n_u16(0xbf80)))
            }),
        }
    };
    [a, b, c, d]
}

/// # Safety
/// The arguments must pass the checks of `Kernel::accumulate`.
#[target_feature(enable = "neon,dotprod")]
unsafe fn accumulate(lanes: &Lanes, inputs: &[&[f32]], start: usize, out: &mut Tile<f32>) {
    for (index, inputs) in inputs.chunks(MAX_TOKENS).enumerate() {
        let run = [float_tile::<1>, float_tile::<2>, float_tile::<3>, float_tile::<MAX_TOKENS>]
            [inputs.len() - 1];
        for group in 0..lanes.groups {
            // SAFETY: these tokens and this group are among those that the caller checked.
            unsafe { run(lanes, inputs, start, index * MAX_TOKENS, group, out) };
        }
    }
}

#[target_feature(enable = "neon,dotprod")]
unsafe fn float_tile<const T: usize>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    token: usize,
    group: usize,
    out: &mut Tile<f32>,
) {
    let inputs: [&[f32]; T] = from_fn(|t| &inputs[t][start..][..lanes.depth]);
    let outputs: [*mut Floats; T] =
        from_fn(|t| out.row(token + t)[group * PANEL..][..PANEL].as_mut_ptr().cast());
    let first = lanes.bytes[group * lanes.group_stride..].as_ptr();
    // SAFETY: the outputs were sliced to size above, and the caller checked the lanes' bounds.
    unsafe {
        let mut sums = outputs.map(|output| output.read_unaligned());
        for step in 0..lanes.depth {
            let weights = load(lanes.element, first.add(step * lanes.depth_stride));
            for (sums, input) in sums.iter_mut().zip(inputs) {
                *sums =
                    from_fn(|quarter| vfmaq_n_f32(sums[quarter], weights[quarter], input[step]));
            }
        }
        for (output, sums) in outputs.into_iter().zip(sums) {
            output.write_unaligned(sums);
        }
    }
}

/// # Safety
/// The arguments must pass the checks of `Kernel::matmul_int8`.
#[target_feature(enable = "neon,dotprod")]
unsafe fn matmul_int8(weights: &IntegerPanels, inputs: &[&[u32]], mut out: Tile<f32>) {
    for inputs in inputs.chunks(MAX_TOKENS) {
        let tiles = match weights.format.codes {
            Codes::Int8 => {
                [tile::<true, 1>, tile::<true, 2>, tile::<true, 3>, tile::<true, MAX_TOKENS>]
            }
            _ => [tile::<false, 1>, tile::<false, 2>, tile::<false, 3>, tile::<false, MAX_TOKENS>],
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { tiles[inputs.len() - 1](weights, inputs, out.take_rows(MAX_TOKENS)) };
    }
}

/// # Safety
/// `header` and `at` must be a panel's header and the start of one of its groups.
#[inline]
#[target_feature(enable = "neon")]
unsafe fn load_scales(kind: Scale, header: *const u8, at: *const u8) -> Floats {
    // SAFETY: each arm reads the sixteen scales of its kind.
    unsafe {
        match kind {
            Scale::F16 => load(Element::F16, at),
            Scale::F32 => load(Element::F32, at),
            Scale::E8m0 => from_fn(|quarter| {
                let exponents = vget_low_u16(vmovl_u8(vcreate_u8(
                    at.cast::<u32>().add(quarter).read_unaligned().into(),
                )));
                vmulq_n_f32(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vmovl_u16(exponents))), 0.5)
            }),
            Scale::E4m3 => {
                let (scales, factors) = (load(Element::Fp8, at), load(Element::F32, header));
                from_fn(|quarter| vmulq_f32(scales[quarter], factors[quarter]))
            }
        }
    }
}

#[target_feature(enable = "neon,dotprod")]
unsafe fn tile<const BYTES: bool, const T: usize>(
    weights: &IntegerPanels,
    inputs: &[&[u32]],
    mut out: Tile<f32>,
) {
    let IntegerPanels { format, block, panels, .. } = *weights;
    let mut inputs: [*const u32; T] = from_fn(|t| inputs[t].as_ptr());
    let mut sums = [[[0.0; PANEL]; T]; STREAMS];
    // SAFETY: the caller checked that every panel and input holds `blocks` blocks.
    unsafe {
        let table = vld1q_s8(format.codes.values().as_ptr());
        for BlockOffsets { scales_at, codes_at } in weights.block_offsets() {
            for (panel, sums) in panels.iter().zip(&mut sums) {
                let mut dots = [[vdupq_n_s32(0); 4]; T];
                for unit in 0..block / UNIT {
                    let at = panel.as_ptr().add(codes_at + unit * if BYTES { 128 } else { 64 });
                    let values =
                        inputs.map(|input| vld1_s8(input.add(BLOCK_HEADER + 2 * unit).cast()));
                    for quarter in 0..4 {
                        let bytes = vld1q_u8(at.add(16 * quarter));
                        let (even, odd) = if BYTES {
                            (vreinterpretq_s8_u8(bytes), vld1q_s8(at.add(64 + 16 * quarter).cast()))
                        } else {
                            (
                                vqtbl1q_s8(table, vandq_u8(bytes, vdupq_n_u8(15))),
                                vqtbl1q_s8(table, vshrq_n_u8::<4>(bytes)),
                            )
                        };
                        for (dots, values) in dots.iter_mut().zip(values) {
                            dots[quarter] =
                                dot::<1>(dot::<0>(dots[quarter], even, values), odd, values);
                        }
                    }
                }
                let scales =
                    load_scales(format.scale, panel.as_ptr(), panel.as_ptr().add(scales_at));
                for t in 0..T {
                    for (quarter, sum) in sums[t].chunks_exact_mut(4).enumerate() {
                        let scale = vmulq_n_f32(scales[quarter], f32::from_bits(*inputs[t]));
                        vst1q_f32(
                            sum.as_mut_ptr(),
                            vfmaq_f32(
                                vld1q_f32(sum.as_ptr()),
                                vcvtq_f32_s32(dots[t][quarter]),
                                scale,
                            ),
                        );
                    }
                }
            }
            inputs = inputs.map(|input| input.add(weights.block_words()));
        }
    }
    for (panel, sums) in sums[..panels.len()].iter().enumerate() {
        weights.store(panel, sums, &mut out);
    }
}
