//! The plain pre-norm decoder with rotary attention and routed experts in every layer. Several
//! families are this, with their own names and constants.

use anyhow::{Result, ensure};
use coli_common::expert::{Activation, ExpertNames};
use coli_common::format::Element;
use coli_common::{Rows, vector};
use serde::Deserialize;

use super::attention::{Attention, AttentionShape};
use super::norm::RmsNorm;
use super::rope::{Angles, Rope, RopeConfig};
use super::router::Router;
use crate::model::{
    Batch, Compute, Dimensions, ExpertShape, Family, Linear, Role, Routed, Routes, Scope, Vector,
    positive,
};

/// The config fields that these families spell alike.
#[derive(Deserialize)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub num_experts_per_tok: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: Option<f32>,
    pub hidden_act: Option<String>,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(flatten)]
    pub rope: RopeConfig,
}

/// What sets one such family apart.
pub struct Variant {
    pub default_epsilon: f32,
    pub default_theta: f64,
    pub experts: usize,
    pub expert_inner: usize,
    /// Under each layer's scope, as is `router`.
    pub expert_names: ExpertNames,
    pub router: &'static str,
    pub renormalise: bool,
    pub query_key_norm: QueryKeyNorm,
    /// A bound on queries, keys and values.
    pub clip: Option<f32>,
    pub multipliers: Multipliers,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryKeyNorm {
    None,
    /// Over the whole projection, all heads at once.
    Whole,
}

#[derive(Clone, Copy)]
pub struct Multipliers {
    pub embedding: f32,
    /// Replaces one over the root of the head's width.
    pub attention: Option<f32>,
    pub residual: f32,
    pub logit_divisor: f32,
}

impl Multipliers {
    pub const NONE: Self =
        Self { embedding: 1.0, attention: None, residual: 1.0, logit_divisor: 1.0 };
}

pub struct Decoder {
    dimensions: Dimensions,
    multipliers: Multipliers,
    clip: Option<f32>,
    head_dim: usize,
    rope: Rope,
    embedding: Linear,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

struct Layer {
    attention_norm: RmsNorm,
    /// Query, key, value and output.
    projections: [Linear; 4],
    biases: Option<[Vector; 4]>,
    query_key_norms: Option<[RmsNorm; 2]>,
    attention: Attention,
    expert_norm: RmsNorm,
    router: Router,
}

pub struct Pass {
    hidden: Rows,
    angles: Angles,
}

impl Decoder {
    pub fn new(config: &DecoderConfig, variant: &Variant, root: &Scope) -> Result<Self> {
        let (vocab, hidden, heads) =
            (config.vocab_size, config.hidden_size, config.num_attention_heads);
        positive(&[("num_attention_heads", heads)])?;
        let activation = config.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            activation == "silu",
            "config.json sets hidden_act to {activation:?}; this family supports only \"silu\""
        );
        let head_dim = config.head_dim.unwrap_or(hidden / heads);
        let shape = AttentionShape {
            heads,
            kv_heads: config.num_key_value_heads.unwrap_or(heads),
            head_dim,
            scale: variant.multipliers.attention.unwrap_or(1.0 / (head_dim as f32).sqrt()),
            window: None,
            cache: Element::F16,
        };
        let epsilon = config.rms_norm_eps.unwrap_or(variant.default_epsilon);
        let model = root.at("model");
        let layer =
            |index, scope: Scope| Layer::new(config, variant, shape, epsilon, index, &scope);
        let layers = model.at("layers").layers(config.num_hidden_layers, layer)?;
        let (embedding, head) = if config.tie_word_embeddings {
            root.skip("lm_head.weight");
            let both = model.linear("embed_tokens", vocab, hidden, Role::Sensitive);
            (both.clone(), both)
        } else {
            (
                model.linear("embed_tokens", vocab, hidden, Role::Embedding),
                root.linear("lm_head", vocab, hidden, Role::Sensitive),
            )
        };
        Ok(Self {
            dimensions: Dimensions {
                layers: layers.len(),
                hidden,
                vocab,
                max_context: config.max_position_embeddings,
                experts_per_token: config.num_experts_per_tok,
                scratch_values: 4 * hidden + 4 * heads * head_dim,
            },
            multipliers: variant.multipliers,
            clip: variant.clip.map(f32::abs),
            head_dim,
            rope: Rope::new(head_dim, config.rope.theta(variant.default_theta)?)?,
            embedding,
            layers,
            norm: RmsNorm::new(&model, "norm", hidden, epsilon),
            head,
        })
    }

