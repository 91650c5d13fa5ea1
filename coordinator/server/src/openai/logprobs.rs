//! Writes logprobs, which have one shape in a chat and another in a text completion.

use std::sync::Arc;

use coli_engine::generate::{Logprob, TokenLogprobs};
use coli_text::TextModel;
use serde_json::{Value, json};

use crate::lazy_json::{self, Pieces};

pub fn for_chat(tokens: Vec<TokenLogprobs>, text: Arc<TextModel>) -> Pieces {
    let content = tokens.into_iter().map(move |TokenLogprobs { chosen, top }| {
        let entry = |logprob: &Logprob| {
            let (token, bytes) = (text.decode(&[logprob.token]), text.token_bytes(logprob.token));
            json!({ "token": token, "logprob": finite(logprob), "bytes": bytes })
        };
        let mut token = entry(&chosen);
        token["top_logprobs"] = top.iter().map(entry).collect();
        lazy_json::value(token)
    });
    lazy_json::object(json!({}), vec![("content", lazy_json::array(content))])
}

/// `characters` counts the choice's text before these tokens, and is moved past them.
pub fn for_text(
    tokens: Vec<TokenLogprobs>,
    text: Arc<TextModel>,
    characters: &mut usize,
) -> Pieces {
    let chosen = || tokens.iter().map(|token| &token.chosen);
    let offsets = chosen().map(|chosen| {
        // A character is counted at its first byte, since a token may end inside one.
        let bytes = text.token_bytes(chosen.token);
        let starts = bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        std::mem::replace(characters, *characters + starts)
    });
    let columns = json!({
        "tokens": chosen().map(|chosen| text.decode(&[chosen.token])).collect::<Value>(),
        "token_logprobs": chosen().map(finite).collect::<Value>(),
        "text_offset": offsets.collect::<Value>(),
    });
    let top = tokens.into_iter().map(move |token| {
        let entry = |logprob: &Logprob| (text.decode(&[logprob.token]), finite(logprob));
        lazy_json::value(token.top.iter().map(entry).collect())
    });
    lazy_json::object(columns, vec![("top_logprobs", lazy_json::array(top))])
}

/// JSON has no minus infinity; OpenAI's stand-in is -9999.
fn finite(logprob: &Logprob) -> f32 {
    logprob.value.max(-9999.0)
}
