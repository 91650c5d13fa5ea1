//! Keys, hosts, origins and limits.

use std::io::{Read, Write};
use std::net::TcpStream;

use reqwest::Method;

use super::harness::*;
use crate::support::{Outcome, Sandbox};

#[test]
fn the_key_guards_everything_but_the_probes() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--api-key", "sesame"]);
    for path in [CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/tokenize", "/detokenize"] {
        let refusal = server.post(path).bearer_auth("wrong").json(&saying("Hi")).answers(401);
        assert_eq!(refusal["error"]["code"], "invalid_api_key");
    }
    server.get("/v1/models").answers(401);
    server.get("/v1/models").bearer_auth("sesame").answers(200);
    server.post(MESSAGES).header("x-api-key", "sesame").json(&saying("Hi")).answers(200);
    server.get("/ready").answers(200);
    assert!(server.get("/health").answers(200)["scheduler"].is_null());
    let health = server.get("/health").bearer_auth("sesame").answers(200);
    assert_eq!(health["scheduler"]["totals"]["completed"], 1);
    assert!(!server.daemon.log().contains("sesame"));
}

#[test]
fn foreign_hosts_and_origins_are_refused() {
    let sandbox = Sandbox::new();
    let page = "https://ui.example";
    let server = Server::start(&sandbox, &["--allowed-host", "box.example", "--cors-origin", page]);
    for (host, status) in [("box.example:80", 200), ("coordinator:8000", 200), ("x.example", 403)] {
        server.get("/v1/models").header("host", host).answers(status);
    }
    for (origin, status) in [(page, 200), (&server.url, 200), ("https://x.example", 403)] {
        server.post(CHAT).header("origin", origin).json(&saying("Hi")).answers(status);
    }
    let granted = |origin| {
        let preflight = server.client.request(Method::OPTIONS, format!("{}{CHAT}", server.url));
        let preflight = preflight.header("access-control-request-method", "POST");
        let response = preflight.header("origin", origin).send().unwrap();
        response.headers().get("access-control-allow-origin").cloned()
    };
    assert_eq!(granted(page).unwrap(), page);
    assert_eq!(granted("https://x.example"), None);
}

#[test]
fn an_oversized_body_is_refused_before_it_is_sent() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = "Host: localhost\r\nConnection: close\r\nContent-Length: 60000000";
    write!(socket, "POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 413") && response.contains("48 MiB"), "{response}");
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let sandbox = Sandbox::new();
    sandbox.coli(["serve", "--host", "0.0.0.0", "--port", "0"]).fails_with(&["--api-key"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    sandbox.coli(["serve", "--port", &port]).fails_with(&[&port, "--port"]);
    sandbox.copy(&["granitemoe"], "bare");
    sandbox.coli(["serve", "--port", "0", "--model", "bare"]).fails_with(&["tokenizer.json"]);
}
