//! The tokenizer's routes, and the logprobs of a prompt.

use serde_json::{Value, json};

use super::harness::*;
use crate::support::{Sandbox, fixture, read_f32, read_json};

#[test]
fn an_echo_has_the_reference_logprobs_of_its_prompt() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--exact"]);
    let prompt: Vec<usize> =
        serde_json::from_value(read_json(&fixture("granitemoe/tokens.json"))).unwrap();
    let logits = read_f32(&fixture("granitemoe/logits.f32"));
    let prompts = [&prompt[..], &prompt[..5]];
    // The bias makes the reply a stop token. A harness cuts the last entry off whatever it is.
    let body =
        json!({ "prompt": prompts, "echo": true, "logprobs": 1, "logit_bias": { "0": 100 } });
    for generated in [0, 1] {
        let body = with(&body, json!({ "max_tokens": generated }));
        let reply = server.ask(COMPLETIONS, &body);
        for (choice, prompt) in reply["choices"].as_array().unwrap().iter().zip(prompts) {
            let column = |name: &str| choice["logprobs"][name].as_array().unwrap();
            let (chosen, top) = (column("token_logprobs"), column("top_logprobs"));
            assert_eq!([chosen.len(), top.len()], [prompt.len() + generated; 2]);
            assert!(chosen[0].is_null() && top[0].is_null());
            for (at, row) in (1..prompt.len()).zip(logits.chunks(123)) {
                let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
                let is_near = |value: &Value, logit: f32| {
                    (value.as_f64().unwrap() - (f64::from(logit) - total)).abs() < 4e-3
                };
                assert!(is_near(&chosen[at], row[prompt[at]]));
                let best = top[at].as_object().unwrap().values().next().unwrap();
                assert!(is_near(best, row.iter().copied().fold(f32::MIN, f32::max)));
            }
        }
        let stream = server.stream(COMPLETIONS, &with(&body, json!({ "prompt": prompt })));
        let parts = stream.iter().filter_map(|e| e.pointer("/choices/0/logprobs/token_logprobs"));
        let streamed: Value = parts.flat_map(|part| part.as_array().unwrap().clone()).collect();
        assert_eq!(streamed, reply["choices"][0]["logprobs"]["token_logprobs"]);
    }
    let text = json!({ "prompt": "abc", "echo": true, "max_tokens": 0 });
    let choice = &server.ask(COMPLETIONS, &text)["choices"][0];
    assert_eq!((&choice["text"], &choice["logprobs"]), (&json!("abc"), &Value::Null));
    let scored = server.ask(COMPLETIONS, &with(&text, json!({ "logprobs": 0 })));
    assert_eq!(scored["choices"][0]["logprobs"]["text_offset"], json!([0, 1, 2]));
}

#[test]
fn texts_and_conversations_are_tokenized_and_counted_past_the_context() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--ctx", "100"]);
    let text = "AB<think>";
    let counted = json!({ "count": 3, "max_model_len": 100, "tokens": [41, 42, 4] });
    assert_eq!(server.ask("/tokenize", &json!({ "prompt": text })), counted);
    let pieces = server.ask("/tokenize", &json!({ "content": text, "with_pieces": true }));
    assert_eq!(pieces["tokens"][2], json!({ "id": 4, "piece": "<think>" }));
    assert_eq!(server.ask("/detokenize", &counted), json!({ "prompt": text, "content": text }));
    server.post("/detokenize").json(&json!({ "tokens": [123] })).answers(400);
    assert_eq!(server.get("/tokenizer_info").answers(200)["eos_token"], "<|end_of_text|>");

    let prompt = server.ask(CHAT, &saying("x"))["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(server.ask("/tokenize", &saying("x"))["count"], prompt);
    let count = |length: usize| {
        let counted = server.ask("/v1/messages/count_tokens", &saying(&"x".repeat(length)));
        counted["input_tokens"].as_u64().unwrap()
    };
    assert_eq!(count(1000), prompt + 999);
    assert!(count(400_000).abs_diff(400_000) < 4000);
}
