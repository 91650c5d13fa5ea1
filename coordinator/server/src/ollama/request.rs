//! Reads Ollama's requests. One that has no prompt asks only that the model be loaded.

use anyhow::Result;
use coli_engine::generate::{Input, Request};
use coli_engine::scheduler::Scheduler;
use coli_text::{ConversationDraft, Message, ResponseFormat, Role};
use serde_json::Value;

use crate::content::{ContentReader, Place, blocks, optional_string};
use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::{openai, options, tools, unsupported};

pub fn chat(fields: &Fields, scheduler: &Scheduler) -> Result<Option<Request>, ApiError> {
    if !fields.has_items("messages")? {
        return Ok(None);
    }
    let conversation = options::conversation(fields, scheduler, |fields, reader| {
        let messages =
            fields.list_to_last("messages", |value, is_last| message(&value, is_last, reader))?;
        let response_format = fields.convert("format", format)?;
        Ok(ConversationDraft {
            continue_last: options::ends_with_a_begun_reply(&messages)
                && response_format == ResponseFormat::Text,
            messages,
            tools: openai::tools(fields)?,
            tool_choice: fields.convert("tool_choice", tools::choice)?,
            response_format,
            ..ConversationDraft::default()
        })
    });
    request(Input::Chat(conversation?), fields, scheduler).map(Some)
}

pub fn generate(fields: &Fields, scheduler: &Scheduler) -> Result<Option<Request>, ApiError> {
    unsupported::refuse(fields, unsupported::IN_OLLAMA_GENERATE)?;
    let prompt: String = fields.get("prompt")?.unwrap_or_default();
    let has_images = fields.has_items("images")?;
    if prompt.is_empty() && !has_images {
        return Ok(None);
    }
    let own_format = fields.convert("format", format)?;
    if fields.flag("raw")? {
        if has_images {
            return Err(fault("images", "a raw prompt has no place for them; leave out `raw`"));
        }
        unsupported::refuse(fields, unsupported::WITH_RAW_PROMPT)?;
        let request = request(Input::Texts(vec![prompt]), fields, scheduler)?;
        let raw_format = options::response_format(fields, own_format)?;
        return Ok(Some(Request { raw_format, ..request }));
    }
    let conversation = options::conversation(fields, scheduler, |fields, reader| {
        let system = fields.get::<String>("system")?.filter(|system| !system.is_empty());
        let place = Place { role: Role::User, is_last: true };
        let mut parts = fields.list("images", |image| reader.image(image.as_str(), place))?;
        parts.push(prompt.into());
        let user = Message { parts, ..Message::new(Role::User, "") };
        let system = system.map(|system| Message::new(Role::System, system));
        let messages = system.into_iter().chain([user]).collect();
        Ok(ConversationDraft { messages, response_format: own_format, ..Default::default() })
    });
    request(Input::Chat(conversation?), fields, scheduler).map(Some)
}

fn request(input: Input, fields: &Fields, scheduler: &Scheduler) -> Result<Request, ApiError> {
    unsupported::refuse(fields, unsupported::WITH_ONE_CHOICE)?;
    let defaults = scheduler.text().sampling_defaults();
    let mut request = options::request(input, fields, defaults, usize::MAX)?;
    request.params.logprobs = openai::chat_logprobs(fields)?;
    Ok(request)
}

/// A message is OpenAI's, but for three fields. Its images come before its text.
fn message(value: &Value, is_last: bool, reader: &ContentReader) -> Result<Message> {
    let message = openai::message(value, is_last, reader)?;
    let place = Place { role: message.role, is_last };
    let images = blocks(&value["images"]).iter().map(|image| reader.image(image.as_str(), place));
    let given = |key| optional_string(value, key).filter(|text| !text.is_empty());
    Ok(Message {
        parts: images.chain(message.parts.into_iter().map(Ok)).collect::<Result<_>>()?,
        name: given("tool_name").or(message.name),
        reasoning: given("thinking").or(message.reasoning),
        ..message
    })
}

fn format(format: Value) -> Result<ResponseFormat> {
    match format.as_str() {
        word if word == Some("") || format.is_null() => Ok(ResponseFormat::Text),
        Some("json") => Ok(ResponseFormat::JsonObject),
        _ if format.is_object() => Ok(ResponseFormat::JsonSchema(format)),
        _ => anyhow::bail!(r#"give "json" or a JSON Schema"#),
    }
}
