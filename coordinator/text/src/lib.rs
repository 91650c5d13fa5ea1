//! Everything between text and token ids: tokenizers, chat formats, reply parsing, grammars and
//! sampling. It knows nothing of weights, the scheduler or HTTP.

mod constraint;
mod conversation;
mod event;
mod folder;
mod formats;
mod gguf_settings;
mod grammar;
mod length;
mod model_cards;
mod python_json;
mod reply;
pub mod sampling;
mod schema;
mod stop;
mod stream;
mod syntax;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use llguidance::ParserFactory;

use constraint::{CompiledGrammar, ReasoningBudget};
use folder::Folder;
use formats::Format;
use grammar::Source;
use sampling::{Params, TokenMask};
use syntax::Channel;
use vocabulary::{Piece, Vocabulary};

pub use constraint::{Constraint, Unenforceable};
pub use conversation::{
    Conversation, ConversationDraft, Effort, Message, Part, ResponseFormat, Role, Tool, ToolCall,
    ToolChoice,
};
pub use event::ReplyEvent;
pub use formats::Prompt;
pub use length::TooLong;
pub use reply::ReplyParser;

/// A model's text side: its vocabulary, chat format, stop tokens and recommended sampling.
pub struct TextModel {
    vocabulary: Arc<Vocabulary>,
    format: Format,
    stop_ids: Arc<[u32]>,
    valid_tokens: Arc<TokenMask>,
    sampling_defaults: Params,
    grammars: OnceLock<Result<ParserFactory>>,
}

impl TextModel {
    /// Opens the text side of a model's folder or of a GGUF.
    pub fn open(folder: &Path) -> Result<Self> {
        let folder = Folder::open(folder)?;
        let mut vocabulary = Vocabulary::open(&folder)?;
        let format = Format::open(&folder, &mut vocabulary)?;

        let mut stop_ids = folder.stated_stop_ids();
        stop_ids.extend(format.syntax.stops.iter().filter_map(|marker| vocabulary.marker(marker)));
        // A fine-tune's config often keeps the base model's stop token, so its template is asked.
        stop_ids.extend(format.end_of_turn);
        if stop_ids.is_empty() {
            // This is only a last resort, since in some families this token does not end a turn.
            let eos = folder.special_token("eos_token");
            stop_ids.extend(eos.and_then(|marker| vocabulary.marker(marker)));
        }
        // Some GGUFs of gpt-oss name the end of a message, after which its reply goes on.
        let within_reply = vocabulary.pieces(format.syntax.reasoning.close);
        let goes_on =
            |id| matches!(within_reply[..], [Piece::Marker { id: it, .. }, ..] if it == id);
        stop_ids.retain(|&id| id < vocabulary.size() && !goes_on(id));
        stop_ids.sort_unstable();
        stop_ids.dedup();

        let valid_tokens = (0..vocabulary.size()).filter(|&id| vocabulary.has_token(id)).collect();
        Ok(Self {
            valid_tokens: Arc::new(valid_tokens),
            vocabulary: Arc::new(vocabulary),
            format,
            stop_ids: stop_ids.into(),
            sampling_defaults: folder.recommended_sampling()?,
            grammars: OnceLock::new(),
        })
    }

