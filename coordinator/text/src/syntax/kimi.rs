//! Kimi K3: `think`, `response` and `tools` elements, between open, close and sep markers.

use anyhow::Result;

use super::arguments::{self, Layout};
use super::call::JsonText;
use super::{Call, Calls, Channel, Delimiters, PLAIN, Rule, Syntax, rule};
use crate::conversation::Tool;
use crate::grammar::Grammar;
use crate::stream::Cursor;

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
        parse,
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

fn parse(text: &mut Cursor, _: &[Tool]) -> Option<Vec<Call>> {
    let name = attribute(&text.until("<|sep|>")?, "tool")?;
    let mut values = Vec::new();
    while text.until("<|open|>").is_some() {
        let (tag, value) = (text.until("<|sep|>")?, text.until("<|close|>")?);
        text.until("<|sep|>")?;
        if tag.starts_with("json") {
            let object = JsonText::parse(&value).filter(|json| json.value.is_object())?;
            return Some(vec![Call::with_json(&name, object.text)?]);
        }
        let is_string = attribute(&tag, "type").is_none_or(|kind| kind == "string");
        values.push((attribute(&tag, "key")?, arguments::stated_value(&value, is_string)));
    }
    Some(vec![Call::new(&name, values)?])
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = ARGUMENT.grammar(grammar, tool)?;
    let head = format!("<|open|>call tool=\"{}\" index=\"", escape(tool.name()));
    let head = grammar.between(&head, "/[1-9][0-9]?/", "\"<|sep|>");
    Ok(format!("{head} {values} {}", grammar.literal("<|close|>call<|sep|>")))
}
