//! A conversation, checked once, in the form that every chat format takes.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_image::Image;
use serde_json::{Map, Value};

/// A template takes memory for each message, call or tool, however short it is.
const MAX_ENTRIES: usize = 50_000;
const MAX_NAME: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl FromStr for Role {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "system" | "developer" => Self::System,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            "tool" | "function" => Self::Tool,
            _ => bail!("unknown role {name:?}; use system, developer, user, assistant or tool"),
        })
    }
}

/// A call that the assistant made in an earlier turn.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text as the client replays it, which may be malformed.
    pub arguments: String,
}

impl ToolCall {
    /// The arguments as an object. Anything else is kept whole under the key `arguments`.
    pub(super) fn argument_map(&self) -> Map<String, Value> {
        if self.arguments.trim().is_empty() {
            return Map::new();
        }
        serde_json::from_str(&self.arguments)
            .unwrap_or_else(|_| Map::from_iter([("arguments".into(), (&*self.arguments).into())]))
    }
}

/// A piece of a message's content.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// Only a user's message or a tool's result may hold one.
    Image(Image),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn image(&self) -> Option<&Image> {
        if let Self::Image(image) = self { Some(image) } else { None }
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<Image> for Part {
    fn from(image: Image) -> Self {
        Self::Image(image)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    /// The content; none for null content.
    pub parts: Vec<Part>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self {
            role,
            parts: vec![Part::Text(text.into())],
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    pub fn text(&self) -> String {
        self.texts().collect()
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(Part::text)
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.parts.iter().filter_map(Part::image)
    }

    fn may_hold_reasoning(&self) -> bool {
        self.role == Role::Assistant && self.reasoning.is_none()
    }

    fn lift_reasoning(&mut self) {
        if self.may_hold_reasoning()
            && let Some((reasoning, content)) = self.text().split_once("</think>")
        {
            let reasoning = reasoning.rsplit("<think>").next().unwrap_or_default();
            self.reasoning = Some(reasoning.trim_matches('\n').to_owned());
            self.parts = vec![content.trim_start_matches('\n').into()];
        }
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    name: String,
    /// Every reply to a request holds its tools, so they are shared.
    function: Arc<Value>,
}

impl Tool {
    /// Takes OpenAI's `function` object: `name`, `description`, `parameters`.
    pub fn new(function: Value) -> Result<Self> {
        let name = function["name"].as_str().context("a tool has no name; give each one")?;
        let fits = |c: char| !(c.is_whitespace() || c.is_control() || "<>\"".contains(c));
        ensure!(
            (1..=MAX_NAME).contains(&name.len()) && name.chars().all(fits),
            "`{name:.MAX_NAME$}` cannot name a tool; use up to {MAX_NAME} letters, digits, `_`, `-` \
             and `.`"
        );
        ensure!(
            matches!(function["parameters"], Value::Null | Value::Object(_)),
            "the parameters of tool {name} must be a JSON Schema object"
        );
        Ok(Self { name: name.to_owned(), function: function.into() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn function(&self) -> &Value {
        &self.function
    }

    /// The tool as an entry of OpenAI's `tools` array.
    pub(super) fn declaration(&self) -> Value {
        serde_json::json!({ "type": "function", "function": self.function() })
    }

    /// Whether the client asked that the arguments fit the schema for certain.
    pub(super) fn is_strict(&self) -> bool {
        self.function["strict"] == true
    }

    /// The schema of the arguments, or null.
    pub(super) fn parameters(&self) -> &Value {
        &self.function["parameters"]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// How much to think. Each format takes the nearest level that it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Max,
}

impl Effort {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Max => "max",
        }
    }
}

impl FromStr for Effort {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "none" => Self::None,
            "minimal" => Self::Minimal,
            "low" => Self::Low,
            "medium" => Self::Medium,
            "high" => Self::High,
            "xhigh" | "max" => Self::Max,
            _ => bail!("unknown effort {name:?}; use none, minimal, low, medium, high or max"),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
    /// The whole content matches this regex.
    Regex(String),
    /// The content is one of these texts.
    Choice(Vec<String>),
    /// A grammar in GBNF or Lark.
    Grammar(String),
}

/// A conversation as a client gives it, before [`check`](Self::check).
#[derive(Clone, Debug, Default)]
pub struct ConversationDraft {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// How many of the last `tools` the messages describe, so that the format need not list them.
    pub described_tools: usize,
    pub tool_choice: ToolChoice,
    /// The reply ends at its first tool call.
    pub single_call: bool,
    /// `None` leaves it to the model's format.
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// The reasoning is closed after this many tokens.
    pub reasoning_budget: Option<usize>,
    /// More variables for the chat template.
    pub template_variables: Map<String, Value>,
    pub response_format: ResponseFormat,
    /// The last message is the beginning of the reply, for the model to go on with.
    pub continue_last: bool,
}

impl ConversationDraft {
    pub fn check(mut self) -> Result<Conversation> {
        let calls: usize = self.messages.iter().map(|message| message.tool_calls.len()).sum();
        ensure!(
            self.messages.len() + calls + self.tools.len() <= MAX_ENTRIES,
            "the conversation has more than {MAX_ENTRIES} messages, calls and tools; shorten it"
        );
        self.check_images()?;
        self.read_template_variables()?;
        if self.reasoning_budget == Some(0) {
            self.thinking = Some(false);
        }
        let continued = if self.continue_last {
            let last = self.messages.pop().filter(|message| message.role == Role::Assistant);
            let last = last.context("only a last message by the assistant can be continued")?;
            ensure!(
                self.response_format == ResponseFormat::Text
                    && matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None),
                "a continued message cannot have a response format or a forced tool call"
            );
            // Only a message that was cut off before its content goes on reasoning.
            let reasoned = last.reasoning.as_ref().is_some_and(|text| !text.is_empty());
            if !reasoned || !last.text().is_empty() {
                self.thinking = Some(false);
            }
            Some(last)
        } else {
            None
        };
        ensure!(!self.messages.is_empty(), "the conversation is empty; give at least one message");
        let mut names = HashSet::new();
        for tool in &self.tools {
            ensure!(names.insert(tool.name()), "two tools are named {}; rename one", tool.name());
        }
        match &self.tool_choice {
            ToolChoice::Required => {
                ensure!(!names.is_empty(), "tool_choice requires a call, but no tools are given");
            }
            ToolChoice::Named(name) => {
                ensure!(names.contains(&**name), "tool_choice names {name}, which is not in tools");
                self.single_call = true;
            }
            ToolChoice::Auto | ToolChoice::None => {}
        }
        if let ResponseFormat::JsonSchema(schema) = &self.response_format {
            ensure!(schema.is_object(), "the schema of response_format must be a JSON object");
        }
        match self.effort {
            Some(Effort::None) => self.thinking = self.thinking.or(Some(false)),
            Some(_) => self.thinking = self.thinking.or(Some(true)),
            None => {}
        }
        self.effort = self.effort.filter(|&effort| effort != Effort::None);

        let mut calls = self.messages.iter().flat_map(|message| &message.tool_calls);
        ensure!(
            calls.all(|call| call.name.len() <= MAX_NAME),
            "a tool call's name has more than {MAX_NAME} bytes; give the tool's name there"
        );
        match_results_to_calls(&mut self.messages);
        Ok(Conversation { draft: self, continued })
    }

    /// The images of all messages, in order.
    pub fn images(&self) -> Vec<Image> {
        self.messages.iter().flat_map(Message::images).cloned().collect()
    }

    fn check_images(&self) -> Result<()> {
        for message in self.messages.iter().filter(|one| one.images().next().is_some()) {
            ensure!(
                matches!(message.role, Role::User | Role::Tool),
                "a message with the role {} cannot hold an image; put it in a user message",
                message.role.as_str()
            );
        }
        coli_image::check_together(&self.images())
    }

    /// Takes up the variables that also decide how the reply is read, or that need mapping.
    fn read_template_variables(&mut self) -> Result<()> {
        let variables = &mut self.template_variables;
        for key in ["messages", "tools"] {
            ensure!(!variables.contains_key(key), "give {key} as a field, not a template variable");
        }
        for key in ["enable_thinking", "thinking"] {
            self.thinking = self.thinking.or(variables.get(key).and_then(Value::as_bool));
        }
        let effort = |key: &str| variables.get(key)?.as_str()?.parse().ok();
        let (common, kimis) = (effort("reasoning_effort"), effort("thinking_effort"));
        self.effort = self.effort.or(common).or(kimis);
        if common.is_some() {
            variables.shift_remove("reasoning_effort");
        }
        Ok(())
    }
}

/// Most formats never show call ids, so results must come in call order and bear the call's name.
fn match_results_to_calls(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [asking, results @ ..] = turn else { continue };
        let calls = &asking.tool_calls;
        // Of calls that share an id, the first is the one that a result answers.
        let places: HashMap<_, _> =
            calls.iter().enumerate().rev().map(|(place, call)| (&call.id, place)).collect();
        let place = |result: &Message| places.get(result.tool_call_id.as_ref()?).copied();
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_cached_key(place);
        }
        for (index, result) in results.iter_mut().enumerate() {
            let by_order = result.name.is_none().then_some(index);
            if let Some(call) = place(result).or(by_order).and_then(|at| calls.get(at)) {
                result.name = Some(call.name.clone());
            }
        }
    }
}

/// A checked conversation. It reads as its draft, less a continued last message.
#[derive(Clone, Debug)]
pub struct Conversation {
    draft: ConversationDraft,
    continued: Option<Message>,
}

impl Conversation {
    /// The texts of the messages that every format puts in the prompt.
    pub(super) fn texts(&self) -> Vec<&str> {
        let messages = self.messages.iter().chain(&self.continued);
        let texts = messages.flat_map(|message| {
            let calls = message.tool_calls.iter().flat_map(|call| [&call.name, &call.arguments]);
            message.texts().chain(calls.map(String::as_str))
        });
        texts.collect()
    }

    /// The assistant's message that the reply goes on with.
    pub fn continued(&self) -> Option<&Message> {
        self.continued.as_ref()
    }

    /// The text that the reply has to begin with.
    pub(super) fn opening(&self) -> String {
        self.continued().map(Message::text).unwrap_or_default()
    }

    /// The unfinished reasoning that the reply goes on with.
    pub(super) fn opening_reasoning(&self) -> Option<&str> {
        self.continued()?.reasoning.as_deref().filter(|_| self.thinking != Some(false))
    }

    /// The conversation with reasoning that was replayed inside the content set apart from it.
    pub(super) fn with_reasoning_lifted(&self) -> Cow<'_, Self> {
        let mut lifted = Cow::Borrowed(self);
        let holds_some =
            |one: &Message| one.may_hold_reasoning() && one.text().contains("</think>");
        if self.messages.iter().any(holds_some) {
            lifted.to_mut().draft.messages.iter_mut().for_each(Message::lift_reasoning);
        }
        lifted
    }

    /// Keeps only the tools that the format has to list.
    pub(super) fn drop_described_tools(&mut self) {
        let described = std::mem::take(&mut self.draft.described_tools);
        self.draft.tools.truncate(self.draft.tools.len().saturating_sub(described));
    }

    /// The tools that the model is told of and may call.
    pub(super) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether a tool on offer is marked `strict`, so that even an optional call must fit its schema.
    pub fn has_strict_tool(&self) -> bool {
        self.offered_tools().iter().any(Tool::is_strict)
    }

    /// Whether the template variable `key` is set to false.
    pub(super) fn turns_off(&self, key: &str) -> bool {
        self.template_variables.get(key).is_some_and(|value| value == false)
    }

    pub(super) fn last_user_index(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == Role::User)
    }
}

impl Deref for Conversation {
    type Target = ConversationDraft;

    fn deref(&self) -> &ConversationDraft {
        &self.draft
    }
}
