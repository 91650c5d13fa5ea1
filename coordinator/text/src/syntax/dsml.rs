//! DeepSeek V4: `invoke` and `parameter` elements whose tags begin with the `｜DSML｜` marker.

use serde_json::Map;

use super::{Calls, Channel, PLAIN, Rule, Syntax, THINK_TAGS, arguments};
use crate::grammar::Grammar;
use crate::stream::Cursor;
use crate::{ReplyEvent, Tool};

const CALL_TAGS: &[Rule] = &[
    (Channel::Content, "<｜DSML｜tool_calls>", Channel::Call),
    (Channel::Call, "</｜DSML｜tool_calls>", Channel::Content),
];

pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, CALL_TAGS],
    calls: Some(Calls {
        frame: ["<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"],
        parse,
        grammar,
    }),
    stops: &["<｜end▁of▁sentence｜>"],
    ..PLAIN
};

fn parse(text: &mut Cursor, _: &[Tool]) -> Option<Vec<ReplyEvent>> {
    let mut calls = Vec::new();
    while text.until("<｜DSML｜invoke name=\"").is_some() {
        let name = text.until("\"")?;
        let mut body = text.split_off("</｜DSML｜invoke>")?;
        let mut values = Map::new();
        while body.until("<｜DSML｜parameter name=\"").is_some() {
            let key = body.until("\"")?;
            let is_string = !body.until(">")?.contains("false");
            let value = body.until("</｜DSML｜parameter>")?;
            values.insert(key, arguments::stated_value(value, is_string));
        }
        calls.extend(arguments::call(&name, values)?);
    }
    Some(calls)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> String {
    let open = |key: &str, kind: &str| {
        format!("<｜DSML｜parameter name=\"{key}\" string=\"{}\">", kind == "string")
    };
    let values = arguments::grammar(grammar, tool, open, "</｜DSML｜parameter>\n");
    let head = format!("<｜DSML｜invoke name=\"{}\">\n", tool.name());
    grammar.between(&head, &values, "</｜DSML｜invoke>\n")
}
