//! Messages in the shape that a chat template expects.

use serde_json::{Value, json};

use super::images::ImageShape;
use crate::conversation::{Message, Role, ToolCall};
use crate::python_json;
use crate::syntax::Syntax;
use crate::vocabulary::Vocabulary;

/// The one marker that a client may write, in a system prompt.
const GRANITE_OPENER: &str = "<|tool_call|>";

/// What a template needs of a message in order to write its calls.
#[derive(Clone, Copy, Default)]
pub(super) enum CallShape {
    /// The arguments are an object.
    #[default]
    Object,
    /// The arguments are JSON text.
    Text,
    /// They are text, and the message has null for its content.
    TextWithoutContent,
}

/// Gives messages the shape that templates expect, with the client's text quoted.
pub(super) struct MessageWriter<'a> {
    pub vocabulary: &'a Vocabulary,
    pub syntax: &'a Syntax,
    pub writes_calls: bool,
    pub call_shape: CallShape,
    pub image_shape: ImageShape,
}

impl MessageWriter<'_> {
    /// A system prompt gets the `call_instructions`, unless it has some of its own.
    pub fn write(&self, message: &Message, call_instructions: Option<&str>) -> Value {
        let Self { vocabulary, syntax, .. } = self;
        let mut fields = json!({ "role": message.role.as_str(), "content": message.text() });
        let optional = [
            ("name", message.name.clone()),
            ("reasoning_content", message.reasoning.clone()),
            ("tool_call_id", message.tool_call_id.clone()),
        ];
        for (key, value) in optional {
            if let Some(value) = value {
                fields[key] = value.into();
            }
        }
        let mut fields = quote_all(fields, vocabulary);
        if message.images().next().is_some() {
            fields["content"] = self.image_shape.content(&message.parts, vocabulary);
        }
        let opener = syntax.call_opener();
        if message.role == Role::System && !self.writes_calls {
            // Such a template leaves it to the system prompt to name the marker that begins a call.
            let mut text = vocabulary.quote(&message.text());
            if opener == GRANITE_OPENER {
                text = text.replace(&vocabulary.quote(opener), opener);
            }
            if let Some(instructions) = call_instructions.filter(|_| !text.contains(opener)) {
                text = format!("{text}\n\n{instructions}");
            }
            fields["content"] = text.into();
        }
        if message.tool_calls.is_empty() {
            return fields;
        }
        let calls: Vec<_> = message.tool_calls.iter().map(|call| self.call(call)).collect();
        if self.writes_calls {
            fields["tool_calls"] = calls.into();
            if matches!(self.call_shape, CallShape::TextWithoutContent) {
                fields["content"] = Value::Null;
            }
        } else {
            let as_list = || {
                let functions = calls.iter().map(|call| call["function"].clone());
                format!("{opener}{}", python_json::dumps(&functions.collect()))
            };
            let calls = syntax.write_calls.map_or_else(as_list, |write| write(&calls));
            fields["content"] = (vocabulary.quote(&message.text()) + &calls).into();
        }
        fields
    }

    fn call(&self, call: &ToolCall) -> Value {
        let arguments = match (self.call_shape, Value::from(call.argument_map())) {
            (CallShape::Object, object) => object,
            (_, object) => python_json::dumps(&object).into(),
        };
        let function = json!({ "name": call.name, "arguments": arguments });
        quote_all(
            json!({ "id": call.id, "type": "function", "function": function }),
            self.vocabulary,
        )
    }
}

/// Ends the leading system text with `paragraph`, which is not quoted.
pub(super) fn add_to_system(messages: &mut Vec<Value>, paragraph: &str) {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    if leading == 0 {
        messages.insert(0, json!({ "role": "system", "content": "" }));
    }
    let content = &mut messages[leading.saturating_sub(1)]["content"];
    *content = format!("{}\n\n{paragraph}", content.as_str().unwrap_or_default()).into();
}

/// Turns system messages into user text, but for the leading ones if `keep_first`, and joins
/// neighbours so that roles still alternate.
pub(super) fn recast_system(messages: &[Message], keep_first: bool) -> Vec<Message> {
    let mut recast: Vec<Message> = Vec::new();
    let mut leading = keep_first;
    for mut message in messages.iter().cloned() {
        leading &= message.role == Role::System;
        if message.role == Role::System && !leading {
            message.role = Role::User;
        }
        let joins = matches!(message.role, Role::System | Role::User);
        match recast.last_mut().filter(|last| joins && last.role == message.role) {
            Some(last) => last.parts.extend(["\n\n".into()].into_iter().chain(message.parts)),
            None => recast.push(message),
        }
    }
    recast
}

/// Gives the declaration of a tool what templates take for granted and clients do not.
pub(super) fn make_printable(declaration: &mut Value) {
    let function = &mut declaration["function"];
    if !function["description"].is_string() {
        function["description"] = "".into();
    }
    let parameters = &mut function["parameters"];
    if !parameters["properties"].is_object() {
        parameters["properties"] = json!({});
    }
    make_schema_printable(parameters);
}

/// Templates walk a schema as objects, and join its description and the default of a choice to text.
fn make_schema_printable(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        *schema = json!({});
        return;
    };
    let is_choice = keywords.contains_key("enum") || keywords.contains_key("oneOf");
    keywords.retain(|keyword, value| match (keyword.as_str(), value) {
        ("properties", Value::Object(named)) => {
            named.values_mut().for_each(make_schema_printable);
            true
        }
        ("oneOf" | "anyOf", Value::Array(choices)) => {
            choices.iter_mut().for_each(make_schema_printable);
            true
        }
        ("items", item) => {
            make_schema_printable(item);
            true
        }
        ("default", value) if is_choice => {
            *value = python_json::bare(value).into();
            true
        }
        ("description", text) => text.is_string(),
        ("required", keys) => keys.is_array(),
        (keyword, _) => keyword != "properties",
    });
}

/// Quotes every string in `value`, keys included.
pub(super) fn quote_all(value: Value, vocabulary: &Vocabulary) -> Value {
    match value {
        Value::String(text) => vocabulary.quote(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| quote_all(item, vocabulary)).collect(),
        Value::Object(map) => map
            .into_iter()
            .map(|(key, item)| (vocabulary.quote(&key), quote_all(item, vocabulary)))
            .collect(),
        scalar => scalar,
    }
}
