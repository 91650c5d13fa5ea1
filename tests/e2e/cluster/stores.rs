//! Stores, mirrors and heat that are old, full or another model's.
//!
//! `fixtures/experts-v1` holds what release 0.1.0 stored for the `olmoe` fixture, under the names
//! that it chose.

use std::fs;
use std::path::{Path, PathBuf};

use coli_checkpoint::Checkpoint;

use super::harness::{Lan, eventually};
use super::shares::pull_dense_only;
use crate::streaming::files_under;
use crate::support::{Outcome, bits, fixture};

const EXPERTS: usize = 16;
/// The records in the sample worker's store, and in the sample mirror.
const STORED: usize = 2;

/// Copies a sample folder into the sandbox, and returns its files there.
fn restore(lan: &Lan, name: &str) -> Vec<PathBuf> {
    let samples = fixture("experts-v1");
    let copy = |file: PathBuf| {
        let copy = lan.sandbox.path("").join(file.strip_prefix(&samples).unwrap());
        coli_host::write_atomic(&copy, &fs::read(file).unwrap()).unwrap();
        copy
    };
    files_under(&samples.join(name)).into_iter().map(copy).collect()
}

/// A copy of `olmoe` with another weight in the expert of `record`, where no sample falls.
fn fine_tune(lan: &Lan, record: &Path) -> PathBuf {
    let folder = lan.sandbox.copy(&["olmoe"], "tuned");
    let name: Vec<_> = record.file_name().unwrap().to_str().unwrap().split('-').collect();
    let tensor = format!("model.layers.{}.mlp.experts.{}.up_proj.weight", name[0], name[1]);
    let base = Checkpoint::open(&fixture("olmoe")).unwrap();
    let extent = base.tensor(&tensor).unwrap().extent;
    let file = folder.join(&base.files()[extent.file].name);
    let mut bytes = fs::read(&file).unwrap();
    bytes[extent.offset as usize + 1025] ^= 0x80;
    fs::write(file, bytes).unwrap();
    let sampled = |model: &Checkpoint| model.sampled_fingerprint().unwrap();
    assert_eq!(sampled(&Checkpoint::open(&folder).unwrap()), sampled(&base));
    assert!(bits(&lan.sandbox.logits(&folder, &[])) != bits(&lan.sandbox.logits(&lan.model, &[])));
    folder
}

/// Runs one answer through the store `worker`, and returns the worker's log.
fn answer(lan: &Lan, flags: &[&str]) -> String {
    let coordinator = lan.coordinator(1, &[]);
    let worker = lan.start(coordinator.worker("worker").args(flags));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    worker.log()
}

#[test]
fn a_version_1_store_is_adopted_without_fetching_it_again() {
    let lan = Lan::new(fixture("olmoe"));
    restore(&lan, "worker");
    let (before, identity) = (lan.records("worker"), lan.sandbox.path("worker/worker"));
    let id = fs::read(&identity).unwrap();
    let log = answer(&lan, &[]);
    assert!(log.contains(&format!("checked {STORED} and fetched {}", EXPERTS - STORED)), "{log}");
    let after = lan.records("worker");
    assert!(after.len() == EXPERTS && before.iter().all(|old| !after.contains(old)));
    assert_eq!(fs::read(identity).unwrap(), id);
}

#[test]
fn a_version_1_store_is_checked_against_the_hub_if_the_coordinator_has_no_experts() {
    let lan = Lan::new(fixture("olmoe"));
    restore(&lan, "worker");
    let (hub, dense) = pull_dense_only(&lan);
    let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &["--min-workers", "1"], &[]);
    let mut worker = coordinator.worker("worker");
    worker.args(["--model", coli_testkit::hub::MODEL]).env("HF_ENDPOINT", hub.endpoint());
    let worker = lan.start(worker.env_remove("HF_HUB_OFFLINE"));
    coordinator.gives_the_same_logits();
    worker.logs(&format!("checked {STORED} and"));
    assert_eq!(lan.records("worker").len(), EXPERTS);
}

#[test]
fn a_fine_tune_gets_no_expert_of_its_base_from_a_store_or_a_copy() {
    let mut lan = Lan::new(fixture("olmoe"));
    restore(&lan, "worker");
    let changed = lan.records("worker").remove(0);
    lan.model = fine_tune(&lan, &changed);
    let log = answer(&lan, &[]);
    assert!(log.contains(&format!("checked {} and", STORED - 1)) && changed.exists(), "{log}");

    let coordinator = lan.coordinator(1, &[]);
    coordinator
        .worker("copy")
        .arg("--model")
        .arg(fixture("olmoe"))
        .fails_with(&["different model"]);
}

