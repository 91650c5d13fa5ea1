//! Kimi K3: `think`, `response` and `tools` elements, between open, close and sep markers.

use anyhow::Result;

use super::arguments::{Arguments, Typing, ValueEnd};
use super::cursor::{Cursor, Ending};
use super::layout::Layout;
use super::value::Notation;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, rule};
use crate::conversation::Tool;
use crate::grammar::Grammar;

const ELEMENTS: &[Rule] = &[
    rule(Channel::Reasoning, "<|close|>", Channel::Framing),
    rule(Channel::Content, "<|close|>", Channel::Framing),
    rule(Channel::Content, "<|open|>tools<|sep|>", Channel::Framing),
    rule(Channel::Framing, "<|open|>think<|sep|>", Channel::Reasoning),
    rule(Channel::Framing, "<|open|>response<|sep|>", Channel::Content),
    rule(Channel::Framing, "<|open|>call", Channel::Call),
    rule(Channel::Call, "<|close|>call<|sep|>", Channel::Framing),
];

pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[ELEMENTS],
    reasoning: Delimiters {
        open: "<|open|>think<|sep|>",
        close: "<|close|>think<|sep|><|open|>response<|sep|>",
    },
    content: Delimiters { open: "", close: "<|close|>response<|sep|><|close|>message<|sep|>" },
    calls: Some(Calls {
        list: Delimiters {
            open: "<|close|>response<|sep|><|open|>tools<|sep|>",
            close: "<|close|>tools<|sep|><|close|>message<|sep|>",
        },
        separator: "",
        name: Delimiters { open: "<|open|>call tool=\"", close: "\"" },
        read: |text| Box::pin(read(text)),
        grammar,
    }),
    stops: &["<|end_of_msg|>"],
    ..PLAIN
};

const ARGUMENT: Layout = Layout {
    before_key: "<|open|>argument key=\"",
    escape_key: escape,
    before_value: |kind| format!("\" type=\"{kind}\"<|sep|>"),
    after_value: "<|close|>argument<|sep|>",
};

pub(crate) fn escape(attribute: &str) -> String {
    attribute.replace('&', "&amp;").replace('"', "&quot;")
}

fn attribute(tag: &str, key: &str) -> Option<String> {
    let (value, _) = tag.split_once(&format!(" {key}=\""))?.1.split_once('"')?;
    Some(value.replace("&quot;", "\"").replace("&amp;", "&"))
}

async fn read(text: &mut Cursor) -> Option<()> {
    let name = attribute(&text.until("<|sep|>").await?, "tool")?;
    if text.eat("<|open|>json").await {
        text.until("<|sep|>").await?;
        Notation::Json.call(&name, text).await?;
        return text.until("<|sep|>").await.map(drop);
    }
    let mut arguments = Arguments::start(&name, text)?;
    while text.until("<|open|>").await.is_some() {
        let tag = text.until("<|sep|>").await?;
        let is_string = attribute(&tag, "type").is_none_or(|kind| kind == "string");
        let typing = if is_string { Typing::String } else { Typing::Json };
        arguments
            .read(text, attribute(&tag, "key")?, typing, ValueEnd::marker("<|close|>"))
            .await?;
        text.until("<|sep|>").await?;
    }
    (text.ending().await != Ending::Cut).then(|| arguments.end(text))
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("<|open|>call tool=\"{}\" index=\"", escape(tool.name()));
    let head = grammar.between(&head, "/[1-9][0-9]?/", "\"<|sep|>");
    Ok(format!("{head} {values} {}", grammar.literal("<|close|>call<|sep|>")))
}
