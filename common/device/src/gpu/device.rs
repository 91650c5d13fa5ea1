//! The card as a [`Device`]. Operations are only recorded; a read submits them and waits.
//!
//! Tensors go up when they are first used. Weights that do not lie on the card pass through it, and
//! an operation that the card cannot take runs on the CPU, for an extra read-back.

mod dense;
mod stateful;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coli_host::Buffer;
use coli_kernels::{Activation, Activations, Form, Rows};
use parking_lot::Mutex;

use super::adapter::Description;
use super::card::{Card, Counts, Recording};
use super::codes::Function;
use super::instructions::{Map, Operand};
use super::memory::{CardRows, SCRATCH};
use super::paging::BankPages;
use super::placement::Placement;
use super::stateless::MAX_STREAMS;
use crate::ops::{
    Attention, Candidates, Conv1d, DeltaInput, DeltaRule, HyperGains, KvView, LatentAttention,
    Norm, Pooling, RelativeBias, ResidualAttention, Rope, Rotation, Sections, Selection,
    SparseAttention, TopK, Unary,
};
use crate::tensor::{ExpertInput, Readout};
use crate::{Arena, Batch, Cpu, Device, Gate, KvId, KvRun, Segment, Tensor, Vector, Weight};

pub struct Gpu {
    pub(super) card: Arc<Card>,
    pub(super) placement: Placement,
    cpu: Cpu,
    exact: bool,
    /// One for each of the placement's shared banks. They are locked while recording.
    pages: Mutex<Vec<BankPages>>,
}

impl Gpu {
    pub(super) fn new(card: Arc<Card>, placement: Placement, cpu: Cpu, exact: bool) -> Self {
        let pages = Mutex::new(placement.banks.iter().map(|_| BankPages::default()).collect());
        Self { card, placement, cpu, exact, pages }
    }

    pub fn description(&self) -> &Description {
        &self.card.driver.description
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    pub fn counts(&self) -> Counts {
        *self.card.counts.lock()
    }

    /// The bytes that no tensor takes at present.
    pub fn free_scratch(&self) -> u64 {
        let recording = self.card.record();
        4 * (recording.memory.capacity(SCRATCH) - recording.memory.used(SCRATCH)) as u64
    }

    /// Forgets what loading has counted.
    pub fn reset_counts(&self) {
        *self.card.counts.lock() = Counts::default();
    }

    /// Why the card can be used no longer, if so.
    pub fn failure(&self) -> Option<&str> {
        self.card.driver.failure()
    }

    /// Warns of a failure and frees the card's memory, once.
    pub fn retire(&self) {
        if let Some(reason) = self.failure()
            && self.card.record().release()
        {
            tracing::warn!(
                "{} failed: {reason}; going on without it, with the same results",
                self.description().name
            );
        }
    }

    /// Starts what has been recorded, so that the card works while the host does.
    pub fn submit(&self) {
        self.card.record().submit();
    }

    /// Records an operation that changes `x` in place.
    fn update(&self, x: &mut Tensor, record: impl FnOnce(&mut Recording, &CardRows)) {
        if x.width() > 0 {
            let mut recording = self.card.record();
            let rows = recording.in_place(x);
            record(&mut recording, &rows);
        }
    }

    /// Records an operation that changes `x` by another tensor.
    fn update_by(
        &self,
        x: &mut Tensor,
        other: &Tensor,
        record: impl FnOnce(&mut Recording, &CardRows, &CardRows),
    ) {
        self.update(x, |recording, x| {
            let other = recording.input(other);
            record(recording, x, &other);
        });
    }

    /// Records an operation that makes a new tensor of others.
    fn make(
        &self,
        inputs: &[&Tensor],
        record: impl FnOnce(&mut Recording, &[CardRows]) -> CardRows,
    ) -> Tensor {
        let mut recording = self.card.record();
        let inputs: Vec<_> = inputs.iter().map(|input| recording.input(input)).collect();
        Tensor::on_card(record(&mut recording, &inputs))
    }

    /// Copies of tensors for the CPU. After a failure they are zeros, and the next read reports it.
    fn on_host<const N: usize>(&self, tensors: [&Tensor; N]) -> [Tensor; N] {
        let mut found = self
            .card
            .record()
            .download(&tensors, &[])
            .map(|(rows, _)| rows)
            .unwrap_or_default()
            .into_iter();
        tensors.map(|tensor| {
            let zeros = |rows: &CardRows| Rows::zeros(rows.rows, rows.width);
            found
                .next()
                .or_else(|| tensor.only_on_card().map(zeros))
                .unwrap_or_else(|| tensor.rows.clone())
                .into()
        })
    }
}

impl Device for Gpu {
    fn upload(&self, arena: &Arena, bytes: Buffer) -> Result<()> {
        self.cpu.upload(arena, bytes)
    }

