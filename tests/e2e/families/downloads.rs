//! The states in which real downloads arrive.

use std::fs;
use std::path::Path;

use coli_testkit::checkpoints::{Tensor, safetensors};
use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

/// Adds a shard with one tensor of one zero, and lists it in the index.
fn add_tensor(model: &Path, name: &str) {
    let bytes = safetensors(&[Tensor::new(name, "F32", &[1], vec![0; 4])]);
    fs::write(model.join("extra.safetensors"), bytes).unwrap();
    edit(&model.join("model.safetensors.index.json"), |index| {
        index["weight_map"][name] = "extra.safetensors".into();
    });
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = read_json(path);
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

#[test]
fn unused_parts_are_skipped_by_prefix_and_a_stray_scale_is_refused() {
    let cases = [
        ("deepseek-v4-flash", "mtp.2.markov_head.weight", "layers.0.attn.wo_b.scale2"),
        ("glm-5.3-flash", "model.visual.new.weight", "lm_head.weight_scale_inv"),
        ("inkling", "model.audio.new.weight", "model.llm.unembed.weight.scale"),
        ("kimi-k3", "vision_tower.new.weight", "language_model.lm_head.weight_scale"),
        ("qwen3.6", "mtp.layers.1.weight", "model.language_model.norm.bias"),
        ("qwen3.8-flash-next", "model.visual.new.weight", "lm_head.weight_scale"),
    ];
    for (name, unused, stray) in cases {
        let sandbox = Sandbox::new();
        let model = sandbox.copy(&[name], "model");
        add_tensor(&model, unused);
        sandbox.coli(["info", "model"]).succeeds();
        add_tensor(&model, stray);
        sandbox.coli(["info", "model"]).fails_with(&[stray, "is unknown"]);
    }
}

#[test]
fn kimi_runs_without_its_vision_shards_and_names_a_missing_text_shard() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["kimi-k3"], "model");
    let shard = |number: usize| format!("model-{number:05}-of-000012.safetensors");
    [11, 12].into_iter().for_each(|number| fs::remove_file(model.join(shard(number))).unwrap());
    assert!(bits(&sandbox.logits(&model, &[])) == bits(&sandbox.logits(&fixture("kimi-k3"), &[])));
    fs::remove_file(model.join(shard(4))).unwrap();
    sandbox.coli(["info", "model"]).fails_with(&[&shard(4)]);
}

#[test]
fn kimi_k3_1_is_refused_by_name() {
    let changes: [fn(&mut Value); 2] = [
        |config| config["model_type"] = "kimi_k31".into(),
        |config| config["text_config"]["dsa_config"] = json!({ "index_topk": 2048 }),
    ];
    for change in changes {
        let sandbox = Sandbox::new();
        edit(&sandbox.copy(&["kimi-k3"], "model").join("config.json"), change);
        sandbox.coli(["info", "model"]).fails_with(&["Kimi K3.1"]);
    }
}

#[test]
fn a_colibri_container_says_once_that_it_lacks_the_indexer_and_names_a_gap() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["glm-5.2-colibri-g64"], "model");
    let mut score = sandbox.score(&model, &model.join("tokens.json"));
    let log = score.args(["--quant", "int4"]).succeeds().stderr;
    assert_eq!(log.matches("lack the sparse-attention indexer").count(), 1, "{log}");
    fs::remove_file(model.join("out-00001.safetensors")).unwrap();
    sandbox.coli(["info", "model"]).fails_with(&["is missing", "out-00001.safetensors"]);
}

#[test]
fn the_n_gram_table_takes_no_ram() {
    let (sandbox, model) = (Sandbox::new(), fixture("qwen3.8-flash-next"));
    let mut config = read_json(&model.join("config.json"));
    let mut plan = |rows: u64| {
        config["text_config"]["ngram_vocab_size_base"] = rows.into();
        fs::write(sandbox.path("config.json"), config.to_string()).unwrap();
        sandbox.coli(["plan", "--json", "--ram", "0.001", "config.json"]).json()
    };
    let (small, large) = (plan(1000), plan(20_000_000));
    assert_eq!(small["ram"]["least"], large["ram"]["least"]);
    assert!(large["disk"]["model"].as_u64().unwrap() > 100_000_000);
}
