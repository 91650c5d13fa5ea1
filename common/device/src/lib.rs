//! The operations that layers are made of, the state that they keep, and the devices that run them.
//!
//! This crate knows no model family, file or expert.

mod batch;
mod cpu;
mod gate;
pub mod gpu;
mod kv_cache;
mod kv_run;
mod offload;
pub mod ops;
mod page;
mod sequence;
mod tensor;
mod trial;
mod weights;

use std::ops::Range;

use anyhow::Result;
use coli_host::Buffer;
use coli_kernels::{Activation, Form, Rows};

pub use batch::{Batch, Segment};
pub use cpu::{Cpu, Workspace};
pub use gate::{Gate, softplus};
pub use kv_cache::{KvLayout, KvShape};
pub use kv_run::KvRun;
pub use offload::{DenseCounts, MatmulGroup, NumberedWeight, Offload};
use ops::{
    Attention, Candidates, Conv1d, DeltaInput, DeltaRule, HyperGains, KvView, LatentAttention,
    Norm, Pooling, RelativeBias, ResidualAttention, Rope, Rotation, Sections, Selection,
    SparseAttention, TopK, Unary,
};
pub use page::live_bytes;
pub use sequence::{KvId, RecurrentId, Sequence, StateLayout};
pub use tensor::{ExpertInput, Readout, Rounded, Tensor};
pub use weights::{Arena, Integers, Region, Vector, Weight};

/// Something that computes. Every device gives the scalar kernel's bits, and a row's result depends
/// on its own sequence alone, however that is cut into steps.
///
/// Operations may only be queued, so they cannot fail. [`Self::read_all`] waits for them, and
/// reports any error.
pub trait Device: Send + Sync {
    /// Takes over the bytes of every weight in `arena`.
    fn upload(&self, arena: &Arena, bytes: Buffer) -> Result<()>;

    fn write(&self, rows: Rows) -> Tensor;

    /// Reads tensors in one wait, and with them `input` as the activations that experts multiply.
    fn read_all(&self, tensors: Vec<Tensor>, input: Option<(&Tensor, Form)>) -> Result<Readout>;

    /// Takes tensors and a selection off this device, so that the CPU can go on with them.
    fn hand_to_cpu(&self, tensors: Vec<&mut Tensor>, selection: &mut Selection) -> Result<()>;

    fn copy(&self, x: &Tensor) -> Tensor;

    fn select_rows(&self, x: &Tensor, rows: &[usize]) -> Tensor;

    /// Cuts each row into `heads` equal parts, and keeps these columns of each.
    fn select_columns(&self, x: &Tensor, heads: usize, columns: Range<usize>) -> Tensor;

    /// Joins tensors side by side, head by head: first every tensor's first head, and so on.
    fn concat(&self, parts: &[&Tensor], heads: usize) -> Tensor;

    /// Each token's row of an embedding table.
    fn embed(&self, table: &Weight, tokens: &[u32]) -> Tensor;

    /// Multiplies each weight by its input. Products that share an input round it once.
    fn matmul(&self, products: &[(&Weight, &Tensor)]) -> Vec<Tensor>;

    /// A block-diagonal matmul, with one weight for each head of a row. A weight takes the start of
    /// its head, and the rest of that head follows the product unchanged.
    fn matmul_heads(&self, weights: &[Weight], x: &Tensor) -> Tensor;

    fn map(&self, op: Unary, x: &mut Tensor);

    fn add_bias(&self, bias: &Vector, x: &mut Tensor);

    /// `x += scale * other`
    fn add_scaled(&self, x: &mut Tensor, scale: f32, other: &Tensor);

    /// Multiplies each row by its own number in one column of `factors`.
    fn scale_rows(&self, x: &mut Tensor, factors: &Tensor, column: usize);

    /// The gated linear unit of an MLP, such as SwiGLU. The result replaces `gate`.
    fn glu(&self, activation: Activation, gate: &mut Tensor, up: &Tensor);

    /// `x *= function(gates)`
    fn gate(&self, function: Gate, x: &mut Tensor, gates: &Tensor);

    fn norm(&self, norm: &Norm, x: &mut Tensor);

    /// The cosines and then the sines of each position, for [`Self::rope`].
    fn rope_angles(&self, rope: &Rope, positions: &[usize]) -> Tensor;

    /// As [`Self::rope_angles`], for M-RoPE's three positions of a token.
    fn mrope_angles(&self, rope: &Rope, sections: Sections, positions: &[[usize; 3]]) -> Tensor;

    fn rope(&self, rotation: Rotation, angles: &Tensor, x: &mut Tensor);

    /// Appends a row of `entries` for each token of the batch that completes an entry of the cache.
    fn kv_append(&self, cache: KvId, batch: &mut Batch, entries: &Tensor);

    /// Causal grouped-query attention (GQA) over keys and values that have been appended.
    fn attention(
        &self,
        op: &Attention,
        batch: &Batch,
        queries: &Tensor,
        bias: Option<RelativeBias>,
    ) -> Tensor;

    /// Attention over the entries that `views` show to each token, in that order.
    fn sparse_attention(
        &self,
        op: &SparseAttention,
        batch: &Batch,
        queries: &Tensor,
        views: &[KvView],
    ) -> Tensor;

