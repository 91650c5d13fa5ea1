//! Gated linear units: how an MLP joins its gate projection `g` and its up projection `u`.

use serde::{Deserialize, Serialize};

use crate::vector::{combine, flush, gelu_tanh, sigmoid, silu, tanh};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// SwiGLU, which is `silu(g) * u`.
    Silu,
    /// Clamped SwiGLU, which is `silu(min(g, limit)) * clamp(u, -limit, limit)`.
    ClampedSilu { limit: f32 },
    /// SiTU, which is `cap(g, gate_cap) * sigmoid(g) * cap(u, up_cap)` with the soft cap
    /// `cap(x, c) = c * tanh(x / c)`.
    Situ { gate_cap: f32, up_cap: f32 },
    /// gpt-oss's SwiGLU, which is `g * sigmoid(alpha * g) * (u + 1)` after the same clamps.
    OffsetSwiglu { limit: f32, alpha: f32 },
    /// GeGLU, which is `gelu(g) * u` with GELU's approximation by `tanh`.
    Geglu,
}

/// Unlike `min`, this lets a NaN through to be noticed.
#[inline(always)]
fn below(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn within(x: f32, limit: f32) -> f32 {
    -below(-below(x, limit), limit)
}

impl Activation {
    /// Replaces each value of `gate` by the activation of it and its `up`.
    pub fn apply(self, gate: &mut [f32], up: &[f32]) {
        match self {
            Self::Silu => combine(
                gate,
                up,
                #[inline(always)]
                |g, u| flush(silu(g) * u),
            ),
            Self::ClampedSilu { limit } => combine(
                gate,
                up,
                #[inline(always)]
                move |g, u| flush(silu(below(g, limit)) * within(u, limit)),
            ),
            Self::Situ { gate_cap, up_cap } => combine(
                gate,
                up,
                #[inline(always)]
                move |g, u| {
                    flush(gate_cap * tanh(g / gate_cap) * sigmoid(g) * (up_cap * tanh(u / up_cap)))
                },
            ),
            Self::OffsetSwiglu { limit, alpha } => combine(
                gate,
                up,
                #[inline(always)]
                move |g, u| {
                    let g = below(g, limit);
                    flush(g * sigmoid(alpha * g) * (within(u, limit) + 1.0))
                },
            ),
            Self::Geglu => combine(
                gate,
                up,
                #[inline(always)]
                |g, u| flush(gelu_tanh(g) * u),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_activation_follows_f64() {
        let wave =
            |pace: f32| (0..2051).map(|i| (i as f32 * pace).sin() * 12.0).collect::<Vec<_>>();
        let (gate, up) = (wave(0.7), wave(1.9));
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let check = |activation: Activation, exact: &dyn Fn(f64, f64) -> f64| {
            let mut ours = gate.clone();
            activation.apply(&mut ours, &up);
            for ((&ours, &g), &u) in ours.iter().zip(&gate).zip(&up) {
                let exact = exact(g.into(), u.into());
                // Each of two `tanh` may be sixteen units off.
                let bound = exact.abs() * 40.0 * f64::from(f32::EPSILON);
                assert!((f64::from(ours) - exact).abs() <= bound, "{activation:?} of {g}, {u}");
            }
        };
        check(Activation::Silu, &|g, u| g * sigmoid(g) * u);
        check(Activation::ClampedSilu { limit: 7.0 }, &|g, u| {
            g.min(7.0) * sigmoid(g.min(7.0)) * u.clamp(-7.0, 7.0)
        });
        check(Activation::Situ { gate_cap: 4.0, up_cap: 25.0 }, &|g, u| {
            4.0 * (g / 4.0).tanh() * sigmoid(g) * 25.0 * (u / 25.0).tanh()
        });
        check(Activation::OffsetSwiglu { limit: 7.0, alpha: 1.702 }, &|g, u| {
            g.min(7.0) * sigmoid(1.702 * g.min(7.0)) * (u.clamp(-7.0, 7.0) + 1.0)
        });
    }

    #[test]
    fn geglu_follows_its_definition_by_tanh() {
        let gate: Vec<_> = (-1200..1200).map(|step| step as f32 / 100.0).collect();
        let mut ours = gate.clone();
        Activation::Geglu.apply(&mut ours, &vec![3.0; gate.len()]);
        for (ours, g) in ours.into_iter().map(f64::from).zip(gate.into_iter().map(f64::from)) {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (g + 0.044715 * g.powi(3));
            let exact = 0.5 * g * (1.0 + inner.tanh()) * 3.0;
            assert!((ours - exact).abs() <= 3.0 * g.abs() * 4.0 * f64::from(f32::EPSILON), "{g}");
        }
    }
}
