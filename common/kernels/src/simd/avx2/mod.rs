//! Kernels for x86-64 with AVX2, FMA and F16C. A panel is two vectors wide.

mod float;
mod integer;

use std::arch::x86_64::*;

pub(super) use float::accumulate;
pub(super) use integer::multiply_integers;

/// Where an FP8 byte lies in an f16, once it is sign-extended and shifted left by seven.
const FP8_BITS: i16 = 0xbf80_u16 as i16;

#[inline]
pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn with_features<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Widens whole runs of eight F16 values.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn widen_f16(bytes: &[u8], values: &mut [f32]) {
    for (values, bytes) in values.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<16>().0) {
        *values = bytemuck::cast(_mm256_cvtph_ps(bytemuck::cast(*bytes)));
    }
}

/// Sixteen FP8 bytes as 1/256 of their values.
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
