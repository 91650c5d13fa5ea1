//! Reads OpenAI's requests, as clients really send them.

use anyhow::{Context, Result, bail, ensure};
use coli_text::{
    ConversationDraft, Message, ResponseFormat, TextModel, Tool, ToolCall, ToolChoice,
};
use serde_json::Value;

use crate::ApiError;
use crate::body::{Fields, fault, optional_string, string, text_parts};
use crate::order::{Input, Order};

const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's default for `/v1/completions`, where a model may never stop by itself.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub fn chat(fields: &Fields, text: &TextModel) -> Result<Order, ApiError> {
    let mut order = order(Input::Chat(conversation(fields)?), fields, text)?;
    order.max_tokens = fields.count("max_completion_tokens")?.or(order.max_tokens);
    if fields.flag("logprobs")? {
        order.params.logprobs = top_logprobs(fields, "top_logprobs")?.or(Some(0));
    }
    Ok(order)
}

pub fn completion(fields: &Fields, text: &TextModel) -> Result<Order, ApiError> {
    if fields.get::<String>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(fault(
            "suffix",
            "it is not supported; write the model's own markers in the prompt",
        ));
    }
    let mut order = order(prompts(fields)?, fields, text)?;
    if fields.count("best_of")?.is_some_and(|best_of| best_of > order.n) {
        return Err(fault("best_of", "it is not supported; ask for n choices with logprobs"));
    }
    order.max_tokens = order.max_tokens.or(Some(DEFAULT_COMPLETION_TOKENS));
    order.params.logprobs = top_logprobs(fields, "logprobs")?;
    Ok(order)
}

/// The text to put in front of each choice: its prompt with `echo`, and otherwise none.
pub fn echoes(fields: &Fields, order: &Order, text: &TextModel) -> Result<Vec<String>, ApiError> {
    if !fields.flag("echo")? {
        return Ok(Vec::new());
    }
    if order.params.logprobs.is_some() {
        return Err(fault("echo", "a prompt has no logprobs here; `coli score` computes them"));
    }
    let prompts = match &order.input {
        Input::Texts(texts) => texts.clone(),
        Input::Tokens(prompts) => prompts.iter().map(|prompt| text.decode(prompt)).collect(),
        Input::Chat(_) => Vec::new(),
    };
    Ok(prompts.into_iter().flat_map(|prompt| std::iter::repeat_n(prompt, order.n)).collect())
}

fn order(input: Input, fields: &Fields, text: &TextModel) -> Result<Order, ApiError> {
    Order::new(input, fields, "stop", text)?.times(fields.count("n")?.unwrap_or(1))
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
    (fields.require(NAME).map(|text| Input::Texts(vec![text])))
        .or_else(|_| fields.require(NAME).map(|tokens| Input::Tokens(vec![tokens])))
        .or_else(|_| fields.require(NAME).map(Input::Texts))
        .or_else(|_| fields.require(NAME).map(Input::Tokens))
        .map_err(|_| fault(NAME, "give a string, an array of token ids, or an array of either"))
}

fn conversation(fields: &Fields) -> Result<ConversationDraft, ApiError> {
    if fields.get::<Vec<Value>>("functions")?.is_some_and(|functions| !functions.is_empty()) {
        return Err(fault("functions", "this older form is not supported; use tools"));
    }
    // vLLM's clients put the switches among the template's arguments.
    let template: Value = fields.get("chat_template_kwargs")?.unwrap_or_default();
    let switch = template["enable_thinking"].as_bool().or(template["thinking"].as_bool());
    let effort = fields.get::<String>("reasoning_effort")?.map(|effort| effort.parse());
    Ok(ConversationDraft {
        messages: fields.list("messages", message)?,
        tools: fields.list("tools", tool)?,
        tool_choice: fields.convert("tool_choice", tool_choice)?,
        single_call: fields.get("parallel_tool_calls")? == Some(false),
        thinking: fields.get("enable_thinking")?.or(switch),
        effort: effort.transpose().map_err(|error| fault("reasoning_effort", error))?,
        response_format: fields.convert("response_format", response_format)?,
        continue_last: fields.flag("continue_final_message")?,
        ..Default::default()
    })
}

fn message(message: Value) -> Result<Message> {
    let calls = match &message["tool_calls"] {
        Value::Null => &[][..],
        calls => calls.as_array().context("`tool_calls` must be an array")?,
    };
    Ok(Message {
        role: string(&message, "role")?.parse()?,
        parts: text_parts(&message["content"])?,
        name: optional_string(&message, "name"),
        reasoning: optional_string(&message, "reasoning_content")
            .or_else(|| optional_string(&message, "reasoning")),
        tool_calls: calls.iter().map(tool_call).collect::<Result<_>>()?,
        tool_call_id: optional_string(&message, "tool_call_id"),
    })
}

fn tool_call(call: &Value) -> Result<ToolCall> {
    Ok(ToolCall {
        id: optional_string(call, "id").unwrap_or_default(),
        name: string(&call["function"], "name").context("in a tool call's function")?,
        arguments: match &call["function"]["arguments"] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            object => object.to_string(),
        },
    })
}

fn tool(tool: Value) -> Result<Tool> {
    let kind = tool["type"].as_str().unwrap_or("function");
    ensure!(kind == "function", "tools of type {kind:?} are not supported; declare a function");
    Tool::new(tool["function"].clone())
}

fn tool_choice(choice: Value) -> Result<ToolChoice> {
    Ok(match (choice.as_str(), optional_string(&choice["function"], "name")) {
        (_, Some(name)) => ToolChoice::Named(name),
        (Some("none"), _) => ToolChoice::None,
        (Some("required" | "any"), _) => ToolChoice::Required,
        (name, _) if name == Some("auto") || choice.is_null() => ToolChoice::Auto,
        _ => bail!(
            r#"use "auto", "none", "required" or {{"type": "function", "function": {{"name": …}}}}"#
        ),
    })
}

fn response_format(format: Value) -> Result<ResponseFormat> {
    Ok(match format["type"].as_str() {
        kind if kind == Some("text") || format.is_null() => ResponseFormat::Text,
        Some("json_object") => ResponseFormat::JsonObject,
        Some("json_schema") => ResponseFormat::JsonSchema(format["json_schema"]["schema"].clone()),
        _ => bail!("its type must be text, json_object or json_schema"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use coli_text::Role;

    fn read(body: Value) -> Result<ConversationDraft, ApiError> {
        conversation(&Fields::parse(body.to_string().as_bytes())?)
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
    fn an_error_names_the_message() {
        let error = read(json!({ "messages": [{ "role": "user" }, 7] })).unwrap_err();
        assert_eq!(error.message, "messages[1]: `role` must be a string");
    }
}
