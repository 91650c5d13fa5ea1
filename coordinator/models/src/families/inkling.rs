//! Inkling: window and global attention with a learned bias by distance, short convolutions after
//! every sublayer, and shared experts that the router weighs.

use anyhow::{Result, ensure};
use coli_checkpoint::Slice;
use coli_checkpoint::expert::ExpertNames;
use coli_kernels::format::Element;
use coli_kernels::{Activation, Rows, vector};
use serde::Deserialize;
use serde_json::Value;

use crate::layers::attention::{Attention, AttentionShape};
use crate::layers::config::{only, text_config, within};
use crate::layers::convolution::{Convolution, Finish, Taps};
use crate::layers::mlp::Mlp;
use crate::layers::moe::Moe;
use crate::layers::norm::RmsNorm;
use crate::layers::residual::{Connection, PreNorm, Stream};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::layers::transformer::{Block, Ends, FeedForward, Frame, Mixer, Shared, Transformer};
use crate::model::{Batch, Compute, ExpertShape, Linear, Role, Scope, Vector, parse};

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
    /// Of an expert.
    intermediate_size: usize,
    n_routed_experts: usize,
    n_shared_experts: usize,
    num_experts_per_tok: usize,
    route_scale: f32,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    let json = text_config(json);
    ALWAYS_ON.iter().try_for_each(|key| only(json, key, true))?;
    ["q_bias", "o_bias"].iter().try_for_each(|key| only(json, key, false))?;
    only(json, "hidden_act", "silu")?;
    only(json, "gate_activation", "sigmoid")?;
    only(json, "final_logit_softcapping", Value::Null)?;
    let (config, mut frame): (Config, Frame) = (parse(json)?, parse(json)?);
    let hidden = config.hidden_size;
    let taps = Taps::new("sconv_kernel_size", config.sconv_kernel_size, Finish::AddInput)?;

    ["visual.", "audio.", "mtp."].iter().for_each(|unused| root.at("model").skip(unused));
    let model = root.at("model.llm");
    let blocks = model.at("layers").layers(frame.num_hidden_layers, |layer, scope| {
        let connections = ["attn", "mlp"].map(|name| Convolved {
            norm: config.norm(&scope, &format!("{name}_norm"), hidden),
            convolution: Convolution::new(&scope, &format!("{name}_sconv"), hidden, taps),
        });
        let mixer = RelativeAttention::new(&scope.at("attn"), &config, layer, taps)?;
        Ok(Block::new(connections, Box::new(mixer), config.feed_forward(&scope.at("mlp"), layer)?))
    })?;

    // The tables are padded with rows of no token, though some exports cut them off.
    let padded = frame.vocab_size;
    frame.vocab_size = config.unpadded_vocab_size.unwrap_or(padded).min(padded);
    frame.max_position_embeddings = config.model_max_length.or(frame.max_position_embeddings);
    let table = |name, role| {
        let cut = model.shape(name).is_some_and(|shape| shape != [padded, hidden]);
        let whole = model.slice(name, if cut { frame.vocab_size } else { padded }, hidden);
        model.matrix(whole.select(0, 1, frame.vocab_size), role)
    };
    let exit = PreNorm::from(config.norm(&model, "norm", hidden));
    let ends = Ends {
        embedding_norm: Some(config.norm(&model, "embed_norm", hidden)),
        logit_divisor: config.logits_mup_width_multiplier,
        ..Ends::of(
            table("embed.weight", Role::Embedding),
            table("unembed.weight", Role::Sensitive),
            exit,
        )
    };
    Transformer::new(&frame, ends, blocks)
}

impl Config {
    fn norm(&self, scope: &Scope, name: &str, width: usize) -> RmsNorm {
        RmsNorm::new(scope, name, width, self.rms_norm_eps.unwrap_or(1e-6))
    }

    /// Gate and up rows alternate in the first tensor. `place` finds a matrix within its tensor.
    fn mlp(
        &self,
        scope: &Scope,
        [gate_up, down]: [&str; 2],
        inner: usize,
        place: impl Fn(Slice) -> Slice,
    ) -> Mlp {
        let half =
            |first| scope.slice(gate_up, 2 * inner, self.hidden_size).select(first, 2, inner);
        let slices = [half(0), half(1), scope.slice(down, self.hidden_size, inner)];
        let projections = slices.map(|slice| scope.matrix(place(slice), Role::Bulk));
        Mlp { projections, inner, activation: Activation::Silu, scale: None }
    }

