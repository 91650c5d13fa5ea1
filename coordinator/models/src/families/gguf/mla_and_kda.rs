//! The names and keys of MLA and KDA, which the GLM families and Kimi K3 share.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::gguf::{Keys, NameTable};

pub(super) const MLA_NAMES: NameTable = &[
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
];

pub(super) const KDA_NAMES: NameTable = &[
    ("self_attn.q_conv1d", "ssm_conv1d_q"),
    ("self_attn.k_conv1d", "ssm_conv1d_k"),
    ("self_attn.v_conv1d", "ssm_conv1d_v"),
    ("self_attn.f_a_proj", "ssm_f_a"),
    ("self_attn.f_b_proj", "ssm_f_b"),
    ("self_attn.g_a_proj", "ssm_g_a"),
    ("self_attn.g_b_proj", "ssm_g_b"),
    ("self_attn.g_proj", "ssm_g"),
    ("self_attn.b_proj", "ssm_beta"),
    ("self_attn.A_log", "ssm_a"),
    ("self_attn.dt_bias", "ssm_dt.bias"),
    ("self_attn.o_norm", "ssm_norm"),
];

pub(super) fn mla(keys: &Keys) -> Result<Value> {
    // Where the `_mla` keys exist, the plain ones describe the latent.
    let width = |own: &str| {
        keys.size_or(&format!("attention.{own}_mla"), keys.size(&format!("attention.{own}"))?)
    };
    let rotated = keys.size_or("rope.dimension_count", 0)?;
    Ok(json!({
        "q_lora_rank": keys.size("attention.q_lora_rank")?,
        "kv_lora_rank": keys.size("attention.kv_lora_rank")?,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": width("key_length")?.saturating_sub(rotated),
        "v_head_dim": width("value_length")?,
    }))
}

/// Whether each layer is KDA, and not MLA.
pub(super) fn kda_layers(keys: &Keys) -> Result<Vec<bool>> {
    let kv_heads = keys.by_layer("attention.head_count_kv")?;
    let kv_heads = kv_heads.context("it lacks attention.head_count_kv; use a newer upload")?;
    Ok(kv_heads.into_iter().map(|heads| heads == 0).collect())
}

/// A config's `linear_attn_config`.
pub(super) fn kda(keys: &Keys) -> Result<Value> {
    // No key gives the number of heads, but each has one rate of decay.
    let rates = (0..keys.layers).find_map(|layer| keys.shape(&format!("blk.{layer}.ssm_a")));
    let heads = rates.and_then(|shape| shape.iter().max());
    Ok(json!({
        "num_heads": heads.context("it has no tensor ssm_a; download it again")?,
        "head_dim": keys.size("kda.head_dim")?,
        "short_conv_kernel_size": keys.size("ssm.conv_kernel")?,
        "gate_lower_bound": keys.get("kda.gate_lower_bound")?,
        "use_full_rank_gate": keys.has("ssm_g."),
    }))
}
