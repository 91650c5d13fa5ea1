//! gpt-oss, as llama.cpp and Ollama convert it. Its windows and its activation are implied.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Adapter;
use crate::gguf::{Keys, NameTable};

const NAMES: NameTable = &[
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.o_proj", "attn_out"),
    ("self_attn.sinks", "attn_sinks"),
    ("mlp.router", "ffn_gate_inp"),
];

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    // Nothing in such a file tells the order of its rows, or of the nibbles in its blocks.
    ensure!(
        !keys.has("ffn_gate_up_exps."),
        "it joins its experts' gate and up rows, as only Ollama's earliest files do; pull it again"
    );
    let mut adapter = Adapter::new("gpt_oss", keys, &[NAMES])?;
    let rope = match adapter.config.remove("rope_scaling") {
        // Ollama's files name no type, and older ones do not say that the ramp is unrounded.
        Some(mut scaling) => {
            scaling["type"] = keys.get_or("rope.scaling.type", "yarn")?;
            scaling["truncate"] = keys.get_or("rope.scaling.yarn_truncate", false)?;
            scaling
        }
        None => json!({ "rope_type": "default" }),
    };
    let inner = keys.get("expert_feed_forward_length")?;
    Ok(adapter.with(json!({
        "rope_parameters": rope,
        "head_dim": keys.size("attention.key_length")?,
        "num_key_value_heads": keys.size("attention.head_count_kv")?,
        "attention_bias": keys.has("attn_q.bias"),
        "sliding_window": keys.size("attention.sliding_window")?,
        "num_local_experts": keys.size("expert_count")?,
        "intermediate_size": if inner.is_null() { keys.required("feed_forward_length")? } else { inner },
        "swiglu_limit": keys.get("swiglu_clamp_exp")?,
    })))
}