    /// Encodes a raw prompt, in which a marker's spelling is the marker.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// Like [`encode`](Self::encode), but fails with [`TooLong`] far past `context` tokens.
    pub fn encode_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.vocabulary.encode_raw(text, context)
    }

    /// Like [`encode_within`](Self::encode_within), without the start token that a prompt may get.
    pub fn encode_unframed(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.vocabulary.encode(text, vocabulary::Source::Raw, context, &mut tokens)?;
        Ok(tokens)
    }

    /// The text of `tokens`, with markers spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.vocabulary.decode(tokens)
    }

    /// A token's bytes, which need not be whole characters.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.vocabulary.bytes(token)
    }

    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// The ids that have a token. A model's head is often padded beyond them.
    pub fn valid_tokens(&self) -> &TokenMask {
        &self.valid_tokens
    }

    pub fn sampling_defaults(&self) -> Params {
        self.sampling_defaults.clone()
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Prompt> {
        self.render_within(conversation, usize::MAX)
    }

    /// Like [`render`](Self::render), but fails with [`TooLong`] far past `context` tokens.
    pub fn render_within(&self, conversation: &Conversation, context: usize) -> Result<Prompt> {
        self.format.render(conversation, &self.vocabulary, context)
    }

    /// A parser for the reply to `prompt`. The `stops` apply to its content only.
    pub fn reply_parser(
        &self,
        conversation: &Conversation,
        prompt: &Prompt,
        stops: Vec<String>,
    ) -> ReplyParser {
        self.raw_parser(stops).with_syntax(self.format.syntax, conversation, prompt)
    }

    /// A parser for the continuation of a raw prompt, all of which is content.
    pub fn raw_parser(&self, stops: Vec<String>) -> ReplyParser {
        ReplyParser::raw(self.vocabulary.clone(), self.stop_ids.clone(), stops)
    }

    /// What enforces the conversation's response format, tool calls and limit on reasoning, if
    /// it has any of them.
    pub fn constraint(
        &self,
        conversation: &Conversation,
        prompt: &Prompt,
    ) -> Result<Option<Constraint>> {
        let (vocabulary, syntax) = (&self.vocabulary, self.format.syntax);
        let bound = conversation.must_call()
            || conversation.response_format != ResponseFormat::Text
            || (conversation.has_strict_tool() && syntax.calls.is_some());
        let is_optional =
            conversation.response_format == ResponseFormat::Text && !conversation.has_strict_tool();
        let compile = |loosely| {
            let write = || constraint::for_chat(conversation, prompt, syntax, vocabulary, loosely);
            self.compile(write)
        };
        // An agent's run must not end over a schema that it did not call strict.
        let can_loosen = conversation.offered_tools().iter().any(|tool| !tool.is_strict());
        let loosen = |error| if can_loosen { compile(true) } else { Err(error) };
        let mut grammar = bound.then(|| compile(false).or_else(loosen)).transpose()?;
        grammar.iter_mut().for_each(|grammar| grammar.is_optional = is_optional);
        // A model that was told not to reason may still open its reasoning by itself.
        let tokens =
            if syntax.thinks(conversation) { conversation.reasoning_budget } else { Some(0) };
        let opened = prompt.channel == Channel::Reasoning;
        let budget = tokens.map(|n| ReasoningBudget::new(n, syntax.reasoning, opened, vocabulary));
        Ok(self.constraint_of(grammar, budget.transpose()?.flatten()))
    }

    /// What holds the continuation of a raw prompt to `format`, unless that is plain text.
    pub fn raw_constraint(&self, format: &ResponseFormat) -> Result<Option<Constraint>> {
        let write = || constraint::for_completion(format, &self.vocabulary);
        let grammar = (*format != ResponseFormat::Text).then(|| self.compile(write)).transpose()?;
        Ok(self.constraint_of(grammar, None))
    }

    fn compile(&self, write: impl FnOnce() -> Result<Source> + Send) -> Result<CompiledGrammar> {
        let index = || constraint::index(&self.vocabulary, &self.stop_ids);
        let factory = self.grammars.get_or_init(index).as_ref().map_err(|e| anyhow!("{e:#}"))?;
        constraint::compile(factory, write)
    }

    fn constraint_of(
        &self,
        grammar: Option<CompiledGrammar>,
        budget: Option<ReasoningBudget>,
    ) -> Option<Constraint> {
        (grammar.is_some() || budget.is_some()).then(|| Constraint {
            grammar,
            budget,
            valid_tokens: self.valid_tokens.clone(),
            stop_ids: self.stop_ids.clone(),
        })
    }
}
