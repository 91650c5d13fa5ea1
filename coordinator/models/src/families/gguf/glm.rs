//! GLM-5.2 and GLM-5.3-Flash.

use anyhow::Result;
use serde_json::{Value, json};

use super::mla_and_kda::{KDA_NAMES, MLA_NAMES, kda, kda_layers, mla};
use super::{Adapter, scoring, streams_and_clamp};
use crate::gguf::{Keys, NameTable};

/// GLM-5.2's context, by which a file that does not say so is known to share indexers.
const SHARING_CONTEXT: u64 = 1 << 20;

const NAMES: NameTable = &[
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate"),
    ("self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape"),
];

pub(super) const MOE_NAMES: NameTable = &[
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];

/// The fields of the MLPs and the routing, which GLM-4.5 and DeepSeek V3 have too.
pub(super) fn moe(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "intermediate_size": keys.size("feed_forward_length")?,
        "first_k_dense_replace": keys.size_or("leading_dense_block_count", 0)?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "n_routed_experts": keys.size("expert_count")?,
        "n_shared_experts": keys.size_or("expert_shared_count", 0)?,
        "n_group": keys.size_or("expert_group_count", 1)?,
        "topk_group": keys.size_or("expert_group_used_count", 1)?,
        "scoring_func": scoring(keys)?,
        "norm_topk_prob": keys.get_or("expert_weights_norm", false)?,
        "routed_scaling_factor": keys.get_or("expert_weights_scale", 1)?,
        "num_nextn_predict_layers": keys.draft_layers,
    }))
}

/// `indexes` says whether a layer has an indexer of its own, for a file that does not.
fn glm(model_type: &str, keys: &Keys, indexes: impl Fn(usize) -> bool) -> Result<Adapter> {
    let stated = keys.by_layer("attention.indexer.types")?;
    let indexes = |layer: usize| stated.as_ref().map_or(indexes(layer), |own| own[layer] != 0);
    let types: Vec<_> =
        (0..keys.layers).map(|layer| if indexes(layer) { "full" } else { "shared" }).collect();
    let mut adapter = Adapter::new(model_type, keys, &[NAMES, MOE_NAMES, MLA_NAMES, KDA_NAMES])?;
    let sharing = (0..keys.layers).filter(|&layer| !indexes(layer));
    adapter.skipped.extend(sharing.map(|layer| format!("blk.{layer}.indexer")));
    Ok(adapter.with(mla(keys)?).with(moe(keys)?).with(json!({
        "index_n_heads": keys.size("attention.indexer.head_count")?,
        "index_head_dim": keys.size("attention.indexer.key_length")?,
        "index_topk": keys.size("attention.indexer.top_k")?,
        "indexer_types": types,
    })))
}

pub(super) fn glm_moe_dsa(keys: &Keys) -> Result<Adapter> {
    let shares = keys.get("context_length")? == SHARING_CONTEXT;
    glm("glm_moe_dsa", keys, |layer| !shares || layer < 2 || layer % 4 == 2)
}

pub(super) fn glm5_next(keys: &Keys) -> Result<Adapter> {
    let kind = |is_kda| if is_kda { "linear_attention" } else { "full_attention" };
    Ok(glm("glm5_next", keys, |_| true)?.with(streams_and_clamp(keys)?).with(json!({
        "layer_types": kda_layers(keys)?.into_iter().map(kind).collect::<Vec<_>>(),
        "linear_attn_config": kda(keys)?,
        "index_kpool": keys.size("attention.indexer.kpool")?,
        "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail")?,
    })))
}
