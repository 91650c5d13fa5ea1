//! Files that are damaged, or that coli cannot run.

use std::fs;

use coli_engine::{Engine, Logits, Options, Weights};
use coli_gguf::Header;
use coli_testkit::gguf::Gguf;

use super::{GRANITE, chatty_granite, load};
use crate::support::{Outcome, Sandbox, fixture};

fn changed(change: impl FnOnce(&mut Gguf)) -> Vec<u8> {
    let mut file = load(GRANITE);
    change(&mut file);
    file.bytes()
}

fn with_key(key: &str, value: impl Into<serde_json::Value>) -> Vec<u8> {
    changed(|file| drop(file.keys.insert(key.into(), value.into())))
}

#[test]
fn each_fault_is_named_with_the_file_and_a_remedy() {
    let sound = fs::read(fixture(GRANITE)).unwrap();
    let cases: [(Vec<u8>, &[&str]); 14] = [
        (sound[..sound.len() - 100].to_vec(), &["truncated", "download it again"]),
        (sound[..500].to_vec(), &["truncated", "download it again"]),
        (b"<!DOCTYPE html><html>".to_vec(), &["HTML page", "download it again"]),
        ([&sound[..8], &[0xff; 8], &sound[16..]].concat(), &["absurd", "download it again"]),
        (changed(|file| file.tensors[0].bytes.clear()), &["overlaps", "download it again"]),
        (changed(|file| file.tensors[0].shape = vec![1 << 40; 2]), &["token_embd", "cannot be"]),
        (changed(|file| file.tensors[1].type_id = 139), &["ffn_gate_exps", "IQ4_K"]),
        (changed(|file| file.tensors[1].name = "blk.0.x".into()), &["ffn_gate_exps", "missing"]),
        (with_key("general.architecture", "dbrx"), &["\"dbrx\" is not supported", "nearest"]),
        (with_key("general.architecture", "clip"), &["vision or audio tower"]),
        (with_key("general.type", "adapter"), &["no model", "\"adapter\""]),
        (with_key("granitemoe.expert_count", 0), &["without experts"]),
        (with_key("granitemoe.expert_used_count", 9), &["the GGUF header", "9 of 8 experts"]),
        (with_key("prism.hadamard.block_size", 32), &["rotated", "another quant"]),
    ];
    let sandbox = Sandbox::new();
    for (bytes, phrases) in cases {
        sandbox.save("bad.gguf", &bytes);
        sandbox.coli(["info", "bad.gguf"]).fails_with(&[&["bad.gguf"], phrases].concat());
    }
    // This file has no tokenizer either, which is the lesser fault.
    sandbox.save("bad.gguf", &with_key("general.architecture", "dbrx"));
    sandbox.coli(["run", "bad.gguf", "hi"]).fails_with(&["\"dbrx\" is not supported"]);
    sandbox.coli(["serve", "bad.gguf", "--port", "0"]).fails_with(&["is not supported"]);
    sandbox.coli(["info", "absent.gguf"]).fails_with(&["there is no file", "coli list"]);
}

#[test]
fn a_missing_renamed_or_foreign_part_is_named() {
    let sandbox = Sandbox::new();
    let parts = chatty_granite().split("tiny", 11);
    let restore = || parts.iter().for_each(|(name, bytes)| drop(sandbox.save(name, bytes)));
    for missing in [&parts[0].0, &parts[2].0] {
        restore();
        fs::remove_file(sandbox.path(missing)).unwrap();
        sandbox.coli(["run", &parts[1].0, "hi"]).fails_with(&[missing, "download"]);
    }
    sandbox.save("renamed.gguf", &parts[0].1);
    sandbox.coli(["info", "renamed.gguf"]).fails_with(&["part 1 of 3", "-00001-of-00003.gguf"]);

    restore();
    sandbox.save(&parts[2].0, &chatty_granite().split("tiny", 12)[2].1);
    sandbox.coli(["info", &parts[0].0]).fails_with(&["different uploads"]);
}

#[test]
fn a_fuzzed_header_is_refused_or_runs() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("model.gguf");
    for name in [GRANITE, "gguf/deepseek-v4-flash.gguf", "gguf/glm-5.2.gguf"] {
        let (sound, header) =
            (fs::read(fixture(name)).unwrap(), Header::open(&fixture(name)).unwrap());
        let (header, data) = sound.split_at(header.data_start() as usize);
        coli_testkit::fuzz::run(30, [header], |header| {
            fs::write(&path, [header, data].concat()).unwrap();
            let options = Options { threads: Some(1), ram: Some(1 << 30), ..Options::default() };
            let engine = Weights::open(&path).and_then(|weights| Engine::open(weights, options));
            engine.is_ok_and(|it| it.extend(it.new_sequence(), &[1, 2], Logits::Last).is_ok())
        });
    }
}

/// A changed byte seldom leaves a header that parses, so the adapters get keys that are wrong.
#[test]
fn fuzzed_keys_are_refused_or_describe_a_model() {
    for entry in fs::read_dir(fixture("gguf")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "gguf") {
            let sound = Weights::open(&path).unwrap().dense.config().clone();
            coli_testkit::fuzz::run(40, [sound["gguf"]["keys"].to_string()], |keys| {
                let Ok(keys) = serde_json::from_slice(keys) else { return false };
                let mut config = sound.clone();
                config["gguf"]["keys"] = keys;
                coli_models::Blueprint::from_config(&config).is_ok()
            });
        }
    }
}
