//! IBM Granite MoE: a plain decoder with four constant multipliers and stacked experts.

use anyhow::Result;
use coli_common::expert::ExpertNames;
use serde::Deserialize;
use serde_json::Value;

use crate::layers::decoder::{Decoder, Multipliers, QueryKeyNorm, Variant};
use crate::model::{Scope, parse};

#[derive(Deserialize)]
struct Config {
    num_local_experts: usize,
    intermediate_size: usize,
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Decoder> {
    let config: Config = parse(json)?;
    let variant = Variant {
        default_epsilon: 1e-6,
        default_theta: 10_000.0,
        experts: config.num_local_experts,
        expert_inner: config.intermediate_size,
        expert_names: ExpertNames::Stacked {
            gate_up: "block_sparse_moe.input_linear.weight".into(),
            down: "block_sparse_moe.output_linear.weight".into(),
            interleaved: false,
        },
        router: "block_sparse_moe.router.layer",
        renormalise: true,
        query_key_norm: QueryKeyNorm::None,
        clip: None,
        multipliers: Multipliers {
            embedding: config.embedding_multiplier.unwrap_or(1.0),
            attention: config.attention_multiplier.or(Some(1.0)),
            residual: config.residual_multiplier.unwrap_or(1.0),
            logit_divisor: config.logits_scaling.unwrap_or(1.0),
        },
    };
    Decoder::new(&parse(json)?, &variant, root)
}
