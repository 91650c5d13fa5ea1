//! Reads the requests of the Responses API.

use anyhow::{Result, bail};
use coli_engine::scheduler::Scheduler;
use coli_text::{Conversation, ConversationDraft, Message, Role, ToolCall, ToolChoice};
use serde_json::{Value, json};

use super::toolbox::{self, CUSTOM_INPUT, Callee, Toolbox};
use crate::content::{ContentReader, Place, optional_string, string, text_parts};
use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::{options, tools, unsupported};

pub fn read(
    fields: &Fields,
    scheduler: &Scheduler,
) -> Result<(Box<Conversation>, Toolbox), ApiError> {
    unsupported::refuse(fields, unsupported::IN_RESPONSES)?;
    let functions = fields.list("tools", toolbox::functions)?;
    let (tools, callees) = functions.into_iter().flatten().unzip();
    let toolbox = Toolbox::new(callees);
    let tool_choice = match fields.convert("tool_choice", tools::choice)? {
        ToolChoice::Named(name) => ToolChoice::Named(toolbox.find(&name).function_name()),
        choice => choice,
    };
    let conversation = options::conversation(fields, scheduler, |fields, reader| {
        Ok(ConversationDraft {
            messages: messages(fields, reader)?,
            tools,
            tool_choice,
            response_format: fields.convert("text", options::format_within)?,
            ..ConversationDraft::default()
        })
    });
    Ok((conversation?, toolbox))
}

fn messages(fields: &Fields, reader: &ContentReader) -> Result<Vec<Message>, ApiError> {
    let items = match fields.get::<String>("input") {
        Ok(text) => vec![text.map(|text| Message::new(Role::User, text))],
        Err(_) => fields.list_to_last("input", |value, is_last| item(&value, is_last, reader))?,
    };
    let instructions = fields.get::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    for message in items.into_iter().flatten() {
        match messages.last_mut() {
            // One turn comes as several items: its reasoning, its text and each of its calls.
            Some(turn) if turn.role == Role::Assistant && message.role == Role::Assistant => {
                turn.parts.extend(message.parts);
                turn.tool_calls.extend(message.tool_calls);
                if let Some(reasoning) = message.reasoning {
                    *turn.reasoning.get_or_insert_default() += &reasoning;
                }
            }
            _ => messages.push(message),
        }
    }
    if messages.is_empty() {
        return Err(fault("input", "give a string, or at least one message"));
    }
    Ok(messages)
}

/// An item as a message. What OpenAI's own tools did in an earlier turn is left out.
fn item(item: &Value, is_last: bool, reader: &ContentReader) -> Result<Option<Message>> {
    let empty = |role| Message { parts: Vec::new(), ..Message::new(role, "") };
    let call = |arguments| {
        let (name, namespace) = (string(item, "name")?, optional_string(item, "namespace"));
        let name = Callee { name, namespace, is_custom: false }.function_name();
        let id = optional_string(item, "call_id").unwrap_or_default();
        let tool_calls = vec![ToolCall { id, name, arguments }];
        anyhow::Ok(Message { tool_calls, ..empty(Role::Assistant) })
    };
    Ok(Some(match item["type"].as_str().unwrap_or("message") {
        "message" => {
            let role = string(item, "role")?.parse()?;
            let parts = reader.parts(&item["content"], Place { role, is_last })?;
            Message { parts, ..empty(role) }
        }
        "reasoning" => {
            let (content, summary) = (text_parts(&item["content"])?, text_parts(&item["summary"])?);
            let texts = if content.is_empty() { summary } else { content };
            if texts.is_empty() {
                return Ok(None);
            }
            Message { reasoning: Some(texts.join("\n\n")), ..empty(Role::Assistant) }
        }
        "function_call" => call(tools::arguments(&item["arguments"])?)?,
        "custom_tool_call" => call(json!({ CUSTOM_INPUT: item["input"] }).to_string())?,
        "function_call_output" | "custom_tool_call_output" => Message {
            parts: reader.result("", &item["output"])?,
            tool_call_id: optional_string(item, "call_id"),
            ..empty(Role::Tool)
        },
        "item_reference" => {
            bail!("this server keeps no items; set `store` to false and send the item itself")
        }
        _ => return Ok(None),
    }))
}
