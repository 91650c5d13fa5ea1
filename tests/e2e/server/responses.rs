//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

fn kinds(stream: &[Value]) -> String {
    let kinds = stream.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]);
    let mut kinds: Vec<_> = kinds.filter(|&kind| kind != "in_progress").collect();
    kinds.dedup();
    kinds.join(" ")
}

fn deltas(stream: &[Value], kind: &str) -> String {
    let of_kind = stream.iter().filter(|event| event["type"] == format!("response.{kind}.delta"));
    of_kind.map(|event| event["delta"].as_str().unwrap()).collect()
}

#[test]
fn reasoning_and_text_are_items_and_the_stream_adds_up_to_them() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let fields = json!({
        "instructions": "Be brief.", "reasoning": { "effort": "low", "max_tokens": 2 },
        "max_tokens": null, "max_output_tokens": 8, "logit_bias": { "41": 100 }, "store": true,
    });
    let body = with(&saying("Hi"), fields);
    let plain = server.ask(RESPONSES, &body);
    let chat = server.ask(CHAT, &with(&body, json!({ "system": "Be brief." })));
    let message = &chat["choices"][0]["message"];
    assert_eq!(plain["output"][0]["content"], json!([{ "type": "reasoning_text", "text": "AA" }]));
    assert_eq!(plain["output"][1]["content"][0]["text"], message["content"]);
    assert_eq!(plain["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(plain["usage"]["total_tokens"], chat["usage"]["total_tokens"]);
    assert_eq!(plain["usage"]["output_tokens_details"]["reasoning_tokens"], 2);
    let counted = server.ask("/v1/responses/input_tokens", &body);
    assert_eq!(counted["input_tokens"], chat["usage"]["prompt_tokens"]);

    let stream = server.stream(RESPONSES, &body);
    let item = |kind| {
        format!(
            "output_item.added content_part.added {kind}.delta {kind}.done content_part.done \
             output_item.done"
        )
    };
    let (reasoning, text) = (item("reasoning_text"), item("output_text"));
    assert_eq!(kinds(&stream), format!("created {reasoning} {text} incomplete"));
    assert_eq!(deltas(&stream, "output_text"), message["content"]);
    assert!(stream.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
    let last = &stream.last().unwrap()["response"];
    assert_eq!(last["id"], stream[0]["response"]["id"]);
    let done = stream.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), last["output"]);
    assert_ne!(last["usage"]["input_tokens_details"]["cached_tokens"], 0);
}

#[test]
fn a_call_keeps_its_namespace_and_its_replay_is_one_turn() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let zip = json!({ "type": "function", "name": "zip", "parameters": only("code", "02134") });
    let tools =
        json!([{ "type": "web_search" }, { "type": "namespace", "name": "maps", "tools": [zip] }]);
    let forced = json!({ "tools": tools, "tool_choice": { "type": "function", "name": "zip" } });
    let body = to_the_end(&with(&saying("Where?"), forced));
    let plain = server.ask(RESPONSES, &body);
    let call = &plain["output"][0];
    assert_eq!(plain["status"], "completed");
    assert_eq!([&call["namespace"], &call["name"]], ["maps", "zip"]);
    assert_eq!(call["arguments"], r#"{"code":"02134"}"#);
    let stream = server.stream(RESPONSES, &body);
    assert_eq!(deltas(&stream, "function_call_arguments"), call["arguments"]);
    let events = "function_call_arguments.delta function_call_arguments.done";
    assert_eq!(
        kinds(&stream),
        format!("created output_item.added {events} output_item.done completed")
    );

    let input = json!([
        { "role": "user", "content": [{ "type": "input_text", "text": "Where?" }] },
        { "type": "web_search_call", "id": "ws" },
        { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Hm" }] },
        { "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "So" }] },
        call,
        { "type": "function_call_output", "call_id": call["call_id"], "output": "Boston" },
    ]);
    let function = json!({ "name": "maps__zip", "arguments": call["arguments"] });
    let messages = json!([
        { "role": "user", "content": "Where?" },
        { "role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": [{ "function": function }] },
        { "role": "tool", "content": "Boston" },
    ]);
    let history = with(&saying(""), json!({ "input": input, "messages": messages }));
    let prompt = server.ask(RESPONSES, &history)["usage"]["input_tokens"].as_u64().unwrap();
    let usage = &server.ask(CHAT, &history)["usage"];
    assert_eq!(usage["prompt_tokens"], prompt);
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], prompt - 1);
}

#[test]
fn a_custom_tool_gets_free_text() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let forced = json!({
        "tools": [{ "type": "custom", "name": "patch" }],
        "tool_choice": { "type": "custom", "name": "patch" },
    });
    // A closing brace is the model's favourite, and then a quote, so that the text is short.
    let steered =
        json!({ "logit_bias": { "101": 100, "10": 90 }, "frequency_penalty": 2, "temperature": 0 });
    let body = with(&to_the_end(&with(&saying("Hi"), forced)), steered);
    let call = &server.ask(RESPONSES, &body)["output"][0];
    assert_eq!([&call["type"], &call["name"]], ["custom_tool_call", "patch"]);
    let input = call["input"].as_str().unwrap();
    assert!(input.starts_with('}') && input.chars().all(|c| c == '}'), "{call}");
    assert_eq!(deltas(&server.stream(RESPONSES, &body), "custom_tool_call_input"), input);
}

#[test]
fn a_text_format_is_enforced_and_stored_state_is_refused() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let format = json!({ "type": "json_schema", "name": "n", "schema": only("k", "v") });
    let text = json!({ "text": { "format": format, "verbosity": "low" } });
    let reply = server.ask(RESPONSES, &to_the_end(&with(&saying("Hi"), text)));
    assert_eq!(reply["output"][0]["content"][0]["text"], r#"{"k":"v"}"#);

    for (name, value) in [
        ("previous_response_id", json!("resp_1")),
        ("background", json!(true)),
        ("input", json!([{ "type": "item_reference", "id": "msg_1" }])),
    ] {
        let error =
            &server.post(RESPONSES).json(&with(&saying("Hi"), json!({ name: value }))).answers(400)
                ["error"];
        assert_eq!(error["param"], name);
        assert!(error["message"].as_str().unwrap().contains("keeps no"), "{error}");
    }
    server.get("/v1/responses/resp_1").answers(404);
}
