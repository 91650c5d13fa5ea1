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
            ReplyEvent::Content(text) => {
                (ReplyEvent::Content(String::new()), json!({ "type": "text_delta", "text": text }))
            }
            ReplyEvent::Reasoning(text) => (
                ReplyEvent::Reasoning(String::new()),
                json!({ "type": "thinking_delta", "thinking": text }),
            ),
            ReplyEvent::ToolCall { name, arguments } => (
                ReplyEvent::ToolCall { name, arguments: String::new() },
                json!({ "type": "input_json_delta", "partial_json": input(&arguments).to_string() }),
            ),
        };
        let mut events = String::new();
        if self.open != kind || matches!(empty, ReplyEvent::ToolCall { .. }) {
            events += &self.close_block();
            self.open = kind;
            let (index, block) = (self.closed, block(empty));
            events += &event(
                json!({ "type": "content_block_start", "index": index, "content_block": block }),
            );
        }
        events
            + &event(json!({ "type": "content_block_delta", "index": self.closed, "delta": delta }))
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
        lazy_json::value(self.message(events.into_iter().map(block).collect(), usage))
    }
}

fn event(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}

fn block(piece: ReplyEvent) -> Value {
    match piece {
        ReplyEvent::Content(text) => json!({ "type": "text", "text": text }),
        ReplyEvent::Reasoning(text) => {
            json!({ "type": "thinking", "thinking": text, "signature": "" })
        }
        ReplyEvent::ToolCall { name, arguments } => {
            let (id, input) = (fresh_id("toolu_"), input(&arguments));
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
    }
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
