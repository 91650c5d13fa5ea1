//! The syntaxes whose calls are JSON objects with a name and arguments.

use serde_json::{Map, Value};

use super::{Calls, Channel, PLAIN, Syntax, THINK_TAGS, TOOL_CALL_TAGS, arguments, qwen};
use crate::grammar::Grammar;
use crate::stream::Cursor;
use crate::{ReplyEvent, Tool};

/// A list after `<|tool_call|>`, which the model also writes as the plain text `<tool_call>`.
pub(super) const GRANITE: Syntax = Syntax {
    rules: &[THINK_TAGS, &[(Channel::Content, "<|tool_call|>", Channel::Call)], TOOL_CALL_TAGS],
    calls: Some(Calls { frame: ["<|tool_call|>[", ", ", "]"], parse, grammar: plain_object }),
    ..PLAIN
};

/// A list after `[TOOL_CALLS]`.
pub(super) const MISTRAL: Syntax = Syntax {
    rules: &[THINK_TAGS, &[(Channel::Content, "[TOOL_CALLS]", Channel::Call)]],
    calls: Some(Calls { frame: ["[TOOL_CALLS] [", ", ", "]"], parse, grammar: plain_object }),
    // The template refuses any id that is not nine letters and digits.
    call_id: |id| match id.len() {
        9 if id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => id.to_owned(),
        _ => format!("{:09x}", xxhash_rust::xxh3::xxh3_64(id.as_bytes()) >> 28),
    },
    ..PLAIN
};

/// One object in each `<tool_call>` element, as in Qwen3.
pub(super) const TAGGED: Syntax = Syntax {
    rules: &[THINK_TAGS, TOOL_CALL_TAGS],
    calls: Some(Calls {
        frame: ["", "\n", ""],
        parse,
        grammar: |grammar, tool| {
            let call = plain_object(grammar, tool);
            grammar.between("<tool_call>\n", &call, "\n</tool_call>")
        },
    }),
    stops: qwen::STOPS,
    ..PLAIN
};

/// A reply is several messages, each with a marker for its kind.
pub(super) const INKLING: Syntax = Syntax {
    start: Channel::Framing,
    rules: &[&[
        (Channel::Framing, "<|content_thinking|>", Channel::Reasoning),
        (Channel::Framing, "<|content_text|>", Channel::Content),
        (Channel::Framing, "<|content_invoke_tool_json|>", Channel::Call),
        (Channel::Reasoning, "<|end_message|>", Channel::Framing),
        (Channel::Content, "<|end_message|>", Channel::Framing),
        (Channel::Call, "<|end_message|>", Channel::Framing),
    ]],
    reasoning: ("<|content_thinking|>", "<|end_message|><|message_model|>"),
    content: ("<|content_text|>", "<|end_message|>"),
    calls: Some(Calls {
        frame: ["", "<|message_model|>", ""],
        parse,
        grammar: |grammar, tool| {
            let name = tool.name();
            let head =
                format!("{name}<|content_invoke_tool_json|>{{\"name\":{},\"args\":", quoted(tool));
            let values = grammar.arguments_json(tool);
            grammar.between(&head, &values, "}<|end_message|>")
        },
    }),
    stops: &["<|content_model_end_sampling|>"],
    effort: |effort| Some(effort.as_str()),
    ..PLAIN
};

fn quoted(tool: &Tool) -> Value {
    tool.name().into()
}

fn plain_object(grammar: &mut Grammar, tool: &Tool) -> String {
    let values = grammar.arguments_json(tool);
    grammar.between(&format!("{{\"name\": {}, \"arguments\": ", quoted(tool)), &values, "}")
}

fn parse(text: &mut Cursor, tools: &[Tool]) -> Option<Vec<ReplyEvent>> {
    let objects = match text.json()? {
        Value::Array(objects) => objects,
        object => vec![object],
    };
    let calls = objects.iter().map(|object| {
        let keys = ["arguments", "args", "parameters"];
        let values = match keys.iter().find_map(|key| object.get(key)) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(nested)) => serde_json::from_str(nested).ok()?,
            Some(values) => values.as_object()?.clone(),
        };
        // Granite sometimes leaves the name out, which is no loss if there is only one tool.
        let sole = (tools.len() == 1 && object.get("arguments").is_some()).then(|| tools[0].name());
        arguments::call(object["name"].as_str().or(sole)?, values)
    });
    Some(calls.collect::<Option<Vec<_>>>()?.concat())
}
