//! Qwen3-Next, Qwen3.5, Qwen3.6 and Qwen3.8.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::Adapter;
use crate::gguf::{Constant, Keys, NameTable};
use crate::layers::rope::rotated_share;

/// The size of the indexer's groups, which some files give as 0.
const INDEXER_GROUP: usize = 4;

const NAMES: NameTable = &[
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.dt_bias", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

const DRAFT_NAMES: NameTable = &[
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
    ("mtp.hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"),
    ("mtp.hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"),
    ("mtp.hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"),
];

const QWEN4_NAMES: NameTable = &[
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("self_attn.indexer.q_proj", "indexer.q_proj"),
    ("self_attn.indexer.k_proj", "indexer.k_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("ple.ple_embedding.ngram_embedding", "/per_layer_token_embd"),
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.conv1d", "ple_conv1d"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
];

/// The tensors of the n-gram hash, and the keys that hold their values.
const HASH_KEYS: [(&str, &str); 3] = [
    ("ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"),
    ("ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
    ("ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"),
];

fn qwen(model_type: &str, keys: &Keys) -> Result<Adapter> {
    ensure!(
        keys.has("ssm_ba.") || keys.get_or("ssm.v_head_reordered", true)? == true,
        "its value heads are not in llama.cpp's order; use a newer upload"
    );
    let kind = |recurs| if recurs != 0 { "linear_attention" } else { "full_attention" };
    let kinds = keys.by_layer("attention.recurrent_layers")?;
    let (head_dim, value_heads) =
        (keys.size("attention.key_length")?, keys.size("ssm.time_step_rank")?);
    let rotated = keys.size_or("rope.dimension_count", head_dim)?;
    Ok(Adapter::new(model_type, keys, &[NAMES, DRAFT_NAMES])?.with(json!({
        "mtp_num_hidden_layers": keys.draft_layers,
        "head_dim": head_dim,
        "num_key_value_heads": keys.size("attention.head_count_kv")?,
        "partial_rotary_factor": rotated_share(rotated, head_dim),
        "layer_types": kinds.map(|kinds| kinds.into_iter().map(kind).collect::<Vec<_>>()),
        "full_attention_interval": keys.get("full_attention_interval")?,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel")?,
        "linear_key_head_dim": keys.size("ssm.state_size")?,
        "linear_num_key_heads": keys.size("ssm.group_count")?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size")?.checked_div(value_heads),
        "num_experts": keys.size("expert_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")?,
    })))
}

pub(super) fn qwen3_next(keys: &Keys) -> Result<Adapter> {
    qwen("qwen3_next", keys)
}

pub(super) fn qwen3_5_moe(keys: &Keys) -> Result<Adapter> {
    qwen("qwen3_5_moe", keys)
}

pub(super) fn qwen4_exp(keys: &Keys) -> Result<Adapter> {
    let group = keys.size_or("attention.compress_ratios", 0)?;
    let mut adapter = qwen("qwen4_exp", keys)?.with(json!({
        "output_gate_type": "sigmoid",
        "hc_count": keys.size("hyper_connection.count")?,
        "hc_lowrank": keys.size("hyper_connection.low_rank")?,
        "indexer_n_heads": keys.size("attention.indexer.head_count")?,
        "indexer_head_dim": keys.size("attention.indexer.key_length")?,
        "indexer_budget": keys.size("attention.indexer.top_k")?,
        "indexer_compress_ratio": if group == 0 { INDEXER_GROUP } else { group },
    }));
    adapter.tables.push(QWEN4_NAMES);
    match keys.raw("ple.layers").as_array().map_or(0, Vec::len) {
        0 => Ok(adapter),
        memories => {
            ensure!(memories == 1, "it has {memories} n-gram memories, and only one table");
            with_memory(adapter, keys)
        }
    }
}

fn with_memory(mut adapter: Adapter, keys: &Keys) -> Result<Adapter> {
    for (name, key) in HASH_KEYS {
        let values = Vec::<i64>::deserialize(keys.raw(key));
        let values = values.with_context(|| format!("its {key} is damaged; download it again"))?;
        adapter.constants.push(Constant::new(name, &values));
    }
    let (longest, heads) = (keys.size("ple.ngram_size")?, keys.size("ple.heads_per_ngram")?);
    let width = keys.size("embedding_length_per_layer_input")?;
    Ok(adapter.with(json!({
        "ple_layer_ids": [keys.size("ple.layers")? + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": longest.saturating_sub(1) * heads * width,
        "ple_conv_kernel_size": keys.get("ple.conv_kernel")?,
        "eos_token_id": keys.required("ple.eos_token_id")?,
        "ngram_vocab_size_base": keys.raw("ple.head_vocab_sizes")[0],
    })))
}
