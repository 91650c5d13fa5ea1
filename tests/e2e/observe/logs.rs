//! What is written to stderr.

use serde_json::{Value, json};

use super::{CLUSTER, worker};
use crate::server::harness::{CHAT, CLUSTER_TOKEN, Daemon, Server, eventually, saying, with};
use crate::support::{Outcome, Sandbox};

fn request_id(request: reqwest::blocking::RequestBuilder) -> String {
    request.send().unwrap().headers()["x-request-id"].to_str().unwrap().to_owned()
}

fn line_with(server: &Server, phrase: &str) -> String {
    eventually(phrase, || server.daemon.log().lines().find(|l| l.contains(phrase)).map(Into::into))
}

#[test]
fn plain_lines_name_the_request_that_they_are_about() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let line = line_with(&server, &request_id(server.post(CHAT).json(&saying("hello"))));
    assert!(line.contains("INFO") && line.contains("reply 12 tok"), "{line}");
    let line = line_with(&server, &request_id(server.get("/nowhere")));
    assert!(line.contains("/nowhere") && line.contains("refused with 404"), "{line}");
}

#[test]
fn every_json_line_is_an_object_even_the_last_error() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--log-format", "json"]);
    let id = request_id(server.post(CHAT).json(&saying("hello")));
    let turn: Value = serde_json::from_str(&line_with(&server, &id)).unwrap();
    assert_eq!(turn["spans"], json!([{ "name": "request", "id": id, "path": CHAT }]));

    let mut doomed = sandbox.coli(["run", "--model", "./absent", "hello"]);
    let failure = doomed.env("COLI_LOG_FORMAT", "json").exits_with(1).stderr;
    for line in server.daemon.log().lines().chain(failure.lines()) {
        let event: Value = serde_json::from_str(line).expect(line);
        assert!(["timestamp", "level", "message"].iter().all(|key| event[key].is_string()));
    }
    assert!(failure.contains(r#""level":"ERROR""#) && failure.contains("absent"), "{failure}");
}

#[test]
fn no_level_logs_a_prompt_a_reply_or_a_secret() {
    let sandbox = Sandbox::new();
    let flags = [&CLUSTER[..], &["--log", "trace", "--api-key", "sesame"]].concat();
    let server = Server::launch(&sandbox, &flags);
    let attic = Daemon::start(worker(&sandbox, &server, "attic").args(["--log", "trace"]));
    server.daemon.logged_after("ready to serve");
    let send = |body: &Value| server.post(CHAT).bearer_auth("sesame").json(body);
    // The reply is all Qs, and the second request's error quotes its bad role.
    let answered = with(&saying("a private matter"), json!({ "logit_bias": { "57": 100 } }));
    assert!(send(&answered).send().unwrap().text().unwrap().contains("QQQQ"));
    let refused = json!({ "messages": [{ "role": "private", "content": "a private matter" }] });
    line_with(&server, &request_id(send(&refused)));
    line_with(&server, "refused with 400");
    let log = server.daemon.log() + &attic.log();
    for secret in ["private", "QQQQ", "sesame", CLUSTER_TOKEN] {
        assert_eq!(log.lines().find(|line| line.contains(secret)), None);
    }
}

#[test]
fn a_level_quietens_the_log_and_a_misspelt_one_is_refused() {
    let sandbox = Sandbox::new();
    let model = crate::support::fixture("granitemoe");
    let score = || sandbox.score(&model, &model.join("tokens.json"));
    assert!(score().env("COLI_LOG", "").succeeds().stderr.contains("INFO"));
    assert!(!score().env("COLI_LOG", "warn").succeeds().stderr.contains("INFO"));
    assert!(score().args(["--log", "wran"]).exits_with(2).stderr.contains("warn, info"));
    score().args(["--log", "off", "--quant", "int4", "--ram", "0.00001"]).fails_with(&["error: "]);
}
