//! Gemma 4 as a newer `transformers` exports its text part, and its relatives that are refused.

use std::fs;

use coli_checkpoint::Checkpoint;
use coli_testkit::checkpoints::{Tensor, safetensors};
use serde_json::json;

use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

#[test]
fn a_text_only_export_with_a_config_for_each_layer_gives_the_same_logits() {
    let (sandbox, whole) = (Sandbox::new(), fixture("gemma-4"));
    let source = Checkpoint::open(&whole).unwrap();
    let text = source.tensors().filter(|(name, _)| !name.contains("vision")).map(|(name, own)| {
        let bytes = source.read(own.extent).unwrap();
        Tensor::new(name.replace("language_model.", ""), "BF16", &own.shape, bytes)
    });
    let mut config = source.config()["text_config"].clone();
    config.as_object_mut().unwrap().retain(|key, _| !key.contains("global"));
    config["per_layer_config"] = json!({ "02": { "head_dim": 64, "num_key_value_heads": 1 } });
    let export = sandbox.copy(&[], "export");
    fs::write(export.join("model.safetensors"), safetensors(&Vec::from_iter(text))).unwrap();
    fs::write(export.join("config.json"), config.to_string()).unwrap();
    sandbox.score(&export, &whole.join("tokens.json")).succeeds();
    assert!(bits(&sandbox.written_logits()) == bits(&sandbox.logits(&whole, &[])));
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let yarn = json!({ "rope_type": "yarn", "rope_theta": 1e4, "factor": 4 });
    let settings = json!({
        "enable_moe_block": false, "hidden_activation": "gelu", "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 1, "use_bidirectional_attention": "all", "rope_scaling": yarn,
        "rope_parameters": { "full_attention": yarn }, "final_logit_softcapping": 0,
        "per_layer_config": { "0": { "sliding_window": 4 } }, "layer_types": ["chunked_attention"],
    });
    let sandbox = Sandbox::new();
    let path = sandbox.copy(&["gemma-4"], "model").join("config.json");
    let published = read_json(&path);
    for (key, value) in settings.as_object().unwrap() {
        let mut config = published.clone();
        config["text_config"][key] = value.clone();
        fs::write(&path, config.to_string()).unwrap();
        sandbox.coli(["info", "model"]).fails_with(&[key]);
    }
}
