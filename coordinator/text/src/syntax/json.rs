//! The syntaxes whose calls are JSON objects with a name and arguments.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use serde_json::Value;
use serde_json::value::RawValue;

use super::call::JsonText;
use super::{
    Call, Calls, Channel, Delimiters, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED, qwen,
    rule,
};
use crate::conversation::{Message, Tool};
use crate::grammar::Grammar;
use crate::schema::{Allowance, Purpose, Schema};
use crate::stream::Cursor;

/// A list after `<|tool_call|>`, which the model also writes as the plain text `<tool_call>`.
pub(super) const GRANITE: Syntax = Syntax {
    rules: &[THINK_TAGS, &[rule(Channel::Content, "<|tool_call|>", Channel::Call)], TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: Delimiters { open: "<|tool_call|>[", close: "]" },
        separator: ", ",
        parse,
        grammar: plain_object,
    }),
    ..PLAIN
};

/// A list after `[TOOL_CALLS]`.
pub(super) const MISTRAL: Syntax = Syntax {
    rules: &[THINK_TAGS, &[rule(Channel::Content, "[TOOL_CALLS]", Channel::Call)]],
    calls: Some(Calls {
        list: Delimiters { open: "[TOOL_CALLS] [", close: "]" },
        separator: ", ",
        parse,
        grammar: plain_object,
    }),
    adapt_messages: Some(shorten_ids),
    ..PLAIN
};

/// Mistral's template refuses any id that is not nine letters and digits.
fn shorten_ids(messages: &mut [Message]) {
    for Message { tool_calls, tool_call_id, .. } in messages {
        for id in tool_calls.iter_mut().map(|call| &mut call.id).chain(tool_call_id) {
            if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                *id = format!("{:09x}", xxhash_rust::xxh3::xxh3_64(id.as_bytes()) >> 28);
            }
        }
    }
}

/// One object in each `<tool_call>` element, as in Qwen3.
pub(super) const TAGGED: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "\n",
        parse,
        grammar: |grammar, tool| {
            let call = plain_object(grammar, tool)?;
            Ok(grammar.between("<tool_call>\n", &call, "\n</tool_call>"))
        },
    }),
    stops: qwen::STOPS,
    ..PLAIN
};

/// A reply is several messages, each with a marker for its kind.
pub(super) const INKLING: Syntax = Syntax {
    start: Channel::Framing,
    rules: &[&[
        rule(Channel::Framing, "<|content_thinking|>", Channel::Reasoning),
        rule(Channel::Framing, "<|content_text|>", Channel::Content),
        rule(Channel::Framing, "<|content_invoke_tool_json|>", Channel::Call),
        rule(Channel::Reasoning, "<|end_message|>", Channel::Framing),
        rule(Channel::Content, "<|end_message|>", Channel::Framing),
        rule(Channel::Call, "<|end_message|>", Channel::Framing),
    ]],
    reasoning: Delimiters {
        open: "<|content_thinking|>",
        close: "<|end_message|><|message_model|>",
    },
    content: Delimiters { open: "<|content_text|>", close: "<|end_message|>" },
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "<|message_model|>",
        parse,
        grammar: |grammar, tool| {
            let name = tool.name();
            let head =
                format!("{name}<|content_invoke_tool_json|>{{\"name\":{},\"args\":", quoted(tool));
            let values = arguments(grammar, tool)?;
            Ok(grammar.between(&head, &values, "}<|end_message|>"))
        },
    }),
    stops: &["<|content_model_end_sampling|>"],
    effort: |effort| Some(effort.as_str()),
    ..PLAIN
};

fn quoted(tool: &Tool) -> Value {
    tool.name().into()
}

pub(super) fn arguments(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let schema = grammar.schema(tool.parameters(), Purpose::Tool);
    Ok(grammar.json(schema.simplify(&schema.objects()?)?, Purpose::Tool))
}

/// A call of `name`, whose arguments are the JSON object that comes next.
pub(super) fn call_with_object(name: &str, text: &mut Cursor) -> Option<Call> {
    let object = JsonText::parse(&text.json()?).filter(|json| json.value.is_object())?;
    Call::with_json(name, object.text)
}

fn plain_object(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = arguments(grammar, tool)?;
    Ok(grammar.between(&format!("{{\"name\": {}, \"arguments\": ", quoted(tool)), &values, "}"))
}

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<Call>> {
    let json = text.json()?;
    let list = if json.starts_with('[') { json } else { format!("[{json}]") };
    let objects: Vec<HashMap<String, &RawValue>> = serde_json::from_str(&list).ok()?;
    let calls = objects.iter().map(|object| {
        let field = |key: &str| object.get(key).map(|json| json.get());
        let given = ["arguments", "args", "parameters"].into_iter().find_map(field);
        let mut values = JsonText::parse(given.filter(|&json| json != "null").unwrap_or("{}"))?;
        if let Value::String(nested) = &values.value {
            values = JsonText::parse(nested)?;
        }
        let name: Option<String> = field("name").and_then(|json| serde_json::from_str(json).ok());
        let name = match &name {
            Some(name) => name,
            None => field("arguments").and_then(|_| intended_tool(tools, &values.value))?.name(),
        };
        Call::with_json(name, values.value.is_object().then_some(values.text)?)
    });
    calls.collect()
}

/// Granite often leaves a call's name out, which is no loss if only one tool can be meant.
fn intended_tool<'a>(tools: &'a [Tool], arguments: &Value) -> Option<&'a Tool> {
    let allowance = Allowance::default();
    let takes_them = |tool: &Tool| -> Result<bool> {
        let schema = Schema::new(tool.parameters(), Purpose::Tool, allowance.clone());
        let mut keys = arguments.as_object().into_iter().flat_map(|map| map.keys());
        let mut known = HashSet::new();
        for object in schema.objects()? {
            known.extend(schema.properties(&object)?.into_iter().map(|property| property.key));
        }
        Ok(keys.all(|key| known.contains(&**key))
            && schema.fits(&[tool.parameters()], arguments)?)
    };
    let mut meant =
        tools.iter().filter(|tool| tools.len() == 1 || takes_them(tool).unwrap_or(true));
    meant.next().filter(|_| meant.next().is_none())
}
