//! What keeps a machine out of a cluster, and what both ends then say.

use std::fs;

use super::harness::{Lan, TOKEN, TRANSPORTS};
use crate::support::{Outcome, fixture};

#[test]
fn a_wrong_token_is_refused_and_both_ends_say_so() {
    for transport in TRANSPORTS {
        let lan = Lan::default();
        let coordinator = lan.coordinator(1, &[]);
        let other = lan.coli(["cluster", "token"]).succeeds().stdout;
        let mut worker = coordinator.worker("w");
        worker.args(["--transport", transport]).env("COLI_CLUSTER_TOKEN", other);
        worker.fails_with(&["different cluster tokens"]);
        coordinator.process.logs("different cluster tokens");

        fs::write(lan.sandbox.path("token"), format!("{TOKEN}\n")).unwrap();
        let _worker = lan.start(worker.args(["--cluster-token-file", "token"]));
        coordinator.gives_the_same_logits();
    }
}

#[test]
fn a_missing_or_short_token_is_refused_before_anything_listens() {
    let lan = Lan::default();
    let mut score = lan.sandbox.score(&lan.model, &lan.model.join("tokens.json"));
    score.args(["--cluster-listen", "127.0.0.1:0"]).fails_with(&["COLI_CLUSTER_TOKEN"]);
    score.env("COLI_CLUSTER_TOKEN", &TOKEN[1..]).fails_with(&["too short", "coli cluster token"]);
}

#[test]
fn another_model_is_refused_even_with_the_same_shapes() {
    let lan = Lan::new(fixture("olmoe"));
    let retrained = lan.sandbox.copy(&["olmoe"], "retrained");
    let shard = retrained.join("model-00002-of-00003.safetensors");
    let mut bytes = fs::read(&shard).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].iter_mut().for_each(|byte| *byte ^= 1);
    fs::write(&shard, &bytes).unwrap();
    let partial = lan.sandbox.copy(&["olmoe"], "partial");
    fs::write(partial.join(shard.file_name().unwrap()), &bytes).unwrap();
    fs::remove_file(partial.join("model-00003-of-00003.safetensors")).unwrap();

    let coordinator = lan.coordinator(1, &[]);
    for copy in [fixture("granitemoe"), retrained, partial] {
        coordinator.worker("w").arg("--model").arg(&copy).fails_with(&["different model"]);
        coordinator.process.logs(&format!("{} is a different model", copy.display()));
    }
}

#[test]
fn a_store_serves_one_worker_and_so_does_a_copy_of_it() {
    let lan = Lan::default();
    let coordinator = lan.coordinator(2, &[]);
    let _worker = lan.start(&mut coordinator.worker("w"));
    coordinator.process.logs("worker w joined");
    coordinator.worker("w").fails_with(&["another worker is using"]);
    fs::create_dir(lan.sandbox.path("clone")).unwrap();
    fs::copy(lan.sandbox.path("w/worker"), lan.sandbox.path("clone/worker")).unwrap();
    coordinator.worker("clone").fails_with(&["same identity"]);
    coordinator.worker("tiny").args(["--ram", "0.001"]).fails_with(&["raise its --ram"]);
}

#[test]
fn the_wait_for_workers_ends_and_says_who_came() {
    let lan = Lan::default();
    let mut coordinator =
        lan.listen("127.0.0.1:0", &["--min-workers", "2", "--join-timeout", "0.1"], &[]);
    let log = coordinator.process.exits_with(1);
    assert!(log.contains("only 0 of 2 workers") && log.contains("nobody has joined"), "{log}");
}

#[test]
fn cluster_worker_is_another_name_for_worker() {
    let lan = Lan::default();
    let coordinator = lan.coordinator(1, &[]);
    let _worker =
        lan.start(&mut lan.coli(["cluster", "worker", "--coordinator", &coordinator.address]));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    lan.coli(["worker", "--coordinator", "no-port"]).exits_with(2);
}
