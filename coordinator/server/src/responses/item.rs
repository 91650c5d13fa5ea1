//! One item of a response's output, and the events that tell of it.

use serde_json::{Value, json};

use super::toolbox::{CUSTOM_INPUT, Callee};
use crate::ids::fresh_id;

/// An event's type, after `response.`, and its own fields.
pub type Event = (&'static str, Value);

pub enum Kind {
    Reasoning,
    Message,
    Call(Callee),
}

pub struct Item {
    pub kind: Kind,
    id: String,
    call_id: String,
    /// The reasoning, the content or the arguments so far.
    text: String,
}

impl Item {
    pub fn new(kind: Kind) -> Self {
        let prefix = match &kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call(callee) if callee.is_custom => "ctc_",
            Kind::Call(_) => "fc_",
        };
        Self { kind, id: fresh_id(prefix), call_id: fresh_id("call_"), text: String::new() }
    }

    pub fn opening(&self) -> Vec<Event> {
        let item = self.json("in_progress", Vec::new());
        let part = self.part().map(|part| self.event("content_part.added", "part", part));
        [("output_item.added", json!({ "item": item }))].into_iter().chain(part).collect()
    }

    /// Adds to the text. A custom tool's input is known only once its arguments can be parsed.
    pub fn push(&mut self, more: String) -> Option<Event> {
        self.text += &more;
        let kind = match &self.kind {
            Kind::Reasoning => "reasoning_text.delta",
            Kind::Message => "output_text.delta",
            Kind::Call(callee) if callee.is_custom => return None,
            Kind::Call(_) => "function_call_arguments.delta",
        };
        Some(self.event(kind, "delta", more))
    }

    /// The finished item, and the events that end with it.
    pub fn close(self, status: &str) -> (Value, Vec<Event>) {
        let text = &*self.text;
        let mut events = match &self.kind {
            Kind::Reasoning => vec![self.event("reasoning_text.done", "text", text)],
            Kind::Message => vec![self.event("output_text.done", "text", text)],
            Kind::Call(callee) if callee.is_custom => vec![
                self.event("custom_tool_call_input.delta", "delta", self.custom_input()),
                self.event("custom_tool_call_input.done", "input", self.custom_input()),
            ],
            Kind::Call(_) => vec![self.event("function_call_arguments.done", "arguments", text)],
        };
        events.extend(self.part().map(|part| self.event("content_part.done", "part", part)));
        let item = self.json(status, self.part().into_iter().collect());
        events.push(("output_item.done", json!({ "item": item })));
        (item, events)
    }

    fn event(&self, kind: &'static str, key: &str, value: impl Into<Value>) -> Event {
        let mut fields = json!({ "item_id": self.id });
        fields[key] = value.into();
        match &self.kind {
            Kind::Call(callee) if key == "arguments" => fields["name"] = (&*callee.name).into(),
            Kind::Call(_) => {}
            Kind::Reasoning | Kind::Message => fields["content_index"] = 0.into(),
        }
        if kind.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        (kind, fields)
    }

    fn part(&self) -> Option<Value> {
        let text = &self.text;
        match self.kind {
            Kind::Reasoning => Some(json!({ "type": "reasoning_text", "text": text })),
            Kind::Message => {
                Some(json!({ "type": "output_text", "text": text, "annotations": [] }))
            }
            Kind::Call(_) => None,
        }
    }

    fn json(&self, status: &str, content: Vec<Value>) -> Value {
        let mut item = match &self.kind {
            Kind::Reasoning => json!({
                "type": "reasoning", "summary": [], "content": content, "encrypted_content": null,
            }),
            Kind::Message => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Call(Callee { name, namespace, is_custom }) => {
                let mut call = match is_custom {
                    true => json!({ "type": "custom_tool_call", "input": self.custom_input() }),
                    false => json!({ "type": "function_call", "arguments": self.text }),
                };
                (call["call_id"], call["name"]) = (json!(self.call_id), json!(name));
                if namespace.is_some() {
                    call["namespace"] = json!(namespace);
                }
                call
            }
        };
        (item["id"], item["status"]) = (json!(self.id), json!(status));
        item
    }

    /// This is empty for a call that was cut short, so that no client runs half of it.
    fn custom_input(&self) -> String {
        let arguments: Value = serde_json::from_str(&self.text).unwrap_or_default();
        arguments[CUSTOM_INPUT].as_str().unwrap_or_default().to_owned()
    }
}
