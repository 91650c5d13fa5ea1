//! Inkling.

use anyhow::{Context, Result};
use serde_json::json;

use super::{Adapter, scoring};
use crate::gguf::{Keys, NameTable};

const NAMES: NameTable = &[
    ("embed", "token_embd"),
    ("embed_norm", "token_embd_norm"),
    ("unembed", "output"),
    ("mlp_norm", "ffn_norm"),
    ("attn_sconv", "shortconv_attn"),
    ("mlp_sconv", "shortconv_mlp"),
    ("attn.wq_du", "attn_q"),
    ("attn.wk_dv", "attn_k"),
    ("attn.wv_dv", "attn_v"),
    ("attn.wr_du", "attn_r"),
    ("attn.wo_ud", "attn_output"),
    ("attn.q_norm", "attn_q_norm"),
    ("attn.k_norm", "attn_k_norm"),
    ("attn.k_sconv", "shortconv_k"),
    ("attn.v_sconv", "shortconv_v"),
    ("attn.rel_logits_proj.proj", "attn_rel_proj"),
    ("mlp.w13_dn.weight.gate", "ffn_gate"),
    ("mlp.w13_dn.weight.up", "ffn_up"),
    ("mlp.w2_md", "ffn_down"),
    ("mlp.global_scale", "ffn_gscale"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate", "exp_probs_b"),
    ("mlp.gate.global_scale", "ffn_gscale"),
    ("mlp.shared_experts.shared_w13_weight.gate", "ffn_gate_shexp"),
    ("mlp.shared_experts.shared_w13_weight.up", "ffn_up_shexp"),
    ("mlp.shared_experts.shared_w2_weight", "ffn_down_shexp"),
];

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    let list = |key| keys.by_layer(key)?.with_context(|| format!("it lacks the key {key}"));
    let (windowed, kv_heads) =
        (list("attention.sliding_window_pattern")?, list("attention.head_count_kv")?);
    let (local, global): (Vec<_>, Vec<_>) = (0..keys.layers).partition(|&n| windowed[n] != 0);
    let kv_heads_of = |layers: &[usize]| kv_heads[layers.first().copied().unwrap_or(0)];
    let heads = keys.size("attention.head_count")?;
    let head_dim = keys.size("embedding_length")?.checked_div(heads).unwrap_or(0);
    let head_dim = keys.size_or("attention.key_length", head_dim)?;
    Ok(Adapter::new("inkling_mm_model", keys, &[NAMES])?.with(json!({
        "unpadded_vocab_size": keys.get("unpadded_vocab_size")?,
        "logits_mup_width_multiplier": keys.required("logit_scale_denom")?,
        "sconv_kernel_size": keys.size("shortconv_kernel")?,
        "num_key_value_heads": kv_heads_of(&global),
        "head_dim": head_dim,
        "swa_num_attention_heads": heads,
        "swa_num_key_value_heads": kv_heads_of(&local),
        "swa_head_dim": head_dim,
        "sliding_window_size": keys.size("attention.sliding_window")?,
        "local_layer_ids": local,
        "d_rel": keys.size("d_rel")?,
        "rel_extent": keys.size("rel_extent")?,
        "log_scaling_n_floor": Some(keys.size_or("log_scaling_n_floor", 0)?).filter(|&n| n > 0),
        "log_scaling_alpha": keys.get("log_scaling_alpha")?,
        "dense_mlp_idx": keys.size_or("dense_block_count", 0)?,
        "dense_intermediate_size": keys.size("feed_forward_length")?,
        "intermediate_size": keys.size("expert_feed_forward_length")?,
        "n_routed_experts": keys.size("expert_count")?,
        "n_shared_experts": keys.size("expert_shared_count")?,
        "gate_activation": scoring(keys)?,
        "route_scale": keys.required("expert_weights_scale")?,
    })))
}
