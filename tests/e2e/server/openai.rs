//! OpenAI's routes.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::{Sandbox, fixture, read_f32, read_json};

const DELTA: &str = "/choices/0/delta/content";

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

#[test]
fn logprobs_match_the_reference_logits() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--exact"]);
    let prompt = read_json(&fixture("granitemoe/tokens.json"));
    let logits = read_f32(&fixture("granitemoe/logits.f32"));
    let last = &logits[logits.len() - 123..];
    let normaliser = last.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    // Token 41 is "A". The bias chooses it, and must not show in its log-probability.
    let body =
        json!({ "prompt": prompt, "max_tokens": 1, "logprobs": 3, "logit_bias": { "41": 100 } });
    let choice = &server.ask(COMPLETIONS, &body)["choices"][0];
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!("A"), &json!("length")));
    let logprob = choice["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    assert!((logprob - (f64::from(last[41]) - normaliser)).abs() < 4e-3);
}

#[test]
fn a_stream_equals_the_plain_reply() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--model-id", "org/tiny"]);
    let body = with(&saying("Hello"), json!({ "max_tokens": 80 }));
    let (plain, stream) = (server.ask(CHAT, &body), server.stream(CHAT, &body));
    assert_eq!(joined(&stream, DELTA), content(&plain));
    assert_eq!(stream[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&stream, "/choices/0/finish_reason"), "length");
    let [.., usage, done] = &stream[..] else { panic!() };
    let prompt = plain["usage"]["prompt_tokens"].as_u64().unwrap();
    let expected = json!({
        "prompt_tokens": prompt, "completion_tokens": 80, "total_tokens": prompt + 80,
        "prompt_tokens_details": { "cached_tokens": prompt - 1 },
    });
    assert_eq!((&usage["usage"], done), (&expected, &json!("[DONE]")));
    assert_eq!(plain["model"], "org/tiny");
    assert_eq!(server.get("/v1/models/org/tiny").answers(200)["id"], "org/tiny");
    let listed = &server.get("/v1/models").answers(200)["data"][0];
    assert_eq!([&listed["id"], &listed["display_name"]], ["org/tiny"; 2]);
    assert_eq!(listed["max_input_tokens"].as_u64().unwrap(), listed["max_model_len"]);
    assert!(!server.daemon.log().contains("Hello"));
}

#[test]
fn characters_and_stops_that_span_tokens_come_out_whole() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let format = json!({ "type": "json_schema", "json_schema": { "schema": only("k", "é世界") } });
    let body = to_the_end(&with(&saying("Hi"), json!({ "response_format": format })));
    let cases = [
        (json!(null), r#"{"k":"é世界"}"#),
        (json!("世界"), r#"{"k":"é"#),
        (json!(["世é", "界\"", ""]), r#"{"k":"é世"#),
    ];
    for (stop, expected) in cases {
        let body = with(&body, json!({ "stop": stop }));
        let plain = server.ask(CHAT, &body);
        assert_eq!(
            (content(&plain), &plain["choices"][0]["finish_reason"]),
            (expected, &json!("stop"))
        );
        assert_eq!(joined(&server.stream(CHAT, &body), DELTA), expected);
    }
}

#[test]
fn a_required_call_is_made_and_can_be_replayed() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let function = json!({ "name": "zip", "parameters": only("code", "02134") });
    let tools = json!([{ "type": "function", "function": function }]);
    let forced = json!({ "tools": tools, "tool_choice": "required", "parallel_tool_calls": false });
    let body = to_the_end(&with(&saying("Where?"), forced));
    let choice = &server.ask(CHAT, &body)["choices"][0];
    let (message, call) = (&choice["message"], &choice["message"]["tool_calls"][0]);
    assert_eq!(
        (&choice["finish_reason"], &message["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    let arguments = call["function"]["arguments"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({ "code": "02134" }));
    let stream = server.stream(CHAT, &body);
    assert_eq!(joined(&stream, "/choices/0/delta/tool_calls/0/function/arguments"), arguments);

    let malformed = json!([{ "id": "b", "function": { "name": "zip", "arguments": "{\"co" } }]);
    let messages = json!([
        { "role": "developer", "content": [{ "type": "text", "text": "Be brief." }] },
        { "role": "user", "content": "Where?", "name": null },
        message,
        { "role": "tool", "tool_call_id": call["id"], "content": "Boston" },
        { "role": "assistant", "content": null, "tool_calls": malformed },
        { "role": "tool", "tool_call_id": "b", "content": "Bad arguments" },
        { "role": "system", "content": "Answer now." },
    ]);
    let replay = with(&saying(""), json!({ "messages": messages, "tools": tools }));
    assert_eq!(server.ask(CHAT, &replay)["usage"]["completion_tokens"], 12);
}

#[test]
fn reasoning_is_kept_apart_from_content() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let body = with(&saying("Hi"), json!({ "max_tokens": 3, "logit_bias": { "41": 100 } }));
    assert_eq!(content(&server.ask(CHAT, &body)), "AAA");
    for switch in [json!({ "enable_thinking": true }), json!({ "reasoning_effort": "low" })] {
        let body = with(&body, switch);
        let message = &server.ask(CHAT, &body)["choices"][0]["message"];
        assert_eq!(
            (&message["reasoning_content"], &message["content"]),
            (&json!("AAA"), &json!(""))
        );
        assert_eq!(
            joined(&server.stream(CHAT, &body), "/choices/0/delta/reasoning_content"),
            "AAA"
        );
    }
}

#[test]
fn choices_are_the_replies_of_consecutive_seeds() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let body = with(&saying("Hi"), json!({ "logprobs": true, "top_logprobs": 2 }));
    let three = server.ask(CHAT, &with(&body, json!({ "n": 3 })));
    assert_eq!(three["usage"]["completion_tokens"], 36);
    for index in 0..3 {
        let alone = &server.ask(CHAT, &with(&body, json!({ "seed": 3 + index })))["choices"][0];
        assert_eq!(three["choices"][index], with(alone, json!({ "index": index })));
    }
    assert_ne!(three["choices"][0]["logprobs"], three["choices"][1]["logprobs"]);

    let batch = json!({ "prompt": ["x", "y"], "n": 2, "echo": true, "max_tokens": 1, "logit_bias": { "41": 100 } });
    let choices = server.ask(COMPLETIONS, &batch)["choices"].take();
    assert_eq!(joined(choices.as_array().unwrap(), "/text"), "xAxAyAyA");
}

#[test]
fn penalties_make_a_favoured_token_give_way() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let favoured = json!({ "max_tokens": 40, "temperature": 0, "logit_bias": { "41": 40 } });
    let body = with(&saying("Hi"), favoured);
    assert_eq!(content(&server.ask(CHAT, &body)), "A".repeat(40));
    let penalised = server.ask(CHAT, &with(&body, json!({ "frequency_penalty": 2 })));
    assert!(content(&penalised).starts_with("AAA") && content(&penalised) != "A".repeat(40));
}

#[test]
fn every_reply_of_a_lossy_server_says_so() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--expert-top-k", "1"]);
    let unasked = server.post(CHAT).json(&with(&saying("Hi"), json!({ "stream": true })));
    let mut stream: Vec<_> = events(unasked.send().unwrap()).collect();
    let last_chunk = stream.remove(stream.len() - 2);
    let plain = [CHAT, MESSAGES, RESPONSES].map(|route| server.ask(route, &saying("Hi")));
    assert_eq!(server.stream(OLLAMA_CHAT, &saying("Hi")).last().unwrap()["experts_changed"], 0.5);
    for reply in plain.into_iter().chain([last_chunk]) {
        assert_eq!(reply["usage"]["experts_changed"], 0.5, "one of each token's two experts");
    }
}

