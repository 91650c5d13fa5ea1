//! The fields that clients of other servers send: each is honoured or refused by name.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::Sandbox;

const ROUTES: [&str; 3] = [CHAT, COMPLETIONS, MESSAGES];

/// A request that every route accepts.
fn everywhere(fields: Value) -> Value {
    with(&with(&saying("Hi"), json!({ "prompt": "Hi" })), fields)
}

fn text(reply: &Value) -> &str {
    let places = ["/choices/0/message/content", "/choices/0/text", "/content/0/text"];
    places.iter().find_map(|place| reply.pointer(place)?.as_str()).unwrap_or_default()
}

#[test]
fn every_spelling_of_a_format_is_enforced_on_every_route() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let (schema, object) = (only("k", "v"), r#"{"k":"v"}"#);
    let cases = [
        (json!({ "response_format": { "type": "json_object", "schema": schema } }), object),
        (json!({ "response_format": { "type": "json_schema", "schema": schema } }), object),
        (
            json!({ "output_config": { "format": { "type": "json_schema", "schema": schema } } }),
            object,
        ),
        (json!({ "json_schema": schema, "grammar": "" }), object),
        (json!({ "guided_json": schema.to_string() }), object),
        (json!({ "structured_outputs": { "json": schema, "regex": null } }), object),
        (json!({ "guided_regex": "ab{3}" }), "abbb"),
        (json!({ "guided_choice": ["yes"] }), "yes"),
        (json!({ "structured_outputs": { "choice": ["no"] } }), "no"),
        (json!({ "grammar": r#"root ::= "x" "y""# }), "xy"),
        (json!({ "guided_grammar": r#"start: "x" "z""# }), "xz"),
    ];
    for (fields, expected) in cases {
        for route in ROUTES {
            let thinking = json!({ "enable_thinking": (route != COMPLETIONS).then_some(false) });
            let body = with(&to_the_end(&everywhere(fields.clone())), thinking);
            assert_eq!(text(&server.ask(route, &body)), expected, "{route} {body}");
        }
    }
}

#[test]
fn what_is_not_done_is_refused_by_name_unless_it_is_neutral() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let neutral = json!({
        "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5.0, "bad_words": [], "min_tokens": 0,
        "grammar": "", "repeat_last_n": 64, "logit_bias": [], "modalities": ["text"], "n": 1,
        "store": false, "context_management": { "edits": [{ "type": "clear_thinking_20251015" }] },
    });
    let refused = [
        ("typical_p", json!({ "typical_p": 0.5 })),
        ("min_tokens", json!({ "min_tokens": 5 })),
        ("repeat_last_n", json!({ "repeat_last_n": 64, "repeat_penalty": 1.1 })),
        ("structured_outputs", json!({ "structured_outputs": { "structural_tag": "{}" } })),
        ("guided_regex", json!({ "json_schema": {}, "guided_regex": "a" })),
    ];
    for route in ROUTES {
        let plain = server.ask(route, &everywhere(json!({})));
        assert_eq!(text(&server.ask(route, &everywhere(neutral.clone()))), text(&plain));
        for (name, fields) in &refused {
            let refusal = server.post(route).json(&everywhere(fields.clone())).answers(400);
            assert_eq!(refusal["error"]["param"], *name);
        }
    }
    server.post(MESSAGES).json(&everywhere(json!({ "n": 2 }))).answers(400);
    server.post(COMPLETIONS).json(&everywhere(json!({ "enable_thinking": false }))).answers(400);
}

#[test]
fn other_names_for_lengths_stops_and_seeds_are_honoured() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    for route in ROUTES {
        let say = |fields| text(&server.ask(route, &everywhere(fields))).to_owned();
        let only_a = json!({ "logit_bias": [[41, 100]], "max_tokens": null, "n_predict": 3 });
        assert_eq!(say(only_a.clone()), "AAA");
        assert_eq!(say(with(&only_a, json!({ "stop_token_ids": [41] }))), "");
        assert_eq!(say(json!({ "repeat_penalty": 50 })), say(json!({ "repetition_penalty": 50 })));
        let unseeded = json!({ "seed": -1, "temperature": 100, "max_tokens": 40 });
        assert_ne!(say(unseeded.clone()), say(unseeded));
    }
}

#[test]
fn reasoning_is_switched_limited_and_hidden() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let body = with(&saying("Hi"), json!({ "max_tokens": 8, "logit_bias": { "41": 100 } }));
    let reasoning = |fields| {
        let body = with(&body, fields);
        let chat = server.ask(CHAT, &body)["choices"][0]["message"]["reasoning_content"].take();
        assert_eq!(chat, server.ask(MESSAGES, &body)["content"][0]["thinking"], "{body}");
        chat
    };
    assert_eq!(
        reasoning(json!({ "chat_template_kwargs": { "enable_thinking": true } })),
        "AAAAAAAA"
    );
    assert_eq!(reasoning(json!({ "thinking": { "type": "enabled", "budget_tokens": 2 } })), "AA");
    assert_eq!(reasoning(json!({ "enable_thinking": true, "thinking_token_budget": 3 })), "AAA");
    assert!(
        reasoning(json!({ "thinking": { "type": "disabled" }, "reasoning_effort": "low" }))
            .is_null()
    );
    assert!(reasoning(json!({ "enable_thinking": true, "include_reasoning": false })).is_null());
}

#[test]
fn template_variables_reach_the_template() {
    let sandbox = Sandbox::new();
    let folder = sandbox.copy(&["granitemoe", "tiny-chat"], "tiny");
    let template = "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}";
    std::fs::write(folder.join("chat_template.jinja"), template).unwrap();
    let server = Server::start(&sandbox, &[]);
    let body = with(&saying("XY"), json!({ "chat_template_kwargs": { "greeting": "ABC" } }));
    assert_eq!(server.ask(CHAT, &body)["usage"]["prompt_tokens"], 5);
    assert_eq!(server.ask("/v1/messages/count_tokens", &body)["input_tokens"], 5);
}

#[test]
fn half_an_emoji_is_a_replacement_character_wherever_it_stands() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let fields = json!({ "prompt": "a\u{fffd}", "stop": "\u{fffd}z", "\u{fffd}": 1 });
    let body = with(&saying("a\u{fffd}"), fields);
    for route in ROUTES {
        let cut = body.to_string().replace('\u{fffd}', r"\ud83c");
        assert_eq!(
            text(&server.post(route).body(cut).answers(200)),
            text(&server.ask(route, &body))
        );
    }
}

#[test]
fn blocks_that_are_text_at_heart_become_text() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let reply = |block: Value| {
        let call = json!({ "type": "tool_use", "id": "t", "name": "find", "input": {} });
        let result = json!({ "type": "tool_result", "tool_use_id": "t", "content": [block] });
        let messages = json!([
            { "role": "user", "content": "Hi" },
            { "role": "assistant", "content": [call] },
            { "role": "user", "content": [result] },
        ]);
        server.ask(MESSAGES, &with(&saying(""), json!({ "messages": messages })))["content"].take()
    };
    let reference = json!({ "type": "tool_reference", "tool_name": "rename" });
    assert_eq!(reply(reference), reply("The tool rename is available.".into()));
    let document =
        json!({ "type": "document", "title": "T", "source": { "type": "text", "data": "D" } });
    assert_eq!(reply(document), reply("T\nD\n".into()));
}

#[test]
fn a_salt_or_an_opt_out_keeps_a_prompt_from_being_shared() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let is_cached = |fields| {
        let usage = server.ask(MESSAGES, &with(&saying("Hello"), fields))["usage"].take();
        usage["cache_read_input_tokens"] != 0
    };
    assert!(!is_cached(json!({ "cache_prompt": false })) && !is_cached(json!({})));
    assert!(is_cached(json!({})) && !is_cached(json!({ "cache_prompt": false })));
    assert!(!is_cached(json!({ "cache_salt": "a" })) && is_cached(json!({ "cache_salt": "a" })));
    assert!(!is_cached(json!({ "cache_salt": "b" })));
}

