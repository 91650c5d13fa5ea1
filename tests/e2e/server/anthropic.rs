//! Anthropic's routes.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

#[test]
fn a_message_equals_the_chat_completion_and_its_own_stream() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let body = with(
        &saying("Hi"),
        json!({ "system": "Be brief.", "logit_bias": { "3": -100, "4": -100 } }),
    );
    let message = server.ask(MESSAGES, &body);
    let messages = json!([{ "role": "system", "content": "Be brief." }, body["messages"][0]]);
    let chat = server.ask(CHAT, &with(&body, json!({ "messages": messages })));
    let text = &chat["choices"][0]["message"]["content"];
    assert_eq!(message["content"], json!([{ "type": "text", "text": text }]));
    assert_eq!(message["stop_reason"], "max_tokens");
    let counted = server.ask("/v1/messages/count_tokens", &body);
    assert_eq!(counted["input_tokens"], chat["usage"]["prompt_tokens"]);

    let stream = server.stream(MESSAGES, &body);
    assert_eq!(joined(&stream, "/delta/text"), *text);
    let mut kinds: Vec<_> = stream.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.retain(|&kind| kind != "ping");
    kinds.dedup();
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(kinds.join(" "), format!("message_start {block} message_delta message_stop"));
    assert_eq!(stream[stream.len() - 2]["usage"]["input_tokens"], 1);
}

#[test]
fn stops_thinking_and_a_begun_reply() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let body = with(&saying("Hi"), json!({ "max_tokens": 3, "logit_bias": { "41": 100 } }));
    let stopped = server.ask(MESSAGES, &with(&body, json!({ "stop_sequences": ["AA"] })));
    assert_eq!(stopped["stop_reason"], "stop_sequence");
    assert_eq!(stopped["stop_sequence"], "AA");

    let thinking = json!({ "thinking": { "type": "enabled", "budget_tokens": 1024 } });
    assert_eq!(server.ask(MESSAGES, &with(&body, thinking))["content"][0]["thinking"], "AAA");

    let count =
        |body: &Value| server.ask("/v1/messages/count_tokens", body)["input_tokens"].as_u64();
    let begun = json!([body["messages"][0], { "role": "assistant", "content": "XYZ" }]);
    assert_eq!(count(&with(&body, json!({ "messages": begun }))), count(&body).map(|n| n + 3));
}

#[test]
fn a_forced_tool_is_a_tool_use_block() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let tools = json!([{ "name": "zip", "input_schema": only("code", "02134") }]);
    let forced = json!({ "tools": tools, "tool_choice": { "type": "tool", "name": "zip" } });
    let body = to_the_end(&with(&saying("Where?"), forced));
    let message = server.ask(MESSAGES, &body);
    assert_eq!(message["stop_reason"], "tool_use");
    assert_eq!(message["content"][0]["input"], json!({ "code": "02134" }));
    let stream = server.stream(MESSAGES, &body);
    assert_eq!(joined(&stream, "/content_block/name"), "zip");
    assert_eq!(joined(&stream, "/delta/partial_json"), r#"{"code":"02134"}"#);

    let image = json!([{ "role": "user", "content": [{ "type": "image", "source": {} }] }]);
    let refusal = server.post(MESSAGES).json(&json!({ "messages": image })).answers(400);
    assert_eq!(refusal["type"], "error");
    assert!(refusal["error"]["message"].as_str().unwrap().contains("an image has no data"));
}
