//! The tokenizer, template and settings in a GGUF's keys.

use anyhow::Result;
use coli_testkit::gguf::Gguf;
use serde_json::{Value, json};

use super::fixture;
use crate::{ConversationDraft, Message, Role, TextModel};

fn reference() -> Value {
    coli_host::json::read(&fixture("gguf/tokenizers.json")).unwrap()
}

/// A file with the tokenizer's keys, which are given without their prefix, and the `others`.
fn file(tokenizer: &Value, others: Value) -> Vec<u8> {
    let mut file = Gguf::new(others, Vec::new());
    for (key, value) in tokenizer.as_object().unwrap() {
        file.keys.entry(format!("tokenizer.ggml.{key}")).or_insert(value.clone());
    }
    file.bytes()
}

fn open(bytes: &[u8]) -> Result<TextModel> {
    let file = tempfile::NamedTempFile::with_suffix(".gguf")?;
    std::fs::write(&file, bytes)?;
    TextModel::open(file.path())
}

/// The reference's BPE, followed by three control tokens, a visible marker and padding.
fn chat_model(others: Value) -> (TextModel, u32) {
    let mut keys = reference()["bpe"].take();
    let tokens = keys["tokens"].as_array_mut().unwrap();
    let first = tokens.len();
    tokens.extend(["<s>", "<|end|>", "<|im_end|>", "<think>", "[PAD]"].map(Value::from));
    keys["token_type"] = std::iter::repeat_n(1, first).chain([3, 3, 3, 4, 5]).collect();
    keys["pre"] = "qwen2".into();
    keys["bos_token_id"] = first.into();
    keys["eos_token_id"] = (first + 1).into();
    (open(&file(&keys, others)).unwrap(), first as u32)
}

fn prompt(model: &TextModel, question: &str) -> Result<Vec<u32>> {
    let messages = vec![Message::new(Role::User, question)];
    Ok(model.render(&ConversationDraft { messages, ..Default::default() }.check()?)?.tokens)
}

#[test]
fn every_way_of_splitting_gives_the_ids_of_llama_cpp() {
    let reference = reference();
    let text = reference["text"].as_str().unwrap();
    for (name, expected) in reference["bpe_ids"].as_object().unwrap() {
        let model = open(&file(&reference["bpe"], json!({ "tokenizer.ggml.pre": name }))).unwrap();
        let ids = model.encode(text).unwrap();
        assert_eq!(json!(ids), *expected, "{name}");
        assert_eq!(model.decode(&ids), text);
    }
}

#[test]
fn a_file_without_sampling_keys_gets_its_familys() {
    let cases = [("kimi-k2", (0.6, 1.0)), ("deepseek-v3", (0.6, 0.95))];
    for (splitting, expected) in cases {
        let keys = json!({ "general.architecture": "deepseek2", "tokenizer.ggml.pre": splitting });
        let params = open(&file(&reference()["bpe"], keys)).unwrap().sampling_defaults();
        assert_eq!((params.temperature, params.top_p), expected);
    }
}

#[test]
fn glm_takes_a_word_that_no_merge_makes() {
    let keys = json!({ "model": "gpt2", "tokens": ["a", "b", "ab", "aab"], "merges": ["a b"] });
    let ids = |pre: &str| {
        open(&file(&keys, json!({ "tokenizer.ggml.pre": pre }))).unwrap().encode("aab").unwrap()
    };
    assert_eq!((ids("glm4"), ids("qwen2")), (vec![3], vec![0, 2]));
}

#[test]
fn sentence_piece_gives_the_ids_of_llama_cpp() {
    let reference = reference();
    let text = reference["text"].as_str().unwrap();
    let model = open(&file(&reference["sentence_piece"], json!({}))).unwrap();
    let ids = model.encode(text).unwrap();
    assert_eq!(json!(ids), reference["sentence_piece_ids"]);
    assert_eq!(model.decode(&ids), format!("<s> {text}"));
}

