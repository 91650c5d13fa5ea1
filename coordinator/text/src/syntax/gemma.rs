//! Gemma 4: `<|tool_call>call:NAME{KEY:VALUE,…}<tool_call|>`, with bare keys and marked strings.

use super::cursor::Cursor;
use super::history::recast_stray_results;
use super::marked;
use super::value::Notation;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, UNDELIMITED, rule};
use crate::conversation::Message;

const QUOTE: &str = "<|\"|>";
const CALL: Delimiters = Delimiters { open: "<|tool_call>", close: "<tool_call|>" };

const TAGS: &[Rule] = &[
    rule(Channel::Content, "<|channel>thought", Channel::Reasoning),
    rule(Channel::Reasoning, "<channel|>", Channel::Content),
    rule(Channel::Content, "<channel|>", Channel::Content),
    rule(Channel::Content, CALL.open, Channel::Call),
    rule(Channel::Reasoning, CALL.open, Channel::Call),
    rule(Channel::Call, CALL.close, Channel::Content),
    rule(Channel::Call, CALL.open, Channel::Call),
];

pub(super) const SYNTAX: Syntax = Syntax {
    rules: &[TAGS],
    reasoning: Delimiters { open: "<|channel>thought\n", close: "<channel|>" },
    calls: Some(Calls {
        list: UNDELIMITED,
        separator: "",
        name: Delimiters { open: "<|tool_call>call:", close: "" },
        read: |text| Box::pin(read(text)),
        grammar: |grammar, tool| {
            let values = marked::grammar(grammar, tool, QUOTE)?;
            Ok(grammar.between(&format!("{}call:{}", CALL.open, tool.name()), &values, CALL.close))
        },
    }),
    // The model opens the results itself when it has made its calls.
    stops: &["<eos>", "<turn|>", "<|tool_response>"],
    adapt_messages: Some(adapt_messages),
    // The first templates end a turn after each message, though they open none for the next.
    mend_prompt: Some(|prompt| prompt.replace("<turn|>\n<|tool_call>", CALL.open)),
    ..PLAIN
};

async fn read(text: &mut Cursor) -> Option<()> {
    text.expect("call:").await?;
    let name = text.before(&["{"]).await?;
    Notation::Marked(QUOTE).call(&name, text).await
}

/// The template puts a message's text after its calls' results and ends the turn there, leaving no
/// turn to answer in. So the text gets a message of its own, where the model wrote it.
fn adapt_messages(messages: &mut Vec<Message>) {
    recast_stray_results(messages);
    for mut message in std::mem::take(messages) {
        if !message.tool_calls.is_empty() {
            let mut talk = Message::new(message.role, message.text());
            message.parts.clear();
            if !talk.text().trim().is_empty() {
                talk.reasoning = message.reasoning.take();
                messages.push(talk);
            }
        }
        messages.push(message);
    }
}
