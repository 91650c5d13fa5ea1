//! How an MLP joins its gate and up projections.

use serde::{Deserialize, Serialize};

use crate::vector::{combine, sigmoid, silu, tanh};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// `silu(g) * u`
    Silu,
    /// `silu(min(g, limit)) * clamp(u, -limit, limit)`
    ClampedSilu { limit: f32 },
    /// `cap(g, gate_cap) * sigmoid(g) * cap(u, up_cap)`, where `cap(x, c) = c * tanh(x / c)`
    Situ { gate_cap: f32, up_cap: f32 },
}

impl Activation {
    /// Leaves the result in `gate`.
    pub fn apply(self, gate: &mut [f32], up: &[f32]) {
        match self {
            Self::Silu => combine(
                gate,
                up,
                #[inline(always)]
                |g, u| silu(g) * u,
            ),
            Self::ClampedSilu { limit } => combine(
                gate,
                up,
                #[inline(always)]
                move |g, u| {
                    // Unlike `min`, this lets a NaN through to be noticed.
                    let below = |x: f32| if x > limit { limit } else { x };
                    silu(below(g)) * -below(-below(u))
                },
            ),
            Self::Situ { gate_cap, up_cap } => combine(
                gate,
                up,
                #[inline(always)]
                move |g, u| {
                    gate_cap * tanh(g / gate_cap) * sigmoid(g) * (up_cap * tanh(u / up_cap))
                },
            ),
        }
    }
}
