//! One forward pass over a ragged batch, a layer at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use coli_device::{Batch, Segment, Sequence};
use coli_host::trace;
use coli_kernels::{Rows, vector};
use coli_models::{ForwardPass, Route, RouterLogits, Stage};
use coli_store::{ExpertCall, Pending};

use super::Engine;
use super::shortcuts::LayerShortcuts;
use super::stats::Phase;
use super::union::{self, Combine};

const ROUTES_PER_TASK: usize = 4;
/// Splitting fewer rows would read the dense weights twice for no gain.
const LEAST_ROWS_TO_SPLIT: usize = 8;
/// Layers get spans once in this many tokens of a sequence.
const TOKENS_PER_TRACED_STEP: usize = 32;

/// One sequence's part of a step.
pub struct Entry {
    pub sequence: Sequence,
    pub tokens: Vec<u32>,
    pub logits: Logits,
}

/// Which of an entry's tokens need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    None,
    Last,
    /// This many tokens at the end need them.
    Tail(usize),
    All,
}

pub struct Output {
    pub sequence: Sequence,
    /// There is a row for each token that asked for logits.
    pub logits: Rows,
    /// Every token's final state, while a drafter is loaded that needs them.
    pub states: Rows,
}

/// A step in progress. Dropping it cancels its calls and discards its sequences.
pub struct Step<'e> {
    engine: &'e Engine,
    stage: &'e Stage,
    rows: StepRows,
    /// Each entry's rows that need logits.
    wanted: Vec<Range<usize>>,
    micro_batches: Vec<MicroBatch>,
    next_layer: usize,
    _scratch: Scratch<'e>,
}

struct StepRows {
    tokens: Vec<u32>,
    positions: Vec<usize>,
    sequences: Vec<StepSequence>,
}

struct StepSequence {
    rows: Range<usize>,
    sequence: Sequence,
}

/// Consecutive rows that go through the layers together. With two, this machine works on one
/// while workers serve the other.
struct MicroBatch {
    rows: Range<usize>,
    pass: ForwardPass,
    waiting: Option<RunningExperts>,
}

struct RunningExperts {
    layer: usize,
    call: Box<dyn Pending>,
    combine: Combine,
}

/// Counts a step's tokens toward the scratch that the expert cache leaves room for.
struct Scratch<'e> {
    engine: &'e Engine,
    tokens: usize,
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        self.engine.running_tokens.fetch_sub(self.tokens, Ordering::Relaxed);
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl StepRows {
    /// The first sequence decides, since a step is traced under its first request.
    fn is_traced(&self) -> bool {
        let own = &self.positions[self.sequences[0].rows.clone()];
        own.iter().any(|position| position.is_multiple_of(TOKENS_PER_TRACED_STEP))
    }

    fn batch(&mut self, rows: &Range<usize>) -> Batch<'_> {
        let segments =
            self.sequences.iter_mut().filter_map(|StepSequence { rows: own, sequence }| {
                let shared = overlap(own, rows);
                (!shared.is_empty()).then(|| Segment {
                    rows: shared.start - rows.start..shared.end - rows.start,
                    sequence,
                })
            });
        Batch {
            tokens: &self.tokens[rows.clone()],
            positions: &self.positions[rows.clone()],
            segments: segments.collect(),
        }
    }
}

impl<'e> Step<'e> {
    pub(super) fn start(
        engine: &'e Engine,
        stage: &'e Stage,
        entries: Vec<Entry>,
        mut states: Rows,
    ) -> Result<Self> {
        let mut rows =
            StepRows { tokens: Vec::new(), positions: Vec::new(), sequences: Vec::new() };
        let (mut wanted, mut growth) = (Vec::new(), 0);
        ensure!(!entries.is_empty(), "a step needs at least one sequence");
        for Entry { mut sequence, tokens, logits } in entries {
            let positions = sequence.tokens().len()..sequence.tokens().len() + tokens.len();
            engine.check_tokens(&tokens, positions.end)?;
            let own = rows.tokens.len()..rows.tokens.len() + tokens.len();
            wanted.push(match logits {
                Logits::None => own.end..own.end,
                Logits::Last => own.end - 1..own.end,
                Logits::Tail(count) => own.end - count.min(own.len())..own.end,
                Logits::All => own.clone(),
            });
            growth += stage.state.bytes(positions.end).saturating_sub(sequence.bytes());
            growth += sequence.copy_on_write_bytes();
            sequence.begin_step(&tokens);
            rows.tokens.extend(tokens);
            rows.positions.extend(positions);
            rows.sequences.push(StepSequence { rows: own, sequence });
        }
        let count = rows.tokens.len();
        engine.make_room(growth, engine.running_tokens.fetch_add(count, Ordering::Relaxed) + count);
        let scratch = Scratch { engine, tokens: count };

        let split = if count >= LEAST_ROWS_TO_SPLIT
            && states.is_empty()
            && engine.experts.wants_micro_batches()
        {
            count / 2
        } else {
            count
        };
        let embed = |range: Range<usize>| {
            let (batch, states) = (rows.batch(&range), std::mem::take(&mut states));
            let embed = || stage.transformer.embed(&*engine.device, &batch, states);
            MicroBatch { pass: engine.timed(Phase::Dense, embed), rows: range, waiting: None }
        };
        let micro_batches = [0..split, split..count]
            .into_iter()
            .filter(|range| !range.is_empty())
            .map(embed)
            .collect();
        Ok(Self { engine, stage, rows, wanted, micro_batches, next_layer: 0, _scratch: scratch })
    }

