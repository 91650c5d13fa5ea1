//! `owner/name:QUANT`, and what is checked before a download.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use coli_checkpoint::Checkpoint;
use coli_gguf::mmproj_beside;
use coli_plan::Shape;
use coli_testkit::hub::{MODEL, MockHub};

use super::{GRANITE, chatty_granite, experts_of, load};
use crate::cluster::harness::Lan;
use crate::families::pull::{damage, online};
use crate::support::{Outcome, Sandbox, fixture};

pub const SPLIT: &str = "test/model:Q4_K_M";
pub const SINGLE: &str = "test/model:Q8_0";

/// The tiny Granite as a split set in a folder and as one file, and a model that cannot run.
pub fn hub() -> MockHub {
    let mut files = BTreeMap::from_iter(chatty_granite().split("Q4_K_M/tiny-Q4_K_M", 12));
    let mut other = load(GRANITE);
    other.keys["general.architecture"] = "gemma3".into();
    files.insert("tiny-Q8_0.gguf".into(), chatty_granite().bytes());
    files.insert("tiny-UD-Q4_K_M.gguf".into(), other.bytes());
    files.insert("mmproj-Q8_0.gguf".into(), vec![0; 100]);
    MockHub::start(files).unwrap()
}

/// The bytes of the files whose names start so.
fn size(hub: &MockHub, start: &str) -> usize {
    let state = hub.state();
    state.files.iter().filter(|(name, _)| name.starts_with(start)).map(|(_, it)| it.len()).sum()
}

/// What a header may cost beyond itself, as its length is not known ahead.
const HEADERS: usize = 3 * (16 << 10);

#[test]
fn a_tag_fetches_its_own_files_once() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    let pull = |id: &str| online(sandbox.coli(["pull", id]), &hub);
    pull("test/model:Q2_K").fails_with(&["no Q2_K", "Q4_K_M, Q8_0, UD-Q4_K_M"]);
    pull("test/model:UD-Q4_K_M").fails_with(&["\"gemma3\" is not supported"]);
    assert!(std::mem::take(&mut hub.state().weight_bytes) <= HEADERS);

    let first = PathBuf::from(pull("hf.co/test/model:q4_k_m").succeeds().stdout.trim());
    assert!(first.ends_with("Q4_K_M/tiny-Q4_K_M-00001-of-00003.gguf"));
    let fetched = hub.state().weight_bytes;
    assert!(fetched - size(&hub, "Q4_K_M/") <= HEADERS);
    for id in [SPLIT, MODEL] {
        sandbox.assert_is_granite(id, &[]);
    }
    sandbox.coli(["info", SINGLE]).fails_with(&["HF_HUB_OFFLINE"]);

    damage(&first.with_file_name("tiny-Q4_K_M-00003-of-00003.gguf"));
    let report = sandbox.coli(["doctor", "--deep", "--model", SPLIT]).exits_with(1).stdout;
    assert!(report.contains("`coli pull test/model:tiny-Q4_K_M@"), "{report}");
    pull(SPLIT).succeeds();
    sandbox.assert_is_granite(SPLIT, &[]);
}

#[test]
fn a_dense_only_coordinator_runs_with_a_worker_that_fetches_ranges() {
    let (hub, sandbox) = (hub(), Sandbox::new());
    let folder = sandbox.copy(&["granitemoe"], "whole");
    std::fs::remove_file(folder.join("model.safetensors")).unwrap();
    for (name, bytes) in chatty_granite().split("tiny", 12) {
        sandbox.save(&format!("whole/{name}"), &bytes);
    }
    let lan = Lan::new(folder);
    let dense = online(lan.coli(["pull", "--dense-only", SPLIT]), &hub).succeeds().stdout;
    let experts = 2 * 8 * 3 * 64 * 96 * 2;
    let fetched = std::mem::take(&mut hub.state().weight_bytes);
    assert!(fetched <= size(&hub, "Q4_K_M/") - experts + 2 * HEADERS, "{fetched}");
    let [dense, whole] = [Path::new(dense.trim()), &lan.model];
    coli_text::TextModel::open(dense).unwrap();
    let fingerprint = |path| Checkpoint::open(path).unwrap().fingerprint().unwrap();
    assert_eq!(fingerprint(dense), fingerprint(whole));

    let coordinator =
        lan.listen_with(Path::new(SPLIT), "127.0.0.1:0", &["--min-workers", "1"], &[]);
    let mut worker = online(coordinator.worker("w"), &hub);
    let _worker = lan.start(worker.args(["--model", SPLIT]).env("HF_HOME", sandbox.path("hub")));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    let fetched = hub.state().weight_bytes;
    assert!((experts..=experts + HEADERS).contains(&fetched), "{fetched}");
}

