//! The blocks that can be said in text.

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// A string that `object` must have.
pub fn string(object: &Value, key: &str) -> Result<String> {
    optional_string(object, key).with_context(|| format!("`{key}` must be a string"))
}

pub fn optional_string(object: &Value, key: &str) -> Option<String> {
    object[key].as_str().map(str::to_owned)
}

/// The blocks of content that is null, one block or an array of blocks.
pub fn blocks(content: &Value) -> &[Value] {
    match content {
        Value::Null => &[],
        Value::Array(blocks) => blocks,
        block => std::slice::from_ref(block),
    }
}

/// The texts among some content's blocks.
pub fn text_parts(content: &Value) -> Result<Vec<String>> {
    blocks(content).iter().filter_map(|block| of(block).transpose()).collect()
}

/// A block's text, if it has any.
pub fn of(block: &Value) -> Result<Option<String>> {
    let (source, tool) = (&block["source"], &block["tool"]);
    let available = |name| Some(format!("The tool {name} is available."));
    Ok(match (block, block["type"].as_str()) {
        (Value::String(text), _) => Some(text.clone()),
        (Value::Object(_), None | Some("text" | "input_text" | "output_text")) => {
            Some(string(block, "text")?)
        }
        (_, None) => bail!("content must be a string or an array of parts"),
        (_, Some("refusal")) => Some(string(block, "refusal")?),
        (_, Some("tool_reference")) => available(string(block, "tool_name")?),
        (_, Some("tool_addition")) => optional_string(tool, "name").and_then(available),
        (_, Some("tool_removal")) => {
            tool["name"].as_str().map(|name| format!("The tool {name} is no longer available."))
        }
        (_, Some("search_result")) => Some(with_heading(block, text_parts(&block["content"])?)),
        (_, Some("document")) if source["type"] == "text" => {
            Some(with_heading(block, source["data"].as_str()))
        }
        (_, Some("document")) if source["type"] == "content" => {
            Some(with_heading(block, text_parts(&source["content"])?))
        }
        (_, Some("file")) => text_file(&block["file"]),
        (_, Some("input_file")) => text_file(block),
        (_, Some(_)) => ["/text", "/content", "/resource/text"]
            .iter()
            .find_map(|place| block.pointer(place)?.as_str().map(str::to_owned)),
    })
}

/// One of OpenAI's files, if its data URL holds text.
fn text_file(file: &Value) -> Option<String> {
    let (kind, data) = file["file_data"].as_str()?.split_once(";base64,")?;
    let is_text = kind.starts_with("data:text/") || kind.starts_with("data:application/json");
    let bytes = is_text.then(|| BASE64_STANDARD.decode(data).ok())??;
    Some(with_heading(file, [coli_host::text::decode(&bytes).ok()?]))
}

/// A document's `texts`, under what the block says about it.
fn with_heading(block: &Value, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut lines = String::new();
    for key in ["title", "filename", "source", "context"] {
        lines.extend(block[key].as_str().into_iter().flat_map(|line| [line, "\n"]));
    }
    texts.into_iter().for_each(|text| lines.extend([text.as_ref(), "\n"]));
    lines
}
