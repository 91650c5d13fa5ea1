//! DeepSeek V4: `invoke` and `parameter` elements whose tags begin with the `｜DSML｜` marker.

use anyhow::Result;

use super::arguments::{self, Layout};
use super::{
    Call, Calls, Channel, Delimiters, PLAIN, Rule, Syntax, THINK_TAGS, low_high_or_max, rule,
};
use crate::conversation::Tool;
use crate::grammar::Grammar;
use crate::stream::Cursor;

const CALL_TAGS: &[Rule] = &[
    rule(Channel::Content, "<｜DSML｜tool_calls>", Channel::Call),
    rule(Channel::Call, "</｜DSML｜tool_calls>", Channel::Content),
];

pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, CALL_TAGS],
    calls: Some(Calls {
        list: Delimiters { open: "<｜DSML｜tool_calls>\n", close: "</｜DSML｜tool_calls>" },
        separator: "",
        parse,
        grammar,
    }),
    stops: &["<｜end▁of▁sentence｜>"],
    effort: low_high_or_max,
    ..PLAIN
};

const ARGUMENT: Layout = Layout {
    before_key: "<｜DSML｜parameter name=\"",
    escape_key: str::to_owned,
    before_value: |kind| format!("\" string=\"{}\">", kind == "string"),
    after_value: "</｜DSML｜parameter>\n",
};

fn parse(text: &mut Cursor, _: &[Tool]) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    while text.until("<｜DSML｜invoke name=\"").is_some() {
        let name = text.until("\"")?;
        let mut body = text.split_off("</｜DSML｜invoke>")?;
        let mut values = Vec::new();
        while body.until("<｜DSML｜parameter name=\"").is_some() {
            let key = body.until("\"")?;
            let is_string = !body.until(">")?.contains("false");
            let value = body.until("</｜DSML｜parameter>")?;
            values.push((key, arguments::stated_value(&value, is_string)));
        }
        calls.push(Call::new(&name, values)?);
    }
    Some(calls)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("<｜DSML｜invoke name=\"{}\">\n", tool.name());
    Ok(grammar.between(&head, &values, "</｜DSML｜invoke>\n"))
}
