//! Damaged models and odd input.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

fn shard(model: &Path, number: usize) -> PathBuf {
    model.join(format!("model-0000{number}-of-00003.safetensors"))
}

fn score(sandbox: &Sandbox, model: &Path) -> Command {
    sandbox.score(model, &model.join("tokens.json"))
}

fn with_config(sandbox: &Sandbox, key: &str, value: Value) -> Command {
    let model = sandbox.copy(&["olmoe"], "model");
    let mut config = read_json(&model.join("config.json"));
    config[key] = value;
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    score(sandbox, &model)
}

#[test]
fn every_bad_shard_is_listed() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["olmoe"], "model");
    let whole = fs::read(shard(&model, 1)).unwrap();
    fs::remove_file(shard(&model, 3)).unwrap();
    score(&sandbox, &model).fails_with(&["model-00003-of-00003", "download"]);

    fs::write(shard(&model, 1), &whole[..whole.len() - 1]).unwrap();
    let impostors: [(&[u8], _); 3] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (&[0x7f; 100], "absurd"),
    ];
    for (content, cause) in impostors {
        fs::write(shard(&model, 2), content).unwrap();
        score(&sandbox, &model).fails_with(&[
            "00001-of",
            "truncated",
            "00002-of",
            cause,
            "00003-of",
            "missing",
        ]);
    }
}

#[test]
fn an_index_that_names_none_of_the_files_is_passed_over() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["mixtral"], "model");
    let index = "model.safetensors.index.json";
    fs::copy(fixture("olmoe").join(index), model.join(index)).unwrap();
    assert!(score(&sandbox, &model).succeeds().stderr.contains("none of the shards"));
    assert!(bits(&sandbox.written_logits()) == bits(&sandbox.logits(&fixture("mixtral"), &[])));
    fs::remove_file(model.join("model.safetensors")).unwrap();
    score(&sandbox, &model).fails_with(&["model-00001-of-00003", "download"]);
}

#[test]
fn an_adapter_beside_the_weights_is_never_passed_over_in_silence() {
    for name in ["mixtral", "olmoe"] {
        let sandbox = Sandbox::new();
        let model = sandbox.copy(&[name], "model");
        fs::copy(shard(&fixture("olmoe"), 1), model.join("adapter_model.safetensors")).unwrap();
        assert!(score(&sandbox, &model).succeeds().stderr.contains("is not applied"));
        assert!(bits(&sandbox.written_logits()) == bits(&sandbox.logits(&fixture(name), &[])));
        fs::write(model.join("adapter_config.json"), r#"{"peft_type": "LORA"}"#).unwrap();
        score(&sandbox, &model).fails_with(&["adapter_model.safetensors", "LoRA", "merge"]);
    }
}

#[test]
fn an_unsupported_quantisation_is_named() {
    let sandbox = Sandbox::new();
    let header = br#"{"x.qweight": {"dtype": "I32", "shape": [1, 1], "data_offsets": [0, 4]}}"#;
    let packed = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat();
    let with_method = |block: Value| with_config(&sandbox, "quantization_config", block);
    // A re-upload in BF16 often keeps the config of the release that it was widened from.
    with_method(json!({ "quant_method": "awq" })).succeeds();
    for (block, name) in [
        (json!({ "quant_method": "awq" }), "\"awq\""),
        (json!({ "quant_method": "fp8" }), "weight_block_size"),
        (json!({ "quant_method": "compressed-tensors", "format": "pack-quantized" }), "pack-q"),
    ] {
        let mut command = with_method(block);
        fs::write(shard(&sandbox.path("model"), 2), &packed).unwrap();
        command.fails_with(&["quant_method", name, "BF16"]);
    }
}

#[test]
fn a_config_that_contradicts_the_weights_is_refused() {
    let sandbox = Sandbox::new();
    let cases = [
        ("hidden_size", json!(192), "config.json implies"),
        ("intermediate_size", json!(32), "experts.0.gate_proj"),
        ("num_hidden_layers", json!(3), "model.layers.2.self_attn.q_proj.weight is missing"),
        ("num_hidden_layers", json!(1), "is unknown"),
        ("model_type", json!("llama"), "\"llama\", an architecture that is not supported"),
        ("num_experts_per_tok", json!(9), "9 of 8 experts"),
        ("rope_scaling", json!({"rope_type": "spiral"}), "spiral"),
    ];
    for (key, value, cause) in cases {
        with_config(&sandbox, key, value).fails_with(&[cause]);
    }
}

#[test]
fn no_size_in_a_config_causes_a_panic() {
    let sandbox = Sandbox::new();
    let config = read_json(&fixture("olmoe/config.json"));
    let sizes = config
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| key.starts_with("num_") || key.ends_with("_size"));
    for key in sizes {
        for value in [json!(0), json!(-1), json!(65_536), json!(u64::MAX), json!("8")] {
            with_config(&sandbox, key, value).fails_with(&["config.json"]);
        }
    }
}

