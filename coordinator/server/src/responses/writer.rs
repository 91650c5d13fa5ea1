//! Writes a response and its events.

use std::mem::discriminant;

use coli_engine::generate::{FinishReason, Update, Usage};
use coli_text::ReplyEvent;
use serde_json::{Value, json};

use super::item::{Event, Item, Kind};
use super::toolbox::Toolbox;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::ids::{fresh_id, unix_time};
use crate::lazy_json::{self, Pieces};
use crate::respond::{Writer, lossy_fields, named_event};

/// The fields of a request that its response repeats.
const REPEATED: [&str; 10] = [
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "max_output_tokens",
    "temperature",
    "top_p",
    "reasoning",
    "text",
    "metadata",
];

pub struct ResponseWriter {
    /// The response, with the items that are finished.
    response: Value,
    toolbox: Toolbox,
    open: Option<Item>,
    finished_items: usize,
    sent_events: usize,
    is_cut: bool,
}

impl ResponseWriter {
    pub fn new(model: &str, fields: &Fields, toolbox: Toolbox) -> Result<Self, ApiError> {
        let mut response = json!({
            "id": fresh_id("resp_"), "object": "response", "created_at": unix_time(),
            "status": "in_progress", "model": model, "output": [], "usage": null, "error": null,
            "incomplete_details": null, "store": false, "previous_response_id": null,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        for name in REPEATED {
            if let Some(value) = fields.get(name)? {
                response[name] = value;
            }
        }
        Ok(Self { response, toolbox, open: None, finished_items: 0, sent_events: 0, is_cut: false })
    }

    fn event(&mut self, (kind, mut fields): Event) -> String {
        fields["type"] = format!("response.{kind}").into();
        fields["sequence_number"] = self.sent_events.into();
        self.sent_events += 1;
        named_event(fields)
    }

    fn snapshot(&mut self, kind: &'static str) -> String {
        self.event((kind, json!({ "response": self.response })))
    }

    fn item_events(&mut self, events: impl IntoIterator<Item = Event>) -> String {
        let placed = |(kind, mut fields): Event| {
            fields["output_index"] = self.finished_items.into();
            self.event((kind, fields))
        };
        events.into_iter().map(placed).collect()
    }

    fn open_item(&mut self, kind: Kind) -> String {
        let (closing, item) = (self.close_item(true), Item::new(kind));
        let opening = self.item_events(item.opening());
        self.open = Some(item);
        closing + &opening
    }

    fn close_item(&mut self, is_whole: bool) -> String {
        let Some(item) = self.open.take() else { return String::new() };
        let (item, events) = item.close(if is_whole { "completed" } else { "incomplete" });
        let events = self.item_events(events);
        if let Some(output) = self.response["output"].as_array_mut() {
            output.push(item);
        }
        self.finished_items += 1;
        events
    }

    fn piece(&mut self, piece: ReplyEvent) -> String {
        let (kind, text) = match piece {
            ReplyEvent::Reasoning(text) => (Some(Kind::Reasoning), text),
            ReplyEvent::Content(text) => (Some(Kind::Message), text),
            ReplyEvent::CallArguments(text) => (None, text),
            ReplyEvent::CallStart { name } => {
                return self.open_item(Kind::Call(self.toolbox.find(&name)));
            }
            ReplyEvent::CallEnd { whole } => return self.close_item(whole),
        };
        let open = self.open.as_ref().map(|item| discriminant(&item.kind));
        let new = kind.filter(|kind| open != Some(discriminant(kind)));
        let opening = new.map(|kind| self.open_item(kind)).unwrap_or_default();
        let delta = self.open.as_mut().and_then(|item| item.push(text));
        opening + &self.item_events(delta)
    }

    /// Completes the response, and gives its status.
    fn finish(&mut self, usage: Usage) -> &'static str {
        let mut fields = lossy_fields(usage);
        fields["input_tokens"] = usage.prompt.into();
        fields["input_tokens_details"] =
            json!({ "cached_tokens": usage.cached, "cache_write_tokens": 0 });
        fields["output_tokens"] = usage.generated.into();
        fields["output_tokens_details"] = json!({ "reasoning_tokens": usage.reasoning });
        fields["total_tokens"] = (usage.prompt + usage.generated).into();
        self.response["usage"] = fields;
        let status = if self.is_cut { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        if self.is_cut {
            self.response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        status
    }
}

impl Writer for ResponseWriter {
    const STREAM_TYPE: &'static str = "text/event-stream";
    const KEEPS_STREAM: bool = true;

    fn open(&mut self, _: usize, _: Usage) -> String {
        self.snapshot("created") + &self.snapshot("in_progress")
    }

    fn update(&mut self, _: usize, update: Update) -> String {
        let mut events: String = update.events.into_iter().map(|piece| self.piece(piece)).collect();
        if let Some(end) = update.end {
            self.is_cut = matches!(end.reason, FinishReason::Length | FinishReason::Cancelled);
            events += &self.close_item(!self.is_cut);
        }
        events
    }

    /// Codex's idle timer sees no SSE comment.
    fn keep_alive(&mut self) -> String {
        self.snapshot("in_progress")
    }

    fn close(&mut self, usage: Usage) -> String {
        let status = self.finish(usage);
        self.snapshot(status)
    }

    /// Codex retries after every code but a few, so a request's own fault gets one of those.
    fn error(&mut self, error: &ApiError) -> String {
        let code = match (error.code, error.status.as_u16()) {
            (Some(code @ "context_length_exceeded"), _) => code,
            (_, 429) => "rate_limit_exceeded",
            (_, ..500) => "invalid_prompt",
            _ => "server_error",
        };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": code, "message": error.message });
        self.snapshot("failed")
    }

    fn whole(mut self, choices: Vec<Update>, usage: Usage) -> Pieces {
        choices.into_iter().for_each(|update| drop(self.update(0, update)));
        self.finish(usage);
        lazy_json::value(self.response)
    }
}
