//! Kimi K3: `think`, `response` and `tools` elements, between open, close and sep markers.

use serde_json::Map;

use super::{Calls, Channel, PLAIN, Rule, Syntax, arguments};
use crate::grammar::Grammar;
use crate::stream::Cursor;
use crate::{ReplyEvent, Tool};

pub(crate) use super::arguments::type_name;

const ELEMENTS: &[Rule] = &[
    (Channel::Reasoning, "<|close|>", Channel::Framing),
    (Channel::Content, "<|close|>", Channel::Framing),
    (Channel::Content, "<|open|>tools<|sep|>", Channel::Framing),
    (Channel::Framing, "<|open|>think<|sep|>", Channel::Reasoning),
    (Channel::Framing, "<|open|>response<|sep|>", Channel::Content),
    (Channel::Framing, "<|open|>call", Channel::Call),
    (Channel::Call, "<|close|>call<|sep|>", Channel::Framing),
];

pub(crate) const SYNTAX: Syntax = Syntax {
    rules: &[ELEMENTS],
    reasoning: ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
    content: ("", "<|close|>response<|sep|><|close|>message<|sep|>"),
    calls: Some(Calls {
        frame: [
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            "",
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ],
        parse,
        grammar,
    }),
    stops: &["<|end_of_msg|>"],
    ..PLAIN
};

pub(crate) fn escape(attribute: &str) -> String {
    attribute.replace('&', "&amp;").replace('"', "&quot;")
}

fn attribute(tag: &str, key: &str) -> Option<String> {
    let (value, _) = tag.split_once(&format!(" {key}=\""))?.1.split_once('"')?;
    Some(value.replace("&quot;", "\"").replace("&amp;", "&"))
}

fn parse(text: &mut Cursor, _: &[Tool]) -> Option<Vec<ReplyEvent>> {
    let name = attribute(&text.until("<|sep|>")?, "tool")?;
    let mut values = Map::new();
    while text.until("<|open|>").is_some() {
        let (tag, value) = (text.until("<|sep|>")?, text.until("<|close|>")?);
        text.until("<|sep|>")?;
        if tag.starts_with("json") {
            return Some(vec![ReplyEvent::ToolCall { name, arguments: value }]);
        }
        let is_string = attribute(&tag, "type").is_none_or(|kind| kind == "string");
        values.insert(attribute(&tag, "key")?, arguments::stated_value(value, is_string));
    }
    arguments::call(&name, values)
}

fn grammar(grammar: &mut Grammar, tool: &Tool) -> String {
    let open = |key: &str, kind: &str| {
        format!("<|open|>argument key=\"{}\" type=\"{kind}\"<|sep|>", escape(key))
    };
    let values = arguments::grammar(grammar, tool, open, "<|close|>argument<|sep|>");
    let head = format!("<|open|>call tool=\"{}\" index=\"", escape(tool.name()));
    let head = grammar.between(&head, "/[1-9][0-9]?/", "\"<|sep|>");
    format!("{head} {values} {}", grammar.literal("<|close|>call<|sep|>"))
}
