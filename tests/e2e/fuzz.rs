//! Damaged model files, taken as far as a forward pass: each gives an error or logits.

use std::fs;
use std::path::Path;

use anyhow::Result;
use coli_engine::{Engine, Logits, Options, Weights};

use crate::support::Sandbox;

fn run(folder: &Path) -> Result<()> {
    let options = Options { threads: Some(1), ram: Some(1 << 30), ..Options::default() };
    let engine = Engine::open(Weights::open(folder)?, options)?;
    engine.extend(engine.new_sequence(), &[1, 2], Logits::Last).map(drop)
}

#[test]
fn a_fuzzed_manifest_or_index_is_refused_or_runs() {
    for (fixture, name) in
        [("container-v1", "coli.json"), ("olmoe", "model.safetensors.index.json")]
    {
        let sandbox = Sandbox::new();
        let model = sandbox.copy(&[fixture], "model");
        let file = model.join(name);
        coli_testkit::fuzz::run(50, [fs::read(&file).unwrap()], |text| {
            fs::write(&file, text).unwrap();
            run(&model).is_ok()
        });
    }
}

#[test]
fn a_fuzzed_safetensors_header_is_refused_or_runs() {
    for (fixture, name) in [
        ("container-v1", "dense.safetensors"),
        ("container-v1", "experts-000.safetensors"),
        ("glm-5.2-colibri-g64", "out-00002.safetensors"),
        ("deepseek-v4-flash", "model-00002-of-00004.safetensors"),
    ] {
        let sandbox = Sandbox::new();
        let model = sandbox.copy(&[fixture], "model");
        let file = model.join(name);
        let sound = fs::read(&file).unwrap();
        let (length, rest) = sound.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        coli_testkit::fuzz::run(25, [header], |header| {
            fs::write(&file, [&(header.len() as u64).to_le_bytes(), header, data].concat())
                .unwrap();
            run(&model).is_ok()
        });
    }
}
