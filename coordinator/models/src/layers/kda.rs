//! Kimi delta attention (KDA): the delta rule with a decay for each key channel.

use anyhow::{Result, ensure};
use coli_kernels::Rows;
use serde::Deserialize;

use super::convolution::{Convolution, Finish, Taps};
use super::delta::{Decay, DeltaInput, DeltaRule, DeltaShape};
use super::norm::RmsNorm;
use super::scalar::Gate;
use super::transformer::{Mixer, Shared};
use crate::model::{Batch, Compute, Linear, Role, Scope};

/// A config's `linear_attn_config`.
#[derive(Deserialize)]
pub struct KdaConfig {
    num_heads: usize,
    head_dim: usize,
    short_conv_kernel_size: usize,
    pub gate_lower_bound: Option<f32>,
    #[serde(default)]
    use_full_rank_gate: bool,
}

pub struct Kda {
    /// Query, key and value.
    projections: [Linear; 3],
    convolutions: [Convolution; 3],
    /// Down and up.
    decay: [Linear; 2],
    strength: Linear,
    gate: Linear,
    /// Where `gate` is of low rank.
    gate_up: Option<Linear>,
    rule: DeltaRule,
    output: Linear,
}

impl Kda {
    pub fn new(scope: &Scope, config: &KdaConfig, hidden: usize, epsilon: f32) -> Result<Self> {
        let (heads, dim, lower_bound) =
            (config.num_heads, config.head_dim, config.gate_lower_bound);
        ensure!(
            lower_bound.is_none_or(|bound| bound <= 0.0),
            "config.json sets a positive gate_lower_bound, which is impossible"
        );
        let shape =
            DeltaShape { key_heads: heads, value_heads: heads, key_dim: dim, value_dim: dim };
        let width = shape.key_width();
        let taps =
            Taps::new("short_conv_kernel_size", config.short_conv_kernel_size, Finish::Silu)?;
        // Kimi K3 pads `A_log` to the length of a head, but it still holds one rate for each head.
        let padded = dim > heads && scope.shape("A_log") == Some(&[dim]);
        let decay = Decay {
            rates: scope.vector("A_log", &[if padded { dim } else { heads }]),
            bias: scope.vector("dt_bias", &[width]),
            lower_bound,
        };
        let small = |name, rows, cols| scope.linear(name, rows, cols, Role::Sensitive);
        let (gate, gate_up) = if config.use_full_rank_gate {
            (scope.linear("g_proj", width, hidden, Role::Bulk), None)
        } else {
            (small("g_a_proj", dim, hidden), Some(small("g_b_proj", width, dim)))
        };
        let norm = RmsNorm::new(scope, "o_norm", dim, epsilon);
        Ok(Self {
            projections: ["q_proj", "k_proj", "v_proj"]
                .map(|name| scope.linear(name, width, hidden, Role::Bulk)),
            convolutions: ["q_conv1d", "k_conv1d", "v_conv1d"]
                .map(|name| Convolution::new(scope, name, width, taps)),
            decay: [small("f_a_proj", dim, hidden), small("f_b_proj", width, dim)],
            strength: small("b_proj", heads, hidden),
            gate,
            gate_up,
            rule: DeltaRule::new(scope, shape, decay, (norm, Gate::Sigmoid))?,
            output: scope.linear("o_proj", hidden, width, Role::Bulk),
        })
    }
}

impl Mixer for Kda {
    fn forward(&self, compute: Compute, input: &Rows, batch: &mut Batch, _: &mut Shared) -> Rows {
        let ([query, key, value], [decay_down, decay_up]) = (&self.projections, &self.decay);
        let all = [query, key, value, decay_down, &self.strength, &self.gate];
        let [mut queries, mut keys, mut values, decays, strengths, mut gates] =
            Linear::forward_all(compute, all, input);
        for (convolution, rows) in
            self.convolutions.iter().zip([&mut queries, &mut keys, &mut values])
        {
            convolution.apply(compute, batch, rows);
        }
        if let Some(up) = &self.gate_up {
            gates = up.forward(compute, &gates);
        }
        let decays = decay_up.forward(compute, &decays);
        let input = DeltaInput { queries, keys, values, decays, strengths, gates };
        self.output.forward(compute, &self.rule.forward(compute, batch, input))
    }

    fn scratch_values(&self) -> usize {
        self.rule.scratch_values()
    }
}
