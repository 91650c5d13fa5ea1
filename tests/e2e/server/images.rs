//! Images, in each protocol's form, for a model that can see.

use serde_json::{Value, json};

use super::harness::*;
use super::history::showing;
use crate::support::{Sandbox, fixture, read_json};

fn start(sandbox: &Sandbox) -> Server {
    sandbox.copy(&["qwen3.6-vision", "tiny-chat", "tiny-chat-images"], "tiny");
    Server::start(sandbox, &[])
}

/// A fixture's image, cut off after this many bytes.
fn base64_of(name: &str, bytes: usize) -> String {
    let mut file = std::fs::read(fixture(&format!("qwen3.6-vision/{name}"))).unwrap();
    file.truncate(bytes);
    let url = coli_image::Image::new(file).unwrap().to_data_url();
    url.split_once(',').unwrap().1.to_owned()
}

/// A reply's text and the length of its prompt, in any protocol.
fn said(reply: &Value) -> (String, u64) {
    let texts = [
        "/choices/0/message/content",
        "/output/0/content/0/text",
        "/content/0/text",
        "/message/content",
    ];
    let counts = [
        "/usage/prompt_tokens",
        "/usage/input_tokens",
        "/usage/cache_read_input_tokens",
        "/prompt_eval_count",
    ];
    let text = texts.iter().find_map(|place| reply.pointer(place)?.as_str());
    (text.unwrap().into(), counts.iter().filter_map(|place| reply.pointer(place)?.as_u64()).sum())
}

#[test]
fn every_protocol_shows_the_same_image_and_counts_its_tokens() {
    let sandbox = Sandbox::new();
    let server = start(&sandbox);
    let grids = read_json(&fixture("qwen3.6-vision/grids.json"));
    let no_reasoning = json!({ "enable_thinking": false, "logit_bias": { "4": -100, "5": -100 } });
    let ask = |route, body| said(&server.ask(route, &with(body, no_reasoning.clone())));
    let text_alone = server.ask("/tokenize", &saying("Look"))["count"].as_u64().unwrap();
    let forms = ["a.png", "b.png"].map(|name| showing(&base64_of(name, usize::MAX)));
    for (forms, grid) in forms.iter().zip(grids.as_array().unwrap()) {
        let expected = (ask(CHAT, &forms[0].1), ask(CHAT, &forms[0].2));
        // Four patches make a token, and a marker stands on either side.
        let patches = grid[1].as_u64().unwrap() * grid[2].as_u64().unwrap();
        assert_eq!(expected.0.1, text_alone + patches / 4 + 2);
        for (route, by_user, by_tool) in forms {
            assert_eq!((ask(route, by_user), ask(route, by_tool)), expected, "{route}");
        }
        let counted = server.ask("/v1/messages/count_tokens", &forms[2].2);
        assert_eq!(counted["input_tokens"], expected.1.1);
    }
    let images = &forms[0][3].1["messages"][0]["images"];
    let generated =
        with(&saying(""), json!({ "prompt": "Look", "images": images, "stream": false }));
    let generated = server.ask("/api/generate", &with(&generated, no_reasoning.clone()));
    assert_eq!(generated["response"], ask(CHAT, &forms[0][0].1).0);
    assert!(server.ask("/api/show", &json!({}))["capabilities"].to_string().contains("vision"));
}

#[test]
fn a_url_a_path_or_a_damaged_file_is_refused_when_new_and_noted_when_replayed() {
    let sandbox = Sandbox::new();
    let server = start(&sandbox);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/a.png", listener.local_addr().unwrap());
    let path = format!("file://{}", fixture("qwen3.6-vision/a.png").display());
    let damaged = base64_of("a.png", 200);
    for (source, cause) in [(url, "fetches no URL"), (path, "opens no path"), (damaged, "image")] {
        for (route, by_user, by_tool) in showing(&source) {
            let refusal = server.post(route).json(&by_user).answers(400).to_string();
            assert!(refusal.contains(cause), "{refusal}");
            server.ask(route, &by_tool);
        }
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
