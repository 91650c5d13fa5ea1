//! Writes logprobs, which have one shape in a chat and another in a text completion.

use std::sync::Arc;

use coli_engine::generate::{Logprob, PromptToken, TokenLogprobs};
use coli_text::TextModel;
use serde_json::{Map, Value, json};

use crate::lazy_json::{self, Pieces};

pub fn for_chat(tokens: Vec<TokenLogprobs>, text: Arc<TextModel>) -> Pieces {
    lazy_json::object(json!({}), vec![("content", logprob_entries(tokens, text))])
}

/// The array that a chat has as its `content`, and Ollama as its `logprobs`.
pub fn logprob_entries(tokens: Vec<TokenLogprobs>, text: Arc<TextModel>) -> Pieces {
    let content = tokens.into_iter().map(move |TokenLogprobs { chosen, top }| {
        let entry = |logprob: &Logprob| {
            let (token, bytes) = (text.decode(&[logprob.token]), text.token_bytes(logprob.token));
            json!({ "token": token, "logprob": finite(logprob), "bytes": bytes })
        };
        let mut token = entry(&chosen);
        token["top_logprobs"] = top.iter().map(entry).collect();
        lazy_json::value(token)
    });
    lazy_json::array(content)
}

/// `characters` counts the choice's tokens before these, and is moved past them. The first `unsaid`
/// characters are not in the choice's text. A prompt's first token has null for its logprobs.
pub fn for_text(
    tokens: Vec<PromptToken>,
    text: Arc<TextModel>,
    characters: &mut usize,
    unsaid: usize,
) -> Pieces {
    let offsets = tokens.iter().map(|each| {
        // A character is counted at its first byte, since a token may end inside one.
        let bytes = text.token_bytes(each.token);
        let starts = bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        std::mem::replace(characters, *characters + starts).saturating_sub(unsaid)
    });
    let offsets =
        lazy_json::array(Vec::from_iter(offsets).into_iter().map(|at| lazy_json::value(at.into())));
    let tokens: Arc<[PromptToken]> = tokens.into();
    let column = |write: fn(&PromptToken, &TextModel) -> Value| {
        let (tokens, text) = (tokens.clone(), text.clone());
        lazy_json::array(
            (0..tokens.len()).map(move |at| lazy_json::value(write(&tokens[at], &text))),
        )
    };
    let columns = vec![
        ("tokens", column(|each, text| text.decode(&[each.token]).into())),
        (
            "token_logprobs",
            column(|each, _| json!(each.logprobs.as_ref().map(|all| finite(&all.chosen)))),
        ),
        ("text_offset", offsets),
        (
            "top_logprobs",
            column(|each, text| json!(each.logprobs.as_ref().map(|all| by_text(&all.top, text)))),
        ),
    ];
    lazy_json::object(json!({}), columns)
}

/// Tokens that are parts of characters all read as U+FFFD. The likeliest of them keeps the key.
fn by_text(top: &[Logprob], text: &TextModel) -> Map<String, Value> {
    let mut entries = Map::new();
    for logprob in top {
        entries.entry(text.decode(&[logprob.token])).or_insert(finite(logprob).into());
    }
    entries
}

/// JSON has no minus infinity; OpenAI's stand-in is -9999.
fn finite(logprob: &Logprob) -> f32 {
    logprob.value.max(-9999.0)
}
