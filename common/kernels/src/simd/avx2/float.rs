//! The AVX2 matmul kernel for f32 activations, which attention uses too.
#![allow(clippy::needless_range_loop, reason = "one index serves several arrays of registers")]

use std::arch::x86_64::*;

use super::{fp8, widen_fp8};
use crate::format::{Element, FP8_SCALE_BYTES, PANEL};
use crate::simd::{FloatProduct, Lanes, Order, Tile};

const F32: u8 = Element::F32 as u8;
const F16: u8 = Element::F16 as u8;
const BF16: u8 = Element::Bf16 as u8;
const FP8: u8 = Element::Fp8 as u8;

/// # Safety
/// The arguments must pass the checks of `Kernel::float_matmul`.
#[target_feature(enable = "avx2,fma,f16c")]
pub(in crate::simd) unsafe fn accumulate(product: FloatProduct, out: &mut Tile<f32>) {
    let run = match product.lanes.element {
        Element::F32 => all_tokens::<F32>,
        Element::F16 => all_tokens::<F16>,
        Element::Bf16 => all_tokens::<BF16>,
        Element::Fp8 => all_tokens::<FP8>,
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { run(product, out) }
}

/// Fewer tokens take more lanes at once, so that eight or more sums are always in flight.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn all_tokens<const E: u8>(product: FloatProduct, out: &mut Tile<f32>) {
    let FloatProduct { lanes, inputs, .. } = product;
    let mut token = 0;
    while token < inputs.len() {
        let tokens = match inputs.len() - token {
            7 | 8 => 4,
            left => left.min(6),
        };
        let mut group = 0;
        while group < lanes.groups {
            let (run, groups): (unsafe fn(_, _, _, &mut _), _) =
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
            unsafe { run(product, token, group, out) };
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
    product: FloatProduct,
    token: usize,
    group: usize,
    out: &mut Tile<f32>,
) {
    let FloatProduct { lanes, inputs, start, order } = product;
    let inputs: [*const f32; T] = std::array::from_fn(|t| inputs[token + t][start..].as_ptr());
    let outputs: [*mut [[__m256; 2]; G]; T] = std::array::from_fn(|t| {
        out.row(token + t)[group * PANEL..][..G * PANEL].as_mut_ptr().cast()
    });
    let first = lanes.bytes[group * lanes.group_stride..].as_ptr();
    let Lanes { depth_stride, group_stride, prefetch, .. } = *lanes;
    // SAFETY: the outputs were sliced to size above. The caller checked that `depth` steps of the
    // inputs and of these groups are in bounds. A prefetch may point anywhere.
    unsafe {
        for run in lanes.runs(order) {
            let mut sums = [[[_mm256_setzero_ps(); 2]; G]; T];
            if order == Order::Chain {
                for t in 0..T {
                    sums[t] = outputs[t].read_unaligned();
                }
            }
            let (mut at, mut done) = (first.add(run.at), 0);
            if E == FP8 && T <= 2 && depth_stride == PANEL {
                let inputs = inputs.map(|input| input.add(run.first));
                done = fp8::add_lines(&Lanes { depth: run.depth, ..*lanes }, at, inputs, &mut sums);
                at = at.wrapping_add(done * PANEL);
            }
            for step in run.first + done..run.first + run.depth {
                for g in 0..G {
                    let source = at.add(g * group_stride);
                    _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(prefetch).cast());
                    let weights = load::<E>(source);
                    for (sums, input) in sums.iter_mut().zip(inputs) {
                        let input = _mm256_set1_ps(*input.add(step));
                        sums[g][0] = _mm256_fmadd_ps(input, weights[0], sums[g][0]);
                        sums[g][1] = _mm256_fmadd_ps(input, weights[1], sums[g][1]);
                    }
                }
                at = at.wrapping_add(depth_stride);
            }
            for g in 0..G {
                for half in 0..2 {
                    let scales = match (E, order) {
                        (FP8, Order::Runs) => {
                            let scales = first.add(g * group_stride + run.at - FP8_SCALE_BYTES);
                            _mm256_loadu_ps(scales.cast::<f32>().add(8 * half))
                        }
                        (FP8, Order::ShortRuns) => {
                            let scales = first.add(g * group_stride + run.at - PANEL + 8 * half);
                            let exponents = _mm256_cvtepu8_epi32(_mm_loadl_epi64(scales.cast()));
                            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponents))
                        }
                        _ => _mm256_set1_ps(1.0),
                    };
                    for t in 0..T {
                        let (out, mut sum) =
                            ((&raw mut (*outputs[t])[g][half]).cast(), sums[t][g][half]);
                        if order != Order::Chain {
                            sum = _mm256_fmadd_ps(sum, scales, _mm256_loadu_ps(out));
                        }
                        _mm256_storeu_ps(out, sum);
                    }
                }
            }
        }
    }
}
