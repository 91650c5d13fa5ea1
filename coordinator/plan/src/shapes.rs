//! The sizes and formats of well-known models, for planning and timing without their weights.

use std::str::FromStr;

use anyhow::{Result, ensure};
use coli_kernels::format::{BlockScale, Encoding};
use coli_models::model::{Blueprint, MatrixPlan, Role};
use serde_json::{Value, json};

/// Enough for one period of every family's pattern of layers.
const SAMPLE_LAYERS: usize = 4;
/// More than any family routes a token to, and far more than a processor's caches hold.
const SAMPLE_EXPERTS: usize = 32;

/// A well-known model, whole or cut down to a few layers.
#[derive(Clone, Copy)]
pub struct Shape {
    known: &'static Known,
    size: Size,
}

#[derive(Clone, Copy, PartialEq)]
struct Size {
    layers: usize,
    experts: usize,
    /// A sample leaves out the leading dense layers, which are too few to matter in the whole.
    whole: bool,
}

struct Known {
    name: &'static str,
    /// The download whose formats it has.
    download: &'static str,
    layers: usize,
    experts: usize,
    config: fn(Size) -> Value,
    expert_encoding: Encoding,
    dense_encoding: fn(&MatrixPlan) -> Encoding,
}

const COLIBRI_INT4: Encoding = Encoding::Colibri { bits: 4, group: 64 };

const KNOWN: &[Known] = &[
    Known {
        name: "glm-5.2",
        download: "colibri's int4 container with groups of 64",
        layers: 78,
        experts: 256,
        config: glm_5_2,
        expert_encoding: COLIBRI_INT4,
        dense_encoding: |plan| match plan.role {
            Role::Wide => Encoding::F32,
            _ if !plan.slice.tensor.contains("layers.") => Encoding::Colibri { bits: 8, group: 0 },
            _ => COLIBRI_INT4,
        },
    },
    Known {
        name: "kimi-k3",
        download: "moonshotai/Kimi-K3",
        layers: 93,
        experts: 896,
        config: kimi_k3,
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "olmoe",
        download: "allenai/OLMoE-1B-7B-0125-Instruct",
        layers: 16,
        experts: 64,
        config: olmoe,
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3.6",
        download: "Qwen/Qwen3.6-35B-A3B",
        layers: 40,
        experts: 256,
        config: qwen_3_6,
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3.8-flash-next",
        download: "Qwen/Qwen3.8-Flash-Next-FP8",
        layers: 48,
        experts: 512,
        config: qwen_3_8,
        expert_encoding: Encoding::Fp8(BlockScale::Bf16),
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "deepseek-v4-flash",
        download: "deepseek-ai/DeepSeek-V4-Flash-0731",
        layers: 43,
        experts: 256,
        config: deepseek_v4,
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |plan| {
            fp8_if(names(plan, &[".wq_", "attn.wkv", ".wo_", "shared_experts"]), BlockScale::E8m0)
        },
    },
    Known {
        name: "glm-5.3-flash",
        download: "zai-org/GLM-5.3-Flash",
        layers: 45,
        experts: 288,
        config: glm_5_3,
        expert_encoding: Encoding::Fp8(BlockScale::F32),
        dense_encoding: |plan| {
            let mlp = names(plan, &["mlp."]) && names(plan, &["_proj"]);
            let latent = names(plan, &["q_a_proj", "q_b_proj", "kv_a_proj"]);
            // The output of latent attention, which is twice as wide as that of KDA.
            let output = names(plan, &["o_proj"]) && plan.slice.cols() == 16384;
            fp8_if(mlp || latent || output, BlockScale::F32)
        },
    },
    Known {
        name: "inkling",
        download: "thinkingmachines/Inkling-NVFP4",
        layers: 66,
        experts: 256,
        config: inkling,
        expert_encoding: Encoding::Nvfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
];

fn names(plan: &MatrixPlan, parts: &[&str]) -> bool {
    parts.iter().any(|part| plan.slice.tensor.contains(part))
}

fn fp8_if(is_fp8: bool, scale: BlockScale) -> Encoding {
    if is_fp8 { Encoding::Fp8(scale) } else { Encoding::Bf16 }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::all().find(|shape| shape.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!(
                "use one of {}",
                Self::all().map(|shape| shape.name()).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl Shape {
    /// Each at its full size.
    pub fn all() -> impl Iterator<Item = Self> {
        KNOWN.iter().map(|known| Self {
            known,
            size: Size { layers: known.layers, experts: known.experts, whole: true },
        })
    }

    pub fn name(&self) -> &'static str {
        self.known.name
    }

    /// The download whose formats this shape has.
    pub fn download(&self) -> &'static str {
        self.known.download
    }

    /// A few layers at the true widths, with few experts unless told otherwise.
    pub fn sample(self, layers: Option<usize>, experts: Option<usize>) -> Result<Self> {
        let Known { name, layers: most_layers, experts: most_experts, .. } = *self.known;
        let (layers, experts) =
            (layers.unwrap_or(SAMPLE_LAYERS), experts.unwrap_or(SAMPLE_EXPERTS));
        let least = self.blueprint()?.dimensions.experts_per_token;
        ensure!(
            (1..=most_layers).contains(&layers),
            "--shape-layers of {name} must be 1 to {most_layers}"
        );
        ensure!(
            (least..=most_experts).contains(&experts),
            "--shape-experts of {name} must be {least} to {most_experts}"
        );
        Ok(Self { size: Size { layers, experts, whole: layers == most_layers }, ..self })
    }

    /// The name, with the size if it is not the model's own.
    pub fn label(&self) -> String {
        let Size { layers, experts, whole } = self.size;
        match whole && experts == self.known.experts {
            true => self.name().to_owned(),
            false => format!("{}-{layers}x{experts}", self.name()),
        }
    }

    pub fn config(&self) -> Value {
        (self.known.config)(self.size)
    }

    pub fn blueprint(&self) -> Result<Blueprint> {
        Ok(self.with_formats(Blueprint::from_config(&self.config())?))
    }

    /// Gives a blueprint that was made from a config alone the formats of this shape's download.
    pub(super) fn with_formats(&self, mut blueprint: Blueprint) -> Blueprint {
        for plan in &mut blueprint.matrices {
            plan.encoding = (self.known.dense_encoding)(plan);
        }
        for layer in &mut blueprint.catalog.layers {
            layer.encodings = [self.known.expert_encoding; 3];
        }
        blueprint
    }
}

impl Size {
    fn leading(self, in_whole: usize) -> usize {
        if self.whole { in_whole } else { 0 }
    }

    fn each<T>(self, kind: impl Fn(usize) -> T) -> Vec<T> {
        (0..self.layers).map(kind).collect()
    }

    fn those(self, chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.layers).filter(|&layer| chosen(layer)).collect()
    }

    /// Three recurrent layers, then one of attention.
    fn hybrid(self, attention: &str) -> Vec<&str> {
        self.each(|layer| if layer % 4 == 3 { attention } else { "linear_attention" })
    }

    fn mlp_types(self, dense: usize) -> Vec<&'static str> {
        self.each(|layer| if layer < dense { "dense" } else { "sparse" })
    }
}

