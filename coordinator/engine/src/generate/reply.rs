//! Turns the scheduler's tokens into text, tool calls and a reason for ending.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Result;
use coli_host::progress::Progress;
use coli_text::sampling::Choice;
use coli_text::{ReplyEvent, ReplyParser, TextModel};

use super::update::{End, FinishReason, PromptToken, TokenLogprobs, Update, Usage};
use crate::scheduler::{Event, Finish, Generation, Rejected, Scheduler, Turn};
use crate::{Engine, Images, RouteCounts};

/// A reply as far as it has come, with what is needed to go on with it.
pub struct PartialReply {
    /// The prompt, then what has been generated.
    pub(super) tokens: Vec<u32>,
    pub(super) images: Images,
    /// How many of the tokens come before the assistant's turn.
    pub(super) turn_start: usize,
    pub(super) parser: ReplyParser,
}

/// How a request's tokens are read.
pub(super) struct Reading {
    pub stop_tokens: Vec<u32>,
    pub hide_reasoning: bool,
    pub resumable: bool,
    /// Whether a stop token has log-probabilities too. Those who score a prompt count on one entry
    /// after it.
    pub scores_stops: bool,
}

/// One choice of a request.
struct Reply {
    generation: Generation,
    partial: PartialReply,
    /// Usage counts a prompt once, under the first of its choices.
    first_of_prompt: bool,
    prefill: Option<PrefillProgress>,
    called_tools: bool,
    generated: usize,
    /// How many tokens had been generated when reasoning last came.
    reasoned: usize,
    /// Whether the request's own stops have ended the reply, which the scheduler has yet to confirm.
    stopped: bool,
    ended: Option<FinishReason>,
}

/// What the operator sees of a long prompt.
struct PrefillProgress {
    bar: Progress,
    done: usize,
}

impl Reply {
    fn show_prefill(
        &mut self,
        done: usize,
        total: usize,
        left: Option<Duration>,
        usage: &mut Usage,
    ) {
        let shown = self.prefill.get_or_insert_with(|| {
            // The first report comes before any work, so it says what the cache supplied.
            usage.cached += if self.first_of_prompt { done } else { 0 };
            PrefillProgress { bar: Progress::items("prefill", (total - done) as u64), done }
        });
        left.inspect(|&left| shown.bar.set_left(left));
        // A preempted job may start over.
        shown.bar.add(done.saturating_sub(shown.done) as u64);
        shown.done = done.max(shown.done);
    }

    fn push(&mut self, choice: Choice, reading: &Reading, text: &TextModel) -> Update {
        let Choice { token, logprobs } = choice;
        self.prefill = None;
        self.generated += 1;
        if reading.resumable {
            self.partial.tokens.push(token);
        }
        let is_stop = reading.stop_tokens.contains(&token);
        let events = if is_stop { Vec::new() } else { self.partial.parser.push(token) };
        self.stopped = is_stop || self.partial.parser.stopped();
        if self.stopped {
            self.generation.stop();
        }
        let ends = is_stop || text.stop_ids().contains(&token);
        let logprobs = logprobs.filter(|_| reading.scores_stops || !ends);
        let logprobs = logprobs.map(|logprobs| TokenLogprobs::new(token, logprobs));
        let events = self.screen(events, reading);
        Update {
            events,
            tokens: vec![token],
            logprobs: logprobs.into_iter().collect(),
            ..Update::default()
        }
    }

    fn finish(&mut self, turn: Turn, reading: &Reading) -> Update {
        self.prefill = None;
        let events = match (turn.finish == Finish::Stop || self.stopped, reading.resumable) {
            (true, _) => self.partial.parser.finish(),
            (false, false) => self.partial.parser.cut_short(),
            (false, true) => Vec::new(),
        };
        let events = self.screen(events, reading);
        let parser = &self.partial.parser;
        let stopped = self.stopped || parser.stopped();
        let reason = match turn.finish {
            Finish::Length if !stopped => FinishReason::Length,
            Finish::Cancelled if !stopped => FinishReason::Cancelled,
            _ if self.called_tools => FinishReason::ToolCalls,
            _ => match parser.stop_string() {
                Some(stop) => FinishReason::StopString(stop.to_owned()),
                None => FinishReason::Stop,
            },
        };
        self.ended = Some(reason.clone());
        Update { events, end: Some(End { reason, turn: Box::new(turn) }), ..Update::default() }
    }

    /// Notes any reasoning and tool calls, and drops what the request does not want to see.
    fn screen(&mut self, mut events: Vec<ReplyEvent>, reading: &Reading) -> Vec<ReplyEvent> {
        self.called_tools |= events.iter().any(|e| matches!(e, ReplyEvent::CallStart { .. }));
        if events.iter().any(|e| matches!(e, ReplyEvent::Reasoning(_))) {
            self.reasoned = self.generated;
        }
        events.retain(|e| !(reading.hide_reasoning && matches!(e, ReplyEvent::Reasoning(_))));
        events
    }
}

