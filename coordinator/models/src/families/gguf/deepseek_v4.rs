//! DeepSeek V4.

use anyhow::Result;
use serde_json::json;

use super::{Adapter, scoring, streams_and_clamp};
use crate::gguf::{Keys, NameTable};

const NAMES: NameTable = &[
    ("embed", "token_embd"),
    ("head", "output"),
    ("hc_head_fn", "output_hc_fn"),
    ("hc_head_base", "output_hc_base"),
    ("hc_head_scale", "output_hc_scale"),
    ("attn.wq_a", "attn_q_a"),
    ("attn.q_norm", "attn_q_a_norm"),
    ("attn.wq_b", "attn_q_b"),
    ("attn.wkv", "attn_kv"),
    ("attn.kv_norm", "attn_kv_a_norm"),
    ("attn.wo_a", "attn_output_a"),
    ("attn.wo_b", "attn_output_b"),
    ("attn.attn_sink", "attn_sinks"),
    ("attn.compressor.wkv", "attn_compressor_kv"),
    ("attn.compressor.wgate", "attn_compressor_gate"),
    ("attn.compressor.ape", "attn_compressor_ape"),
    ("attn.compressor.norm", "attn_compressor_norm"),
    ("attn.indexer.wq_b", "indexer.attn_q_b"),
    ("attn.indexer.weights_proj", "indexer.proj"),
    ("attn.indexer.compressor.wkv", "indexer_compressor_kv"),
    ("attn.indexer.compressor.wgate", "indexer_compressor_gate"),
    ("attn.indexer.compressor.ape", "indexer_compressor_ape"),
    ("attn.indexer.compressor.norm", "indexer_compressor_norm"),
    ("ffn.gate", "ffn_gate_inp"),
    ("ffn.gate", "exp_probs_b"),
    ("ffn.gate.tid2eid", "ffn_gate_tid2eid"),
    ("ffn.shared_experts.w1", "ffn_gate_shexp"),
    ("ffn.shared_experts.w3", "ffn_up_shexp"),
    ("ffn.shared_experts.w2", "ffn_down_shexp"),
];

pub(super) fn adapt(keys: &Keys) -> Result<Adapter> {
    Ok(Adapter::new("deepseek_v4", keys, &[NAMES])?.with(streams_and_clamp(keys)?).with(json!({
        "num_key_value_heads": keys.get("attention.head_count_kv")?,
        "head_dim": keys.size("attention.key_length")?,
        "qk_rope_head_dim": keys.size("rope.dimension_count")?,
        "q_lora_rank": keys.size("attention.q_lora_rank")?,
        "o_groups": keys.size("attention.output_group_count")?,
        "o_lora_rank": keys.size("attention.output_lora_rank")?,
        "sliding_window": keys.size("attention.sliding_window")?,
        "compress_ratios": keys.by_layer("attention.compress_ratios")?,
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base")?,
        "index_n_heads": keys.size("attention.indexer.head_count")?,
        "index_head_dim": keys.size("attention.indexer.key_length")?,
        "index_topk": keys.size("attention.indexer.top_k")?,
        "n_routed_experts": keys.size("expert_count")?,
        "n_shared_experts": keys.get("expert_shared_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "num_hash_layers": keys.size("hash_layer_count")?,
        "scoring_func": scoring(keys)?,
        "norm_topk_prob": keys.get("expert_weights_norm")?,
        "routed_scaling_factor": keys.get_or("expert_weights_scale", 1)?,
    })))
}
