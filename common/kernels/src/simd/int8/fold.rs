//! The microkernel: one block of weights times one block of each of a few tokens.

use super::shape::{Fold, Shape, Shaped};
use crate::simd::isa::{Dot, Isa};

/// Adds a block to the sums of `T` tokens and `G` vectors of rows.
///
/// # Safety
/// As for [`Isa`]. Each of `weights` must be a decoded block, and each of `records` a record.
#[inline(always)]
pub(super) unsafe fn add_block<I: Isa, S: Shaped, const G: usize, const T: usize>(
    weights: [*const I::Vector; G],
    records: [*const u32; T],
    sums: &mut [[I::Vector; G]; T],
) {
    let Shape { words, spans, fold, .. } = S::SHAPE;
    // SAFETY: every index lies within a block or a record of this shape.
    unsafe {
        let mut terms = [[I::splat(0); G]; T];
        for span in 0..spans {
            let dots = span_dots::<I, S, G, T>(weights, records, span);
            for t in 0..T {
                for g in 0..G {
                    let (dot, scale) = (I::to_float(dots[t][g]), *weights[g].add(words + span));
                    let input_scale = I::splat(*records[t]);
                    if matches!(fold, Fold::Integer) {
                        sums[t][g] = I::fma(dot, I::mul(scale, input_scale), sums[t][g]);
                        continue;
                    }
                    let term = &mut terms[t][g];
                    *term = if span == 0 { I::mul(dot, scale) } else { I::fma(dot, scale, *term) };
                    if const { S::SHAPE.has_min() } {
                        let total = I::splat(*records[t].add(1 + span));
                        *term = I::fma(total, *weights[g].add(words + spans + span), *term);
                    }
                    if span + 1 == spans {
                        sums[t][g] = I::fma(*term, input_scale, sums[t][g]);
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
    weights: [*const I::Vector; G],
    records: [*const u32; T],
    span: usize,
) -> [[I::Vector; G]; T] {
    let (run_words, codes_at) = (S::SHAPE.run, const { S::SHAPE.codes_at() });
    let runs = const { S::SHAPE.words / S::SHAPE.spans / S::SHAPE.run };
    // SAFETY: every index lies within a block or a record of this shape.
    unsafe {
        let mut dots = [[I::splat(0); G]; T];
        for run in 0..runs {
            let run = span * runs + run;
            if const { S::SHAPE.run == 1 } {
                for t in 0..T {
                    let input = I::splat(*records[t].add(codes_at + run));
                    for g in 0..G {
                        let pairs = I::signed_pairs(*weights[g].add(run), input);
                        dots[t][g] = I::add_pairs(dots[t][g], pairs);
                    }
                }
                continue;
            }
            let mut chains = [[I::splat(0); G]; T];
            if const { S::SHAPE.has_offset() } {
                for t in 0..T {
                    chains[t] = [I::splat(*records[t].add(1 + run)); G];
                }
            }
            for word in 0..run_words {
                let word = run * run_words + word;
                for t in 0..T {
                    let input = I::splat(*records[t].add(codes_at + word));
                    for g in 0..G {
                        chains[t][g] = I::dot(chains[t][g], *weights[g].add(word), input);
                    }
                }
            }
            if const { !matches!(I::DOT, Dot::Pairs) } {
                return chains;
            }
            for t in 0..T {
                for g in 0..G {
                    dots[t][g] = I::add_pairs(dots[t][g], chains[t][g]);
                }
            }
        }
        dots
    }
}
