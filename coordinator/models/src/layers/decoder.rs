//! The plain pre-norm decoder with rotary attention and softmax routing. Several families are
//! this, with their own names and constants.

use anyhow::Result;
use coli_checkpoint::expert::ExpertNames;
use coli_kernels::Activation;
use coli_kernels::format::Element;
use serde::Deserialize;
use serde_json::Value;

use super::attention::{Attention, AttentionShape};
use super::config::only;
use super::moe::Moe;
use super::norm::RmsNorm;
use super::residual::{BLOCK_NORMS, PreNorm};
use super::rope::RopeConfig;
use super::router::{Choice, Router, Routing, Scoring};
use super::self_attention::{Extras, SelfAttention};
use super::transformer::{Block, Ends, FeedForward, Frame, Transformer};
use crate::model::{ExpertShape, Scope, parse, positive};

/// The fields of grouped-query attention.
#[derive(Deserialize)]
pub struct AttentionConfig {
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default)]
    pub attention_bias: bool,
}

impl AttentionConfig {
    pub fn shape(&self) -> Result<AttentionShape> {
        let heads = self.num_attention_heads;
        positive(&[("num_attention_heads", heads)])?;
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / heads);
        Ok(AttentionShape {
            heads,
            kv_heads: self.num_key_value_heads.unwrap_or(heads),
            head_dim,
            scale: 1.0 / (head_dim as f32).sqrt(),
            window: None,
            cache: Element::F16,
        })
    }
}

/// A layer's routed experts, chosen by a softmax.
#[derive(Clone, Copy)]
pub struct SoftmaxExperts {
    pub count: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub inner: usize,
    pub renormalise: bool,
}

impl SoftmaxExperts {
    /// `router` and `names` are relative to `scope`.
    pub fn declare(
        self,
        scope: &Scope,
        layer: usize,
        router: &str,
        names: ExpertNames,
    ) -> Result<Moe> {
        let Self { count, top_k, hidden, inner, renormalise } = self;
        let shape = ExpertShape { count, width: hidden, inner, activation: Activation::Silu };
        scope.experts(layer, shape, names);
        let routing = Routing::new(count, top_k, Scoring::Softmax, renormalise);
        Ok(Moe::new(Router::new(&scope.at(router), hidden, routing, Choice::Scores)?, None))
    }
}

/// What sets one such family apart.
pub struct Variant {
    pub default_epsilon: f32,
    pub default_theta: f64,
    pub query_key_norm: QueryKeyNorm,
    /// A bound on queries, keys and values.
    pub clip: Option<f32>,
    pub window: Option<usize>,
    pub multipliers: Multipliers,
}

impl Variant {
    pub const PLAIN: Self = Self {
        default_epsilon: 1e-6,
        default_theta: 10_000.0,
        query_key_norm: QueryKeyNorm::None,
        clip: None,
        window: None,
        multipliers: Multipliers {
            embedding: 1.0,
            attention: None,
            residual: 1.0,
            logit_divisor: 1.0,
        },
    };
}

#[derive(Clone, Copy)]
pub enum QueryKeyNorm {
    None,
    PerHead,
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

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Option<f32>,
}

/// `feed_forward` declares that part of a layer, given the layer's number and scope.
pub fn declare<F: Into<FeedForward>>(
    json: &Value,
    root: &Scope,
    variant: &Variant,
    feed_forward: impl Fn(usize, &Scope) -> Result<F>,
) -> Result<Transformer> {
    only(json, "hidden_act", "silu")?;
    let (frame, attention): (Frame, AttentionConfig) = (parse(json)?, parse(json)?);
    let epsilon = parse::<Config>(json)?.rms_norm_eps.unwrap_or(variant.default_epsilon);
    let (hidden, multipliers) = (frame.hidden_size, variant.multipliers);
    let mut shape = attention.shape()?;
    shape.scale = multipliers.attention.unwrap_or(shape.scale);
    // A window that no sequence can outgrow would only stop sequences from being cut.
    shape.window = variant.window.filter(|&window| Some(window) < frame.max_position_embeddings);
    let rope = parse::<RopeConfig>(json)?.plain(shape.head_dim, variant.default_theta)?;
    let norm_heads = match variant.query_key_norm {
        QueryKeyNorm::None => None,
        QueryKeyNorm::PerHead => Some([("q_norm", 1), ("k_norm", 1)]),
        QueryKeyNorm::Whole => Some([("q_norm", shape.heads), ("k_norm", shape.kv_heads)]),
    };

    let model = root.at("model");
    let blocks = model.at("layers").layers(frame.num_hidden_layers, |layer, scope| {
        let own = scope.at("self_attn");
        let head_norm = |(name, heads)| RmsNorm::new(&own, name, heads * shape.head_dim, epsilon);
        let extras = Extras {
            biased: attention.attention_bias,
            norms: norm_heads.map(|norms| norms.map(head_norm)),
            clip: variant.clip.map(f32::abs),
            gated: false,
        };
        let core = Attention::new(&own, shape)?;
        let mixer = SelfAttention::new(&own, (hidden, shape), &rope, extras, core);
        let connections = BLOCK_NORMS.map(|name| PreNorm {
            norm: RmsNorm::new(&scope, name, hidden, epsilon),
            output_scale: multipliers.residual,
        });
        Ok(Block::new(connections, Box::new(mixer), feed_forward(layer, &scope)?))
    })?;
    let exit = PreNorm::from(RmsNorm::new(&model, "norm", hidden, epsilon));
    let ends = Ends {
        embedding_scale: multipliers.embedding,
        logit_divisor: multipliers.logit_divisor,
        ..Ends::new(&frame, (&model, "embed_tokens"), (root, "lm_head"), exit)
    };
    Transformer::new(&frame, ends, blocks)
}
