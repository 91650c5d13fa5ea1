//! GLM: `<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`.

use serde_json::Map;

use super::{Calls, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, arguments};
use crate::grammar::Grammar;
use crate::stream::Cursor;
use crate::{Effort, ReplyEvent, Tool};

pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls { frame: ["", "", ""], parse, grammar }),
    stops: &["<|endoftext|>", "<|user|>", "<|observation|>"],
    effort: |effort| (PLAIN.effort)(effort.max(Effort::Low)),
    ..PLAIN
};

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<ReplyEvent>> {
    let first_key = text.until("<arg_key>");
    let mut more = first_key.is_some();
    // The model sometimes closes a value that it never opened.
    let name = first_key.unwrap_or_else(|| text.rest()).replace("</arg_value>", "");
    let mut values = Map::new();
    while more {
        let key = text.until("</arg_key>")?.trim().to_owned();
        text.until("<arg_value>")?;
        let value = arguments::schema_value(text.until("</arg_value>")?, tools, &name, &key);
        values.insert(key, value);
        more = text.until("<arg_key>").is_some();
    }
    arguments::call(&name, values)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> String {
    let open = |key: &str, _: &str| format!("<arg_key>{key}</arg_key><arg_value>");
    let values = arguments::grammar(grammar, tool, open, "</arg_value>");
    grammar.between(&format!("<tool_call>{}", tool.name()), &values, "</tool_call>")
}
