//! Reply syntaxes: how each family marks reasoning, content and tool calls in what it writes.
//!
//! A syntax is a table. The reply parser runs its rules, and the constraint builds a grammar from
//! its delimiters, so neither knows any family.

mod arguments;
pub(super) mod cursor;
mod deepseek_v3;
pub(super) mod dsml;
mod gemma;
pub(super) mod glm;
mod harmony;
mod history;
pub(super) mod json;
pub(super) mod kimi;
mod kimi_k2;
mod layout;
mod marked;
mod minimax;
pub(super) mod qwen;
mod value;

use anyhow::Result;
use serde_json::Value;

use crate::conversation::{Conversation, Effort, Message, Tool};
use crate::grammar::Grammar;
use crate::vocabulary::Vocabulary;

/// What a stretch of the reply is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Channel {
    Reasoning,
    Content,
    Call,
    /// Framing between the other channels, which nobody is shown.
    Framing,
}

/// In the channel `from`, the `delimiter` is dropped and leads to the channel `to`.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub from: Channel,
    pub delimiter: &'static str,
    pub to: Channel,
}

const fn rule(from: Channel, delimiter: &'static str, to: Channel) -> Rule {
    Rule { from, delimiter, to }
}

/// What a model writes before and after something.
#[derive(Clone, Copy)]
pub(super) struct Delimiters {
    pub open: &'static str,
    pub close: &'static str,
}

const UNDELIMITED: Delimiters = Delimiters { open: "", close: "" };

pub(super) struct Syntax {
    /// The channel of a reply whose prompt does not open the reasoning.
    pub start: Channel,
    pub rules: &'static [&'static [Rule]],
    /// The layout with which the model begins its turn, and its content after the reasoning.
    pub lead: &'static str,
    pub reasoning: Delimiters,
    pub content: Delimiters,
    /// The delimiters of talk before calls, where that is a message of its own.
    pub preamble: Option<Delimiters>,
    pub calls: Option<Calls>,
    /// Whether a call ends the turn.
    pub single_call: bool,
    /// Markers that end a turn, whatever the model's config files say.
    pub stops: &'static [&'static str],
    /// The word that the family's template knows for an effort.
    pub effort: fn(Effort) -> Option<&'static str>,
    /// A lower effort than this turns reasoning off.
    pub least_effort: Effort,
    /// The tags around tools' results that are not tokens.
    pub plain_markers: &'static [&'static str],
    /// Gives ids and names the form that the template and the model expect.
    pub adapt_messages: Option<fn(&mut Vec<Message>)>,
    /// Corrects what some of the family's templates write for the adapted messages.
    pub mend_prompt: Option<fn(&str) -> String>,
    /// The end of the system prompt, for a template that never prints the tools.
    pub describe_tools: Option<fn(&[Tool], &Vocabulary) -> String>,
    /// Writes an earlier turn's calls for a template that does not, unless they are a JSON list.
    pub write_calls: Option<fn(&[Value]) -> String>,
}

pub(super) struct Calls {
    /// The text around all the calls of a reply.
    pub list: Delimiters,
    pub separator: &'static str,
    /// The text around a tool's name, as the grammar writes it.
    pub name: Delimiters,
    pub read: cursor::Read,
    /// The grammar expression for one call of a tool.
    pub grammar: fn(&mut Grammar, &Tool) -> Result<String>,
}

const THINK_TAGS: &[Rule] = &[
    rule(Channel::Content, "<think>", Channel::Reasoning),
    rule(Channel::Reasoning, "</think>", Channel::Content),
    rule(Channel::Content, "</think>", Channel::Content),
];

const TOOL_CALL_TAGS: &[Rule] = &[
    rule(Channel::Content, "<tool_call>", Channel::Call),
    rule(Channel::Call, "</tool_call>", Channel::Content),
    // Models sometimes forget to close a call.
    rule(Channel::Call, "<tool_call>", Channel::Call),
];

/// The nearest of three levels of effort.
pub(super) fn low_high_or_max(effort: Effort) -> Option<&'static str> {
    match effort {
        Effort::None => None,
        Effort::Minimal | Effort::Low => Some("low"),
        Effort::Medium | Effort::High => Some("high"),
        Effort::Max => Some("max"),
    }
}

/// A reply without tool calls.
pub(super) const PLAIN: Syntax = Syntax {
    start: Channel::Content,
    rules: &[THINK_TAGS],
    lead: "",
    reasoning: Delimiters { open: "<think>", close: "</think>" },
    content: UNDELIMITED,
    preamble: None,
    calls: None,
    single_call: false,
    stops: &["<|im_end|>"],
    effort: |effort| (effort != Effort::None).then(|| effort.as_str()),
    least_effort: Effort::Minimal,
    plain_markers: &[],
    adapt_messages: None,
    mend_prompt: None,
    describe_tools: None,
    write_calls: None,
};

impl Syntax {
    /// Recognises the syntax by what the template writes, which also holds for a fine-tune.
    pub fn of_template(source: &str) -> &'static Self {
        let knows_low_effort = source.contains("'low'") || source.contains("\"low\"");
        let glm = if knows_low_effort { &glm::WITH_LOW_EFFORT } else { &glm::SYNTAX };
        let is_fenced = source.contains("```json");
        let deepseek = if is_fenced { &deepseek_v3::FENCED } else { &deepseek_v3::BARE };
        let dsml = if source.contains(" calls>") { &dsml::V4_1 } else { &dsml::V4 };
        let signs: [(_, &'static Self); 15] = [
            ("<|channel|>final", &harmony::SYNTAX),
            ("<|tool_call>", &gemma::SYNTAX),
            ("</arg_key>\n<arg_value>", &glm::ON_LINES),
            ("<arg_key>", glm),
            ("<tool_call><function=", &qwen::ON_ONE_LINE),
            ("<function=", &qwen::SYNTAX),
            ("｜DSML｜", &dsml.syntax),
            (deepseek_v3::AFTER_NAME, deepseek),
            ("<|im_middle|>", &kimi_k2::SYNTAX),
            ("<minimax:tool_call>", &minimax::SYNTAX),
            ("<|message_model|>", &json::INKLING),
            ("[TOOL_CALLS]", &json::MISTRAL),
            ("<|tool_call|>", &json::GRANITE),
            ("<tool_call>", &json::TAGGED),
            ("<|observation|>", glm),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map_or(&PLAIN, |(_, it)| it)
    }

    pub fn rules(&self) -> impl Iterator<Item = Rule> {
        self.rules.iter().flat_map(|rules| rules.iter().copied())
    }

    /// The text that begins a call.
    pub fn call_opener(&self) -> &'static str {
        self.rules().find(|rule| rule.to == Channel::Call).map_or("", |rule| rule.delimiter)
    }

    /// Whether the reply to `conversation` may reason.
    pub fn thinks(&self, conversation: &Conversation) -> bool {
        conversation.thinking != Some(false)
            && conversation.effort.is_none_or(|effort| effort >= self.least_effort)
    }
}