    /// Runs the next layer, and tells whether any is left. After an error the step is useless.
    pub fn advance(&mut self) -> Result<bool> {
        let (engine, layer, alone) = (self.engine, self.next_layer, self.micro_batches.len() == 1);
        let (stage, layers) = (self.stage, self.stage.transformer.dimensions.layers);
        if layer < layers {
            let (number, tokens) = (stage.first_layer + layer, self.rows.tokens.len());
            let _span = self.rows.is_traced().then(|| trace::layer_span(number, tokens).entered());
            for micro_batch in &mut self.micro_batches {
                let mut batch = self.rows.batch(&micro_batch.rows);
                micro_batch.collect(engine, stage, &mut batch)?;
                micro_batch.submit(engine, stage, layer, &mut batch)?;
                if alone {
                    micro_batch.collect(engine, stage, &mut batch)?;
                }
            }
            self.next_layer += 1;
        }
        Ok(self.next_layer < layers)
    }

    /// Runs what is left, and returns the entries in their order.
    pub fn finish(mut self) -> Result<Vec<Output>> {
        while self.advance()? {}
        let (engine, stage) = (self.engine, self.stage);
        let (mut logits, mut states) = (Rows::default(), Rows::default());
        for mut micro_batch in self.micro_batches {
            let own = micro_batch.rows.clone();
            micro_batch.collect(engine, stage, &mut self.rows.batch(&own))?;
            let rows: Vec<_> = self
                .wanted
                .iter()
                .flat_map(|wanted| overlap(wanted, &own))
                .map(|row| row - own.start)
                .collect();
            if engine.blueprint.drafter().is_some() {
                states.append(stage.transformer.final_states(&*engine.device, &micro_batch.pass)?);
            }
            if !rows.is_empty() {
                logits.append(engine.timed(Phase::Head, || {
                    stage.transformer.logits(&*engine.device, &micro_batch.pass, &rows)
                })?);
            }
        }
        ensure!(
            vector::sum(logits.values()).is_finite(),
            "the model gave NaN or infinite logits, so some weights are damaged; download or convert it again"
        );
        let outputs = self.rows.sequences.into_iter().zip(self.wanted).rev().map(
            |(StepSequence { rows: own, mut sequence }, wanted)| {
                sequence.end_step();
                let states = states.take_last(own.len().min(states.len()));
                Output { sequence, logits: logits.take_last(wanted.len()), states }
            },
        );
        let mut outputs: Vec<_> = outputs.collect();
        outputs.reverse();
        Ok(outputs)
    }
}

impl MicroBatch {
    fn submit(
        &mut self,
        engine: &Engine,
        stage: &Stage,
        layer: usize,
        batch: &mut Batch,
    ) -> Result<()> {
        let (model, device, pass) = (&stage.transformer, &*engine.device, &mut self.pass);
        let number = (stage.first_layer + layer) as u32;
        let started =
            engine.timed(Phase::Dense, || model.start_layer(device, layer, pass, batch))?;
        let Some(logits) = started else { return Ok(()) };
        let shortcuts = engine.shortcuts_at(number, batch.tokens.len());
        let mut routes = engine.timed(Phase::Dense, || route(engine, &logits, batch, &shortcuts));
        engine.clocks.count_routes(shortcuts.prune(&mut routes));
        let experts = engine.blueprint.catalog.layer(number);
        let experts = experts.expect("a family declares the experts that it routes to");
        let form = experts.input_form(engine.blueprint.exact);
        let input = engine.timed(Phase::Dense, || model.expert_input(device, layer, pass, form))?;
        self.waiting = Some(engine.timed(Phase::Experts, || {
            let looks_ahead = layer + 1 < model.dimensions.layers && engine.experts.wants_hints();
            let next = looks_ahead.then(|| model.predict_routes(device, layer + 1, pass, batch));
            let hints = next.flatten().map_or_else(Vec::new, |logits| {
                // A prediction takes the same shortcuts, or it would fetch the experts that they avoid.
                let shortcuts = engine.shortcuts_at(number + 1, batch.tokens.len());
                let mut predicted = route(engine, &logits, batch, &shortcuts);
                shortcuts.prune(&mut predicted);
                union::hints(number + 1, &predicted)
            });
            let (groups, combine) = union::dispatch(&routes, experts.count);
            let call = ExpertCall { layer: number, input: Arc::new(input), groups, hints };
            engine.routing.record(&call);
            let call = Arc::clone(&engine.experts).submit(call)?;
            anyhow::Ok(RunningExperts { layer, call, combine })
        })?);
        engine.timed(Phase::Dense, || model.run_shared_experts(device, layer, pass, &routes));
        Ok(())
    }

    fn collect(&mut self, engine: &Engine, stage: &Stage, batch: &mut Batch) -> Result<()> {
        let Some(RunningExperts { layer, call, combine }) = self.waiting.take() else {
            return Ok(());
        };
        let routed = engine.timed(Phase::Experts, || {
            call.collect().map(|outputs| combine.weighted_sums(&engine.thread_pool, &outputs))
        })?;
        engine.timed(Phase::Dense, || {
            stage.transformer.finish_layer(&*engine.device, layer, &mut self.pass, batch, routed);
        });
        Ok(())
    }
}

fn route(
    engine: &Engine,
    logits: &RouterLogits,
    batch: &Batch,
    shortcuts: &LayerShortcuts,
) -> Vec<Route> {
    let (tokens, mut routes) = (batch.tokens, vec![Route::default(); batch.tokens.len()]);
    engine.thread_pool.for_each(
        routes.chunks_mut(ROUTES_PER_TASK).enumerate(),
        |(task, routes)| {
            for (row, route) in (task * ROUTES_PER_TASK..).zip(routes) {
                *route = logits
                    .route(row, tokens[row], &|scores, count| shortcuts.choose(scores, count));
            }
        },
    );
    routes
}
