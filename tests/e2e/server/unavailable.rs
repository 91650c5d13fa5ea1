//! A server whose only copy of the experts goes away and comes back.

use coli_testkit::hub::{MODEL, MockHub};
use serde_json::json;

use super::harness::*;
use crate::support::{Outcome, Sandbox};

#[test]
fn without_its_experts_a_server_is_alive_but_answers_503() {
    let sandbox = Sandbox::new();
    let hub = MockHub::of_folder(&sandbox.copy(&["granitemoe", "tiny-chat"], "tiny")).unwrap();
    let mut pull = sandbox.coli(["pull", "--dense-only", "--model", MODEL]);
    let dense = pull.env("HF_ENDPOINT", hub.endpoint()).env_remove("HF_HUB_OFFLINE").succeeds();
    let mut serve =
        sandbox.coli(["serve", dense.stdout.trim_end(), "--port", "0", "--threads", "1"]);
    serve.args(["--cluster-listen", "127.0.0.1:0"]).env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN);
    let server = Server::spawn(&mut serve);
    let address = server.daemon.logged_after("cluster listening on ");
    let start_worker = || {
        let flags = ["worker", "--threads", "1", "--model", "tiny", "--coordinator", &address];
        Daemon::start(sandbox.coli(flags).env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN))
    };
    let readiness_becomes = |status: u16| {
        eventually("/ready", || {
            (server.get("/ready").send().unwrap().status() == status).then_some(())
        })
    };
    let worker = start_worker();
    readiness_becomes(200);
    let expected = server.ask(CHAT, &saying("Hi"))["choices"].take();

    drop(worker);
    readiness_becomes(503);
    server.get("/health").answers(200);
    assert!(server.get("/metrics").send().unwrap().text().unwrap().contains("coli_ready 0"));
    for route in [CHAT, COMPLETIONS, MESSAGES] {
        for stream in [false, true] {
            let body = with(&saying("Hi"), json!({ "prompt": "Hi", "stream": stream }));
            let refusal = server.post(route).json(&body).answers(503);
            assert_eq!(refusal["error"]["code"], "experts_unavailable");
        }
    }

    let _worker = start_worker();
    readiness_becomes(200);
    assert_eq!(server.ask(CHAT, &saying("Hi"))["choices"], expected);
}
