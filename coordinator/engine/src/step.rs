//! One forward pass over a ragged batch, a layer at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use coli_host::trace;
use coli_kernels::{Activations, Rows, vector};
use coli_models::model::{Batch, Compute, Part, Pass, Routed, Routes, Stage};
use coli_models::state::Sequence;
use coli_store::{ExpertCall, Pending};

use super::Engine;
use super::stats::Phase;
use super::union::{self, Recipe};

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
    /// This many at the end.
    Tail(usize),
    All,
}

pub struct Output {
    pub sequence: Sequence,
    /// A row for each token that asked.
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
    sequences: Vec<(Range<usize>, Sequence)>,
    states: Rows,
}

/// Consecutive rows that go through the layers together. With two, this machine works on one
/// while workers serve the other.
struct MicroBatch {
    rows: Range<usize>,
    pass: Pass,
    waiting: Option<(usize, Box<dyn Pending>, Recipe)>,
}

/// Counts a step's tokens toward the scratch that the expert cache leaves room for.
struct Scratch<'e>(&'e Engine, usize);

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        self.0.running_tokens.fetch_sub(self.1, Ordering::Relaxed);
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl StepRows {
    /// The first sequence decides, since a step is traced under its first request.
    fn is_traced(&self) -> bool {
        let own = &self.positions[self.sequences[0].0.clone()];
        own.iter().any(|position| position.is_multiple_of(TOKENS_PER_TRACED_STEP))
    }

    fn batch(&mut self, rows: &Range<usize>) -> Batch<'_> {
        let parts = self.sequences.iter_mut().filter_map(|(own, sequence)| {
            let shared = overlap(own, rows);
            (!shared.is_empty()).then(|| Part {
                rows: shared.start - rows.start..shared.end - rows.start,
                sequence,
            })
        });
        Batch {
            tokens: &self.tokens[rows.clone()],
            positions: &self.positions[rows.clone()],
            parts: parts.collect(),
            states: &self.states,
        }
    }
}

impl<'e> Step<'e> {
    pub(super) fn start(
        engine: &'e Engine,
        stage: &'e Stage,
        entries: Vec<Entry>,
        states: Rows,
    ) -> Result<Self> {
        let mut rows =
            StepRows { tokens: Vec::new(), positions: Vec::new(), sequences: Vec::new(), states };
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
            sequence.begin_step(&tokens);
            rows.tokens.extend(tokens);
            rows.positions.extend(positions);
            rows.sequences.push((own, sequence));
        }
        let count = rows.tokens.len();
        engine.make_room(growth, engine.running_tokens.fetch_add(count, Ordering::Relaxed) + count);
        let scratch = Scratch(engine, count);

        let split = if count >= LEAST_ROWS_TO_SPLIT
            && rows.states.is_empty()
            && engine.experts.wants_micro_batches()
        {
            count / 2
        } else {
            count
        };
        let embed = |range: Range<usize>| {
            let pass = engine.timed(Phase::Dense, || {
                stage.program.embed(engine.compute(), &mut rows.batch(&range))
            })?;
            Ok(MicroBatch { rows: range, pass, waiting: None })
        };
        let micro_batches = [0..split, split..count]
            .into_iter()
            .filter(|range| !range.is_empty())
            .map(embed)
            .collect::<Result<_>>()?;
        Ok(Self { engine, stage, rows, wanted, micro_batches, next_layer: 0, _scratch: scratch })
    }

    /// Runs the next layer, and tells whether any is left. After an error the step is useless.
    pub fn advance(&mut self) -> Result<bool> {
        let (engine, layer, alone) = (self.engine, self.next_layer, self.micro_batches.len() == 1);
        let (stage, layers) = (self.stage, self.stage.program.dimensions().layers);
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
                states.append(stage.program.final_states(engine.compute(), &micro_batch.pass));
            }
            if !rows.is_empty() {
                logits.append(engine.timed(Phase::Head, || {
                    stage.program.logits(engine.compute(), &micro_batch.pass, &rows)
                }));
            }
        }
        ensure!(
            vector::sum(logits.values()).is_finite(),
            "the model gave NaN or infinite logits, so some weights are damaged; download or convert it again"
        );
        let outputs = self.rows.sequences.into_iter().zip(self.wanted).rev().map(
            |((own, mut sequence), wanted)| {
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
        let (family, compute, number) =
            (&stage.program, engine.compute(), (stage.first_layer + layer) as u32);
        let detour = engine.shortcuts.at(engine, number, batch.tokens.len());
        let routed = engine.timed(Phase::Dense, || {
            let choose = |merits: &[f32], count| detour.choose(merits, count);
            family.route(
                Compute { chooser: Some(&choose), ..compute },
                layer,
                &mut self.pass,
                batch,
            )
        })?;
        let Some(Routed { input, mut routes }) = routed else { return Ok(()) };
        engine.timed(Phase::Experts, || {
            engine.clocks.count_routes(detour.prune(&mut routes));
            let experts = engine
                .blueprint
                .catalog
                .layer(number)
                .expect("a family declares the experts that it routes to");
            let looks_ahead =
                layer + 1 < family.dimensions().layers && engine.experts.wants_hints();
            let guess = looks_ahead.then(|| self.guess(engine, stage, layer + 1, batch)).flatten();
            let hints = guess.map(|guess| union::hints(number + 1, &guess)).unwrap_or_default();
            let (groups, recipe) = union::unite(routes, experts.count);
            let rounded = Arc::new(Activations::new(
                compute.thread_pool,
                &input,
                experts.input_form(compute.exact),
            ));
            let call = ExpertCall { layer: number, input: rounded, groups, hints };
            engine.routing.record(&call);
            self.waiting = Some((layer, Arc::clone(&engine.experts).submit(call)?, recipe));
            anyhow::Ok(())
        })?;
        engine.timed(Phase::Dense, || family.overlap(compute, layer, &mut self.pass, &input));
        Ok(())
    }

    /// The guess takes the same shortcuts, or it would fetch the experts that they avoid.
    fn guess(&self, engine: &Engine, stage: &Stage, layer: usize, batch: &Batch) -> Option<Routes> {
        let detour =
            engine.shortcuts.at(engine, (stage.first_layer + layer) as u32, batch.tokens.len());
        let choose = |merits: &[f32], count| detour.choose(merits, count);
        let mut routes = stage.program.guess(
            Compute { chooser: Some(&choose), ..engine.compute() },
            layer,
            &self.pass,
            batch,
        )?;
        detour.prune(&mut routes);
        Some(routes)
    }

    fn collect(&mut self, engine: &Engine, stage: &Stage, batch: &mut Batch) -> Result<()> {
        let Some((layer, pending, recipe)) = self.waiting.take() else { return Ok(()) };
        let routed = engine.timed(Phase::Experts, || {
            pending.collect().map(|outputs| recipe.weigh(&engine.thread_pool, &outputs))
        })?;
        engine.timed(Phase::Dense, || {
            stage.program.merge(engine.compute(), layer, &mut self.pass, batch, routed)
        });
        Ok(())
    }
}
