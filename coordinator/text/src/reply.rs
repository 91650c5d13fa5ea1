//! The incremental reply parser: tokens in; reasoning, content and tool calls out.

use std::sync::Arc;

use crate::conversation::{Conversation, Tool};
use crate::event::ReplyEvent;
use crate::formats::Prompt;
use crate::stop::StopStrings;
use crate::stream::{self, Decoder};
use crate::syntax::cursor::{CallReader, Ending, Leftover};
use crate::syntax::{self, Channel, Rule, Syntax};
use crate::vocabulary::Vocabulary;

/// A syntax's rule, with its delimiter as this vocabulary writes it.
struct Transition {
    from: Channel,
    delimiter: String,
    to: Channel,
}

/// Parses one reply. Plain and streamed replies both come from its events, so they are equal.
pub struct ReplyParser {
    vocabulary: Arc<Vocabulary>,
    stop_ids: Arc<[u32]>,
    syntax: &'static Syntax,
    transitions: Vec<Transition>,
    tools: Arc<[Tool]>,
    single_call: bool,
    stops: StopStrings,
    decoder: Decoder,
    channel: Channel,
    /// What reads the current channel, if that is `Call`.
    calls: Option<CallReader>,
    /// Text that may be the start of a delimiter.
    undecided: String,
    /// The delimiter that began the current channel.
    opener: String,
    /// Whitespace is layout next to a delimiter, so it is held until text follows it.
    spaces: String,
    after_delimiter: bool,
    /// A SentencePiece reply begins with a space that is no part of its text.
    drop_first_space: bool,
    /// The only call allowed has come.
    calls_done: bool,
}

impl ReplyParser {
    /// A parser for which everything is content.
    pub(super) fn raw(
        vocabulary: Arc<Vocabulary>,
        stop_ids: Arc<[u32]>,
        stops: Vec<String>,
    ) -> Self {
        Self {
            vocabulary,
            stop_ids,
            syntax: &syntax::PLAIN,
            transitions: Vec::new(),
            tools: Arc::default(),
            single_call: false,
            stops: StopStrings::new(stops),
            decoder: Decoder::new(),
            channel: Channel::Content,
            calls: None,
            undecided: String::new(),
            opener: String::new(),
            spaces: String::new(),
            after_delimiter: false,
            drop_first_space: false,
            calls_done: false,
        }
    }

    pub(super) fn with_syntax(
        mut self,
        syntax: &'static Syntax,
        conversation: &Conversation,
        prompt: &Prompt,
    ) -> Self {
        self.tools = conversation.offered_tools().into();
        let transitions = syntax.rules().filter_map(|Rule { from, delimiter, to }| {
            let delimiter = stream::delimiter(delimiter, &self.vocabulary);
            let applies = match (from, to) {
                (_, Channel::Call) => !self.tools.is_empty(),
                // A model without think markers may well be writing about them.
                (Channel::Content, _) => stream::has_marker(&delimiter),
                _ => true,
            };
            applies.then_some(Transition { from, delimiter, to })
        });
        let begins_with_layout = prompt.channel == Channel::Reasoning || !syntax.lead.is_empty();
        Self {
            syntax,
            transitions: transitions.collect(),
            single_call: conversation.single_call,
            channel: prompt.channel,
            after_delimiter: begins_with_layout && !conversation.continue_last,
            drop_first_space: self.vocabulary.prefixes_a_space() && !conversation.continue_last,
            ..self
        }
    }

    /// Takes the next token. A stop token adds nothing.
    pub fn push(&mut self, token: u32) -> Vec<ReplyEvent> {
        self.push_all(&[token])
    }

    /// Takes `tokens` as one stretch of text.
    pub(super) fn push_all(&mut self, tokens: &[u32]) -> Vec<ReplyEvent> {
        let spoken = tokens.iter().filter(|token| !self.stop_ids.contains(token));
        let text: String =
            spoken.map(|&token| self.decoder.push(token, &self.vocabulary)).collect();
        let mut events = Vec::new();
        self.take(&text, &mut events);
        events
    }

    /// Ends a reply that the model has ended, and releases whatever was held back.
    pub fn finish(&mut self) -> Vec<ReplyEvent> {
        self.end(Ending::Unclosed)
    }

    /// As [`Self::finish`], for a reply that would have gone on. An open call is not whole then.
    pub fn cut_short(&mut self) -> Vec<ReplyEvent> {
        self.end(Ending::Cut)
    }

