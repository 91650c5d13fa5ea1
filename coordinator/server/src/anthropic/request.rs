//! Reads Anthropic's requests.

use anyhow::{Result, bail};
use coli_text::{ConversationDraft, Message, Role, ToolCall, ToolChoice};
use serde_json::Value;

use super::toolbox::Toolbox;
use crate::content::{ContentReader, Place, blocks, optional_string, string, text_parts};
use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::options;

/// Claude Code opens its system prompt with such a block. It differs between requests, so it would
/// make each one prefill the whole conversation again.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn draft(fields: &Fields, reader: &ContentReader) -> Result<ConversationDraft, ApiError> {
    let mut system = fields.convert("system", |system| text_parts(&system))?;
    system.retain(|block| !block.is_empty() && !block.starts_with(BILLING_BLOCK));
    let system = (!system.is_empty()).then(|| Message::new(Role::System, system.join("\n\n")));
    let toolbox = Toolbox::read(fields)?;
    let turns = fields.list_to_last("messages", |mut value, is_last| {
        value.get_mut("content").into_iter().for_each(|content| toolbox.describe_in(content));
        turn(&value, is_last, reader)
    })?;
    let (tools, described_tools) = toolbox.into_tools();
    if turns.is_empty() {
        return Err(fault("messages", "give at least one message"));
    }
    let messages: Vec<_> = system.into_iter().chain(turns.into_iter().flatten()).collect();

    let choice = fields.value("tool_choice")?;
    // Clients send an effort with thinking off too, and it must not turn thinking on.
    let thinks = fields.value("thinking")?["type"].as_str().is_some_and(|kind| kind != "disabled");
    let effort =
        |config: Value| config["effort"].as_str().filter(|_| thinks).map(str::parse).transpose();
    Ok(ConversationDraft {
        continue_last: options::ends_with_a_begun_reply(&messages),
        messages,
        tools,
        described_tools,
        tool_choice: tool_choice(&choice).map_err(|error| fault("tool_choice", error))?,
        single_call: choice["disable_parallel_tool_use"] == true,
        thinking: Some(false),
        effort: fields.convert("output_config", effort)?,
        ..ConversationDraft::default()
    })
}

/// One turn as messages: each tool result in it is a message of its own.
fn turn(turn: &Value, is_last: bool, reader: &ContentReader) -> Result<Vec<Message>> {
    let role = string(turn, "role")?.parse()?;
    let mut own = Message { parts: Vec::new(), ..Message::new(role, "") };
    let mut messages = Vec::new();
    for block in blocks(&turn["content"]) {
        match block["type"].as_str() {
            Some("thinking") => {
                *own.reasoning.get_or_insert_default() += &string(block, "thinking")?
            }
            Some("redacted_thinking") => {}
            Some("tool_use") => own.tool_calls.push(ToolCall {
                id: string(block, "id")?,
                name: string(block, "name")?,
                arguments: match &block["input"] {
                    Value::Null => String::new(),
                    input => input.to_string(),
                },
            }),
            Some("tool_result") => messages.push(tool_result(block, reader)?),
            _ => own.parts.push(reader.part(block, Place { role, is_last })?),
        }
    }
    if messages.is_empty() || !own.parts.is_empty() {
        messages.push(own);
    }
    Ok(messages)
}

fn tool_result(block: &Value, reader: &ContentReader) -> Result<Message> {
    let mark = if block["is_error"] == true { "Error: " } else { "" };
    Ok(Message {
        parts: reader.result(mark, &block["content"])?,
        tool_call_id: optional_string(block, "tool_use_id"),
        ..Message::new(Role::Tool, "")
    })
}

fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    Ok(match choice["type"].as_str() {
        kind if kind == Some("auto") || choice.is_null() => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(string(choice, "name")?),
        _ => bail!("its type must be auto, any, tool or none"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn blocks_become_messages_in_order() {
        let body = json!({
            "system": [
                { "type": "text", "text": "x-anthropic-billing-header: cch=1;" },
                { "type": "text", "text": "Be brief.", "cache_control": { "type": "ephemeral" } },
            ],
            "messages": [
                { "role": "assistant", "content": [
                    { "type": "thinking", "thinking": "Hm.", "signature": "" },
                    { "type": "tool_use", "id": "t1", "name": "zip", "input": { "code": "02134" } },
                ]},
                { "role": "user", "content": [
                    { "type": "tool_result", "tool_use_id": "t1", "content": "no", "is_error": true },
                    { "type": "text", "text": "Well?" },
                ]},
            ],
        });
        let mut bytes = body.to_string().into_bytes();
        let draft = draft(&Fields::parse(&mut bytes).unwrap(), &ContentReader::default()).unwrap();
        let texts: Vec<_> = draft.messages.iter().map(|m| (m.role.as_str(), m.text())).collect();
        let expected =
            [("system", "Be brief."), ("assistant", ""), ("tool", "Error: no"), ("user", "Well?")];
        assert_eq!(texts, expected.map(|(role, text)| (role, text.to_owned())));
        assert_eq!(draft.messages[1].reasoning.as_deref(), Some("Hm."));
        assert_eq!(draft.messages[1].tool_calls[0].arguments, r#"{"code":"02134"}"#);
        assert_eq!(draft.messages[2].tool_call_id.as_deref(), Some("t1"));
        assert!(!draft.continue_last);
    }
}
