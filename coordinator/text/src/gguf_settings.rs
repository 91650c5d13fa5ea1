//! A GGUF's keys, spelled as the JSON files of a publisher's folder spell the same settings.

use coli_gguf::{ARCHITECTURE_KEY, Header};
use serde_json::{Map, Value, json};

/// The families whose chat format is chosen by their `model_type`.
const MODEL_TYPES: [(&str, &str); 3] =
    [("kimi-k3", "kimi_k3"), ("glm-dsa", "glm_moe_dsa"), ("deepseek4", "deepseek_v4")];
/// A GGUF has room for few stop tokens, so these stop a reply by their spelling.
const STOPS: [&str; 2] = ["<|im_end|>", "<|endoftext|>"];
const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

pub(crate) fn tokenizer_key<'a>(header: &'a Header, key: &str) -> Option<coli_gguf::Value<'a>> {
    header.get(&format!("tokenizer.ggml.{key}"))
}

/// The items of one of the tokenizer's arrays. There are none if it is absent.
pub(crate) fn tokenizer_list<'a>(
    header: &'a Header,
    key: &str,
) -> impl Iterator<Item = coli_gguf::Value<'a>> + use<'a> {
    tokenizer_key(header, key).into_iter().flat_map(coli_gguf::Value::items)
}

/// The id of the token that `role` names, such as `eos`.
pub(crate) fn special_id(header: &Header, role: &str) -> Option<u32> {
    tokenizer_key(header, &format!("{role}_token_id"))?.integer()?.try_into().ok()
}

fn special_spelling<'a>(header: &'a Header, role: &str) -> Option<&'a str> {
    tokenizer_list(header, "tokens").nth(special_id(header, role)? as usize)?.text()
}

pub(crate) fn switch(header: &Header, key: &str) -> Option<bool> {
    Some(tokenizer_key(header, key)?.integer()? != 0)
}

/// Whether a prompt starts with BOS, as it does by default with Llama's two tokenizers.
pub(crate) fn adds_bos(header: &Header) -> bool {
    let is_llama = header.text("tokenizer.ggml.model") == Some("llama")
        || header.text("tokenizer.ggml.pre") == Some("llama-bpe");
    // Gemma 4 needs it, though its first uploads say otherwise.
    header.text("tokenizer.ggml.model") == Some("gemma4")
        || switch(header, "add_bos_token").unwrap_or(is_llama)
}

pub(crate) fn config(header: &Header) -> Value {
    let architecture = header.text(ARCHITECTURE_KEY).unwrap_or_default();
    // Kimi K2 shares DeepSeek V3's architecture.
    if architecture == "deepseek2" && header.text("tokenizer.ggml.pre") == Some("kimi-k2") {
        return json!({ "model_type": "kimi_k2" });
    }
    let known = MODEL_TYPES.iter().find(|(name, _)| *name == architecture);
    json!({ "model_type": known.map_or(architecture, |(_, model_type)| model_type) })
}

pub(crate) fn tokenizer_config(header: &Header) -> Value {
    let bos = special_spelling(header, "bos");
    let template = |key: &str| {
        let source = header.text(key).filter(|source| !source.trim().is_empty())?;
        // Uploaders take BOS out of a template, since llama.cpp adds it.
        let lacks_bos = adds_bos(header)
            && bos.is_some_and(|bos| !source.contains(bos) && !source.contains("bos_token"));
        Some(format!("{}{source}", if lacks_bos { "{{ bos_token }}" } else { "" }))
    };
    json!({
        "bos_token": bos,
        "eos_token": special_spelling(header, "eos"),
        "pad_token": special_spelling(header, "padding"),
        "unk_token": special_spelling(header, "unknown"),
        "chat_template": {
            "default": template("tokenizer.chat_template"),
            "tool_use": template("tokenizer.chat_template.tool_use"),
        },
    })
}

pub(crate) fn generation_config(header: &Header) -> Value {
    let mut stops: Vec<_> =
        ["eos", "eot", "eom"].iter().filter_map(|role| special_id(header, role)).collect();
    // Inkling has these spellings too, and they end nothing.
    if header.text(ARCHITECTURE_KEY) != Some("inkling") {
        let tokens = tokenizer_list(header, "tokens").zip(0..);
        let is_stop = |token: coli_gguf::Value| token.text().is_some_and(|t| STOPS.contains(&t));
        stops.extend(tokens.filter(|&(token, _)| is_stop(token)).map(|(_, id)| id));
    }
    let stated = SAMPLING.iter().filter_map(|(name, key)| {
        let value = header.get(&format!("general.sampling.{key}"))?;
        value.number().map(|_| (name.to_string(), value.to_json()))
    });
    stated.chain([("eos_token_id".to_owned(), stops.into())]).collect::<Map<_, _>>().into()
}