#[test]
fn a_version_1_mirror_serves_its_own_model_and_no_fine_tune() {
    let lan = Lan::new(fixture("olmoe"));
    restore(&lan, "mirror");
    let before = lan.records("mirror");
    let tuned = fine_tune(&lan, &before[0]);
    let verify = |model: &Path| {
        let mut command = lan.coli(["mirror", "verify", "--json", "--mirror", "mirror", "--model"]);
        command.arg(model);
        command
    };
    let logits = |model: &Path, flags: &[&str]| bits(&lan.sandbox.logits(model, flags));
    let mirrored = ["--mirror", "mirror", "--cap", "0", "--chunk", "1"];
    assert!(logits(&tuned, &mirrored) == logits(&tuned, &[]));
    verify(&tuned).fails_with(&["holds nothing"]);
    assert_eq!(lan.records("mirror"), before);

    assert!(logits(&lan.model, &mirrored) == logits(&lan.model, &[]));
    assert_eq!(verify(&lan.model).json()["experts"], STORED);
}

#[test]
fn version_1_heat_is_carried_on() {
    let lan = Lan::new(fixture("olmoe"));
    let old = restore(&lan, "state").remove(0);
    lan.sandbox.logits(&lan.model, &[]);
    let counts = |file: &Path| {
        let bytes = fs::read(file).unwrap();
        let words = bytes[16..bytes.len() - 8].as_chunks().0.iter();
        words.copied().map(f32::from_le_bytes).collect::<Vec<_>>()
    };
    let is_new = |file: &PathBuf| *file != old && file.extension() == old.extension();
    let new = files_under(old.parent().unwrap()).into_iter().find(is_new).unwrap();
    // The sample is of one run over the same tokens.
    let doubled: Vec<f32> = counts(&old).iter().map(|count| 2.0 * count).collect();
    assert!(counts(&new) == doubled && doubled.iter().any(|&count| count > 0.0));
}

#[test]
fn an_old_model_makes_way_only_as_far_as_the_new_share_needs() {
    let mut lan = Lan::new(fixture("olmoe"));
    answer(&lan, &[]);
    let old = lan.records("worker");
    let (old_bytes, new_bytes) = (old[0].metadata().unwrap().len(), 3 * 96 * 64 * 2);
    lan.model = fixture("granitemoe");
    let room = (EXPERTS as u64 * new_bytes + 3 * old_bytes + 100) as f64 / 1e9;
    answer(&lan, &["--store-gb", &room.to_string()]);
    assert_eq!(old.iter().filter(|record| record.exists()).count(), 3);
    assert_eq!(lan.records("worker").len(), EXPERTS + 3);
}

#[test]
fn a_worker_without_room_is_not_ready_and_says_why() {
    let lan = Lan::default();
    let coordinator = lan.coordinator(1, &[]);
    let _worker = lan.start(coordinator.worker("full").args(["--store-gb", "0.00001"]));
    coordinator.process.logs("full (joined, 0 experts: the store has no room");
    let _other = lan.start(&mut coordinator.worker("roomy"));
    let line = coordinator.process.logs("cluster ready");
    assert!(line.contains("full (joined") && line.contains("roomy (ready, 16"), "{line}");
}

#[test]
fn a_worker_that_holds_its_share_needs_to_write_nothing() {
    let lan = Lan::default();
    answer(&lan, &[]);
    // The one file that a start writes now fails, as it does on a full drive.
    fs::create_dir_all(lan.sandbox.path("worker/probe/occupied")).unwrap();
    assert!(!answer(&lan, &[]).contains("fetched"));
}

#[test]
fn weights_that_change_under_the_coordinator_never_reach_a_store() {
    let mut lan = Lan::new(fixture("olmoe"));
    let tuned = fine_tune(&lan, Path::new("0-0-.record"));
    lan.model = lan.sandbox.copy(&["olmoe"], "model");
    let coordinator = lan.coordinator(1, &[]);
    for file in files_under(&tuned) {
        fs::rename(&file, lan.model.join(file.file_name().unwrap())).unwrap();
    }
    let _worker = lan.start(&mut coordinator.worker("worker"));
    eventually("the change", || (coordinator.status()["missing_experts"] != 0).then_some(()));
    let is_tuned =
        |record: &PathBuf| record.file_name().unwrap().to_str().unwrap().starts_with("0-0-");
    assert!(!lan.records("worker").iter().any(is_tuned));
}
