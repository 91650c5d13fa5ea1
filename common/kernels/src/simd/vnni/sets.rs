//! AVX-VNNI, where a panel is two vectors wide, and AVX-512 VNNI, where it is one.

use super::instructions::*;
use crate::format::Element;
use crate::simd::avx2::{self, DotProduct, FP8_BITS, TILING, Ymm};
use crate::simd::isa::{Dot, Isa, operations};
use crate::simd::{FloatProduct, KernelSet, Panels, Tile, Tiling, float, int8};

/// Only [`detect_avx_vnni`] makes one, so holding it proves that the CPU has the features.
#[derive(Clone, Copy)]
struct AvxVnni;

pub(in crate::simd) fn detect_avx_vnni() -> Option<&'static dyn KernelSet> {
    has_avx_vnni().then_some(&AvxVnni)
}

impl KernelSet for AvxVnni {
    fn name(&self) -> &'static str {
        AVX_VNNI_NAME
    }

    fn tiling(&self) -> &'static Tiling {
        &TILING
    }

    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
        // SAFETY: `self` proves that the CPU has AVX2, and the caller has checked the bounds.
        unsafe { avx2::accumulate(product, out) }
    }

    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], out: Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { int8::matmul::<Ymm<Self>, 2>(weights, inputs, out) }
    }
}

impl DotProduct for AvxVnni {
    const DOT: Dot = Dot::Unsigned;

    operations! {
        fn enter(work: impl FnOnce()) { with_avx_vnni(work) }
        fn dot(sum: __m256i, codes: __m256i, input: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sum, codes, input)
        }
    }
}

/// Only [`detect_avx512`] makes one, so holding it proves that the CPU has the features.
#[derive(Clone, Copy)]
struct Avx512;

pub(in crate::simd) fn detect_avx512() -> Option<&'static dyn KernelSet> {
    has_avx512().then_some(&Avx512)
}

impl KernelSet for Avx512 {
    fn name(&self) -> &'static str {
        AVX512_NAME
    }

    fn tiling(&self) -> &'static Tiling {
        // A panel is a single vector, so a tile of up to eleven tokens needs several.
        &Tiling { float_gemv_tokens: 11, ..TILING }
    }

    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { float::accumulate::<Self>(product, out) }
    }

    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], out: Tile<f32>) {
        // SAFETY: `self` proves the CPU's features, and the caller has checked the bounds.
        unsafe { int8::matmul::<Self, 2>(weights, inputs, out) }
    }
}

impl Isa for Avx512 {
    type Vector = __m512i;
    const DOT: Dot = Dot::Unsigned;

    operations! {
        fn enter(work: impl FnOnce()) { with_avx512(work) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn gather(table: *const u32, indices: *const impl Into<usize>) -> __m512i {
            let low = Ymm::<AvxVnni>::gather(table, indices);
            let high = Ymm::<AvxVnni>::gather(table, indices.byte_add(32));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
        fn bytes(at: *const u8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(at.cast())) }
        fn floats(element: Element, at: *const u8) -> __m512i {
            let halves = match element {
                Element::F32 => return Self::load(at),
                Element::F16 | Element::Bf16 => _mm256_loadu_si256(at.cast()),
                Element::Fp8 => {
                    let wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast()));
                    _mm256_and_si256(_mm256_slli_epi16::<7>(wide), _mm256_set1_epi16(FP8_BITS))
                }
            };
            match element {
                Element::Bf16 => Self::shift_left(_mm512_cvtepu16_epi32(halves), 16),
                _ => _mm512_castps_si512(_mm512_cvtph_ps(halves)),
            }
        }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i {
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m512i, bits: usize) -> __m512i {
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(table: &[i8; 16], codes: __m512i) -> __m512i {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, codes)
        }
        fn dot(sum: __m512i, codes: __m512i, input: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, input)
        }
        fn to_float(a: __m512i) -> __m512i { _mm512_castps_si512(_mm512_cvtepi32_ps(a)) }
        fn mul(a: __m512i, b: __m512i) -> __m512i {
            _mm512_castps_si512(_mm512_mul_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b)))
        }
        fn fma(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
            let (a, b) = (_mm512_castsi512_ps(a), _mm512_castsi512_ps(b));
            _mm512_castps_si512(_mm512_fmadd_ps(a, b, _mm512_castsi512_ps(c)))
        }
    }
}
