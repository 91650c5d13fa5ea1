//! Where in a chat's prompt the next turn's prompt may depart from it.

use coli_text::{Conversation, ConversationDraft, Message, Prompt, Role, TextModel};

/// No format opens the assistant's turn with more tokens. A longer difference lies in the messages.
const LONGEST_OPENING: usize = 32;

/// How many tokens of `prompt` stay as they are once the reply has joined the conversation.
pub fn turn_start(text: &TextModel, conversation: &Conversation, prompt: &Prompt) -> usize {
    let rewritten = rewritten_tokens(text, conversation).filter(|&count| count <= LONGEST_OPENING);
    prompt.assistant_start.min(prompt.tokens.len().saturating_sub(rewritten.unwrap_or(0)))
}

/// How many tokens at the end of a prompt the format takes back, such as an empty block of
/// reasoning. A tiny conversation with the same settings shows that.
fn rewritten_tokens(text: &TextModel, conversation: &Conversation) -> Option<usize> {
    let render = |roles: &[Role]| {
        let draft = ConversationDraft {
            messages: roles.iter().map(|&role| Message::new(role, "a")).collect(),
            tools: conversation.tools.iter().take(1).cloned().collect(),
            thinking: conversation.thinking,
            effort: conversation.effort,
            template_variables: conversation.template_variables.clone(),
            ..ConversationDraft::default()
        };
        Some(text.render(&draft.check().ok()?).ok()?.tokens)
    };
    let (first, next) =
        (render(&[Role::User])?, render(&[Role::User, Role::Assistant, Role::User])?);
    Some(first.len() - first.iter().zip(&next).take_while(|(a, b)| a == b).count())
}
