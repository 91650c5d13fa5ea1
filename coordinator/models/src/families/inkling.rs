//! Inkling: window and global attention with a learned bias by distance, short convolutions after
//! every sublayer, and shared experts that the router weighs.

use anyhow::{Result, ensure};
use coli_checkpoint::Slice;
use coli_checkpoint::expert::ExpertNames;
use coli_device::ops::{
    Attention, AttentionShape, Conv1d, ConvOutput, ConvShape, LogScaling, Norm, RelativeBias,
};
use coli_device::{Device, Tensor, Vector, Weight};
use coli_kernels::Activation;
use coli_kernels::format::Element;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use crate::config::{BaseConfig, only, parse, text_config, within};
use crate::layers::attention::dense_attention;
use crate::layers::conv1d::{conv_shape, conv1d};
use crate::layers::mixer::{Context, Mixer};
use crate::layers::mlp::Mlp;
use crate::layers::moe::Moe;
use crate::layers::norm::rms_norm;
use crate::layers::residual::{Branch, Connection, PreNorm, Stream};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::quant::Role;
use crate::scope::{ExpertShape, Scope};
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

/// Switches of the publisher's config that only ever have this value.
const ALWAYS_ON: [&str; 6] = [
    "use_embed_norm",
    "use_sconv",
    "shared_expert_sink",
    "use_gate_bias",
    "norm_after_topk",
    "use_global_scale",
];

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    model_max_length: Option<usize>,
    unpadded_vocab_size: Option<usize>,
    logits_mup_width_multiplier: f32,
    rms_norm_eps: Option<f32>,
    sconv_kernel_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    swa_num_attention_heads: usize,
    swa_num_key_value_heads: usize,
    swa_head_dim: usize,
    sliding_window_size: usize,
    local_layer_ids: Vec<usize>,
    d_rel: usize,
    rel_extent: usize,
    log_scaling_n_floor: Option<usize>,
    log_scaling_alpha: Option<f64>,
    /// Layers before this one are dense.
    #[serde(default)]
    dense_mlp_idx: usize,
    dense_intermediate_size: usize,
    /// The inner width of one expert.
    intermediate_size: usize,
    n_routed_experts: usize,
    n_shared_experts: usize,
    num_experts_per_tok: usize,
    route_scale: f32,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let json = text_config(json);
    ALWAYS_ON.iter().try_for_each(|key| only(json, key, true))?;
    ["q_bias", "o_bias"].iter().try_for_each(|key| only(json, key, false))?;
    only(json, "hidden_act", "silu")?;
    only(json, "gate_activation", "sigmoid")?;
    only(json, "final_logit_softcapping", Value::Null)?;
    let (config, mut base): (Config, BaseConfig) = (parse(json)?, parse(json)?);
    let hidden = config.hidden_size;
    let conv = conv_shape("sconv_kernel_size", config.sconv_kernel_size, ConvOutput::AddInput)?;

    ["visual.", "audio.", "mtp."].iter().for_each(|unused| root.at("model").skip(unused));
    let model = root.at("model.llm");
    let blocks = model.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        let [first, second] = ["attn", "mlp"].map(|name| Convolved {
            norm: config.norm(&scope, &format!("{name}_norm"), hidden),
            conv: conv1d(&scope, &format!("{name}_sconv"), hidden, conv),
        });
        let mixer = RelativeAttention::new(&scope.at("attn"), &config, layer, conv)?;
        Ok(Block::new(
            first,
            Box::new(mixer),
            second,
            config.feed_forward(&scope.at("mlp"), layer)?,
        ))
    })?;

    // The tables are padded with rows of no token, though some exports cut them off.
    let padded = base.vocab_size;
    base.vocab_size = config.unpadded_vocab_size.unwrap_or(padded).min(padded);
    base.max_position_embeddings = config.model_max_length.or(base.max_position_embeddings);
    let table = |name, role| {
        let cut = model.shape(name).is_some_and(|shape| shape != [padded, hidden]);
        let whole = model.slice(name, if cut { base.vocab_size } else { padded }, hidden);
        model.matrix(whole.select(0, 1, base.vocab_size), role)
    };
    let exit = PreNorm::from(config.norm(&model, "norm", hidden));
    let ends = EmbeddingAndHead {
        embedding_norm: Some(config.norm(&model, "embed_norm", hidden)),
        logit_divisor: config.logits_mup_width_multiplier,
        ..EmbeddingAndHead::of(
            table("embed.weight", Role::Embedding),
            table("unembed.weight", Role::Sensitive),
            exit,
        )
    };
    Ok(Transformer::new(&base, ends, blocks)?.into())
}

