//! OLMoE: a plain decoder that normalises whole query and key projections, and leaves the chosen
//! experts' weights summing to less than 1.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use super::decoder::{self, QueryKeyNorm, Variant};
use crate::config::parse;
use crate::layers::mlp::MlpNames;
use crate::layers::moe::SoftmaxExperts;
use crate::scope::Scope;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    num_experts: usize,
    num_experts_per_tok: usize,
    intermediate_size: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    clip_qkv: Option<f32>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let config: Config = parse(json)?;
    let variant = Variant {
        default_epsilon: 1e-5,
        query_key_norm: QueryKeyNorm::Whole,
        clip: config.clip_qkv,
        ..Variant::PLAIN
    };
    let experts = SoftmaxExperts {
        count: config.num_experts,
        top_k: config.num_experts_per_tok,
        hidden: config.hidden_size,
        inner: config.intermediate_size,
        renormalise: config.norm_topk_prob,
    };
    decoder::declare(json, root, &variant, |layer, scope| {
        let scope = scope.at("mlp");
        experts.declare(&scope, layer, "gate", MlpNames::PROJECTIONS.experts(&scope))
    })
}
