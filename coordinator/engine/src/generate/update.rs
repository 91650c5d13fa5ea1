//! What a reply reports as it grows, in terms that suit every API.

use coli_text::ReplyEvent;
use coli_text::sampling::Logprobs;

use crate::scheduler::Turn;

/// A piece of one choice. A whole reply is its pieces appended, so it equals the streamed one.
#[derive(Debug, Default)]
pub struct Update {
    /// The next tokens of the prompt, if the request asked for them. They come before the reply.
    pub prompt: Vec<PromptToken>,
    pub events: Vec<ReplyEvent>,
    /// The tokens generated since the last update, a stop token included.
    pub tokens: Vec<u32>,
    /// One entry for each of those if the request asked for them. A stop token has one only
    /// after a scored prompt.
    pub logprobs: Vec<TokenLogprobs>,
    /// Present in a choice's last update.
    pub end: Option<End>,
}

impl Update {
    pub fn append(&mut self, next: Self) {
        for event in next.events {
            match (self.events.last_mut(), event) {
                (Some(ReplyEvent::Content(text)), ReplyEvent::Content(more))
                | (Some(ReplyEvent::Reasoning(text)), ReplyEvent::Reasoning(more))
                | (Some(ReplyEvent::CallArguments(text)), ReplyEvent::CallArguments(more)) => {
                    *text += &more
                }
                (_, event) => self.events.push(event),
            }
        }
        self.prompt.extend(next.prompt);
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.end = next.end;
    }

    /// About how much memory a reply grows by when this is appended, spare capacity included.
    pub fn heap_bytes(&self) -> usize {
        let texts = self.events.iter().map(|event| match event {
            ReplyEvent::Content(text)
            | ReplyEvent::Reasoning(text)
            | ReplyEvent::CallArguments(text) => text.len(),
            ReplyEvent::CallStart { name } => name.len() + 3 * size_of::<ReplyEvent>(),
            ReplyEvent::CallEnd { .. } => 0,
        });
        let scored = self.prompt.iter().flat_map(|token| &token.logprobs).chain(&self.logprobs);
        let alternatives: usize = scored.map(|token| size_of_val(&*token.top)).sum();
        let appended =
            texts.sum::<usize>() + size_of_val(&*self.tokens) + size_of_val(&*self.logprobs);
        2 * (appended + size_of_val(&*self.prompt)) + alternatives
    }
}

#[derive(Debug)]
pub struct End {
    pub reason: FinishReason,
    /// The scheduler's counts and timings for this choice.
    pub turn: Box<Turn>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FinishReason {
    /// The model ended its turn.
    Stop,
    StopString(String),
    ToolCalls,
    /// `max_tokens` or the end of the context was reached.
    Length,
    /// The function from [`Replies::canceller`](super::Replies::canceller) was called.
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub token: u32,
    pub value: f32,
}

/// A token and its likeliest alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

impl TokenLogprobs {
    pub(super) fn new(token: u32, Logprobs { chosen, top }: Logprobs) -> Self {
        let entry = |(token, value)| Logprob { token, value };
        Self { chosen: entry((token, chosen)), top: top.into_iter().map(entry).collect() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PromptToken {
    pub token: u32,
    /// Absent for the first token, which nothing predicts.
    pub logprobs: Option<TokenLogprobs>,
}

/// The tokens of a request so far. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt: usize,
    /// The part of `prompt` that came from the prefix cache.
    pub cached: usize,
    pub generated: usize,
    /// The part of `generated` that came up to the end of the reasoning.
    pub reasoning: usize,
    /// The share of routed experts that a lossy shortcut replaced or dropped, if one is on.
    pub experts_changed: Option<f64>,
    /// The length past which these weights depart from the model, if the context is longer.
    pub lossy_past: Option<usize>,
}
