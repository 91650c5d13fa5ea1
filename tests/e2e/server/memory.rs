//! Requests that would take far more memory than their size, against a server with a low ceiling.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

const FLAGS: [&str; 6] = ["--ram", "0.5", "--ctx", "4096", "--prefix-disk", "0"];
/// What the manual says that a server with this ceiling keeps for its clients.
const RESERVE: u64 = 66_000_000;

/// Runs `clients` against a fresh server, whose peak memory must grow by less than its reserve.
fn within_the_reserve(clients: impl FnOnce(&Server)) {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &FLAGS);
    server.ask(CHAT, &saying("Hi"));
    let peak = || server.daemon.memory("VmHWM:").unwrap();
    let before = peak();
    clients(&server);
    server.ask(CHAT, &saying("Hi"));
    assert!(peak() - before < RESERVE, "from {before} to {}", peak());
}

/// Bodies of about `size` bytes, each with its bulk in another place.
fn bulky(size: usize) -> [(&'static str, String); 6] {
    let long = "word ".repeat(size / 5);
    let tool = |function: Value| json!({ "tools": [{ "function": function }] });
    let call = json!({ "function": { "name": "f", "arguments": format!("[{}0]", "0,".repeat(size / 2)) } });
    let chat = |fields| (CHAT, with(&saying("Hi"), fields).to_string());
    let message = r#"{"role":"user","content":"x"}"#;
    [
        chat(tool(json!({ "name": "f", "description": long }))),
        chat(json!({ "messages": [{ "role": "assistant", "tool_calls": [call] }] })),
        (CHAT, format!(r#"{{"messages":[{}]}}"#, vec![message; size / 30].join(","))),
        (CHAT, format!(r#"{{"tools":[{}0]}}"#, "0,".repeat(size / 2))),
        (RESPONSES, format!(r#"{{"prompt":[{}0]}}"#, "0,".repeat(size / 2))),
        (COMPLETIONS, json!({ "prompt": long, "echo": true, "n": 64 }).to_string()),
    ]
}

#[test]
fn bulky_bodies_are_refused() {
    within_the_reserve(|server| {
        for (route, body) in [300_000, 3_000_000, 15_000_000].into_iter().flat_map(bulky) {
            let response = server.post(route).body(body).send().unwrap();
            assert!([400, 413].contains(&response.status().as_u16()), "{:?}", response.text());
        }
    });
}

#[test]
fn unfinished_uploads_hold_little_and_block_nobody() {
    within_the_reserve(|server| {
        let upload = || {
            let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
            write!(socket, "POST {CHAT} HTTP/1.1\r\nContent-Length: 2000001\r\n\r\n").unwrap();
            socket.write_all(&vec![b' '; 2_000_000]).unwrap();
            socket
        };
        let _sockets = std::thread::scope(|scope| {
            let uploads = [(); 64].map(|()| scope.spawn(upload));
            uploads.map(|upload| upload.join().unwrap())
        });
        server.ask(CHAT, &saying("Hi"));
    });
}

#[test]
fn many_choices_with_logprobs_are_sent_as_they_are_written() {
    within_the_reserve(|server| {
        let fields = json!({ "n": 64, "max_tokens": 80, "logprobs": true, "top_logprobs": 20, "logit_bias": { "41": 100 } });
        let reply = server.ask(CHAT, &with(&saying("Hi"), fields));
        assert_eq!(reply["choices"][63]["logprobs"]["content"][79]["token"], "A");
    });
}

#[test]
fn the_grammars_of_open_replies_are_counted() {
    let sandbox = Sandbox::new();
    let slow = ["--cap", "0", "--disk-limit", "0.2"];
    let server = Server::start(&sandbox, &[&FLAGS[..], &slow].concat());
    let peak = || server.daemon.memory("VmHWM:").unwrap();
    let before = peak();
    // These 5 kB compile to megabytes.
    let runs: String = (0..400).map(|least| format!("a{{{least},{}}} ", least + 900)).collect();
    let grammar = format!("start: {runs}\na: \"a\" \"b\"?");
    let body =
        with(&saying("Hi"), json!({ "grammar": grammar, "stream": true, "max_tokens": 4000 }));
    let replies = (0..64).map(|_| server.post(CHAT).json(&body).send().unwrap());
    let open: Vec<_> = replies.take_while(|reply| reply.status() == 200).collect();
    assert!(open.len() > 1 && peak() - before < RESERVE, "{}: {before} to {}", open.len(), peak());
}
