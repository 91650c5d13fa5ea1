//! Kimi K2: a call is an id, `functions.NAME:N`, and JSON arguments.

use std::collections::HashMap;

use anyhow::Result;
use serde_json::Value;

use super::cursor::Cursor;
use super::json::arguments;
use super::value::Notation;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, THINK_TAGS, rule};
use crate::conversation::{Message, Role, Tool};
use crate::grammar::Grammar;
use crate::python_json;

const LIST: Delimiters =
    Delimiters { open: "<|tool_calls_section_begin|>", close: "<|tool_calls_section_end|>" };
const BEGIN: &str = "<|tool_call_begin|>";
const AFTER_ID: &str = "<|tool_call_argument_begin|>";
const END: &str = "<|tool_call_end|>";

/// The template prints a message's name in the place of its role.
const ROLE_WORDS: [&str; 4] = ["system", "user", "assistant", "tool_declare"];

const CALL_TAGS: &[Rule] = &[
    rule(Channel::Content, LIST.open, Channel::Content),
    rule(Channel::Content, BEGIN, Channel::Call),
    rule(Channel::Call, END, Channel::Content),
    rule(Channel::Content, LIST.close, Channel::Content),
];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, CALL_TAGS],
    calls: Some(Calls {
        list: LIST,
        separator: "",
        name: Delimiters { open: "functions.", close: ":" },
        read: |text| Box::pin(read(text)),
        grammar,
    }),
    adapt_messages: Some(|messages| adapt_messages(messages)),
    write_calls: Some(write_calls),
    ..PLAIN
};

/// The model learns a tool's name from the ids of earlier calls, so they get its own form.
fn adapt_messages(messages: &mut [Message]) {
    for message in messages.iter_mut() {
        message.name.take_if(|name| ROLE_WORDS.contains(&name.trim()));
    }
    let mut numbers = 0_usize..;
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [asking, results @ ..] = turn else { continue };
        let calls = &mut asking.tool_calls;
        let mut places = HashMap::new();
        for ((place, call), number) in calls.iter_mut().enumerate().zip(&mut numbers) {
            let id = format!("functions.{}:{number}", call.name);
            places.insert(std::mem::replace(&mut call.id, id), place);
        }
        let ids_differ = places.len() == calls.len();
        for (index, result) in results.iter_mut().enumerate() {
            let by_id = result.tool_call_id.as_ref().and_then(|id| places.get(id));
            if let Some(call) = calls.get(by_id.filter(|_| ids_differ).map_or(index, |&at| at)) {
                result.tool_call_id = Some(call.id.clone());
            }
        }
    }
}

fn write_calls(calls: &[Value]) -> String {
    let write = |call: &Value| {
        let id = call["id"].as_str().unwrap_or_default();
        format!("{BEGIN}{id}{AFTER_ID}{}{END}", python_json::dumps(&call["function"]["arguments"]))
    };
    format!("{}{}{}", LIST.open, calls.iter().map(write).collect::<String>(), LIST.close)
}

async fn read(text: &mut Cursor) -> Option<()> {
    let id = text.until(AFTER_ID).await?;
    let id = id.trim().strip_prefix("functions.").unwrap_or(id.trim());
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok());
    Notation::Json.call(numbered.map_or(id, |(name, _)| name), text).await
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = arguments(grammar, tool)?;
    let id =
        grammar.between(&format!("{BEGIN}functions.{}:", tool.name()), "/[0-9]{1,5}/", AFTER_ID);
    Ok(format!("{id} {values} {}", grammar.literal(END)))
}
