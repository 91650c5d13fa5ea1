//! Reads Anthropic's requests.

use anyhow::{Result, bail, ensure};
use coli_text::{ConversationDraft, Message, Role, Tool, ToolCall, ToolChoice};
use serde_json::{Value, json};

use crate::content::{optional_string, string, text_part, text_parts};
use crate::error::ApiError;
use crate::fields::{Fields, fault};

/// Claude Code opens its system prompt with such a block. It differs between requests, so it would
/// make each one prefill the whole conversation again.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn draft(fields: &Fields) -> Result<ConversationDraft, ApiError> {
    let mut system = fields.convert("system", |system| text_parts(&system))?;
    system.retain(|block| !block.is_empty() && !block.starts_with(BILLING_BLOCK));
    let system = (!system.is_empty()).then(|| Message::new(Role::System, system.join("\n\n")));
    let turns = fields.list("messages", turn)?;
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
        continue_last: (messages.last())
            .is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty()),
        messages,
        tools: fields.list("tools", tool)?,
        tool_choice: tool_choice(&choice).map_err(|error| fault("tool_choice", error))?,
        single_call: choice["disable_parallel_tool_use"] == true,
        thinking: Some(false),
        effort: fields.convert("output_config", effort)?,
        ..ConversationDraft::default()
    })
}

/// One turn as messages: each tool result in it is a message of its own.
fn turn(turn: Value) -> Result<Vec<Message>> {
    let role = string(&turn, "role")?.parse()?;
    let mut own = Message { parts: Vec::new(), ..Message::new(role, "") };
    let mut messages = Vec::new();
    let blocks = match &turn["content"] {
        Value::Null => &[],
        Value::Array(blocks) => blocks.as_slice(),
        text => std::slice::from_ref(text),
    };
    for block in blocks {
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
            Some("tool_result") => messages.push(tool_result(block)?),
            _ => own.parts.push(text_part(block)?.into()),
        }
    }
    if messages.is_empty() || !own.parts.is_empty() {
        messages.push(own);
    }
    Ok(messages)
}

fn tool_result(block: &Value) -> Result<Message> {
    let mark = if block["is_error"] == true { "Error: " } else { "" };
    let text = mark.to_owned() + &text_parts(&block["content"])?.join("\n");
    Ok(Message {
        tool_call_id: optional_string(block, "tool_use_id"),
        ..Message::new(Role::Tool, text)
    })
}

fn tool(tool: Value) -> Result<Tool> {
    let kind = tool["type"].as_str().unwrap_or("custom");
    ensure!(kind == "custom", "tools of type {kind:?} are not supported; give an input_schema");
    let mut function = json!({ "name": tool["name"] });
    for (theirs, ours) in
        [("description", "description"), ("input_schema", "parameters"), ("strict", "strict")]
    {
        if !tool[theirs].is_null() {
            function[ours] = tool[theirs].clone();
        }
    }
    Tool::new(function)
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
        let draft = draft(&Fields::parse(&mut body.to_string().into_bytes()).unwrap()).unwrap();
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
