//! An engine step under way, and the tasks in it.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::Span;

use crate::{Engine, Entry, Output, Step};

/// The part of one task's tokens that a step computes, without the draft after them.
pub struct Leg {
    pub task: u64,
    pub tokens: Range<usize>,
}

pub struct Flight<'e> {
    pub legs: Vec<Leg>,
    /// An error stays here until the flight lands, so that failure has one path.
    step: Result<Step<'e>>,
    layers: usize,
    layers_done: usize,
    /// A step serves many requests but can be traced under only one.
    span: Span,
    work: Duration,
    pub last_advanced: Instant,
}

impl<'e> Flight<'e> {
    pub fn start(engine: &'e Engine, boarded: Vec<(Leg, Result<Entry>)>, span: Span) -> Self {
        let started = Instant::now();
        let (legs, entries): (_, Vec<_>) = boarded.into_iter().unzip();
        let step = span.in_scope(|| engine.start(entries.into_iter().collect::<Result<_>>()?));
        let (layers, work) = (engine.layers(), started.elapsed());
        Self { legs, step, layers, layers_done: 0, span, work, last_advanced: started }
    }

    /// Runs one layer, and returns how long it took.
    pub fn advance(&mut self) -> Duration {
        let started = Instant::now();
        if let Ok(step) = &mut self.step
            && let Err(error) = self.span.in_scope(|| step.advance())
        {
            self.step = Err(error);
        }
        self.layers_done += 1;
        self.last_advanced = Instant::now();
        let time = self.last_advanced - started;
        self.work += time;
        time
    }

    pub fn has_arrived(&self) -> bool {
        self.step.is_err() || self.layers_done >= self.layers
    }

    /// Lets go of the request's span, which should not stay open for a step that is paused.
    pub fn pause(&mut self) {
        self.span = Span::none();
    }

    pub fn tokens(&self) -> usize {
        self.legs.iter().map(|leg| leg.tokens.len()).sum()
    }

    /// A leg's position as if its tokens were computed one after another.
    pub fn progress(&self, leg: &Leg) -> usize {
        leg.tokens.start + leg.tokens.len() * self.layers_done / self.layers
    }

    /// The legs, their outputs, and the time that the whole step took.
    pub fn land(self) -> (Vec<Leg>, Result<Vec<Output>>, Duration) {
        let started = Instant::now();
        let outputs = self.span.in_scope(|| self.step.and_then(Step::finish));
        (self.legs, outputs, self.work + started.elapsed())
    }
}
