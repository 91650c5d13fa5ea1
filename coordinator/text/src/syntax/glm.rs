//! GLM: `<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`.

use anyhow::Result;

use super::arguments::{self, Layout, Written};
use super::{Call, Calls, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED, low_high_or_max};
use crate::conversation::{Effort, Tool};
use crate::grammar::Grammar;
use crate::stream::Cursor;

/// GLM-5.2 has two efforts. The others are mapped as its publisher's API maps them.
pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls { list: UNDELIMITED, separator: "", parse, grammar }),
    stops: &["<|endoftext|>", "<|user|>", "<|observation|>"],
    effort: |effort| low_high_or_max(effort.max(Effort::High)),
    least_effort: Effort::Low,
    ..PLAIN
};

/// GLM-5.3 has three, and always states one.
pub(super) const WITH_LOW_EFFORT: Syntax = Syntax {
    effort: |effort| low_high_or_max(effort.max(Effort::Low)),
    least_effort: Effort::Minimal,
    ..SYNTAX
};

/// GLM-4.5 and 4.6 put each part of a reply on a line of its own.
pub(super) const ON_LINES: Syntax = Syntax {
    lead: "\n",
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "\n",
        parse,
        grammar: |grammar, tool| {
            let values = ARGUMENT_ON_LINES.grammar(grammar, tool)?;
            Ok(grammar.between(&format!("<tool_call>{}\n", tool.name()), &values, "</tool_call>"))
        },
    }),
    ..SYNTAX
};

const ARGUMENT_ON_LINES: Layout = Layout {
    before_value: |_| "</arg_key>\n<arg_value>".into(),
    after_value: "</arg_value>\n",
    ..ARGUMENT
};

const ARGUMENT: Layout = Layout {
    before_key: "<arg_key>",
    escape_key: str::to_owned,
    before_value: |_| "</arg_key><arg_value>".into(),
    after_value: "</arg_value>",
};

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<Call>> {
    let first_key = text.until("<arg_key>");
    let mut more = first_key.is_some();
    // The model sometimes closes a value that it never opened.
    let name = first_key.unwrap_or_else(|| text.rest()).replace("</arg_value>", "");
    let mut written = Vec::new();
    while more {
        let key = text.until("</arg_key>")?.trim().to_owned();
        text.until("<arg_value>")?;
        written.push(Written { key, text: text.until("</arg_value>")? });
        more = text.until("<arg_key>").is_some();
    }
    Some(vec![arguments::typed_call(&name, &written, tools)?])
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    Ok(grammar.between(&format!("<tool_call>{}", tool.name()), &values, "</tool_call>"))
}
