//! Writes Ollama's replies: a JSON object on each line, of which the last has the counts.

use std::sync::Arc;
use std::time::Duration;

use coli_engine::generate::{End, FinishReason, Update, Usage};
use coli_text::{ReplyEvent, TextModel};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::ids::{fresh_id, rfc3339};
use crate::lazy_json::{self, Pieces};
use crate::openai::logprob_entries;
use crate::respond::{Writer, lossy_fields};

#[derive(Clone, Copy)]
pub enum Kind {
    Chat,
    Generate,
}

pub struct LineWriter {
    kind: Kind,
    model: String,
    text: Arc<TextModel>,
    /// The name and the arguments of the call that is being written. This protocol sends it whole.
    call: (String, String),
    sent_calls: usize,
    end: Option<End>,
}

/// What one line says.
#[derive(Default, PartialEq)]
struct Said {
    content: String,
    thinking: String,
    calls: Vec<Value>,
}

impl LineWriter {
    pub fn new(kind: Kind, model: String, text: Arc<TextModel>) -> Self {
        Self { kind, model, text, call: Default::default(), sent_calls: 0, end: None }
    }

    /// The reply to a request that asks only for the model to be loaded.
    pub fn loaded(&self) -> Value {
        let mut line = self.line(Said::default());
        (line["done"], line["done_reason"]) = (true.into(), "load".into());
        line
    }

    fn read(&mut self, events: Vec<ReplyEvent>) -> Said {
        let mut said = Said::default();
        for event in events {
            match event {
                ReplyEvent::Content(text) => said.content += &text,
                ReplyEvent::Reasoning(text) => said.thinking += &text,
                ReplyEvent::CallStart { name } => self.call = (name, String::new()),
                ReplyEvent::CallArguments(text) => self.call.1 += &text,
                ReplyEvent::CallEnd { .. } => self.end_call(&mut said),
            }
        }
        said
    }

    /// Arguments must be an object here, so a call that is cut short or malformed is shown as text.
    fn end_call(&mut self, said: &mut Said) {
        let (name, arguments) = std::mem::take(&mut self.call);
        let Ok(arguments @ Value::Object(_)) = serde_json::from_str(&arguments) else {
            return said.content += &format!("{name} {arguments}");
        };
        let function = json!({ "index": self.sent_calls, "name": name, "arguments": arguments });
        said.calls.push(json!({ "id": fresh_id("call_"), "function": function }));
        self.sent_calls += 1;
    }

    fn line(&self, Said { content, thinking, calls }: Said) -> Value {
        let created = rfc3339(chrono::Utc::now());
        let mut line = json!({ "model": self.model, "created_at": created, "done": false });
        let holder = match self.kind {
            Kind::Chat => {
                line["message"] = json!({ "role": "assistant", "content": content });
                &mut line["message"]
            }
            Kind::Generate => {
                line["response"] = content.into();
                &mut line
            }
        };
        if !thinking.is_empty() {
            holder["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            holder["tool_calls"] = calls.into();
        }
        line
    }

    fn last_line(&self, said: Said, usage: Usage) -> Value {
        let mut line = self.line(said);
        line["done"] = true.into();
        line["prompt_eval_count"] = usage.prompt.into();
        line["prompt_eval_cached_count"] = usage.cached.into();
        line["eval_count"] = usage.generated.into();
        if let Some(End { reason, turn }) = &self.end {
            let is_cut = matches!(reason, FinishReason::Length | FinishReason::Cancelled);
            line["done_reason"] = if is_cut { "length" } else { "stop" }.into();
            // Clients divide by these, and a reply of one token has no time of its own.
            let nanoseconds = |time: Duration| json!((time.as_nanos() as u64).max(1));
            line["total_duration"] = nanoseconds(turn.queue + turn.prefill + turn.decode);
            line["load_duration"] = nanoseconds(turn.queue);
            line["prompt_eval_duration"] = nanoseconds(turn.prefill);
            line["eval_duration"] = nanoseconds(turn.decode);
        }
        if let (Some(line), Value::Object(lossy)) = (line.as_object_mut(), lossy_fields(usage)) {
            line.extend(lossy);
        }
        line
    }

    fn with_logprobs(&self, line: Value, update: Update) -> Pieces {
        let has_any = !update.logprobs.is_empty();
        let entries = has_any.then(|| logprob_entries(update.logprobs, self.text.clone()));
        lazy_json::object(line, Vec::from_iter(entries.map(|entries| ("logprobs", entries))))
    }
}

impl Writer for LineWriter {
    const STREAM_TYPE: &'static str = "application/x-ndjson";

    fn open(&mut self, _: usize, _: Usage) -> String {
        String::new()
    }

    fn update(&mut self, _: usize, mut update: Update) -> String {
        self.end = update.end.take();
        let said = self.read(std::mem::take(&mut update.events));
        if said == Said::default() && update.logprobs.is_empty() {
            return String::new();
        }
        self.with_logprobs(self.line(said), update).collect::<String>() + "\n"
    }

    /// A blank line would break Open WebUI and Zed.
    fn keep_alive(&mut self) -> String {
        format!("{}\n", self.line(Said::default()))
    }

    fn close(&mut self, usage: Usage) -> String {
        format!("{}\n", self.last_line(Said::default(), usage))
    }

    fn error(&mut self, error: &ApiError) -> String {
        format!("{}\n", Self::error_body(error))
    }

    fn error_body(error: &ApiError) -> Value {
        json!({ "error": error.message })
    }

    fn whole(mut self, choices: Vec<Update>, usage: Usage) -> Pieces {
        let mut update = choices.into_iter().next().unwrap_or_default();
        self.end = update.end.take();
        let said = self.read(std::mem::take(&mut update.events));
        self.with_logprobs(self.last_line(said, usage), update)
    }
}
