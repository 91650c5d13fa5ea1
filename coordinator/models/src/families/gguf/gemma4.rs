//! Gemma 4 26B-A4B.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::Adapter;
use crate::gguf::{Constant, Keys, NameTable};

const EXPERT_SCALES: &str = "router.per_expert_scale";

const NAMES: NameTable = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("layer_scalar", "layer_output_scale"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    (EXPERT_SCALES, "ffn_down_exps.scale"),
];

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    let by_layer = |key| {
        keys.by_layer(key)?.with_context(|| format!("it lacks the key {key}; use a newer upload"))
    };
    let (slides, kv_heads) =
        (by_layer("attention.sliding_window_pattern")?, by_layer("attention.head_count_kv")?);
    let widths = [keys.size("attention.key_length")?, keys.size("attention.key_length_swa")?];
    let (mut kinds, mut heads) = (Vec::new(), Map::new());
    for (layer, (slides, kv_heads)) in slides.into_iter().zip(kv_heads).enumerate() {
        let kind = usize::from(slides != 0);
        kinds.push(["full_attention", "sliding_attention"][kind]);
        let own = json!({ "head_dim": widths[kind], "num_key_value_heads": kv_heads });
        heads.insert(layer.to_string(), own);
    }
    let experts = keys.size("expert_count")?;
    let mut adapter = Adapter::new("gemma4_text", keys, &[NAMES])?.with(json!({
        "enable_moe_block": true,
        "layer_types": kinds,
        "per_layer_config": heads,
        "attention_k_eq_v": !["attn_v.", "attn_qkv."].iter().any(|v| keys.has_in(keys.layers - 1, v)),
        "sliding_window": keys.size("attention.sliding_window")?,
        "rope_parameters": ropes(keys)?,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers")?,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input")?,
        "intermediate_size": keys.size("feed_forward_length")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "num_experts": experts,
        "top_k_experts": keys.size("expert_used_count")?,
        "final_logit_softcapping": keys.get("final_logit_softcapping")?,
    }));
    adapter.skipped.push("rope_freqs.".into());
    // The converter multiplies the router's scales into those that NVFP4 experts have anyway.
    if keys.has("ffn_up_exps.scale") || keys.has("ffn_gate_up_exps.scale") {
        adapter.constants.push(Constant::new(EXPERT_SCALES, &vec![1.0_f32; experts]));
    }
    Ok(adapter)
}

/// No key says how many pairs turn in the full layers. The tensor `rope_freqs` stops all but the
/// quarter that is assumed here.
fn ropes(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "sliding_attention": { "rope_theta": keys.get_or("rope.freq_base_swa", 10_000)? },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys.required("rope.freq_base")?,
            "partial_rotary_factor": 0.25,
        },
    }))
}
