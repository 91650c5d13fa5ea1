//! Writes Anthropic's messages and their events.

use std::mem::{Discriminant, discriminant};

use coli_engine::generate::{FinishReason, Update, Usage};
use coli_text::ReplyEvent;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::ids::fresh_id;
use crate::lazy_json::{self, Pieces};
use crate::respond::{Writer, lossy_fields};

pub struct MessageWriter {
    id: String,
    model: String,
    /// Content blocks that are closed, and so the index of the next or open one.
    closed: usize,
    open: Option<Discriminant<ReplyEvent>>,
    finish: Option<FinishReason>,
}

impl MessageWriter {
    pub fn new(model: &str) -> Self {
        Self { id: fresh_id("msg_"), model: model.into(), closed: 0, open: None, finish: None }
    }

    fn message(&self, content: Vec<Value>, usage: Usage) -> Value {
        let mut message = self.stop_fields();
        message["id"] = self.id.clone().into();
        message["type"] = "message".into();
        message["role"] = "assistant".into();
        message["model"] = self.model.clone().into();
        message["content"] = content.into();
        message["usage"] = usage_fields(usage);
        message
    }

    fn stop_fields(&self) -> Value {
        let (reason, sequence) = match &self.finish {
            None => (None, None),
            Some(FinishReason::Stop) => (Some("end_turn"), None),
            Some(FinishReason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
            Some(FinishReason::Length | FinishReason::Cancelled) => (Some("max_tokens"), None),
        };
        json!({ "stop_reason": reason, "stop_sequence": sequence })
    }

    fn close_block(&mut self) -> String {
        let Some(_) = self.open.take() else { return String::new() };
        self.closed += 1;
        event(json!({ "type": "content_block_stop", "index": self.closed - 1 }))
    }

    fn piece(&mut self, piece: ReplyEvent) -> String {
        let kind = Some(discriminant(&piece));
        let (empty, delta) = match piece {
            ReplyEvent::Content(text) => (
                block(ReplyEvent::Content(String::new())),
                Some(json!({ "type": "text_delta", "text": text })),
            ),
            ReplyEvent::Reasoning(text) => (
                block(ReplyEvent::Reasoning(String::new())),
                Some(json!({ "type": "thinking_delta", "thinking": text })),
            ),
            ReplyEvent::CallStart { .. } => (block(piece), None),
            ReplyEvent::CallArguments(text) => {
                (None, Some(json!({ "type": "input_json_delta", "partial_json": text })))
            }
            ReplyEvent::CallEnd { .. } => return self.close_block(),
        };
        let mut events = String::new();
        if let Some(block) = empty.filter(|_| self.open != kind) {
            events += &self.close_block();
            self.open = kind;
            events += &event(
                json!({ "type": "content_block_start", "index": self.closed, "content_block": block }),
            );
        }
        events.extend(delta.map(|delta| {
            event(json!({ "type": "content_block_delta", "index": self.closed, "delta": delta }))
        }));
        events
    }
}

impl Writer for MessageWriter {
    const STREAM_TYPE: &'static str = "text/event-stream";

    fn open(&mut self, _: usize, usage: Usage) -> String {
        event(json!({ "type": "message_start", "message": self.message(Vec::new(), usage) }))
    }

    fn update(&mut self, _: usize, update: Update) -> String {
        self.finish = update.end.map(|end| end.reason);
        update.events.into_iter().map(|piece| self.piece(piece)).collect()
    }

    fn keep_alive(&self) -> String {
        event(json!({ "type": "ping" }))
    }

    fn close(&mut self, usage: Usage) -> String {
        let (delta, usage) = (self.stop_fields(), usage_fields(usage));
        self.close_block()
            + &event(json!({ "type": "message_delta", "delta": delta, "usage": usage }))
            + &event(json!({ "type": "message_stop" }))
    }

    fn error(&self, error: &ApiError) -> String {
        event(error.body())
    }

    fn whole(mut self, choices: Vec<Update>, usage: Usage) -> Pieces {
        let Update { events, end, .. } = choices.into_iter().next().unwrap_or_default();
        self.finish = end.map(|end| end.reason);
        let mut blocks = Vec::<Value>::new();
        for piece in events {
            match (piece, blocks.last_mut()) {
                (ReplyEvent::CallArguments(text), Some(call)) => call["input"] = input(&text),
                (piece, _) => blocks.extend(block(piece)),
            }
        }
        lazy_json::value(self.message(blocks, usage))
    }
}

fn event(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}

/// The content block that `piece` begins, if it begins one.
fn block(piece: ReplyEvent) -> Option<Value> {
    Some(match piece {
        ReplyEvent::Content(text) => json!({ "type": "text", "text": text }),
        ReplyEvent::Reasoning(text) => {
            json!({ "type": "thinking", "thinking": text, "signature": "" })
        }
        ReplyEvent::CallStart { name } => {
            json!({ "type": "tool_use", "id": fresh_id("toolu_"), "name": name, "input": {} })
        }
        ReplyEvent::CallArguments(_) | ReplyEvent::CallEnd { .. } => return None,
    })
}

/// A call's arguments as the object that this protocol requires.
fn input(arguments: &str) -> Value {
    Value::Object(serde_json::from_str(arguments).unwrap_or_default())
}

/// Unlike OpenAI's, this `input_tokens` leaves out the cached ones.
fn usage_fields(usage: Usage) -> Value {
    let mut fields = lossy_fields(usage);
    fields["input_tokens"] = (usage.prompt - usage.cached).into();
    fields["cache_read_input_tokens"] = usage.cached.into();
    fields["cache_creation_input_tokens"] = 0.into();
    fields["output_tokens"] = usage.generated.into();
    fields
}
