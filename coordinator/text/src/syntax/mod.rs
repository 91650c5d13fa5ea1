//! Reply syntaxes: how each family marks reasoning, content and tool calls in what it writes.
//!
//! A syntax is a table. The reply parser runs its rules, and the constraint builds a grammar from
//! its delimiters, so neither knows any family.

mod arguments;
pub(super) mod dsml;
pub(super) mod glm;
pub(super) mod json;
pub(super) mod kimi;
pub(super) mod qwen;

use super::grammar::Grammar;
use super::stream::Cursor;
use super::{Effort, ReplyEvent, Tool};

/// What a stretch of the reply is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Channel {
    Reasoning,
    Content,
    Call,
    /// Framing between the other channels, which nobody is shown.
    Framing,
}

/// In the first channel, this text is dropped and leads to the second.
pub(super) type Rule = (Channel, &'static str, Channel);

pub(super) struct Syntax {
    /// The channel of a reply whose prompt does not open the reasoning.
    pub start: Channel,
    pub rules: &'static [&'static [Rule]],
    /// What the model writes before and after its reasoning.
    pub reasoning: (&'static str, &'static str),
    /// What it writes before and after its content.
    pub content: (&'static str, &'static str),
    pub calls: Option<Calls>,
    /// Markers that end a turn, whatever the model's config files say.
    pub stops: &'static [&'static str],
    /// The word that the family's template knows for an effort.
    pub effort: fn(Effort) -> Option<&'static str>,
    /// A call's id in the form that the template accepts.
    pub call_id: fn(&str) -> String,
}

pub(super) struct Calls {
    /// What comes before the first call, between two, and after the last.
    pub frame: [&'static str; 3],
    /// Reads the text of the `Call` channel, leaving in the cursor what is not part of a call.
    pub parse: fn(&mut Cursor, &[Tool]) -> Option<Vec<ReplyEvent>>,
    /// The grammar expression for one call of a tool.
    pub grammar: fn(&mut Grammar, &Tool) -> String,
}

const THINK_TAGS: &[Rule] = &[
    (Channel::Content, "<think>", Channel::Reasoning),
    (Channel::Reasoning, "</think>", Channel::Content),
    (Channel::Content, "</think>", Channel::Content),
];

const TOOL_CALL_TAGS: &[Rule] = &[
    (Channel::Content, "<tool_call>", Channel::Call),
    (Channel::Call, "</tool_call>", Channel::Content),
    // Models sometimes forget to close a call.
    (Channel::Call, "<tool_call>", Channel::Call),
];

/// A reply without tool calls.
pub(super) const PLAIN: Syntax = Syntax {
    start: Channel::Content,
    rules: &[THINK_TAGS],
    reasoning: ("<think>", "</think>"),
    content: ("", ""),
    calls: None,
    stops: &["<|im_end|>"],
    effort: |effort| (effort != Effort::None).then(|| effort.as_str()),
    call_id: str::to_owned,
};

impl Syntax {
    /// Recognises the syntax by what the template writes, which also holds for a fine-tune.
    pub fn of_template(source: &str) -> &'static Self {
        let signs: [(_, &'static Self); 8] = [
            ("<arg_key>", &glm::SYNTAX),
            ("<function=", &qwen::SYNTAX),
            ("｜DSML｜", &dsml::SYNTAX),
            ("<|message_model|>", &json::INKLING),
            ("[TOOL_CALLS]", &json::MISTRAL),
            ("<|tool_call|>", &json::GRANITE),
            ("<tool_call>", &json::TAGGED),
            ("<|observation|>", &glm::SYNTAX),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map_or(&PLAIN, |found| found.1)
    }

    pub fn rules(&self) -> impl Iterator<Item = Rule> {
        self.rules.iter().flat_map(|rules| rules.iter().copied())
    }

    /// The text that begins a call.
    pub fn call_opener(&self) -> &'static str {
        self.rules().find(|rule| rule.2 == Channel::Call).map_or("", |rule| rule.1)
    }
}