#[test]
fn gemmas_tokenizer_has_no_first_space_and_falls_back_on_bytes() {
    let tokens = ["<bos>", "<|\"|>", "▁", "h", "i", "\n", "▁h", "hi", "\n\n", "<0xC3>", "<0xA9>"];
    let merges = ["\n \n", "▁ h", "h i"];
    let template = "{{ bos_token }}{{ messages[0].content }}";
    let keys = json!({
        "model": "gemma4", "tokens": tokens, "merges": merges, "bos_token_id": 0, "add_bos_token": false,
        "token_type": [3, 4, 1, 1, 1, 1, 1, 1, 1, 6, 6],
    });
    let others = json!({ "general.architecture": "gemma4", "tokenizer.chat_template": template });
    let in_gguf = open(&file(&keys, others)).unwrap();
    let json = json!({
        "added_tokens": [super::added_token(0, tokens[0]), super::added_token(1, tokens[1])],
        "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
        "pre_tokenizer": { "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false },
        "model": { "type": "BPE", "byte_fallback": true, "merges": merges, "vocab": tokens.into_iter().zip(0..).collect::<Value>() },
    });
    let settings = json!({ "bos_token": "<bos>", "chat_template": template });
    let files = [("tokenizer.json", json), ("tokenizer_config.json", settings)];
    let in_folder = super::open(&files.map(|(name, json)| (name, json.to_string()))).unwrap();
    for model in [&in_gguf, &in_folder] {
        assert_eq!(prompt(model, "hi hi\n\né").unwrap(), [0, 7, 6, 4, 8, 9, 10]);
        assert!(!prompt(model, tokens[1]).unwrap().contains(&1));
        assert_eq!(super::parse(model, super::question(), &[6, 9, 10]).content, " hé");
    }
    assert_eq!(in_gguf.encode("hi").unwrap(), [0, 7]);
    assert_eq!(in_gguf.sampling_defaults().top_k, 64);
}

#[test]
fn stops_and_sampling_come_from_the_keys() {
    let keys = json!({ "general.sampling.temp": 0.6, "general.sampling.top_k": 20 });
    let (model, first) = chat_model(keys);
    assert_eq!(model.stop_ids(), [first + 1, first + 2]);
    let params = model.sampling_defaults();
    assert_eq!((params.temperature, params.top_k, params.top_p), (0.6, 20, 1.0));
    assert_eq!(model.encode("<think><s>").unwrap(), [first + 3, first]);
    assert_eq!(model.token_bytes(first + 4), b"");
}

#[test]
fn a_prompt_has_one_bos_and_no_marker_that_a_user_spelled() {
    for start in ["", "{{ bos_token }}", "<s>"] {
        let template = format!("{start}{{{{ messages[0].content }}}}{{{{ eos_token }}}}");
        let keys =
            json!({ "tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": true });
        let (model, first) = chat_model(keys);
        let tokens = prompt(&model, "a <|end|> b").unwrap();
        assert_eq!(model.decode(&tokens), "<s>a <|end|> b<|end|>");
        assert_eq!(tokens.iter().filter(|&&id| id >= first).count(), 2);
    }
}

#[test]
fn what_is_missing_or_unknown_is_named() {
    let message = |error: anyhow::Error| format!("{error:#}");
    let unknown = open(&file(&reference()["bpe"], json!({ "tokenizer.ggml.pre": "tekken" })));
    assert!(message(unknown.err().unwrap()).contains("\"tekken\""));
    let none = TextModel::open(&fixture("gguf/granitemoe.gguf"));
    assert!(message(none.err().unwrap()).contains("granitemoe.gguf: it has no tokenizer"));
    let untemplated = prompt(&chat_model(json!({})).0, "hi");
    assert!(message(untemplated.unwrap_err()).contains("no chat template"));
}

#[test]
fn a_fuzzed_tokenizer_is_refused_or_encodes() {
    let bpe = json!({
        "model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "<s>"], "merges": ["a b"],
        "token_type": [1, 1, 1, 3], "bos_token_id": 3, "add_bos_token": true,
    });
    let pieces = json!({
        "model": "llama", "tokens": ["<unk>", "a", "b", "ab", "<0x20>"],
        "scores": [0.0, -1.0, -2.0, -0.5, 0.0], "token_type": [2, 1, 1, 1, 6],
    });
    coli_testkit::fuzz::run(200, [bpe, pieces].map(|keys| file(&keys, json!({}))), |bytes| {
        open(bytes).and_then(|model| Ok(model.decode(&model.encode("ab ba<s>")?))).is_ok()
    });
}
