//! The CPU as a device. Its operations run at once, on the thread pool.

mod attention;
mod conv1d;
mod delta_rule;
mod heads;
#[cfg(test)]
mod many_cores;
mod matmul;
mod norm;
mod online_softmax;
mod pool;
mod rope;
mod runs;
mod sparse_attention;
mod streams;
#[cfg(test)]
mod tests;
mod top_k;
mod unmasked_attention;
mod workspace;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coli_host::Buffer;
use coli_kernels::{Activation, Activations, Form, Rows, ThreadPool, vector};

use crate::gate::gelu;
use crate::kv_cache::HeadWrite;
use crate::ops::{
    Attention, Candidates, Conv1d, DeltaInput, DeltaRule, HyperGains, KvView, LatentAttention,
    Norm, Pooling, RelativeBias, ResidualAttention, Rope, Rotation, Sections, Selection,
    SparseAttention, TopK, Unary,
};
use crate::{
    Arena, Batch, Device, ExpertInput, Gate, KvId, KvRun, Readout, Tensor, Vector, Weight, trial,
};
pub use workspace::Workspace;

/// Fewer values than this are appended to a KV cache sooner than they are handed to other threads.
const LEAST_SHARED_KV_VALUES: usize = 4096;

pub struct Cpu {
    threads: Arc<ThreadPool>,
    /// Activations stay in f32, and are multiplied by dequantised weights.
    exact: bool,
    offload: Option<Arc<dyn crate::Offload>>,
}

impl Cpu {
    pub fn new(threads: Arc<ThreadPool>, exact: bool) -> Self {
        Self { threads, exact, offload: None }
    }

    /// Like every operation, this leaves no tiny value in the tensor; see [`vector::flush`].
    #[track_caller]
    fn update(&self, x: &mut Tensor, task: impl Fn(usize, &mut [f32]) + Sync) {
        x.rows.update(&self.threads, |row, values| {
            task(row, values);
            vector::flush_all(values);
        });
    }

    /// A new tensor, whose zeroed rows `task` fills.
    #[track_caller]
    fn fill(&self, rows: usize, width: usize, task: impl Fn(usize, &mut [f32]) + Sync) -> Tensor {
        self.gather(rows, width, |row, values| {
            task(row, values);
            vector::flush_all(values);
        })
    }

    /// As [`Self::fill`], for a task that only copies.
    #[track_caller]
    fn gather(&self, rows: usize, width: usize, task: impl Fn(usize, &mut [f32]) + Sync) -> Tensor {
        Tensor::from(Rows::build(&self.threads, rows, width, task))
    }
}

impl Device for Cpu {
    fn upload(&self, arena: &Arena, bytes: Buffer) -> Result<()> {
        arena.fill(bytes);
        Ok(())
    }

    fn write(&self, rows: Rows) -> Tensor {
        let mut tensor = Tensor::from(rows);
        self.update(&mut tensor, |_, _| ());
        tensor
    }

    fn read_all(&self, tensors: Vec<Tensor>, input: Option<(&Tensor, Form)>) -> Result<Readout> {
        let input = input.map(|(x, form)| Activations::new(&self.threads, &x.rows, form));
        Ok(Readout {
            tensors: tensors.into_iter().map(|tensor| tensor.rows).collect(),
            input: input.map(|rows| ExpertInput { rows, on_card: None }),
        })
    }

    fn hand_to_cpu(&self, _: Vec<&mut Tensor>, _: &mut Selection) -> Result<()> {
        Ok(())
    }

    fn copy(&self, x: &Tensor) -> Tensor {
        self.gather(x.rows.len(), x.width(), |row, out| out.copy_from_slice(&x.rows[row]))
    }

    fn select_rows(&self, x: &Tensor, rows: &[usize]) -> Tensor {
        self.gather(rows.len(), x.width(), |row, out| out.copy_from_slice(&x.rows[rows[row]]))
    }

    fn select_columns(&self, x: &Tensor, heads: usize, columns: Range<usize>) -> Tensor {
        self.gather(x.rows.len(), heads * columns.len(), |row, out| {
            for (out, head) in
                out.chunks_mut(columns.len()).zip(x.rows[row].chunks(x.width() / heads))
            {
                out.copy_from_slice(&head[columns.clone()]);
            }
        })
    }

