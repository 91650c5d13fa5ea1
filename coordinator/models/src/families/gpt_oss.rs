//! gpt-oss: a plain decoder with a sink for each head and a window in every other layer. Every
//! projection has a bias, those of the router and the experts included.

use anyhow::Result;
use coli_checkpoint::expert::ExpertNames;
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::decoder::{self, Variant};
use crate::config::{above_zero, parse, with_defaults};
use crate::layers::moe::Moe;
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::scope::{ExpertShape, Scope};

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    sliding_window: usize,
    swiglu_limit: f32,
    swiglu_alpha: f32,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
        "truncate": false,
    });
    let defaults = json!({
        "attention_bias": true, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
        "num_experts_per_tok": 4, "swiglu_limit": 7, "swiglu_alpha": 1.702,
        "rope_scaling": json["rope_parameters"].is_null().then_some(yarn),
    });
    let json = &with_defaults(json, defaults);
    let config: Config = parse(json)?;
    let (count, width) = (config.num_local_experts, config.hidden_size);
    let activation = Activation::OffsetSwiglu {
        limit: above_zero("swiglu_limit", config.swiglu_limit)?,
        alpha: above_zero("swiglu_alpha", config.swiglu_alpha)?,
    };
    let shape = ExpertShape { count, width, inner: config.intermediate_size, activation };
    let routing = Routing::new(count, config.num_experts_per_tok, Scoring::Softmax, true);
    let variant = Variant {
        default_epsilon: 1e-5,
        default_theta: 150_000.0,
        window: Some(config.sliding_window),
        window_period: Some(2),
        sinks: true,
        ..Variant::PLAIN
    };
    decoder::declare(json, root, &variant, |layer, scope| {
        let (experts, own) = (scope.at("mlp.experts"), scope.at("mlp.router"));
        experts.biased_experts(layer, shape, expert_names(&experts));
        let router = Router::new(&own, width, routing, Choice::Scores)?;
        Ok(Moe::new(router.with_bias(own.vector("bias", &[count])), None))
    })
}

/// The publisher's experts are MXFP4 blocks. `transformers` saves them dequantised and transposed.
fn expert_names(experts: &Scope) -> ExpertNames {
    let (gate_up, down) = ("gate_up_proj".into(), "down_proj".into());
    match experts.has("gate_up_proj_blocks") {
        Some(false) => ExpertNames::Transposed { gate_up, down },
        _ => ExpertNames::Stacked { gate_up, down, interleaved: true },
    }
}
