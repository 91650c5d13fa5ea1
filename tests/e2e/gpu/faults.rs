//! A card that fails costs time, and never a bit.

use super::{device, scores_as_the_cpu, share_self_test, with_drivers};
use crate::cluster::harness::Lan;
use crate::support::{Outcome, Sandbox, bits, fixture};

#[test]
#[ignore = "needs a device"]
fn the_cpu_takes_over_in_the_middle_of_a_text() {
    for (name, fault, reason) in [
        ("qwen3.6", "loss:14", "the device was lost"),
        ("granitemoe", "loss:9", "the device was lost"),
        ("glm-5.2", "hang:9", "did not answer"),
        ("deepseek-v4-flash", "scratch:8", "ran out of memory"),
        ("olmoe", "bit", "differs from the CPU's"),
    ] {
        let (stats, log) =
            scores_as_the_cpu(&fixture(name), fault, &["--chunk", "7", "--ctx", "320"]);
        assert!(log.contains(reason) && stats["gpu"]["failed"] != false, "{fault}: {log}");
    }
}

#[test]
#[ignore = "needs a device"]
fn a_card_with_less_memory_than_it_claims_takes_less() {
    let model = fixture("granitemoe");
    let held = |fault| {
        scores_as_the_cpu(&model, fault, &["--ctx", "320"]).0["gpu"]["weight_bytes"]
            .as_u64()
            .unwrap()
    };
    assert!((1..held("")).contains(&held("memory:700000")));
}

#[test]
#[ignore = "needs a device"]
fn a_drafted_reply_goes_on_unchanged() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["glm-5.2", "tiny-chat"], "tiny");
    share_self_test(&sandbox);
    let reply = |gpu: &str| {
        let mut run = sandbox.coli([
            "run", "--json", "--temp", "0", "--ngen", "12", "--draft", "2", "--ctx", "320",
            "--gpu", gpu, "--model",
        ]);
        with_drivers(&mut run).env("COLI_FAULT_GPU", "loss:30").arg(&model).arg("Hello").json()
    };
    let (found, expected) = (reply(&device()), reply("off"));
    assert_eq!(
        (&found["text"], &found["stats"]["gpu"]["failed"]),
        (&expected["text"], &true.into())
    );
    assert!(found["text"].is_string() && expected["stats"]["gpu"].is_null());
}

#[test]
#[ignore = "needs a device"]
fn a_driver_that_is_wrong_or_crashes_is_never_used() {
    for (fault, finding) in
        [("driver", "a norm does not give the CPU's bits"), ("crash", "it crashed")]
    {
        let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
        let mut score = sandbox.score(&model, &model.join("tokens.json"));
        with_drivers(&mut score)
            .env("COLI_FAULT_GPU", fault)
            .args(["--gpu", &device()])
            .fails_with(&[finding, "--gpu off"]);
    }
}

#[test]
#[ignore = "needs a device"]
fn a_worker_serves_from_its_card_and_outlives_it() {
    for fault in ["", "bit", "loss:2"] {
        let lan = Lan::default();
        share_self_test(&lan.sandbox);
        let coordinator = lan.coordinator(1, &["--chunk", "40"]);
        let mut worker = coordinator.worker("card");
        let worker = lan.start(with_drivers(&mut worker).env("COLI_FAULT_GPU", fault).args([
            "--gpu",
            &device(),
            "--vram",
            "0.02",
        ]));
        assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
        let log = worker.log();
        assert!(
            log.contains("a cache for") && log.contains("going on without it") != fault.is_empty(),
            "{fault}: {log}"
        );
    }
}

#[test]
#[ignore = "needs a device"]
fn a_coordinator_on_a_card_shares_its_experts_with_a_worker() {
    let lan = Lan::default();
    share_self_test(&lan.sandbox);
    let expected = bits(&lan.sandbox.logits(&lan.model, &[]));
    let mut score = lan.sandbox.score(&lan.model, &lan.model.join("tokens.json"));
    with_drivers(&mut score).env("COLI_CLUSTER_TOKEN", crate::cluster::harness::TOKEN);
    score.args([
        "--gpu",
        &device(),
        "--chunk",
        "19",
        "--ctx",
        "320",
        "--cluster-listen",
        "127.0.0.1:0",
        "--min-workers",
        "1",
    ]);
    let mut coordinator = lan.start(&mut score);
    let line = coordinator.logs("cluster listening on ");
    let _worker = lan.start(&mut lan.coli([
        "worker",
        "--threads",
        "1",
        "--coordinator",
        line.rsplit(' ').next().unwrap(),
    ]));
    let gpu = coordinator.json()["stats"]["gpu"].take();
    assert!(
        bits(&lan.sandbox.written_logits()) == expected
            && gpu["failed"] == false
            && gpu["dispatches"] != 0,
        "{gpu}"
    );
}
