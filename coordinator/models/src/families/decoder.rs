//! The plain pre-norm decoder with GQA and RoPE. Several families are
//! this, with their own names and constants.

use anyhow::Result;
use coli_device::ops::{Attention, AttentionShape};
use coli_kernels::format::Element;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use crate::config::{BaseConfig, only, parse};
use crate::layers::attention::{AttentionConfig, Gqa, GqaVariant, WindowPattern, dense_attention};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::layers::rope::RopeConfig;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

/// What sets one such family apart.
pub struct Variant {
    pub default_epsilon: f32,
    pub default_theta: f64,
    pub query_key_norm: QueryKeyNorm,
    /// The rows of queries and keys are so ordered that RoPE pairs neighbours.
    pub pairs_neighbours: bool,
    /// RoPE turns this share of a head unless the config gives another. Without it, it turns all.
    pub rotated_share: Option<f64>,
    /// The config's `attention_bias` covers the output projection too.
    pub output_bias: bool,
    /// A bound on queries, keys and values.
    pub clip: Option<f32>,
    pub window: Option<usize>,
    /// With this, only some layers have the window; see [`WindowPattern::slides`].
    pub window_period: Option<usize>,
    /// Each head has a learned sink.
    pub sinks: bool,
    pub multipliers: Multipliers,
}

impl Variant {
    pub const PLAIN: Self = Self {
        default_epsilon: 1e-6,
        default_theta: 10_000.0,
        query_key_norm: QueryKeyNorm::None,
        pairs_neighbours: false,
        rotated_share: None,
        output_bias: true,
        clip: None,
        window: None,
        window_period: None,
        sinks: false,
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
    /// One norm spans the whole projection, all heads at once.
    Whole,
}

#[derive(Clone, Copy)]
pub struct Multipliers {
    pub embedding: f32,
    /// This replaces one over the root of the head's width.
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
) -> Result<Model> {
    with_drafter(json, root, variant, feed_forward, |_, _, _| None)
}

/// Declares the layer past the last in a scope, around its feed-forward part.
pub type DeclareBlock<'a> = &'a dyn Fn(&Scope, FeedForward) -> Result<Block>;

/// As [`declare`], for a family whose `drafter` has one more such layer.
pub fn with_drafter<F: Into<FeedForward>>(
    json: &Value,
    root: &Scope,
    variant: &Variant,
    feed_forward: impl Fn(usize, &Scope) -> Result<F>,
    drafter: impl FnOnce(&BaseConfig, &EmbeddingAndHead, DeclareBlock) -> Option<Transformer>,
) -> Result<Model> {
    only(json, "hidden_act", "silu")?;
    let (attention, rope): (AttentionConfig, RopeConfig) = (parse(json)?, parse(json)?);
    let base = BaseConfig { max_position_embeddings: rope.context()?, ..parse(json)? };
    let epsilon = parse::<Config>(json)?.rms_norm_eps.unwrap_or(variant.default_epsilon);
    let (hidden, multipliers) = (base.hidden_size, variant.multipliers);
    let mut shape = attention.shape()?;
    shape.scale = multipliers.attention.unwrap_or(shape.scale);
    // A window that no sequence can outgrow would only stop sequences from being cut.
    shape.window = variant.window.filter(|&window| Some(window) < base.max_position_embeddings);
    let pattern = match variant.window_period {
        Some(period) => Some((parse::<WindowPattern>(json)?, period)),
        None => None,
    };
    let rotated = match variant.rotated_share {
        Some(share) => rope.partial_width(shape.head_dim, share)?,
        None => shape.head_dim,
    };
    let rope = rope.scaled(rotated, rope.base(variant.default_theta))?;

    let block = |layer: usize, scope: &Scope, feed_forward: FeedForward| -> Result<Block> {
        let own = scope.at("self_attn");
        let head_norm = |name, heads: usize| match variant.query_key_norm {
            QueryKeyNorm::None => None,
            QueryKeyNorm::PerHead => Some(rms_norm(&own, name, shape.head_dim, epsilon)),
            QueryKeyNorm::Whole => Some(rms_norm(&own, name, heads * shape.head_dim, epsilon)),
        };
        let gqa = GqaVariant {
            pairs_neighbours: variant.pairs_neighbours,
            q_norm: head_norm("q_norm", shape.heads),
            k_norm: head_norm("k_norm", shape.kv_heads),
            clip: variant.clip.map(f32::abs),
            output_bias: variant.output_bias,
            ..GqaVariant::plain(rope.clone())
        };
        let slides = match &pattern {
            Some((pattern, period)) => pattern.slides(layer, *period)?,
            None => true,
        };
        let shape = AttentionShape { window: shape.window.filter(|_| slides), ..shape };
        let sinks = variant.sinks.then(|| own.vector("sinks", &[shape.heads]));
        let core = Attention { sinks, ..dense_attention(&own, shape, Element::F16)? };
        let mixer = Gqa::new(&own, &attention, gqa, core)?;
        let pre_norm = |name| PreNorm {
            norm: rms_norm(scope, name, hidden, epsilon),
            output_scale: multipliers.residual,
        };
        let (first, second) = (pre_norm(INPUT_NORM), pre_norm(POST_ATTENTION_NORM));
        Ok(Block::new(first, Box::new(mixer), second, feed_forward))
    };

    let model = root.at("model");
    let blocks = model.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        block(layer, &scope, feed_forward(layer, &scope)?.into())
    })?;
    let exit = PreNorm::from(rms_norm(&model, "norm", hidden, epsilon));
    let ends = EmbeddingAndHead {
        embedding_scale: multipliers.embedding,
        logit_divisor: multipliers.logit_divisor,
        ..EmbeddingAndHead::new(&base, &model.at("embed_tokens"), &root.at("lm_head"), exit)
    };
    let drafter = drafter(&base, &ends, &|scope, moe| block(base.num_hidden_layers, scope, moe));
    Ok(Model::new(Transformer::new(&base, ends, blocks)?, drafter))
}
