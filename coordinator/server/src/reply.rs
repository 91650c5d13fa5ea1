//! Tokens from the scheduler, turned into what every protocol reports.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anyhow::Result;
use coli_engine::scheduler::{Event, Finish, Generation, Scheduler};
use coli_engine::{Engine, RouteCounts};
use coli_host::progress::Progress;
use coli_text::sampling::Choice;
use coli_text::{ReplyEvent, ReplyParser, TextModel};

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Natural,
    StopString(String),
    ToolCalls,
    Length,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub bytes: Vec<u8>,
    pub value: f32,
}

/// A generated token and its likeliest alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

/// A piece of one choice. A plain reply is its pieces appended, so it equals the streamed one.
#[derive(Debug, Default)]
pub struct Update {
    pub events: Vec<ReplyEvent>,
    pub logprobs: Vec<Scored>,
    pub ending: Option<Ending>,
}

impl Update {
    pub fn append(&mut self, next: Self) {
        for event in next.events {
            match (self.events.last_mut(), event) {
                (Some(ReplyEvent::Content(text)), ReplyEvent::Content(more))
                | (Some(ReplyEvent::Reasoning(text)), ReplyEvent::Reasoning(more)) => {
                    *text += &more
                }
                (_, event) => self.events.push(event),
            }
        }
        self.logprobs.extend(next.logprobs);
        self.ending = next.ending;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt: usize,
    /// The part of `prompt` that was not computed.
    pub cached: usize,
    pub generated: usize,
    /// The share of routed experts that a lossy shortcut replaced or dropped, if one is on.
    pub experts_changed: Option<f64>,
}

/// One choice being generated.
pub struct Reply {
    generation: Generation,
    parser: ReplyParser,
    /// Usage counts a prompt once, however many choices it has.
    first_of_prompt: bool,
    /// What the operator sees of a long prompt, and the tokens done.
    prefill: Option<(Progress, usize)>,
    called_tools: bool,
}

impl Reply {
    pub fn new(generation: Generation, parser: ReplyParser, first_of_prompt: bool) -> Self {
        Self { generation, parser, first_of_prompt, prefill: None, called_tools: false }
    }

    fn poll(
        &mut self,
        context: &mut Context<'_>,
        text: &TextModel,
        usage: &mut Usage,
    ) -> Poll<Result<Update>> {
        loop {
            let update = match ready!(self.generation.poll_event(context)).transpose()? {
                Some(Event::Prefill { done, total }) => {
                    let (progress, before) = self.prefill.get_or_insert_with(|| {
                        usage.cached += if self.first_of_prompt { done } else { 0 };
                        (Progress::items("prefill", (total - done) as u64), done)
                    });
                    // A preempted job may start over.
                    progress.add(done.saturating_sub(*before) as u64);
                    *before = done.max(*before);
                    continue;
                }
                Some(Event::Token(choice)) => {
                    self.prefill = None;
                    usage.generated += 1;
                    self.read(choice, text)
                }
                Some(Event::Finished(turn)) => self.end(Update::default(), turn.finish),
                None => self.end(Update::default(), Finish::Stop),
            };
            if !update.events.is_empty() || !update.logprobs.is_empty() || update.ending.is_some() {
                return Poll::Ready(Ok(update));
            }
        }
    }

    fn read(&mut self, Choice { token, logprobs }: Choice, text: &TextModel) -> Update {
        let entry = |(token, value)| Logprob { bytes: text.token_bytes(token), value };
        let scored =
            logprobs.filter(|_| !text.stop_ids().contains(&token)).map(|logprobs| Scored {
                chosen: entry((token, logprobs.chosen)),
                top: logprobs.top.into_iter().map(entry).collect(),
            });
        let events = self.parser.push(token);
        self.note_calls(&events);
        let update = Update { events, logprobs: scored.into_iter().collect(), ending: None };
        if !self.parser.stopped() {
            return update;
        }
        self.generation.stop();
        self.end(update, Finish::Stop)
    }

    fn end(&mut self, mut update: Update, finish: Finish) -> Update {
        update.events.extend(self.parser.finish());
        self.note_calls(&update.events);
        update.ending = Some(match self.parser.stop_string() {
            _ if finish == Finish::Length && !self.parser.stopped() => Ending::Length,
            _ if self.called_tools => Ending::ToolCalls,
            Some(stop) => Ending::StopString(stop.to_owned()),
            None => Ending::Natural,
        });
        update
    }

    fn note_calls(&mut self, events: &[ReplyEvent]) {
        self.called_tools |= events.iter().any(|e| matches!(e, ReplyEvent::ToolCall { .. }));
    }
}

/// The choices of one request. Dropping them cancels what is still being generated.
pub struct Replies {
    /// `None` once a choice has ended.
    replies: Vec<Option<Reply>>,
    text: Arc<TextModel>,
    engine: Arc<Engine>,
    routes_before: RouteCounts,
    /// The choice to look at first, so that they take turns.
    next: usize,
    usage: Usage,
}

impl Replies {
    /// `routes_before` is the engine's count from before the jobs were submitted.
    pub fn new(
        replies: Vec<Reply>,
        prompt: usize,
        scheduler: &Scheduler,
        routes_before: RouteCounts,
    ) -> Self {
        Self {
            replies: replies.into_iter().map(Some).collect(),
            text: scheduler.text().clone(),
            engine: scheduler.engine().clone(),
            routes_before,
            next: 0,
            usage: Usage { prompt, ..Usage::default() },
        }
    }

    pub fn usage(&self) -> Usage {
        let routes = self.engine.route_counts().since(self.routes_before);
        Usage { experts_changed: routes.share_changed(), ..self.usage }
    }

    pub fn choices(&self) -> usize {
        self.replies.len()
    }

    /// The next update and the index of its choice; `None` once all have ended. Nothing is lost
    /// if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        std::future::poll_fn(|context| self.poll(context)).await
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<(usize, Update)>>> {
        for index in (self.next..self.replies.len()).chain(0..self.next) {
            let Some(reply) = &mut self.replies[index] else { continue };
            if let Poll::Ready(update) = reply.poll(context, &self.text, &mut self.usage)? {
                self.replies[index].take_if(|_| update.ending.is_some());
                self.next = index + 1;
                return Poll::Ready(Ok(Some((index, update))));
            }
        }
        if self.replies.iter().all(Option::is_none) { Poll::Ready(Ok(None)) } else { Poll::Pending }
    }
}
