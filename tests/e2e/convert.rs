//! Converting models to containers.

mod identity;
mod tower;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use coli_testkit::hub::{Fault, MODEL, MockHub};
use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox, bits, fixture, read_f32, read_json};

const JOURNAL: &str = "coli-unfinished.jsonl";

fn convert(sandbox: &Sandbox, source: &Path, out: &str) -> Command {
    let mut command = sandbox.coli(["convert", "--model", out, "--repo"]);
    command.arg(source);
    command
}

fn online(sandbox: &Sandbox, hub: &MockHub, args: &[&str]) -> Command {
    let mut command = sandbox.coli(args);
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", hub.endpoint());
    command
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
        .collect()
}

fn weight_bytes(folder: &Path) -> usize {
    contents(folder)
        .iter()
        .filter(|(name, _)| name.ends_with(".safetensors"))
        .map(|(_, bytes)| bytes.len())
        .sum()
}

/// The exact logits of `model` for the tokens of the fixture that it was made from.
fn logits(sandbox: &Sandbox, model: &Path, made_from: &str, flags: &[&str]) -> Vec<f32> {
    sandbox
        .score(model, &fixture(made_from).join("tokens.json"))
        .arg("--exact")
        .args(flags)
        .succeeds();
    sandbox.written_logits()
}

/// The median error of the logits, as a share of the reference's own median size.
fn relative_error(logits: &[f32], made_from: &str) -> f32 {
    let median = |mut values: Vec<f32>| {
        values.sort_by(f32::total_cmp);
        values[values.len() / 2]
    };
    let reference = read_f32(&fixture(made_from).join("logits.f32"));
    assert_eq!(logits.len(), reference.len());
    let errors = logits.iter().zip(&reference).map(|(found, expected)| (found - expected).abs());
    median(errors.collect()) / median(reference.iter().map(|value| value.abs()).collect())
}

/// Rounding moves a weight by about 0.5% in int8 and 9% in int4, and some twenty matrices lie in a
/// row. A misplaced byte gives an error of 1.4.
const INT8_ERROR: f32 = 0.05;
const INT4_ERROR: f32 = 0.5;

#[test]
fn containers_stay_close_to_the_reference_and_equal_quant() {
    for name in ["granitemoe", "olmoe"] {
        let sandbox = Sandbox::new();
        for (quant, bound) in [("int8", INT8_ERROR), ("int4", INT4_ERROR)] {
            convert(&sandbox, &fixture(name), quant).args(["--quant", quant]).succeeds();
            let converted = logits(&sandbox, &sandbox.path(quant), name, &[]);
            let error = relative_error(&converted, name);
            assert!(error > 0.0 && error < bound, "{name} in {quant}: {error}");
            assert_eq!(
                bits(&converted),
                bits(&logits(&sandbox, &fixture(name), name, &["--quant", quant]))
            );
        }
    }
}

#[test]
fn glm_keeps_its_indexer_and_an_int8_draft_layer() {
    let sandbox = Sandbox::new();
    convert(&sandbox, &fixture("glm-5.2-fp8"), "out").succeeds();
    let manifest = read_json(&sandbox.path("out/coli.json"));
    let draft =
        read_json(&fixture("glm-5.2-fp8/config.json"))["num_hidden_layers"].as_u64().unwrap();
    let codes = |format: &Value| format["integer"]["codes"].clone();
    let of_experts = |layer: u64| codes(&manifest["experts"][layer.to_string()]["formats"][0]);
    assert_eq!([of_experts(draft - 1), of_experts(draft)], ["int4", "int8"]);
    let matrix = |layer, name| &manifest["matrices"][format!("model.layers.{layer}.{name}.weight")];
    assert_eq!(codes(&matrix(draft, "self_attn.o_proj")["format"]), "int8");
    assert!(matrix(0, "self_attn.indexer.wk").is_object());
}

#[test]
fn quant_leaves_four_bit_experts_in_the_source_and_convert_copies_them_exactly() {
    let (sandbox, model) = (Sandbox::new(), fixture("kimi-k3"));
    fs::write(sandbox.path("ids.json"), "[5, 9, 2, 40, 7]").unwrap();
    let logits = |model: &Path, flags: &[&str]| {
        sandbox.score(model, Path::new("ids.json")).args(flags).succeeds();
        bits(&sandbox.written_logits())
    };
    let quantised = logits(&model, &["--quant", "int4"]);
    let container = fs::read_dir(sandbox.path("state/converted")).unwrap().next().unwrap().unwrap();
    assert!(contents(&container.path()).keys().all(|name| !name.starts_with("experts")));
    assert!(quantised != logits(&model, &[]));
    convert(&sandbox, &model, "out").succeeds();
    assert!(quantised == logits(&sandbox.path("out"), &[]));
}

#[test]
fn quant_converts_once_and_leaves_a_container_as_it_is() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let log = |model: &Path| {
        sandbox
            .score(model, &fixture("olmoe/tokens.json"))
            .args(["--quant", "int4"])
            .succeeds()
            .stderr
    };
    assert!(log(&model).contains(sandbox.path("state").join("converted").to_str().unwrap()));
    assert!(!log(&model).contains("converting"));
    convert(&sandbox, &model, "out").succeeds();
    assert!(log(&sandbox.path("out")).contains("would shrink nothing"));
}

