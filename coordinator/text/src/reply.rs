//! The incremental reply parser: tokens in; reasoning, content and tool calls out.

use std::sync::Arc;

use crate::conversation::{Conversation, Tool};
use crate::formats::Prompt;
use crate::stop::StopStrings;
use crate::stream::{self, Cursor, Decoder};
use crate::syntax::{self, Call, Channel, Rule, Syntax};
use crate::vocabulary::Vocabulary;

#[derive(Clone, Debug, PartialEq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    /// A call begins. Nothing but its arguments comes before its end, which always comes.
    CallStart {
        name: String,
    },
    /// The next piece of the JSON text of the arguments.
    CallArguments(String),
    /// The arguments are a JSON object if the call is `whole`. Those of one that was cut short or
    /// is malformed are not JSON, so that no client runs half a command.
    CallEnd {
        whole: bool,
    },
}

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
    tools: Vec<Tool>,
    single_call: bool,
    stops: StopStrings,
    decoder: Decoder,
    channel: Channel,
    /// Text that may be the start of a delimiter, or all of the call so far.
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
            tools: Vec::new(),
            single_call: false,
            stops: StopStrings::new(stops),
            decoder: Decoder::new(),
            channel: Channel::Content,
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
        self.tools = conversation.offered_tools().to_vec();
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
        let mut events = Vec::new();
        if !self.stop_ids.contains(&token) {
            let text = self.decoder.push(token, &self.vocabulary);
            self.take(&text, &mut events);
        }
        events
    }

    /// Ends the reply and releases whatever was held back.
    pub fn finish(&mut self) -> Vec<ReplyEvent> {
        let mut events = Vec::new();
        let text = self.decoder.finish();
        self.take(&text, &mut events);
        let mut rest = std::mem::take(&mut self.undecided);
        if self.stopped() || (self.channel != Channel::Call && stream::has_marker(&rest)) {
            rest.clear();
        }
        self.end_stretch(&rest, None, &mut events);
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
            self.end_stretch(&stretch[..at], Some(closer), events);
            if !self.stopped() {
                self.spaces.clear();
                (self.channel, self.opener, self.after_delimiter) = (next, delimiter, true);
            }
        }
        if self.channel != Channel::Call && !self.stopped() {
            let delimiters = self.exits().map(|exit| &*exit.delimiter);
            let decided = stream::undecided_from(&self.undecided, delimiters);
            let text: String = self.undecided.drain(..decided).collect();
            self.show(&stream::visible(&text, &self.vocabulary), events);
        }
    }

    /// Takes the last text of the current channel, and the delimiter that closed it, if one did.
    fn end_stretch(&mut self, text: &str, closer: Option<&str>, events: &mut Vec<ReplyEvent>) {
        let mut shown = stream::visible(text, &self.vocabulary);
        if self.channel == Channel::Call {
            self.channel = Channel::Content;
            shown = self.read_calls(text, closer.is_some(), events).unwrap_or_else(|| {
                // What is not a call after all is shown as the model wrote it.
                let whole = [&self.opener, text, closer.unwrap_or_default()].concat();
                stream::visible(&whole, &self.vocabulary)
            });
        }
        if !self.stopped() {
            self.show(&shown, events);
            let held = self.stops.flush();
            self.emit(&held, events);
        }
    }

    /// Emits the calls in `text` and returns the text after them.
    fn read_calls(
        &mut self,
        text: &str,
        closed: bool,
        events: &mut Vec<ReplyEvent>,
    ) -> Option<String> {
        if closed && text.trim().is_empty() {
            return Some(String::new());
        }
        let mut cursor = Cursor::new(text, &self.vocabulary);
        let mut calls = (self.syntax.calls.as_ref()?.parse)(&mut cursor, &self.tools)?;
        // A call that was cut off may have half a name.
        let whole = |call: &Call| closed || self.tools.iter().any(|tool| tool.name() == call.name);
        if calls.is_empty() || !calls.iter().all(whole) {
            return None;
        }
        if self.single_call {
            calls.truncate(1);
            self.calls_done = true;
        }
        for Call { name, arguments } in calls {
            events.push(ReplyEvent::CallStart { name });
            events.push(ReplyEvent::CallArguments(arguments));
            events.push(ReplyEvent::CallEnd { whole: true });
        }
        Some(cursor.rest().trim_end().to_owned())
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
