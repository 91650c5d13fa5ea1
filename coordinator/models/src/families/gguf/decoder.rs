//! The families that are the plain decoder: Mixtral, Granite, OLMoE and Qwen3 MoE.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Adapter;
use crate::gguf::Keys;

fn decoder(model_type: &str, keys: &Keys) -> Result<Adapter> {
    let heads = keys.size("attention.head_count")?;
    let head_dim = keys.size("embedding_length")?.checked_div(heads).unwrap_or(0);
    let head_dim = keys.size_or("attention.key_length", head_dim)?;
    let rotated = keys.size_or("rope.dimension_count", head_dim)?;
    ensure!(rotated == head_dim, "RoPE over {rotated} of {head_dim} values is not supported");
    let names = &[("block_sparse_moe.router.layer", "ffn_gate_inp")];
    Ok(Adapter::new(model_type, keys, &[names])?.with(json!({
        "head_dim": head_dim,
        "num_key_value_heads": keys.size_or("attention.head_count_kv", heads)?,
        "attention_bias": keys.has("attn_q.bias"),
        "intermediate_size": keys.size("feed_forward_length")?,
        "sliding_window": Some(keys.size_or("attention.sliding_window", 0)?).filter(|&n| n > 0),
    })))
}

pub(super) fn mixtral(keys: &Keys) -> Result<Adapter> {
    Ok(decoder("mixtral", keys)?.with(json!({ "num_local_experts": keys.size("expert_count")? })))
}

pub(super) fn granitemoe(keys: &Keys) -> Result<Adapter> {
    Ok(decoder("granitemoe", keys)?.with(json!({
        "num_local_experts": keys.size("expert_count")?,
        "attention_multiplier": keys.required("attention.scale")?,
        "embedding_multiplier": keys.get("embedding_scale")?,
        "residual_multiplier": keys.get("residual_scale")?,
        "logits_scaling": keys.get("logit_scale")?,
    })))
}

pub(super) fn olmoe(keys: &Keys) -> Result<Adapter> {
    let clip = keys.get("attention.clamp_kqv")?;
    Ok(decoder("olmoe", keys)?.with(json!({
        "num_experts": keys.size("expert_count")?,
        "clip_qkv": clip.as_f64().filter(|&bound| bound > 0.0),
    })))
}

pub(super) fn qwen3_moe(keys: &Keys) -> Result<Adapter> {
    let dense: Vec<_> = (0..keys.layers).filter(|&layer| keys.has_in(layer, "ffn_up.")).collect();
    Ok(decoder("qwen3_moe", keys)?.with(json!({
        "num_experts": keys.size("expert_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "norm_topk_prob": true,
        "mlp_only_layers": dense,
    })))
}
