//! GLM weights without their indexer, as colibri's containers are.

use std::fs;
use std::process::Command;

use coli_checkpoint::Checkpoint;
use coli_kernels::format::Dtype;
use coli_testkit::checkpoints::{Tensor, safetensors};
use coli_testkit::hub::{MODEL, MockHub};

use super::pull::{damage, online};
use crate::support::{Outcome, Sandbox, bits, fixture};

/// Writes the folder `bare`: the fixture without its indexer, and with its vectors widened to F32
/// as colibri does. These fixtures' indexers pick 16 of the 48 tokens that are scored.
fn strip_indexer(sandbox: &Sandbox, name: &str, change: impl Fn(&mut Tensor)) {
    let release = Checkpoint::open(&fixture(name)).unwrap();
    let kept = release.tensors().filter(|(name, _)| !name.contains(".indexer."));
    let copy = |(name, tensor): (&str, &coli_checkpoint::Tensor)| {
        let bytes = release.read(tensor.extent).unwrap();
        let widened = || bytes.chunks(2).flat_map(|pair| [0, 0, pair[0], pair[1]]).collect();
        let (dtype, bytes) = match tensor.dtype {
            Dtype::Bf16 if tensor.shape.len() == 1 => ("F32", widened()),
            Dtype::Bf16 => ("BF16", bytes),
            Dtype::E4m3 => ("F8_E4M3", bytes),
            _ => ("F32", bytes),
        };
        let mut tensor = Tensor::new(name, dtype, &tensor.shape, bytes);
        change(&mut tensor);
        tensor
    };
    let bare = sandbox.path("bare");
    fs::create_dir(&bare).unwrap();
    let tensors: Vec<_> = kept.map(copy).collect();
    fs::write(bare.join("out-00000.safetensors"), safetensors(&tensors)).unwrap();
    for file in ["config.json", "tokens.json"] {
        fs::copy(fixture(name).join(file), bare.join(file)).unwrap();
    }
}

fn score(sandbox: &Sandbox, hub: &MockHub, flags: &[&str]) -> Command {
    let bare = sandbox.path("bare");
    let mut command = online(sandbox.score(&bare, &bare.join("tokens.json")), hub);
    command.args(flags);
    command
}

#[test]
fn the_indexer_is_fetched_once_and_gives_the_releases_logits() {
    for name in ["glm-5.2", "glm-5.2-fp8"] {
        let (sandbox, hub) = (Sandbox::new(), MockHub::of_folder(&fixture(name)).unwrap());
        strip_indexer(&sandbox, name, |_| {});
        let expected = bits(&sandbox.logits(&fixture(name), &[]));
        let gives_them = |flags: &[&str]| {
            assert!(score(&sandbox, &hub, flags).json()["stats"]["lossy_past"].is_null());
            assert!(bits(&sandbox.written_logits()) == expected, "{name} {flags:?}");
            std::mem::take(&mut hub.state().weight_bytes)
        };
        // The fixtures' weights take over 2 MB.
        assert!((1..500_000).contains(&gives_them(&["--indexer-from", MODEL])));
        assert_eq!(gives_them(&[]), 0);

        let stored = fs::read_dir(sandbox.path("state/indexers")).unwrap();
        let mut stored = stored.map(|entry| entry.unwrap().path());
        damage(&stored.find(|path| path.extension().unwrap() == "safetensors").unwrap());
        assert!(gives_them(&["--indexer-from", MODEL]) > 0);
        let quantised = score(&sandbox, &hub, &["--quant", "int8"]).json();
        assert!(quantised["stats"]["lossy_past"].is_null());
    }
}

#[test]
fn the_indexer_of_another_model_is_refused() {
    let (sandbox, hub) = (Sandbox::new(), MockHub::of_folder(&fixture("glm-5.2")).unwrap());
    let tuned = "model.layers.3.self_attn.q_a_layernorm.weight";
    strip_indexer(&sandbox, "glm-5.2", |tensor| tensor.bytes[2] ^= u8::from(tensor.name == tuned));
    score(&sandbox, &hub, &["--indexer-from", MODEL]).fails_with(&["another model", tuned]);
    assert!(!sandbox.path("state/indexers").exists());
}

#[test]
fn without_the_indexer_the_context_ends_at_its_budget_and_a_longer_one_is_lossy() {
    let (sandbox, hub) = (Sandbox::new(), MockHub::of_folder(&fixture("glm-5.2")).unwrap());
    strip_indexer(&sandbox, "glm-5.2", |_| {});
    score(&sandbox, &hub, &["--window", "48"]).fails_with(&["context ends at 16", "--ctx"]);
    let lossy_past = |flags| score(&sandbox, &hub, flags).json()["stats"]["lossy_past"].as_u64();
    assert_eq!(lossy_past(&["--window", "16"]), None);
    assert_eq!(lossy_past(&["--ctx", "48"]), Some(16));
    assert_eq!(hub.state().requests, 0);
}
