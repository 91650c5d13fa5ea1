//! Where workers get their experts, and what they keep.

use std::fs;
use std::path::PathBuf;

use coli_testkit::hub::{MODEL, MockHub};

use super::harness::{Lan, TRANSPORTS};
use crate::support::{Outcome, fixture};

const EXPERTS: usize = 16;
const EXPERT_BYTES: usize = 3 * 96 * 64 * 2;

/// A hub that serves the model, and the folder of a download from it that has no experts.
pub fn pull_dense_only(lan: &Lan) -> (MockHub, PathBuf) {
    let hub = MockHub::of_folder(&lan.model).unwrap();
    let mut pull = lan.coli(["pull", "--dense-only", "--model", MODEL]);
    let folder =
        pull.env("HF_ENDPOINT", hub.endpoint()).env_remove("HF_HUB_OFFLINE").succeeds().stdout;
    (hub, folder.trim_end().into())
}

/// One answer from a fresh coordinator and two fresh processes on the stores `grpc` and `quic`.
/// Returns the workers' logs.
fn answer_with_two_workers(lan: &Lan) -> String {
    let coordinator = lan.coordinator(2, &[]);
    // Neither has room for all, so each gets a share however slow it seemed when it joined.
    let flags = |name| ["--transport", name, "--store-gb", "0.0004"];
    let workers = TRANSPORTS.map(|name| lan.start(coordinator.worker(name).args(flags(name))));
    coordinator.gives_the_same_logits();
    workers.map(|worker| worker.log()).concat()
}

#[test]
fn a_worker_fetches_only_its_share_and_resumes_it() {
    let lan = Lan::default();
    answer_with_two_workers(&lan);
    let shares = TRANSPORTS.map(|name| lan.records(name));
    assert!(shares.iter().all(|share| !share.is_empty()));
    assert_eq!(shares.concat().len(), EXPERTS);

    let written = |path: &PathBuf| fs::metadata(path).unwrap().modified().unwrap();
    let (lost, kept) = (shares.concat()[0].clone(), shares.concat().split_off(1));
    let before: Vec<_> = kept.iter().map(written).collect();
    fs::remove_file(&lost).unwrap();
    answer_with_two_workers(&lan);
    assert_eq!(kept.iter().map(written).collect::<Vec<_>>(), before);
    let mut names: Vec<_> = TRANSPORTS.iter().flat_map(|name| lan.records(name)).collect();
    names.retain(|path| path.file_name() == lost.file_name());
    assert_eq!(names.len(), 1);
}

#[test]
fn a_corrupt_record_is_fetched_again_even_if_it_is_the_only_copy() {
    let lan = Lan::default();
    let (hub, dense) = pull_dense_only(&lan);
    let answer = || {
        let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &["--min-workers", "1"], &[]);
        let mut worker = coordinator.worker("w");
        worker.args(["--cap", "0", "--model", MODEL]).env("HF_ENDPOINT", hub.endpoint());
        let _worker = lan.start(worker.env_remove("HF_HUB_OFFLINE"));
        coordinator.gives_the_same_logits();
    };
    answer();
    let record = lan.records("w").remove(3);
    let sound = fs::read(&record).unwrap();
    let mut damaged = sound.clone();
    damaged[1000] ^= 0x40;
    fs::write(&record, damaged).unwrap();
    answer();
    assert!(fs::read(&record).unwrap() == sound);
}

#[test]
fn no_machine_needs_the_whole_model() {
    let lan = Lan::default();
    let (hub, dense) = pull_dense_only(&lan);
    let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &["--min-workers", "2"], &[]);
    hub.state().weight_bytes = 0;
    let _workers = TRANSPORTS.map(|name| {
        let mut worker = coordinator.worker(name);
        worker.args(["--transport", name, "--model", MODEL, "--store-gb", "0.0004"]);
        lan.start(worker.env("HF_ENDPOINT", hub.endpoint()).env_remove("HF_HUB_OFFLINE"))
    });
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    assert!(TRANSPORTS.iter().all(|name| lan.records(name).len() <= 400_000 / EXPERT_BYTES));
}

#[test]
fn the_coordinator_says_which_experts_nobody_has() {
    let lan = Lan::default();
    let dense = pull_dense_only(&lan).1;
    let mut coordinator = lan.listen_with(&dense, "127.0.0.1:0", &["--min-workers", "1"], &[]);
    let _worker = lan.start(&mut coordinator.worker("empty"));
    let log = coordinator.process.exits_with(1);
    assert!(
        log.contains("no machine has 16 of the 16 experts (layer 0: experts 0-7; layer 1"),
        "{log}"
    );
}

#[test]
fn a_partial_copy_is_read_in_place_and_the_rest_is_fetched() {
    let lan = Lan::new(fixture("olmoe"));
    let partial = lan.sandbox.copy(&["olmoe"], "partial");
    fs::remove_file(partial.join("model-00002-of-00003.safetensors")).unwrap();
    for (name, copy, fetched) in [("whole", &lan.model, 0..1), ("part", &partial, 1..EXPERTS)] {
        let coordinator = lan.coordinator(1, &[]);
        let _worker = lan.start(coordinator.worker(name).arg("--model").arg(copy));
        assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
        assert!(fetched.contains(&lan.records(name).len()), "{name}");
    }
}

#[test]
fn what_does_not_fit_in_the_stores_stays_on_the_coordinator() {
    let lan = Lan::default();
    let coordinator = lan.coordinator(1, &[]);
    let _worker = lan.start(coordinator.worker("small").args(["--store-gb", "0.0002"]));
    let remote = coordinator.gives_the_same_logits()["remote_share"].as_f64().unwrap();
    assert!(remote > 0.0 && remote < 1.0, "{remote}");
    assert_eq!(lan.records("small").len(), 200_000 / EXPERT_BYTES);
}
