//! Writes OpenAI's completions and their chunks.

use std::sync::Arc;

use coli_engine::generate::{FinishReason, PromptToken, Update, Usage};
use coli_text::{ReplyEvent, TextModel};
use serde_json::{Value, json};

use super::echo::Echo;
use super::logprobs;
use crate::error::ApiError;
use crate::ids::{fresh_id, unix_time};
use crate::lazy_json::{self, Pieces};
use crate::respond::{Writer, lossy_fields};

pub enum Kind {
    Chat,
    Text(Option<Echo>),
}

pub struct Completion {
    kind: Kind,
    id: String,
    created: i64,
    model: String,
    text: Arc<TextModel>,
    include_usage: bool,
    sent: Vec<Sent>,
}

/// What a choice has had so far.
#[derive(Clone, Default)]
struct Sent {
    echo: bool,
    calls: usize,
    characters: usize,
}

impl Completion {
    pub fn new(kind: Kind, model: String, text: Arc<TextModel>, include_usage: bool) -> Self {
        let id = fresh_id(if matches!(kind, Kind::Chat) { "chatcmpl-" } else { "cmpl-" });
        Self { kind, id, created: unix_time(), model, text, include_usage, sent: Vec::new() }
    }

    /// All of a reply or a chunk but its choices.
    fn envelope(&self, streamed: bool, usage: Option<Usage>) -> Value {
        let object = match self.kind {
            Kind::Chat if streamed => "chat.completion.chunk",
            Kind::Chat => "chat.completion",
            Kind::Text(_) => "text_completion",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        if let Some(usage) = usage {
            let mut fields = lossy_fields(usage);
            fields["prompt_tokens"] = usage.prompt.into();
            fields["completion_tokens"] = usage.generated.into();
            fields["total_tokens"] = (usage.prompt + usage.generated).into();
            fields["prompt_tokens_details"] = json!({ "cached_tokens": usage.cached });
            envelope["usage"] = fields;
        }
        envelope
    }

    fn chunk(&self, choice: Option<Pieces>, usage: Option<Usage>) -> String {
        let choices = lazy_json::array(choice.into_iter());
        let chunk = lazy_json::object(self.envelope(true, usage), vec![("choices", choices)]);
        event(chunk.collect::<String>())
    }

    fn choice(&self, index: usize, update: Update, streamed: bool, sent: &mut Sent) -> Pieces {
        let finish = update.end.map(|end| match end.reason {
            FinishReason::Stop | FinishReason::StopString(_) => "stop",
            FinishReason::ToolCalls => "tool_calls",
            FinishReason::Length | FinishReason::Cancelled => "length",
        });
        let mut choice = json!({ "index": index, "finish_reason": finish });
        let mut message = message(update.events, streamed, sent);
        if let Kind::Text(echo) = &self.kind {
            let echo = echo.as_ref().filter(|_| !std::mem::replace(&mut sent.echo, true));
            let echo = echo.map(|echo| echo.text(index, &self.text)).unwrap_or_default();
            choice["text"] = (echo + message["content"].as_str().unwrap_or_default()).into();
        } else if streamed {
            choice["delta"] = message;
        } else {
            message["role"] = "assistant".into();
            if message["content"].is_null() {
                message["content"] = (sent.calls == 0).then_some("").into();
            }
            choice["message"] = message;
        }
        let text = self.text.clone();
        let logprobs = match &self.kind {
            Kind::Chat if update.logprobs.is_empty() => None,
            Kind::Chat => Some(logprobs::for_chat(update.logprobs, text)),
            Kind::Text(echo) => {
                let echo = echo.as_ref().filter(|echo| echo.has_logprobs);
                let generated = update.logprobs.into_iter().map(|logprobs| PromptToken {
                    token: logprobs.chosen.token,
                    logprobs: Some(logprobs),
                });
                let echoed = update.prompt.into_iter().filter(|_| echo.is_some());
                let tokens: Vec<_> = echoed.chain(generated).collect();
                let unsaid = echo.map_or(0, |echo| echo.added_characters);
                let has_any = !tokens.is_empty();
                has_any.then(|| logprobs::for_text(tokens, text, &mut sent.characters, unsaid))
            }
        };
        let logprobs = logprobs.unwrap_or_else(|| lazy_json::value(Value::Null));
        lazy_json::object(choice, vec![("logprobs", logprobs)])
    }

    /// A choice that adds no text. In a chat it has this `delta`.
    fn empty_choice(&self, index: usize, delta: Value) -> Option<Pieces> {
        let mut choice = json!({ "index": index, "logprobs": null, "finish_reason": null });
        match self.kind {
            Kind::Chat => choice["delta"] = delta,
            Kind::Text(_) => choice["text"] = "".into(),
        }
        Some(lazy_json::value(choice))
    }
}

impl Writer for Completion {
    const STREAM_TYPE: &'static str = "text/event-stream";