    fn feed_forward(&self, scope: &Scope, layer: usize) -> Result<FeedForward> {
        if layer < self.dense_mlp_idx {
            let mlp = self.mlp(
                scope,
                ["w13_dn.weight", "w2_md.weight"],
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
        let (scope, names) =
            (scope.at("shared_experts"), ["shared_w13_weight", "shared_w2_weight"]);
        let expert = |index| self.mlp(&scope, names, inner, |stack| stack.in_stack(index, shared));
        Ok(Moe::new(router, (0..shared).map(expert)).into())
    }
}

/// A pre-norm connection that convolves the output before adding it.
struct Convolved {
    norm: RmsNorm,
    convolution: Convolution,
}

impl Connection for Convolved {
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows) {
        (self.norm.forward(compute, &stream.rows), Rows::default())
    }

    fn write(
        &self,
        compute: Compute,
        stream: &mut Stream,
        batch: &mut Batch,
        _: &Rows,
        mut output: Rows,
    ) {
        self.convolution.apply(compute, batch, &mut output);
        stream.rows.add(compute.thread_pool, &output);
    }
}

struct RelativeAttention {
    /// Query, key, value, and each head's mix of the bias profiles.
    projections: [Linear; 4],
    /// Of keys and values.
    convolutions: [Convolution; 2],
    /// Of queries and keys.
    norms: [RmsNorm; 2],
    /// Each gives a bias for every distance below `extent`.
    profiles: Vector,
    extent: usize,
    /// Past this many tokens, scores grow with their logarithm, at this rate.
    log_scaling: Option<(f64, f64)>,
    attention: Attention,
    output: Linear,
    scratch_values: usize,
}

impl RelativeAttention {
    fn new(scope: &Scope, config: &Config, layer: usize, taps: Taps) -> Result<Self> {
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
        // The scale has no root in it, and this family's activations overflow f16.
        let (scale, cache) = (1.0 / head_dim as f32, Element::Bf16);
        let projections = [
            ("wq_du", heads * head_dim, Role::Bulk),
            ("wk_dv", kv_heads * head_dim, Role::Sensitive),
            ("wv_dv", kv_heads * head_dim, Role::Sensitive),
            ("wr_du", heads * profiles, Role::Sensitive),
        ];
        Ok(Self {
            projections: projections
                .map(|(name, rows, role)| scope.linear(name, rows, hidden, role)),
            convolutions: ["k_sconv", "v_sconv"]
                .map(|name| Convolution::new(scope, name, kv_heads * head_dim, taps)),
            norms: ["q_norm", "k_norm"].map(|name| config.norm(scope, name, head_dim)),
            profiles: scope.vector("rel_logits_proj.proj", &[profiles, extent]),
            extent,
            log_scaling: floor.map(|floor| (floor as f64, config.log_scaling_alpha.unwrap_or(0.1))),
            attention: Attention::new(
                scope,
                AttentionShape { heads, kv_heads, head_dim, scale, window, cache },
            )?,
            output: scope.linear("wo_ud", hidden, heads * head_dim, Role::Bulk),
            scratch_values: heads * (4 * head_dim + profiles),
        })
    }

    /// `scores` end at the query's own position.
    fn adjust(&self, mix: &[f32], position: usize, scores: &mut [f32]) {
        let near = self.extent.min(scores.len());
        let mut by_distance = vec![0.0; near];
        for (profile, &weight) in self.profiles.chunks(self.extent).zip(mix) {
            vector::add_scaled(&mut by_distance, weight, &profile[..near]);
        }
        scores.iter_mut().rev().zip(by_distance).for_each(|(score, bias)| *score += bias);
        if let Some((floor, rate)) = self.log_scaling {
            let excess = ((position + 1) as f64 / floor).max(1.0);
            vector::scale(scores, (1.0 + rate * excess.ln()) as f32);
        }
    }
}

impl Mixer for RelativeAttention {
    fn forward(&self, compute: Compute, input: &Rows, batch: &mut Batch, _: &mut Shared) -> Rows {
        let [mut queries, mut keys, mut values, mixes] =
            Linear::forward_all(compute, self.projections.each_ref(), input);
        self.convolutions[0].apply(compute, batch, &mut keys);
        self.convolutions[1].apply(compute, batch, &mut values);
        self.norms[0].apply_all(compute, &mut queries);
        self.norms[1].apply_all(compute, &mut keys);
        let (positions, profiles) = (batch.positions, self.profiles.len() / self.extent);
        let adjust = |row: usize, head: usize, _, scores: &mut [f32]| {
            self.adjust(&mixes[row][head * profiles..][..profiles], positions[row], scores);
        };
        let attended =
            self.attention.forward(compute, batch, [&queries, &keys, &values], Some(&adjust));
        self.output.forward(compute, &attended)
    }

    fn scratch_values(&self) -> usize {
        self.scratch_values
    }
}
