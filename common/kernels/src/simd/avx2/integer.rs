//! The AVX2 matmul kernel for integer weights and int8 activations.
//!
//! `maddubs` wants one unsigned side, so 4-bit weights are offset to be positive. Their 16-bit
//! sums start at minus the offset times the activations' sum and may wrap on the way; the block
//! length is chosen so that the true sum fits, which makes the end result exact.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{TILING, widen_fp8};
use crate::format::{BLOCK_HEADER, Codes, Column, Scale};
use crate::simd::{BlockOffsets, IntegerPanels, Tile};

// A code is a signed byte, an offset nibble, or a nibble that indexes a table of values.
const BYTES: u8 = 0;
const NIBBLES: u8 = 1;
const TABLE: u8 = 2;

/// Eight sums and their operands fill the sixteen registers.
const MAX_TOKENS: usize = 4;
const STREAMS: usize = TILING.integer_streams;
const PREFETCH_BYTES: usize = TILING.prefetch_bytes;

type Pair = [__m256i; 2];

/// # Safety
/// The arguments must pass the checks of `Kernel::matmul_int8`.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn matmul_int8(weights: &IntegerPanels, inputs: &[&[u32]], out: Tile<f32>) {
    let run = match (weights.format.codes, weights.block) {
        (Codes::Int8, 64) => all_tokens::<BYTES, 8>,
        (Codes::Int8, 32) => all_tokens::<BYTES, 4>,
        (Codes::Int8, _) => all_tokens::<BYTES, 2>,
        (Codes::Int4, 64) => all_tokens::<NIBBLES, 8>,
        (_, 32) => all_tokens::<TABLE, 4>,
        _ => all_tokens::<TABLE, 2>,
    };
    // SAFETY: the caller's promise is passed on, and `UNITS` matches the block.
    unsafe { run(weights, inputs, out) }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn all_tokens<const C: u8, const UNITS: usize>(
    weights: &IntegerPanels,
    inputs: &[&[u32]],
    mut out: Tile<f32>,
) {
    for inputs in inputs.chunks(MAX_TOKENS) {
        let run = match (inputs.len(), weights.panels.len()) {
            (1, 1) => tile::<C, UNITS, 1, 1>,
            (2, 1) => tile::<C, UNITS, 2, 1>,
            (3, 1) => tile::<C, UNITS, 3, 1>,
            (_, 1) => tile::<C, UNITS, MAX_TOKENS, 1>,
            (1, _) => tile::<C, UNITS, 1, STREAMS>,
            (2, _) => tile::<C, UNITS, 2, STREAMS>,
            (3, _) => tile::<C, UNITS, 3, STREAMS>,
            (_, _) => tile::<C, UNITS, MAX_TOKENS, STREAMS>,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { run(weights, inputs, out.take_rows(MAX_TOKENS)) };
    }
}

/// Hides a value from the optimiser, which would otherwise regroup a block's additions and run
/// out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

/// # Safety
/// `header` and `at` must be a panel's header and the start of one of its groups.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn load_scales(kind: Scale, header: *const u8, at: *const u8) -> [__m256; 2] {
    // SAFETY: each arm reads the sixteen scales of its kind.
    unsafe {
        let floats = |at: *const u8| at.cast::<[__m256; 2]>().read_unaligned();
        let half = |offset| _mm256_cvtph_ps(_mm_loadu_si128(at.add(offset).cast()));
        let power = |offset| {
            let exponents = _mm256_cvtepu8_epi32(_mm_loadl_epi64(at.add(offset).cast()));
            _mm256_mul_ps(
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponents)),
                _mm256_set1_ps(0.5),
            )
        };
        match kind {
            Scale::F16 => [half(0), half(16)],
            Scale::F32 => floats(at),
            Scale::E8m0 => [power(0), power(8)],
            Scale::E4m3 => {
                let (scales, factors) = (widen_fp8(_mm_loadu_si128(at.cast())), floats(header));
                [_mm256_mul_ps(scales[0], factors[0]), _mm256_mul_ps(scales[1], factors[1])]
            }
        }
    }
}

/// # Safety
/// One block must be readable at `weights` and at each input.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn nibble_dots<const C: u8, const UNITS: usize, const T: usize>(
    weights: *const u8,
    inputs: [*const i32; T],
    table: __m256i,
    minus_offset: __m256i,
) -> [Pair; T] {
    let mask = _mm256_set1_epi8(15);
    let mut sums = [[_mm256_setzero_si256(); 2]; T];
    // SAFETY: a block is `UNITS` units of 64 bytes, or a header and two words for each unit.
    unsafe {
        for t in 0..T {
            sums[t] = [_mm256_mullo_epi16(_mm256_set1_epi32(*inputs[t].add(1)), minus_offset); 2];
        }
        for unit in 0..UNITS {
            let at = weights.add(unit * 64);
            _mm_prefetch::<_MM_HINT_T0>(at.wrapping_add(PREFETCH_BYTES).cast());
            let bytes = at.cast::<Pair>().read_unaligned();
            for odd in 0..2 {
                let decode = |bytes| {
                    let shifted = if odd == 1 { _mm256_srli_epi16::<4>(bytes) } else { bytes };
                    let nibbles = _mm256_and_si256(shifted, mask);
                    if C == TABLE { _mm256_shuffle_epi8(table, nibbles) } else { nibbles }
                };
                let codes = [decode(bytes[0]), decode(bytes[1])];
                for t in 0..T {
                    let input = _mm256_set1_epi32(*inputs[t].add(BLOCK_HEADER + 2 * unit + odd));
                    for half in 0..2 {
                        sums[t][half] = pinned(_mm256_add_epi16(
                            sums[t][half],
                            _mm256_maddubs_epi16(codes[half], input),
                        ));
                    }
                }
            }
        }
    }
    for sum in sums.as_flattened_mut() {
        *sum = _mm256_madd_epi16(*sum, _mm256_set1_epi16(1));
    }
    sums
}

