//! What the commands say of a card, and do without one.

use super::{device, scores_as_the_cpu, share_self_test, with_drivers};
use crate::support::{Outcome, Sandbox, fixture};

#[test]
fn without_a_driver_auto_runs_on_the_cpu_and_a_name_is_an_error() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let score = |gpu| {
        let mut score = sandbox.score(&model, &model.join("tokens.json"));
        score
            .env("VK_DRIVER_FILES", "none.json")
            .env("COLI_FAULT_GPU", "hardware")
            .args(["--gpu", gpu]);
        score
    };
    assert!(cfg!(target_vendor = "apple") || score("auto").json()["stats"]["gpu"].is_null());
    score("no such card").fails_with(&["--gpu no such card", "off"]);
}

#[test]
fn a_plan_takes_a_card_that_is_not_at_hand() {
    let flags = [
        "plan",
        "qwen3.6",
        "--quant",
        "int4",
        "--ram",
        "32",
        "--disk-limit",
        "3000",
        "--vram",
        "12",
        "--vram-speed",
        "500",
    ];
    let text = Sandbox::new().coli(flags).env_remove("COLI_GPU").succeeds().stdout;
    assert!(
        text.contains("12.00 GB hold 40 layers and the head")
            && text.contains("350.00 GB/s, assumed"),
        "{text}"
    );
}

#[test]
#[ignore = "needs a device"]
fn the_summary_and_the_figures_say_what_went_where() {
    let model = fixture("granitemoe");
    let (stats, log) = scores_as_the_cpu(&model, "", &["--quant", "int4", "--ctx", "320"]);
    assert!(log.contains("layers and the head") && log.contains("a cache for"), "{log}");
    let names = [
        "weight_bytes",
        "submissions",
        "readbacks",
        "dispatches",
        "upload_bytes",
        "readback_bytes",
        "expert_hits",
    ];
    assert!(
        names.iter().all(|name| stats["gpu"][name].as_u64() > Some(0))
            && stats["gpu"]["device"].is_string(),
        "{stats}"
    );

    let (stats, log) = scores_as_the_cpu(&model, "", &["--vram", "0.00001"]);
    assert!(log.contains("nothing fits") && stats["gpu"]["weight_bytes"] == 0, "{log}");
}

#[test]
#[ignore = "needs a device"]
fn a_prefill_sends_each_missing_expert_once_at_most() {
    let model = fixture("granitemoe");
    let (stats, _) = scores_as_the_cpu(&model, "", &["--vram", "0.00062", "--ctx", "128"]);
    let experts = coli_models::Blueprint::new(&coli_engine::Weights::open(&model).unwrap().dense)
        .unwrap()
        .catalog
        .ids()
        .count();
    assert!(
        (1..=experts as u64).contains(&stats["gpu"]["experts_streamed"].as_u64().unwrap()),
        "{stats}"
    );
}

#[test]
#[ignore = "needs a device"]
fn a_gguf_runs_on_the_card() {
    for name in ["gguf/deepseek-v4-flash.gguf", "gguf/glm-5.2.gguf"] {
        let sandbox = Sandbox::new();
        share_self_test(&sandbox);
        let tokens = fixture(&name["gguf/".len()..name.len() - ".gguf".len()]).join("tokens.json");
        let logits = |gpu: &str| {
            let stats = with_drivers(&mut sandbox.score(&fixture(name), &tokens))
                .args(["--gpu", gpu, "--ctx", "320"])
                .json();
            assert!(stats["stats"]["gpu"]["failed"] != true);
            crate::support::bits(&sandbox.written_logits())
        };
        assert!(logits(&device()) == logits("off"), "{name}");
    }
}

/// The software device is far slower than the CPU that it runs on.
#[test]
#[ignore = "needs the software device"]
fn auto_times_a_card_once_and_passes_over_a_slow_one() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let score = || {
        with_drivers(&mut sandbox.score(&model, &model.join("tokens.json")))
            .env("COLI_FAULT_GPU", "hardware")
            .succeeds()
    };
    let (first, second) = (score(), score());
    assert!(
        first.stderr.contains("testing llvmpipe") && !second.stderr.contains("testing"),
        "{}",
        first.stderr
    );
    assert!(
        second.stderr.contains("too slow or too small") && second.stdout.contains(r#""gpu":null"#),
        "{}",
        second.stderr
    );
    let mut doctor = sandbox.coli(["doctor", "--gpu", "llvmpipe", "--model"]);
    assert!(
        with_drivers(&mut doctor)
            .arg(&model)
            .succeeds()
            .stdout
            .contains("times as fast as the CPU")
    );
}

#[test]
#[ignore = "needs a device"]
fn the_benchmark_reports_every_figure() {
    let report =
        with_drivers(&mut Sandbox::new().coli(["bench", "gpu", "--json", "--gpu", &device()]))
            .json();
    let figures = [
        "/read_bytes_per_s",
        "/rates/upload_bytes_per_s",
        "/rates/dispatch_s",
        "/rates/round_trip_s",
        "/formats/0/bandwidth_share",
        "/formats/7/prefill_multiply_adds_per_s",
    ];
    assert!(
        figures
            .iter()
            .all(|path| report.pointer(path).and_then(|figure| figure.as_f64()) > Some(0.0)),
        "{report}"
    );
    assert_eq!(report["self_test"]["passed"], true);
}
