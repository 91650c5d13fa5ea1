//! The AVX2 matmul kernel for f32 activations, which attention uses too.

use std::arch::x86_64::*;

use super::{fp8, widen_fp8};
use crate::format::{Element, PANEL};
use crate::simd::{Lanes, Tile};

const F32: u8 = Element::F32 as u8;
const F16: u8 = Element::F16 as u8;
const BF16: u8 = Element::Bf16 as u8;
const FP8: u8 = Element::Fp8 as u8;

/// # Safety
/// The arguments must pass the checks of `Kernel::accumulate`.
#[target_feature(enable = "avx2,fma,f16c")]
pub(in crate::simd) unsafe fn accumulate(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    out: &mut Tile<f32>,
) {
    let run = match lanes.element {
        Element::F32 => all_tokens::<F32>,
        Element::F16 => all_tokens::<F16>,
        Element::Bf16 => all_tokens::<BF16>,
        Element::Fp8 => all_tokens::<FP8>,
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { run(lanes, inputs, start, out) }
}

/// Fewer tokens take more lanes at once, so that eight or more sums are always in flight.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn all_tokens<const E: u8>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    out: &mut Tile<f32>,
) {
    let mut token = 0;
    while token < inputs.len() {
        let tokens = match inputs.len() - token {
            7 | 8 => 4,
            left => left.min(6),
        };
        let mut group = 0;
        while group < lanes.groups {
            let (run, groups): (unsafe fn(&_, &_, _, _, _, &mut _), _) =
                match (tokens, lanes.groups - group) {
                    (1, 4..) => (tile::<E, 1, 4>, 4),
                    (1, 2..) => (tile::<E, 1, 2>, 2),
                    (1, _) => (tile::<E, 1, 1>, 1),
                    (2, 2..) => (tile::<E, 2, 2>, 2),
                    (2, _) => (tile::<E, 2, 1>, 1),
                    (3, _) => (tile::<E, 3, 1>, 1),
                    (4, _) => (tile::<E, 4, 1>, 1),
                    (5, _) => (tile::<E, 5, 1>, 1),
                    _ => (tile::<E, 6, 1>, 1),
                };
            // SAFETY: the tile's tokens and groups are among those that the caller checked.
            unsafe { run(lanes, inputs, start, token, group, out) };
            group += groups;
        }
        token += tokens;
    }
}

/// # Safety
/// Sixteen elements must be readable at `at`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn load<const E: u8>(at: *const u8) -> [__m256; 2] {
    // SAFETY: each arm reads sixteen of its elements.
    unsafe {
        let half = |index: usize| _mm_loadu_si128(at.add(16 * index).cast());
        let bf16 = |index| {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(half(index))))
        };
        match E {
            F32 => [_mm256_loadu_ps(at.cast()), _mm256_loadu_ps(at.add(32).cast())],
            F16 => [_mm256_cvtph_ps(half(0)), _mm256_cvtph_ps(half(1))],
            BF16 => [bf16(0), bf16(1)],
            _ => widen_fp8(half(0)),
        }
    }
}

/// The microkernel: it multiplies `T` tokens from `token` by `G` groups of lanes from `group`.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn tile<const E: u8, const T: usize, const G: usize>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    token: usize,
    group: usize,
    out: &mut Tile<f32>,
) {
    let inputs: [*const f32; T] = std::array::from_fn(|t| inputs[token + t][start..].as_ptr());
    let outputs: [*mut [[__m256; 2]; G]; T] = std::array::from_fn(|t| {
        out.row(token + t)[group * PANEL..][..G * PANEL].as_mut_ptr().cast()
    });
    let mut at = lanes.bytes[group * lanes.group_stride..].as_ptr();
    // SAFETY: the outputs were sliced to size above. The caller checked that `depth` steps of the
    // inputs and of these groups are in bounds. A prefetch may point anywhere.
    unsafe {
        let mut sums = [[[_mm256_setzero_ps(); 2]; G]; T];
        for t in 0..T {
            sums[t] = outputs[t].read_unaligned();
        }
        let mut done = 0;
        if E == FP8 && T <= 2 && lanes.depth_stride == PANEL {
            done = fp8::add_lines(lanes, at, inputs, &mut sums);
            at = at.wrapping_add(done * PANEL);
        }
        for step in done..lanes.depth {
            for g in 0..G {
                let source = at.add(g * lanes.group_stride);
                _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(lanes.prefetch).cast());
                let weights = load::<E>(source);
                for (sums, input) in sums.iter_mut().zip(inputs) {
                    let input = _mm256_set1_ps(*input.add(step));
                    sums[g][0] = _mm256_fmadd_ps(input, weights[0], sums[g][0]);
                    sums[g][1] = _mm256_fmadd_ps(input, weights[1], sums[g][1]);
                }
            }
            at = at.wrapping_add(lanes.depth_stride);
        }
        for t in 0..T {
            outputs[t].write_unaligned(sums[t]);
        }
    }
}
