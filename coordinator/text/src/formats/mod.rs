//! Chat formats: how a conversation becomes a prompt.

mod deepseek;
mod glm;
mod jinja;
mod kimi;

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;

use super::Conversation;
use super::syntax::{self, Channel, Syntax};
use super::vocabulary::Vocabulary;

/// A conversation as tokens, ready for the assistant to answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Where the assistant's turn begins, before any think marker. The next turn's prompt shares
    /// the tokens up to here even if the format drops reasoning, so it is the place for a snapshot.
    pub assistant_start: usize,
    /// The channel that the reply starts in.
    pub(super) channel: Channel,
}

pub(super) enum Format {
    Jinja(Box<jinja::Template>),
    Glm,
    Kimi,
    DeepSeek(deepseek::Encoder),
    /// No conversation can be rendered, for this reason. Raw prompts still work.
    Unavailable(String),
}

impl Format {
    /// Chooses the folder's own template, or else the family's built-in format.
    pub fn open(
        folder: &Path,
        model_type: &str,
        settings: &Value,
    ) -> Result<(Self, &'static Syntax)> {
        if model_type == "kimi_k3" {
            return Ok((Self::Kimi, &syntax::kimi::SYNTAX));
        }
        Ok(match (jinja::find_source(folder, settings)?, model_type) {
            (Some(source), _) => {
                let syntax = Syntax::of_template(&source);
                let format = match jinja::Template::new(source, settings) {
                    Ok(template) => Self::Jinja(Box::new(template)),
                    Err(error) => Self::Unavailable(format!(
                        "the chat template in {} is not valid Jinja ({error})",
                        folder.display()
                    )),
                };
                (format, syntax)
            }
            (None, "glm_moe_dsa") => (Self::Glm, &syntax::glm::SYNTAX),
            (None, "deepseek_v4") => {
                (Self::DeepSeek(deepseek::Encoder::open(folder)?), &syntax::dsml::SYNTAX)
            }
            (None, _) => {
                let reason = format!("the model in {} has no chat template", folder.display());
                (Self::Unavailable(reason), &syntax::PLAIN)
            }
        })
    }

    pub fn render(
        &self,
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Result<Prompt> {
        let lifted = vocabulary.marker("</think>").map(|_| conversation.with_reasoning_lifted());
        let conversation = lifted.as_ref().unwrap_or(conversation);
        let text = match self {
            Self::Jinja(template) => template.render(conversation, vocabulary, syntax)?,
            Self::Glm => glm::render(conversation, vocabulary),
            Self::DeepSeek(encoder) => encoder.render(conversation, vocabulary)?,
            Self::Kimi => return kimi::render(conversation, vocabulary),
            Self::Unavailable(reason) => bail!(
                "{reason}; continue plain text with `coli run --raw` or /v1/completions, or put a \
                 chat_template.jinja in that folder"
            ),
        };
        encode(text, conversation, vocabulary, syntax)
    }
}

/// Encodes a rendered prompt, reading from its end whether the reply starts inside reasoning.
fn encode(
    mut text: String,
    conversation: &Conversation,
    vocabulary: &Vocabulary,
    syntax: &Syntax,
) -> Result<Prompt> {
    let mut channel = syntax.start;
    let turn_start = {
        let end = text.trim_end();
        let unclosed = end.strip_suffix("</think>").map_or(end, str::trim_end);
        let before = unclosed.strip_suffix("<think>").unwrap_or(unclosed);
        if before.len() < end.len() { before.len() } else { text.len() }
    };
    if text[turn_start..].trim_end() == "<think>" {
        if conversation.thinks() {
            channel = Channel::Reasoning;
        } else {
            // Some templates have no switch for this.
            text.push_str("</think>");
        }
    }
    if !conversation.opening().is_empty() {
        text.push_str(syntax.content.0);
        text.push_str(&vocabulary.quote(&conversation.opening()));
        channel = Channel::Content;
    }
    let tokens = vocabulary.encode_prompt(&text)?;
    let turn = vocabulary.encode_prompt(&text[turn_start..])?;
    Ok(Prompt { assistant_start: tokens.len().saturating_sub(turn.len()), tokens, channel })
}
