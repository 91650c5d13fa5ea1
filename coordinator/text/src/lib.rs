//! Everything between text and token ids: tokenizers, chat formats, reply parsing and grammars.

mod byte_alphabet;
mod constraint;
mod conversation;
mod formats;
mod grammar;
mod length;
mod python_json;
mod reply;
pub mod sampling;
mod stop;
mod stream;
mod syntax;
#[cfg(test)]
mod tests;
mod tiktoken;
mod vocabulary;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use llguidance::ParserFactory;
use serde_json::Value;

use crate::sampling::{Params, TokenMask};
use formats::Format;
use syntax::Syntax;
use vocabulary::Vocabulary;

pub use constraint::Constraint;
pub use conversation::{
    Conversation, ConversationDraft, Effort, Message, ResponseFormat, Role, Tool, ToolCall,
    ToolChoice,
};
pub use formats::Prompt;
pub use reply::{ReplyEvent, ReplyParser};

/// A model's text side: its vocabulary, chat format, stop tokens and recommended sampling.
pub struct TextModel {
    vocabulary: Arc<Vocabulary>,
    format: Format,
    syntax: &'static Syntax,
    stop_ids: Arc<[u32]>,
    valid_tokens: TokenMask,
    sampling_defaults: Params,
    grammars: OnceLock<Result<ParserFactory>>,
}

impl TextModel {
    pub fn open(folder: &Path) -> Result<Self> {
        let config = read_optional(folder, "config.json")?;
        let generation = read_optional(folder, "generation_config.json")?;
        let settings = tokenizer_settings(folder)?;
        let vocabulary = open_vocabulary(folder, &settings)?;
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let (format, syntax) = Format::open(folder, model_type, &settings)?;

        let stated = [&generation, &config, &config["text_config"]].map(|c| &c["eos_token_id"]);
        let stated = stated.into_iter().flat_map(|ids| match ids {
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        });
        let mut stop_ids: Vec<u32> = stated.filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        stop_ids.extend(syntax.stops.iter().filter_map(|marker| vocabulary.marker(marker)));
        if stop_ids.is_empty() {
            // Only a last resort: in some families this token does not end a turn.
            let eos = special_token(&settings, "eos_token");
            stop_ids.extend(eos.and_then(|marker| vocabulary.marker(marker)));
        }
        stop_ids.retain(|&id| id < vocabulary.size());
        stop_ids.sort_unstable();
        stop_ids.dedup();

        Ok(Self {
            valid_tokens: (0..vocabulary.size()).filter(|&id| vocabulary.has_token(id)).collect(),
            vocabulary: Arc::new(vocabulary),
            format,
            syntax,
            stop_ids: stop_ids.into(),
            sampling_defaults: recommended_sampling(&generation),
            grammars: OnceLock::new(),
        })
    }

    /// Encodes a raw prompt, in which a marker's spelling is the marker.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.encode_raw(text)
    }

    /// About how many tokens `texts` make, if that is plainly more than `context` holds.
    ///
    /// Encoding takes a hundred times the text's size in memory, so ask this first.
    pub fn far_too_long(&self, texts: &[&str], context: usize) -> Option<usize> {
        length::far_past(texts, context, &self.vocabulary)
    }

    /// The text of `tokens`, with markers spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A token's bytes, which need not be whole characters.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.vocabulary.bytes(token)
    }

    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// The ids that have a token. A model's head is often padded beyond them.
    pub fn valid_tokens(&self) -> &TokenMask {
        &self.valid_tokens
    }

    pub fn sampling_defaults(&self) -> Params {
        self.sampling_defaults.clone()
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Prompt> {
        self.format.render(conversation, &self.vocabulary, self.syntax)
    }

    /// A parser for the reply to `prompt`. The `stops` apply to its content only.
    pub fn reply_parser(
        &self,
        conversation: &Conversation,
        prompt: &Prompt,
        stops: Vec<String>,
    ) -> ReplyParser {
        self.raw_parser(stops).with_syntax(self.syntax, conversation, prompt)
    }

    /// A parser for the continuation of a raw prompt, all of which is content.
    pub fn raw_parser(&self, stops: Vec<String>) -> ReplyParser {
        ReplyParser::raw(self.vocabulary.clone(), self.stop_ids.clone(), stops)
    }

    /// What enforces the conversation's response format or tool choice, if it has either.
    pub fn constraint(
        &self,
        conversation: &Conversation,
        prompt: &Prompt,
    ) -> Result<Option<Constraint>> {
        let lark = grammar::for_reply(conversation, prompt, self.syntax, &self.vocabulary)?;
        let Some(lark) = lark else { return Ok(None) };
        let index = || constraint::index(&self.vocabulary, &self.stop_ids);
        let factory = self.grammars.get_or_init(index).as_ref().map_err(|e| anyhow!("{e:#}"))?;
        Constraint::new(factory, lark, self.stop_ids.clone()).map(Some)
    }
}

/// A JSON file of the folder, or null if there is none.
fn read_optional(folder: &Path, name: &str) -> Result<Value> {
    let path = folder.join(name);
    if path.exists() { coli_host::json::read(&path) } else { Ok(Value::Null) }
}

/// `tokenizer_config.json`, over the older `special_tokens_map.json`.
fn tokenizer_settings(folder: &Path) -> Result<Value> {
    let mut settings = serde_json::Map::new();
    for name in ["special_tokens_map.json", "tokenizer_config.json"] {
        if let Value::Object(fields) = read_optional(folder, name)? {
            settings.extend(fields);
        }
    }
    Ok(settings.into())
}

fn special_token<'a>(settings: &'a Value, key: &str) -> Option<&'a str> {
    settings[key].as_str().or(settings[key]["content"].as_str())
}

fn open_vocabulary(folder: &Path, settings: &Value) -> Result<Vocabulary> {
    let (tokenizer, ranks) = (folder.join("tokenizer.json"), folder.join("tiktoken.model"));
    if tokenizer.exists() {
        Vocabulary::from_file(&tokenizer)
    } else if ranks.exists() {
        tiktoken::read(&ranks, settings)
    } else {
        bail!(
            "{} has no tokenizer.json or tiktoken.model; copy the publisher's there",
            folder.display()
        )
    }
}

/// The publisher's settings if it gives any, with the rest neutral as in `transformers`.
fn recommended_sampling(generation: &Value) -> Params {
    let number = |key: &str| generation[key].as_f64().map(|value| value as f32);
    let mut params = Params::default();
    if ["temperature", "top_p", "top_k"].iter().any(|key| number(key).is_some()) {
        params.temperature = number("temperature").unwrap_or(1.0);
        params.top_p = number("top_p").unwrap_or(1.0);
        params.top_k = number("top_k").unwrap_or_default() as usize;
    }
    if generation["do_sample"] == false {
        params.temperature = 0.0;
    }
    params.min_p = number("min_p").unwrap_or(params.min_p);
    params.repetition_penalty = number("repetition_penalty").unwrap_or(params.repetition_penalty);
    params
}