    fn attend(&self, compute: Compute, layer: &Layer, pass: &Pass, batch: &mut Batch) -> Rows {
        let [query, key, value, output] = &layer.projections;
        let input = layer.attention_norm.forward(compute, &pass.hidden);
        let mut projected = Linear::forward_all(compute, [query, key, value], &input);
        for (which, rows) in projected.iter_mut().enumerate() {
            rows.update(compute.team, |index, row| {
                layer.add_bias(which, row);
                if let Some(norm) =
                    layer.query_key_norms.as_ref().and_then(|norms| norms.get(which))
                {
                    norm.apply(row);
                }
                if let Some(clip) = self.clip {
                    vector::map(row, |value| value.clamp(-clip, clip));
                }
                if which < 2 {
                    row.chunks_mut(self.head_dim)
                        .for_each(|head| pass.angles.rotate_halves(index, head));
                }
            });
        }
        let mut attended = output
            .forward(compute, &layer.attention.forward(compute, batch, projected.each_ref(), None));
        attended.iter_mut().for_each(|row| layer.add_bias(3, row));
        attended
    }
}

impl Layer {
    fn new(
        config: &DecoderConfig,
        variant: &Variant,
        shape: AttentionShape,
        epsilon: f32,
        index: usize,
        scope: &Scope,
    ) -> Result<Self> {
        let (hidden, attention) = (config.hidden_size, scope.at("self_attn"));
        let (query_width, key_width) =
            (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let projections = [
            ("q_proj", query_width, hidden, Role::Bulk),
            ("k_proj", key_width, hidden, Role::Sensitive),
            ("v_proj", key_width, hidden, Role::Sensitive),
            ("o_proj", hidden, query_width, Role::Bulk),
        ];
        let norm_widths = match variant.query_key_norm {
            QueryKeyNorm::None => None,
            QueryKeyNorm::Whole => Some([("q_norm", query_width), ("k_norm", key_width)]),
        };
        let experts = ExpertShape {
            count: variant.experts,
            width: hidden,
            inner: variant.expert_inner,
            activation: Activation::Silu,
        };
        scope.experts(index, experts, variant.expert_names.clone());
        Ok(Self {
            attention_norm: RmsNorm::new(scope, "input_layernorm", hidden, epsilon),
            projections: projections
                .map(|(name, rows, cols, role)| attention.linear(name, rows, cols, role)),
            biases: config.attention_bias.then(|| {
                projections.map(|(name, rows, ..)| attention.at(name).vector("bias", &[rows]))
            }),
            query_key_norms: norm_widths.map(|norms| {
                norms.map(|(name, width)| RmsNorm::new(&attention, name, width, epsilon))
            }),
            attention: Attention::new(scope, shape)?,
            expert_norm: RmsNorm::new(scope, "post_attention_layernorm", hidden, epsilon),
            router: Router::new(
                scope,
                variant.router,
                (variant.experts, hidden),
                config.num_experts_per_tok,
                variant.renormalise,
            )?,
        })
    }

    fn add_bias(&self, projection: usize, row: &mut [f32]) {
        if let Some(biases) = &self.biases {
            vector::add_scaled(row, 1.0, &biases[projection]);
        }
    }

    fn route(&self, compute: Compute, hidden: &Rows) -> Result<Routed> {
        let input = self.expert_norm.forward(compute, hidden);
        Ok(Routed { routes: self.router.route(compute, &input)?, input })
    }
}

impl Family for Decoder {
    type Pass = Pass;

    fn dimensions(&self) -> Dimensions {
        self.dimensions
    }

    fn embed(&self, compute: Compute, batch: &mut Batch) -> Result<Pass> {
        let mut hidden = self.embedding.lookup(compute, batch.tokens);
        vector::scale(hidden.values_mut(), self.multipliers.embedding);
        Ok(Pass { hidden, angles: self.rope.angles(compute, batch.positions) })
    }

    fn route(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
    ) -> Result<Option<Routed>> {
        let attended = self.attend(compute, &self.layers[layer], pass, batch);
        pass.hidden.add_scaled(compute.team, self.multipliers.residual, &attended);
        self.layers[layer].route(compute, &pass.hidden).map(Some)
    }

    fn guess(&self, compute: Compute, layer: usize, pass: &Pass, _: &Batch) -> Option<Routes> {
        Some(self.layers[layer].route(compute, &pass.hidden).ok()?.routes)
    }

    fn merge(&self, compute: Compute, _: usize, pass: &mut Pass, _: &mut Batch, routed: Rows) {
        pass.hidden.add_scaled(compute.team, self.multipliers.residual, &routed);
    }

    fn logits(&self, compute: Compute, pass: &Pass, rows: &[usize]) -> Rows {
        let hidden = self.norm.forward(compute, &pass.hidden.select(rows.iter().copied()));
        let mut logits = self.head.forward(compute, &hidden);
        logits.update(compute.team, |_, row| {
            vector::scale(row, 1.0 / self.multipliers.logit_divisor)
        });
        logits
    }
}
