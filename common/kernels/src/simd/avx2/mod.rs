//! The kernel set for x86-64 with AVX2, FMA and F16C. A panel is two vectors wide.

mod float;
mod fp8;
mod vector;

use std::arch::x86_64::*;

pub(super) use float::accumulate;
use vector::Pairs;
pub(super) use vector::{DotProduct, Ymm};

use super::{FloatProduct, KernelSet, Panels, Tile, Tiling, int8};

pub(super) const TILING: Tiling = Tiling {
    // The float kernel takes up to six tokens at once, and the integer kernel four.
    tokens: 12,
    // One token then has eight sums in flight.
    float_streams: 4,
    float_gemv_tokens: 2,
    integer_streams: int8::STREAMS,
    integer_gemv_tokens: 8,
    prefetch_bytes: 768,
};

/// Where an FP8 byte lies in an f16, once it is sign-extended and shifted left by seven.
pub(super) const FP8_BITS: i16 = 0xbf80_u16 as i16;

/// Only [`detect`] makes one, so holding it proves that the CPU has the features.
struct Avx2;

pub(super) fn detect() -> Option<&'static dyn KernelSet> {
    crate::cpu::has_avx2().then_some(&Avx2)
}

impl KernelSet for Avx2 {
    fn name(&self) -> &'static str {
        "avx2"
    }

    fn tiling(&self) -> &'static Tiling {
        &TILING
    }

    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { accumulate(product, out) }
    }

    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], out: Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { int8::matmul::<Ymm<Pairs>, 2>(weights, inputs, out) }
    }
}

/// Widens sixteen FP8 bytes to 1/256 of their values.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn widen_fp8(bytes: __m128i) -> [__m256; 2] {
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytes));
    let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(FP8_BITS));
    [
        _mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
        _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)),
    ]
}
