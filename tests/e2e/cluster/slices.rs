//! Workers that multiply rows of the dense matrices. A compute limit makes that pay on tiny models.

use serde_json::Value;

use super::harness::{Coordinator, Lan, Process, TRANSPORTS, eventually};
use crate::support::Outcome;

const LIMIT: [&str; 2] = ["--compute-limit", "0.001"];

/// A family's checkpoint, with few enough tokens for the limit.
fn lan(family: &str) -> Lan {
    let mut lan = Lan::default();
    lan.model = lan.sandbox.copy(&[family], "model");
    std::fs::write(lan.model.join("tokens.json"), format!("{:?}", Vec::from_iter(1..=16))).unwrap();
    lan
}

struct Sliced<'a> {
    coordinator: Coordinator<'a>,
    workers: Vec<Process>,
}

/// The workers take turns at the transports, from the one at `first`.
fn start<'a>(
    lan: &'a Lan,
    count: usize,
    first: usize,
    cluster: &[&str],
    engine: &[&str],
) -> Sliced<'a> {
    let least = count.to_string();
    let flags = [&["--min-workers", &least, "--replicas", "2"], &LIMIT[..], cluster].concat();
    let coordinator = lan.listen("127.0.0.1:0", &flags, engine);
    let worker = |index: usize| {
        let mut worker = coordinator.worker(&format!("w{index}"));
        lan.start(worker.args(LIMIT).args(["--transport", TRANSPORTS[(first + index) % 2]]))
    };
    Sliced { workers: (0..count).map(worker).collect(), coordinator }
}

fn share(stats: &Value) -> f64 {
    stats["dense_remote_share"].as_f64().unwrap()
}

#[test]
fn slices_change_no_bit_on_any_number_of_workers_in_any_format() {
    let cases = [
        ("granitemoe", 1, &[][..]),
        ("granitemoe", 2, &["--exact", "--quant", "int8"]),
        ("granitemoe", 4, &["--quant", "int4", "--chunk", "1"]),
        ("kimi-k3", 3, &[]),
        ("deepseek-v4-flash", 2, &[]),
    ];
    std::thread::scope(|scope| {
        for (family, count, flags) in cases {
            scope.spawn(move || {
                let lan = lan(family);
                let sliced = start(&lan, count, count, &[], flags);
                let share = share(&sliced.coordinator.gives_the_same_logits());
                assert!(share > 0.1 && share < 0.9, "{family} on {count}: {share}");
            });
        }
    });
}

#[test]
fn nothing_is_sliced_when_that_is_off_or_the_coordinator_is_much_faster() {
    let first = lan("granitemoe");
    let off = start(&first, 1, 0, &["--dense-slices", "off"], &[]);
    assert_eq!(share(&off.coordinator.gives_the_same_logits()), 0.0);

    let lan = lan("granitemoe");
    let coordinator = lan.coordinator(1, &[]);
    let worker = lan.start(coordinator.worker("w").args(LIMIT));
    assert_eq!(share(&coordinator.gives_the_same_logits()), 0.0);
    assert!(!worker.log().contains("dense slices"));
}

#[test]
fn a_compute_limit_holds_dense_layers_and_experts_to_its_rate() {
    let lan = Lan::default();
    let mut bench =
        lan.coli("bench speed --json --prompt-tokens 0 --ngen 4 --compute-limit 0.01".split(' '));
    let result = bench.arg("--model").arg(&lan.model).json();
    let rate = result["stats"]["decode_tok_s"].as_f64().unwrap()
        * result["bytes_per_token"].as_f64().unwrap();
    assert!(rate <= 1.02e7, "{rate}");
    lan.coli(["worker", "--compute-limit", "1e-30"]).exits_with(2);
}

#[cfg(unix)]
#[test]
fn the_rows_of_a_worker_that_is_killed_or_frozen_are_computed_at_home() {
    std::thread::scope(|scope| {
        for (signal, transport) in
            ["KILL", "STOP"].into_iter().flat_map(|signal| [(signal, 0), (signal, 1)])
        {
            scope.spawn(move || {
                let lan = lan("granitemoe");
                let sliced = start(&lan, 2, transport, &[], &["--chunk", "1"]);
                let named = |status: &Value| {
                    status["workers"].as_array()?.iter().find(|w| w["name"] == "w0").cloned()
                };
                let worker = eventually("a sliced matmul", || {
                    named(&sliced.coordinator.status()).filter(|worker| worker["dense_bytes"] != 0)
                });
                sliced.workers[0].signal(signal);
                assert!(
                    worker["slice_bytes"] != 0
                        && worker["held_slice_bytes"] == worker["slice_bytes"]
                );
                let mut status =
                    lan.coli(["cluster", "status", "--coordinator", &sliced.coordinator.address]);
                assert!(status.succeeds().stdout.contains("dense slices: workers have multiplied"));
                assert!(share(&sliced.coordinator.gives_the_same_logits()) > 0.0);
            });
        }
    });
}
