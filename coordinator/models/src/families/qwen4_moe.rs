//! Qwen4: Qwen3.8-Flash-Next, with defaults for the indexer.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Model, qwen4_exp};
use crate::config::{text_config, with_defaults};
use crate::scope::Scope;

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let defaults = json!({
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    });
    qwen4_exp::declare(&with_defaults(text_config(json), defaults), root)
}
