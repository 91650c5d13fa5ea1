//! gpt-oss, whose experts have biases: their way into records, and its dequantised re-uploads.

use std::fs;
use std::path::{Path, PathBuf};

use coli_checkpoint::Checkpoint;
use coli_testkit::checkpoints::{Tensor, safetensors};
use coli_testkit::hub::{MODEL, MockHub};
use serde_json::{Value, json};

use super::pull::online;
use super::{errors, largest_difference, median_error};
use crate::cluster::harness::Lan;
use crate::cluster::shares::pull_dense_only;
use crate::support::{Outcome, Sandbox, bits, fixture};

const NAME: &str = "gpt-oss";

/// The fixture as `transformers` saves it again: experts in BF16, which holds MXFP4 exactly, as
/// `[experts, inputs, outputs]`, and the config in the newer spelling.
fn dequantised(sandbox: &Sandbox) -> PathBuf {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let source = Checkpoint::open(&fixture(NAME)).unwrap();
    let read = |name: &str| source.read(source.require(name).unwrap().extent).unwrap();
    let mut tensors = Vec::new();
    for (name, tensor) in source.tensors().filter(|(name, _)| !name.ends_with("_scales")) {
        let Some(matrix) = name.strip_suffix("_blocks") else {
            tensors.push(Tensor::new(name, "BF16", &tensor.shape, read(name)));
            continue;
        };
        let (codes, scales) = (read(name), read(&format!("{matrix}_scales")));
        let (count, rows, cols) = (tensor.shape[0], tensor.shape[1], 32 * tensor.shape[2]);
        let value = |place: usize| {
            let at = (place / (rows * cols) * rows + place % rows) * cols + place / rows % cols;
            let code = codes[at / 2] >> (4 * (at % 2)) & 15;
            let size = E2M1[usize::from(code % 8)] * 2_f32.powi(i32::from(scales[at / 32]) - 127);
            ((if code < 8 { size } else { -size }.to_bits() >> 16) as u16).to_le_bytes()
        };
        let bytes = (0..count * rows * cols).flat_map(value).collect();
        tensors.push(Tensor::new(matrix, "BF16", &[count, cols, rows], bytes));
    }
    let mut config = source.config().clone();
    config["rope_parameters"] = config["rope_scaling"].take();
    config["rope_parameters"]["rope_theta"] = config["rope_theta"].take();
    config["quantization_config"] = Value::Null;
    config["swiglu_alpha"] = json!(1.702);
    let model = sandbox.copy(&[], "bf16");
    fs::write(model.join("model.safetensors"), safetensors(&tensors)).unwrap();
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    model
}

fn logits(sandbox: &Sandbox, model: &Path, flags: &[&str]) -> Vec<f32> {
    let mut score = sandbox.score(model, &fixture(NAME).join("tokens.json"));
    score.args(["--threads", "1"]).args(flags).succeeds();
    sandbox.written_logits()
}

fn convert(sandbox: &Sandbox, source: &Path, quant: &str) -> PathBuf {
    sandbox.coli(["convert", "--quant", quant, "--model", quant, "--repo"]).arg(source).succeeds();
    sandbox.path(quant)
}

#[test]
fn a_dequantised_upload_matches_the_reference_and_converts() {
    let sandbox = Sandbox::new();
    let model = dequantised(&sandbox);
    let exact = logits(&sandbox, &model, &["--exact", "--cap", "2"]);
    let worst = errors(NAME, &exact, largest_difference).pop().unwrap();
    assert!(worst <= 2e-3, "off by {worst}");
    let int8 = logits(&sandbox, &convert(&sandbox, &model, "int8"), &["--exact"]);
    assert!(median_error(NAME, &int8) < 0.05);
}

#[test]
fn records_keep_the_biases_through_two_conversions() {
    let sandbox = Sandbox::new();
    let int8 = convert(&sandbox, &fixture(NAME), "int8");
    // `--quant` leaves the experts in the publisher's files.
    let in_place = logits(&sandbox, &fixture(NAME), &["--quant", "int8"]);
    assert!(bits(&logits(&sandbox, &int8, &[])) == bits(&in_place));
    let int4 = convert(&sandbox, &int8, "int4");
    let [first, second] = [int8, int4].map(|it| fs::read(it.join("experts-002.safetensors")));
    assert!(first.unwrap() == second.unwrap());
}

#[test]
fn a_dense_only_pull_leaves_the_biases_to_a_worker_that_fetches_them_from_the_hub() {
    let lan = Lan::new(fixture(NAME));
    let (hub, dense) = pull_dense_only(&lan);
    let partial = Checkpoint::open(&dense).unwrap();
    for (name, tensor) in partial.tensors() {
        assert_eq!(partial.holds(tensor.extent), !name.contains(".experts."), "{name}");
    }
    let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &["--min-workers", "1"], &[]);
    let mut worker = coordinator.worker("worker");
    worker.args(["--model", MODEL]).env("HF_ENDPOINT", hub.endpoint());
    let _worker = lan.start(worker.env_remove("HF_HUB_OFFLINE"));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}

/// Its three shards count from 0, so the last two have the names of a whole set of two.
#[test]
fn a_download_that_lacks_its_first_shard_is_completed() {
    let (sandbox, hub) = (Sandbox::new(), MockHub::of_folder(&fixture(NAME)).unwrap());
    let pulled = online(sandbox.coli(["pull", MODEL]), &hub).succeeds().stdout;
    let folder = Path::new(pulled.trim());
    // Older versions of the Python client keep no file list.
    fs::remove_dir_all(folder.join("../../trees")).unwrap();
    fs::write(folder.join("tokenizer.json"), "{}").unwrap();
    fs::remove_file(folder.join("model-00000-of-00002.safetensors")).unwrap();
    online(sandbox.score(Path::new(MODEL), &fixture(NAME).join("tokens.json")), &hub).succeeds();
}

#[test]
fn info_accounts_for_every_byte() {
    let info = Sandbox::new().coli(["info", "--json"]).arg(fixture(NAME)).json();
    let bytes = |key: &str| info[key].as_u64().unwrap();
    assert_eq!(bytes("dense_bytes") + bytes("expert_bytes"), bytes("tensor_bytes"));
    assert_eq!(info["expert_formats"]["bf16"], 4 * 8 * (320 + 96) * 2);
}
