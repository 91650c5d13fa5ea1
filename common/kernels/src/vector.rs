//! Arithmetic on single vectors, with the same bits on every machine.
//!
//! Sums keep sixteen partial sums, chosen by position, and `exp` is our own polynomial, since
//! system maths libraries differ. The compiler vectorises these loops without reordering them.

use half::bf16;

use crate::cpu::{one_turn_at_a_time, vectorised};

const LANES: usize = 16;
/// The bits of 2^-40, the least magnitude that [`flush`] keeps.
pub(crate) const TINY_BITS: u32 = (127 - 40) << 23;

/// Makes a value below 2^-40 +0. A sum of products of flushed values is never subnormal, so it has
/// the same bits on a GPU that flushes subnormals.
#[inline(always)]
pub fn flush(x: f32) -> f32 {
    if x.to_bits() & 0x7fff_ffff < TINY_BITS { 0.0 } else { x }
}

pub fn flush_all(values: &mut [f32]) {
    map(values, flush);
}

pub fn flush_into(values: &[f32], out: &mut [f32]) {
    combine(out, values, |_, value| flush(value));
}

/// The error is at most two units in the last place. Below -87 the result is exactly 0, so that a
/// score of minus infinity is masked out of a softmax.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let capped = if x > 88.0 { 88.0 } else { x };
    let shifted = capped.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, capped));
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = rest.mul_add(series, coefficient);
    }
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * scale }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// GELU in its approximation by `tanh`, written with `(1 + tanh(y)) / 2 = sigmoid(2y)`, which does
/// not cancel for negative values.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    // The first constant is 2 sqrt(2 / pi), and the second 0.044715 times that.
    x * sigmoid(x * (1.595_769_2 + 0.071_354_814 * (x * x)))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let square = x * x;
    // Near zero the closed form cancels, and the series is exact to f32.
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    if x.abs() < 0.125 { series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) }
}

#[inline(always)]
fn fold_lanes(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (chunks, tail) = values.as_chunks::<LANES>();
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], chunk[lane]));
    }
    for (lane, &value) in lanes.iter_mut().zip(tail) {
        *lane = combine(*lane, value);
    }
    fold_lanes(lanes, combine)
}

pub fn sum(values: &[f32]) -> f32 {
    vectorised(
        #[inline(always)]
        || reduce(values, 0.0, |a, b| a + b),
    )
}

/// Ignores NaNs, and returns minus infinity if there are no values.
pub fn max(values: &[f32]) -> f32 {
    vectorised(
        #[inline(always)]
        || reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a }),
    )
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    vectorised(
        #[inline(always)]
        || {
            let mut lanes = [0.0; LANES];
            let ((a_chunks, a_tail), (b_chunks, b_tail)) =
                (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
            for (a, b) in a_chunks.iter().zip(b_chunks) {
                lanes = std::array::from_fn(|lane| a[lane].mul_add(b[lane], lanes[lane]));
            }
            for (lane, (a, b)) in lanes.iter_mut().zip(a_tail.iter().zip(b_tail)) {
                *lane = a.mul_add(*b, *lane);
            }
            fold_lanes(lanes, |a, b| a + b)
        },
    )
}

/// Sets `values[i] = op(values[i])`.
#[inline]
pub fn map(values: &mut [f32], op: impl Fn(f32) -> f32) {
    // A vector of `()` allocates nothing, so this shares the loop of `combine` for free.
    combine(
        values,
        &vec![(); values.len()],
        #[inline(always)]
        move |value, ()| op(value),
    );
}

/// Sets `values[i] = op(values[i], other[i])`.
#[inline]
pub fn combine<T: Copy>(values: &mut [f32], other: &[T], op: impl Fn(f32, T) -> f32) {
    assert_eq!(values.len(), other.len());
    vectorised(
        #[inline(always)]
        move || {
            let ((chunks, tail), (others, other_tail)) =
                (values.as_chunks_mut::<LANES>(), other.as_chunks::<LANES>());
            for (chunk, other) in chunks.iter_mut().zip(others) {
                // On a copy, no store can change what `op` has borrowed, so the loop vectorises.
                let mut copy = *chunk;
                for lane in 0..LANES {
                    copy[lane] = op(copy[lane], other[lane]);
                }
                *chunk = copy;
                one_turn_at_a_time();
            }
            for (value, &other) in tail.iter_mut().zip(other_tail) {
                *value = op(*value, other);
            }
        },
    );
}

