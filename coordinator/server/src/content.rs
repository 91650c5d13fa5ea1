//! The text in a message's content, in the forms that the protocols give it.

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// A string that `object` must have.
pub fn string(object: &Value, key: &str) -> Result<String> {
    optional_string(object, key).with_context(|| format!("`{key}` must be a string"))
}

pub fn optional_string(object: &Value, key: &str) -> Option<String> {
    object[key].as_str().map(str::to_owned)
}

/// The texts of a message's content, which is null, one part or an array of parts.
pub fn text_parts(content: &Value) -> Result<Vec<String>> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::Array(parts) => parts.iter().map(text_part).collect(),
        part => Ok(vec![text_part(part)?]),
    }
}

/// Whatever can be said in text is accepted. A client replays its history with every turn, so a
/// refusal of one block would end the conversation for good.
pub fn text_part(part: &Value) -> Result<String> {
    let source = &part["source"];
    match (part, part["type"].as_str()) {
        (Value::String(text), _) => Ok(text.clone()),
        (Value::Object(_), None | Some("text" | "input_text" | "output_text")) => {
            string(part, "text")
        }
        (_, Some("refusal")) => string(part, "refusal"),
        (_, Some("tool_reference")) => {
            Ok(format!("The tool {} is available.", string(part, "tool_name")?))
        }
        (_, Some("search_result")) => with_heading(part, &part["content"]),
        (_, Some("document")) if source["type"] == "text" => with_heading(part, &source["data"]),
        (_, Some("document")) if source["type"] == "content" => {
            with_heading(part, &source["content"])
        }
        (_, Some(kind)) => bail!(
            "content of type {kind:?} is not supported; this server reads text only, so leave out \
             images, audio and files"
        ),
        (_, None) => bail!("content must be a string or an array of text parts"),
    }
}

/// A document's `content`, under what the block says about it.
fn with_heading(block: &Value, content: &Value) -> Result<String> {
    let heading = ["title", "source", "context"].map(|key| optional_string(block, key));
    let lines: Vec<_> = heading.into_iter().flatten().chain(text_parts(content)?).collect();
    Ok(lines.join("\n") + "\n")
}
