//! Qwen 3.5 and later: `<tool_call><function=NAME><parameter=K>V</parameter>…`, a tag a line.

use serde_json::Map;

use super::{Calls, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, arguments};
use crate::grammar::Grammar;
use crate::stream::Cursor;
use crate::{Effort, ReplyEvent, Tool};

pub(super) const STOPS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls { frame: ["", "\n", ""], parse, grammar }),
    stops: STOPS,
    effort: |effort| match effort {
        Effort::None => None,
        Effort::Minimal | Effort::Low => Some("low"),
        Effort::Medium => Some("medium"),
        Effort::High | Effort::Max => Some("xhigh"),
    },
    ..PLAIN
};

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<ReplyEvent>> {
    text.until("<function=")?;
    let name = text.until(">")?;
    let mut values = Map::new();
    while text.until("<parameter=").is_some() {
        let key = text.until(">")?;
        let padded = text.until("</parameter>")?;
        let value = padded.strip_prefix('\n').unwrap_or(&padded);
        let value = value.strip_suffix('\n').unwrap_or(value).to_owned();
        let value = arguments::schema_value(value, tools, &name, &key);
        values.insert(key, value);
    }
    text.until("</function>")?;
    arguments::call(&name, values)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> String {
    let open = |key: &str, _: &str| format!("<parameter={key}>\n");
    let values = arguments::grammar(grammar, tool, open, "\n</parameter>\n");
    let head = format!("<tool_call>\n<function={}>\n", tool.name());
    grammar.between(&head, &values, "</function>\n</tool_call>")
}
