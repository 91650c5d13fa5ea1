//! What the Qwens since Qwen3-Next have in common: gated DeltaNet layers, gated attention in the
//! rest, and a shared expert behind a gate. Their norms store one less than the weight.

use anyhow::Result;
use coli_device::Gate;
use coli_device::ops::{AttentionShape, Norm, Rope};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{BaseConfig, draft_layers, of_layer, only, parse};
use crate::layers::attention::{Attend, AttentionConfig, Gqa, GqaVariant};
use crate::layers::delta_net::{DeltaNet, DeltaNetConfig};
use crate::layers::draft_input::{DraftInput, Projection};
use crate::layers::mixer::Mixer;
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::{Moe, SoftmaxExperts};
use crate::layers::norm::zero_centred_norm;
use crate::layers::rope::RopeConfig;
use crate::quant::Role;
use crate::scope::Scope;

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
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
}

pub struct Qwen {
    config: Config,
    attention: AttentionConfig,
    pub delta_net: DeltaNetConfig,
    pub base: BaseConfig,
    pub epsilon: f32,
    pub shape: AttentionShape,
    pub rope: Rope,
    pub draft_layers: Option<usize>,
}

impl Qwen {
    /// RoPE turns `rotated_share` of a head, unless the config says otherwise.
    pub fn parse(json: &Value, rotated_share: f64) -> Result<Self> {
        only(json, "hidden_act", "silu")?;
        only(json, "attn_output_gate", true)?;
        let (config, attention): (Config, AttentionConfig) = (parse(json)?, parse(json)?);
        let (shape, rope) = (attention.shape()?, parse::<RopeConfig>(json)?);
        let rotated = rope.partial_width(shape.head_dim, rotated_share)?;
        Ok(Self {
            base: BaseConfig { max_position_embeddings: rope.context()?, ..parse(json)? },
            epsilon: config.rms_norm_eps.unwrap_or(1e-6),
            rope: rope.scaled(rotated, rope.base(10_000.0))?,
            delta_net: parse(json)?,
            draft_layers: draft_layers(json),
            shape,
            attention,
            config,
        })
    }

    pub fn norm(&self, scope: &Scope, name: &str, width: usize) -> Norm {
        zero_centred_norm(scope, name, width, self.epsilon)
    }

    /// The input of the draft layer, from a state of so many streams.
    pub fn draft_input(&self, scope: &Scope, streams: usize, projection: Projection) -> DraftInput {
        let group = self.base.hidden_size;
        DraftInput {
            embedding_norm: self.norm(scope, "pre_fc_norm_embedding", group),
            state_norm: Norm { group, ..self.norm(scope, "pre_fc_norm_hidden", streams * group) },
            projection,
        }
    }

    /// The layer's DeltaNet with this output gate, or its attention around `core`.
    pub fn mixer<A: Attend + 'static>(
        &self,
        scope: &Scope,
        layer: usize,
        gate: Gate,
        core: impl FnOnce(&Scope) -> Result<A>,
    ) -> Result<Box<dyn Mixer>> {
        let attends = match &self.config.layer_types {
            // The draft layer always attends.
            _ if layer == self.base.num_hidden_layers => true,
            Some(list) => of_layer("layer_types", list, layer)? == LayerType::Attention,
            None => (layer + 1).is_multiple_of(self.config.full_attention_interval.unwrap_or(4)),
        };
        if !attends {
            let scope = scope.at("linear_attn");
            return Ok(Box::new(DeltaNet::new(&scope, &self.delta_net, self.epsilon, gate)?));
        }
        let scope = scope.at("self_attn");
        let [q_norm, k_norm] =
            ["q_norm", "k_norm"].map(|name| Some(self.norm(&scope, name, self.shape.head_dim)));
        let variant =
            GqaVariant { q_norm, k_norm, gated: true, ..GqaVariant::plain(self.rope.clone()) };
        Ok(Box::new(Gqa::new(&scope, &self.attention, variant, core(&scope)?)?))
    }

    pub fn moe(&self, scope: &Scope, layer: usize, renormalise: bool) -> Result<Moe> {
        let (scope, names, hidden) =
            (scope.at("mlp"), MlpNames::PROJECTIONS, self.base.hidden_size);
        let experts = SoftmaxExperts {
            count: self.config.num_experts,
            top_k: self.config.num_experts_per_tok,
            hidden,
            inner: self.config.moe_intermediate_size,
            renormalise,
        };
        let (shared, inner) =
            (scope.at("shared_expert"), self.config.shared_expert_intermediate_size);
        Ok(Moe {
            shared: vec![Mlp::new(&shared, names, hidden, inner, Activation::Silu)],
            shared_gate: Some(scope.linear("shared_expert_gate", 1, hidden, Role::Wide)),
            ..experts.declare(&scope, layer, "gate", names.experts(&scope))?
        })
    }
}
