//! Queues, slow models, and clients or servers that go away.

use std::time::Duration;

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

/// A model that waits for its disk, so that a reply lasts without using the CPU.
const SLOW: [&str; 4] = ["--cap", "0", "--disk-limit", "2"];

fn endless() -> Value {
    with(&saying("Hi"), json!({ "max_tokens": 30_000, "logit_bias": { "41": 100 } }))
}

fn says_something(event: &Value) -> bool {
    event["choices"][0]["delta"]["content"] == "A"
}

#[test]
fn queued_requests_are_kept_alive_and_a_full_queue_is_429() {
    let sandbox = Sandbox::new();
    let flags = [&SLOW[..], &["--max-running", "1", "--max-queue", "4"]].concat();
    let server = Server::start(&sandbox, &flags);
    let running = server.open(CHAT, &endless());
    let (chat, message) = (server.open(CHAT, &saying("Hi")), server.open(MESSAGES, &saying("Hi")));
    let others = [RESPONSES, OLLAMA_CHAT].map(|route| server.open(route, &saying("Hi")));
    assert_eq!(chat.headers()["x-accel-buffering"], "no");
    assert_eq!(chat.headers()["x-request-id"], chat.headers()["request-id"]);
    let refused = server.post(CHAT).json(&saying("Hi")).send().unwrap();
    assert_eq!(refused.status(), 429);
    assert!(refused.headers().contains_key("retry-after"));

    let (mut chat, mut message) = (events(chat), events(message));
    assert_eq!(chat.nth(1).unwrap()["choices"][0]["delta"], json!({}));
    assert_eq!(message.nth(1).unwrap()["type"], "ping");
    assert_eq!(message.next().unwrap()["content_block"]["type"], "text");
    assert_eq!(message.next().unwrap()["delta"], json!({ "type": "text_delta", "text": "" }));
    let [mut response, mut lines] = others.map(events);
    assert_eq!(response.nth(2).unwrap()["type"], "response.in_progress");
    assert_eq!(lines.next().unwrap()["message"], json!({ "role": "assistant", "content": "" }));
    drop(running);
    assert_eq!(response.last().unwrap()["type"], "response.incomplete");
    assert_eq!(lines.last().unwrap()["done"], true);
    assert_eq!(chat.last().unwrap(), "[DONE]");
    assert_eq!(message.last().unwrap()["type"], "message_stop");
    assert_eq!(server.scheduler()["totals"]["cancelled"], 1);
}

#[test]
fn a_plain_request_is_cancelled_when_its_client_leaves() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &SLOW);
    let impatient = server.post(CHAT).json(&endless()).timeout(Duration::from_secs(2));
    assert!(impatient.send().unwrap_err().is_timeout());
    server.wait_until_idle();
    assert_eq!(server.scheduler()["totals"]["completed"], 0);
}

#[test]
fn a_client_that_stops_reading_blocks_nobody() {
    let sandbox = Sandbox::new();
    let server =
        Server::start(&sandbox, &["--max-running", "8", "--model-id", &"m".repeat(20_000)]);
    // The long name makes these 16 MB, more than the sockets' buffers hold.
    let unread = server.open(CHAT, &with(&endless(), json!({ "max_tokens": 100, "n": 8 })));
    assert_eq!(server.ask(CHAT, &saying("Hi"))["usage"]["completion_tokens"], 12);
    server.wait_until_idle();
    assert_eq!(events(unread).filter(says_something).count(), 800);
}

#[test]
fn long_tool_histories_are_answered_and_a_slow_template_holds_up_nobody() {
    let sandbox = Sandbox::new();
    let path = sandbox.copy(&["granitemoe", "tiny-chat"], "tiny").join("chat_template.jinja");
    let stall = "{% if messages[0].content == 'STALL' %}\
        {% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}";
    std::fs::write(&path, stall.to_owned() + &std::fs::read_to_string(&path).unwrap()).unwrap();
    let server = Server::start(&sandbox, &["--ram", "4", "--ctx", "4096"]);

    // The results come in the reverse order of their calls, the worst case for matching them.
    let calls = (0..24_000).map(|id| json!({ "id": id.to_string(), "function": { "name": "f" } }));
    let results =
        (0..24_000).rev().map(|id| json!({ "role": "tool", "tool_call_id": id.to_string() }));
    let asking = json!({ "role": "assistant", "tool_calls": calls.collect::<Value>() });
    let messages: Value = [asking].into_iter().chain(results).collect();
    let history = json!({ "messages": messages });
    let refusal = server.post(CHAT).json(&history).answers(400);
    assert_eq!(refusal["error"]["code"], "context_length_exceeded");

    // These outnumber the threads that serve sockets, and their work outlasts their clients.
    for _ in 0..3 {
        let impatient =
            server.post(CHAT).json(&saying("STALL")).timeout(Duration::from_millis(300));
        assert!(impatient.send().unwrap_err().is_timeout());
    }
    assert_eq!(server.ask(CHAT, &saying("Hi"))["usage"]["completion_tokens"], 12);
}

#[test]
fn a_failure_in_mid_stream_is_an_error_event() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &SLOW);
    let mut stream = events(server.open(CHAT, &endless()));
    stream.find(says_something).unwrap();
    let [response, lines] = [RESPONSES, OLLAMA_CHAT].map(|route| server.open(route, &endless()));
    let weights = sandbox.path("tiny/model.safetensors");
    std::fs::File::options().write(true).open(weights).unwrap().set_len(100).unwrap();
    let error = &stream.last().unwrap()["error"];
    assert!(error["message"].as_str().unwrap().contains("model.safetensors"), "{error}");
    assert_eq!(events(response).last().unwrap()["response"]["error"]["code"], "server_error");
    assert!(events(lines).last().unwrap()["error"].is_string());
    server.get("/health").answers(200);
}

#[cfg(unix)]
#[test]
fn sigterm_lets_an_open_reply_finish_and_takes_no_new_one() {
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &[&SLOW[..], &["--drain-timeout", "3600"]].concat());
    let stream = events(server.open(CHAT, &with(&endless(), json!({ "max_tokens": 8 }))));
    server.daemon.send_sigterm();
    eventually("a refused connection", || server.get("/ready").send().err());
    assert_eq!(stream.filter(says_something).count(), 8);
    assert!(eventually("the process end", || server.daemon.child.try_wait().unwrap()).success());
}

#[cfg(unix)]
#[test]
fn past_the_deadline_a_stopping_server_tells_its_clients_and_saves_their_prompts() {
    let sandbox = Sandbox::new();
    let mut server = Server::start(&sandbox, &[&SLOW[..], &["--drain-timeout", "1"]].concat());
    let question = saying(&"Hi there. ".repeat(30));
    let long = with(&endless(), json!({ "messages": question["messages"] }));
    let mut stream = events(server.open(CHAT, &long));
    stream.find(says_something).unwrap();
    assert!(server.daemon.terminate().success());
    assert_eq!(stream.last().unwrap()["error"]["code"], "engine_stopped");
    let usage = &Server::start(&sandbox, &[]).ask(CHAT, &question)["usage"];
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0));
}
