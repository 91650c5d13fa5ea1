//! GLM: `<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`.

use anyhow::Result;

use super::arguments::{Arguments, Typing, ValueEnd};
use super::cursor::{Cursor, Ending};
use super::layout::Layout;
use super::{
    Calls, Delimiters, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, UNDELIMITED, low_high_or_max,
};
use crate::conversation::{Effort, Tool};
use crate::grammar::Grammar;

/// GLM-5.2 has two efforts. The others are mapped as its publisher's API maps them.
pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "",
        name: Delimiters { open: "<tool_call>", close: "" },
        read: |text| Box::pin(read(text)),
        grammar,
    }),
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
        name: Delimiters { open: "<tool_call>", close: "" },
        read: |text| Box::pin(read(text)),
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

async fn read(text: &mut Cursor) -> Option<()> {
    let (name, ending) = match text.before(&["<arg_key>"]).await {
        Some(name) => (name, Ending::Closed),
        None => text.rest().await,
    };
    // The model sometimes closes a value that it never opened.
    let name = name.replace("</arg_value>", "");
    let is_known = text.tools.iter().any(|tool| tool.name() == name.trim());
    (ending == Ending::Closed || (ending == Ending::Unclosed && is_known)).then_some(())?;
    let mut arguments = Arguments::start(&name, text)?;
    while text.until("<arg_key>").await.is_some() {
        let key = text.until("</arg_key>").await?.trim().to_owned();
        text.until("<arg_value>").await?;
        arguments.read(text, key, Typing::Schema, ValueEnd::marker("</arg_value>")).await?;
    }
    // Only its closing tag tells that a call has all its arguments.
    (text.ending().await != Ending::Cut).then(|| arguments.end(text))
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    Ok(grammar.between(&format!("<tool_call>{}", tool.name()), &values, "</tool_call>"))
}
