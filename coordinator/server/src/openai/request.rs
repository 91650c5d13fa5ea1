//! Reads OpenAI's requests, as clients really send them.

use anyhow::{Context, Result, ensure};
use coli_engine::generate::{Input, Request};
use coli_engine::scheduler::Scheduler;
use coli_text::{ConversationDraft, Message, ResponseFormat, Role, TextModel, Tool, ToolCall};
use serde_json::Value;

use crate::content::{ContentReader, Place, optional_string, string, text_parts};
use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::{options, tools, unsupported};

const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's default for `/v1/completions`, where a model may never stop by itself.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub fn chat(fields: &Fields, scheduler: &Scheduler) -> Result<Request, ApiError> {
    let input = Input::Chat(options::conversation(fields, scheduler, draft)?);
    let defaults = scheduler.text().sampling_defaults();
    let mut request = options::request(input, fields, defaults, usize::MAX)?;
    request.params.logprobs = chat_logprobs(fields)?;
    Ok(request)
}

pub fn chat_logprobs(fields: &Fields) -> Result<Option<usize>, ApiError> {
    Ok(alternatives(fields)?.or(fields.flag("logprobs")?.then_some(0)))
}

pub fn completion(fields: &Fields, text: &TextModel) -> Result<Request, ApiError> {
    unsupported::refuse(fields, unsupported::WITH_RAW_PROMPT)?;
    let defaults = text.sampling_defaults();
    let mut request =
        options::request(prompts(fields)?, fields, defaults, DEFAULT_COMPLETION_TOKENS)?;
    request.raw_format = options::response_format(fields, ResponseFormat::Text)?;
    request.params.logprobs = top_logprobs(fields, "logprobs")?.or(alternatives(fields)?);
    Ok(request)
}

/// Asking for alternatives asks for logprobs too, but asking for none does not.
fn alternatives(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let count = top_logprobs(fields, fields.spelling(&["top_logprobs", "n_probs"]))?;
    Ok(count.filter(|&count| count > 0))
}

fn top_logprobs(fields: &Fields, name: &'static str) -> Result<Option<usize>, ApiError> {
    match fields.count(name)? {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            Err(fault(name, format!("ask for at most {MAX_TOP_LOGPROBS}")))
        }
        count => Ok(count),
    }
}

fn prompts(fields: &Fields) -> Result<Input, ApiError> {
    const NAME: &str = "prompt";
    (fields.get(NAME).ok().flatten().map(|text| Input::Texts(vec![text])))
        .or_else(|| fields.get(NAME).ok()?.map(|tokens| Input::Tokens(vec![tokens])))
        .or_else(|| fields.get(NAME).ok()?.map(Input::Texts))
        .or_else(|| fields.get(NAME).ok()?.map(Input::Tokens))
        .ok_or_else(|| fault(NAME, "give a string, an array of token ids, or an array of either"))
}

pub fn draft(fields: &Fields, reader: &ContentReader) -> Result<ConversationDraft, ApiError> {
    let mut messages =
        fields.list_to_last("messages", |value, is_last| message(&value, is_last, reader))?;
    // This is Anthropic's field. A client of both protocols may repeat it as a message.
    let system = fields.convert("system", |system| text_parts(&system))?.join("\n\n");
    let is_repeated = |first: &Message| first.role == Role::System && first.text() == system;
    if !system.is_empty() && messages.first().is_some_and(|first| !is_repeated(first)) {
        messages.insert(0, Message::new(Role::System, system));
    }
    Ok(ConversationDraft {
        messages,
        tools: tools(fields)?,
        tool_choice: fields.convert("tool_choice", tools::choice)?,
        ..ConversationDraft::default()
    })
}

pub fn message(message: &Value, is_last: bool, reader: &ContentReader) -> Result<Message> {
    let calls = match &message["tool_calls"] {
        Value::Null => &[][..],
        calls => calls.as_array().context("`tool_calls` must be an array")?,
    };
    ensure!(
        message["function_call"].is_null(),
        "`function_call` is not supported; use `tool_calls`"
    );
    let role = string(message, "role")?.parse()?;
    Ok(Message {
        role,
        parts: reader.parts(&message["content"], Place { role, is_last })?,
        name: optional_string(message, "name"),
        reasoning: optional_string(message, "reasoning_content")
            .or_else(|| optional_string(message, "reasoning")),
        tool_calls: calls.iter().map(tool_call).collect::<Result<_>>()?,
        tool_call_id: optional_string(message, "tool_call_id"),
    })
}

fn tool_call(call: &Value) -> Result<ToolCall> {
    Ok(ToolCall {
        id: optional_string(call, "id").unwrap_or_default(),
        name: string(&call["function"], "name").context("in a tool call's function")?,
        arguments: tools::arguments(&call["function"]["arguments"])?,
    })
}

/// The functions among the tools. Any other kind is one that a vendor's servers run.
pub fn tools(fields: &Fields) -> Result<Vec<Tool>, ApiError> {
    let functions = fields.list("tools", |tool| {
        let is_function = tool["type"].as_str().is_none_or(|kind| kind == "function");
        is_function.then(|| Tool::new(tool["function"].clone())).transpose()
    });
    Ok(functions?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(body: Value) -> Result<ConversationDraft, ApiError> {
        draft(&Fields::parse(&mut body.to_string().into_bytes())?, &ContentReader::default())
    }

    #[test]
    fn replayed_calls_are_kept_as_the_client_wrote_them() {
        let calls = json!([
            { "id": "a", "function": { "name": "zip", "arguments": "{\"code\": \"021" } },
            { "function": { "name": "zip", "arguments": { "code": "02134" } } },
        ]);
        let draft = read(json!({ "messages": [
            { "role": "developer", "content": [{ "type": "text", "text": "x" }, "y"] },
            { "role": "assistant", "content": null, "tool_calls": calls },
        ]}));
        let messages = draft.unwrap().messages;
        assert_eq!((messages[0].role, messages[0].text()), (Role::System, "xy".to_owned()));
        let arguments: Vec<_> = messages[1].tool_calls.iter().map(|call| &call.arguments).collect();
        assert_eq!(arguments, [r#"{"code": "021"#, r#"{"code":"02134"}"#]);
    }

    #[test]
    fn the_system_field_is_kept_beside_another_system_message() {
        for (message, expected) in [("B", &["A", "B"][..]), ("A", &["A"])] {
            let messages = json!([{ "role": "system", "content": message }]);
            let draft = read(json!({ "system": "A", "messages": messages })).unwrap();
            assert_eq!(draft.messages.iter().map(Message::text).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn an_error_names_the_message() {
        let error = read(json!({ "messages": [{ "role": "user" }, 7] })).unwrap_err();
        assert_eq!(error.message, "messages[1]: `role` must be a string");
    }
}