    fn write(&self, rows: Rows) -> Tensor {
        self.cpu.write(rows)
    }

    fn read_all(&self, tensors: Vec<Tensor>, input: Option<(&Tensor, Form)>) -> Result<Readout> {
        let mut recording = self.card.record();
        let rounded = input.map(|(x, form)| recording.rounded(x, form));
        let others: Vec<_> = rounded.iter().map(|rounded| &rounded.words).collect();
        let (tensors, mut words) =
            recording.download(&tensors.iter().collect::<Vec<_>>(), &others)?;
        let input = input.zip(words.pop()).map(|((x, form), words)| ExpertInput {
            rows: Activations::from_words(form, x.width(), words),
            on_card: rounded,
        });
        Ok(Readout { tensors, input })
    }

    fn hand_to_cpu(&self, mut tensors: Vec<&mut Tensor>, selection: &mut Selection) -> Result<()> {
        for tensor in tensors.iter_mut().filter(|tensor| tensor.only_on_card().is_none()) {
            tensor.card.take();
        }
        tensors.retain(|tensor| tensor.only_on_card().is_some());
        let away: Vec<&Tensor> = tensors.iter().map(|tensor| &**tensor).collect();
        let (rows, lists) =
            self.card.record().download(&away, selection.only_on_card().as_slice())?;
        *selection = selection.on_host(lists.first());
        tensors.into_iter().zip(rows).for_each(|(tensor, rows)| *tensor = rows.into());
        Ok(())
    }

    fn copy(&self, x: &Tensor) -> Tensor {
        self.concat(&[x], 1)
    }

    fn select_rows(&self, x: &Tensor, rows: &[usize]) -> Tensor {
        self.make(&[x], |recording, x| recording.gather(&x[0], rows))
    }

    fn select_columns(&self, x: &Tensor, heads: usize, columns: Range<usize>) -> Tensor {
        self.make(&[x], |recording, x| {
            let out = recording.rows(x[0].rows, heads * columns.len());
            let kept = x[0].flat().skip(columns.start).strided(x[0].width / heads);
            recording.map(Map::new(Function::Copy, &out).in_groups(columns.len()), &[kept]);
            out
        })
    }

    fn concat(&self, parts: &[&Tensor], heads: usize) -> Tensor {
        self.make(parts, |recording, parts| recording.concat(parts, heads))
    }

    fn embed(&self, table: &Weight, tokens: &[u32]) -> Tensor {
        self.cpu.embed(table, tokens)
    }

    fn matmul(&self, products: &[(&Weight, &Tensor)]) -> Vec<Tensor> {
        self.multiply_as(products, |format| format.input_form(self.exact))
    }

    fn matmul_heads(&self, weights: &[Weight], x: &Tensor) -> Tensor {
        let x = self.card.record().input(x);
        Tensor::on_card(self.multiply_heads(weights, &x, None))
    }

    fn map(&self, op: Unary, x: &mut Tensor) {
        let (function, constant) = match op {
            Unary::Scale(factor) => (Function::Multiply, factor),
            Unary::Clamp(bound) => (Function::Clamp, bound),
            Unary::SoftCap(cap) => (Function::SoftCap, cap),
            Unary::Sigmoid => (Function::SigmoidTimes, 1.0),
            Unary::Silu => (Function::Swiglu, 1.0),
            Unary::Gelu => (Function::Gelu, 1.0),
            Unary::TanhGelu => (Function::Geglu, 1.0),
        };
        self.update(x, |recording, x| {
            recording.map(Map::new(function, x), &[x.flat(), Operand::constant(constant)])
        });
    }

    fn add_bias(&self, bias: &Vector, x: &mut Tensor) {
        self.update(x, |recording, x| {
            let bias = recording.vector(bias);
            recording.add_scaled(x, 1.0, bias.shared());
        });
    }

    fn add_scaled(&self, x: &mut Tensor, scale: f32, other: &Tensor) {
        self.update_by(x, other, |recording, x, other| {
            recording.add_scaled(x, scale, other.flat())
        });
    }

    fn scale_rows(&self, x: &mut Tensor, factors: &Tensor, column: usize) {
        self.update_by(x, factors, |recording, x, factors| {
            recording.map(
                Map::new(Function::Multiply, x),
                &[x.flat(), factors.flat().skip(column).per_group(0)],
            );
        });
    }

