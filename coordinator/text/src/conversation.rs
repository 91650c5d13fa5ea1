//! A conversation, checked once, in the form that every chat format takes.

use std::collections::HashSet;
use std::ops::Deref;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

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

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    /// The text parts of the content; none for null content.
    pub parts: Vec<String>,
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
            parts: vec![text.into()],
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    pub fn text(&self) -> String {
        self.parts.concat()
    }

    fn lift_reasoning(&mut self) {
        if self.role == Role::Assistant
            && self.reasoning.is_none()
            && let Some((reasoning, content)) = self.text().split_once("</think>")
        {
            let reasoning = reasoning.rsplit("<think>").next().unwrap_or_default();
            self.reasoning = Some(reasoning.trim_matches('\n').to_owned());
            self.parts = vec![content.trim_start_matches('\n').to_owned()];
        }
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    name: String,
    function: Value,
}

impl Tool {
    /// Takes OpenAI's `function` object: `name`, `description`, `parameters`.
    pub fn new(function: Value) -> Result<Self> {
        let name = function["name"].as_str().context("a tool has no name; give each one")?;
        let fits = |c: char| !(c.is_whitespace() || c.is_control() || "<>\"".contains(c));
        ensure!(
            !name.is_empty() && name.chars().all(fits),
            "{name:?} cannot name a tool; use letters, digits, `_`, `-` and `.`"
        );
        ensure!(
            matches!(function["parameters"], Value::Null | Value::Object(_)),
            "the parameters of tool {name} must be a JSON Schema object"
        );
        Ok(Self { name: name.to_owned(), function })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn function(&self) -> &Value {
        &self.function
    }

    /// The tool as an entry of OpenAI's `tools` array.
    pub(super) fn declaration(&self) -> Value {
        serde_json::json!({ "type": "function", "function": self.function })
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
}

/// A conversation as a client gives it, before [`check`](Self::check).
#[derive(Clone, Debug, Default)]
pub struct ConversationDraft {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The reply ends at its first tool call.
    pub single_call: bool,
    /// `None` leaves it to the model's format.
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    pub response_format: ResponseFormat,
    /// The last message is the beginning of the reply, for the model to go on with.
    pub continue_last: bool,
}

impl ConversationDraft {
    pub fn check(mut self) -> Result<Conversation> {
        let continued = if self.continue_last {
            let last = self.messages.pop().filter(|message| message.role == Role::Assistant);
            let last = last.context("only a last message by the assistant can be continued")?;
            ensure!(
                self.response_format == ResponseFormat::Text
                    && matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None),
                "a continued message cannot have a response format or a forced tool call"
            );
            self.thinking = Some(false);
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

        match_results_to_calls(&mut self.messages);
        Ok(Conversation { draft: self, continued })
    }
}

/// Most formats never show call ids, so results must come in call order and bear the call's name.
fn match_results_to_calls(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [asking, results @ ..] = turn else { continue };
        let calls = &asking.tool_calls;
        let place = |result: &Message| {
            calls.iter().position(|call| result.tool_call_id.as_ref() == Some(&call.id))
        };
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_key(place);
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
    pub fn texts(&self) -> Vec<&str> {
        let messages = self.messages.iter().chain(&self.continued);
        messages.flat_map(|message| &message.parts).map(String::as_str).collect()
    }

    /// The assistant's message that the reply goes on with.
    pub fn continued(&self) -> Option<&Message> {
        self.continued.as_ref()
    }

    /// The text that the reply has to begin with.
    pub(super) fn opening(&self) -> String {
        self.continued().map(Message::text).unwrap_or_default()
    }

    /// A copy in which reasoning that was replayed inside the content stands apart from it.
    pub(super) fn with_reasoning_lifted(&self) -> Self {
        let mut lifted = self.clone();
        lifted.draft.messages.iter_mut().for_each(Message::lift_reasoning);
        lifted
    }

    /// The tools that the model is told of and may call.
    pub(super) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub(super) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether to think, for a format that does so unless told otherwise.
    pub(super) fn thinks(&self) -> bool {
        self.thinking != Some(false)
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
