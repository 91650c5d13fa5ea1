//! What agents replay: nothing in it may end their run.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

/// A GIF of one pixel.
const PIXEL: &str = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";

/// For each route, a conversation that ends with the user's image and one that ends with a tool's.
pub fn showing(base64: &str) -> [(&'static str, Value, Value); 4] {
    let url = if base64.contains(':') {
        base64.into()
    } else {
        format!("data:image/png;base64,{base64}")
    };
    let question = json!({ "role": "user", "content": "Look" });
    let user = |block: &Value| json!([{ "role": "user", "content": [block, "Look"] }]);
    let chat = json!({ "type": "image_url", "image_url": { "url": url } });
    let responses = json!({ "type": "input_image", "image_url": url });
    let anthropic = json!({ "type": "image", "source": { "type": "base64", "data": base64 } });
    let call =
        json!({ "role": "assistant", "tool_calls": [{ "id": "1", "function": { "name": "f" } }] });
    let forms = [
        (CHAT, user(&chat), json!([question, call, { "role": "tool", "content": [chat] }])),
        (
            RESPONSES,
            user(&responses),
            json!([
                question,
                { "type": "function_call", "call_id": "1", "name": "f", "arguments": "" },
                { "type": "function_call_output", "call_id": "1", "output": [responses] },
            ]),
        ),
        (
            MESSAGES,
            user(&anthropic),
            json!([
                question,
                { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "f" }] },
                { "role": "user", "content": [{ "type": "tool_result", "content": [anthropic] }] },
            ]),
        ),
        (
            OLLAMA_CHAT,
            json!([{ "role": "user", "content": "Look", "images": [base64] }]),
            json!([question, call, { "role": "tool", "images": [base64] }]),
        ),
    ];
    let body =
        |turns| with(&saying(""), json!({ "messages": turns, "input": turns, "stream": false }));
    forms.map(|(route, by_user, by_tool)| (route, body(by_user), body(by_tool)))
}

#[test]
fn a_blind_model_refuses_a_new_image_and_notes_one_in_a_history() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    for (route, by_user, by_tool) in showing(PIXEL) {
        let refusal = server.post(route).json(&by_user).answers(400).to_string();
        assert!(refusal.to_lowercase().contains("qwen"), "{refusal}");
        server.ask(route, &by_tool);
        let tools = json!([{ "type": "web_search_20250305", "name": "web_search" }]);
        server.ask(route, &with(&by_user, json!({ "tools": tools })));
    }
    let [(_, _, by_tool), ..] = showing(PIXEL);
    let prompt = server.ask("/detokenize", &server.ask("/tokenize", &by_tool))["prompt"].take();
    assert!(prompt.as_str().unwrap().contains("tool<|end_of_role|>[An attachment is left out: "));
}

#[test]
fn documents_unknown_blocks_and_server_tools_end_no_run() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let pdf = json!({ "type": "document", "source": { "type": "base64", "data": "JVBERi0=" } });
    let messages = json!([
        { "role": "user", "content": [pdf, { "type": "text", "text": "Read" }] },
        { "role": "assistant", "content": [
            { "type": "server_tool_use", "id": "s", "name": "web_search", "input": {} },
            { "type": "web_search_tool_result", "tool_use_id": "s", "content": [] },
            { "type": "tool_use", "id": "1", "name": "f", "input": {} },
        ]},
        { "role": "user", "content": [
            { "type": "tool_result", "tool_use_id": "1", "content": [pdf, { "type": "new" }, 7] },
        ]},
    ]);
    let body = with(&saying(""), json!({ "messages": messages }));
    let without_tools = server.ask(MESSAGES, &body)["content"].take();
    let tools = json!({ "tools": [{ "type": "web_search_20250305", "name": "web_search" }] });
    assert_eq!(server.ask(MESSAGES, &with(&body, tools))["content"], without_tools);
}

#[test]
fn a_photo_of_50_megapixels_fits_in_a_body_but_as_much_text_does_not() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--ram", "4", "--ctx", "4096"]);
    let base64 = "/9j/".to_owned() + &"A".repeat(34_000_000);
    let messages = json!([{ "role": "tool", "content": "", "images": [base64] }]);
    server.ask(OLLAMA_CHAT, &with(&saying(""), json!({ "messages": messages, "stream": false })));
    let text = json!({ "prompt": base64[..17_000_000] });
    let refusal = server.post(COMPLETIONS).json(&text).answers(413);
    assert!(refusal.to_string().contains("16 MiB of text"), "{refusal}");
}

#[test]
fn a_deferred_tool_is_described_where_it_is_loaded_and_spoils_no_prefix() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let search = json!({ "name": "search" });
    let first = with(&saying("Where?"), json!({ "tools": [search] }));
    let earlier = server.ask(MESSAGES, &first)["usage"]["input_tokens"].take();

    let zip =
        json!({ "name": "zip", "input_schema": only("code", "02134"), "defer_loading": true });
    let reference = json!({ "type": "tool_reference", "tool_name": "zip" });
    let messages = json!([
        first["messages"][0],
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "search" }] },
        { "role": "user", "content": [{ "type": "tool_result", "content": [reference] }] },
    ]);
    let choice = json!({ "type": "tool", "name": "zip" });
    let loaded = json!({ "tools": [zip, search], "messages": messages, "tool_choice": choice });
    let reply = server.ask(MESSAGES, &to_the_end(&with(&first, loaded)));
    assert_eq!(reply["content"][0]["input"], json!({ "code": "02134" }));
    assert_eq!(reply["usage"]["cache_read_input_tokens"], earlier);
    let schema = only("code", "02134").to_string().len() as u64;
    assert!(reply["usage"]["input_tokens"].as_u64() > Some(schema));
}