    fn latent_attention(
        &self,
        op: &LatentAttention,
        batch: &Batch,
        queries: &Tensor,
        view: KvView,
    ) -> Tensor;

    /// Lays out keys and values of `heads` heads for [`Self::unmasked_attention`]. This waits.
    fn kv_runs(&self, heads: usize, keys: &Tensor, values: &Tensor) -> Vec<KvRun>;

    /// Attention of each query over all of `runs`, scaled by the root of a head's width.
    fn unmasked_attention(&self, queries: &Tensor, runs: &[KvRun]) -> Tensor;

    /// An indexer's choice of keys. Without `head_weights` every head counts alike.
    fn top_k(
        &self,
        op: &TopK,
        batch: &Batch,
        queries: &Tensor,
        head_weights: Option<&Tensor>,
    ) -> Selection {
        self.top_k_among(op, Candidates::All, batch, queries, head_weights)
    }

    fn top_k_among(
        &self,
        op: &TopK,
        candidates: Candidates,
        batch: &Batch,
        queries: &Tensor,
        head_weights: Option<&Tensor>,
    ) -> Selection;

    /// Gives a row for each group of tokens that the batch completes. Without gates it is a mean.
    fn pool(
        &self,
        op: &Pooling,
        batch: &mut Batch,
        values: &Tensor,
        gates: Option<&Tensor>,
    ) -> Tensor {
        trial::note(self, op, batch, &Vec::from_iter([values].into_iter().chain(gates)));
        self.run_pool(op, batch, values, gates)
    }

    fn conv1d(&self, op: &Conv1d, batch: &mut Batch, x: &mut Tensor) {
        trial::note(self, op, batch, &[x]);
        self.run_conv1d(op, batch, x);
    }

    /// Several convolutions, which a device may run together.
    fn conv1ds(&self, batch: &mut Batch, all: &mut [(&Conv1d, &mut Tensor)]) {
        all.iter_mut().for_each(|(op, x)| self.conv1d(op, batch, x));
    }

    fn delta_rule(&self, op: &DeltaRule, batch: &mut Batch, input: DeltaInput) -> Tensor {
        let DeltaInput { queries, keys, values, decay_logits, beta_logits } = &input;
        trial::note(self, op, batch, &[queries, keys, values, decay_logits, beta_logits]);
        self.run_delta_rule(op, batch, input)
    }

    /// The arithmetic of [`Self::pool`]. Layers call that, so that a trial can be taken back.
    fn run_pool(
        &self,
        op: &Pooling,
        batch: &mut Batch,
        values: &Tensor,
        gates: Option<&Tensor>,
    ) -> Tensor;

    fn run_conv1d(&self, op: &Conv1d, batch: &mut Batch, x: &mut Tensor);

    fn run_delta_rule(&self, op: &DeltaRule, batch: &mut Batch, input: DeltaInput) -> Tensor;

    /// A copy of a segment's rows, which may outlast the step.
    fn keep_rows(&self, x: &Tensor, segment: &mut Segment) -> Tensor {
        self.select_rows(x, &Vec::from_iter(segment.rows.clone()))
    }

    fn is_card(&self) -> bool {
        false
    }

    /// Turns a projection of `streams` into the gains of a hyper-connection, in place.
    fn hyper_gains(&self, op: &HyperGains, streams: &Tensor, projection: &mut Tensor);

    /// Adds up a row's `count` residual streams, weighted by its first gains, or else averages them.
    fn sum_streams(&self, streams: &Tensor, count: usize, gains: Option<&Tensor>) -> Tensor;

    /// Mixes the residual streams and adds `output` to each, by the gains of [`Self::hyper_gains`].
    fn mix_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor);

    /// Adds `output` to each residual stream, times that stream's gain.
    fn add_to_streams(&self, streams: &mut Tensor, gains: &Tensor, output: &Tensor);

    /// Replaces each stream's key by the row's value, gated by how well key and query agree.
    fn gate_by_agreement(&self, keys: &mut Tensor, queries: &Tensor, values: &Tensor);

    /// A softmax-weighted mix of the same row of each of `residuals`.
    fn residual_attention(&self, op: &ResidualAttention, residuals: &[&Tensor]) -> Tensor;
}

impl dyn Device + '_ {
    pub fn read(&self, tensor: Tensor) -> Result<Rows> {
        Ok(self.read_all(vec![tensor], None)?.tensors.remove(0))
    }

    pub fn linear(&self, weight: &Weight, x: &Tensor) -> Tensor {
        let [output] = self.linears([weight], x);
        output
    }

    /// Several matmuls of one input, which a device runs together.
    pub fn linears<const N: usize>(&self, weights: [&Weight; N], x: &Tensor) -> [Tensor; N] {
        self.products(weights.map(|weight| (weight, x)))
    }

    /// The same for matmuls that each have their own input.
    pub fn products<const N: usize>(&self, products: [(&Weight, &Tensor); N]) -> [Tensor; N] {
        let mut outputs = self.matmul(&products).into_iter();
        std::array::from_fn(|_| outputs.next().unwrap_or_default())
    }

    pub fn normed(&self, norm: &Norm, x: &Tensor) -> Tensor {
        let mut copy = self.copy(x);
        self.norm(norm, &mut copy);
        copy
    }

    pub fn add(&self, x: &mut Tensor, other: &Tensor) {
        self.add_scaled(x, 1.0, other);
    }
}
