//! MiniMax M2: `invoke` and `parameter` elements within `<minimax:tool_call>`.

use anyhow::Result;

use super::arguments::{self, Layout, Written};
use super::{Call, Calls, Channel, Delimiters, PLAIN, Rule, Syntax, THINK_TAGS, rule};
use crate::conversation::Tool;
use crate::grammar::Grammar;
use crate::stream::Cursor;

const INVOKE: Delimiters = Delimiters { open: "<invoke name=\"", close: "</invoke>" };

const CALL_TAGS: &[Rule] = &[
    rule(Channel::Content, "<minimax:tool_call>", Channel::Call),
    rule(Channel::Call, "</minimax:tool_call>", Channel::Content),
];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, CALL_TAGS],
    calls: Some(Calls {
        list: Delimiters { open: "<minimax:tool_call>\n", close: "</minimax:tool_call>" },
        separator: "",
        parse,
        grammar,
    }),
    stops: &["[e~["],
    plain_markers: &["<response>", "</response>"],
    ..PLAIN
};

const ARGUMENT: Layout = Layout {
    before_key: "<parameter name=\"",
    escape_key: str::to_owned,
    before_value: |_| "\">".into(),
    after_value: "</parameter>\n",
};

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    while text.until(INVOKE.open).is_some() {
        let name = text.until("\">")?;
        let mut written = Vec::new();
        while text.comes_next(ARGUMENT.before_key) {
            text.until(ARGUMENT.before_key)?;
            let key = text.until("\">")?;
            let mut value = text.until("</parameter>")?;
            // The tag is plain text, so a value may quote it.
            while !text.comes_next(ARGUMENT.before_key) && !text.comes_next(INVOKE.close) {
                value += &format!("</parameter>{}", text.until("</parameter>")?);
            }
            written.push(Written { key, text: value });
        }
        text.until(INVOKE.close).filter(|skipped| skipped.trim().is_empty())?;
        calls.push(arguments::typed_call(&name, &written, tools)?);
    }
    Some(calls)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("{}{}\">\n", INVOKE.open, tool.name());
    Ok(grammar.between(&head, &values, "</invoke>\n"))
}
