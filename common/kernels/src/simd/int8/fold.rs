//! The microkernel: one block of weights times one block of each of a few tokens.
#![allow(
    clippy::needless_range_loop,
    reason = "iterators multiply the time to compile these loops"
)]

use super::decoder::Block;
use super::shape::{Fold, Shape, Shaped};
use crate::simd::isa::{Dot, Isa};

/// Adds a block to the sums of `T` tokens and `G` vectors of rows. `before_unit` is told the number
/// of each unit as it comes up.
///
/// # Safety
/// As for [`Isa`]. The blocks and the records must be of this shape, and the sums valid.
#[inline(always)]
pub(super) unsafe fn add_block<I: Isa, S: Shaped, const G: usize, const T: usize>(
    weights: &[impl Block<I>; G],
    records: [*const u32; T],
    sums: [*mut [I::Vector; G]; T],
    before_unit: impl Fn(usize) + Copy,
) {
    let Shape { spans, fold, .. } = S::SHAPE;
    // SAFETY: every index lies within a block or a record of this shape.
    unsafe {
        let mut terms = [[I::splat(0); G]; T];
        for span in 0..spans {
            let dots = span_dots::<I, S, G, T>(weights, records, span, before_unit);
            let [mut scales, mut mins] = [[I::splat(0); G]; 2];
            for g in 0..G {
                scales[g] = weights[g].scale(span, false);
                if const { S::SHAPE.has_min() } {
                    mins[g] = weights[g].scale(span, true);
                }
            }
            for t in 0..T {
                let input_scale = I::splat(*records[t]);
                let total = I::splat(*records[t].add(1 + span));
                for g in 0..G {
                    let (dot, sum) = (I::to_float(dots[t][g]), &mut (*sums[t])[g]);
                    if matches!(fold, Fold::Integer) {
                        *sum = I::fma(dot, I::mul(scales[g], input_scale), *sum);
                        continue;
                    }
                    let term = &mut terms[t][g];
                    *term = if span == 0 {
                        I::mul(dot, scales[g])
                    } else {
                        I::fma(dot, scales[g], *term)
                    };
                    if const { S::SHAPE.has_min() } {
                        *term = I::fma(total, mins[g], *term);
                    }
                    if span + 1 == spans {
                        *sum = I::fma(*term, input_scale, *sum);
                    }
                }
            }
        }
    }
}

/// The exact dot products of one span.
///
/// # Safety
/// As for [`add_block`].
#[inline(always)]
unsafe fn span_dots<I: Isa, S: Shaped, const G: usize, const T: usize>(
    weights: &[impl Block<I>; G],
    records: [*const u32; T],
    span: usize,
    before_unit: impl Fn(usize),
) -> [[I::Vector; G]; T] {
    // Runs of one word are taken two at a time, since that is how they are decoded.
    let units = const { S::SHAPE.run.div_ceil(2) };
    let runs = const { S::SHAPE.words / 2 / S::SHAPE.spans } / units;
    // SAFETY: every index lies within a block or a record of this shape.
    unsafe {
        let mut dots = [[I::splat(0); G]; T];
        for run in 0..runs {
            let run = span * runs + run;
            let mut chains = [[I::splat(0); G]; T];
            if const { S::SHAPE.has_offset() } {
                for t in 0..T {
                    chains[t] = [I::splat(*records[t].add(1 + run)); G];
                }
            }
            for unit in 0..units {
                let unit = run * units + unit;
                before_unit(unit);
                let mut codes = [[I::splat(0); 2]; G];
                for g in 0..G {
                    codes[g] = weights[g].unit(unit);
                }
                for odd in 0..2 {
                    let word = const { S::SHAPE.codes_at() } + 2 * unit + odd;
                    for t in 0..T {
                        let input = I::splat(*records[t].add(word));
                        for g in 0..G {
                            if const { S::SHAPE.run == 1 } {
                                let pairs = I::signed_pairs(codes[g][odd], input);
                                dots[t][g] = I::add_pairs(dots[t][g], pairs);
                            } else {
                                chains[t][g] = I::dot(chains[t][g], codes[g][odd], input);
                            }
                        }
                    }
                }
            }
            if const { !matches!(I::DOT, Dot::Pairs) } {
                return chains;
            }
            if const { S::SHAPE.run > 1 } {
                for t in 0..T {
                    for g in 0..G {
                        dots[t][g] = I::add_pairs(dots[t][g], chains[t][g]);
                    }
                }
            }
        }
        dots
    }
}