pub fn scale(values: &mut [f32], factor: f32) {
    map(values, move |value| value * factor);
}

pub fn multiply(values: &mut [f32], other: &[f32]) {
    combine(values, other, |value, other| value * other);
}

pub fn add_scaled(values: &mut [f32], scale: f32, other: &[f32]) {
    combine(values, other, move |value, other| other.mul_add(scale, value));
}

pub fn add_scaled_bf16(values: &mut [f32], scale: f32, other: &[bf16]) {
    combine(values, other, move |value, other| widen_bf16(other.to_bits()).mul_add(scale, value));
}

/// Adds `terms` to `sums`, each row of them times `factors`.
pub(crate) fn add_products(sums: &mut [f32], terms: &[f32], factors: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for (sums, terms) in
                sums.chunks_exact_mut(factors.len()).zip(terms.chunks_exact(factors.len()))
            {
                for (sum, (term, factor)) in sums.iter_mut().zip(terms.iter().zip(factors)) {
                    *sum = term.mul_add(*factor, *sum);
                }
            }
        },
    );
}

#[inline(always)]
pub(crate) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even, without branches. Every NaN becomes the same one.
#[inline(always)]
pub(crate) fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    (if value.is_nan() { 0x7fc0 } else { rounded }) as u16
}

/// Flushes tiny values too.
pub fn round_to_bf16(values: &[f32], out: &mut [bf16]) {
    assert_eq!(values.len(), out.len());
    vectorised(
        #[inline(always)]
        || {
            for (out, &value) in out.iter_mut().zip(values) {
                *out = bf16::from_bits(narrow_bf16(flush(value)));
            }
        },
    );
}

/// Replaces each value by `exp(value - shift)`, flushed, and returns their sum.
pub fn exponentiate(values: &mut [f32], shift: f32) -> f32 {
    map(
        values,
        #[inline(always)]
        move |value| flush(exp(value - shift)),
    );
    sum(values)
}

pub fn softmax(values: &mut [f32]) {
    let total = exponentiate(values, max(values));
    scale(values, 1.0 / total);
}

