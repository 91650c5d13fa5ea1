//! The operations on 256-bit vectors, which AVX2 and AVX-VNNI share but for their dot product.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::FP8_BITS;
use crate::format::Element;
use crate::simd::isa::{Dot, Isa, entry, operations};

/// The parts of [`Isa`] with these names.
pub(in crate::simd) trait DotProduct: Copy + 'static {
    const DOT: Dot;
    unsafe fn enter(work: impl FnOnce());
    unsafe fn dot(sum: __m256i, codes: __m256i, input: __m256i) -> __m256i;
}

/// AVX2's own dot product.
#[derive(Clone, Copy)]
pub(super) struct Pairs;

impl DotProduct for Pairs {
    const DOT: Dot = Dot::Pairs;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    operations! {
        fn dot(sum: __m256i, codes: __m256i, input: __m256i) -> __m256i {
            pinned(_mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, input)))
        }
    }
}

/// Hides a value from the optimiser, which would otherwise regroup a block's additions and run
/// out of registers.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn pinned(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

#[derive(Clone, Copy)]
pub(in crate::simd) struct Ymm<D>(PhantomData<D>);

impl<D: DotProduct> Isa for Ymm<D> {
    type Vector = __m256i;
    const DOT: Dot = D::DOT;

    operations! {
        fn enter(work: impl FnOnce()) { D::enter(work) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn splat(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn gather(table: *const u32, indices: *const impl Into<usize>) -> __m256i {
            let mut halves = [_mm_setzero_si128(); 2];
            for (lane, half) in [0, 4].into_iter().zip(&mut halves) {
                *half = _mm_cvtsi32_si128(entry(table, indices, lane) as i32);
                *half = _mm_insert_epi32::<1>(*half, entry(table, indices, lane + 1) as i32);
                *half = _mm_insert_epi32::<2>(*half, entry(table, indices, lane + 2) as i32);
                *half = _mm_insert_epi32::<3>(*half, entry(table, indices, lane + 3) as i32);
            }
            _mm256_set_m128i(halves[1], halves[0])
        }
        fn bytes(at: *const u8) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast())) }
        fn floats(element: Element, at: *const u8) -> __m256i {
            let halves = match element {
                Element::F32 => return Self::load(at),
                Element::F16 | Element::Bf16 => _mm_loadu_si128(at.cast()),
                Element::Fp8 => {
                    let wide = _mm_cvtepi8_epi16(_mm_loadl_epi64(at.cast()));
                    _mm_and_si128(_mm_slli_epi16::<7>(wide), _mm_set1_epi16(FP8_BITS))
                }
            };
            match element {
                Element::Bf16 => _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)),
                _ => _mm256_castps_si256(_mm256_cvtph_ps(halves)),
            }
        }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i {
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m256i, bits: usize) -> __m256i {
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(table: &[i8; 16], codes: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            _mm256_shuffle_epi8(table, codes)
        }
        fn dot(sum: __m256i, codes: __m256i, input: __m256i) -> __m256i {
            D::dot(sum, codes, input)
        }
        fn add_pairs(sum: __m256i, pairs: __m256i) -> __m256i {
            pinned(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        }
        // The codes' signs move to the activations; two products of 128 × 127 still fit 16 bits.
        fn signed_pairs(codes: __m256i, input: __m256i) -> __m256i {
            _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(input, codes))
        }
        fn to_float(a: __m256i) -> __m256i { _mm256_castps_si256(_mm256_cvtepi32_ps(a)) }
        fn mul(a: __m256i, b: __m256i) -> __m256i {
            _mm256_castps_si256(_mm256_mul_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b)))
        }
        fn fma(a: __m256i, b: __m256i, c: __m256i) -> __m256i {
            let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
            _mm256_castps_si256(_mm256_fmadd_ps(a, b, _mm256_castsi256_ps(c)))
        }
    }
}
