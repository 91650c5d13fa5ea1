//! MiniMax M2: `invoke` and `parameter` elements within `<minimax:tool_call>`.

use anyhow::Result;

use super::arguments::{Arguments, Typing, ValueEnd};
use super::cursor::Cursor;
use super::layout::Layout;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, THINK_TAGS, rule};
use crate::conversation::Tool;
use crate::grammar::Grammar;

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
        name: Delimiters { open: INVOKE.open, close: "\">" },
        read: |text| Box::pin(read(text)),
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

async fn read(text: &mut Cursor) -> Option<()> {
    const END: ValueEnd =
        ValueEnd { gap: "", tag: "</parameter>", followers: &[ARGUMENT.before_key, INVOKE.close] };
    while text.has_more().await {
        text.until(INVOKE.open).await?;
        let mut arguments = Arguments::start(&text.until("\">").await?, text)?;
        while text.eat(ARGUMENT.before_key).await {
            let key = text.until("\">").await?;
            arguments.read(text, key, Typing::Schema, END).await?;
        }
        text.expect(INVOKE.close).await?;
        arguments.end(text);
    }
    Some(())
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("{}{}\">\n", INVOKE.open, tool.name());
    Ok(grammar.between(&head, &values, "</invoke>\n"))
}
