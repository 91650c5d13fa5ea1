//! Chat formats: how a conversation becomes a prompt.

mod deepseek;
mod glm;
mod images;
mod jinja;
mod kimi;
mod messages;
mod mutable;
mod probe;

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use coli_image::Image;

use crate::conversation::Conversation;
use crate::folder::Folder;
use crate::length::TooLong;
use crate::syntax::{self, Channel, Delimiters, Syntax};
use crate::vocabulary::{Source, Vocabulary};
use probe::Probe;

/// A conversation as tokens, ready for the assistant to answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// The tokens hold one placeholder for each of these, all before the assistant's turn.
    pub images: Vec<Image>,
    /// Where the assistant's turn begins, before any think marker. The next turn's prompt shares
    /// the tokens up to here even if the format drops reasoning, so it is the place for a snapshot.
    pub assistant_start: usize,
    /// The channel that the reply starts in.
    pub(super) channel: Channel,
}

pub(super) struct Format {
    renderer: Renderer,
    pub syntax: &'static Syntax,
    /// The token with which a chat template ends the assistant's turn.
    pub end_of_turn: Option<u32>,
}

enum Renderer {
    Jinja(Box<jinja::Template>),
    Glm,
    Kimi,
    DeepSeek(deepseek::Encoder),
    /// No conversation can be rendered, for this reason. Raw prompts still work.
    Unavailable(String),
}

impl Format {
    /// Chooses the folder's own template, or else the family's built-in format, and tells
    /// `vocabulary` of the role markers that are not among its tokens.
    pub fn open(folder: &Folder, vocabulary: &mut Vocabulary) -> Result<Self> {
        let path = folder.path.display();
        let unavailable = |reason: String| {
            let remedy = match folder.path.is_file() {
                true => "use an upload that has a template",
                false => "put a chat_template.jinja in that folder",
            };
            Renderer::Unavailable(format!(
                "{reason}; continue plain text with `coli run --raw` or /v1/completions, or {remedy}"
            ))
        };
        let (mut renderer, syntax) = match (folder.model_type(), jinja::Sources::find(folder)?) {
            ("kimi_k3", _) => (Renderer::Kimi, &syntax::kimi::SYNTAX),
            (_, Some(sources)) => {
                let renderer = match jinja::Template::new(&sources, folder) {
                    Ok(template) => Renderer::Jinja(Box::new(template)),
                    Err(error) => unavailable(format!(
                        "the chat template in {path} is not valid Jinja ({error})"
                    )),
                };
                (renderer, Syntax::of_template(&sources.for_tools))
            }
            ("glm_moe_dsa", None) => (Renderer::Glm, &syntax::glm::SYNTAX),
            (family, None) if family.starts_with("deepseek_v4") => {
                vocabulary.set_plain_role_markers(&syntax::dsml::RESULT_TAGS.map(String::from))?;
                let encoder = deepseek::Encoder::open(folder)?;
                let syntax = encoder.syntax();
                (Renderer::DeepSeek(encoder), syntax)
            }
            (_, None) => {
                let reason = format!("the model in {path} has no chat template");
                (unavailable(reason), &syntax::PLAIN)
            }
        };
        let mut end_of_turn = None;
        if let Renderer::Jinja(template) = &mut renderer {
            probe::fit_messages(template, vocabulary, syntax);
            let probe = Probe { template, vocabulary, syntax };
            let (mut markers, instructions) =
                (probe.plain_role_markers(), probe.call_instructions());
            end_of_turn = probe.end_of_turn();
            markers.extend(syntax.plain_markers.iter().map(|&marker| marker.to_owned()));
            template.call_instructions = instructions;
            vocabulary.set_plain_role_markers(&markers)?;
        }
        Ok(Self { renderer, syntax, end_of_turn })
    }