#[test]
fn a_model_that_fits_neither_the_ram_nor_the_disk_is_not_fetched() {
    let sandbox = Sandbox::new();
    let folder = MockHub::of_folder(&fixture("olmoe")).unwrap();
    for (hub, id) in [(hub(), SINGLE), (folder, MODEL)] {
        let mut score = sandbox.score(Path::new(id), &fixture("olmoe/tokens.json"));
        score.args(["--ram", "0.001"]);
        online(score, &hub).fails_with(&["would not run here", "--ram"]);
        assert!(hub.state().weight_bytes <= HEADERS);
    }
    let hub = hub();
    hub.state().claimed_sizes.insert("tiny-Q8_0.gguf".into(), 1 << 44);
    online(sandbox.coli(["run", SINGLE, "hi"]), &hub).fails_with(&["17.59 TB more", "HF_HOME"]);
    assert_eq!(hub.state().weight_bytes, 0);
}

#[test]
fn the_name_of_each_shape_stands_for_its_download() {
    let sandbox = Sandbox::new();
    for shape in Shape::all() {
        let id = if shape.download().contains('/') { shape.download() } else { "GLM-5.2-colibri" };
        sandbox.coli(["run", shape.name(), "hi"]).fails_with(&[id, "HF_HUB_OFFLINE"]);
    }
}

#[test]
fn a_download_a_conversion_and_a_quant_copy_each_have_the_tower() {
    const TOWER: &[u8] = b"Nothing reads a tower until there is an image.";
    let mut model = load("gguf/qwen3.6-fused.dense.gguf");
    model.tensors.extend(experts_of("qwen3.6", true));
    let files = BTreeMap::from([
        ("Q4_K_M/tiny-Q4_K_M.gguf".into(), model.bytes()),
        ("mmproj-BF16.gguf".into(), TOWER.into()),
        ("mmproj-F32.gguf".into(), vec![0; 8]),
    ]);
    let (sandbox, hub) = (Sandbox::new(), MockHub::start(files).unwrap());
    let run = |args: &[&str]| online(sandbox.coli(args), &hub).succeeds().stdout.trim().to_owned();
    let assert_has_tower = |model: &Path| {
        let tower = mmproj_beside(model).unwrap_or_else(|| panic!("{model:?} has no tower"));
        assert_eq!(std::fs::read(tower).unwrap(), TOWER);
    };

    run(&["convert", "--repo", SPLIT, "--model", "out"]);
    assert_has_tower(&sandbox.path("out"));
    assert_has_tower(run(&["pull", "--dense-only", SPLIT]).as_ref());
    let whole = PathBuf::from(run(&["pull", SPLIT]));
    assert_has_tower(&whole);
    sandbox.logits_on(SPLIT, "qwen3.6", &["--quant", "int8"]);
    let copy = sandbox.path("state/converted").read_dir().unwrap().next().unwrap().unwrap();
    assert_has_tower(&copy.path());

    let tower = mmproj_beside(&whole).unwrap();
    run(&["rm", "--yes", SPLIT, "out"]);
    assert!(!tower.exists() && !sandbox.path("out").exists());
}