    fn concat(&self, parts: &[&Tensor], heads: usize) -> Tensor {
        let (rows, width) = (parts[0].rows.len(), parts.iter().map(|part| part.width()).sum());
        self.gather(rows, width, |row, out| {
            let mut at = 0;
            for head in 0..heads {
                for part in parts {
                    let head_dim = part.width() / heads;
                    out[at..][..head_dim]
                        .copy_from_slice(&part.rows[row][head * head_dim..][..head_dim]);
                    at += head_dim;
                }
            }
        })
    }

    fn embed(&self, table: &Weight, tokens: &[u32]) -> Tensor {
        let matrix = table.matrix();
        self.fill(tokens.len(), table.cols, |row, out| matrix.read_row(tokens[row] as usize, out))
    }

    fn matmul(&self, products: &[(&Weight, &Tensor)]) -> Vec<Tensor> {
        matmul::run(self, products.iter().copied())
    }

    fn matmul_heads(&self, weights: &[Weight], x: &Tensor) -> Tensor {
        Tensor::from(heads::matmul(self, weights, x.rows.values(), x.width()))
    }

    fn map(&self, op: Unary, x: &mut Tensor) {
        self.update(x, |_, row| match op {
            Unary::Scale(factor) => vector::scale(row, factor),
            Unary::Clamp(bound) => vector::map(row, |value| value.clamp(-bound, bound)),
            Unary::SoftCap(cap) => vector::map(
                row,
                #[inline(always)]
                move |value| cap * vector::tanh(value / cap),
            ),
            Unary::Sigmoid => vector::map(row, vector::sigmoid),
            Unary::Silu => vector::map(row, vector::silu),
            Unary::Gelu => vector::map(row, gelu),
            Unary::TanhGelu => vector::map(row, vector::gelu_tanh),
        });
    }

    fn add_bias(&self, bias: &Vector, x: &mut Tensor) {
        self.update(x, |_, row| vector::add_scaled(row, 1.0, bias));
    }

    fn add_scaled(&self, x: &mut Tensor, scale: f32, other: &Tensor) {
        self.update(x, |row, values| vector::add_scaled(values, scale, &other.rows[row]));
    }

    fn scale_rows(&self, x: &mut Tensor, factors: &Tensor, column: usize) {
        self.update(x, |row, values| vector::scale(values, factors.rows[row][column]));
    }

    fn glu(&self, activation: Activation, gate: &mut Tensor, up: &Tensor) {
        self.update(gate, |row, gate| activation.apply(gate, &up.rows[row]));
    }

    fn gate(&self, function: Gate, x: &mut Tensor, gates: &Tensor) {
        self.update(x, |row, values| function.apply(values, &gates.rows[row]));
    }

    fn norm(&self, norm: &Norm, x: &mut Tensor) {
        self.update(x, |_, row| norm::apply(norm, row));
    }

    fn rope_angles(&self, rope: &Rope, positions: &[usize]) -> Tensor {
        self.fill(positions.len(), rope.width(), |row, out| {
            rope::angles(rope, |_| positions[row], out)
        })
    }

    fn mrope_angles(&self, rope: &Rope, sections: Sections, positions: &[[usize; 3]]) -> Tensor {
        self.fill(positions.len(), rope.width(), |row, out| {
            rope::angles(rope, |pair| positions[row][sections.axis(pair)], out)
        })
    }

    fn rope(&self, rotation: Rotation, angles: &Tensor, x: &mut Tensor) {
        self.update(x, |row, heads| rope::rotate(rotation, &angles.rows[row], heads));
    }

    fn kv_append(&self, cache: KvId, batch: &mut Batch, entries: &Tensor) {
        let (mut rest, mut writes) = (entries.rows.values(), Vec::new());
        for segment in &mut batch.segments {
            let cache = segment.sequence.kv_mut(cache);
            let tokens = batch.positions[segment.rows.end - 1] + 1;
            let completed = tokens / cache.shape().tokens_per_entry - cache.len();
            let own;
            (own, rest) = rest.split_at(completed * entries.width());
            writes.extend(cache.grow(own));
        }
        match entries.rows.values().len() < LEAST_SHARED_KV_VALUES {
            true => writes.into_iter().for_each(HeadWrite::run),
            false => self.threads.for_each(writes, HeadWrite::run),
        }
    }

