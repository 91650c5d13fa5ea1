//! A job inside the scheduler: its tokens, its state and its line to the reader.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_text::sampling::Sampler;
use coli_text::{Constraint, TextModel};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Span, info_span};

use super::flight::Leg;
use super::status::Running;
use super::{Event, Finish, Job, Shared, Turn};
use crate::draft::{Leeway, Pacer, Speculator};
use crate::{Engine, Entry, Output, Sequence, Stats};

pub struct Task {
    pub id: u64,
    /// The prompt, then the reply. Prefill and decode alike compute the tokens past `done`.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The length at which the reply is cut off.
    pub limit: usize,
    /// The furthest point of the prompt whose state the next request can use.
    pub snapshot_at: usize,
    pub done: usize,
    /// The state of `done` tokens; absent while the task is queued or in a step.
    pub sequence: Option<Sequence>,
    /// The latest state up to `snapshot_at`. It outlives a step that fails or is dropped.
    pub snapshot: Option<Sequence>,
    /// Time spent computing since the state was last saved.
    pub unsaved_work: Duration,
    /// The running task whose prefix this queued one waits for.
    pub follows: Option<u64>,
    /// Present from the first admission on.
    speculator: Option<Speculator>,
    sampler: Sampler,
    constraint: Option<Constraint>,
    ignore_eos: bool,
    verdict: Arc<OnceLock<Finish>>,
    /// Absent once the job has ended. The task lives on while its step may still be of use.
    reader: Option<Reader>,
}

struct Reader {
    events: UnboundedSender<Result<Event>>,
    request: Span,
    phase: Span,
    submitted: Instant,
    admitted: Option<Instant>,
    work_before: Option<Stats>,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
    cached: usize,
    prefilled: usize,
}

impl Task {
    pub fn new(
        id: u64,
        job: Job,
        context: usize,
        events: UnboundedSender<Result<Event>>,
        verdict: Arc<OnceLock<Finish>>,
    ) -> Self {
        let prompt_len = job.prompt.len();
        let reader = Reader {
            events,
            request: Span::current(),
            phase: info_span!("queue", job = id),
            submitted: Instant::now(),
            admitted: None,
            work_before: None,
            first_token: None,
            last_token: None,
            cached: 0,
            prefilled: 0,
        };
        Self {
            id,
            sampler: Sampler::new(job.params, &job.prompt),
            tokens: job.prompt,
            prompt_len,
            limit: prompt_len.saturating_add(job.max_tokens).min(context),
            snapshot_at: job.turn_start.min(prompt_len - 1),
            done: 0,
            sequence: None,
            snapshot: None,
            unsaved_work: Duration::ZERO,
            follows: None,
            speculator: None,
            constraint: job.constraint,
            ignore_eos: job.ignore_eos,
            verdict,
            reader: Some(reader),
        }
    }

    pub fn is_live(&self) -> bool {
        self.reader.is_some()
    }

    /// How the reader wants the job to end, if it does.
    pub fn verdict(&self) -> Option<Finish> {
        self.verdict.get().copied().filter(|_| self.is_live())
    }

    /// How long the job has been waiting to start; zero once it has.
    pub fn waited(&self) -> Duration {
        let waiting = self.reader.as_ref().filter(|reader| reader.admitted.is_none());
        waiting.map_or(Duration::ZERO, |reader| reader.submitted.elapsed())
    }

    pub fn span(&self) -> Option<Span> {
        self.reader.as_ref().map(|reader| reader.phase.clone())
    }

    /// The tokens that a cached state may cover: the last must be computed, for its logits.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// How many tokens can be computed before a snapshot or a sample is due.
    pub fn demand(&self) -> usize {
        let stop = if self.done < self.snapshot_at { self.snapshot_at } else { self.tokens.len() };
        stop - self.done
    }

    pub fn admit(&mut self, sequence: Sequence, engine: &Engine) {
        let done = sequence.tokens().len();
        self.done = done;
        self.snapshot = (done > 0).then(|| sequence.clone());
        self.sequence = Some(sequence);
        // A preempted task may come back with another state than the one its drafter followed.
        let tally = self.speculator.take().map(|old| old.tally).unwrap_or_default();
        self.speculator.insert(Speculator::new(engine)).tally = tally;
        if let Some(reader) = self.reader.as_mut().filter(|reader| reader.admitted.is_none()) {
            reader.admitted = Some(Instant::now());
            reader.work_before = Some(engine.stats());
            reader.cached = done;
            let (job, tokens) = (self.id, self.prompt_len);
            reader.phase =
                info_span!(parent: &reader.request, "prefill", job, tokens, cached = done);
            self.report_prefill(done);
        }
    }

