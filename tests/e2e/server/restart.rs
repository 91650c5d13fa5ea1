//! A coordinator that is killed, and comes back to find one of its workers gone.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::{Outcome, Sandbox};

#[test]
fn a_restart_with_a_worker_down_moves_no_expert_and_continues_from_the_saved_prefix() {
    let sandbox = Sandbox::new();
    let serve = |address: &str, least: &str| {
        Server::launch(&sandbox, &["--cluster-listen", address, "--min-workers", least])
    };
    let first = serve("127.0.0.1:0", "2");
    let address = first.daemon.logged_after("cluster listening on ");
    let coli = |words: &[&str]| {
        let mut command = sandbox.coli(words);
        command.args(["--coordinator", &address]).env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN);
        command
    };
    // Neither has room for all, so each gets a share however slow it seemed when it joined.
    let [survivor, lost] = ["survivor", "lost"].map(|name| {
        Daemon::start(&mut coli(&[
            "worker",
            "--threads",
            "1",
            "--store-gb",
            "0.00048",
            "--name",
            name,
            "--store",
            name,
        ]))
    });
    first.daemon.logged_after("ready to serve");
    let workers = || {
        let mut status = coli(&["cluster", "status", "--json"]).json();
        let mut workers = status["workers"].as_array_mut().unwrap().clone();
        workers.sort_by_key(|worker| worker["name"].to_string());
        let column =
            |field: &str| Value::from_iter(workers.iter().map(|worker| worker[field].clone()));
        (column("state"), column("share_experts"))
    };
    let (_, shares) = workers();
    let essay = with(&saying(&"This is a fine topic. ".repeat(8)), json!({ "logprobs": true }));
    let expected = first.ask(CHAT, &essay)["choices"].take();
    eventually("a saved prefix", || super::prefixes::saved_files(&sandbox).pop());
    eventually("the roster", || {
        std::fs::read_dir(sandbox.path("state/members")).ok()?.next()?.ok()
    });
    let fetches = survivor.log().matches("fetched").count();
    drop((first, lost));

    let second = serve(&address, "1");
    second.daemon.logged_after("ready to serve");
    let reply = second.ask(CHAT, &essay);
    assert_eq!(reply["choices"], expected);
    assert!(reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 100);
    assert_eq!(workers(), (json!(["absent", "ready"]), shares));
    assert_eq!(survivor.log().matches("fetched").count(), fetches);
}
