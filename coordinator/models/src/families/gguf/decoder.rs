//! The families that are the plain decoder: Mixtral, Granite, OLMoE, Qwen3 MoE, GLM-4.5 and
//! MiniMax M2.

use anyhow::{Result, ensure};
use serde_json::json;

use super::glm::{MOE_NAMES, moe};
use super::{Adapter, scoring};
use crate::gguf::{Keys, NameTable};
use crate::layers::rope::rotated_share;

/// A decoder whose RoPE turns whole heads.
fn decoder(model_type: &str, keys: &Keys) -> Result<Adapter> {
    let names = &[("block_sparse_moe.router.layer", "ffn_gate_inp")];
    let adapter = with_partial_rope(model_type, keys, names)?;
    ensure!(
        adapter.config.get("partial_rotary_factor").is_none_or(|share| share == 1.0),
        "RoPE over {} of {} values is not supported",
        keys.get("rope.dimension_count")?,
        adapter.config["head_dim"]
    );
    Ok(adapter)
}

fn with_partial_rope(model_type: &str, keys: &Keys, names: NameTable) -> Result<Adapter> {
    let heads = keys.size("attention.head_count")?;
    let head_dim = keys.size("embedding_length")?.checked_div(heads).unwrap_or(0);
    let head_dim = keys.size_or("attention.key_length", head_dim)?;
    let rotated = keys.size_or("rope.dimension_count", head_dim)?;
    Ok(Adapter::new(model_type, keys, &[names])?.with(json!({
        "head_dim": head_dim,
        "partial_rotary_factor": rotated_share(rotated, head_dim),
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

pub(super) fn glm4_moe(keys: &Keys) -> Result<Adapter> {
    let adapter = with_partial_rope("glm4_moe", keys, MOE_NAMES)?.with(moe(keys)?);
    Ok(adapter.with(json!({ "use_qk_norm": keys.has("attn_q_norm.") })))
}

pub(super) fn minimax_m2(keys: &Keys) -> Result<Adapter> {
    let names = &[("mlp.e_score_correction_bias", "exp_probs_b.bias")];
    Ok(with_partial_rope("minimax_m2", keys, names)?.with(json!({
        "num_local_experts": keys.size("expert_count")?,
        "scoring_func": scoring(keys)?,
    })))
}
