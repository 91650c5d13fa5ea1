//! OpenTelemetry, from the HTTP request into a worker's process.

use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use super::collector::{Collector, Received, attribute};
use super::{CLUSTER, worker};
use crate::server::harness::{CHAT, Daemon, Server, saying, with};
use crate::support::Sandbox;

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];
const CALLER: [u8; 8] = [0xcd; 8];

fn exporting<'c>(command: &'c mut Command, url: &str, protocol: &str) -> &'c mut Command {
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", url).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
}

/// Sends a request as a client would from within its own trace, and returns the request's id.
fn ask_within(server: &Server, trace: &str, flags: &str) -> String {
    let body = with(&saying("a private matter"), json!({ "max_tokens": 100 }));
    let traceparent = format!("00-{}-{}-{flags}", trace.repeat(16), "cd".repeat(8));
    let response = server.post(CHAT).header("traceparent", traceparent).json(&body).send().unwrap();
    assert_eq!(response.status(), 200);
    let id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
    response.text().unwrap();
    id
}

/// The names from the root of the trace down to this span.
fn lineage(all: &[Received], one: &Received) -> String {
    let (name, parent) = (&one.span.name, &one.span.parent_span_id);
    match all.iter().find(|other| other.span.span_id == *parent) {
        Some(parent) => format!("{} > {name}", lineage(all, parent)),
        None if *parent == CALLER => format!("caller > {name}"),
        None => format!("nobody > {name}"),
    }
}

#[test]
fn one_trace_runs_from_the_caller_into_the_worker() {
    for protocol in PROTOCOLS {
        let (sandbox, collector) = (Sandbox::new(), Collector::start());
        let mut serve = Server::command(&sandbox, "serve");
        serve.args(CLUSTER).args(["--draft", "0"]);
        let mut server = Server::spawn(exporting(&mut serve, &collector.url, protocol));
        let mut join = worker(&sandbox, &server, "attic");
        join.env("OTEL_SERVICE_NAME", "attic").args(["--log", "warn"]);
        let mut attic = Daemon::start(exporting(&mut join, &collector.url, protocol));
        server.daemon.logged_after("ready to serve");
        let id = ask_within(&server, "ab", "01");
        // Neither a request that its caller does not sample nor a probe leaves a span.
        ask_within(&server, "ef", "00");
        server.wait_until_idle();
        assert!(server.daemon.terminate().success() && attic.terminate().success());

        let all = collector.received();
        assert!(all.iter().all(|one| one.span.trace_id == [0xab; 16]), "{all:?}");
        let mut paths: Vec<_> = all.iter().map(|one| (lineage(&all, one), &*one.service)).collect();
        paths.sort();
        let count = |path: &str| paths.iter().filter(|(other, _)| other.ends_with(path)).count();
        // Any 99 positions hold three or four multiples of 32, and the model has two layers.
        assert!([6, 8].contains(&count("decode > layer")), "{paths:?}");
        assert_eq!(count("decode > layer > expert_call"), count("decode > layer"));
        paths.dedup();
        let expected = [
            ("", "coli"),
            (" > decode", "coli"),
            (" > decode > layer", "coli"),
            (" > decode > layer > expert_call", "attic"),
            (" > prefill", "coli"),
            (" > prefill > layer", "coli"),
            (" > prefill > layer > expert_call", "attic"),
            (" > queue", "coli"),
        ];
        assert_eq!(paths, expected.map(|(path, by)| (format!("caller > request{path}"), by)));

        let named = |name| &all.iter().find(|one| one.span.name == name).unwrap().span;
        assert_eq!(attribute(&named("request").attributes, "id"), id);
        let starts = ["queue", "prefill", "decode"].map(|name| named(name).start_time_unix_nano);
        assert!(starts.is_sorted());
        assert!(!format!("{all:?}").contains("private"));
    }
}

#[test]
fn a_request_without_a_usable_parent_starts_a_trace() {
    let (sandbox, collector) = (Sandbox::new(), Collector::start());
    let mut serve = Server::command(&sandbox, "serve");
    let mut server = Server::spawn(serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url));
    server.daemon.logged_after("ready to serve");
    server.ask(CHAT, &saying("one"));
    ask_within(&server, "not hex", "01");
    assert!(server.daemon.terminate().success());
    let all = collector.received();
    let roots: Vec<_> = all.iter().filter(|one| one.span.parent_span_id.is_empty()).collect();
    assert_eq!(roots.iter().map(|root| &root.span.name).collect::<Vec<_>>(), ["request"; 2]);
    assert_ne!(roots[0].span.trace_id, roots[1].span.trace_id);
}

#[test]
fn a_dead_collector_holds_up_neither_replies_nor_the_exit() {
    let sandbox = Sandbox::new();
    let reply = |server: &Server| server.ask(CHAT, &saying("hello"))["choices"].take();
    let expected = reply(&Server::start(&sandbox, &[]));
    for (protocol, hangs_up) in PROTOCOLS.into_iter().flat_map(|p| [(p, false), (p, true)]) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        if hangs_up {
            let listener = listener.try_clone().unwrap();
            std::thread::spawn(move || listener.incoming().for_each(drop));
        }
        let mut serve = Server::command(&sandbox, "serve");
        // The queue overflows at once, and anything that waited for an export would wait an hour.
        exporting(&mut serve, &url, protocol).envs([
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "2"),
            ("OTEL_BSP_SCHEDULE_DELAY", "1"),
        ]);
        let mut server = Server::spawn(&mut serve);
        server.daemon.logged_after("ready to serve");
        (0..3).for_each(|_| assert_eq!(reply(&server), expected));
        if hangs_up {
            server.daemon.logged_after("traces are being dropped");
        }
        assert!(server.daemon.terminate().success());
        assert!(server.daemon.log().matches("traces are being dropped").count() <= 1);
    }
}
