//! A GGUF on this machine, under each of its names and in every command.

use std::fs;

use serde_json::json;

use super::{GRANITE, chatty_granite, experts_of, load};
use crate::cluster::harness::Lan;
use crate::families::largest_difference;
use crate::support::{Outcome, Sandbox, bits, fixture};
use crate::vision::mmproj;

#[test]
fn with_an_mmproj_file_beside_it_a_gguf_sees_as_its_source_does() {
    let (sandbox, name) = (Sandbox::new(), "qwen3.8-flash-next");
    let (source, images) = (sandbox.copy(&[name], "source"), fixture("qwen3.6-vision"));
    let settings = json!({
        "patch_size": 4, "min_pixels": 256, "max_pixels": 1024,
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    });
    fs::write(source.join("preprocessor_config.json"), settings.to_string()).unwrap();
    let mut file = load("gguf/qwen3.8-flash-next-merged.dense.gguf");
    file.tensors.extend(experts_of(name, false));
    let model = sandbox.save("own/model.gguf", &file.bytes());
    let tokens = sandbox.save("tokens.json", b"[5, 116, 119, 117, 9, 31, 7]");
    let score = |model| {
        let mut command = sandbox.score(model, &tokens);
        command.args(["--exact", "--image"]).arg(images.join("a.png"));
        command
    };
    score(&model).fails_with(&["no mmproj file beside"]);

    let mut tower = mmproj(name, "qwen3vl_merger");
    tower.keys.insert("clip.vision.image_min_pixels".into(), 256.into());
    tower.keys.insert("clip.vision.image_max_pixels".into(), 1024.into());
    sandbox.save("own/mmproj-F32.gguf", &tower.bytes());
    let [found, expected] = [&model, &source].map(|model| {
        score(model).succeeds();
        sandbox.written_logits()
    });
    assert!(found.len() > 7 * 120 && largest_difference(&found, &expected) <= 2e-3);
}

#[test]
fn any_part_of_a_split_set_or_its_folder_names_the_model() {
    let sandbox = Sandbox::new();
    let parts = load(GRANITE).split("set/Q4/tiny", 9);
    let paths: Vec<_> = parts.iter().map(|(name, bytes)| sandbox.save(name, bytes)).collect();
    sandbox.save("set/mmproj-F16.gguf", b"");
    sandbox.save("set/config.json", b"{}");
    for model in [&paths[0], &paths[2], &sandbox.path("set/Q4"), &sandbox.path("set")] {
        sandbox.assert_is_granite(model, &["--cap", "1"]);
    }
    sandbox.save("set/Q8/other.gguf", b"");
    sandbox.coli(["info", "set"]).fails_with(&["holds 2 GGUF models", "Q8/other.gguf"]);
}

#[test]
fn it_chats_as_the_publishers_folder_does_and_needs_no_other_file() {
    let sandbox = Sandbox::new();
    let expected = sandbox.answer(sandbox.copy(&["granitemoe", "tiny-chat"], "folder"), &[]);
    sandbox.save("tiny.gguf", &chatty_granite().bytes());
    assert_eq!(sandbox.answer("tiny.gguf", &[]), expected);

    sandbox.coli("convert --quant int8 --repo tiny.gguf --model out".split(' ')).succeeds();
    let quantised = sandbox.answer("tiny.gguf", &["--quant", "int8"]);
    fs::remove_file(sandbox.path("tiny.gguf")).unwrap();
    assert_eq!(sandbox.answer("out", &[]), quantised);
}

/// Any 20 bytes after a scale are a block of Q5_0, which is smaller than int8.
#[test]
fn a_conversion_keeps_the_blocks_that_it_would_not_shrink() {
    let (sandbox, mut file) = (Sandbox::new(), load(GRANITE));
    for tensor in file.tensors.iter_mut().filter(|tensor| tensor.type_id == 30) {
        let block = |weights: &[u8]| [&[0x00, 0x1c], &weights[..20]].concat();
        (tensor.type_id, tensor.bytes) = (6, tensor.bytes.chunks(64).flat_map(block).collect());
    }
    sandbox.save("q5.gguf", &file.bytes());
    sandbox.coli("convert --quant int8 --repo q5.gguf --model out".split(' ')).succeeds();
    let logits = |model, flags| bits(&sandbox.logits_on(model, "granitemoe", flags));
    let expected = logits("q5.gguf", &[]);
    assert!(logits("out", &[]) == expected && logits("q5.gguf", &["--quant", "int8"]) == expected);
}

#[test]
fn info_plan_and_doctor_describe_it() {
    let (sandbox, model) = (Sandbox::new(), fixture("gguf/deepseek-v4-flash.gguf"));
    let info = sandbox.coli(["info", "--json"]).arg(&model).json();
    assert_eq!(info["family"], "deepseek_v4");
    // Four layers have six experts of three matrices, in blocks of 17 bytes for 32 weights.
    assert_eq!(info["expert_bytes"], 4 * 6 * 3 * 64 * 160 / 32 * 17);
    let plan = sandbox.coli(["plan", "--json"]).arg(&model).json();
    assert_eq!(plan["disk"]["model"], model.metadata().unwrap().len());

    sandbox.save("tiny.gguf", &chatty_granite().bytes());
    let report = sandbox.coli(["doctor", "--deep", "--model", "tiny.gguf"]).succeeds().stdout;
    assert!(report.contains("granitemoe in tiny.gguf") && report.contains("it loads"), "{report}");
}

#[test]
fn a_mirror_may_hold_the_file_or_staged_experts() {
    let (sandbox, model) = (Sandbox::new(), fixture(GRANITE));
    let mirror = |action, folder| {
        let mut command = sandbox.coli(["mirror", action, "--json", "--reserve-gib", "0"]);
        command.args(["--mirror", folder, "--model"]).arg(&model).json()
    };
    sandbox.save("whole/granitemoe.gguf", &fs::read(&model).unwrap());
    mirror("stage", "staged");
    for folder in ["whole", "staged"] {
        assert_eq!(mirror("verify", folder)["experts"], 16);
        sandbox.assert_is_granite(&model, &["--cap", "0", "--mirror", folder]);
    }
}

#[test]
fn workers_get_experts_from_the_coordinator_or_from_some_of_the_parts() {
    let sandbox = Sandbox::new();
    let parts = load(GRANITE).split("tiny", 11);
    let folder = sandbox.copy(&["granitemoe"], "whole");
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    parts.iter().for_each(|(name, bytes)| drop(sandbox.save(&format!("whole/{name}"), bytes)));
    let part = sandbox.save(&format!("some/{}", parts[1].0), &parts[1].1);

    let lan = Lan::new(folder);
    let coordinator = lan.coordinator(2, &[]);
    let _bare = lan.start(&mut coordinator.worker("bare"));
    let _stocked = lan.start(coordinator.worker("stocked").arg("--model").arg(part));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}
