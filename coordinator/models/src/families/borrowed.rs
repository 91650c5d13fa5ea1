//! Refusing the settings that a fine-tune may borrow from another architecture. They change the
//! arithmetic and leave no trace in the tensors, so a family that never reads them would give
//! fluent, wrong text.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::config::{only, text_config};

const PLAIN: [&str; 4] = ["granitemoe", "mixtral", "olmoe", "qwen3_moe"];
const QWEN: [&str; 4] = ["qwen3_5_moe", "qwen3_next", "qwen4_exp", "qwen4_moe"];
/// DeepSeek V3, and the families that route as it does.
const V3_LIKE: [&str; 5] = ["deepseek_v3", "glm4_moe", "glm5_next", "glm_moe_dsa", "kimi_k2"];
const V4: [&str; 2] = ["deepseek_v4", "deepseek_v41"];

pub fn refuse(family: &str, config: &Value) -> Result<()> {
    let (json, is) = (text_config(config), |names: &[&str]| names.contains(&family));
    let by_softmax = is(&PLAIN) || is(&QWEN);
    let turns_all = is(&PLAIN) || is(&["deepseek_v3", "glm_moe_dsa", "gpt_oss", "kimi_k2"]);
    let lacks_window = is(&QWEN) || is(&V3_LIKE) || is(&["granitemoe", "kimi_k3", "olmoe"]);
    // Each row says whether the family takes the setting for granted.
    let granted = [
        (true, "is_causal", json!(true)),
        (true, "attn_logit_softcapping", Value::Null),
        (!is(&["gemma4"]), "final_logit_softcapping", Value::Null),
        (!is(&["olmoe"]), "clip_qkv", Value::Null),
        (!is(&V4) && !is(&["glm5_next", "gpt_oss"]), "swiglu_limit", Value::Null),
        (lacks_window && json["use_sliding_window"] != false, "sliding_window", Value::Null),
        (turns_all, "partial_rotary_factor", json!(1)),
        (is(&["qwen3_5_moe", "qwen3_next"]), "output_gate_type", json!("silu")),
        (by_softmax, "scoring_func", json!("softmax")),
        (by_softmax || is(&["minimax_m2"]), "routed_scaling_factor", json!(1)),
        (by_softmax || is(&V4) || is(&["minimax_m2"]), "n_group", json!(1)),
        (is(&V3_LIKE) || is(&V4), "topk_method", json!("noaux_tc")),
        (
            is(&["granitemoe", "minimax_m2", "mixtral", "qwen3_5_moe"]),
            "norm_topk_prob",
            json!(true),
        ),
        (is(&["kimi_k3"]) && json["num_expert_group"] != 1, "use_grouped_topk", json!(true)),
    ];
    for (_, key, value) in granted.iter().filter(|(applies, ..)| *applies) {
        for place in [json, &json["rope_parameters"], &json["rope_scaling"]] {
            only(place, key, value.clone())?;
        }
    }
    if is(&PLAIN) || is(&["deepseek_v3", "glm4_moe", "glm_moe_dsa", "kimi_k2", "minimax_m2"]) {
        let slides = is(&["mixtral"]) || json["use_sliding_window"] == true;
        ensure_alike_layers(json, slides && !json["sliding_window"].is_null())?;
    }
    let scales = |part: &Value| {
        let mut places = ["rope_scaling", "rope_parameters"].into_iter();
        places.any(|key| !part[key]["factor"].is_null())
    };
    ensure!(
        scales(json) || !scales(config),
        "config.json has its rope_scaling outside text_config, where it would do nothing; move it there"
    );
    let mut ropes = json["rope_parameters"].as_object().into_iter().flat_map(|all| all.values());
    ensure!(
        is(&["gemma4"]) || !ropes.any(Value::is_object),
        "config.json's rope_parameters differ by the type of layer, which this family does not support; give one set for all"
    );
    Ok(())
}

fn ensure_alike_layers(json: &Value, slides: bool) -> Result<()> {
    let own: &[_] = match slides {
        true => &["sliding_attention"],
        false => &["full_attention", "attention", "indexed_attention", "deepseek_sparse_attention"],
    };
    for kind in json["layer_types"].as_array().into_iter().flatten() {
        ensure!(
            own.iter().any(|own| kind == own),
            "config.json's layer_types has {kind}; in this family every layer is {:?}",
            own[0]
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarn_beside_the_text_config_is_refused_unless_it_is_in_there_too() {
        let yarn = json!({ "rope_type": "yarn", "factor": 4.0 });
        let mut config = json!({ "rope_scaling": yarn, "text_config": {} });
        assert!(refuse("qwen3_5_moe", &config).unwrap_err().to_string().contains("text_config"));
        config["text_config"]["rope_parameters"] = yarn;
        refuse("qwen3_5_moe", &config).unwrap();
    }
}
