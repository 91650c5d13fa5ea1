//! YaRN, which people switch on in a Qwen's config for long contexts.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::configs::changed;
use super::largest_difference;
use crate::support::{Outcome, Sandbox, bits, fixture, read_f32, read_json};

/// A copy of a fixture, with these settings at `pointer` in its config.
fn scaled(sandbox: &Sandbox, name: &str, pointer: &str, scaling: Value) -> PathBuf {
    let model = sandbox.copy(&[name], "model");
    let mut config = read_json(&model.join("config.json"));
    config.pointer_mut(pointer).unwrap()["rope_scaling"] = scaling;
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    model
}

fn yarn(factor: f64, trained: u64) -> Value {
    json!({ "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained })
}

fn context(sandbox: &Sandbox, model: &Path) -> Value {
    sandbox.coli(["info", "--json"]).arg(model).json()["max_context"].take()
}

#[test]
fn qwen3_with_yarn_matches_the_reference() {
    let sandbox = Sandbox::new();
    let model = scaled(&sandbox, "qwen3-moe", "", yarn(4.0, 1024));
    let expected = read_f32(&fixture("qwen3-moe-yarn/logits.f32"));
    assert!(largest_difference(&sandbox.logits(&model, &["--exact"]), &expected) <= 2e-3);
}

#[test]
fn yarn_lengthens_the_context_and_a_factor_of_one_changes_nothing() {
    let (sandbox, name) = (Sandbox::new(), "qwen3.6");
    let plain = sandbox.logits(&fixture(name), &["--exact"]);
    let model = scaled(&sandbox, name, "/text_config", yarn(1.0, 64));
    assert!(largest_difference(&sandbox.logits(&model, &["--exact"]), &plain) <= 1e-4);
    let model = scaled(&sandbox, name, "/text_config", yarn(4.0, 262_144));
    assert!(bits(&sandbox.logits(&model, &["--exact"])) != bits(&plain));
    assert_eq!(context(&sandbox, &model), 1_048_576);
}

/// Without its indexer GLM-5.2 is DeepSeek V3, whose YaRN has a reference.
#[test]
fn glm_5_2_with_yarn_answers_as_deepseek_v3_does() {
    let mut scaling = yarn(8.0, 32);
    (scaling["mscale"], scaling["mscale_all_dim"]) = (0.7.into(), 1.0.into());
    let logits = |family: &str, scaling: &Value| {
        let sandbox = Sandbox::new();
        let changes =
            json!({ "model_type": family, "rope_scaling": scaling, "rms_norm_eps": 1e-6 });
        bits(
            &sandbox
                .logits(&changed(&sandbox, "glm-5.2-colibri-g64", &changes), &["--threads", "1"]),
        )
    };
    let stretched = logits("glm_moe_dsa", &scaling);
    assert!(
        stretched == logits("deepseek_v3", &scaling)
            && stretched != logits("glm_moe_dsa", &Value::Null)
    );
}

#[test]
fn other_scaling_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let model = scaled(&sandbox, "qwen3-moe", "", json!({ "type": "longrope", "factor": 4.0 }));
    sandbox.score(&model, &model.join("tokens.json")).fails_with(&["longrope", "yarn"]);
}