    fn glu(&self, activation: Activation, gate: &mut Tensor, up: &Tensor) {
        self.update_by(gate, up, |recording, gate, up| {
            recording.glu(activation, gate, gate.flat(), up.flat())
        });
    }

    fn gate(&self, function: Gate, x: &mut Tensor, gates: &Tensor) {
        let function = match function {
            Gate::Sigmoid => Function::SigmoidTimes,
            Gate::Silu => Function::Swiglu,
        };
        self.update_by(x, gates, |recording, x, gates| {
            recording.map(Map::new(function, x), &[gates.flat(), x.flat()])
        });
    }

    fn norm(&self, norm: &Norm, x: &mut Tensor) {
        if norm.weight.as_ref().is_none_or(|weight| [norm.group, x.width()].contains(&weight.len()))
        {
            return self.update(x, |recording, x| recording.norm(norm, x));
        }
        [*x] = self.on_host([x]);
        self.cpu.norm(norm, x);
    }

    fn rope_angles(&self, rope: &Rope, positions: &[usize]) -> Tensor {
        self.cpu.rope_angles(rope, positions)
    }

    fn mrope_angles(&self, rope: &Rope, sections: Sections, positions: &[[usize; 3]]) -> Tensor {
        self.cpu.mrope_angles(rope, sections, positions)
    }

    fn rope(&self, rotation: Rotation, angles: &Tensor, x: &mut Tensor) {
        if angles.width() > 0 {
            self.update_by(x, angles, |recording, x, angles| recording.rope(rotation, angles, x));
        }
    }

    fn kv_append(&self, cache: KvId, batch: &mut Batch, entries: &Tensor) {
        if self.try_kv_append(cache, batch, entries).is_none() {
            let [entries] = self.on_host([entries]);
            batch.fetch_kv(&[cache]);
            self.cpu.kv_append(cache, batch, &entries);
        }
    }

    fn attention(
        &self,
        op: &Attention,
        batch: &Batch,
        queries: &Tensor,
        bias: Option<RelativeBias>,
    ) -> Tensor {
        self.try_attention(op, batch, queries, bias).unwrap_or_else(|| {
            let none = Tensor::default();
            let [queries, weights] =
                self.on_host([queries, bias.map_or(&none, |bias| bias.profile_weights)]);
            batch.fetch_kv(&[op.keys, op.values]);
            self.cpu.attention(
                op,
                batch,
                &queries,
                bias.map(|bias| RelativeBias { profile_weights: &weights, ..bias }),
            )
        })
    }

    fn sparse_attention(
        &self,
        op: &SparseAttention,
        batch: &Batch,
        queries: &Tensor,
        views: &[KvView],
    ) -> Tensor {
        let queries = self.card.record().input(queries);
        self.attend_band(op, batch, 0, queries, views)
    }

    fn latent_attention(
        &self,
        op: &LatentAttention,
        batch: &Batch,
        queries: &Tensor,
        view: KvView,
    ) -> Tensor {
        let mut recording = self.card.record();
        let (queries, attention) = (recording.input(queries), &op.attention);
        let out = recording.rows(queries.rows, attention.heads * op.value_up[0].rows);
        // Absorbed queries are several times wider than the hidden state, so few exist at a time.
        let row_words = 2 * attention.heads * (attention.key.len() + attention.value.len());
        let band = (recording.workspace() / row_words).max(1);
        drop(recording);
        for first in (0..queries.rows).step_by(band) {
            let rows = first..queries.rows.min(first + band);
            let absorbed = self.multiply_heads(&op.key_up, &queries.band(rows.clone()), None);
            let latents = self.attend_band(attention, batch, first, absorbed, &[view]);
            let latents = self.card.record().input(&latents);
            self.multiply_heads(&op.value_up, &latents, Some(out.band(rows)));
        }
        Tensor::on_card(out)
    }

    fn kv_runs(&self, heads: usize, keys: &Tensor, values: &Tensor) -> Vec<KvRun> {
        let [keys, values] = self.on_host([keys, values]);
        self.cpu.kv_runs(heads, &keys, &values)
    }

    fn unmasked_attention(&self, queries: &Tensor, runs: &[KvRun]) -> Tensor {
        self.make(&[queries], |recording, queries| recording.unmasked_attention(&queries[0], runs))
    }

