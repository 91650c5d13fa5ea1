//! Qwen3 MoE: a plain decoder that normalises each head of queries and keys.

use anyhow::Result;
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use super::decoder::{self, QueryKeyNorm, Variant};
use crate::config::{parse, positive};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::SoftmaxExperts;
use crate::scope::Scope;
use crate::transformer::FeedForward;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    moe_intermediate_size: usize,
    num_experts: usize,
    num_experts_per_tok: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
    #[serde(default)]
    use_sliding_window: bool,
    sliding_window: Option<usize>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let config: Config = parse(json)?;
    let step = config.decoder_sparse_step.unwrap_or(1);
    positive(&[("decoder_sparse_step", step)])?;
    let experts = SoftmaxExperts {
        count: config.num_experts,
        top_k: config.num_experts_per_tok,
        hidden: config.hidden_size,
        inner: config.moe_intermediate_size,
        renormalise: config.norm_topk_prob,
    };
    let window = json.get("sliding_window").map_or(Some(4096), |_| config.sliding_window);
    let window = window.filter(|_| config.use_sliding_window);
    let variant = Variant { query_key_norm: QueryKeyNorm::PerHead, window, ..Variant::PLAIN };
    decoder::declare(json, root, &variant, |layer, scope| -> Result<FeedForward> {
        let (scope, names) = (scope.at("mlp"), MlpNames::PROJECTIONS);
        let listed = config.mlp_only_layers.iter().flatten().any(|&dense| dense == layer);
        Ok(if listed || !(layer + 1).is_multiple_of(step) {
            let (hidden, inner) = (config.hidden_size, config.intermediate_size);
            Mlp::new(&scope, names, hidden, inner, Activation::Silu).into()
        } else {
            experts.declare(&scope, layer, "gate", names.experts(&scope))?.into()
        })
    })
}
