//! A thousand mixed requests against a coordinator whose worker comes and goes.

use std::sync::atomic::{AtomicUsize, Ordering};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

const CLIENTS: usize = 6;
const ROUNDS: usize = 4;
const REQUESTS_PER_ROUND: usize = 250;

fn known() -> Value {
    with(&saying("Known"), json!({ "max_tokens": 4, "logprobs": true }))
}

fn request(server: &Server, seed: usize, expected: &Value) {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    let text = format!("{} ", random.random_range(0..200)).repeat(random.random_range(1..12));
    let body = with(&saying(&text), json!({ "max_tokens": random.random_range(1..6) }));
    match random.random_range(0..8) {
        0 => assert_eq!(server.ask(CHAT, &known())["choices"], *expected),
        1 => assert_eq!(server.stream(CHAT, &body).last().unwrap(), "[DONE]"),
        2 => assert_eq!(server.stream(MESSAGES, &body).last().unwrap()["type"], "message_stop"),
        3 => drop(server.ask(COMPLETIONS, &with(&body, json!({ "prompt": text, "n": 2 })))),
        4 => drop(
            server.ask(CHAT, &with(&body, json!({ "response_format": { "type": "json_object" } }))),
        ),
        5 => {
            let stream = events(server.open(CHAT, &with(&body, json!({ "max_tokens": 30_000 }))));
            assert!(stream.take(random.random_range(0..4)).all(|event| event["error"].is_null()));
        }
        6 => {
            let mut cut = body.to_string();
            cut.truncate(random.random_range(0..cut.len()));
            server.post(CHAT).body(cut).answers(400);
        }
        _ => drop(server.post(MESSAGES).json(&with(&body, json!({ "top_p": text }))).answers(400)),
    }
}

#[test]
fn a_soak_has_no_server_error_no_hang_and_flat_memory() {
    let sandbox = Sandbox::new();
    let cluster = ["--cluster-listen", "127.0.0.1:0", "--min-workers", "1", "--no-local-experts"];
    let server = Server::launch(&sandbox, &cluster);
    let address = server.daemon.logged_after("cluster listening on ");
    assert_eq!(server.get("/health").answers(200)["phase"], "loading");
    server.get("/ready").answers(503);
    assert_eq!(server.post(CHAT).json(&known()).answers(503)["error"]["code"], "model_loading");

    let start_worker = || {
        let flags = ["worker", "--threads", "1", "--model", "tiny", "--coordinator", &address];
        Daemon::start(sandbox.coli(flags).env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN))
    };
    let mut worker = Some(start_worker());
    server.daemon.logged_after("ready to serve");
    let expected = server.ask(CHAT, &known())["choices"].take();

    let mut resident = Vec::new();
    for round in 0..ROUNDS {
        let next = AtomicUsize::new(0);
        let take =
            || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&n| n < REQUESTS_PER_ROUND);
        std::thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    while let Some(number) = take() {
                        request(&server, round * REQUESTS_PER_ROUND + number, &expected);
                    }
                });
            }
            let passed = |count| (next.load(Ordering::Relaxed) > count).then_some(());
            eventually("requests", || passed(80));
            drop(worker.take());
            eventually("requests without a worker", || passed(120));
            worker = Some(start_worker());
        });
        server.wait_until_idle();
        resident.extend(server.daemon.memory("VmRSS:"));
    }

    let totals = &server.scheduler()["totals"];
    println!("totals {totals}, resident bytes {resident:?}");
    assert!(totals["failed"] == 0 && totals["cancelled"].as_u64() > Some(50));
    assert!(!server.daemon.log().contains("panicked"));
    if let [first, .., last] = resident[..] {
        assert!(last < first + first / 5, "{resident:?}");
    }
}
