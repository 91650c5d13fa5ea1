//! FP8 weights times one or two tokens, where widening the weights is the limit.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::FP8_BITS;
use super::vector::pinned;
use crate::format::PANEL;
use crate::simd::Lanes;

/// The steps in a cache line.
const LINE_STEPS: usize = 64 / PANEL;

type Sums<const T: usize, const G: usize> = [[[__m256; 2]; G]; T];

/// AMD's CPUs multiply subnormal numbers at full speed; Intel's take a hundred times as long.
static FAST_SUBNORMALS: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

/// Adds all whole cache lines of steps, and returns how many steps that was.
///
/// # Safety
/// `lanes.depth` adjacent steps must be readable at each input, and from `at` in `G` groups.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn add_lines<const T: usize, const G: usize>(
    lanes: &Lanes,
    at: *const u8,
    inputs: [*const f32; T],
    sums: &mut Sums<T, G>,
) -> usize {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        if !(*FAST_SUBNORMALS && try_as_f32(lanes, at, inputs, sums)) {
            through_f16(lanes, at, inputs, sums);
        }
    }
    lanes.depth / LINE_STEPS * LINE_STEPS
}

/// Moves each byte's bits straight to their places in an f32, which makes it 2^112 times too small,
/// and the inputs as much too large. The products are exactly the same unless an input overflows.
/// Then no sum is finite, so this leaves the sums alone and returns false.
///
/// # Safety
/// As for [`add_lines`].
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn try_as_f32<const T: usize, const G: usize>(
    lanes: &Lanes,
    at: *const u8,
    inputs: [*const f32; T],
    sums: &mut Sums<T, G>,
) -> bool {
    // The lanes hold a group's rows as a transposed square of four by four.
    let transposed = |[low, high]: [__m256; 2]| {
        let order = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
        let (low, high) =
            (_mm256_permutevar8x32_ps(low, order), _mm256_permutevar8x32_ps(high, order));
        [_mm256_shuffle_ps::<0x44>(low, high), _mm256_shuffle_ps::<0xee>(low, high)]
    };
    let mut trial = *sums;
    for sums in trial.as_flattened_mut() {
        *sums = transposed(*sums);
    }
    // The low half takes the even bytes and the high half the odd, with their signs, times 16.
    let choice = _mm256_set_m128i(_mm_set1_epi16(16 << 8), _mm_set1_epi16(16));
    let bits = _mm256_set1_epi32(0x87f0_0000_u32 as i32);
    let boost = _mm256_castsi256_ps(pinned(_mm256_set1_epi32((127 + 112) << 23)));
    let Lanes { depth, group_stride, prefetch, .. } = *lanes;
    for first in (0..depth / LINE_STEPS).map(|line| line * LINE_STEPS) {
        for g in 0..G {
            let ahead = at.wrapping_add(g * group_stride + first * PANEL).wrapping_add(prefetch);
            _mm_prefetch::<_MM_HINT_T0>(ahead.cast());
        }
        for step in first..first + LINE_STEPS {
            // SAFETY: this step is below `lanes.depth`.
            unsafe {
                let mut boosted = [boost; T];
                for t in 0..T {
                    boosted[t] = _mm256_mul_ps(_mm256_set1_ps(*inputs[t].add(step)), boost);
                }
                for g in 0..G {
                    let bytes = _mm_loadu_si128(at.add(g * group_stride + step * PANEL).cast());
                    let pairs = _mm256_maddubs_epi16(choice, _mm256_broadcastsi128_si256(bytes));
                    for (half, tops) in
                        [_mm256_slli_epi32::<16>(pairs), pairs].into_iter().enumerate()
                    {
                        let weights = _mm256_castsi256_ps(_mm256_and_si256(tops, bits));
                        for (sums, input) in trial.iter_mut().zip(boosted) {
                            sums[g][half] = _mm256_fmadd_ps(input, weights, sums[g][half]);
                        }
                    }
                }
            }
        }
    }
    for sums in &trial {
        if !_mm256_cvtss_f32(sums[0][0]).is_finite() {
            return false;
        }
    }
    for (sums, &trial) in sums.as_flattened_mut().iter_mut().zip(trial.as_flattened()) {
        *sums = transposed(trial);
    }
    true
}

/// Widening through f16 is cheaper for the even and the odd lanes of two steps at once.
///
/// # Safety
/// As for [`add_lines`].
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn through_f16<const T: usize, const G: usize>(
    lanes: &Lanes,
    at: *const u8,
    inputs: [*const f32; T],
    sums: &mut Sums<T, G>,
) {
    let regroup =
        |a, b| [_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)];
    let evens_first =
        |sums| _mm256_permutevar8x32_ps(sums, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    for sums in sums.as_flattened_mut() {
        *sums = regroup(evens_first(sums[0]), evens_first(sums[1]));
    }
    for first in (0..lanes.depth / LINE_STEPS).map(|line| line * LINE_STEPS) {
        for g in 0..G {
            let group = at.wrapping_add(g * lanes.group_stride);
            _mm_prefetch::<_MM_HINT_T0>(
                group.wrapping_add(first * PANEL).wrapping_add(lanes.prefetch).cast(),
            );
            for step in [first, first + 2] {
                // SAFETY: this step and the next are below `lanes.depth`.
                unsafe {
                    let bytes = _mm256_loadu_si256(group.add(step * PANEL).cast());
                    let even = _mm256_maddubs_epi16(_mm256_set1_epi16(1 << 7), bytes);
                    for (parity, shifted) in
                        [even, _mm256_srai_epi16::<1>(bytes)].into_iter().enumerate()
                    {
                        let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(FP8_BITS));
                        // Reading the upper half from memory measures faster than extracting it.
                        let upper = (&raw const halves).cast::<__m128i>().add(1).read_volatile();
                        let now = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
                        let next = _mm256_cvtph_ps(upper);
                        for (sums, input) in sums.iter_mut().zip(inputs) {
                            let sum = &mut sums[g][parity];
                            *sum = _mm256_fmadd_ps(_mm256_set1_ps(*input.add(step)), now, *sum);
                            *sum =
                                _mm256_fmadd_ps(_mm256_set1_ps(*input.add(step + 1)), next, *sum);
                        }
                    }
                }
            }
        }
    }
    for sums in sums.as_flattened_mut() {
        *sums = regroup(_mm256_unpacklo_ps(sums[0], sums[1]), _mm256_unpackhi_ps(sums[0], sums[1]));
    }
}