    fn attention(
        &self,
        op: &Attention,
        batch: &Batch,
        queries: &Tensor,
        bias: Option<RelativeBias>,
    ) -> Tensor {
        Tensor::from(attention::run(self, op, batch, &queries.rows, bias))
    }

    fn sparse_attention(
        &self,
        op: &SparseAttention,
        batch: &Batch,
        queries: &Tensor,
        views: &[KvView],
    ) -> Tensor {
        Tensor::from(sparse_attention::run(self, op, batch, 0, &queries.rows, views))
    }

    fn latent_attention(
        &self,
        op: &LatentAttention,
        batch: &Batch,
        queries: &Tensor,
        view: KvView,
    ) -> Tensor {
        Tensor::from(sparse_attention::latent(self, op, batch, &queries.rows, view))
    }

    fn kv_runs(&self, heads: usize, keys: &Tensor, values: &Tensor) -> Vec<KvRun> {
        KvRun::all(&self.threads, heads, &keys.rows, &values.rows)
    }

    fn unmasked_attention(&self, queries: &Tensor, runs: &[KvRun]) -> Tensor {
        Tensor::from(unmasked_attention::run(&self.threads, &queries.rows, runs))
    }

    fn top_k_among(
        &self,
        op: &TopK,
        candidates: Candidates,
        batch: &Batch,
        queries: &Tensor,
        head_weights: Option<&Tensor>,
    ) -> Selection {
        top_k::run(
            self,
            op,
            candidates,
            batch,
            &queries.rows,
            head_weights.map(|weights| &weights.rows),
        )
    }

    fn run_pool(
        &self,
        op: &Pooling,
        batch: &mut Batch,
        values: &Tensor,
        gates: Option<&Tensor>,
    ) -> Tensor {
        Tensor::from(pool::run(op, batch, &values.rows, gates.map(|gates| &gates.rows)))
    }

    fn run_conv1d(&self, op: &Conv1d, batch: &mut Batch, x: &mut Tensor) {
        conv1d::run(self, batch, &mut [(op, x)]);
    }

    fn conv1ds(&self, batch: &mut Batch, all: &mut [(&Conv1d, &mut Tensor)]) {
        all.iter().for_each(|(op, x)| trial::note(self, *op, batch, &[x]));
        conv1d::run(self, batch, all);
    }

    fn run_delta_rule(&self, op: &DeltaRule, batch: &mut Batch, input: DeltaInput) -> Tensor {
        Tensor::from(delta_rule::run(self, op, batch, &input))
    }

    fn hyper_gains(&self, op: &HyperGains, streams: &Tensor, projection: &mut Tensor) {
        let rows = projection.rows.iter_mut().zip(streams.rows.iter());
        self.threads.for_each(rows, |(gains, streams)| streams::hyper_gains(op, streams, gains));
    }

    fn sum_streams(&self, streams: &Tensor, count: usize, gains: Option<&Tensor>) -> Tensor {
        self.fill(streams.rows.len(), streams.width() / count, |row, sum| {
            streams::sum(&streams.rows[row], gains.map(|gains| &gains.rows[row]), sum);
        })
    }

    fn mix_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor) {
        self.update(streams, |row, streams| {
            streams::mix(streams, &gains.rows[row], &output.rows[row])
        });
    }

    fn add_to_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor) {
        self.update(streams, |row, streams| {
            for (stream, &gain) in streams.chunks_mut(output.width()).zip(&gains.rows[row]) {
                vector::add_scaled(stream, gain, &output.rows[row]);
            }
        });
    }

    fn gate_by_agreement(&self, keys: &mut Tensor, queries: &Tensor, values: &Tensor) {
        self.update(keys, |row, keys| {
            streams::gate_by_agreement(keys, &queries.rows[row], &values.rows[row]);
        });
    }

    fn residual_attention(&self, op: &ResidualAttention, residuals: &[&Tensor]) -> Tensor {
        let mut query = op.query.to_vec();
        vector::multiply(&mut query, &op.key_norm_weight);
        vector::flush_all(&mut query);
        self.fill(residuals[0].rows.len(), query.len(), |row, out| {
            let own = residuals.iter().map(|residual| &residual.rows[row]);
            streams::attend(own, &query, op.epsilon, out);
        })
    }
}
