//! Configs as other versions of `transformers` save them, and settings that are not implemented.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::pinned::is_pinned;
use crate::support::{Outcome, Sandbox, fixture, read_json};

/// Each fixture's config as `transformers` saves it.
pub fn resaved() -> Value {
    read_json(&fixture("resaved-configs.json"))
}

/// A copy of a fixture whose text config has `changes`, and lacks the keys among them that are null.
pub fn changed(sandbox: &Sandbox, name: &str, changes: &Value) -> PathBuf {
    let model = sandbox.copy(&[name], "model");
    let mut config = read_json(&model.join("config.json"));
    let text = if config["text_config"].is_object() { "/text_config" } else { "" };
    let fields = config.pointer_mut(text).unwrap().as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    model
}

#[test]
fn a_config_that_transformers_saved_gives_the_same_logits() {
    for (name, config) in resaved().as_object().unwrap() {
        let sandbox = Sandbox::new();
        let model = sandbox.copy(&[name], "model");
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        assert!(is_pinned(name, &sandbox.logits(&model, &["--threads", "1"])), "{name}");
    }
}

#[test]
fn newer_spellings_and_omitted_defaults_give_the_same_logits() {
    let rope = |theta: f64, share: f64| json!({ "rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share });
    let yarn = json!({
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 256,
    });
    let linear = "linear_attention";
    let cases = json!({
        "deepseek-v3": {
            "rope_parameters": yarn, "rope_scaling": null, "rope_interleave": true, "head_dim": 16,
            "rms_norm_eps": null, "num_nextn_predict_layers": null, "num_mtp_layers": 1,
        },
        "glm-4.5": {
            "rope_parameters": rope(1e6, 0.5), "partial_rotary_factor": null,
            "first_k_dense_replace": null, "rms_norm_eps": null,
        },
        "glm-5.3-flash": {
            "linear_attn_config": null, "linear_num_heads": 3, "linear_head_dim": 32,
            "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0, "hidden_act": "swish",
        },
        "minimax-m2": { "rope_parameters": rope(5e6, 0.5), "rotary_dim": null },
        "qwen3-next": {
            "rope_parameters": rope(1e7, 0.25), "full_attention_interval": null,
            "layer_types": [linear, linear, linear, "full_attention"],
        },
    });
    for (name, mut changes) in cases.as_object().unwrap().clone() {
        changes["rope_theta"] = Value::Null;
        let sandbox = Sandbox::new();
        let model = changed(&sandbox, &name, &changes);
        assert!(is_pinned(&name, &sandbox.logits(&model, &["--threads", "1"])), "{name}");
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let cases = json!({
        "deepseek-v3": {
            "attention_bias": true, "moe_layer_freq": 2, "q_lora_rank": null,
            "rope_interleave": false, "scoring_func": "softmax", "topk_method": "greedy",
        },
        "deepseek-v4-flash": { "n_group": 2, "mlp_layer_types": ["moe", "hash_moe", "moe", "moe"] },
        "deepseek-v4.1-flash": {
            "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 4], "candidate_topk_blocks": 3,
            "candidate_source_layer_id": 3, "engram_num_embeddings": [384, 553], "engram_pad_token_id": 304,
        },
        "glm-4.5": { "hidden_act": "gelu", "partial_rotary_factor": 2, "swiglu_limit": 7 },
        "glm-5.2": { "topk_method": "greedy", "sliding_window": 16 },
        "granitemoe": { "norm_topk_prob": false, "final_logit_softcapping": 30, "is_causal": false },
        "mixtral": { "clip_qkv": 8, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5 },
        "olmoe": {
            "partial_rotary_factor": 0.5, "layer_types": ["full_attention", "sliding_attention"],
            "rope_parameters": { "full_attention": { "rope_theta": 5e5 } },
        },
        "qwen3.6": { "output_gate_type": "sigmoid", "attn_logit_softcapping": 50 },
        "mimo-v2": { "attention_projection_layout": "split", "swa_head_dim": 64 },
        "minimax-m2": {
            "attn_type_list": [1, 0, 1], "qk_norm_type": "per_head", "scoring_func": "softmax",
            "shared_intermediate_size": 64, "sliding_window": 16, "use_qk_norm": false,
            "use_routing_bias": false,
        },
        "qwen3-next": { "decoder_sparse_step": 2, "mlp_only_layers": [0] },
    });
    for (name, settings) in cases.as_object().unwrap() {
        for (key, value) in settings.as_object().unwrap() {
            let sandbox = Sandbox::new();
            changed(&sandbox, name, &json!({ key: value }));
            sandbox.coli(["info", "model"]).fails_with(&[key]);
        }
    }
}

#[test]
fn an_unknown_type_is_named_with_the_nearest_supported_one_first() {
    for (unknown, nearest) in [("deepseek_v32", "deepseek_v3"), ("glm4_moe_lite", "glm4_moe")] {
        let sandbox = Sandbox::new();
        changed(&sandbox, "kimi-k2", &json!({ "model_type": unknown }));
        let advice = format!("the nearest supported ones are {nearest}, ");
        sandbox.coli(["info", "model"]).fails_with(&[unknown, &advice]);
    }
}
