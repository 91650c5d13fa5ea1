//! Gate functions, built like `vector::exp` so that they vectorise and agree on every machine.

use coli_kernels::vector::{self, exp, sigmoid, silu};
use serde::Deserialize;

/// `ln(1 + exp(x))`
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // ln(1 + t) = 2 atanh(t / (2 + t)), whose argument is at most a third.
    let small = exp(-x.abs());
    let ratio = small / (2.0 + small);
    let mut series = 0.0;
    for odd in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series * ratio * ratio + 2.0 / odd;
    }
    series * ratio + if x > 0.0 { x } else { 0.0 }
}

/// `x` times the normal distribution's share below it, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub(crate) fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_89 * x.abs());
    let mut series = 0.530_702_7;
    for coefficient in [-0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8] {
        series = series * t + coefficient;
    }
    let tail = series * t * exp(-0.5 * (x * x));
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// The function that turns a projection into an output gate.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Sigmoid,
    Silu,
}

impl Gate {
    pub(crate) fn apply(self, values: &mut [f32], gates: &[f32]) {
        match self {
            Self::Sigmoid => vector::combine(
                values,
                gates,
                #[inline(always)]
                |value, gate| value * sigmoid(gate),
            ),
            Self::Silu => vector::combine(
                values,
                gates,
                #[inline(always)]
                |value, gate| value * silu(gate),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gelu_follows_the_f64_function() {
        for x in (-20_000..20_000).map(|step| step as f32 * 0.001) {
            let exact = f64::from(x) * libm::erfc(-f64::from(x) / 2.0_f64.sqrt()) / 2.0;
            assert!((f64::from(gelu(x)) - exact).abs() <= f64::from(x.abs()) * 4e-7, "{x}");
        }
    }

    #[test]
    fn softplus_follows_the_f64_function() {
        for step in -8_000..20_000 {
            let x = step as f32 * 0.01;
            let exact = f64::from(x).exp().ln_1p();
            assert!((f64::from(softplus(x)) - exact).abs() <= exact * 1e-6, "{x}");
        }
    }
}
