//! MiMo-V2.6: GLM-5.2's routing without a shared expert, behind attention whose values are narrower
//! than its keys. Most layers see only a window, and have sinks.

use anyhow::{Result, ensure};
use coli_device::ops::{KvView, Rope, Rotation, Selection, SparseAttention, Unary};
use coli_device::{KvId, KvLayout, KvShape, Tensor, Weight, Workspace};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::glm::GlmConfig;
use crate::config::{BaseConfig, of_layer, only, parse, positive, with_defaults, within};
use crate::layers::attention_cost::Reach;
use crate::layers::mixer::{Context, Mixer};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::layers::rope::{RopeConfig, unscaled_rope};
use crate::quant::Role;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    layernorm_epsilon: f32,
    /// A 0 is a dense layer.
    moe_layer_freq: Vec<u8>,
    /// A 0 is a layer that sees every token.
    hybrid_layer_pattern: Vec<u8>,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    v_head_dim: usize,
    attention_value_scale: Option<f32>,
    add_full_attention_sink_bias: bool,
    sliding_window: usize,
    swa_num_key_value_heads: usize,
    swa_rope_theta: f64,
    add_swa_attention_sink_bias: bool,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "attention_bias", false)?;
    only(json, "attention_projection_layout", "fused_qkv")?;
    only(json, "hybrid_block_size", Value::Null)?;
    only(json, "topk_method", "noaux_tc")?;
    let (config, base, rope): (Config, BaseConfig, RopeConfig) =
        (parse(json)?, parse(json)?, parse(json)?);
    only(json, "swa_num_attention_heads", config.num_attention_heads)?;
    only(json, "swa_head_dim", config.head_dim)?;
    only(json, "swa_v_head_dim", config.v_head_dim)?;
    let kind = |&sparse: &u8| if sparse == 0 { "dense" } else { "sparse" };
    let glm = GlmConfig::parse(&with_defaults(
        json,
        json!({
            "mlp_layer_types": config.moe_layer_freq.iter().map(kind).collect::<Vec<_>>(),
            "n_shared_experts": 0,
            "routed_scaling_factor": 1,
        }),
    ))?;
    let rotated = rope.partial_width(config.head_dim, 1.0)?;
    let pre_norm = |scope: &Scope, name| {
        PreNorm::from(rms_norm(scope, name, base.hidden_size, config.layernorm_epsilon))
    };

    for unused in ["model.mtp.", "visual.", "audio_encoder.", "speech_embeddings."] {
        root.skip(unused);
    }
    let model = root.at("model");
    let blocks = model.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        let slides = of_layer("hybrid_layer_pattern", &config.hybrid_layer_pattern, layer)? != 0;
        let rope = match slides {
            true => unscaled_rope(rotated, config.swa_rope_theta)?,
            false => rope.plain(rotated, 10_000.0)?,
        };
        Ok(Block::new(
            pre_norm(&scope, INPUT_NORM),
            Box::new(FusedAttention::new(&scope.at("self_attn"), &config, slides, rope)?),
            pre_norm(&scope, POST_ATTENTION_NORM),
            glm.feed_forward(&scope, layer, Activation::Silu)?,
        ))
    })?;
    let (embedding, exit) = (model.at("embed_tokens"), pre_norm(&model, "norm"));
    let ends = EmbeddingAndHead::new(&base, &embedding, &root.at("lm_head"), exit);
    Ok(Transformer::new(&base, ends, blocks)?.into())
}

struct FusedAttention {
    /// Each part gives its share of the queries, then of the keys, then of the values. FP8's grid
    /// of scales starts afresh in each.
    qkv_parts: Vec<Weight>,
    rope: Rope,
    value_scale: f32,
    /// An entry has each head's key and then its value.
    cache: KvId,
    window: Option<usize>,
    attention: SparseAttention,
    o_proj: Weight,
}

impl FusedAttention {
    fn new(scope: &Scope, config: &Config, slides: bool, rope: Rope) -> Result<Self> {
        let Config { hidden_size: hidden, head_dim, v_head_dim, .. } = *config;
        let heads = within("num_attention_heads", config.num_attention_heads, 1..=1024)?;
        let parts = within("num_key_value_heads", config.num_key_value_heads, 1..=heads)?;
        positive(&[
            ("head_dim", head_dim),
            ("v_head_dim", v_head_dim),
            ("sliding_window", config.sliding_window),
        ])?;
        let (kv_heads, has_sinks) = match slides {
            true => (config.swa_num_key_value_heads, config.add_swa_attention_sink_bias),
            false => (parts, config.add_full_attention_sink_bias),
        };
        ensure!(
            heads.is_multiple_of(kv_heads) && kv_heads.is_multiple_of(parts),
            "config.json implies {heads} query heads over {kv_heads} key heads in {parts} parts, which is impossible"
        );
        let (entry, window) = (head_dim + v_head_dim, slides.then_some(config.sliding_window));
        let attention = SparseAttention {
            heads,
            kv_heads,
            key: 0..head_dim,
            value: head_dim..entry,
            scale: 1.0 / (head_dim as f32).sqrt(),
            sinks: has_sinks.then(|| scope.vector("attention_sink_bias", &[heads])),
        };
        scope.workspace(Workspace::of_sparse_attention(&attention));
        scope.attention_cost().add(heads * entry, Reach::Tokens(window));
        let qkv =
            scope.slice("qkv_proj.weight", (heads * head_dim + kv_heads * entry) / parts, hidden);
        let part = |index| scope.matrix(qkv.clone().in_stack(index, parts), Role::Bulk);
        Ok(Self {
            qkv_parts: (0..parts).map(part).collect(),
            rope,
            value_scale: config.attention_value_scale.unwrap_or(1.0),
            cache: scope
                .kv_cache(KvShape { window, ..KvShape::new(KvLayout::Values, kv_heads, entry) }),
            window,
            attention,
            o_proj: scope.linear("o_proj", hidden, heads * v_head_dim, Role::Bulk),
        })
    }
}

impl Mixer for FusedAttention {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let SparseAttention { heads, kv_heads, ref key, .. } = self.attention;
        let (device, parts, head_dim) = (ctx.device, self.qkv_parts.len(), key.len());
        let products: Vec<_> = self.qkv_parts.iter().map(|part| device.linear(part, x)).collect();
        let fused = device.concat(&Vec::from_iter(&products), 1);
        drop(products);
        let (keys, values) = (heads / parts * head_dim, (heads + kv_heads) / parts * head_dim);
        let [mut queries, mut keys, mut values] =
            [0..keys, keys..values, values..fused.width() / parts]
                .map(|columns| device.select_columns(&fused, parts, columns));
        drop(fused);
        let angles = ctx.angles(&self.rope);
        device.rope(Rotation::Halves { head_dim }, &angles, &mut queries);
        device.rope(Rotation::Halves { head_dim }, &angles, &mut keys);
        device.map(Unary::Scale(self.value_scale), &mut values);
        device.kv_append(self.cache, ctx.batch, &device.concat(&[&keys, &values], kv_heads));

        let (cache, selection) = (self.cache, &Selection::default());
        let view = match self.window {
            Some(tokens) => KvView::Window { cache, tokens },
            None => KvView::Tokens { cache, selection },
        };
        let attended = device.sparse_attention(&self.attention, ctx.batch, &queries, &[view]);
        device.linear(&self.o_proj, &attended)
    }

    fn scratch_values(&self) -> usize {
        2 * self.qkv_parts.iter().map(|part| part.rows).sum::<usize>() + self.o_proj.cols
    }
}