/// The choices of one request. Dropping them cancels what is still being generated.
///
/// Each update comes with the index of its choice. Nothing may be read after an error.
pub struct Replies {
    replies: Vec<Reply>,
    reading: Reading,
    text: Arc<TextModel>,
    engine: Arc<Engine>,
    routes_before: RouteCounts,
    /// The choice to look at first, so that they take turns.
    next: usize,
    usage: Usage,
    pub(super) grammar_bytes: usize,
}

impl Replies {
    pub(super) fn new(scheduler: &Scheduler, reading: Reading) -> Self {
        Self {
            replies: Vec::new(),
            reading,
            text: scheduler.text().clone(),
            engine: scheduler.engine().clone(),
            routes_before: scheduler.engine().route_counts(),
            next: 0,
            usage: Usage { lossy_past: scheduler.engine().lossy_past(), ..Usage::default() },
            grammar_bytes: 0,
        }
    }

    /// An estimate of the memory that the choices' grammar holds until they end.
    pub fn grammar_bytes(&self) -> usize {
        self.grammar_bytes
    }

    pub(super) fn push(
        &mut self,
        generation: Generation,
        mut partial: PartialReply,
        first_of_prompt: bool,
    ) {
        self.usage.prompt += if first_of_prompt { partial.tokens.len() } else { 0 };
        if !self.reading.resumable {
            (partial.tokens, partial.images) = Default::default();
        }
        self.replies.push(Reply {
            generation,
            partial,
            first_of_prompt,
            prefill: None,
            called_tools: false,
            generated: 0,
            reasoned: 0,
            stopped: false,
            ended: None,
        });
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub fn choices(&self) -> usize {
        self.replies.len()
    }

    pub fn usage(&self) -> Usage {
        let routes = self.engine.route_counts().since(self.routes_before);
        Usage {
            generated: self.replies.iter().map(|reply| reply.generated).sum(),
            reasoning: self.replies.iter().map(|reply| reply.reasoned).sum(),
            experts_changed: routes.share_changed(),
            ..self.usage
        }
    }

    /// A function that ends every choice from any thread, with [`FinishReason::Cancelled`].
    pub fn canceller(&self) -> impl FnOnce() + Send + 'static {
        let jobs: Vec<_> = self.replies.iter().map(|reply| reply.generation.canceller()).collect();
        move || jobs.iter().for_each(|job| job.cancel())
    }

    /// The first choice of a resumable request, if it was cut by its length or cancelled.
    pub fn into_partial(self) -> Option<Box<PartialReply>> {
        let reply = self.replies.into_iter().next().filter(|_| self.reading.resumable)?;
        let is_cut = matches!(reply.ended?, FinishReason::Length | FinishReason::Cancelled);
        is_cut.then(|| Box::new(reply.partial))
    }

    /// The next update of any choice, or `None` once all have ended. Nothing is lost if the
    /// future is dropped.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        std::future::poll_fn(|context| self.poll(context)).await
    }

    /// Completes once the last update of some choice waits to be read, and is woken by no other.
    pub async fn ending(&mut self) {
        std::future::poll_fn(|context| {
            let mut open = self.replies.iter_mut().filter(|reply| reply.ended.is_none());
            let is_ending = open.any(|reply| reply.generation.poll_closed(context));
            if is_ending { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// As [`Self::next`], for callers outside an async runtime. The choices come one after another.
    pub fn blocking_next(&mut self) -> Result<Option<(usize, Update)>> {
        while let Some(index) = self.replies.iter().position(|reply| reply.ended.is_none()) {
            let event = self.replies[index].generation.next();
            if let Some(update) = self.read(index, event)? {
                return Ok(Some((index, update)));
            }
        }
        Ok(None)
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<(usize, Update)>>> {
        for index in (self.next..self.replies.len()).chain(0..self.next) {
            while self.replies[index].ended.is_none()
                && let Poll::Ready(event) = self.replies[index].generation.poll_event(context)
            {
                if let Some(update) = self.read(index, event)? {
                    self.next = index + 1;
                    return Poll::Ready(Ok(Some((index, update))));
                }
            }
        }
        let all_ended = self.replies.iter().all(|reply| reply.ended.is_some());
        if all_ended { Poll::Ready(Ok(None)) } else { Poll::Pending }
    }

    fn read(&mut self, index: usize, event: Option<Result<Event>>) -> Result<Option<Update>> {
        let reply = &mut self.replies[index];
        Ok(match event.ok_or(Rejected::Stopped)?? {
            Event::Prefill { done, total, left } => {
                reply.show_prefill(done, total, left, &mut self.usage);
                None
            }
            Event::Prompt(Choice { token, logprobs }) => {
                let logprobs = logprobs.map(|logprobs| TokenLogprobs::new(token, logprobs));
                Some(Update { prompt: vec![PromptToken { token, logprobs }], ..Update::default() })
            }
            // This token was already on its way when a stop ended the reply.
            Event::Token(_) if reply.stopped => None,
            Event::Token(choice) => Some(reply.push(choice, &self.reading, &self.text)),
            Event::Finished(turn) => Some(reply.finish(turn, &self.reading)),
        })
    }
}
