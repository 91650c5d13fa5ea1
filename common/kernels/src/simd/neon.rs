//! The kernel set for AArch64 with the dot-product extension. A panel is four vectors wide.

use std::arch::aarch64::*;
use std::arch::asm;

use super::isa::{Dot, Isa, entry, operations};
use super::{FloatProduct, KernelSet, Panels, Tile, Tiling, float, int8};
use crate::format::Element;

const TILING: Tiling = Tiling {
    tokens: 12,
    float_streams: 4,
    float_gemv_tokens: 2,
    integer_streams: int8::STREAMS,
    integer_gemv_tokens: 8,
    // These kernels leave prefetching to the hardware.
    prefetch_bytes: 0,
};

/// Only [`detect`] makes one, so holding it proves that the CPU has the features.
#[derive(Clone, Copy)]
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

    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { float::accumulate::<Self>(product, out) }
    }

    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], out: Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { int8::matmul::<Self, 4>(weights, inputs, out) }
    }
}

/// This is assembly because the intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: uint32x4_t, codes: uint32x4_t, input: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) codes, in(vreg) input,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(halves: uint16x4_t) -> uint32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

/// Loads four signed bytes.
///
/// # Safety
/// They must be readable at `at`.
#[inline(always)]
unsafe fn four_bytes(at: *const u8) -> int16x4_t {
    // SAFETY: the caller's promise is passed on.
    unsafe { vget_low_s16(vmovl_s8(vcreate_s8(at.cast::<u32>().read_unaligned().into()))) }
}

type Vector = uint32x4_t;

impl Isa for Neon {
    type Vector = Vector;
    const DOT: Dot = Dot::Signed;

    #[target_feature(enable = "neon,dotprod")]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    operations! {
        fn splat(word: u32) -> Vector { vdupq_n_u32(word) }
        fn gather(table: *const u32, indices: *const impl Into<usize>) -> Vector {
            let lanes = vdupq_n_u32(entry(table, indices, 0));
            let lanes = vsetq_lane_u32::<1>(entry(table, indices, 1), lanes);
            let lanes = vsetq_lane_u32::<2>(entry(table, indices, 2), lanes);
            vsetq_lane_u32::<3>(entry(table, indices, 3), lanes)
        }
        fn bytes(at: *const u8) -> Vector { vreinterpretq_u32_s32(vmovl_s16(four_bytes(at))) }
        fn floats(element: Element, at: *const u8) -> Vector {
            match element {
                Element::F32 => Self::load(at),
                Element::F16 => widen_f16(vreinterpret_u16_u8(vld1_u8(at))),
                Element::Bf16 => vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(at))),
                Element::Fp8 => {
                    let shifted = vreinterpret_u16_s16(vshl_n_s16::<7>(four_bytes(at)));
                    widen_f16(vand_u16(shifted, vdup_n_u16(0xbf80)))
                }
            }
        }
        fn and(a: Vector, b: Vector) -> Vector { vandq_u32(a, b) }
        fn or(a: Vector, b: Vector) -> Vector { vorrq_u32(a, b) }
        fn xor(a: Vector, b: Vector) -> Vector { veorq_u32(a, b) }
        fn shift_left(a: Vector, bits: usize) -> Vector { vshlq_u32(a, vdupq_n_s32(bits as i32)) }
        fn shift_right(a: Vector, bits: usize) -> Vector {
            vshlq_u32(a, vdupq_n_s32(-(bits as i32)))
        }
        fn look_up(table: &[i8; 16], codes: Vector) -> Vector {
            vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_u32(codes)))
        }
        fn dot(sum: Vector, codes: Vector, input: Vector) -> Vector { sdot(sum, codes, input) }
        fn to_float(a: Vector) -> Vector {
            vreinterpretq_u32_f32(vcvtq_f32_s32(vreinterpretq_s32_u32(a)))
        }
        fn mul(a: Vector, b: Vector) -> Vector {
            vreinterpretq_u32_f32(vmulq_f32(vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b)))
        }
        fn fma(a: Vector, b: Vector, c: Vector) -> Vector {
            let (a, b) = (vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b));
            vreinterpretq_u32_f32(vfmaq_f32(vreinterpretq_f32_u32(c), a, b))
        }
    }
}