#[test]
fn a_nan_in_a_router_is_named() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["granitemoe"], "model");
    let mut bytes = fs::read(model.join("model.safetensors")).unwrap();
    let data_start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
    let router = "model.layers.1.block_sparse_moe.router.layer";
    let start = data_start
        + header[format!("{router}.weight")]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[start..start + 2].fill(0xff);
    fs::write(model.join("model.safetensors"), bytes).unwrap();
    score(&sandbox, &model).fails_with(&[router, "NaN"]);
}

#[test]
fn bad_tokens_are_refused() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    score(&sandbox, &model).args(["--ctx", "47"]).fails_with(&["48 tokens", "context of 47"]);
    for (ids, cause) in [
        ("[1, 120]", "vocabulary of 120"),
        ("[]", "no tokens"),
        ("[1, -2]", "ids.json"),
        ("1 2", "ids.json"),
    ] {
        fs::write(sandbox.path("ids.json"), ids).unwrap();
        sandbox.score(&model, &sandbox.path("ids.json")).fails_with(&[cause]);
    }
}

#[test]
fn usage_errors_exit_with_2() {
    let sandbox = Sandbox::new();
    sandbox.coli(["score"]).exits_with(2);
    for flag in ["--ram=-1", "--ram=NaN", "--threads=100000", "--quant=int5"] {
        score(&sandbox, &fixture("olmoe")).arg(flag).exits_with(2);
    }
}

#[test]
fn an_unknown_kernel_is_refused() {
    score(&Sandbox::new(), &fixture("olmoe"))
        .env("COLI_KERNEL", "mmx")
        .fails_with(&["mmx", "scalar"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_reported() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let mut command = sandbox.coli(["score", "--logits", "/dev/full", "--model"]);
    command
        .arg(&model)
        .arg("--tokens")
        .arg(model.join("tokens.json"))
        .fails_with(&["/dev/full", "free space"]);
}

#[cfg(unix)]
#[test]
fn ordinary_variety_changes_nothing() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let sandbox = Sandbox::new();
    let (blobs, model) = (sandbox.copy(&["olmoe"], "blobs"), sandbox.path("mon modèle préféré"));
    fs::create_dir(&model).unwrap();
    for file in fs::read_dir(&blobs).unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "json") {
            let text = serde_json::to_string_pretty(&read_json(&file)).unwrap();
            fs::write(&file, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
        }
        symlink(&file, model.join(file.file_name().unwrap())).unwrap();
    }
    fs::set_permissions(&model, fs::Permissions::from_mode(0o555)).unwrap();
    let logits = sandbox.logits(&model, &[]);
    fs::set_permissions(&model, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(bits(&logits) == bits(&sandbox.logits(&fixture("olmoe"), &[])));
    assert_eq!(fs::read_dir(&model).unwrap().count(), fs::read_dir(&blobs).unwrap().count());
}

#[test]
fn a_closed_stdout_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let sandbox = Sandbox::new();
    let finished = score(&sandbox, &fixture("olmoe")).stdout(Stdio::from(writer)).succeeds();
    assert!(!finished.stderr.contains("error"), "{}", finished.stderr);
}
