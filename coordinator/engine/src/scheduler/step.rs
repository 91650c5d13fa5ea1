//! An engine step under way.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::Span;

use super::policy::Batch;
use crate::{Engine, Entry, Output, Step};

pub struct RunningStep<'e> {
    pub batch: Batch,
    /// An error stays here until the step is finished, so that failure has one path.
    step: Result<Step<'e>>,
    layers: usize,
    layers_done: usize,
    /// A step serves many requests but can be traced under only one.
    span: Span,
    work: Duration,
    pub started: Instant,
}

pub struct FinishedStep {
    pub batch: Batch,
    /// An output for each of the batch's chunks.
    pub outputs: Result<Vec<Output>>,
    /// The time that it took, without the other steps that ran between its layers.
    pub work: Duration,
}

impl<'e> RunningStep<'e> {
    pub fn start(
        engine: &'e Engine,
        batch: Batch,
        entries: Result<Vec<Entry>>,
        span: Span,
    ) -> Self {
        let started = Instant::now();
        let step = span.in_scope(|| engine.start(entries?));
        Self {
            batch,
            step,
            layers: engine.layers(),
            layers_done: 0,
            span,
            work: started.elapsed(),
            started,
        }
    }

    /// Runs one layer, and returns how long it took.
    pub fn run_layer(&mut self) -> Duration {
        let started = Instant::now();
        if let Ok(step) = &mut self.step
            && let Err(error) = self.span.in_scope(|| step.advance())
        {
            self.step = Err(error);
        }
        self.layers_done += 1;
        let time = started.elapsed();
        self.work += time;
        time
    }

    pub fn is_done(&self) -> bool {
        self.step.is_err() || self.layers_done >= self.layers
    }

    /// Lets go of the request's span, which should not stay open for a step that is paused.
    pub fn close_span(&mut self) {
        self.span = Span::none();
    }

    pub fn share_done(&self) -> f64 {
        self.layers_done as f64 / self.layers as f64
    }

    /// As [`Step::visit_logits`], for the tokens of a chunk at these `positions`.
    pub fn visit_logits(
        &mut self,
        chunk: usize,
        positions: Range<usize>,
        mut visit: impl FnMut(&[f32]),
    ) {
        let (started, first) = (Instant::now(), self.batch.chunks[chunk].tokens.start);
        let tokens = positions.start - first..positions.end - first;
        if let Ok(step) = &mut self.step
            && let Err(error) = self.span.in_scope(|| step.visit_logits(chunk, tokens, &mut visit))
        {
            self.step = Err(error);
        }
        self.work += started.elapsed();
    }

    pub fn finish(self) -> FinishedStep {
        let started = Instant::now();
        let outputs = self.span.in_scope(|| self.step.and_then(Step::finish));
        FinishedStep { batch: self.batch, outputs, work: self.work + started.elapsed() }
    }
}
