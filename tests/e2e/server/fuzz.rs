//! Damaged request bodies: each is answered or refused, and none is the server's fault.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

fn schema() -> Value {
    json!({
        "type": "object", "required": ["zip"], "$defs": { "Unit": { "enum": ["C", "F"] } },
        "properties": {
            "zip": { "type": "string", "pattern": "[0-9]{5}" },
            "days": { "type": "array", "maxItems": 2, "items": { "type": "integer", "maximum": 9 } },
            "unit": { "$ref": "#/$defs/Unit" },
        },
    })
}

fn fuzz(path: &str, samples: &[Value]) {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--ngen", "2", "--prefix-disk", "0"]);
    coli_testkit::fuzz::run(60, samples.iter().map(Value::to_string), |body| {
        let response = server.post(path).body(body.to_vec()).send().unwrap();
        let (status, text) = (response.status(), response.text().unwrap());
        let is_answered =
            status == 200 && !text.contains(r#""error":{"#) && !text.contains(r#"{"error":"#);
        assert!(is_answered || status == 400, "{status}: {text}");
        is_answered
    });
    assert!(!server.daemon.log().contains("panicked"));
}

#[test]
fn a_fuzzed_chat_is_answered_or_refused() {
    let call = json!({ "id": "1", "function": { "name": "w", "arguments": "{\"zip\": \"1\"}" } });
    let with_tools = json!({
        "messages": [
            { "role": "developer", "content": [{ "type": "text", "text": "Be brief." }] },
            { "role": "user", "content": "Hi", "name": "a" },
            { "role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "1", "content": "17" },
        ],
        "tools": [{ "type": "function", "function": { "name": "w", "parameters": schema() } }],
        "tool_choice": { "type": "function", "function": { "name": "w" } },
        "parallel_tool_calls": false, "reasoning_effort": "low", "stream": true,
    });
    let format = json!({ "type": "json_schema", "json_schema": { "schema": schema() } });
    let fields = json!({ "response_format": format, "logprobs": true, "top_logprobs": 2 });
    fuzz(CHAT, &[with_tools, with(&saying("Hi"), fields)]);
}

#[test]
fn a_fuzzed_completion_is_answered_or_refused() {
    let sampled = json!({
        "prompt": [[7, 8], [9]], "n": 2, "seed": 1, "temperature": 0.7, "top_p": 0.9, "top_k": 5,
        "min_p": 0.1, "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1,
        "logit_bias": { "41": 5 }, "logprobs": 2,
    });
    let echoed = json!({ "prompt": [7, 8], "echo": true, "stop": ["a", "é"], "max_tokens": 1 });
    fuzz(COMPLETIONS, &[sampled, echoed]);
}

#[test]
fn a_fuzzed_message_is_answered_or_refused() {
    let call = json!({ "type": "tool_use", "id": "1", "name": "w", "input": { "zip": "1" } });
    let result = json!({ "type": "tool_result", "tool_use_id": "1", "content": "17" });
    let sample = json!({
        "system": [{ "type": "text", "text": "Be brief." }],
        "messages": [
            { "role": "user", "content": "Hi" },
            { "role": "assistant", "content": [{ "type": "thinking", "thinking": "Hm" }, call] },
            { "role": "user", "content": [result] },
        ],
        "tools": [{ "name": "w", "input_schema": schema() }], "tool_choice": { "type": "any" },
        "thinking": { "type": "enabled" }, "stop_sequences": ["x"], "max_tokens": 2, "stream": true,
    });
    fuzz(MESSAGES, &[sample]);
}

#[test]
fn a_fuzzed_response_is_answered_or_refused() {
    let function = json!({ "type": "function", "name": "w", "parameters": schema() });
    let sample = json!({
        "instructions": "Be brief.",
        "input": [
            { "role": "user", "content": [{ "type": "input_image", "image_url": "data:," }] },
            { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "Hm" }] },
            { "type": "function_call", "call_id": "1", "namespace": "n", "name": "w", "arguments": "{}" },
            { "type": "function_call_output", "call_id": "1", "output": "17" },
        ],
        "tools": [
            { "type": "namespace", "name": "n", "description": "N", "tools": [function] },
            { "type": "custom", "name": "c", "format": { "definition": "start: /a/" } },
        ],
        "text": { "format": { "type": "json_object" } }, "stream": true,
    });
    fuzz(RESPONSES, &[sample]);
}

#[test]
fn a_fuzzed_ollama_chat_is_answered_or_refused() {
    let call = json!({ "function": { "name": "w", "arguments": { "zip": "1" } } });
    let sample = json!({
        "messages": [
            { "role": "user", "content": "Hi", "images": ["iVBOR"] },
            { "role": "assistant", "thinking": "Hm", "tool_calls": [call] },
            { "role": "tool", "tool_name": "w", "content": "17" },
        ],
        "format": schema(), "think": true, "options": { "num_predict": 2, "stop": ["x"] },
    });
    fuzz(OLLAMA_CHAT, &[sample]);
}
