//! `coli plan`, against the engine that it predicts.

use coli_plan::Shape;
use coli_testkit::hub::{MODEL, MockHub};

use crate::cluster::harness::Lan;
use crate::support::{Outcome, Sandbox, fixture};

#[test]
fn the_least_ram_is_the_least_with_which_the_engine_starts() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let plan = sandbox.coli(["plan", "--json", "--quant", "int4"]).arg(&model).json();
    assert!(!sandbox.path("state/converted").exists());
    let score = |spare: f64| {
        let ram = (plan["ram"]["least"].as_f64().unwrap() + spare) / 1e9;
        let mut command = sandbox.coli([
            "bench",
            "speed",
            "--prompt-tokens",
            "2",
            "--ngen",
            "2",
            "--quant",
            "int4",
        ]);
        command.args(["--ram", &ram.to_string(), "--model"]).arg(&model);
        command
    };
    score(100.0).succeeds();
    score(-100.0).fails_with(&["needs at least"]);
}

#[test]
fn a_hub_id_is_planned_from_its_headers() {
    let sandbox = Sandbox::new();
    let hub = MockHub::of_folder(&fixture("olmoe")).unwrap();
    let mut command = sandbox.coli(["plan", "--json", MODEL]);
    let plan = command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", hub.endpoint()).json();
    assert!((hub.state().weight_bytes as u64) < plan["disk"]["model"].as_u64().unwrap() / 20);
    let speed = |end: &str| plan["decode_tok_s"][end].as_f64().unwrap();
    assert!(
        0.0 < speed("low") && speed("low") < speed("expected") && speed("expected") < speed("high")
    );

    let from_config = sandbox.coli(["plan", "--json"]).arg(fixture("olmoe/config.json")).json();
    assert_eq!(from_config["routed_parameters"], plan["routed_parameters"]);
    assert!(from_config["assumed"].as_str().unwrap().contains("only a config"));
}

#[test]
fn a_shape_is_planned_for_described_workers_or_refused_with_a_remedy() {
    let sandbox = Sandbox::new();
    let text = |flags: &[&str]| {
        sandbox.coli(["plan", "kimi-k3", "--ram", "64"]).args(flags).succeeds().stdout
    };
    let refused = text(&[]);
    assert!(refused.contains("cannot run") && refused.contains("--quant int8"), "{refused}");
    let planned =
        text(&["--quant", "int4", "--no-local-experts", "--worker", "count=4,ram=64,disk=3000"]);
    for phrase in ["1.56 TB", "each of 4 workers runs 25%", "tok/s", "bottleneck"] {
        assert!(planned.contains(phrase), "{planned}");
    }
}

#[test]
fn coli_alone_lists_each_known_model_with_its_command_or_with_what_it_lacks() {
    let sandbox = Sandbox::new();
    let text = sandbox.coli([""; 0]).env("COLI_MODEL", "owner/absent").succeeds().stdout;
    assert!(Shape::all().all(|shape| text.contains(shape.name())), "{text}");
    assert!(text.contains("coli --help"), "{text}");

    // A machine that is only described has disk enough.
    let machine = "plan --json --ram 8 --memory-speed 100 --disk-limit 3000";
    let survey = sandbox.coli(machine.split(' ')).json();
    let entry = |list: &str, model: &str| {
        survey[list].as_array().unwrap().iter().find(|it| it["model"] == model).cloned().unwrap()
    };
    let (granite, large) = (entry("runs", "granite-1b"), entry("runs", "qwen3.8-flash-next"));
    assert!(
        granite["streams"] == false
            && granite["download_bytes"].as_u64().unwrap() / 10_000_000 == 266
    );
    assert_eq!(large["command"], "coli chat qwen3.8-flash-next --quant int4");
    assert!(large["streams"] == true && large["decode_tok_s"]["expected"].as_f64() > Some(0.0));
    assert_eq!(entry("too_large", "kimi-k3")["ram_bytes"].as_u64().unwrap() / 1_000_000_000, 33);
    // The default model's own plan stands beside the lists, and is what workers are planned for.
    assert_eq!(survey["model"], "ibm-granite/granite-3.1-1b-a400m-instruct");
    assert!(survey["decode_tok_s"]["expected"].as_f64() > Some(0.0));
    let cluster = sandbox.coli(machine.split(' ')).args(["--worker", "count=2,ram=8"]).json();
    assert!(cluster["family"] == "granitemoe" && cluster["runs"].is_null(), "{cluster}");
}

#[test]
fn quant_is_advised_before_more_ram_and_a_disk_that_is_too_small_is_named() {
    let sandbox = Sandbox::new();
    let text = |flags: &str| {
        sandbox.coli(["plan", "--disk-limit", "1"]).args(flags.split(' ')).succeeds().stdout
    };
    let stored = text("qwen3.6 --ram 28");
    for phrase in ["--quant, and then more RAM", "--quant int4 rounds", "15000 new tokens"] {
        assert!(stored.contains(phrase), "{stored}");
    }
    let huge = text("kimi-k3 --ram 8 --quant int4");
    let is_short = coli_host::free_space(&sandbox.path("")).unwrap() < 1_590_000_000_000;
    assert!(huge.contains("disk too small") == is_short && !huge.contains("advice"), "{huge}");
}

#[test]
fn impossible_descriptions_are_refused() {
    let sandbox = Sandbox::new();
    assert!(sandbox.coli(["plan", "--shape", "k4"]).exits_with(2).stderr.contains("kimi-k3"));
    assert!(
        sandbox
            .coli(["plan", "--worker", "ram=64GB"])
            .exits_with(2)
            .stderr
            .contains("without a unit")
    );
    sandbox.coli(["plan", "--shape", "olmoe", "--shape-experts", "2"]).fails_with(&["8 to 64"]);
    sandbox
        .coli(["plan", "olmoe", "--ram", "8", "--worker", "ram=0.001"])
        .fails_with(&["needs ram="]);
}

#[test]
fn a_shape_runs_through_a_worker_and_is_called_synthetic() {
    let (lan, shape) = (Lan::default(), "--shape olmoe --shape-layers 1 --shape-experts 8");
    let bench = format!("bench speed --prompt-tokens 2 --ngen 1 --threads 1 {shape}");
    let cluster = "--json --cluster-listen 127.0.0.1:0 --no-local-experts --min-workers 1";
    let mut coordinator = lan.start(lan.coli(bench.split(' ')).args(cluster.split(' ')));
    let line = coordinator.logs("cluster listening on ");
    let mut worker = lan.coli(["worker", "--threads", "1", "--store", "store", "--coordinator"]);
    let _worker = lan.start(worker.args(line.rsplit(' ').next()));
    let result = coordinator.json();
    assert_eq!(
        (&result["synthetic"], &result["stats"]["remote_share"]),
        (&true.into(), &1.0.into())
    );
    // In BF16: the head, attention, a router padded to 16 rows, and eight experts.
    assert_eq!(result["bytes_per_token"], 2 * 2048 * (50_304 + 4 * 2048 + 16 + 8 * 3 * 1024));

    let again = lan.coli(bench.split(' ')).succeeds();
    assert!(again.stdout.starts_with("synthetic: olmoe-1x8") && !again.stderr.contains("writing"));
}