/// RMSNorm without its weights: divides by the root of the mean square plus `epsilon`.
pub fn rms_norm(values: &mut [f32], epsilon: f32) {
    let mean_square = dot(values, values) / values.len() as f32;
    scale(values, 1.0 / (mean_square + epsilon).sqrt());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_tanh_follow_the_f64_functions() {
        for step in -86_000..88_000 {
            let x = step as f32 * 1e-3;
            let close = |ours: f32, exact: f64, units: f64| {
                (f64::from(ours) - exact).abs() <= exact.abs() * units * f64::from(f32::EPSILON)
            };
            assert!(close(exp(x), f64::from(x).exp(), 2.0), "exp {x}");
            assert!(close(tanh(x / 8.0), f64::from(x / 8.0).tanh(), 16.0), "tanh {x}");
        }
        assert_eq!(
            (exp(f32::NEG_INFINITY), exp(0.0), tanh(1e9), tanh(-1e9)),
            (0.0, 1.0, 1.0, -1.0)
        );
        assert!(exp(f32::NAN).is_nan());
    }

    /// The lengths lie around the sixteen partial sums, and reach that of a vocabulary.
    fn samples() -> impl Iterator<Item = (Vec<f32>, Vec<f32>)> {
        let wave = |len, pace: f32| (0..len).map(|i| (i as f32 * pace + 1.0).sin() * 6.0).collect();
        [1, 15, 16, 17, 100, 7168, 151_936]
            .into_iter()
            .map(move |len| (wave(len, 0.7), wave(len, 1.9)))
    }

    fn wide(values: &[f32]) -> Vec<f64> {
        values.iter().copied().map(f64::from).collect()
    }

    /// The relative error of a sum whose terms pass through one lane and four folds.
    fn sum_error(len: usize) -> f64 {
        (len.div_ceil(LANES) + 4) as f64 * f64::from(f32::EPSILON)
    }

    #[test]
    fn reductions_follow_f64() {
        for (a, b) in samples() {
            let products = wide(&a).iter().zip(wide(&b)).map(|(a, b)| a * b).collect();
            for (ours, terms) in [(sum(&a), wide(&a)), (dot(&a, &b), products)] {
                let bound = terms.iter().map(|term| term.abs()).sum::<f64>() * sum_error(a.len());
                assert!((f64::from(ours) - terms.iter().sum::<f64>()).abs() <= bound);
            }
            assert_eq!(max(&a), a.iter().copied().fold(f32::MIN, f32::max));
        }
    }

    #[test]
    fn elementwise_operations_and_norms_follow_f64() {
        for (a, b) in samples() {
            let check = |name,
                         error,
                         apply: &dyn Fn(&mut [f32]),
                         exact: &dyn Fn(f64, f64) -> f64| {
                let mut ours = a.clone();
                apply(&mut ours);
                for ((ours, a), b) in wide(&ours).into_iter().zip(wide(&a)).zip(wide(&b)) {
                    assert!((ours - exact(a, b)).abs() <= exact(a, b).abs() * error, "{name}({a})");
                }
            };
            let unit = f64::from(f32::EPSILON);
            check("scale", unit, &|x| scale(x, 0.375), &|a, _| a * 0.375);
            check("multiply", unit, &|x| multiply(x, &b), &|a, b| a * b);
            check("add_scaled", unit, &|x| add_scaled(x, 0.375, &b), &|a, b| a + 0.375 * b);
            let mut narrow = vec![bf16::ZERO; b.len()];
            round_to_bf16(&b, &mut narrow);
            check("add_scaled_bf16", unit, &|x| add_scaled_bf16(x, 0.375, &narrow), &|a, b| {
                a + 0.375 * bf16::from_f32(b as f32).to_f64()
            });
            check("sigmoid", 4.0 * unit, &|x| map(x, sigmoid), &|a, _| 1.0 / (1.0 + (-a).exp()));
            check("silu", 4.0 * unit, &|x| map(x, silu), &|a, _| a / (1.0 + (-a).exp()));

            let error = sum_error(a.len()) + 16.0 * unit;
            let total: f64 = wide(&a).iter().map(|a| a.exp()).sum();
            check("softmax", error, &softmax, &|a, _| a.exp() / total);
            let mean_square = wide(&a).iter().map(|a| a * a).sum::<f64>() / a.len() as f64;
            check("rms", error, &|x| rms_norm(x, 0.25), &|a, _| a / (mean_square + 0.25).sqrt());
        }
    }

    #[test]
    fn masked_scores_change_no_bit_of_a_softmax() {
        let scores: Vec<f32> = (0..37).map(|i| (i * i % 23) as f32 * 0.37).collect();
        let (mut plain, mut masked) = (scores.clone(), scores);
        masked.resize(70, f32::NEG_INFINITY);
        softmax(&mut plain);
        softmax(&mut masked);
        assert_eq!(plain, masked[..37]);
    }

    #[test]
    fn flushing_starts_below_two_to_the_minus_40_and_keeps_nan() {
        let least = 0.5_f32.powi(40);
        let flushed = [least, -least, least.next_down(), -1e-30, -0.0, f32::NAN].map(flush);
        assert_eq!(
            flushed.map(f32::to_bits),
            [least, -least, 0.0, 0.0, 0.0, f32::NAN].map(f32::to_bits)
        );
    }

    #[test]
    fn bf16_rounding_matches_the_half_crate() {
        for bits in (0..u32::MAX).step_by(32_768 * 5).chain((0..u32::MAX).step_by(99_991)) {
            let value = f32::from_bits(bits);
            assert!(value.is_nan() || narrow_bf16(value) == bf16::from_f32(value).to_bits());
        }
    }
}