    fn open(&mut self, choices: usize, _: Usage) -> String {
        self.sent = vec![Sent::default(); choices];
        let first = |index| self.empty_choice(index, json!({ "role": "assistant", "content": "" }));
        (0..choices).map(|index| self.chunk(first(index), None)).collect()
    }

    fn update(&mut self, index: usize, update: Update) -> String {
        if !has_news(&update) {
            return String::new();
        }
        let mut sent = std::mem::take(&mut self.sent[index]);
        let choice = self.choice(index, update, true, &mut sent);
        self.sent[index] = sent;
        self.chunk(Some(choice), None)
    }

    /// This is a chunk and not an SSE comment, which many clients' idle timers never see.
    fn keep_alive(&mut self) -> String {
        self.chunk(self.empty_choice(0, json!({})), None)
    }

    fn close(&mut self, usage: Usage) -> String {
        // A lossy reply says so unasked, in a chunk that a client who indexes `choices` survives.
        let usage = match self.include_usage {
            true => self.chunk(None, Some(usage)),
            false if lossy_fields(usage) == json!({}) => String::new(),
            false => self.chunk(self.empty_choice(0, json!({})), Some(usage)),
        };
        usage + &event("[DONE]")
    }

    fn error(&mut self, error: &ApiError) -> String {
        event(error.body())
    }

    fn whole(self, choices: Vec<Update>, usage: Usage) -> Pieces {
        let envelope = self.envelope(false, Some(usage));
        let choice = move |(index, update)| self.choice(index, update, false, &mut Sent::default());
        let choices = lazy_json::array(choices.into_iter().enumerate().map(choice));
        lazy_json::object(envelope, vec![("choices", choices)])
    }

    fn held_bytes(&self) -> usize {
        if let Kind::Text(Some(echo)) = &self.kind { echo.bytes() } else { 0 }
    }
}

fn has_news(Update { events, logprobs, prompt, end, .. }: &Update) -> bool {
    let says = |event: &ReplyEvent| !matches!(event, ReplyEvent::CallEnd { .. });
    events.iter().any(says) || !logprobs.is_empty() || !prompt.is_empty() || end.is_some()
}

fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

/// A message or a delta, with the fields that `events` have something for.
fn message(events: Vec<ReplyEvent>, streamed: bool, sent: &mut Sent) -> Value {
    let (mut content, mut reasoning) = (String::new(), String::new());
    let mut calls = Vec::<Value>::new();
    for event in events {
        match event {
            ReplyEvent::Content(text) => content += &text,
            ReplyEvent::Reasoning(text) => reasoning += &text,
            ReplyEvent::CallArguments(arguments) => match calls.last_mut() {
                Some(call) => {
                    let earlier = call["function"]["arguments"].as_str().unwrap_or_default();
                    let joined = format!("{earlier}{arguments}");
                    call["function"]["arguments"] = joined.into();
                }
                None => calls.push(
                    json!({ "index": sent.calls - 1, "function": { "arguments": arguments } }),
                ),
            },
            ReplyEvent::CallEnd { .. } => {}
            ReplyEvent::CallStart { name } => {
                let function = json!({ "name": name, "arguments": "" });
                let mut call =
                    json!({ "id": fresh_id("call_"), "type": "function", "function": function });
                if streamed {
                    call["index"] = sent.calls.into();
                }
                sent.calls += 1;
                calls.push(call);
            }
        }
    }
    let texts = [("content", content), ("reasoning_content", reasoning)];
    let mut message = Value::from_iter(texts.into_iter().filter(|(_, text)| !text.is_empty()));
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_arguments_in_one_update_are_joined() {
        let pieces = |texts: [&str; 2]| texts.map(|text| ReplyEvent::CallArguments(text.into()));
        let mut first = vec![ReplyEvent::CallStart { name: "f".into() }];
        first.extend(pieces(["{", "\"a\""]));
        let mut sent = Sent::default();
        for (events, expected) in [(first, "{\"a\""), (Vec::from(pieces([":1", "}"])), ":1}")] {
            let delta = message(events, true, &mut sent);
            assert_eq!(delta["tool_calls"][0]["function"]["arguments"], expected);
            assert_eq!(delta["tool_calls"][0]["index"], 0);
        }
    }
}
