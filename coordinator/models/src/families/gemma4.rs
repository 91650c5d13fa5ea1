//! Gemma 4 26B-A4B. Each sublayer has a norm before it and one after, and a dense MLP runs beside
//! the experts in every layer. Most layers see a window. The others have fewer and wider heads,
//! whose values come from the keys' projection.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use coli_device::ops::{AttentionShape, Norm};
use coli_kernels::Activation;
use coli_kernels::format::Element;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Model, language_model};
use crate::config::{BaseConfig, above_zero, only, parse, text_config, with_defaults};
use crate::layers::attention::{AttentionConfig, Gqa, GqaVariant, WindowPattern, dense_attention};
use crate::layers::mixer::Mixer;
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::{Moe, OwnNorms};
use crate::layers::norm::rms_norm;
use crate::layers::proportional_rope::LayerRope;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::layers::sandwich::SandwichNorm;
use crate::scope::{ExpertShape, Scope};
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    rms_norm_eps: f32,
    sliding_window: usize,
    rope_parameters: Ropes,
    attention_k_eq_v: bool,
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    /// A newer `transformers` saves this, by the layer's number, in place of the last two.
    per_layer_config: Option<BTreeMap<String, Heads>>,
    intermediate_size: usize,
    moe_intermediate_size: usize,
    num_experts: usize,
    top_k_experts: usize,
    final_logit_softcapping: Option<f32>,
}

/// What a layer has in place of the config's own values.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

#[derive(Deserialize)]
struct Ropes {
    sliding_attention: LayerRope,
    full_attention: LayerRope,
}

pub fn declare(whole: &Value, root: &Scope) -> Result<Model> {
    let json = &with_defaults(text_config(whole), defaults());
    ensure!(
        json["enable_moe_block"] == true,
        "config.json does not set enable_moe_block, so this Gemma 4 has no experts; use Gemma 4 26B-A4B"
    );
    only(json, "hidden_activation", "gelu_pytorch_tanh")?;
    only(json, "hidden_size_per_layer_input", 0)?;
    only(json, "num_kv_shared_layers", 0)?;
    only(json, "use_bidirectional_attention", "vision")?;
    only(json, "rope_scaling", Value::Null)?;
    let (config, attention, pattern): (Config, AttentionConfig, WindowPattern) =
        (parse(json)?, parse(json)?, parse(json)?);
    let mut base: BaseConfig = parse(json)?;
    base.tie_word_embeddings =
        whole["tie_word_embeddings"].as_bool().unwrap_or(base.tie_word_embeddings);

    for tower in ["vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."] {
        root.at("model").skip(tower);
    }
    let (model, layers) = (language_model(root), base.num_hidden_layers);
    let blocks = model.at("layers").layers(layers, |layer, scope| {
        // `transformers` lets the last layer see every token, whatever the config says.
        let slides = pattern.slides(layer, 6)? && layer + 1 < layers;
        Ok(Block::new(
            SandwichNorm {
                before: Some(config.norm(&scope, INPUT_NORM)),
                after: config.norm(&scope, POST_ATTENTION_NORM),
                stream_scale: None,
            },
            config.attention(&scope.at("self_attn"), attention, layer, slides)?,
            SandwichNorm {
                before: None,
                after: config.norm(&scope, "post_feedforward_layernorm"),
                stream_scale: Some(scope.vector("layer_scalar", &[1])),
            },
            config.moe(&scope, layer)?,
        ))
    })?;
    let cap = config.final_logit_softcapping.map(|cap| above_zero("final_logit_softcapping", cap));
    let exit = PreNorm::from(config.norm(&model, "norm"));
    let ends = EmbeddingAndHead {
        embedding_scale: (base.hidden_size as f32).sqrt(),
        logit_cap: cap.transpose()?,
        ..EmbeddingAndHead::new(&base, &model.at("embed_tokens"), &root.at("lm_head"), exit)
    };
    Ok(Transformer::new(&base, ends, blocks)?.into())
}

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "rms_norm_eps": 1e-6,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "attention_k_eq_v": false, "sliding_window": 512,
        "rope_parameters": {
            "sliding_attention": { "rope_type": "default", "rope_theta": 1e4 },
            "full_attention": {
                "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25,
            },
        },
    })
}

impl Config {
    fn norm(&self, scope: &Scope, name: &str) -> Norm {
        rms_norm(scope, name, self.hidden_size, self.rms_norm_eps)
    }

    fn heads(&self, layer: usize, slides: bool) -> Heads {
        match &self.per_layer_config {
            Some(listed) => {
                let own = listed.iter().find(|(number, _)| number.parse() == Ok(layer));
                own.map_or_else(Heads::default, |(_, heads)| *heads)
            }
            None if slides => Heads::default(),
            None => Heads {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: self
                    .num_global_key_value_heads
                    .filter(|_| self.attention_k_eq_v),
            },
        }
    }

    fn attention(
        &self,
        scope: &Scope,
        mut config: AttentionConfig,
        layer: usize,
        slides: bool,
    ) -> Result<Box<dyn Mixer>> {
        let own = self.heads(layer, slides);
        config.head_dim = own.head_dim.or(config.head_dim);
        config.num_key_value_heads = own.num_key_value_heads.or(config.num_key_value_heads);
        let window = slides.then_some(self.sliding_window);
        let shape = AttentionShape { scale: 1.0, window, ..config.shape()? };
        let (Ropes { sliding_attention, full_attention }, width, epsilon) =
            (&self.rope_parameters, shape.head_dim, self.rms_norm_eps);
        let rope = if slides { sliding_attention } else { full_attention }.rope(width)?;
        let variant = GqaVariant {
            q_norm: Some(rms_norm(scope, "q_norm", width, epsilon)),
            k_norm: Some(rms_norm(scope, "k_norm", width, epsilon)),
            v_norm: Some(Norm::rms(width, epsilon)),
            keys_are_values: self.attention_k_eq_v && !slides,
            ..GqaVariant::plain(rope)
        };
        let core = dense_attention(scope, shape, Element::F16)?;
        Ok(Box::new(Gqa::new(scope, &config, variant, core)?))
    }

    fn moe(&self, scope: &Scope, layer: usize) -> Result<Moe> {
        let (count, width, inner) =
            (self.num_experts, self.hidden_size, self.moe_intermediate_size);
        let (names, activation) = (MlpNames::PROJECTIONS, Activation::Geglu);
        scope.experts(layer, ExpertShape { count, width, inner, activation }, names.experts(scope));
        let dense = Mlp::new(&scope.at("mlp"), names, width, self.intermediate_size, activation);

        let routing = Routing::new(count, self.top_k_experts, Scoring::Softmax, true);
        let weight = Some(scope.vector("router.scale", &[width]));
        let norm = Norm { weight, ..Norm::rms(width, self.rms_norm_eps) };
        let router = Router::new(&scope.at("router.proj"), width, routing, Choice::Scores)?
            .with_input_norm(norm, (width as f32).sqrt().recip())
            .with_learned_scale(scope.vector("router.per_expert_scale", &[count]));
        let norms = OwnNorms {
            before_shared: self.norm(scope, "pre_feedforward_layernorm"),
            after_shared: self.norm(scope, "post_feedforward_layernorm_1"),
            before_routed: self.norm(scope, "pre_feedforward_layernorm_2"),
            after_routed: self.norm(scope, "post_feedforward_layernorm_2"),
        };
        Ok(Moe { norms: Some(norms), ..Moe::new(router, [dense]) })
    }
}
