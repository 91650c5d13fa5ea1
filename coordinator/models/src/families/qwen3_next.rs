//! Qwen3-Next: Qwen3.6's arithmetic, with DeltaNet's projections stored fused.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::qwen::Qwen;
use super::{Model, qwen3_5_moe};
use crate::config::{only, parse};
use crate::scope::Scope;

#[derive(Deserialize)]
struct Config {
    norm_topk_prob: Option<bool>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "decoder_sparse_step", 1)?;
    only(json, "mlp_only_layers", json!([]))?;
    only(json, "use_sliding_window", false)?;
    let (config, mut qwen) = (parse::<Config>(json)?, Qwen::parse(json, 0.25)?);
    qwen.delta_net.is_fused = true;
    qwen3_5_moe::stack(&qwen, root, &root.at("model"), config.norm_topk_prob.unwrap_or(true))
}
