//! Gated DeltaNet, and the part of it that KDA shares.

use anyhow::{Result, ensure};
use coli_device::ops::{Conv1d, ConvOutput, Decay, DeltaInput, DeltaRule, DeltaShape, Norm};
use coli_device::{Device, Gate, Tensor, Weight};
use serde::Deserialize;

use super::conv1d::{conv_shape, conv1d};
use super::mixer::{Context, Mixer};
use super::norm::rms_norm;
use crate::quant::Role;
use crate::scope::Scope;

const MAX_HEAD_DIM: usize = 4096;

/// The delta rule, followed by a norm of each head and an output gate.
pub struct GatedDeltaRule {
    rule: DeltaRule,
    norm: Norm,
    gate: Gate,
}

impl GatedDeltaRule {
    pub fn new(
        scope: &Scope,
        shape: DeltaShape,
        decay: Decay,
        norm: Norm,
        gate: Gate,
    ) -> Result<Self> {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
        ensure!(
            value_heads > 0
                && value_heads.is_multiple_of(key_heads)
                && [key_dim, value_dim].iter().all(|width| (1..=MAX_HEAD_DIM).contains(width)),
            "config.json implies a recurrence with {value_heads} value heads of {value_dim} over {key_heads} key heads of {key_dim}, which is impossible"
        );
        let inputs = 2 * shape.key_width()
            + shape.value_width()
            + decay.bias.0.range().len() / 4
            + value_heads;
        let state = scope.recurrent_state(shape.state_values(), inputs);
        Ok(Self { rule: DeltaRule { shape, decay, state }, norm, gate })
    }

    pub fn forward(&self, ctx: &mut Context, input: DeltaInput, gates: &Tensor) -> Tensor {
        let mut output = ctx.device.delta_rule(&self.rule, ctx.batch, input);
        ctx.device.norm(&self.norm, &mut output);
        ctx.device.gate(self.gate, &mut output, gates);
        output
    }

    /// The count includes the projections that it is given.
    pub fn scratch_values(&self) -> usize {
        5 * self.rule.shape.key_width() + 5 * self.rule.shape.value_width()
    }
}

#[derive(Deserialize)]
pub struct DeltaNetConfig {
    hidden_size: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
    /// The projections are fused, with their rows ordered by key head, as Qwen3-Next's are.
    #[serde(skip)]
    pub is_fused: bool,
}

/// The matrices that give the convolution's input, the output gates, and the logits of beta and of
/// the decay. A fused one has all of the first key head's rows, then the second's, and so on.
enum InputProjections {
    Apart {
        qkv: Weight,
        gate: Weight,
        beta: Weight,
        decay: Weight,
    },
    Fused {
        qkv_gate: Weight,
        beta_decay: Weight,
    },
    /// Newer GGUFs take the larger of the fused matrices apart.
    PartlyFused {
        qkv: Weight,
        gate: Weight,
        beta_decay: Weight,
    },
}

impl InputProjections {
    fn new(scope: &Scope, config: &DeltaNetConfig, shape: DeltaShape) -> Self {
        let large = |name, rows| scope.linear(name, rows, config.hidden_size, Role::Bulk);
        let small = |name, rows| scope.linear(name, rows, config.hidden_size, Role::Sensitive);
        let (values, heads) = (shape.value_width(), shape.value_heads);
        let channels = 2 * shape.key_width() + values;
        if config.is_fused && scope.has("in_proj_qkv.weight") != Some(true) {
            let qkv_gate = large("in_proj_qkvz", channels + values);
            return Self::Fused { qkv_gate, beta_decay: small("in_proj_ba", 2 * heads) };
        }
        let (qkv, gate) = (large("in_proj_qkv", channels), large("in_proj_z", values));
        if config.is_fused {
            return Self::PartlyFused { qkv, gate, beta_decay: small("in_proj_ba", 2 * heads) };
        }
        Self::Apart { qkv, gate, beta: small("in_proj_b", heads), decay: small("in_proj_a", heads) }
    }