impl Config {
    fn norm(&self, scope: &Scope, name: &str, width: usize) -> Norm {
        rms_norm(scope, name, width, self.rms_norm_eps.unwrap_or(1e-6))
    }

    /// Gate and up rows alternate in the first tensor, which a GGUF has as two. `place` finds a
    /// matrix within its tensor.
    fn mlp(
        &self,
        scope: &Scope,
        gate_up: &str,
        down: &str,
        inner: usize,
        place: impl Fn(Slice) -> Slice,
    ) -> Mlp {
        let half = |first, name| match scope.is_gguf() {
            true => scope.slice(&format!("{gate_up}.{name}"), inner, self.hidden_size),
            false => scope.slice(gate_up, 2 * inner, self.hidden_size).select(first, 2, inner),
        };
        let slices = [half(0, "gate"), half(1, "up"), scope.slice(down, self.hidden_size, inner)];
        let [gate, up, down] = slices.map(|slice| scope.matrix(place(slice), Role::Bulk));
        Mlp { gate, up, down, activation: Activation::Silu, scale: None }
    }

    fn feed_forward(&self, scope: &Scope, layer: usize) -> Result<FeedForward> {
        if layer < self.dense_mlp_idx {
            let mlp = self.mlp(
                scope,
                "w13_dn.weight",
                "w2_md.weight",
                self.dense_intermediate_size,
                |whole| whole,
            );
            return Ok(Mlp { scale: Some(scope.vector("global_scale", &[1])), ..mlp }.into());
        }
        let (count, width, inner) =
            (self.n_routed_experts, self.hidden_size, self.intermediate_size);
        let names = ExpertNames::Stacked {
            gate_up: "experts.w13_weight".into(),
            down: "experts.w2_weight".into(),
            interleaved: true,
        };
        scope.experts(
            layer,
            ExpertShape { count, width, inner, activation: Activation::Silu },
            names,
        );

        let (gate, shared) =
            (scope.at("gate"), within("n_shared_experts", self.n_shared_experts, 1..=64)?);
        let routing = Routing {
            scale: self.route_scale,
            shared,
            ..Routing::new(count, self.num_experts_per_tok, Scoring::Sigmoid, true)
        };
        let router =
            Router::new(&gate, width, routing, Choice::Biased(gate.vector("bias", &[count])))?
                .with_learned_scale(gate.vector("global_scale", &[1]));
        let (scope, gate_up, down) =
            (scope.at("shared_experts"), "shared_w13_weight", "shared_w2_weight");
        let expert =
            |index| self.mlp(&scope, gate_up, down, inner, |stack| stack.in_stack(index, shared));
        Ok(Moe::new(router, (0..shared).map(expert)).into())
    }
}

/// A pre-norm connection that convolves the output before adding it.
struct Convolved {
    norm: Norm,
    conv: Conv1d,
}

impl Connection for Convolved {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        device.normed(&self.norm, &stream.hidden).into()
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, _: &Tensor, mut output: Tensor) {
        ctx.device.conv1d(&self.conv, ctx.batch, &mut output);
        ctx.device.add(&mut stream.hidden, &output);
    }
}