/// One object of all the fields; `json!` cannot take many at once.
fn merged<const N: usize>(parts: [Value; N]) -> Value {
    parts.into_iter().filter_map(|part| part.as_object().cloned()).flatten().collect()
}

fn glm(size: Size) -> Value {
    json!({
        "num_hidden_layers": size.layers, "vocab_size": 154880, "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "tie_word_embeddings": false,
        "num_attention_heads": 64, "num_key_value_heads": 64, "kv_lora_rank": 512, "v_head_dim": 256,
        "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
        "first_k_dense_replace": size.leading(3), "mlp_layer_types": size.mlp_types(size.leading(3)),
        "intermediate_size": 12288, "moe_intermediate_size": 2048, "n_routed_experts": size.experts,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
        "scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 2.5,
    })
}

fn glm_5_2(size: Size) -> Value {
    let first = size.leading(2);
    let indexers =
        size.each(|layer| if layer < first || layer % 4 == first { "full" } else { "shared" });
    let own = json!({
        "model_type": "glm_moe_dsa", "hidden_size": 6144, "q_lora_rank": 2048,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "indexer_types": indexers,
        "rope_interleave": true, "indexer_rope_interleave": true,
        "rope_parameters": { "rope_theta": 8e6, "rope_type": "default" },
    });
    merged([own, glm(size)])
}

fn glm_5_3(size: Size) -> Value {
    let own = json!({
        "hidden_size": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0,
        "mla_use_nope": true, "layer_types": size.hybrid("deepseek_sparse_attention"),
        "indexer_types": size.each(|_| "full"), "index_kpool": 4, "index_kpool_compress": true,
        "index_kpool_always_select_tail": true, "swiglu_limit": 10.0,
        "mhc": true, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
        "linear_attn_config": {
            "num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0,
            "kda_layers": size.those(|layer| layer % 4 != 3),
            "full_attn_layers": size.those(|layer| layer % 4 == 3),
        },
    });
    json!({ "model_type": "glm5_next", "text_config": merged([own, glm(size)]) })
}