#[test]
fn an_extreme_schema_is_enforced_or_refused_and_the_server_goes_on() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let link = |at: usize| (format!("d{at}"), json!({ "$ref": format!("#/$defs/d{}", at + 1) }));
    let end = ("d2000".to_owned(), json!({ "type": "object" }));
    let chain: Value = (0..2000).map(link).chain([end]).collect();
    let optional: Value =
        (0..400).map(|at| (format!("p{at}"), json!({ "type": "null" }))).collect();
    for (schema, statuses) in [
        (json!({ "$ref": "#/$defs/d0", "$defs": chain }), &[200, 400][..]),
        (json!({ "type": "object", "properties": optional }), &[200]),
        (json!({ "$ref": "#" }), &[400]),
    ] {
        let body =
            with(&to_the_end(&saying("Hi")), json!({ "json_schema": schema, "max_tokens": 8 }));
        let response = server.post(CHAT).json(&body).send().unwrap();
        let (status, text) = (response.status().as_u16(), response.text().unwrap());
        assert!(statuses.contains(&status), "{status}: {text}");
    }
    server.ask(CHAT, &saying("Hi"));
}

#[test]
fn a_format_that_comes_to_a_dead_end_is_the_requests_fault() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    // The tiny vocabulary has no token for the snowman's bytes.
    let body = json!({ "prompt": "Hi", "guided_regex": "ab☃" });
    let refusal = server.post(COMPLETIONS).json(&body).answers(400);
    assert!(refusal["error"]["message"].as_str().unwrap().contains("cannot hold"), "{refusal}");
}
