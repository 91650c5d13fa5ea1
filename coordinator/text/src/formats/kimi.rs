//! Kimi K3's format: nested elements, each piece of which is encoded on its own.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Prompt;
use crate::conversation::{
    Conversation, Message, ResponseFormat, Role, Tool, ToolCall, ToolChoice,
};
use crate::schema::type_name;
use crate::syntax::kimi::{SYNTAX, escape};
use crate::syntax::{Channel, low_high_or_max};
use crate::vocabulary::{Source, Vocabulary};

pub(super) fn render(
    conversation: &Conversation,
    vocabulary: &Vocabulary,
    context: usize,
) -> Result<Prompt> {
    let mut out = Writer { vocabulary, context, tokens: Vec::new() };
    let thinks = SYNTAX.thinks(conversation);
    if !conversation.tools.is_empty() {
        let tools = fenced(conversation.tools.iter().map(Tool::declaration).collect());
        let text = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
        out.notice("tool-declare", &format!("{text}{tools}"))?;
    }
    if thinks {
        out.notice("thinking-effort", &effort_notice(conversation))?;
    }
    let mut results = 0;
    for message in &conversation.messages {
        match message.role {
            Role::Assistant => results = 0,
            Role::Tool => results += 1,
            Role::System | Role::User => {}
        }
        out.message(message, results, thinks)?;
    }
    if let Some(text) = tool_choice_notice(conversation) {
        out.notice("tool-choice", &text)?;
    }
    if let Some(text) = response_format_notice(&conversation.response_format) {
        out.notice("response-format", &text)?;
    }
    out.open("message", &[("role", "assistant")])?;
    let assistant_start = out.tokens.len();
    out.open(if thinks { "think" } else { "response" }, &[])?;
    out.text(conversation.opening_reasoning().unwrap_or(&conversation.opening()))?;
    let channel = if thinks { Channel::Reasoning } else { Channel::Content };
    Ok(Prompt { tokens: out.tokens, images: Vec::new(), assistant_start, channel })
}

fn fenced(mut value: Value) -> String {
    value.sort_all_objects();
    format!("```json\n{value}\n```")
}

fn effort_notice(conversation: &Conversation) -> String {
    // The text offers `medium`, but the publisher's encoder refuses it.
    let effort = conversation.effort.and_then(low_high_or_max).unwrap_or("max");
    format!(
        "`thinking_effort` guides on how much to think in your thinking channel (not including \
         the response channel), supported values include `low`, `medium`, `high`, and `max`.\n\
         Now the system is invoked with `thinking_effort={effort}`."
    )
}

fn tool_choice_notice(conversation: &Conversation) -> Option<String> {
    let (choice, duty) = match conversation.tool_choice {
        ToolChoice::Auto => return None,
        ToolChoice::None => ("none", "MUST NOT call any tools"),
        ToolChoice::Required | ToolChoice::Named(_) => ("required", "MUST call tools"),
    };
    Some(format!(
        "The system is invoked with `tool_choice={choice}`.\nYou {duty} in the next message."
    ))
}

fn response_format_notice(format: &ResponseFormat) -> Option<String> {
    let (kind, schema) = match format {
        ResponseFormat::JsonObject => ("json_object", String::new()),
        ResponseFormat::JsonSchema(schema) => (
            "json_schema",
            format!("\nThe JSON data must match the following schema:\n{}", fenced(schema.clone())),
        ),
        _ => return None,
    };
    Some(format!(
        "The system is invoked with `response_format={kind}`.\nYour response must be raw JSON \
         data without markdown code blocks (```json) or any additional formatting.{schema}"
    ))
}

struct Writer<'a> {
    vocabulary: &'a Vocabulary,
    context: usize,
    tokens: Vec<u32>,
}

impl Writer<'_> {
    fn text(&mut self, text: &str) -> Result<()> {
        let quoted = self.vocabulary.quote(text);
        self.vocabulary.encode(&quoted, Source::Quoted, self.context, &mut self.tokens)
    }

    fn marker(&mut self, spelling: &str) -> Result<()> {
        self.tokens.push(self.vocabulary.marker(spelling).with_context(|| {
            format!("the vocabulary lacks {spelling}; fetch the model's tokenizer_config.json")
        })?);
        Ok(())
    }

    fn open(&mut self, tag: &str, attributes: &[(&str, &str)]) -> Result<()> {
        self.marker("<|open|>")?;
        self.text(tag)?;
        for (key, value) in attributes {
            for piece in [&format!(" {key}"), "=\"", &escape(value), "\""] {
                self.text(piece)?;
            }
        }
        self.marker("<|sep|>")
    }

    fn element(
        &mut self,
        tag: &str,
        attributes: &[(&str, &str)],
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.open(tag, attributes)?;
        body(self)?;
        self.marker("<|close|>")?;
        self.text(tag)?;
        self.marker("<|sep|>")
    }

    /// A system message that states one of the request's settings.
    fn notice(&mut self, kind: &str, text: &str) -> Result<()> {
        self.element("message", &[("role", "system"), ("type", kind)], |out| out.text(text))?;
        self.marker("<|end_of_msg|>")
    }

    fn message(&mut self, message: &Message, result_number: usize, thinks: bool) -> Result<()> {
        let (name, index) = (message.name.as_deref(), result_number.to_string());
        let mut attributes = vec![("role", message.role.as_str())];
        match message.role {
            Role::Tool => {
                attributes.extend([("tool", name.unwrap_or_default()), ("index", &index)])
            }
            _ => attributes.extend(name.map(|name| ("name", name))),
        }
        let content = |out: &mut Self| message.texts().try_for_each(|part| out.text(part));
        self.element("message", &attributes, |out| {
            if message.role != Role::Assistant {
                return content(out);
            }
            if thinks {
                let reasoning = message.reasoning.as_deref().unwrap_or_default();
                out.element("think", &[], |out| out.text(reasoning))?;
            }
            out.element("response", &[], content)?;
            if message.tool_calls.is_empty() {
                return Ok(());
            }
            let mut calls = (1..).zip(&message.tool_calls);
            out.element("tools", &[], |out| calls.try_for_each(|(n, call)| out.call(n, call)))
        })?;
        self.marker("<|end_of_msg|>")
    }

    fn call(&mut self, number: usize, call: &ToolCall) -> Result<()> {
        self.element("call", &[("tool", &call.name), ("index", &number.to_string())], |out| {
            if call.arguments.trim().is_empty() {
                return Ok(());
            }
            // A value keeps the JSON text that the client sent.
            let Ok(sent) = serde_json::from_str::<HashMap<String, &RawValue>>(&call.arguments)
            else {
                return out.element("json", &[("type", "object")], |out| out.text(&call.arguments));
            };
            call.argument_map().iter().try_for_each(|(key, value)| {
                let text = value.as_str().or(sent.get(key).map(|raw| raw.get()));
                let attributes = [("key", &**key), ("type", type_name(value))];
                out.element("argument", &attributes, |out| out.text(text.unwrap_or_default()))
            })
        })
    }
}
