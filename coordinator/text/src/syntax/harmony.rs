//! gpt-oss's Harmony: a reply is several messages, whose headers name a channel and a recipient.

use anyhow::Result;

use super::cursor::Cursor;
use super::history::recast_stray_results;
use super::json::arguments;
use super::value::Notation;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, UNDELIMITED, rule};
use crate::conversation::{Effort, Message, Role, Tool};
use crate::grammar::Grammar;

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const BODY: &str = "<|message|>";
const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";

const HEADERS: &[Rule] = &[
    rule(Channel::Framing, ANALYSIS, Channel::Reasoning),
    // The recipient stands before or after the channel, and makes a call of any message.
    rule(Channel::Framing, "to=", Channel::Call),
    rule(Channel::Framing, BODY, Channel::Content),
    rule(Channel::Reasoning, "<|end|>", Channel::Framing),
    rule(Channel::Content, "<|end|>", Channel::Framing),
    rule(Channel::Call, "<|end|>", Channel::Framing),
    rule(Channel::Reasoning, "<|start|>", Channel::Framing),
    rule(Channel::Content, "<|start|>", Channel::Framing),
];

pub(super) const SYNTAX: Syntax = Syntax {
    start: Channel::Framing,
    rules: &[HEADERS],
    reasoning: Delimiters { open: ANALYSIS, close: NEXT_MESSAGE },
    content: Delimiters { open: "<|channel|>final<|message|>", close: "" },
    preamble: Some(Delimiters { open: "<|channel|>commentary<|message|>", close: NEXT_MESSAGE }),
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "",
        name: Delimiters { open: " to=functions.", close: "" },
        read: |text| Box::pin(read(text)),
        grammar,
    }),
    single_call: true,
    stops: &["<|return|>", "<|call|>", "<|endoftext|>"],
    effort: |effort| Some(effort.clamp(Effort::Low, Effort::High).as_str()),
    adapt_messages: Some(adapt_messages),
    ..PLAIN
};

async fn read(text: &mut Cursor) -> Option<()> {
    let recipient = text.before(&[" ", "<|channel|>", "<|constrain|>", BODY]).await?;
    text.until(BODY).await?;
    Notation::Json.call(recipient.strip_prefix("functions.").unwrap_or(&recipient), text).await
}

/// The model ends a call with a stop token.
fn grammar(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let values = arguments(grammar, tool)?;
    let (channel, recipient) = ("<|channel|>commentary", format!(" to=functions.{}", tool.name()));
    let orders = [[channel, &recipient], [&recipient, channel]].map(|parts| parts.concat());
    let headers = orders.iter().flat_map(|order| {
        [" <|constrain|>json", "<|constrain|>json", " json", ""]
            .map(|kind| grammar.literal(&format!("{order}{kind}{BODY}")))
    });
    Ok(format!("({}) {values}", headers.collect::<Vec<_>>().join(" | ")))
}

/// The template writes only a message's first call, and names a result after the latest call. It
/// takes the text of a message with a call for its reasoning, and refuses one that has both.
fn adapt_messages(messages: &mut Vec<Message>) {
    recast_stray_results(messages);
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = std::mem::take(&mut message.tool_calls);
        if calls.is_empty() {
            messages.push(message);
            continue;
        }
        let mut texts = vec![message.reasoning.take().unwrap_or_default(), message.text()];
        texts.retain(|text| !text.is_empty());
        for call in calls {
            let text = std::mem::take(&mut texts).join("\n\n");
            let answers = |next: &Message| {
                next.role == Role::Tool && next.name.as_ref().is_none_or(|name| *name == call.name)
            };
            let result = rest.next_if(answers);
            messages.push(Message { tool_calls: vec![call], ..Message::new(message.role, text) });
            messages.extend(result);
        }
    }
}