    fn forward(&self, device: &dyn Device, shape: DeltaShape, x: &Tensor) -> [Tensor; 4] {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
        let run = value_heads / key_heads;
        let (qkv, gates, logits) = match self {
            Self::Apart { qkv, gate, beta, decay } => {
                return device.linears([qkv, gate, beta, decay], x);
            }
            Self::PartlyFused { qkv, gate, beta_decay } => {
                device.linears([qkv, gate, beta_decay], x).into()
            }
            Self::Fused { qkv_gate, beta_decay } => {
                let [fused, logits] = device.linears([qkv_gate, beta_decay], x);
                let (value, gate) = (2 * key_dim, 2 * key_dim + run * value_dim);
                let [queries, keys, values, gates] =
                    [0..key_dim, key_dim..value, value..gate, gate..gate + run * value_dim]
                        .map(|columns| device.select_columns(&fused, key_heads, columns));
                drop(fused);
                (device.concat(&[&queries, &keys, &values], 1), gates, logits)
            }
        };
        let [beta, decay] = [0..run, run..2 * run]
            .map(|columns| device.select_columns(&logits, key_heads, columns));
        [qkv, gates, beta, decay]
    }
}

/// The delta rule with one decay for each head.
pub struct DeltaNet {
    in_proj: InputProjections,
    conv: Conv1d,
    /// How often the key heads are repeated. Unless they are fused, a GGUF has the value heads take
    /// turns at the key heads, where the publisher gives each key head a run of them.
    key_repeats: usize,
    rule: GatedDeltaRule,
    out_proj: Weight,
}

impl DeltaNet {
    pub fn new(scope: &Scope, config: &DeltaNetConfig, epsilon: f32, gate: Gate) -> Result<Self> {
        let (hidden, heads) = (config.hidden_size, config.linear_num_value_heads);
        let shape = DeltaShape {
            key_heads: config.linear_num_key_heads,
            value_heads: heads,
            key_dim: config.linear_key_head_dim,
            value_dim: config.linear_value_head_dim,
        };
        let channels = 2 * shape.key_width() + shape.value_width();
        let taps = config.linear_conv_kernel_dim;
        let conv = conv_shape("linear_conv_kernel_dim", taps, ConvOutput::Silu)?;
        let [rates, bias] = ["A_log", "dt_bias"].map(|name| scope.vector(name, &[heads]));
        let decay = Decay { rates, bias, lower_bound: None };
        let norm = rms_norm(scope, "norm", shape.value_dim, epsilon);
        let takes_turns = scope.is_gguf() && !config.is_fused;
        let key_repeats = if takes_turns { heads / shape.key_heads.max(1) } else { 1 };
        let repeated = DeltaShape { key_heads: shape.key_heads * key_repeats, ..shape };
        ensure!(
            !takes_turns || repeated.key_heads == heads,
            "config.json's value heads are no multiple of its key heads"
        );
        Ok(Self {
            in_proj: InputProjections::new(scope, config, shape),
            conv: conv1d(scope, "conv1d", channels, conv),
            key_repeats,
            rule: GatedDeltaRule::new(scope, repeated, decay, norm, gate)?,
            out_proj: scope.linear("out_proj", hidden, shape.value_width(), Role::Bulk),
        })
    }
}

impl Mixer for DeltaNet {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, width) = (ctx.device, self.rule.rule.shape.key_width() / self.key_repeats);
        let [mut qkv, gates, beta_logits, decay_logits] =
            self.in_proj.forward(device, self.rule.rule.shape, x);
        device.conv1d(&self.conv, ctx.batch, &mut qkv);
        let [queries, keys, values] = [0..width, width..2 * width, 2 * width..qkv.width()]
            .map(|columns| device.select_columns(&qkv, 1, columns));
        drop(qkv);
        let [queries, keys] = [queries, keys].map(|heads| match self.key_repeats {
            1 => heads,
            repeats => device.concat(&vec![&heads; repeats], 1),
        });
        let input = DeltaInput { queries, keys, values, decay_logits, beta_logits };
        device.linear(&self.out_proj, &self.rule.forward(ctx, input, &gates))
    }

    fn scratch_values(&self) -> usize {
        self.rule.scratch_values()
    }
}
