//! Qwen 3.5 and later: `<tool_call><function=NAME><parameter=K>V</parameter>…`, a tag a line.
//! MiMo-V2.6 writes the same tags on one line.

use anyhow::Result;

use super::arguments::{self, Layout, Written};
use super::{Call, Calls, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED};
use crate::conversation::{Effort, Tool};
use crate::grammar::Grammar;
use crate::stream::Cursor;

pub(super) const STOPS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "\n",
        parse: |text, tools| parse(text, tools, "\n"),
        grammar: |rules, tool| grammar(rules, tool, &ARGUMENT, "\n"),
    }),
    stops: STOPS,
    effort: |effort| match effort {
        Effort::None => None,
        Effort::Minimal | Effort::Low => Some("low"),
        Effort::Medium => Some("medium"),
        Effort::High | Effort::Max => Some("xhigh"),
    },
    ..PLAIN
};

pub(super) const ON_ONE_LINE: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "",
        parse: |text, tools| parse(text, tools, ""),
        grammar: |rules, tool| grammar(rules, tool, &BARE_ARGUMENT, ""),
    }),
    stops: STOPS,
    ..PLAIN
};

const ARGUMENT: Layout = Layout {
    before_key: "<parameter=",
    escape_key: str::to_owned,
    before_value: |_| ">\n".into(),
    after_value: "\n</parameter>\n",
};

const BARE_ARGUMENT: Layout =
    Layout { before_value: |_| ">".into(), after_value: "</parameter>", ..ARGUMENT };

/// `gap` is what stands between tags, and around a value without being part of it.
fn parse(text: &mut Cursor, tools: &[Tool], gap: &str) -> Option<Vec<Call>> {
    text.until("<function=")?;
    let name = text.until(">")?;
    let mut written = Vec::new();
    while text.until("<parameter=").is_some() {
        let key = text.until(">")?;
        let mut padded = text.until("</parameter>")?;
        // The tag is plain text, so a value may quote it.
        while !text.comes_next("<parameter=")
            && !text.comes_next("</function>")
            && (gap.is_empty() || !padded.ends_with(gap))
            && let Some(more) = text.until("</parameter>")
        {
            padded += &format!("</parameter>{more}");
        }
        let value = padded.strip_prefix(gap).unwrap_or(&padded);
        written.push(Written { key, text: value.strip_suffix(gap).unwrap_or(value).to_owned() });
    }
    text.until("</function>")?;
    Some(vec![arguments::typed_call(&name, &written, tools)?])
}

fn grammar(grammar: &mut Grammar, tool: &Tool, argument: &Layout, gap: &str) -> Result<String> {
    let values = argument.grammar(grammar, tool)?;
    let head = format!("<tool_call>{gap}<function={}>{gap}", tool.name());
    Ok(grammar.between(&head, &values, &format!("</function>{gap}</tool_call>")))
}
