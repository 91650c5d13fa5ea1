//! Writes OpenAI's completions and their chunks.

use coli_text::ReplyEvent;
use serde_json::{Value, json};

use crate::reply::{Ending, Logprob, Scored, Update, Usage};
use crate::respond::Writer;
use crate::{ApiError, fresh_id, now};

pub enum Kind {
    Chat,
    /// `echoes` holds what goes in front of each choice, if anything does.
    Text {
        echoes: Vec<String>,
    },
}

pub struct Completion {
    kind: Kind,
    id: String,
    created: i64,
    model: String,
    include_usage: bool,
    sent: Vec<Sent>,
}

/// What a choice has had so far.
#[derive(Clone, Default)]
struct Sent {
    calls: usize,
    characters: usize,
}

impl Completion {
    pub fn new(kind: Kind, model: &str, include_usage: bool) -> Self {
        let id = fresh_id(if matches!(kind, Kind::Chat) { "chatcmpl-" } else { "cmpl-" });
        Self { kind, id, created: now(), model: model.into(), include_usage, sent: Vec::new() }
    }

    fn envelope(&self, streamed: bool, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let object = match self.kind {
            Kind::Chat if streamed => "chat.completion.chunk",
            Kind::Chat => "chat.completion",
            Kind::Text { .. } => "text_completion",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        envelope["choices"] = choices.into();
        if let Some(Usage { prompt, cached, generated, experts_changed }) = usage {
            envelope["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
            if let Some(share) = experts_changed {
                envelope["usage"]["experts_changed"] = share.into();
            }
        }
        envelope
    }

    fn chunk(&self, choice: Value) -> String {
        event(&self.envelope(true, vec![choice], None))
    }

    fn choice(&self, index: usize, update: Update, streamed: bool, sent: &mut Sent) -> Value {
        let finish = update.ending.map(|ending| match ending {
            Ending::Natural | Ending::StopString(_) => "stop",
            Ending::ToolCalls => "tool_calls",
            Ending::Length => "length",
        });
        let mut choice = json!({ "index": index, "logprobs": null, "finish_reason": finish });
        let mut message = message(update.events, streamed, sent);
        let scored = Some(update.logprobs).filter(|scored| !scored.is_empty());
        if let Kind::Text { .. } = self.kind {
            choice["text"] = message["content"].as_str().unwrap_or_default().into();
            choice["logprobs"] = scored.map(|scored| text_logprobs(&scored, sent)).into();
            return choice;
        }
        if !streamed {
            message["role"] = "assistant".into();
            if message["content"].is_null() {
                message["content"] = (sent.calls == 0).then_some("").into();
            }
        }
        choice[if streamed { "delta" } else { "message" }] = message;
        choice["logprobs"] = scored.map(|scored| chat_logprobs(&scored)).into();
        choice
    }

    fn empty_choice(&self) -> Value {
        self.choice(0, Update::default(), true, &mut Sent::default())
    }

    fn echo(&self, index: usize) -> Update {
        let echo = match &self.kind {
            Kind::Text { echoes } => echoes.get(index).cloned(),
            Kind::Chat => None,
        };
        Update { events: vec![ReplyEvent::Content(echo.unwrap_or_default())], ..Update::default() }
    }
}

impl Writer for Completion {
    fn open(&mut self, choices: usize, _: Usage) -> String {
        self.sent = vec![Sent::default(); choices];
        let first_chunk = |index| {
            let mut choice = self.choice(index, self.echo(index), true, &mut Sent::default());
            if let Some(delta) = choice.get_mut("delta") {
                *delta = json!({ "role": "assistant", "content": "" });
            }
            self.chunk(choice)
        };
        (0..choices).map(first_chunk).collect()
    }

    fn update(&mut self, index: usize, update: Update) -> String {
        let mut sent = std::mem::take(&mut self.sent[index]);
        let choice = self.choice(index, update, true, &mut sent);
        self.sent[index] = sent;
        self.chunk(choice)
    }

    /// A chunk and not an SSE comment, which many clients' idle timers never see.
    fn keep_alive(&self) -> String {
        self.chunk(self.empty_choice())
    }

    fn close(&mut self, usage: Usage) -> String {
        // A lossy reply says so unasked, in a chunk that a client who indexes `choices` survives.
        let choices = match self.include_usage {
            true => Some(Vec::new()),
            false => usage.experts_changed.map(|_| vec![self.empty_choice()]),
        };
        let usage = choices.map(|choices| event(&self.envelope(true, choices, Some(usage))));
        usage.unwrap_or_default() + "data: [DONE]\n\n"
    }

    fn error(&self, error: &ApiError) -> String {
        event(&error.body())
    }

    fn whole(self, choices: Vec<Update>, usage: Usage) -> Value {
        let choices = choices.into_iter().enumerate().map(|(index, update)| {
            let mut whole = self.echo(index);
            whole.append(update);
            self.choice(index, whole, false, &mut Sent::default())
        });
        self.envelope(false, choices.collect(), Some(usage))
    }
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

/// A message or a delta, with the fields that `events` have something for.
fn message(events: Vec<ReplyEvent>, streamed: bool, sent: &mut Sent) -> Value {
    let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
    for event in events {
        match event {
            ReplyEvent::Content(text) => content += &text,
            ReplyEvent::Reasoning(text) => reasoning += &text,
            ReplyEvent::ToolCall { name, arguments } => {
                let function = json!({ "name": name, "arguments": arguments });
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

fn spelling(logprob: &Logprob) -> String {
    String::from_utf8_lossy(&logprob.bytes).into_owned()
}

/// JSON has no minus infinity; OpenAI's stand-in is -9999.
fn finite(logprob: &Logprob) -> f32 {
    logprob.value.max(-9999.0)
}

fn chat_logprobs(scored: &[Scored]) -> Value {
    let entry =
        |l: &Logprob| json!({ "token": spelling(l), "logprob": finite(l), "bytes": l.bytes });
    let content = scored.iter().map(|Scored { chosen, top }| {
        let mut token = entry(chosen);
        token["top_logprobs"] = top.iter().map(entry).collect();
        token
    });
    json!({ "content": content.collect::<Value>() })
}

fn text_logprobs(scored: &[Scored], sent: &mut Sent) -> Value {
    let column =
        |cell: &mut dyn FnMut(&Scored) -> Value| scored.iter().map(cell).collect::<Value>();
    json!({
        "tokens": column(&mut |token| spelling(&token.chosen).into()),
        "token_logprobs": column(&mut |token| finite(&token.chosen).into()),
        "top_logprobs": column(&mut |token| {
            token.top.iter().map(|logprob| (spelling(logprob), finite(logprob))).collect()
        }),
        "text_offset": column(&mut |token| {
            let offset = sent.characters;
            // A character is counted at its first byte, since a token may end inside one.
            sent.characters += token.chosen.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            offset.into()
        }),
    })
}
