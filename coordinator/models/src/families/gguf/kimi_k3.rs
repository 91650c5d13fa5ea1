//! Kimi K3.

use anyhow::Result;
use serde_json::{Value, json};

use super::mla_and_kda::{KDA_NAMES, MLA_NAMES, kda, kda_layers, mla};
use super::{Adapter, scoring};
use crate::gguf::{Constant, Keys, NameTable};

const NAMES: NameTable = &[
    ("self_attn.g_proj", "attn_gate"),
    ("self_attention_res_proj", "attn_res_score"),
    ("mlp_res_proj", "ffn_res_score"),
    ("output_attn_res_proj", "output_res_score"),
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("block_sparse_moe.routed_expert_down_proj", "ffn_routed_down"),
    ("block_sparse_moe.routed_expert_norm", "ffn_routed_norm"),
    ("block_sparse_moe.routed_expert_up_proj", "ffn_routed_up"),
    ("block_sparse_moe.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("block_sparse_moe.shared_experts.up_proj", "ffn_up_shexp"),
    ("block_sparse_moe.shared_experts.down_proj", "ffn_down_shexp"),
];

/// The weights of these norms have been multiplied into the projections that follow them.
const FOLDED_NORMS: [&str; 3] =
    ["self_attention_res_norm.weight", "mlp_res_norm.weight", "output_attn_res_norm.weight"];

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    let (is_kda, mut linear_attention) = (kda_layers(keys)?, kda(keys)?);
    let numbers =
        |wanted| -> Value { (1..=keys.layers).filter(|n| is_kda[n - 1] == wanted).collect() };
    linear_attention["kda_layers"] = numbers(true);
    linear_attention["full_attn_layers"] = numbers(false);

    let mut adapter = Adapter::new("kimi_k3", keys, &[NAMES, MLA_NAMES, KDA_NAMES])?;
    let ones = vec![1_f32; keys.size("embedding_length")?];
    adapter.constants.extend(FOLDED_NORMS.map(|name| Constant::new(name, &ones)));
    Ok(adapter.with(mla(keys)?).with(json!({
        "linear_attn_config": linear_attention,
        "mla_use_output_gate": keys.has("attn_gate."),
        "attn_res_block_size": keys.size("attn_res.block_size")?,
        "activation_situ_beta": keys.required("activation.situ_beta")?,
        "activation_situ_linear_beta": keys.required("activation.situ_linear_beta")?,
        "intermediate_size": keys.size("feed_forward_length")?,
        "first_k_dense_replace": keys.size_or("leading_dense_block_count", 0)?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "routed_expert_hidden_size": keys.get("expert_latent_length")?,
        "latent_moe_use_norm": keys.has("ffn_routed_norm."),
        "num_experts": keys.size("expert_count")?,
        "num_experts_per_token": keys.size("expert_used_count")?,
        "num_shared_experts": keys.size_or("expert_shared_count", 0)?,
        "num_expert_group": keys.size_or("expert_group_count", 1)?,
        "topk_group": keys.size_or("expert_group_used_count", 1)?,
        "moe_router_activation_func": scoring(keys)?,
        "moe_renormalize": keys.get_or("expert_weights_norm", false)?,
        "routed_scaling_factor": keys.get_or("expert_weights_scale", 1)?,
    })))
}