/// GQA with a bias by distance in place of RoPE.
struct RelativeAttention {
    q_proj: Weight,
    k_proj: Weight,
    v_proj: Weight,
    /// This gives each head's weight for each of the bias profiles.
    profile_proj: Weight,
    k_conv: Conv1d,
    v_conv: Conv1d,
    q_norm: Norm,
    k_norm: Norm,
    profiles: Vector,
    extent: usize,
    log_scaling: Option<LogScaling>,
    attention: Attention,
    o_proj: Weight,
}

impl RelativeAttention {
    fn new(scope: &Scope, config: &Config, layer: usize, conv: ConvShape) -> Result<Self> {
        let window = config.local_layer_ids.contains(&layer).then_some(config.sliding_window_size);
        let (heads, kv_heads, head_dim) = match window {
            Some(_) => (
                config.swa_num_attention_heads,
                config.swa_num_key_value_heads,
                config.swa_head_dim,
            ),
            None => (config.num_attention_heads, config.num_key_value_heads, config.head_dim),
        };
        let extent = within("rel_extent", window.unwrap_or(config.rel_extent), 1..=1 << 20)?;
        let (hidden, profiles) = (config.hidden_size, within("d_rel", config.d_rel, 1..=1024)?);
        ensure!(config.log_scaling_n_floor != Some(0), "config.json sets log_scaling_n_floor to 0");
        let floor = config.log_scaling_n_floor.filter(|_| window.is_none());
        let rate = config.log_scaling_alpha.unwrap_or(0.1);
        // The scale has no root in it.
        let shape =
            AttentionShape { heads, kv_heads, head_dim, scale: 1.0 / head_dim as f32, window };
        let (q_width, kv_width) = (heads * head_dim, kv_heads * head_dim);
        Ok(Self {
            q_proj: scope.linear("wq_du", q_width, hidden, Role::Bulk),
            k_proj: scope.linear("wk_dv", kv_width, hidden, Role::Sensitive),
            v_proj: scope.linear("wv_dv", kv_width, hidden, Role::Sensitive),
            profile_proj: scope.linear("wr_du", heads * profiles, hidden, Role::Sensitive),
            k_conv: conv1d(scope, "k_sconv", kv_width, conv),
            v_conv: conv1d(scope, "v_sconv", kv_width, conv),
            q_norm: config.norm(scope, "q_norm", head_dim),
            k_norm: config.norm(scope, "k_norm", head_dim),
            profiles: scope.vector("rel_logits_proj.proj", &[profiles, extent]),
            extent,
            log_scaling: floor.map(|floor| LogScaling { floor: floor as f64, rate }),
            // This family's activations overflow f16.
            attention: dense_attention(scope, shape, Element::Bf16)?,
            o_proj: scope.linear("wo_ud", hidden, q_width, Role::Bulk),
        })
    }
}

impl Mixer for RelativeAttention {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, &Self { extent, log_scaling, ref profiles, .. }) = (ctx.device, self);
        let [mut queries, mut keys, mut values, weights] =
            device.linears([&self.q_proj, &self.k_proj, &self.v_proj, &self.profile_proj], x);
        device.conv1ds(ctx.batch, &mut [(&self.k_conv, &mut keys), (&self.v_conv, &mut values)]);
        device.norm(&self.q_norm, &mut queries);
        device.norm(&self.k_norm, &mut keys);
        device.kv_append(self.attention.keys, ctx.batch, &keys);
        device.kv_append(self.attention.values, ctx.batch, &values);
        let bias = RelativeBias { profiles, extent, profile_weights: &weights, log_scaling };
        let attended = device.attention(&self.attention, ctx.batch, &queries, Some(bias));
        device.linear(&self.o_proj, &attended)
    }

    fn scratch_values(&self) -> usize {
        4 * self.q_proj.rows + self.profile_proj.rows
    }
}
