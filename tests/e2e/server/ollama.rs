//! Ollama's routes.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

const GENERATE: &str = "/api/generate";

fn plain(server: &Server, route: &str, body: &Value) -> Value {
    server.ask(route, &with(body, json!({ "stream": false })))
}

#[test]
fn chat_and_generate_say_what_the_other_protocols_say() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let options = json!({
        "num_predict": 12, "temperature": 1.5, "seed": 3, "ignore_eos": true, "num_ctx": 8, "stop": null,
    });
    let body = json!({
        "model": "any", "messages": saying("Hi")["messages"], "prompt": "Hi", "options": options,
        "keep_alive": -1, "think": null, "format": "", "suffix": "", "template": "",
    });
    let chat = server.ask(CHAT, &saying("Hi"));
    let expected = &chat["choices"][0]["message"]["content"];
    for (route, text) in [(OLLAMA_CHAT, "/message/content"), (GENERATE, "/response")] {
        assert_eq!(plain(&server, route, &body).pointer(text), Some(expected));
        let response = server.post(route).json(&body).send().unwrap();
        assert_eq!(response.headers()["content-type"], "application/x-ndjson");
        let lines: Vec<_> = events(response).collect();
        assert_eq!(joined(&lines, text), *expected);
        let (last, earlier) = lines.split_last().unwrap();
        assert!(earlier.iter().all(|line| line["done"] == false && line["model"] == "any"));
        assert_eq!((&last["done"], &last["done_reason"]), (&json!(true), &json!("length")));
        assert_eq!(last["prompt_eval_count"], chat["usage"]["prompt_tokens"]);
        assert_eq!(last["eval_count"], 12);
        assert!(last["total_duration"].as_u64() > last["eval_duration"].as_u64());
        assert_eq!(server.ask(route, &json!({ "model": "any" }))["done_reason"], "load");
    }
    let raw = plain(&server, GENERATE, &with(&body, json!({ "raw": true, "logprobs": true })));
    let completion =
        server.ask(COMPLETIONS, &with(&saying(""), json!({ "prompt": "Hi", "logprobs": 0 })));
    assert_eq!(raw["response"], completion["choices"][0]["text"]);
    let logprob = &completion["choices"][0]["logprobs"]["token_logprobs"][0];
    assert_eq!(raw["logprobs"][0]["logprob"], *logprob);
}

#[test]
fn thinking_formats_and_whole_calls() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let thinking = json!({ "think": "low", "max_tokens": 3, "logit_bias": { "41": 100 } });
    let message = &plain(&server, OLLAMA_CHAT, &with(&saying("Hi"), thinking))["message"];
    assert_eq!([&message["thinking"], &message["content"]], ["AAA", ""]);
    let body =
        to_the_end(&with(&saying("Hi"), json!({ "prompt": "Hi", "format": only("k", "v") })));
    assert_eq!(plain(&server, GENERATE, &body)["response"], r#"{"k":"v"}"#);

    let tools = json!([{ "function": { "name": "zip", "parameters": only("code", "02134") } }]);
    let forced = json!({ "tools": tools, "tool_choice": { "function": { "name": "zip" } } });
    let body = to_the_end(&with(&saying("Where?"), forced));
    let lines = server.stream(OLLAMA_CHAT, &body);
    let function = json!({ "index": 0, "name": "zip", "arguments": { "code": "02134" } });
    let calls = lines.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function"));
    assert_eq!(calls.collect::<Vec<_>>(), [&function]);
    assert_eq!(lines.last().unwrap()["done_reason"], "stop");

    let tokens = lines.last().unwrap()["eval_count"].as_u64().unwrap();
    let cut = plain(&server, OLLAMA_CHAT, &with(&body, json!({ "max_tokens": tokens - 8 })));
    assert!(cut["message"]["tool_calls"].is_null() && cut["message"]["content"] != "", "{cut}");
}

#[test]
fn the_model_is_described_and_errors_are_strings() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--api-key", "sesame", "--ctx", "100"]);
    let get = |path| server.get(path).bearer_auth("sesame").answers(200);
    assert!(get("/api/version")["version"].as_str().unwrap().starts_with("0."));
    let listed = &get("/api/tags")["models"][0];
    assert_eq!([&listed["name"], &listed["details"]["family"]], ["tiny:latest", "granitemoe"]);
    assert_eq!(get("/api/ps")["models"][0]["digest"], listed["digest"]);
    let post = |path, body: Value| server.post(path).bearer_auth("sesame").json(&body);
    let shown = post("/api/show", json!({ "model": "tiny" })).answers(200);
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "thinking"]));
    assert_eq!(shown["model_info"]["granitemoe.context_length"], 100);
    // This is the length of the checkpoint's data, which is all in BF16.
    assert_eq!(shown["model_info"]["general.parameter_count"], 728_064 / 2);

    for (request, status, cause) in [
        (server.get("/api/tags"), 401, "API key"),
        (server.post(OLLAMA_CHAT).json(&saying("Hi")), 401, "API key"),
        (server.get("/api/version").header("host", "x.example"), 403, "--allowed-host"),
        (post(OLLAMA_CHAT, saying(&"x".repeat(200))), 400, "too long"),
        (post(GENERATE, json!({ "prompt": "Hi", "options": { "mirostat": 2 } })), 400, "mirostat"),
        (post("/api/embed", json!({ "input": "Hi" })), 400, "not offered"),
        (post("/api/pull", json!({})), 404, "no route"),
    ] {
        let error = request.answers(status);
        assert!(error["error"].as_str().unwrap().contains(cause), "{error}");
    }
}
