//! Tools and replayed calls, in the shapes that several protocols share.

use anyhow::{Result, bail};
use coli_text::{Tool, ToolChoice};
use serde_json::{Value, json};

use crate::fields::replace_lone_surrogates;

/// A tool whose fields lie beside its type, with its schema under `schema_key`.
pub fn flat(tool: &Value, schema_key: &str) -> Result<Tool> {
    let mut function = json!({ "name": tool["name"] });
    for (theirs, ours) in
        [("description", "description"), (schema_key, "parameters"), ("strict", "strict")]
    {
        if !tool[theirs].is_null() {
            function[ours] = tool[theirs].clone();
        }
    }
    Tool::new(function)
}

/// A replayed call's arguments as JSON text, which may be malformed.
pub fn arguments(arguments: &Value) -> Result<String> {
    Ok(match arguments {
        Value::Null => String::new(),
        Value::String(text) => {
            let mut json = text.clone().into_bytes();
            replace_lone_surrogates(&mut json);
            String::from_utf8(json)?
        }
        object => object.to_string(),
    })
}

/// OpenAI's `tool_choice`. A chat puts the name under `function`, and Responses beside the type.
pub fn choice(choice: Value) -> Result<ToolChoice> {
    let name = choice["function"]["name"].as_str().or(choice["name"].as_str());
    Ok(match (choice.as_str(), name) {
        (_, Some(name)) => ToolChoice::Named(name.into()),
        (Some("none"), _) => ToolChoice::None,
        (Some("required" | "any"), _) => ToolChoice::Required,
        (word, _) if word == Some("auto") || choice.is_null() => ToolChoice::Auto,
        _ => bail!(r#"use "auto", "none", "required" or an object that names a function"#),
    })
}
