//! Workers that die, freeze, leave and join in the middle of an answer.

use super::harness::{Lan, SLOW, TRANSPORTS};
use super::shares::pull_dense_only;

fn the_coordinators_disk_takes_over(signal: &str) {
    std::thread::scope(|scope| {
        for (transport, chunk) in TRANSPORTS.into_iter().flat_map(|name| [(name, "1"), (name, "8")])
        {
            scope.spawn(move || {
                let lan = Lan::default();
                let coordinator = lan.coordinator(1, &["--chunk", chunk]);
                let worker =
                    lan.start(coordinator.worker("w").args(SLOW).args(["--transport", transport]));
                coordinator.is_served_by("w");
                worker.signal(signal);
                let remote = coordinator.gives_the_same_logits()["remote_share"].as_f64().unwrap();
                assert!(remote > 0.0 && remote < 1.0, "{remote}");
            });
        }
    });
}

#[test]
fn the_answer_survives_a_kill_in_prefill_and_decode() {
    the_coordinators_disk_takes_over("KILL");
}

#[test]
fn the_answer_survives_a_freeze_in_prefill_and_decode() {
    the_coordinators_disk_takes_over("STOP");
}

#[test]
fn a_replica_takes_over_from_a_worker_that_dies_after_it_joined() {
    let lan = Lan::default();
    let dense = pull_dense_only(&lan).1;
    let flags = ["--min-workers", "1", "--replicas", "2"];
    let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &flags, &["--chunk", "1"]);
    let start =
        |name| lan.start(coordinator.worker(name).args(SLOW).arg("--model").arg(&lan.model));
    let first = start("first");
    coordinator.is_served_by("first");
    let second = start("second");
    coordinator.is_served_by("second");
    first.signal("KILL");
    coordinator.process.logs("lost worker first");
    // Now the only copy goes too, but comes back in time, and faster.
    drop(second);
    let _second = lan.start(coordinator.worker("second").arg("--model").arg(&lan.model));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}

#[test]
fn losing_the_only_copy_fails_and_names_worker_and_experts() {
    let lan = Lan::default();
    let dense = pull_dense_only(&lan).1;
    let mut coordinator = lan.listen_with(&dense, "127.0.0.1:0", &[], &["--chunk", "1"]);
    let worker = lan.start(coordinator.worker("lonely").args(SLOW).arg("--model").arg(&lan.model));
    coordinator.is_served_by("lonely");
    worker.signal("KILL");
    let log = coordinator.process.exits_with(1);
    assert!(
        log.contains("no machine can compute layer ") && log.contains("worker lonely had"),
        "{log}"
    );
}

#[test]
fn sigterm_drains_a_worker() {
    for transport in TRANSPORTS {
        let lan = Lan::default();
        let coordinator = lan.coordinator(1, &["--chunk", "1"]);
        let mut worker =
            lan.start(coordinator.worker("w").args(SLOW).args(["--transport", transport]));
        coordinator.is_served_by("w");
        worker.signal("TERM");
        assert!(worker.exits_with(0).contains("left the cluster"));
        assert!(!coordinator.process.log().contains("lost worker"));
        coordinator.gives_the_same_logits();
    }
}

#[test]
fn workers_find_a_coordinator_that_was_killed_and_restarted() {
    let lan = Lan::default();
    let first = lan.coordinator(3, &[]);
    let _workers = TRANSPORTS.map(|name| lan.start(first.worker(name).args(["--transport", name])));
    for name in TRANSPORTS {
        first.process.logs(&format!("worker {name} joined"));
    }
    let address = first.address.clone();
    drop(first);
    let second = lan.listen(&address, &["--min-workers", "2", "--no-local-experts"], &[]);
    assert_eq!(second.gives_the_same_logits()["remote_share"], 1.0);
}