    pub fn report_prefill(&mut self, done: usize) {
        if let Some(reader) = self.reader.as_mut().filter(|reader| reader.first_token.is_none()) {
            reader.prefilled = done;
            reader.send(Ok(Event::Prefill { done, total: self.prompt_len }));
        }
    }

    /// Moves the sequence into an entry for the next `count` tokens and a draft of up to `spare`.
    pub fn board(
        &mut self,
        engine: &Engine,
        pacer: &mut Pacer,
        count: usize,
        spare: usize,
        alone: bool,
    ) -> Option<(Leg, Result<Entry>)> {
        let (speculator, sequence) = (self.speculator.as_mut()?, self.sequence.take()?);
        let leg = Leg { task: self.id, tokens: self.done..self.done + count };
        let room = spare.min(self.limit - self.tokens.len() - 1);
        let leeway = Leeway { end: leg.tokens.end, room, alone };
        Some((leg, speculator.entry(engine, pacer, sequence, &self.tokens, leeway)))
    }

    /// Takes the sequence back from a step, and samples for as long as the draft holds. Returns
    /// how the job ends, if it does. `time` is the step's, if it served this task alone.
    pub fn settle(
        &mut self,
        output: Output,
        pacer: &mut Pacer,
        time: Option<Duration>,
        text: &TextModel,
    ) -> Option<Result<Finish>> {
        let mut speculator = self.speculator.take()?;
        let mut outcome = None;
        let sequence = speculator.settle(pacer, output, time, |logits| {
            self.reader.as_ref()?;
            outcome = self.extend(logits, text).transpose();
            self.tokens.last().copied().filter(|_| outcome.is_none())
        });
        self.done = sequence.tokens().len();
        (self.sequence, self.speculator) = (Some(sequence), Some(speculator));
        outcome
    }

    /// Samples the next token from one row of logits, and says whether it ends the reply.
    fn extend(&mut self, logits: &[f32], text: &TextModel) -> Result<Option<Finish>> {
        let allowed = self.constraint.as_mut().map(Constraint::mask).transpose()?;
        let mask = allowed.as_ref().unwrap_or_else(|| text.valid_tokens());
        let choice = self.sampler.sample(logits, Some(mask))?;
        let stops = !self.ignore_eos && text.stop_ids().contains(&choice.token);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(choice.token)?;
        }
        self.tokens.push(choice.token);
        if let Some(reader) = &mut self.reader {
            reader.last_token = Some(Instant::now());
            if reader.first_token.is_none() {
                reader.first_token = reader.last_token;
                reader.prefilled = self.prompt_len;
                reader.phase = info_span!(parent: &reader.request, "decode", job = self.id);
            }
            reader.send(Ok(Event::Token(choice)));
        }
        let full = self.tokens.len() >= self.limit;
        Ok(stops.then_some(Finish::Stop).or(full.then_some(Finish::Length)))
    }

    /// Sends the job's last event. Later calls do nothing.
    pub fn end(&mut self, outcome: Result<Finish>, shared: &Shared) {
        let Some(reader) = self.reader.take() else { return };
        let now = Instant::now();
        let admitted = reader.admitted.unwrap_or(now);
        let first_token = reader.first_token.unwrap_or(now);
        let work = reader.work_before.map(|before| shared.engine.stats().since(&before));
        let tally = self.speculator.as_ref().map(|speculator| speculator.tally).unwrap_or_default();
        let turn = Turn {
            id: self.id,
            finish: *outcome.as_ref().unwrap_or(&Finish::Failed),
            prompt_tokens: self.prompt_len,
            cached_tokens: reader.cached,
            generated_tokens: self.tokens.len() - self.prompt_len,
            drafted_tokens: tally.drafted,
            accepted_tokens: tally.accepted,
            queue: admitted - reader.submitted,
            prefill: first_token - admitted,
            decode: reader.last_token.unwrap_or(now) - first_token,
            work: work.unwrap_or_default(),
        };
        // Before the event, so that a reader who acts on it finds the place free and counted.
        shared.open.fetch_sub(1, Ordering::Relaxed);
        shared.status.lock().totals.add(&turn);
        if let Some(hook) = &shared.config.on_turn {
            reader.request.in_scope(|| hook(&turn));
        }
        reader.send(outcome.map(|_| Event::Finished(turn)));
    }

    pub fn status(&self) -> Option<Running> {
        self.reader.as_ref().map(|reader| Running {
            id: self.id,
            prompt_tokens: self.prompt_len,
            prefilled_tokens: reader.prefilled,
            generated_tokens: self.tokens.len() - self.prompt_len,
        })
    }
}

impl Reader {
    fn send(&self, event: Result<Event>) {
        // A reader that has gone has also cancelled the job.
        let _ = self.events.send(event);
    }
}
