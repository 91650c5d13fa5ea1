//! Writes Anthropic's messages and their events.

use coli_engine::generate::{FinishReason, Update, Usage};
use coli_text::ReplyEvent;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::ids::fresh_id;
use crate::lazy_json::{self, Pieces};
use crate::respond::{Writer, lossy_fields, named_event as event};

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    Call,
}

pub struct MessageWriter {
    id: String,
    model: String,
    /// Content blocks that are closed, and so the index of the next or open one.
    closed: usize,
    /// A block stays open until the next begins, so that keep-alives have a place.
    open: Option<Block>,
    /// What the reply is expected to begin with.
    first: Block,
    finish: Option<FinishReason>,
}

impl MessageWriter {
    pub fn new(model: String, thinks: bool) -> Self {
        let first = if thinks { Block::Thinking } else { Block::Text };
        Self { id: fresh_id("msg_"), model, closed: 0, open: None, first, finish: None }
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

    fn open_block(&mut self, kind: Block, name: &str) -> String {
        let closing = self.close_block();
        self.open = Some(kind);
        let (index, block) = (self.closed, block(kind, name));
        closing
            + &event(
                json!({ "type": "content_block_start", "index": index, "content_block": block }),
            )
    }

    /// Adds to the open block, or to a new one if that is of another kind.
    fn delta(&mut self, kind: Block, text: &str) -> String {
        let opening = (self.open != Some(kind)).then(|| self.open_block(kind, ""));
        let delta = match kind {
            Block::Thinking => json!({ "type": "thinking_delta", "thinking": text }),
            Block::Text => json!({ "type": "text_delta", "text": text }),
            Block::Call => json!({ "type": "input_json_delta", "partial_json": text }),
        };
        opening.unwrap_or_default()
            + &event(json!({ "type": "content_block_delta", "index": self.closed, "delta": delta }))
    }

    fn piece(&mut self, piece: ReplyEvent) -> String {
        match piece {
            ReplyEvent::Reasoning(text) => self.delta(Block::Thinking, &text),
            ReplyEvent::Content(text) => self.delta(Block::Text, &text),
            ReplyEvent::CallStart { name } => self.open_block(Block::Call, &name),
            ReplyEvent::CallArguments(text) => self.delta(Block::Call, &text),
            ReplyEvent::CallEnd { .. } => String::new(),
        }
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

    /// Claude Code gives up on a stream that has only pings.
    fn keep_alive(&mut self) -> String {
        event(json!({ "type": "ping" })) + &self.delta(self.open.unwrap_or(self.first), "")
    }

    fn close(&mut self, usage: Usage) -> String {
        let (delta, usage) = (self.stop_fields(), usage_fields(usage));
        self.close_block()
            + &event(json!({ "type": "message_delta", "delta": delta, "usage": usage }))
            + &event(json!({ "type": "message_stop" }))
    }

    fn error(&mut self, error: &ApiError) -> String {
        event(error.body())
    }

    fn whole(mut self, choices: Vec<Update>, usage: Usage) -> Pieces {
        let Update { events, end, .. } = choices.into_iter().next().unwrap_or_default();
        self.finish = end.map(|end| end.reason);
        let blocks = whole_blocks(events);
        if !blocks.iter().any(|block| block["type"] == "tool_use") {
            self.finish = self.finish.map(|finish| match finish {
                FinishReason::ToolCalls => FinishReason::Stop,
                other => other,
            });
        }
        lazy_json::value(self.message(blocks, usage))
    }
}

fn whole_blocks(events: Vec<ReplyEvent>) -> Vec<Value> {
    let (mut blocks, mut name, mut arguments) = (Vec::new(), String::new(), String::new());
    for piece in events {
        match piece {
            ReplyEvent::Reasoning(text) => blocks.push(block(Block::Thinking, &text)),
            ReplyEvent::Content(text) => blocks.push(block(Block::Text, &text)),
            ReplyEvent::CallStart { name: called } => (name, arguments) = (called, String::new()),
            ReplyEvent::CallArguments(text) => arguments += &text,
            ReplyEvent::CallEnd { .. } => blocks.push(whole_call(&name, &arguments)),
        }
    }
    blocks
}

/// A content block with this text, which for a call is its name.
fn block(kind: Block, text: &str) -> Value {
    match kind {
        Block::Thinking => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Block::Text => json!({ "type": "text", "text": text }),
        Block::Call => {
            json!({ "type": "tool_use", "id": fresh_id("toolu_"), "name": text, "input": {} })
        }
    }
}

/// Arguments must be an object here. A call that is cut short or malformed is shown as text, since
/// a client would run it with an empty one.
fn whole_call(name: &str, arguments: &str) -> Value {
    let Ok(input @ Value::Object(_)) = serde_json::from_str(arguments) else {
        return block(Block::Text, &format!("{name} {arguments}"));
    };
    let mut call = block(Block::Call, name);
    call["input"] = input;
    call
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_call_in_a_plain_reply_is_text() {
        let call = |arguments: &str, whole| {
            let start = ReplyEvent::CallStart { name: "rm".into() };
            [start, ReplyEvent::CallArguments(arguments.into()), ReplyEvent::CallEnd { whole }]
        };
        let events = call(r#"{"path": "a"}"#, true).into_iter().chain(call(r#"{"path": "#, false));
        let blocks = whole_blocks(events.collect());
        assert_eq!(blocks[0]["input"], json!({ "path": "a" }));
        assert_eq!(blocks[1..], [json!({ "type": "text", "text": r#"rm {"path": "# })]);
    }
}
