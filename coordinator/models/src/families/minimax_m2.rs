//! MiniMax M2: Mixtral with sigmoid routing, norms over whole query and key projections, and RoPE
//! on part of each head.

use anyhow::{Result, ensure};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use super::decoder::{self, QueryKeyNorm, Variant};
use super::mixtral::moe_scope;
use crate::config::{only, parse};
use crate::layers::attention::AttentionConfig;
use crate::layers::mlp::MlpNames;
use crate::layers::moe::Moe;
use crate::layers::rope::rotated_share;
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::scope::{ExpertShape, Scope};

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    rotary_dim: Option<usize>,
    /// A 1 is full attention.
    attn_type_list: Option<Vec<usize>>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "use_qk_norm", true)?;
    only(json, "qk_norm_type", "per_layer")?;
    only(json, "scoring_func", "sigmoid")?;
    only(json, "use_routing_bias", true)?;
    only(json, "shared_intermediate_size", 0)?;
    only(json, "sliding_window", Value::Null)?;
    let (config, head_dim) =
        (parse::<Config>(json)?, parse::<AttentionConfig>(json)?.shape()?.head_dim);
    ensure!(
        config.attn_type_list.iter().flatten().all(|&kind| kind == 1),
        "config.json's attn_type_list asks for linear attention; this family supports only 1"
    );
    let variant = Variant {
        default_theta: 5e6,
        query_key_norm: QueryKeyNorm::Whole,
        rotated_share: Some(rotated_share(config.rotary_dim.unwrap_or(head_dim), head_dim)),
        ..Variant::PLAIN
    };
    let (count, width, inner) =
        (config.num_local_experts, config.hidden_size, config.intermediate_size);
    let shape = ExpertShape { count, width, inner, activation: Activation::Silu };
    let routing = Routing::new(count, config.num_experts_per_tok, Scoring::Sigmoid, true);
    decoder::declare(json, root, &variant, |layer, scope| {
        let scope = moe_scope(scope);
        scope.experts(layer, shape, MlpNames::NUMBERED.experts(&scope));
        let bias = Choice::Biased(scope.vector("e_score_correction_bias", &[count]));
        Ok(Moe::new(Router::new(&scope.at("gate"), width, routing, bias)?, None))
    })
}