/// The weights' signs move to the activations; two products of 128 × 127 still fit 16 bits.
///
/// # Safety
/// One block must be readable at `weights` and at each input.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn byte_dots<const UNITS: usize, const T: usize>(
    weights: *const u8,
    inputs: [*const i32; T],
) -> [Pair; T] {
    let mut sums = [[_mm256_setzero_si256(); 2]; T];
    // SAFETY: a block is two runs of 64 bytes, or two words after the header, for each unit.
    unsafe {
        for word in 0..2 * UNITS {
            let at = weights.add(word * 64);
            _mm_prefetch::<_MM_HINT_T0>(at.wrapping_add(PREFETCH_BYTES).cast());
            let codes = at.cast::<Pair>().read_unaligned();
            let magnitudes = [_mm256_abs_epi8(codes[0]), _mm256_abs_epi8(codes[1])];
            for t in 0..T {
                let input = _mm256_set1_epi32(*inputs[t].add(BLOCK_HEADER + word));
                for half in 0..2 {
                    let pairs = _mm256_maddubs_epi16(
                        magnitudes[half],
                        _mm256_sign_epi8(input, codes[half]),
                    );
                    sums[t][half] = pinned(_mm256_add_epi32(
                        sums[t][half],
                        _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)),
                    ));
                }
            }
        }
    }
    sums
}

/// The microkernel: it multiplies `T` tokens by `P` panels. The sums are written once, at the end,
/// because while weights stream in, a store that misses the cache holds up every later one.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn tile<const C: u8, const UNITS: usize, const T: usize, const P: usize>(
    weights: &IntegerPanels,
    inputs: &[&[u32]],
    mut out: Tile<f32>,
) {
    let OffsetCodes { values: table, offset } = weights.format.codes.offset_values();
    let mut inputs: [*const i32; T] = std::array::from_fn(|t| inputs[t].as_ptr().cast());
    let (kind, panels) = (weights.format.scale, &weights.panels[..P]);
    let mut sums = [[[_mm256_setzero_ps(); 2]; T]; P];
    // SAFETY: the caller checked that every panel and input holds `blocks` blocks.
    unsafe {
        let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
        let minus_offset = _mm256_set1_epi16(-i16::from(*offset));
        for BlockOffsets { scales_at, codes_at } in weights.block_offsets() {
            for panel in panels {
                let codes = panel.as_ptr().add(codes_at);
                let dots = match C {
                    BYTES => byte_dots::<UNITS, T>(codes, inputs),
                    _ => nibble_dots::<C, UNITS, T>(codes, inputs, table, minus_offset),
                };
                let scales = load_scales(kind, panel.as_ptr(), panel.as_ptr().add(scales_at));
                for t in 0..T {
                    let input_scale = _mm256_set1_ps(*inputs[t].cast());
                    for (half, sum) in sums[0][t].iter_mut().enumerate() {
                        let scale = _mm256_mul_ps(scales[half], input_scale);
                        *sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots[t][half]), scale, *sum);
                    }
                }
                // The panels take turns in first place, since an index would keep sums in memory.
                const { assert!(P <= 2) };
                sums.swap(0, P - 1);
            }
            inputs = inputs.map(|input| input.add(BLOCK_HEADER + 2 * UNITS));
        }
    }
    for (panel, sums) in sums.into_iter().enumerate() {
        weights.store(panel, &sums.map(bytemuck::cast::<_, Column>), &mut out);
    }
}

/// The value of each nibble, raised by an offset so that none is negative.
struct OffsetCodes {
    values: [i8; 16],
    offset: i8,
}

impl Codes {
    fn offset_values(self) -> &'static OffsetCodes {
        const fn raised(codes: Codes, offset: i8) -> OffsetCodes {
            let (mut values, mut index) = (codes.values(), 0);
            while index < values.len() {
                values[index] += offset;
                index += 1;
            }
            OffsetCodes { values, offset }
        }
        match self {
            Self::Int8 | Self::Int4 => &const { raised(Self::Int4, 8) },
            Self::Fp4 => &const { raised(Self::Fp4, 12) },
            Self::Lattice => &const { raised(Self::Lattice, 31) },
        }
    }
}
