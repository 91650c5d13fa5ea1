//! One forward pass over a ragged batch, a layer at a time.
//!
//! If its card fails, a step computes its sequences again on the CPU and starts over, so the caller
//! sees only a delay.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use coli_device::Sequence;
use coli_host::trace;
use coli_kernels::{Rows, vector};
use coli_models::{HeadOutput, Stage};

use super::Engine;
use super::micro_batch::{Devices, MicroBatch, StepRows, StepSequence};
use super::vision::{Images, StepImages};

/// Splitting fewer rows would read the dense weights twice for no gain.
const LEAST_ROWS_TO_SPLIT: usize = 8;

/// One sequence's part of a step.
pub struct Entry {
    pub sequence: Sequence,
    pub tokens: Vec<u32>,
    pub logits: Logits,
    /// Those of the sequence's prompt, as [`Engine::show`] gave them.
    pub images: Images,
}

impl Entry {
    /// An entry of a sequence that has no images.
    pub fn new(sequence: Sequence, tokens: Vec<u32>, logits: Logits) -> Self {
        Self { sequence, tokens, logits, images: Images::default() }
    }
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
    devices: Devices<'e>,
    rows: StepRows,
    images: StepImages,
    /// What a drafter is given.
    states: Rows,
    /// Each entry's rows that need logits.
    wanted: Vec<Range<usize>>,
    /// There are none until the first layer runs.
    micro_batches: Vec<MicroBatch>,
    next_layer: usize,
    _scratch: Scratch<'e>,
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

/// Computes the state of some tokens afresh. A drafter's only decides speed, so zeros stand in for the
/// model's states.
fn recompute(engine: &Engine, stage: &Stage, tokens: &[u32], images: &Images) -> Result<Sequence> {
    let width = if stage.first_layer > 0 { stage.transformer.state_width() } else { 0 };
    tokens.chunks(engine.chunk()).try_fold(
        Sequence::new(Arc::clone(&stage.state)),
        |sequence, tokens| {
            let states = Rows::zeros(if width > 0 { tokens.len() } else { 0 }, width);
            let (tokens, images) = (tokens.to_vec(), images.clone());
            let entry = Entry { sequence, tokens, logits: Logits::None, images };
            Ok(Step::start(engine, stage, vec![entry], states)?.finish()?.remove(0).sequence)
        },
    )
}

impl<'e> Step<'e> {
    pub(super) fn start(
        engine: &'e Engine,
        stage: &'e Stage,
        entries: Vec<Entry>,
        states: Rows,
    ) -> Result<Self> {
        ensure!(!entries.is_empty(), "a step needs at least one sequence");
        let count = entries.iter().map(|entry| entry.tokens.len()).sum();
        let devices = Devices::new(engine, stage, engine.working_gpu()?, count);
        let (mut rows, mut wanted, mut growth) = (StepRows::default(), Vec::new(), 0);
        let mut embedded = StepImages::default();
        for Entry { mut sequence, tokens, logits, images } in entries {
            let positions = sequence.tokens().len()..sequence.tokens().len() + tokens.len();
            // A drafter's tokens are its job's, which the model has taken.
            let may_have_images = !images.is_empty() || stage.first_layer > 0;
            let id =
                |&token: &u32| if may_have_images { engine.in_vocabulary(token) } else { token };
            let ids: Vec<_> = tokens.iter().map(id).collect();
            engine.check_tokens(&ids, positions.end)?;
            let is_trial = sequence.is_on_trial();
            if sequence.is_lost() || devices.gpu.is_none() && sequence.fetch_since(0).is_err() {
                sequence = recompute(
                    engine,
                    stage,
                    &std::mem::replace(&mut sequence, engine.new_sequence()).into_tokens(),
                    &images,
                )?;
                is_trial.then(|| sequence.begin_trial());
            }
            let own = rows.tokens.len()..rows.tokens.len() + tokens.len();
            wanted.push(match logits {
                Logits::None => own.end..own.end,
                Logits::Last => own.end - 1..own.end,
                Logits::Tail(count) => own.end - count.min(own.len())..own.end,
                Logits::All => own.clone(),
            });
            growth += stage.state.bytes(positions.end).saturating_sub(sequence.bytes());
            growth += sequence.copy_on_write_bytes() + sequence.trial_bytes(tokens.len());
            sequence.begin_step(&tokens);
            match stage.first_layer {
                0 => embedded.add(engine, &images, positions.clone())?,
                _ => embedded.add_for_drafter(engine, sequence.tokens(), positions.start),
            }
            rows.tokens.extend(ids);
            rows.positions.extend(positions);
            rows.sequences.push(StepSequence { rows: own, sequence, images });
        }
        engine.make_room(growth, engine.running_tokens.fetch_add(count, Ordering::Relaxed) + count);
        let _scratch = Scratch { engine, tokens: count };
        Ok(Self {
            devices,
            rows,
            images: embedded,
            states,
            wanted,
            micro_batches: Vec::new(),
            next_layer: 0,
            _scratch,
        })
    }

