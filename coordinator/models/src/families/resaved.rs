//! Turning a config that `transformers` saved again back into the publisher's, which is the one
//! that a family reads.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::config::only;

/// Each version of `transformers` keeps the count of experts under one of these.
const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

pub fn as_published(family: &str, config: &Value) -> Result<Value> {
    let (mut config, is_tied) = (config.clone(), config["tie_word_embeddings"] == true);
    let text =
        if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    if is_tied {
        fill(text, "tie_word_embeddings", true.into());
    }
    if let Some(count) = EXPERT_COUNTS.iter().find_map(|key| text[key].as_u64()) {
        EXPERT_COUNTS.iter().for_each(|key| fill(text, key, count.into()));
    }
    for key in ["hidden_act", "output_gate_type"] {
        if text[key] == "swish" {
            text[key] = "silu".into();
        }
    }
    match family {
        "deepseek_v4" | "deepseek_v41" => deepseek_v4(text)?,
        "glm5_next" => glm5_next(text),
        "inkling_mm_model" => inkling(text)?,
        _ => {}
    }
    Ok(config)
}

/// Sets a key that the config leaves out.
fn fill(config: &mut Value, key: &str, value: Value) {
    if config[key].is_null() && !value.is_null() {
        config[key] = value;
    }
}

/// How many layers at the start of `mlp_layer_types` are of this kind, which no later one may be.
fn leading(config: &Value, kind: &str) -> Result<Value> {
    let Some(kinds) = config["mlp_layer_types"].as_array() else { return Ok(Value::Null) };
    let count = kinds.iter().take_while(|&own| own == kind).count();
    ensure!(
        kinds[count..].iter().all(|own| own != kind),
        "config.json's mlp_layer_types has {kind:?} after another kind; this family supports it only in its first layers"
    );
    Ok(count.into())
}

fn deepseek_v4(config: &mut Value) -> Result<()> {
    let (rates, rope) = (config["compress_rates"].clone(), config["rope_parameters"].clone());
    only(&rates, "compressed_sparse_attention", 4)?;
    only(&rates, "heavily_compressed_attention", 128)?;
    let ratio = |kind: &Value| match kind.as_str() {
        Some("sliding_attention") => Some(0),
        Some("compressed_sparse_attention") => Some(4),
        Some("heavily_compressed_attention") => Some(128),
        _ => None,
    };
    let kinds = config["layer_types"].as_array();
    let ratios: Option<Vec<u32>> = kinds.and_then(|kinds| kinds.iter().map(ratio).collect());
    fill(config, "compress_ratios", ratios.into());
    let hashed = leading(config, "hash_moe")?;
    fill(config, "num_hash_layers", hashed);
    let rotated = config["head_dim"].as_f64().zip(config["partial_rotary_factor"].as_f64());
    fill(config, "qk_rope_head_dim", rotated.map(|(all, share)| (all * share) as u64).into());
    if let (main @ Value::Object(_), Value::Object(long)) = (&rope["main"], &rope["compress"]) {
        only(main, "rope_type", "default")?;
        let mut scaling = long.clone();
        config["compress_rope_theta"] = scaling.remove("rope_theta").into();
        (config["rope_parameters"], config["rope_scaling"]) = (main.clone(), scaling.into());
    }
    Ok(())
}

fn glm5_next(config: &mut Value) {
    let is_unbounded = config.get("linear_lower_bound").is_some_and(Value::is_null);
    let linear = json!({
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        "gate_lower_bound": config["linear_lower_bound"],
        "safe_gate": !is_unbounded,
    });
    fill(config, "linear_attn_config", linear);
}

fn inkling(config: &mut Value) -> Result<()> {
    // The publisher's `intermediate_size` is an expert's, and the saved one a dense layer's.
    if config["dense_intermediate_size"].is_null() && !config["moe_intermediate_size"].is_null() {
        config["dense_intermediate_size"] = config["intermediate_size"].take();
        config["intermediate_size"] = config["moe_intermediate_size"].take();
    }
    let (dense, taps) = (leading(config, "dense")?, config["conv_kernel_size"].clone());
    fill(config, "dense_mlp_idx", dense);
    fill(config, "sconv_kernel_size", taps);
    let local = config["layer_types"].as_array().map(|kinds| {
        (0..kinds.len()).filter(|&layer| kinds[layer] == "hybrid_sliding").collect::<Vec<_>>()
    });
    fill(config, "local_layer_ids", local.into());
    Ok(())
}
