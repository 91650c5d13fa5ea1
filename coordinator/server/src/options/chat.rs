//! The options of a conversation: reasoning, the template's variables and the reply's format.

use anyhow::{Result, bail};
use coli_engine::scheduler::{Caching, Scheduler};
use coli_text::{Conversation, ConversationDraft, Effort, Message, Part, Role};
use serde_json::{Map, Value};

use super::format::response_format;
use crate::content::ContentReader;
use crate::error::ApiError;
use crate::fields::{Fields, count, fault};
use crate::ids::fresh_id;
use crate::unsupported;

const BUDGET_NAMES: [&str; 5] = [
    "thinking_token_budget",
    "thinking_budget_tokens",
    "thinking_budget",
    "reasoning_budget_tokens",
    "reasoning_budget",
];
const TEMPLATE_SWITCHES: [&str; 3] = ["enable_thinking", "thinking", "reasoning_effort"];

/// A request that is not cached shares its files with no other.
fn salt_images(messages: &mut [Message], caching: Caching) {
    let Some(salt) = caching.disabled.then(|| fresh_id("")).or(caching.salt) else { return };
    for part in messages.iter_mut().flat_map(|message| &mut message.parts) {
        if let Part::Image(image) = part {
            image.salt(&salt);
        }
    }
}

/// Completes and checks the draft that `read` makes of a protocol's messages and tools. Its
/// `thinking` is the protocol's default, for a body that says nothing of reasoning.
pub fn conversation(
    fields: &Fields,
    scheduler: &Scheduler,
    read: impl FnOnce(&Fields, &ContentReader) -> Result<ConversationDraft, ApiError>,
) -> Result<Box<Conversation>, ApiError> {
    let reader = ContentReader::new(scheduler.engine(), fields.has_items("tools")?);
    let mut draft = read(fields, &reader)?;
    unsupported::refuse(fields, unsupported::WITH_MESSAGES)?;
    salt_images(&mut draft.messages, super::caching(fields)?);
    reader.screen_images(&mut draft.messages, scheduler);
    draft.continue_last |= fields.flag("continue_final_message")?;
    if fields.get("add_generation_prompt")? == Some(false) && !draft.continue_last {
        return Err(fault("add_generation_prompt", "false needs continue_final_message"));
    }
    draft.single_call |= fields.get("parallel_tool_calls")? == Some(false);
    draft.response_format = response_format(fields, draft.response_format)?;

    let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if let Some(documents) = fields.get::<Vec<Value>>("documents")? {
        variables.insert("documents".into(), documents.into());
    }
    let reasoning = reasoning(fields)?;
    let is_unsaid = reasoning.effort.is_none()
        && reasoning.budget.is_none()
        && !TEMPLATE_SWITCHES.iter().any(|&name| variables.contains_key(name));
    draft.thinking = reasoning.enabled.or(draft.thinking.filter(|_| is_unsaid));
    draft.effort = reasoning.effort.or(draft.effort);
    draft.reasoning_budget = reasoning.budget;
    draft.template_variables = variables;
    draft.check().map(Box::new).map_err(ApiError::invalid)
}

pub fn ends_with_a_begun_reply(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty())
}

#[derive(Default)]
struct Reasoning {
    enabled: Option<bool>,
    effort: Option<Effort>,
    /// The most tokens to reason for.
    budget: Option<usize>,
}

fn reasoning(fields: &Fields) -> Result<Reasoning, ApiError> {
    let mut merged = Reasoning {
        enabled: fields.get("enable_thinking")?,
        effort: fields.convert("reasoning_effort", |level| effort(&level))?,
        budget: fields.count(fields.spelling(&BUDGET_NAMES))?,
    };
    for name in ["thinking", "reasoning", "think"] {
        let more = fields.convert(name, reasoning_field)?;
        merged.enabled = merged.enabled.or(more.enabled);
        merged.effort = merged.effort.or(more.effort);
        merged.budget = merged.budget.or(more.budget);
    }
    Ok(merged)
}

/// Reads a switch, a level, Anthropic's `thinking` object or OpenAI's `reasoning` object.
fn reasoning_field(value: Value) -> Result<Reasoning> {
    if value.is_string() {
        return Ok(Reasoning { effort: effort(&value)?, ..Reasoning::default() });
    }
    if !value.is_object() {
        return Ok(Reasoning { enabled: serde_json::from_value(value)?, ..Reasoning::default() });
    }
    Ok(Reasoning {
        enabled: match value["type"].as_str() {
            Some("enabled" | "adaptive") => Some(true),
            Some("disabled") => Some(false),
            Some(_) => bail!("its type must be enabled, adaptive or disabled"),
            None => value["enabled"].as_bool(),
        },
        effort: effort(&value["effort"])?,
        budget: count(&value["budget_tokens"])?.or(count(&value["max_tokens"])?),
    })
}

fn effort(level: &Value) -> Result<Option<Effort>> {
    serde_json::from_value::<Option<String>>(level.clone())?.map(|name| name.parse()).transpose()
}
