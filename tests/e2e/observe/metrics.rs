//! `/metrics`, against what clients were told.

use std::collections::HashMap;

use super::{CLUSTER, worker};
use crate::server::harness::{Answer, CHAT, Daemon, Server, eventually, saying};
use crate::support::Sandbox;

/// Each series, without the `coli_` that starts it.
fn scrape(server: &Server) -> HashMap<String, f64> {
    let text = server.get("/metrics").send().unwrap().error_for_status().unwrap().text().unwrap();
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let (series, value) = line.strip_prefix("coli_").unwrap().rsplit_once(' ').unwrap();
        (series.to_owned(), value.parse().unwrap())
    });
    samples.collect()
}

#[test]
fn counts_agree_with_the_usage_of_replies() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--cap", "0"]);
    let usages = ["one", "one", "two"].map(|text| server.ask(CHAT, &saying(text))["usage"].take());
    let sum = |at| usages.iter().map(|usage| usage.pointer(at).unwrap().as_f64().unwrap()).sum();
    server.wait_until_idle();
    let metrics = scrape(&server);
    for (series, expected) in [
        ("ready", 1.0),
        (r#"requests_total{outcome="completed"}"#, 3.0),
        ("prompt_tokens_total", sum("/prompt_tokens")),
        ("cached_tokens_total", sum("/prompt_tokens_details/cached_tokens")),
        ("generated_tokens_total", 36.0),
        ("first_token_seconds_count", 3.0),
        ("queue_wait_seconds_count", 3.0),
        ("queued_requests", 0.0),
        ("expert_remote_uses_total", 0.0),
    ] {
        assert_eq!(metrics[series], expected, "{series}");
    }
    let turns = server.get("/dashboard/state").answers(200)["turns"].take();
    let seconds = |key| (0..3).map(|turn| turns[turn][key].as_f64().unwrap()).sum::<f64>();
    let waited = seconds("queue_s") + seconds("prefill_s");
    assert!((metrics["first_token_seconds_sum"] - waited).abs() < 1e-6);
    assert!((metrics["token_interval_seconds_sum"] - seconds("decode_s") / 11.0).abs() < 1e-6);
    assert!(metrics[r#"tokens_per_second{phase="decode"}"#] > 0.0);
    // Each miss reads three BF16 matrices of 64 by 96.
    let misses = metrics["expert_uses_total"] - metrics["expert_hits_total"];
    assert!(misses > 0.0 && metrics["disk_read_bytes_total"] >= misses * 3.0 * 64.0 * 96.0 * 2.0);
}

#[test]
fn a_worker_is_followed_from_joining_to_failing() {
    let sandbox = Sandbox::new();
    let server = Server::launch(&sandbox, &CLUSTER);
    assert_eq!(scrape(&server)["ready"], 0.0);
    let slow = ["--cap", "0", "--disk-limit", "0.1"];
    let attic = Daemon::start(worker(&sandbox, &server, r#"the "attic""#).args(slow));
    server.daemon.logged_after("ready to serve");
    let of_attic =
        |name: &str| scrape(&server)[&format!(r#"worker_{name}{{worker="the \"attic\""}}"#)];
    assert_eq!((of_attic("ready"), of_attic("failovers_total")), (1.0, 0.0));

    let reply = server.open(CHAT, &saying("hello"));
    eventually("the worker's first answer", || (of_attic("expert_uses_total") > 0.0).then_some(()));
    assert_eq!(scrape(&server)["running_requests"], 1.0);
    for name in ["sent_bytes_total", "received_bytes_total", "round_trip_seconds"] {
        assert!(of_attic(name) > 0.0, "{name}");
    }
    // Frozen with a call in hand or on its way, so that the call has to go elsewhere.
    #[cfg(unix)]
    {
        let stop = format!("kill -STOP {}", attic.child.id());
        assert!(std::process::Command::new("sh").args(["-c", &stop]).status().unwrap().success());
        eventually("a failover", || (of_attic("failovers_total") > 0.0).then_some(()));
    }
    drop(attic);
    assert!(reply.text().unwrap().ends_with("[DONE]\n\n"));
    eventually("the worker gone", || (of_attic("ready") == 0.0).then_some(()));
}
