//! Kimi delta attention (KDA): the delta rule with a decay for each key channel.

use anyhow::{Result, ensure};
use coli_device::ops::{Conv1d, ConvOutput, Decay, DeltaInput, DeltaShape};
use coli_device::{Gate, Tensor, Weight};
use serde::Deserialize;

use super::conv1d::{conv_shape, conv1d};
use super::delta_net::GatedDeltaRule;
use super::mixer::{Context, Mixer};
use super::norm::rms_norm;
use crate::quant::Role;
use crate::scope::Scope;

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
    q_proj: Weight,
    k_proj: Weight,
    v_proj: Weight,
    q_conv: Conv1d,
    k_conv: Conv1d,
    v_conv: Conv1d,
    decay_down: Weight,
    decay_up: Weight,
    beta_proj: Weight,
    gate: Weight,
    /// This follows `gate` where that is of low rank.
    gate_up: Option<Weight>,
    rule: GatedDeltaRule,
    o_proj: Weight,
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
        let (width, taps) = (shape.key_width(), config.short_conv_kernel_size);
        let conv = conv_shape("short_conv_kernel_size", taps, ConvOutput::Silu)?;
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
        let norm = rms_norm(scope, "o_norm", dim, epsilon);
        Ok(Self {
            q_proj: scope.linear("q_proj", width, hidden, Role::Bulk),
            k_proj: scope.linear("k_proj", width, hidden, Role::Bulk),
            v_proj: scope.linear("v_proj", width, hidden, Role::Bulk),
            q_conv: conv1d(scope, "q_conv1d", width, conv),
            k_conv: conv1d(scope, "k_conv1d", width, conv),
            v_conv: conv1d(scope, "v_conv1d", width, conv),
            decay_down: small("f_a_proj", dim, hidden),
            decay_up: small("f_b_proj", width, dim),
            beta_proj: small("b_proj", heads, hidden),
            gate,
            gate_up,
            rule: GatedDeltaRule::new(scope, shape, decay, norm, Gate::Sigmoid)?,
            o_proj: scope.linear("o_proj", hidden, width, Role::Bulk),
        })
    }
}

impl Mixer for Kda {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, Self { q_proj, k_proj, v_proj, decay_down, beta_proj, gate, .. }) =
            (ctx.device, self);
        let [mut queries, mut keys, mut values, decays, beta_logits, gates] =
            device.linears([q_proj, k_proj, v_proj, decay_down, beta_proj, gate], x);
        let Self { q_conv, k_conv, v_conv, decay_up, gate_up, .. } = self;
        let mut all = [(q_conv, &mut queries), (k_conv, &mut keys), (v_conv, &mut values)];
        device.conv1ds(ctx.batch, &mut all);
        let [decay_logits, gates] = match gate_up {
            Some(gate_up) => device.products([(decay_up, &decays), (gate_up, &gates)]),
            None => [device.linear(decay_up, &decays), gates],
        };
        let input = DeltaInput { queries, keys, values, decay_logits, beta_logits };
        device.linear(&self.o_proj, &self.rule.forward(ctx, input, &gates))
    }

    fn scratch_values(&self) -> usize {
        self.rule.scratch_values()
    }
}
