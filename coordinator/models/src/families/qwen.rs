//! What Qwen3.6 and Qwen3.8 have in common: gated DeltaNet layers, gated attention in the rest,
//! and a shared expert behind a gate. Their norms store one less than the weight.

use anyhow::Result;
use coli_kernels::{Activation, Rows};
use serde::Deserialize;
use serde_json::Value;

use crate::layers::attention::AttentionShape;
use crate::layers::config::{of_layer, only};
use crate::layers::convolution::{Convolution, Finish, Taps};
use crate::layers::decoder::{AttentionConfig, SoftmaxExperts};
use crate::layers::delta::{Decay, DeltaInput, DeltaRule, DeltaShape};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::Moe;
use crate::layers::norm::RmsNorm;
use crate::layers::rope::{Rope, RopeConfig};
use crate::layers::scalar::Gate;
use crate::layers::self_attention::{Attend, Extras, SelfAttention};
use crate::layers::transformer::{Frame, Mixer, Shared};
use crate::model::{Batch, Compute, Linear, Role, Scope, parse};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum LayerType {
    #[serde(rename = "linear_attention")]
    DeltaNet,
    #[serde(rename = "full_attention", alias = "indexed_attention")]
    Attention,
}

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Option<f32>,
    layer_types: Option<Vec<LayerType>>,
    full_attention_interval: Option<usize>,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
}

pub struct Qwen {
    config: Config,
    pub frame: Frame,
    pub epsilon: f32,
    pub attention: AttentionShape,
    pub rope: Rope,
    biased: bool,
}

impl Qwen {
    /// `rotated_share` of a head is turned, unless the config says otherwise.
    pub fn parse(json: &Value, rotated_share: f64) -> Result<Self> {
        only(json, "hidden_act", "silu")?;
        only(json, "attn_output_gate", true)?;
        let (config, attention): (Config, AttentionConfig) = (parse(json)?, parse(json)?);
        let (shape, rope) = (attention.shape()?, parse::<RopeConfig>(json)?);
        Ok(Self {
            frame: parse(json)?,
            epsilon: config.rms_norm_eps.unwrap_or(1e-6),
            attention: shape,
            rope: rope.plain(rope.partial_width(shape.head_dim, rotated_share)?, 10_000.0)?,
            biased: attention.attention_bias,
            config,
        })
    }

    pub fn norm(&self, scope: &Scope, name: &str, width: usize) -> RmsNorm {
        RmsNorm::new(scope, name, width, self.epsilon).plus_one()
    }

    /// The layer's DeltaNet with this output gate, or its attention around `core`.
    pub fn mixer<A: Attend + 'static>(
        &self,
        (layer, scope): (usize, &Scope),
        gate: Gate,
        core: impl FnOnce(&Scope) -> Result<A>,
    ) -> Result<Box<dyn Mixer>> {
        let attends = match &self.config.layer_types {
            Some(list) => of_layer("layer_types", list, layer)? == LayerType::Attention,
            None => (layer + 1).is_multiple_of(self.config.full_attention_interval.unwrap_or(4)),
        };
        if !attends {
            return Ok(Box::new(DeltaNet::new(&scope.at("linear_attn"), self, gate)?));
        }
        let scope = scope.at("self_attn");
        let norms =
            ["q_norm", "k_norm"].map(|name| self.norm(&scope, name, self.attention.head_dim));
        let extras = Extras { biased: self.biased, norms: Some(norms), clip: None, gated: true };
        let sizes = (self.frame.hidden_size, self.attention);
        Ok(Box::new(SelfAttention::new(&scope, sizes, &self.rope, extras, core(&scope)?)))
    }

    pub fn moe(&self, (layer, scope): (usize, &Scope), renormalise: bool) -> Result<Moe> {
        let (scope, names, hidden) =
            (scope.at("mlp"), MlpNames::PROJECTIONS, self.frame.hidden_size);
        let experts = SoftmaxExperts {
            count: self.config.num_experts,
            top_k: self.config.num_experts_per_tok,
            hidden,
            inner: self.config.moe_intermediate_size,
            renormalise,
        };
        let widths = (hidden, self.config.shared_expert_intermediate_size);
        Ok(Moe {
            shared: vec![Mlp::new(&scope.at("shared_expert"), names, widths, Activation::Silu)],
            shared_gate: Some(scope.linear("shared_expert_gate", 1, hidden, Role::Wide)),
            ..experts.declare(&scope, layer, "gate", names.experts(&scope))?
        })
    }
}

/// The delta rule with one decay for each head.
struct DeltaNet {
    shape: DeltaShape,
    /// Queries, keys and values as one; gates; strengths; decays.
    projections: [Linear; 4],
    convolution: Convolution,
    rule: DeltaRule,
    output: Linear,
}

impl DeltaNet {
    fn new(scope: &Scope, Qwen { config, frame, epsilon, .. }: &Qwen, gate: Gate) -> Result<Self> {
        let (hidden, heads) = (frame.hidden_size, config.linear_num_value_heads);
        let shape = DeltaShape {
            key_heads: config.linear_num_key_heads,
            value_heads: heads,
            key_dim: config.linear_key_head_dim,
            value_dim: config.linear_value_head_dim,
        };
        let channels = 2 * shape.key_width() + shape.value_width();
        let projections = [
            ("in_proj_qkv", channels, Role::Bulk),
            ("in_proj_z", shape.value_width(), Role::Bulk),
            ("in_proj_b", heads, Role::Sensitive),
            ("in_proj_a", heads, Role::Sensitive),
        ];
        let taps =
            Taps::new("linear_conv_kernel_dim", config.linear_conv_kernel_dim, Finish::Silu)?;
        let [rates, bias] = ["A_log", "dt_bias"].map(|name| scope.vector(name, &[heads]));
        // This one norm stores its weight as it is.
        let norm = RmsNorm::new(scope, "norm", shape.value_dim, *epsilon);
        Ok(Self {
            shape,
            projections: projections
                .map(|(name, rows, role)| scope.linear(name, rows, hidden, role)),
            convolution: Convolution::new(scope, "conv1d", channels, taps),
            rule: DeltaRule::new(
                scope,
                shape,
                Decay { rates, bias, lower_bound: None },
                (norm, gate),
            )?,
            output: scope.linear("out_proj", hidden, shape.value_width(), Role::Bulk),
        })
    }
}

impl Mixer for DeltaNet {
    fn forward(&self, compute: Compute, input: &Rows, batch: &mut Batch, _: &mut Shared) -> Rows {
        let [mut joined, gates, strengths, decays] =
            Linear::forward_all(compute, self.projections.each_ref(), input);
        self.convolution.apply(compute, batch, &mut joined);
        let width = self.shape.key_width();
        let [queries, keys, values] = [0..width, width..2 * width, 2 * width..joined.width()]
            .map(|part| joined.columns(part));
        drop(joined);
        let recalled = self.rule.forward(
            compute,
            batch,
            DeltaInput { queries, keys, values, decays, strengths, gates },
        );
        self.output.forward(compute, &recalled)
    }

    fn scratch_values(&self) -> usize {
        self.rule.scratch_values()
    }
}
