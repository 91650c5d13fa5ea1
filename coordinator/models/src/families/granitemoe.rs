//! IBM Granite MoE: a plain decoder with four constant multipliers and stacked experts.

use anyhow::Result;
use coli_checkpoint::expert::ExpertNames;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use super::decoder::{self, Multipliers, Variant};
use crate::config::parse;
use crate::layers::moe::SoftmaxExperts;
use crate::scope::Scope;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    intermediate_size: usize,
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let config: Config = parse(json)?;
    let multipliers = Multipliers {
        embedding: config.embedding_multiplier.unwrap_or(1.0),
        attention: config.attention_multiplier.or(Some(1.0)),
        residual: config.residual_multiplier.unwrap_or(1.0),
        logit_divisor: config.logits_scaling.unwrap_or(1.0),
    };
    let experts = SoftmaxExperts {
        count: config.num_local_experts,
        top_k: config.num_experts_per_tok,
        hidden: config.hidden_size,
        inner: config.intermediate_size,
        renormalise: true,
    };
    let variant = Variant { multipliers, pairs_neighbours: root.is_gguf(), ..Variant::PLAIN };
    decoder::declare(json, root, &variant, |layer, scope| {
        let scope = scope.at("block_sparse_moe");
        // `transformers` has its own names, which it keeps in some exports.
        let [router, gate_up, down] = match scope.has("router.weight") {
            Some(true) => ["router", "experts.gate_up_proj", "experts.down_proj"],
            _ => ["router.layer", "input_linear.weight", "output_linear.weight"],
        };
        let (gate_up, down) = (gate_up.into(), down.into());
        experts.declare(
            &scope,
            layer,
            router,
            ExpertNames::Stacked { gate_up, down, interleaved: false },
        )
    })
}
