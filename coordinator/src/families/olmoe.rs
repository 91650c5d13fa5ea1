//! OLMoE: a plain decoder that normalises whole query and key projections, and leaves the chosen
//! experts' weights summing to less than 1.

use anyhow::Result;
use coli_common::expert::ExpertNames;
use serde::Deserialize;
use serde_json::Value;

use crate::layers::decoder::{Decoder, Multipliers, QueryKeyNorm, Variant};
use crate::model::{Scope, parse};

#[derive(Deserialize)]
struct Config {
    num_experts: usize,
    intermediate_size: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    clip_qkv: Option<f32>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Decoder> {
    let config: Config = parse(json)?;
    let [gate, up, down] =
        ["gate", "up", "down"].map(|name| format!("mlp.experts.{{e}}.{name}_proj.weight"));
    let variant = Variant {
        default_epsilon: 1e-5,
        default_theta: 10_000.0,
        experts: config.num_experts,
        expert_inner: config.intermediate_size,
        expert_names: ExpertNames::Separate { gate, up, down },
        router: "mlp.gate",
        renormalise: config.norm_topk_prob,
        query_key_norm: QueryKeyNorm::Whole,
        clip: config.clip_qkv,
        multipliers: Multipliers::NONE,
    };
    Decoder::new(&parse(json)?, &variant, root)
}
