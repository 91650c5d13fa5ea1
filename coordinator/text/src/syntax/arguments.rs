//! Arguments written one by one, strings bare and the rest as JSON.

use serde_json::{Map, Value};

use crate::grammar::Grammar;
use crate::{ReplyEvent, Tool};

/// A schema is followed through this many references and unions, since it may be circular.
const MAX_DEPTH: usize = 4;

pub(super) fn call(name: &str, arguments: Map<String, Value>) -> Option<Vec<ReplyEvent>> {
    let name = name.trim();
    let arguments = Value::from(arguments).to_string();
    let named = !name.is_empty() && !name.contains(char::is_whitespace);
    named.then(|| vec![ReplyEvent::ToolCall { name: name.to_owned(), arguments }])
}

/// A value whose type the model stated.
pub(super) fn stated_value(text: String, is_string: bool) -> Value {
    if is_string {
        text.into()
    } else {
        serde_json::from_str(&text).unwrap_or_else(|_| text.into())
    }
}

/// A value whose type only the tool's schema tells: `2` may be a number or a string.
pub(super) fn schema_value(text: String, tools: &[Tool], name: &str, key: &str) -> Value {
    let tool = tools.iter().find(|tool| tool.name() == name.trim());
    let types = tool.map(|tool| types_of(tool, key)).unwrap_or_default();
    let may_be_text = types.contains(&"string");
    let parsed = match text.trim() {
        // Templates print scalars as Python does, and models copy that.
        "True" if !may_be_text => Some(true.into()),
        "False" if !may_be_text => Some(false.into()),
        "None" if !may_be_text => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    };
    let fits = |value: &Value| !may_be_text || types.contains(&type_name(value));
    parsed.filter(|value| !value.is_string() && fits(value)).unwrap_or_else(|| text.into())
}

pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The types that a tool's schema allows for an argument; none if it does not say.
fn types_of<'a>(tool: &'a Tool, key: &str) -> Vec<&'a str> {
    let root = tool.parameters();
    let mut level = vec![&root["properties"][key]];
    let mut types: Vec<&str> = Vec::new();
    for _ in 0..MAX_DEPTH {
        for schema in std::mem::take(&mut level) {
            let named = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
            types.extend(named.map(|name| if name == "integer" { "number" } else { name }));
            for value in items(&schema["enum"]).chain(schema.get("const")) {
                types.push(type_name(value));
            }
            level
                .extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|union| items(&schema[union])));
            level.extend(referent(root, schema));
        }
        level.truncate(256);
    }
    types
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn referent<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The grammar of a tool's arguments, in the schema's order. `open` gives the text before a
/// value from its key and type, and `close` follows it.
pub(super) fn grammar(
    grammar: &mut Grammar,
    tool: &Tool,
    open: impl Fn(&str, &str) -> String,
    close: &str,
) -> String {
    let root = tool.parameters();
    let mut sequence = String::new();
    for (key, schema) in root["properties"].as_object().into_iter().flatten() {
        let types = types_of(tool, key);
        let kind = types.iter().copied().find(|&kind| kind != "null").unwrap_or("string");
        let choices = items(&referent(root, schema).unwrap_or(schema)["enum"]);
        let choices: Vec<_> =
            choices.chain(schema.get("const")).filter_map(Value::as_str).collect();
        let value = if kind != "string" {
            format!("{} {}", grammar.argument_json(schema, root), grammar.literal(close))
        } else if choices.is_empty() {
            grammar.until(close)
        } else {
            let each = choices.iter().map(|choice| grammar.literal(&format!("{choice}{close}")));
            format!("({})", each.collect::<Vec<_>>().join(" | "))
        };
        let optional = if items(&root["required"]).any(|name| name == key) { "" } else { "?" };
        sequence += &format!("({} {value}){optional} ", grammar.literal(&open(key, kind)));
    }
    sequence
}
