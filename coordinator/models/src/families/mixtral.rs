//! Mixtral: a plain decoder, perhaps with a sliding window.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use super::decoder::{self, Variant};
use crate::config::parse;
use crate::layers::mlp::MlpNames;
use crate::layers::moe::SoftmaxExperts;
use crate::scope::Scope;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    sliding_window: Option<usize>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let config: Config = parse(json)?;
    let experts = SoftmaxExperts {
        hidden: config.hidden_size,
        inner: config.intermediate_size,
        count: config.num_local_experts,
        top_k: config.num_experts_per_tok,
        renormalise: true,
    };
    let window = config.sliding_window;
    let variant = Variant {
        default_epsilon: 1e-5,
        default_theta: 1e6,
        window,
        pairs_neighbours: root.is_gguf(),
        ..Variant::PLAIN
    };
    decoder::declare(json, root, &variant, |layer, scope| {
        let scope = moe_scope(scope);
        experts.declare(&scope, layer, "gate", MlpNames::NUMBERED.experts(&scope))
    })
}

/// `transformers` has its own name for a layer's MoE, which it keeps in some exports.
pub fn moe_scope<'a>(layer: &Scope<'a>) -> Scope<'a> {
    layer.at(if layer.has("mlp.gate.weight") == Some(true) { "mlp" } else { "block_sparse_moe" })
}