    /// Runs the next layer, and tells whether any is left. After an error the step is useless.
    pub fn advance(&mut self) -> Result<bool> {
        self.unless_card_fails(Self::run_layer)?;
        Ok(self.next_layer < self.devices.stage.transformer.dimensions.layers)
    }

    fn run_layer(&mut self) -> Result<()> {
        let (devices @ Devices { engine, stage, .. }, layer) = (self.devices, self.next_layer);
        let count = self.rows.tokens.len();
        if layer == stage.transformer.dimensions.layers {
            return Ok(());
        } else if layer == 0 {
            let splits = count >= LEAST_ROWS_TO_SPLIT
                && self.states.is_empty()
                && engine.experts.wants_micro_batches();
            let split = if splits { count / 2 } else { count };
            let ranges = [0..split, split..count].into_iter().filter(|range| !range.is_empty());
            self.micro_batches = ranges
                .map(|range| {
                    MicroBatch::embed(devices, &mut self.rows, range, &self.states, &self.images)
                })
                .collect::<Result<_>>()?;
        }
        let _span = self
            .rows
            .is_traced()
            .then(|| trace::layer_span(stage.first_layer + layer, count).entered());
        let alone = self.micro_batches.len() == 1;
        for micro_batch in &mut self.micro_batches {
            micro_batch.collect(devices, &mut self.rows)?;
            micro_batch.submit(devices, &mut self.rows, layer)?;
            if alone {
                micro_batch.collect(devices, &mut self.rows)?;
            }
        }
        self.next_layer += 1;
        Ok(())
    }

    /// Does some of the step's work. If the card has failed by its end, whatever it gave is void, and
    /// the step is back at its start.
    fn unless_card_fails<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let has_failed = |step: &Self| step.devices.gpu.is_some_and(|gpu| gpu.failure().is_some());
        let outcome = (!has_failed(self)).then(|| work(self));
        if !has_failed(self) {
            return outcome.transpose();
        }
        let Devices { engine, stage, .. } = self.devices;
        (self.micro_batches, self.next_layer) = (Vec::new(), 0);
        self.devices = Devices::new(engine, stage, engine.working_gpu()?, self.rows.tokens.len());
        for StepSequence { rows, sequence, images } in &mut self.rows.sequences {
            let is_trial = sequence.is_on_trial();
            let tokens = std::mem::replace(sequence, engine.new_sequence()).into_tokens();
            let (before, own) = tokens.split_at(tokens.len() - rows.len());
            *sequence = recompute(engine, stage, before, images)?;
            is_trial.then(|| sequence.begin_trial());
            sequence.begin_step(own);
        }
        Ok(None)
    }

    fn run_head(&mut self, wanted: &[Range<usize>], with_states: bool) -> Result<HeadOutput> {
        let mut output = HeadOutput { logits: Rows::default(), states: Rows::default() };
        for micro_batch in &mut self.micro_batches {
            micro_batch.collect(self.devices, &mut self.rows)?;
            micro_batch.head(self.devices, wanted, with_states, &mut output)?;
        }
        self.devices.gpu.iter().for_each(|gpu| gpu.submit());
        Ok(output)
    }

    /// Runs the layers that are left, and then the head.
    fn head(&mut self, wanted: &[Range<usize>], with_states: bool) -> Result<HeadOutput> {
        let output = loop {
            while self.advance()? {}
            if let Some(output) =
                self.unless_card_fails(|step| step.run_head(wanted, with_states))?
            {
                break output;
            }
        };
        ensure!(
            vector::sum(output.logits.values()).is_finite(),
            "the model gave NaN or infinite logits, so some weights are damaged; download or convert it again"
        );
        Ok(output)
    }

    /// Shows `visit` the logits of some of an entry's `tokens`, in order. They are made a few at a
    /// time, in the scratch that the layers no longer need.
    pub fn visit_logits(
        &mut self,
        entry: usize,
        tokens: Range<usize>,
        visit: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        let (engine, first) = (self.devices.engine, self.rows.sequences[entry].rows.start);
        let scratch =
            engine.blueprint.footprint().scratch_per_token as usize * self.rows.tokens.len();
        let at_once = (scratch / 2 / (4 * engine.vocab())).max(1);
        tokens.clone().step_by(at_once).try_for_each(|start| {
            let rows = first + start..first + tokens.end.min(start + at_once);
            self.head(&[rows], false)?.logits.iter().for_each(&mut *visit);
            Ok(())
        })
    }

    /// Runs a drafter's step of one entry as far as its caches need.
    pub(super) fn fill_caches(mut self) -> Result<Sequence> {
        self.rows.skips_experts = true;
        self.head(&[], false)?;
        let mut sequence = self.rows.sequences.remove(0).sequence;
        sequence.end_step();
        Ok(sequence)
    }

    /// Runs what is left, and returns the entries in their order.
    pub fn finish(mut self) -> Result<Vec<Output>> {
        let with_states = self.devices.engine.blueprint.drafter().is_some();
        let HeadOutput { mut logits, mut states } = self.head(&self.wanted.clone(), with_states)?;
        let outputs = self.rows.sequences.into_iter().zip(self.wanted).rev().map(
            |(StepSequence { rows: own, mut sequence, .. }, wanted)| {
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