#[test]
fn nulls_unknown_fields_and_huge_limits_are_taken_in_stride() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--ctx", "100"]);
    let expected = server.ask(CHAT, &saying("Hi"))["choices"].take();
    let noise = json!({
        "stop": null, "tools": null, "tool_choice": null, "response_format": null, "n": null,
        "top_p": null, "logprobs": null, "stream": null, "stream_options": null, "logit_bias": null,
        "max_completion_tokens": null, "max_tokens": 12.0, "top_k": -1, "user": 7, "metadata": [{}],
    });
    let marked = format!("\u{feff}{:#}\r\n", with(&saying("Hi"), noise));
    assert_eq!(server.post(CHAT).body(marked).answers(200)["choices"], expected);
    let endless = server.ask(CHAT, &with(&saying("Hi"), json!({ "max_tokens": 1_000_000 })));
    assert_eq!(endless["usage"]["total_tokens"], 100);
}

#[test]
fn bad_requests_name_their_cause() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--ctx", "100"]);
    let image = json!([{ "role": "user", "content": [{ "type": "image_url", "image_url": {} }] }]);
    let schema = json!({ "type": "array", "unevaluatedItems": false });
    let cases = [
        (json!({ "messages": image }), "an image has no data"),
        (json!({ "messages": [] }), "at least one message"),
        (json!({ "messages": "Hi" }), "messages: invalid type"),
        (saying("REFUSE"), "This template refuses that message."),
        (
            json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } }),
            "unevaluatedItems",
        ),
        (json!({ "tool_choice": "required" }), "no tools"),
        (json!({ "temperature": -1 }), "temperature is -1"),
        (json!({ "logit_bias": { "999": 1 } }), "token 999"),
        (json!({ "max_tokens": 0 }), "0 tokens"),
        (json!({ "n": 1e18 }), "1 to 64"),
    ];
    for (fields, cause) in cases {
        let error =
            server.post(CHAT).json(&with(&saying("Hi"), fields)).answers(400)["error"].take();
        assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {error}");
        assert_eq!(error["type"], "invalid_request_error");
    }

    let error =
        &server.post(COMPLETIONS).json(&json!({ "prompt": vec![41; 150] })).answers(400)["error"];
    assert_eq!(error["code"], "context_length_exceeded");
    // These are the words that Claude Code and LiteLLM look for.
    let opening =
        "prompt is too long: 150 tokens > 99 maximum. This model's maximum context length is 100";
    assert!(error["message"].as_str().unwrap().starts_with(opening), "{error}");
    let vast = server.post(CHAT).json(&saying(&"word ".repeat(1_000_000))).answers(400);
    assert_eq!(vast["error"]["code"], "context_length_exceeded");

    let nested = format!(r#"{{"messages": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for body in ["", "{", "[]", &nested] {
        server.post(CHAT).body(body.to_owned()).answers(400);
    }
    server.get(CHAT).answers(405);
    server.get("/v1/nothing").answers(404);
    assert!(server.post("/v1/embeddings").answers(404).to_string().contains("not offered"));
    server.get("/v1/models/other").answers(404);
}