    fn end(&mut self, ending: Ending) -> Vec<ReplyEvent> {
        let mut events = Vec::new();
        let text = self.decoder.finish();
        self.take(&text, &mut events);
        let mut rest = std::mem::take(&mut self.undecided);
        if self.stopped() || stream::has_marker(&rest) {
            rest.clear();
        }
        self.end_stretch(&rest, ending, "", &mut events);
        if self.channel == Channel::Content && !self.spaces.is_empty() {
            events.push(ReplyEvent::Content(std::mem::take(&mut self.spaces)));
        }
        events
    }

    /// Whether the reply is over: a stop string came, or the only call allowed.
    pub fn stopped(&self) -> bool {
        self.calls_done || self.stops.hit().is_some()
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stops.hit()
    }

    fn exits(&self) -> impl Iterator<Item = &Transition> {
        self.transitions.iter().filter(|transition| transition.from == self.channel)
    }

    fn take(&mut self, mut text: &str, events: &mut Vec<ReplyEvent>) {
        if !text.is_empty() && std::mem::take(&mut self.drop_first_space) {
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.undecided.push_str(text);
        while !self.stopped() {
            let found = self
                .exits()
                .filter_map(|exit| Some((stream::find(&self.undecided, &exit.delimiter)?, exit)));
            let Some((at, exit)) = found.min_by_key(|&(at, _)| at) else { break };
            let (delimiter, next) = (exit.delimiter.clone(), exit.to);
            let stretch: String = self.undecided.drain(..at + delimiter.len()).collect();
            let closer = if next == Channel::Call { "" } else { &delimiter };
            self.end_stretch(&stretch[..at], Ending::Closed, closer, events);
            if !self.stopped() {
                self.spaces.clear();
                (self.channel, self.opener, self.after_delimiter) = (next, delimiter, true);
            }
        }
        if !self.stopped() {
            let delimiters = self.exits().map(|exit| &*exit.delimiter);
            let decided = stream::undecided_from(&self.undecided, delimiters);
            let text: String = self.undecided.drain(..decided).collect();
            if self.channel == Channel::Call {
                self.read_calls(&text, None, events);
            } else {
                self.show(&stream::visible(&text, &self.vocabulary), events);
            }
        }
    }

    /// Takes the last text of the current channel, and the delimiter that belongs to its end.
    fn end_stretch(
        &mut self,
        text: &str,
        ending: Ending,
        closer: &str,
        events: &mut Vec<ReplyEvent>,
    ) {
        let mut shown = stream::visible(text, &self.vocabulary);
        if self.channel == Channel::Call && !self.stopped() {
            shown = match self.read_calls(text, Some(ending), events) {
                Some(Leftover::AfterCalls(rest)) => rest,
                // What is not a call after all is shown as the model wrote it.
                Some(Leftover::All(all)) if ending != Ending::Closed || !all.trim().is_empty() => {
                    stream::visible(&[&self.opener, &all, closer].concat(), &self.vocabulary)
                }
                _ => String::new(),
            };
            (self.channel, self.calls) = (Channel::Content, None);
        }
        if !self.stopped() {
            self.show(&shown, events);
            let held = self.stops.flush();
            self.emit(&held, events);
        }
    }

    /// Emits what `text` adds to the calls. What was no part of them comes with the `ending`.
    fn read_calls(
        &mut self,
        text: &str,
        ending: Option<Ending>,
        events: &mut Vec<ReplyEvent>,
    ) -> Option<Leftover> {
        let read = self.syntax.calls.as_ref()?.read;
        let begin = || CallReader::new(read, self.vocabulary.clone(), self.tools.clone());
        let (pieces, leftover) = self.calls.get_or_insert_with(begin).push(text, ending);
        for piece in pieces {
            if !self.calls_done {
                self.calls_done = self.single_call && matches!(piece, ReplyEvent::CallEnd { .. });
                events.push(piece);
            }
        }
        leftover
    }

    fn show(&mut self, mut text: &str, events: &mut Vec<ReplyEvent>) {
        if self.after_delimiter {
            text = text.trim_start();
            self.after_delimiter = text.is_empty();
        }
        match self.channel {
            Channel::Reasoning => self.emit(text, events),
            Channel::Content => {
                let passed = self.stops.push(text);
                self.emit(&passed, events);
            }
            Channel::Call | Channel::Framing => {}
        }
    }

    fn emit(&mut self, text: &str, events: &mut Vec<ReplyEvent>) {
        let reasoning = self.channel == Channel::Reasoning;
        let solid = if reasoning || !self.tools.is_empty() { text.trim_end() } else { text };
        if !solid.is_empty() {
            let text = std::mem::take(&mut self.spaces) + solid;
            events.push(if reasoning {
                ReplyEvent::Reasoning(text)
            } else {
                ReplyEvent::Content(text)
            });
        }
        self.spaces.push_str(&text[solid.len()..]);
    }
}
