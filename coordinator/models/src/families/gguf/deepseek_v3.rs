//! DeepSeek V3 and Kimi K2.

use anyhow::{Result, ensure};
use serde_json::json;

use super::glm::{MOE_NAMES, moe};
use super::mla_and_kda::{MLA_NAMES, mla};
use super::{Adapter, scoring};
use crate::gguf::Keys;

/// The two share an architecture, and are told apart by the sizes of their vocabularies.
const DEEPSEEK_VOCAB: usize = 129_280;
const KIMI_VOCAB: usize = 163_840;

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    ensure!(
        scoring(keys)? == "sigmoid",
        "its expert_gating_func is not a sigmoid, as in DeepSeek V2, which is not supported"
    );
    let mut adapter = Adapter::new("deepseek_v3", keys, &[MOE_NAMES, MLA_NAMES])?
        .with(mla(keys)?)
        .with(moe(keys)?);
    let config = &mut adapter.config;
    let is_kimi = config["vocab_size"] == KIMI_VOCAB;
    if is_kimi {
        config["model_type"] = "kimi_k2".into();
    }
    if let Some(yarn) = config.get_mut("rope_scaling") {
        let mscale =
            keys.get("rope.scaling.yarn_log_multiplier")?.as_f64().map(|tenth| 10.0 * tenth);
        (yarn["mscale"], yarn["mscale_all_dim"]) = (mscale.into(), mscale.into());
        // Early files record neither Kimi's `beta_fast` nor, below, DeepSeek's groups.
        if is_kimi && yarn["beta_fast"].is_null() {
            yarn["beta_fast"] = 1.into();
        }
    }
    if config["vocab_size"] == DEEPSEEK_VOCAB && keys.raw("expert_group_count").is_null() {
        adapter = adapter.with(json!({ "n_group": 8, "topk_group": 4 }));
    }
    Ok(adapter)
}
