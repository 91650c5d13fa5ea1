//! The syntaxes whose calls are JSON objects with a name and arguments.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::Value;

use super::cursor::Cursor;
use super::value::{JsonText, Notation};
use super::{
    Calls, Channel, Delimiters, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED, qwen, rule,
};
use crate::conversation::{Message, Tool};
use crate::grammar::Grammar;
use crate::schema::{Allowance, Purpose, Schema};

const NAME: Delimiters = Delimiters { open: "{\"name\": \"", close: "\", \"arguments\":" };

/// A list after `<|tool_call|>`, which the model also writes as the plain text `<tool_call>`.
pub(super) const GRANITE: Syntax = Syntax {
    rules: &[THINK_TAGS, &[rule(Channel::Content, "<|tool_call|>", Channel::Call)], TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: Delimiters { open: "<|tool_call|>[", close: "]" },
        separator: ", ",
        name: NAME,
        read: |text| Box::pin(read(text)),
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
        name: NAME,
        read: |text| Box::pin(read(text)),
        grammar: plain_object,
    }),
    adapt_messages: Some(|messages| shorten_ids(messages)),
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
        name: NAME,
        read: |text| Box::pin(read(text)),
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
    preamble: Some(Delimiters {
        open: "<|content_text|>",
        close: "<|end_message|><|message_model|>",
    }),
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "<|message_model|>",
        name: Delimiters { open: "{\"name\":\"", close: "\",\"args\":" },
        read: |text| Box::pin(read(text)),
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
    let schema = grammar.parameters(tool);
    let simple = schema.simplify(&schema.objects()?)?;
    grammar.watch("", &simple);
    Ok(grammar.json(simple, Purpose::Tool))
}

fn plain_object(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = arguments(grammar, tool)?;
    Ok(grammar.between(&format!("{{\"name\": {}, \"arguments\": ", quoted(tool)), &values, "}"))
}

async fn read(text: &mut Cursor) -> Option<()> {
    let is_list = text.eat("[").await;
    read_call(text).await?;
    while is_list && !text.eat("]").await {
        text.expect(",").await?;
        read_call(text).await?;
    }
    Some(())
}

async fn read_value(text: &mut Cursor) -> Option<JsonText> {
    Notation::Json.copy(text).await?;
    JsonText::parse(&text.take_written())
}

/// Arguments are passed on as they come if the name precedes them, and else with the object's end.
async fn read_call(text: &mut Cursor) -> Option<()> {
    let (mut name, mut held, mut is_sent) = (None::<String>, None, false);
    text.expect("{").await?;
    loop {
        let key = read_value(text).await?.value;
        text.expect(":").await?;
        let holds_arguments = matches!(key.as_str()?, "arguments" | "args" | "parameters");
        if let Some(name) = name.as_ref().filter(|_| holds_arguments && !is_sent)
            && text.comes_next("{").await?
        {
            Notation::Json.call(name, text).await?;
            is_sent = true;
        } else {
            let json = read_value(text).await?;
            if key == "name" {
                name = json.value.as_str().map(str::to_owned);
            } else if holds_arguments {
                held = Some((key, json));
            }
        }
        if !text.eat(",").await {
            break;
        }
    }
    text.expect("}").await?;
    if is_sent { Some(()) } else { send_held(text, name, held) }
}

/// `held` is the key of the arguments and their value, which may be null or JSON in a string.
fn send_held(
    text: &mut Cursor,
    name: Option<String>,
    held: Option<(Value, JsonText)>,
) -> Option<()> {
    let may_lack_name = held.as_ref().is_some_and(|(key, _)| key == "arguments");
    let arguments = match held.map(|(_, json)| json).filter(|json| !json.value.is_null()) {
        Some(JsonText { value: Value::String(nested), .. }) => JsonText::parse(&nested),
        given => given.or_else(|| JsonText::parse("{}")),
    };
    let arguments = arguments.filter(|json| json.value.is_object())?;
    let intended = || Some(intended_tool(&text.tools, &arguments.value)?.name().to_owned());
    let name = name.or_else(|| may_lack_name.then(intended)?)?;
    text.start_call(&name)?;
    text.write(&arguments.text);
    text.end_call();
    Some(())
}

/// Granite often leaves a call's name out, which is no loss if only one tool can be meant.
fn intended_tool<'a>(tools: &'a [Tool], arguments: &Value) -> Option<&'a Tool> {
    let allowance = Allowance::default();
    let takes_them = |tool: &Tool| -> Result<bool> {
        let schema = Schema::new(tool.parameters(), Purpose::Tool, allowance.clone());
        let mut keys = arguments.as_object().into_iter().flat_map(|map| map.keys());
        let mut known = HashSet::new();
        for object in schema.object_outlines()? {
            known.extend(schema.properties(&object)?.into_iter().map(|property| property.key));
        }
        Ok(keys.all(|key| known.contains(&**key)) && schema.fits(&schema.root(), arguments)?)
    };
    let mut meant =
        tools.iter().filter(|tool| tools.len() == 1 || takes_them(tool).unwrap_or(true));
    meant.next().filter(|_| meant.next().is_none())
}
