//! Qwen 3.5 and later: `<tool_call><function=NAME><parameter=K>V</parameter>…`, a tag a line.
//! MiMo-V2.6 writes the same tags on one line.

use anyhow::Result;

use super::arguments::{Arguments, Typing, ValueEnd};
use super::cursor::Cursor;
use super::layout::Layout;
use super::{Calls, Delimiters, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED};
use crate::conversation::{Effort, Tool};
use crate::grammar::Grammar;

pub(super) const STOPS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "\n",
        name: Delimiters { open: "<function=", close: ">" },
        read: |text| Box::pin(read(text, "\n")),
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
        name: Delimiters { open: "<function=", close: ">" },
        read: |text| Box::pin(read(text, "")),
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
async fn read(text: &mut Cursor, gap: &'static str) -> Option<()> {
    let end = ValueEnd { gap, tag: "</parameter>", followers: &["<parameter=", "</function>"] };
    text.until("<function=").await?;
    let mut arguments = Arguments::start(&text.until(">").await?, text)?;
    text.before(end.followers).await?;
    while text.take("<parameter=").await {
        let key = text.until(">").await?;
        arguments.read(text, key, Typing::Schema, end).await?;
        text.before(end.followers).await?;
    }
    text.expect("</function>").await?;
    arguments.end(text);
    Some(())
}

fn grammar(grammar: &mut Grammar, tool: &Tool, argument: &Layout, gap: &str) -> Result<String> {
    let values = argument.grammar(grammar, tool)?;
    let head = format!("<tool_call>{gap}<function={}>{gap}", tool.name());
    Ok(grammar.between(&head, &values, &format!("</function>{gap}</tool_call>")))
}
