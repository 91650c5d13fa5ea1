//! The format that a reply is held to.

use anyhow::{Result, bail, ensure};
use coli_text::ResponseFormat::{self, Choice, Grammar, JsonObject, JsonSchema, Regex, Text};
use serde_json::{Value, from_value};

use crate::error::ApiError;
use crate::fields::{Fields, fault};

/// Reads a field that is not null.
type Reader = fn(Value) -> Result<ResponseFormat>;

const FIELDS: [(&str, Reader); 10] = [
    ("response_format", typed),
    ("output_format", typed),
    ("output_config", format_within),
    ("structured_outputs", structured_outputs),
    ("json_schema", schema),
    ("grammar", grammar),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
];

/// The format in the fields that every route takes, or the one that a protocol has read itself.
pub fn response_format(
    fields: &Fields,
    mut format: ResponseFormat,
) -> Result<ResponseFormat, ApiError> {
    for (name, read) in FIELDS {
        let Some(value) = fields.get(name)? else { continue };
        format = read(value).and_then(|next| merge(format, next)).map_err(|e| fault(name, e))?;
    }
    Ok(format)
}

fn merge(first: ResponseFormat, second: ResponseFormat) -> Result<ResponseFormat> {
    Ok(match (first, second) {
        (Text, format) | (format, Text) => format,
        (JsonObject, schema @ JsonSchema(_)) | (schema @ JsonSchema(_), JsonObject) => schema,
        (first, second) if first == second => first,
        _ => bail!("the request already has another format; give only one"),
    })
}

/// Reads an object with a `type`. OpenAI puts its schema under `json_schema`, and Anthropic and
/// llama.cpp beside the type.
fn typed(mut format: Value) -> Result<ResponseFormat> {
    let places = ["/json_schema/schema", "/schema"];
    let mut schemas = places.iter().filter_map(|place| format.pointer_mut(place).map(Value::take));
    let given = schemas.find(|schema| !schema.is_null());
    match (format["type"].as_str(), given) {
        (Some("text"), None) => Ok(Text),
        (Some("json_object"), None) => Ok(JsonObject),
        (Some("json_object" | "json_schema"), Some(given)) => schema(given),
        (Some("json_schema"), None) => bail!("it has no schema; put one in json_schema.schema"),
        _ => bail!("its type must be json_object or json_schema, or text without a schema"),
    }
}

/// Reads the `format` of Anthropic's `output_config` or of the Responses API's `text`.
pub fn format_within(config: Value) -> Result<ResponseFormat> {
    match &config["format"] {
        Value::Null => Ok(Text),
        format => typed(format.clone()),
    }
}

fn structured_outputs(options: Value) -> Result<ResponseFormat> {
    let mut format = Text;
    for (key, value) in from_value::<serde_json::Map<String, Value>>(options)? {
        let next = match &*key {
            _ if value.is_null() || value == false => Text,
            "json" => schema(value)?,
            "json_object" => JsonObject,
            "regex" => regex(value)?,
            "choice" => choice(value)?,
            "grammar" => grammar(value)?,
            "disable_fallback" => Text,
            _ => bail!("{key:?} is not supported; use json, json_object, regex, choice or grammar"),
        };
        format = merge(format, next)?;
    }
    Ok(format)
}

/// vLLM also takes a schema as JSON text.
fn schema(value: Value) -> Result<ResponseFormat> {
    let schema = match value {
        Value::String(text) => serde_json::from_str(&text)?,
        schema => schema,
    };
    ensure!(schema.is_object(), "the schema must be a JSON object");
    Ok(JsonSchema(schema))
}

/// llama.cpp's clients send an empty grammar for none.
fn grammar(value: Value) -> Result<ResponseFormat> {
    let text: String = from_value(value)?;
    Ok(if text.trim().is_empty() { Text } else { Grammar(text) })
}

fn regex(value: Value) -> Result<ResponseFormat> {
    let text: String = from_value(value)?;
    Ok(if text.is_empty() { Text } else { Regex(text) })
}

fn choice(value: Value) -> Result<ResponseFormat> {
    Ok(Choice(from_value(value)?))
}