#[test]
fn an_int8_container_can_be_rounded_further() {
    let sandbox = Sandbox::new();
    convert(&sandbox, &fixture("olmoe"), "int8").args(["--quant", "int8"]).succeeds();
    convert(&sandbox, Path::new("int8"), "int4").succeeds();
    let error = relative_error(&logits(&sandbox, &sandbox.path("int4"), "olmoe", &[]), "olmoe");
    assert!(error < INT4_ERROR, "{error}");
}

#[test]
fn records_are_aligned_and_the_bytes_do_not_depend_on_the_threads() {
    let sandbox = Sandbox::new();
    for threads in ["1", "5"] {
        convert(&sandbox, &fixture("granitemoe"), threads)
            .env("RAYON_NUM_THREADS", threads)
            .succeeds();
    }
    let files = contents(&sandbox.path("1"));
    assert!(files == contents(&sandbox.path("5")));
    let bytes = &files["experts-000.safetensors"];
    let data_start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
    let record = header["experts.0"]["shape"][1].as_u64().unwrap() as usize;
    assert_eq!((data_start % 4096, record % 4096), (0, 0));
}

#[test]
fn a_container_of_version_1_still_runs() {
    let sandbox = Sandbox::new();
    let error = relative_error(
        &logits(&sandbox, &fixture("container-v1"), "granitemoe", &[]),
        "granitemoe",
    );
    assert!(error < INT4_ERROR, "{error}");
    let newer = sandbox.copy(&["container-v1"], "newer");
    fs::write(newer.join("coli.json"), json!({ "coli_container": 2 }).to_string()).unwrap();
    sandbox.coli(["info", "newer"]).fails_with(&["version 2", "upgrade coli"]);
}

#[test]
fn converting_again_repairs_damage_and_nothing_else() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    convert(&sandbox, &model, "out").succeeds();
    let (out, sound) = (sandbox.path("out"), contents(&sandbox.path("out")));
    let mut damaged = sound["experts-001.safetensors"].clone();
    damaged[5000] ^= 1;
    fs::write(out.join("experts-001.safetensors"), damaged).unwrap();
    sandbox.score(&out, &model.join("tokens.json")).fails_with(&["checksum"]);
    fs::remove_file(out.join("experts-000.safetensors")).unwrap();
    convert(&sandbox, &model, "out").succeeds();
    assert!(contents(&out) == sound);
}

#[test]
fn a_folder_that_is_not_this_conversions_own_is_left_untouched() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["olmoe"], "my model é");
    convert(&sandbox, &model, "out").env("COLI_MODEL", &model).succeeds();
    let before = [contents(&model), contents(&sandbox.path("out"))];
    convert(&sandbox, &model, "my model é").fails_with(&["did not write", "new or empty folder"]);
    convert(&sandbox, &model, "out")
        .args(["--quant", "int8"])
        .fails_with(&["this model converted to int4"]);
    convert(&sandbox, &fixture("granitemoe"), "out").fails_with(&["another model"]);
    convert(&sandbox, Path::new("out"), "out").fails_with(&["another model"]);
    convert(&sandbox, &model, "out/config.json").fails_with(&["cannot create"]);
    sandbox.coli(["convert"]).env("COLI_MODEL", &model).exits_with(2);
    assert!([contents(&model), contents(&sandbox.path("out"))] == before);
}

#[test]
fn a_hub_model_converts_shard_by_shard_and_resumes_after_a_kill() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let hub = MockHub::of_folder(&model).unwrap();
    let from_hub = || online(&sandbox, &hub, &["convert", "--repo", MODEL, "--model", "out"]);
    // Each of the three shards has two reads of its header. The last download stalls.
    let faults = vec![Fault::None; 3 * 2 + 2].into_iter().chain([Fault::Stall(1000)]);
    hub.state().faults.extend(faults);
    let mut child = from_hub().stderr(Stdio::null()).spawn().unwrap();
    let journal = sandbox.path("out").join(JOURNAL);
    while !hub.state().faults.is_empty()
        || fs::read_to_string(&journal).unwrap_or_default().lines().count() < 3
    {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    sandbox.coli(["info", "out"]).fails_with(&["unfinished", "resume"]);

    // A kill can also tear the journal's last line.
    fs::write(&journal, fs::read_to_string(&journal).unwrap() + "[\"experts.1").unwrap();
    hub.state().weight_bytes = 0;
    from_hub().succeeds();
    assert!(hub.state().weight_bytes < weight_bytes(&model) * 2 / 3);
    assert!(!sandbox.path("hub").exists());
    convert(&sandbox, &model, "direct").succeeds();
    assert!(contents(&sandbox.path("out")) == contents(&sandbox.path("direct")));
}

#[test]
fn two_conversions_into_one_folder_take_turns() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    std::thread::scope(|scope| {
        for out in ["shared", "shared", "alone"] {
            scope.spawn(|| convert(&sandbox, &model, out).succeeds());
        }
    });
    assert!(contents(&sandbox.path("shared")) == contents(&sandbox.path("alone")));
}

#[test]
fn a_mistyped_folder_is_called_a_folder() {
    let sandbox = Sandbox::new();
    sandbox.copy(&["olmoe"], "models/olmoe");
    sandbox.coli(["info", "./models/olmo"]).fails_with(&[
        "no folder",
        &format!("there is ./models{}olmoe", std::path::MAIN_SEPARATOR),
    ]);
    sandbox.coli(["info", "models/olmo"]).fails_with(&[
        "no folder",
        &format!("models{}olmoe", std::path::MAIN_SEPARATOR),
        "HF_HUB_OFFLINE",
    ]);
    sandbox.coli(["info", "models/olmoe/config.json"]).fails_with(&["is a file"]);
}