fn kimi_k3(size: Size) -> Value {
    // These lists count from 1, and the whole model ends with two layers of attention.
    let (full, kda): (Vec<_>, Vec<_>) =
        (1..=size.layers).partition(|layer| layer % 4 == 0 || *layer == 93);
    let attention = json!({
        "num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "mla_use_nope": true, "mla_use_output_gate": true, "attn_res_block_size": 12,
        "linear_attn_config": {
            "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0,
            "use_full_rank_gate": true, "full_attn_layers": full, "kda_layers": kda,
        },
    });
    let rest = json!({
        "model_type": "kimi_linear", "hidden_size": 7168, "num_hidden_layers": size.layers,
        "vocab_size": 163840, "max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-5,
        "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
        "first_k_dense_replace": size.leading(1), "intermediate_size": 33792,
        "num_experts": size.experts, "num_experts_per_token": 16, "num_shared_experts": 2,
        "routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072, "latent_moe_use_norm": true,
        "moe_router_activation_func": "sigmoid", "moe_renormalize": true, "routed_scaling_factor": 1.0,
        "num_expert_group": 1, "topk_group": 1, "tie_word_embeddings": false,
    });
    json!({ "model_type": "kimi_k3", "text_config": merged([rest, attention]) })
}

fn olmoe(size: Size) -> Value {
    json!({
        "model_type": "olmoe", "hidden_size": 2048, "num_hidden_layers": size.layers,
        "vocab_size": 50304, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
        "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 1024,
        "num_experts": size.experts, "num_experts_per_tok": 8, "norm_topk_prob": false,
    })
}

fn qwen(size: Size) -> Value {
    json!({
        "num_hidden_layers": size.layers, "vocab_size": 248320, "max_position_embeddings": 1 << 18,
        "eos_token_id": 248044, "rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": false,
        "layer_types": size.hybrid("full_attention"), "num_key_value_heads": 2, "head_dim": 256,
        "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "num_experts": size.experts, "partial_rotary_factor": 0.25,
        "rope_parameters": { "rope_theta": 1e7, "rope_type": "default", "partial_rotary_factor": 0.25 },
    })
}

fn qwen_3_6(size: Size) -> Value {
    let own = json!({
        "hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32,
        "attn_output_gate": true, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    });
    json!({ "model_type": "qwen3_5_moe", "text_config": merged([own, qwen(size)]) })
}

/// A sample has no n-gram table: it takes 51 GB, of which a token reads 2.5 kB.
fn qwen_3_8(size: Size) -> Value {
    let own = json!({
        "hidden_size": 2560, "num_attention_heads": 24, "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid", "num_experts_per_tok": 10, "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640, "hc_count": 4, "hc_lowrank": 320,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "indexer_head_dim": 128,
        "indexer_kv_heads": 1, "indexer_n_heads": 4,
        "ple_layer_ids": size.those(|layer| size.whole && layer == 2), "ple_embed_dim": 2560,
        "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "split_ngram_parts": 128,
        "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128,
    });
    json!({ "model_type": "qwen4_exp", "text_config": merged([own, qwen(size)]) })
}

fn deepseek_v4(size: Size) -> Value {
    let ratios = size.each(|layer| if layer < size.leading(2) { 0 } else { [4, 128][layer % 2] });
    let attention = json!({
        "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64,
        "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "sliding_window": 128,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "compress_ratios": ratios,
        "rope_theta": 1e4, "compress_rope_theta": 16e4,
        "rope_scaling": {
            "type": "yarn", "factor": 16, "original_max_position_embeddings": 1 << 16,
            "beta_fast": 32, "beta_slow": 1,
        },
    });
    let rest = json!({
        "model_type": "deepseek_v4", "hidden_size": 4096, "num_hidden_layers": size.layers,
        "vocab_size": 129280, "max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-6,
        "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "num_hash_layers": size.leading(3),
        "n_routed_experts": size.experts, "n_shared_experts": 1, "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048, "swiglu_limit": 10.0, "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": true, "routed_scaling_factor": 1.5,
    });
    merged([rest, attention])
}

fn inkling(size: Size) -> Value {
    let attention = json!({
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
        "swa_num_attention_heads": 64, "swa_num_key_value_heads": 16, "swa_head_dim": 128,
        "local_layer_ids": size.those(|layer| layer % 6 != 5), "sliding_window_size": 512,
        "d_rel": 16, "rel_extent": 1024, "log_scaling_n_floor": 128000, "log_scaling_alpha": 0.1,
        "use_sconv": true, "sconv_kernel_size": 4,
    });
    let rest = json!({
        "hidden_size": 6144, "num_hidden_layers": size.layers, "model_max_length": 1 << 20,
        "vocab_size": 201024, "unpadded_vocab_size": 200058, "rms_norm_eps": 1e-6,
        "use_embed_norm": true, "logits_mup_width_multiplier": 24.0,
        "dense_mlp_idx": size.leading(2), "dense_intermediate_size": 24576, "intermediate_size": 3072,
        "n_routed_experts": size.experts, "n_shared_experts": 2, "num_experts_per_tok": 6,
        "shared_expert_sink": true, "route_scale": 8.0, "gate_activation": "sigmoid",
        "use_gate_bias": true, "norm_after_topk": true, "use_global_scale": true,
    });
    json!({ "model_type": "inkling_mm_model", "text_config": merged([rest, attention]) })
}
