//! The VNNI kernel sets once more, with each instruction that AVX2 lacks written out lane by lane.

#[allow(clippy::duplicate_mod, reason = "the same source must meet other instructions")]
#[path = "sets.rs"]
mod sets;

pub(in crate::simd) use sets::{detect_avx_vnni, detect_avx512};

/// Nothing here is inlined, which keeps the second compilation short.
mod instructions {
    pub use std::arch::x86_64::*;
    use std::array::from_fn;

    use bytemuck::cast;

    pub(super) use crate::cpu::{has_avx2 as has_avx_vnni, has_avx2 as has_avx512};

    pub const AVX_VNNI_NAME: &str = "emulated avx-vnni";
    pub const AVX512_NAME: &str = "emulated avx512";

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn with_avx_vnni(work: impl FnOnce()) {
        work();
    }

    pub use with_avx_vnni as with_avx512;

    /// The 512-bit types, as plain memory.
    #[allow(non_camel_case_types)]
    pub type __m512i = Aligned;

    #[derive(Clone, Copy)]
    #[repr(align(64))]
    pub struct Aligned([u32; 16]);

    macro_rules! lanes {
        ($(fn $name:ident($($argument:ident: $kind:ty),*) |$lane:pat_param| $body:expr;)*) => {$(
            #[inline(never)]
            pub unsafe fn $name($($argument: $kind),*) -> Aligned {
                Aligned(from_fn(|$lane| $body))
            }
        )*};
    }

    fn float(vector: Aligned, lane: usize) -> f32 {
        f32::from_bits(vector.0[lane])
    }

    fn half(halves: __m256i, lane: usize) -> u16 {
        cast::<_, [u16; 16]>(halves)[lane]
    }

    fn count(bits: __m128i) -> u32 {
        cast::<_, [u64; 2]>(bits)[0].min(32) as u32
    }

    fn dpbusd(sum: u32, unsigned: u32, signed: u32) -> u32 {
        let pairs = unsigned.to_le_bytes().into_iter().zip(signed.to_le_bytes());
        sum.wrapping_add_signed(pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum())
    }

    /// Each byte chooses within its own sixteen, and gives zero if its top bit is set.
    fn shuffled(table: Aligned, choices: u32, lane: usize) -> u32 {
        let table: [[u8; 16]; 4] = cast(table.0);
        let chosen =
            |byte: u8| if byte < 128 { table[lane / 4][usize::from(byte % 16)] } else { 0 };
        u32::from_le_bytes(choices.to_le_bytes().map(chosen))
    }

    lanes! {
        fn _mm512_set1_epi32(word: i32) |_| word as u32;
        fn _mm512_broadcast_i32x4(a: __m128i) |lane| cast::<_, [u32; 4]>(a)[lane % 4];
        // The upper half is undefined, so it is given a value that would show.
        fn _mm512_castsi256_si512(a: __m256i) |lane| *cast::<_, [u32; 8]>(a).get(lane).unwrap_or(&!0);
        fn _mm512_cvtepi8_epi32(a: __m128i) |lane| i32::from(cast::<_, [i8; 16]>(a)[lane]) as u32;
        fn _mm512_cvtepu16_epi32(a: __m256i) |lane| half(a, lane).into();
        fn _mm512_cvtph_ps(a: __m256i) |lane| half::f16::from_bits(half(a, lane)).to_f32().to_bits();
        fn _mm512_cvtepi32_ps(a: Aligned) |lane| (a.0[lane] as i32 as f32).to_bits();
        fn _mm512_and_si512(a: Aligned, b: Aligned) |lane| a.0[lane] & b.0[lane];
        fn _mm512_or_si512(a: Aligned, b: Aligned) |lane| a.0[lane] | b.0[lane];
        fn _mm512_xor_si512(a: Aligned, b: Aligned) |lane| a.0[lane] ^ b.0[lane];
        fn _mm512_sll_epi32(a: Aligned, bits: __m128i) |lane| a.0[lane].unbounded_shl(count(bits));
        fn _mm512_srl_epi32(a: Aligned, bits: __m128i) |lane| a.0[lane].unbounded_shr(count(bits));
        fn _mm512_shuffle_epi8(a: Aligned, b: Aligned) |lane| shuffled(a, b.0[lane], lane);
        fn _mm512_dpbusd_epi32(sum: Aligned, a: Aligned, b: Aligned)
            |lane| dpbusd(sum.0[lane], a.0[lane], b.0[lane]);
        fn _mm512_mul_ps(a: Aligned, b: Aligned) |lane| (float(a, lane) * float(b, lane)).to_bits();
        fn _mm512_fmadd_ps(a: Aligned, b: Aligned, c: Aligned)
            |lane| float(a, lane).mul_add(float(b, lane), float(c, lane)).to_bits();
    }

    pub use std::convert::{identity as _mm512_castps_si512, identity as _mm512_castsi512_ps};

    #[inline(never)]
    pub unsafe fn _mm512_inserti64x4<const HALF: i32>(mut a: Aligned, b: __m256i) -> Aligned {
        a.0.as_chunks_mut::<8>().0[HALF as usize] = cast(b);
        a
    }

    #[inline(never)]
    pub unsafe fn _mm256_dpbusd_avx_epi32(sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
        let [sum, a, b]: [[u32; 8]; 3] = cast([sum, a, b]);
        cast(from_fn::<_, 8, _>(|lane| dpbusd(sum[lane], a[lane], b[lane])))
    }
}
