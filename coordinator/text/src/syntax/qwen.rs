//! Qwen 3.5 and later: `<tool_call><function=NAME><parameter=K>V</parameter>…`, a tag a line.

use anyhow::Result;

use super::arguments::{self, Layout, Written};
use super::{Call, Calls, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED};
use crate::conversation::{Effort, Tool};
use crate::grammar::Grammar;
use crate::stream::Cursor;

pub(super) const STOPS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls { list: UNDELIMITED, separator: "\n", parse, grammar }),
    stops: STOPS,
    effort: |effort| match effort {
        Effort::None => None,
        Effort::Minimal | Effort::Low => Some("low"),
        Effort::Medium => Some("medium"),
        Effort::High | Effort::Max => Some("xhigh"),
    },
    ..PLAIN
};

const ARGUMENT: Layout = Layout {
    before_key: "<parameter=",
    escape_key: str::to_owned,
    before_value: |_| ">\n".into(),
    after_value: "\n</parameter>\n",
};

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<Call>> {
    text.until("<function=")?;
    let name = text.until(">")?;
    let mut written = Vec::new();
    while text.until("<parameter=").is_some() {
        let key = text.until(">")?;
        let mut padded = text.until("</parameter>")?;
        // The tag is plain text, so a value may quote it.
        while !text.comes_next("<parameter=")
            && !text.comes_next("</function>")
            && !padded.ends_with('\n')
            && let Some(more) = text.until("</parameter>")
        {
            padded += &format!("</parameter>{more}");
        }
        let value = padded.strip_prefix('\n').unwrap_or(&padded);
        written.push(Written { key, text: value.strip_suffix('\n').unwrap_or(value).to_owned() });
    }
    text.until("</function>")?;
    Some(vec![arguments::typed_call(&name, &written, tools)?])
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("<tool_call>\n<function={}>\n", tool.name());
    Ok(grammar.between(&head, &values, "</function>\n</tool_call>"))
}
