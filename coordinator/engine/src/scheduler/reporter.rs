//! Tells a job's reader what happens, and keeps the job's timings and trace spans.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_text::sampling::Choice;
use tracing::{Span, info_span};

use super::channel::EventSender;
use super::job::{Event, Finish, Turn};
use super::policy::Forecast;
use super::status::Running;
use crate::draft::Tally;
use crate::{Engine, Stats};

pub struct Reporter {
    pub events: EventSender,
    /// The span of the request that submitted the job.
    pub request_span: Span,
    /// The job's `queue`, `prefill` or `decode` span.
    pub phase_span: Span,
    pub progress: Running,
    pub submitted: Instant,
    forecast: Forecast,
    admission: Option<Admission>,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
}

struct Admission {
    at: Instant,
    cached_tokens: usize,
    work_before: Stats,
}

impl Reporter {
    pub fn new(id: u64, prompt_tokens: usize, events: EventSender) -> Self {
        Self {
            events,
            request_span: Span::current(),
            phase_span: info_span!("queue", job = id),
            progress: Running { id, prompt_tokens, prefilled_tokens: 0, generated_tokens: 0 },
            submitted: Instant::now(),
            forecast: Forecast::default(),
            admission: None,
            first_token: None,
            last_token: None,
        }
    }

    /// Notes that the job starts with `cached` tokens. Only the first time counts.
    pub fn admitted(&mut self, cached: usize, engine: &Engine) {
        if self.admission.is_some() {
            return;
        }
        let (at, work_before) = (Instant::now(), engine.stats());
        self.admission = Some(Admission { at, cached_tokens: cached, work_before });
        let Running { id: job, prompt_tokens: tokens, .. } = self.progress;
        self.phase_span = info_span!(parent: &self.request_span, "prefill", job, tokens, cached);
        self.prefilled(cached, None);
    }

    /// Notes that this `share` of the layers of the chunk of `tokens` has taken `time`.
    pub fn layer_done(&mut self, tokens: &Range<usize>, share: f64, time: Duration) {
        if share >= 1.0 {
            return self.forecast.chunk_done(tokens, time);
        }
        let left = self.forecast.left(tokens, share, time, self.progress.prompt_tokens);
        self.prefilled(tokens.start + (tokens.len() as f64 * share) as usize, Some(left));
    }

    fn prefilled(&mut self, done: usize, left: Option<Duration>) {
        if self.first_token.is_none() {
            self.progress.prefilled_tokens = done;
            self.events.send(Ok(Event::Prefill { done, total: self.progress.prompt_tokens, left }));
        }
    }

    pub fn token(&mut self, choice: Choice) {
        self.last_token = Some(Instant::now());
        if self.first_token.is_none() {
            self.first_token = self.last_token;
            self.progress.prefilled_tokens = self.progress.prompt_tokens;
            let job = self.progress.id;
            self.phase_span = info_span!(parent: &self.request_span, "decode", job);
        }
        self.progress.generated_tokens += 1;
        self.events.send(Ok(Event::Token(choice)));
    }

    /// The counts and timings of the job, if it ends now with `outcome`.
    pub fn turn(&self, outcome: &Result<Finish>, drafts: Tally, engine: &Engine) -> Turn {
        let (now, admission) = (Instant::now(), self.admission.as_ref());
        let admitted = admission.map_or(now, |admission| admission.at);
        let first_token = self.first_token.unwrap_or(now);
        let work = admission.map(|admission| engine.stats().since(&admission.work_before));
        Turn {
            id: self.progress.id,
            finish: *outcome.as_ref().unwrap_or(&Finish::Failed),
            prompt_tokens: self.progress.prompt_tokens,
            cached_tokens: admission.map_or(0, |admission| admission.cached_tokens),
            generated_tokens: self.progress.generated_tokens,
            drafted_tokens: drafts.drafted,
            accepted_tokens: drafts.accepted,
            queue: admitted - self.submitted,
            prefill: first_token - admitted,
            decode: self.last_token.unwrap_or(now) - first_token,
            work: work.unwrap_or_default(),
        }
    }
}
