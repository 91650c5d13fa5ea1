//! Coordinators and workers as real processes on loopback.

#[cfg(unix)]
mod faults;
pub mod harness;
mod refusals;
pub mod shares;
mod slices;
mod stores;

use harness::{Lan, SLOW, TRANSPORTS, eventually};

use crate::support::{Outcome, fixture};

#[test]
fn logits_are_the_same_for_any_number_and_mix_of_workers() {
    for (count, flags) in
        [(1, &[][..]), (2, &["--exact"]), (3, &["--quant", "int4"]), (5, &["--chunk", "1"])]
    {
        let lan = Lan::new(fixture("granitemoe"));
        let coordinator = lan.coordinator(count, flags);
        let workers: Vec<_> = (0..count)
            .map(|index| {
                let mut worker = coordinator.worker(&format!("w{index}"));
                worker.args(["--transport", TRANSPORTS[index % 2]]);
                lan.start(if index == 0 {
                    worker.env("COLI_KERNEL", "scalar")
                } else {
                    &mut worker
                })
            })
            .collect();
        let stats = coordinator.gives_the_same_logits();
        assert_eq!(stats["remote_share"], 1.0, "{count} workers");
        assert!(stats["bytes_read"].as_u64().unwrap() > 0);
        drop(workers);
    }
}

#[test]
fn a_coordinator_with_no_workers_or_beside_them_gives_the_same_logits() {
    let lan = Lan::new(fixture("olmoe"));
    assert_eq!(lan.listen("127.0.0.1:0", &[], &[]).gives_the_same_logits()["remote_share"], 0.0);

    // With a slow disk of its own, it has every reason to use the worker.
    let own = ["--min-workers", "1", "--cap", "0", "--disk-limit", "5"];
    let coordinator = lan.listen("127.0.0.1:0", &own, &["--chunk", "1"]);
    let _worker = lan.start(coordinator.worker("w").arg("--model").arg(&lan.model));
    assert!(coordinator.gives_the_same_logits()["remote_share"].as_f64().unwrap() > 0.5);
}

#[test]
fn status_shows_each_worker_the_bottleneck_and_the_compact_wire_form() {
    let lan = Lan::new(fixture("granitemoe"));
    let coordinator = lan.coordinator(1, &["--quant", "int8", "--chunk", "16"]);
    let _worker = lan.start(coordinator.worker("attic\nbox").args(SLOW));
    let worker = eventually("the first answer", || {
        let worker = coordinator.status()["workers"][0].clone();
        (worker["waited_seconds"].as_f64()? > 0.0).then_some(worker)
    });
    assert_eq!(worker["share_experts"], 16);
    // 16 rows of 96 values go out once, and come back for two experts each. One more call is out.
    let (sent, received) =
        (worker["sent_bytes"].as_f64().unwrap(), worker["received_bytes"].as_f64().unwrap());
    let answers = (received / (16.0 * 96.0 * 2.0 * 2.0)).floor();
    assert!(answers >= 1.0 && received < answers * 16.0 * 96.0 * 2.0 * 2.05, "{received}");
    assert!(sent < (answers + 1.0) * 16.0 * 96.0 * 1.5, "{sent}");

    let mut ask = lan.coli([
        "cluster",
        "status",
        "--transport",
        "quic",
        "--coordinator",
        &coordinator.address,
    ]);
    let text = ask.succeeds().stdout;
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[0].starts_with("WORKER") && lines[1].starts_with("attic box  ready"), "{text}");
    assert!(lines[2].starts_with("bottleneck: workers' disks"), "{text}");
}
