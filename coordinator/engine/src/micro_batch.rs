//! Some rows of a step on their way through the layers, and the devices that they run on.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coli_device::gpu::Gpu;
use coli_device::{Batch, Device, ExpertInput, Rounded, Segment, Sequence};
use coli_kernels::Rows;
use coli_models::{ForwardPass, HeadOutput, Route, RouterLogits, Stage, Started, Wanted};
use coli_store::{ExpertCall, Pending};

use super::Engine;
use super::shortcuts::LayerShortcuts;
use super::stats::Phase;
use super::union::{self, Combine};
use super::vision::{Images, StepImages};

const ROUTES_PER_TASK: usize = 4;
/// With more rows, the router and the shared experts each have work for every thread.
const MOST_ROWS_TO_FUSE: usize = 16;
/// Layers get spans once in this many tokens of a sequence.
const TOKENS_PER_TRACED_STEP: usize = 32;
/// The head goes where a layer past the last would.
const HEAD: usize = usize::MAX;

#[derive(Default)]
pub(super) struct StepRows {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    pub sequences: Vec<StepSequence>,
    /// Only the caches of a stage's one layer are wanted, and not its output.
    pub skips_experts: bool,
}

pub(super) struct StepSequence {
    pub rows: Range<usize>,
    pub sequence: Sequence,
    pub images: Images,
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl StepRows {
    /// The first sequence decides, since a step is traced under its first request.
    pub fn is_traced(&self) -> bool {
        let own = &self.positions[self.sequences[0].rows.clone()];
        own.iter().any(|position| position.is_multiple_of(TOKENS_PER_TRACED_STEP))
    }

    fn batch(&mut self, rows: &Range<usize>) -> Batch<'_> {
        let segments =
            self.sequences.iter_mut().filter_map(|StepSequence { rows: own, sequence, .. }| {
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

/// What a step runs on.
#[derive(Clone, Copy)]
pub(super) struct Devices<'e> {
    pub engine: &'e Engine,
    pub stage: &'e Stage,
    /// The card, if any part of the step runs there.
    pub gpu: Option<&'e Gpu>,
    tokens: usize,
}

impl<'e> Devices<'e> {
    pub fn new(engine: &'e Engine, stage: &'e Stage, gpu: Option<&'e Gpu>, tokens: usize) -> Self {
        let all = Self { engine, stage, gpu, tokens };
        let is_used = all.card_of(0).or(all.card_of(HEAD)).is_some();
        Self { gpu: gpu.filter(|_| is_used), ..all }
    }

    /// The card, if it runs one of the stage's layers.
    fn card_of(&self, layer: usize) -> Option<&'e Gpu> {
        let (gpu, layer) = (self.gpu?, self.stage.first_layer.saturating_add(layer));
        gpu.placement().runs(gpu.placement().part(layer), self.tokens).then_some(gpu)
    }

    fn or_cpu(&self, card: Option<&'e Gpu>) -> &'e dyn Device {
        card.map_or(&self.engine.cpu, |gpu| gpu)
    }

    /// The most rows that go through a layer's dense part together.
    fn band_rows(&self) -> usize {
        self.gpu.map_or(self.tokens, |gpu| gpu.placement().step_tokens.max(1))
    }
}

/// Consecutive rows that share each call to the experts. With two, this machine works on one while
/// workers serve the other.
pub(super) struct MicroBatch {
    /// There is one, unless the step is too long for the card. They then take turns on it.
    bands: Vec<Band>,
    waiting: Option<RunningExperts>,
}

struct Band {
    rows: Range<usize>,
    pass: ForwardPass,
    is_on_card: bool,
}

struct RunningExperts {
    layer: usize,
    call: Box<dyn Pending>,
    combine: Combine,
    input_on_card: Option<Rounded>,
}

impl Band {
    /// Readies the pass for a card, or else for the CPU.
    fn enter<'e>(&mut self, devices: Devices<'e>, card: Option<&'e Gpu>) -> Result<&'e dyn Device> {
        if let Some(gpu) = devices.gpu.filter(|_| self.is_on_card && card.is_none()) {
            self.pass.hand_to_cpu(gpu)?;
        }
        self.is_on_card = card.is_some();
        Ok(devices.or_cpu(card))
    }

    /// Makes room for the next band, if bands take turns.
    fn pause(&mut self, devices: Devices) -> Result<()> {
        if devices.tokens > devices.band_rows() {
            self.enter(devices, None)?;
        }
        Ok(())
    }
}

impl MicroBatch {
    /// A drafter is given `states`, which have a row for each of the step's.
    pub fn embed(
        devices: Devices,
        step: &mut StepRows,
        rows: Range<usize>,
        states: &Rows,
        images: &StepImages,
    ) -> Result<Self> {
        let (card, size) = (devices.card_of(0), devices.band_rows());
        let bands = rows.clone().step_by(size).map(|first| {
            let rows = first..rows.end.min(first + size);
            let states = states.select(rows.clone().filter(|_| !states.is_empty()));
            let (batch, images) = (step.batch(&rows), images.of_rows(rows.clone()));
            let pass =
                devices.stage.transformer.embed(devices.or_cpu(card), &batch, states, images);
            let mut band = Band { rows, pass, is_on_card: card.is_some() };
            band.pause(devices).map(|()| band)
        });
        let bands = devices.engine.timed(Phase::Dense, || bands.collect::<Result<_>>())?;
        Ok(Self { bands, waiting: None })
    }

    /// Runs a layer as far as its routed experts, and starts them.
    pub fn submit(&mut self, devices: Devices, step: &mut StepRows, layer: usize) -> Result<()> {
        let (Devices { engine, stage, .. }, card) = (devices, devices.card_of(layer));
        let (model, number) = (&stage.transformer, (stage.first_layer + layer) as u32);
        let (experts, count) = (
            engine.blueprint.catalog.layer(number).filter(|_| !step.skips_experts),
            self.bands.iter().map(|band| band.rows.len()).sum(),
        );
        let predicts =
            card.is_some() == devices.card_of(layer + 1).is_some() && engine.experts.wants_hints();
        let starts_shared =
            devices.gpu.is_none() && count <= MOST_ROWS_TO_FUSE && engine.experts.are_all_in_ram();
        let form = experts.map(|experts| experts.input_form(engine.blueprint.exact));
        let wanted = form.map(|form| Wanted { form, predicts, starts_shared });
        let takes_turns = devices.tokens > devices.band_rows();

        let (mut routes, mut predictions, mut whole) =
            (Vec::new(), Vec::new(), None::<ExpertInput>);
        let start = |band: &mut Band| {
            let (device, mut batch) = (band.enter(devices, card)?, step.batch(&band.rows));
            let Some(Started { logits, predicted, input }) =
                model.start_layer(device, layer, &mut band.pass, &mut batch, wanted)?
            else {
                return band.pause(devices);
            };
            let shortcuts = engine.shortcuts_at(number, count);
            let mut own = route(engine, &logits, &batch, &shortcuts);
            engine.clocks.count_routes(shortcuts.prune(&mut own));
            if let Some(logits) = predicted {
                // A prediction takes the same shortcuts, or it would fetch the experts that they avoid.
                let shortcuts = engine.shortcuts_at(number + 1, count);
                let mut predicted = route(engine, &logits, &batch, &shortcuts);
                shortcuts.prune(&mut predicted);
                predictions.extend(predicted);
            }
            match &mut whole {
                Some(whole) => whole.rows.append(&input.rows),
                None => {
                    whole = Some(ExpertInput {
                        on_card: input.on_card.filter(|_| !takes_turns),
                        ..input
                    })
                }
            }
            if takes_turns {
                model.run_shared_experts(device, layer, &mut band.pass, &own);
            }
            routes.extend(own);
            band.pause(devices)
        };
        engine.timed(Phase::Dense, || self.bands.iter_mut().try_for_each(start))?;
        let (Some(ExpertInput { rows, on_card }), Some(experts)) = (whole, experts) else {
            return Ok(());
        };

        self.waiting = Some(engine.timed(Phase::Experts, || {
            let ((groups, combine), hints) =
                (union::dispatch(&routes, experts.count), union::hints(number + 1, &predictions));
            let call = ExpertCall { layer: number, input: Arc::new(rows), groups, hints };
            engine.routing.record(&call);
            let call = Arc::clone(&engine.experts).submit(call)?;
            anyhow::Ok(RunningExperts { layer, call, combine, input_on_card: on_card })
        })?);
        if !takes_turns {
            let (device, pass) = (devices.or_cpu(card), &mut self.bands[0].pass);
            engine.timed(Phase::Dense, || model.run_shared_experts(device, layer, pass, &routes));
        }
        Ok(())
    }

    /// Waits for the routed experts, if any are running, and finishes their layer.
    pub fn collect(&mut self, devices: Devices, step: &mut StepRows) -> Result<()> {
        let Some(RunningExperts { layer, call, combine, input_on_card }) = self.waiting.take()
        else {
            return Ok(());
        };
        let (engine, card) = (devices.engine, devices.card_of(layer));
        let sums = engine.timed(Phase::Experts, || {
            if let Some((gpu, input)) = card.zip(input_on_card) {
                return anyhow::Ok(vec![combine.on_card(
                    gpu,
                    &engine.thread_pool,
                    &call.collect_beside(gpu, &input)?,
                )]);
            }
            let mut all = combine.weighted_sums(&engine.thread_pool, &call.collect()?);
            Ok(self
                .bands
                .iter()
                .rev()
                .map(|band| devices.or_cpu(card).write(all.take_last(band.rows.len())))
                .collect())
        })?;
        engine.timed(Phase::Dense, || {
            self.bands.iter_mut().zip(sums.into_iter().rev()).try_for_each(|(band, routed)| {
                let (device, mut batch) = (band.enter(devices, card)?, step.batch(&band.rows));
                devices.stage.transformer.finish_layer(
                    device,
                    layer,
                    &mut band.pass,
                    &mut batch,
                    routed,
                );
                band.pause(devices)
            })
        })
    }

    /// Adds the logits of the `wanted` rows that are its own, and every row's final state if asked.
    pub fn head(
        &mut self,
        devices: Devices,
        wanted: &[Range<usize>],
        with_states: bool,
        out: &mut HeadOutput,
    ) -> Result<()> {
        let engine = devices.engine;
        for band in &mut self.bands {
            let own = wanted.iter().flat_map(|wanted| overlap(wanted, &band.rows));
            let rows: Vec<_> = own.map(|row| row - band.rows.start).collect();
            if rows.is_empty() && !with_states {
                continue;
            }
            let card = Devices { tokens: rows.len(), ..devices }.card_of(HEAD);
            let (device, at_once) = (
                band.enter(devices, card)?,
                card.map_or(usize::MAX, |gpu| gpu.placement().logit_rows(engine.vocab())),
            );
            for index in 0..rows.len().div_ceil(at_once).max(1) {
                let (model, rows) = (
                    &devices.stage.transformer,
                    rows.chunks(at_once).nth(index).unwrap_or_default(),
                );
                let HeadOutput { logits, states } = engine.timed(Phase::Head, || {
                    model.head(device, &band.pass, rows, with_states && index == 0)
                })?;
                out.logits.append(logits);
                out.states.append(states);
            }
            band.pause(devices)?;
        }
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