    fn top_k_among(
        &self,
        op: &TopK,
        candidates: Candidates,
        batch: &Batch,
        queries: &Tensor,
        head_weights: Option<&Tensor>,
    ) -> Selection {
        if let Some([chosen, nominees]) =
            self.try_top_k(op, &candidates, batch, queries, head_weights)
        {
            candidates.nominate(nominees);
            return chosen;
        }
        let [queries, weights] =
            self.on_host([queries, head_weights.unwrap_or(&Tensor::default())]);
        batch.fetch_kv(&[op.keys]);
        let on_host;
        let candidates = match candidates {
            Candidates::Within(blocks, nominees) => {
                on_host = self.selection_on_host(nominees);
                Candidates::Within(blocks, &on_host)
            }
            others => others,
        };
        self.cpu.top_k_among(op, candidates, batch, &queries, head_weights.and(Some(&weights)))
    }

    fn run_pool(
        &self,
        op: &Pooling,
        batch: &mut Batch,
        values: &Tensor,
        gates: Option<&Tensor>,
    ) -> Tensor {
        self.try_pool(op, batch, values, gates).unwrap_or_else(|| {
            let [values, on_host] = self.on_host([values, gates.unwrap_or(&Tensor::default())]);
            self.cpu.run_pool(op, batch, &values, gates.and(Some(&on_host)))
        })
    }

    fn run_conv1d(&self, op: &Conv1d, batch: &mut Batch, x: &mut Tensor) {
        if self.try_conv1d(op, batch, x).is_none() {
            [*x] = self.on_host([x]);
            self.cpu.run_conv1d(op, batch, x);
        }
    }

    fn run_delta_rule(&self, op: &DeltaRule, batch: &mut Batch, input: DeltaInput) -> Tensor {
        self.try_delta_rule(op, batch, &input).unwrap_or_else(|| {
            let [queries, keys, values, decay_logits, beta_logits] = self.on_host([
                &input.queries,
                &input.keys,
                &input.values,
                &input.decay_logits,
                &input.beta_logits,
            ]);
            self.cpu.run_delta_rule(
                op,
                batch,
                DeltaInput { queries, keys, values, decay_logits, beta_logits },
            )
        })
    }

    fn keep_rows(&self, x: &Tensor, segment: &mut Segment) -> Tensor {
        segment.sequence.depend_on(&self.card);
        let rows = self.select_rows(x, &Vec::from_iter(segment.rows.clone()));
        // The layers that follow need the scratch more, so the rows then wait in RAM.
        let recording = self.card.record();
        if 2 * recording.memory.used(SCRATCH) <= recording.memory.capacity(SCRATCH) {
            return rows;
        }
        drop(recording);
        let [rows] = self.on_host([&rows]);
        rows
    }

    fn is_card(&self) -> bool {
        true
    }

    fn hyper_gains(&self, op: &HyperGains, streams: &Tensor, projection: &mut Tensor) {
        if op.shape.streams <= MAX_STREAMS {
            return self.update_by(projection, streams, |recording, gains, streams| {
                recording.hyper_gains(op, streams, gains)
            });
        }
        let [streams, gains] = self.on_host([streams, projection]);
        *projection = gains;
        self.cpu.hyper_gains(op, &streams, projection);
    }

    fn sum_streams(&self, streams: &Tensor, count: usize, gains: Option<&Tensor>) -> Tensor {
        let inputs: Vec<_> = [streams].into_iter().chain(gains).collect();
        self.make(&inputs, |recording, inputs| {
            recording.sum_streams(&inputs[0], count, inputs.get(1))
        })
    }

    fn mix_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor) {
        *streams = self.make(&[streams, gains, output], |recording, all| {
            recording.mix_streams(&all[0], &all[1], &all[2])
        });
    }

    fn add_to_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor) {
        self.update_by(streams, output, |recording, streams, output| {
            let (gains, add) = (recording.input(gains), Map::new(Function::MultiplyAdd, streams));
            recording.map(
                add.in_groups(output.width),
                &[streams.flat(), output.flat().strided(0), gains.flat().per_group(1)],
            );
        });
    }

    fn gate_by_agreement(&self, keys: &mut Tensor, queries: &Tensor, values: &Tensor) {
        self.update_by(keys, queries, |recording, keys, queries| {
            let values = recording.input(values);
            recording.gate_by_agreement(keys, queries, &values);
        });
    }

    fn residual_attention(&self, op: &ResidualAttention, residuals: &[&Tensor]) -> Tensor {
        self.make(residuals, |recording, residuals| recording.residual_attention(op, residuals))
    }
}