    pub fn render(
        &self,
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        context: usize,
    ) -> Result<Prompt> {
        refuse_vast(conversation, vocabulary, context)?;
        ensure!(
            matches!(self.renderer, Renderer::Jinja(_) | Renderer::Unavailable(_))
                || conversation.images().is_empty(),
            "this model's chat format has no place for images; send the request without them"
        );
        let mut conversation = match vocabulary.marker("</think>") {
            Some(_) => conversation.with_reasoning_lifted(),
            None => Cow::Borrowed(conversation),
        };
        if conversation.described_tools > 0 {
            conversation.to_mut().drop_described_tools();
        }
        let conversation = &*conversation;
        let text = match &self.renderer {
            Renderer::Jinja(template) => template.render(conversation, vocabulary, self.syntax)?,
            Renderer::Glm => glm::render(conversation, vocabulary),
            Renderer::DeepSeek(encoder) => encoder.render(conversation, vocabulary)?,
            Renderer::Kimi => return kimi::render(conversation, vocabulary, context),
            Renderer::Unavailable(reason) => bail!("{reason}"),
        };
        encode(text, conversation, vocabulary, self.syntax, context)
    }
}

/// Refuses a conversation whose texts alone are far past `context`, before a template copies them
/// and its calls' arguments are parsed.
fn refuse_vast(conversation: &Conversation, vocabulary: &Vocabulary, context: usize) -> Result<()> {
    let tools = conversation.offered_tools().iter().map(|tool| tool.function().to_string());
    let tools: Vec<_> = tools.collect();
    let mut texts = conversation.texts();
    texts.extend(tools.iter().map(String::as_str));
    let total = texts.iter().map(|text| text.len()).sum();
    let (mut tokens, mut done) = (Vec::new(), 0);
    for text in texts {
        // A token has at least one byte, so what is left may be too short to matter.
        if tokens.len() + (total - done) <= TooLong::limit(context) {
            break;
        }
        TooLong::check(tokens.len(), done, total, context)?;
        vocabulary.encode(text, Source::Raw, context, &mut tokens)?;
        done += text.len();
    }
    Ok(())
}

/// Encodes a rendered prompt, reading from its end whether the reply starts inside reasoning.
fn encode(
    mut text: String,
    conversation: &Conversation,
    vocabulary: &Vocabulary,
    syntax: &Syntax,
    context: usize,
) -> Result<Prompt> {
    let mut channel = syntax.start;
    let Delimiters { open, close } = syntax.reasoning;
    let (open, end) = (open.trim_end(), text.trim_end());
    let unclosed = end.strip_suffix(close).map_or(end, str::trim_end);
    let before = unclosed.strip_suffix(open).unwrap_or(unclosed);
    // Where a reply is several messages, each message ends as reasoning does.
    let has_marks = before.len() < end.len() && channel != Channel::Framing;
    let turn_start = if has_marks { before.len() } else { text.len() };
    if text[turn_start..].trim_end() == open {
        if syntax.thinks(conversation) {
            channel = Channel::Reasoning;
        } else {
            // Some templates have no switch for this. Those that break the line also do so after it.
            let breaks_line = text.ends_with('\n') && !text.ends_with(syntax.reasoning.open);
            text.extend(if breaks_line { ["\n", close, "\n\n"] } else { ["", close, ""] });
        }
    }
    if let Some(reasoning) = conversation.opening_reasoning() {
        if channel != Channel::Reasoning {
            text.extend([syntax.lead, syntax.reasoning.open]);
        }
        text.push_str(&vocabulary.quote(reasoning));
        channel = Channel::Reasoning;
    } else if !conversation.opening().is_empty() {
        text.extend([syntax.lead, syntax.content.open]);
        text.push_str(&vocabulary.quote(&conversation.opening()));
        channel = Channel::Content;
    }
    let (mut tokens, mut turn) = (Vec::new(), Vec::new());
    vocabulary.encode(&text, Source::Quoted, context, &mut tokens)?;
    vocabulary.encode(&text[turn_start..], Source::Quoted, context, &mut turn)?;
    let assistant_start = tokens.len().saturating_sub(turn.len());
    Ok(Prompt { tokens, images: conversation.images(), assistant_start, channel })
}
