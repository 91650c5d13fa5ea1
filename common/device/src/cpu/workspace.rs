//! The memory that attention takes beside its inputs and outputs, for the RAM budget.

use coli_kernels::format::PANEL;

use super::attention::tokens_per_task;
use super::sparse_attention::{KvEntry, LATENT_ROWS_AT_ONCE, RUNS_AT_ONCE};
use crate::ops::{AttentionShape, LatentAttention, SOFTMAX_RUN, SparseAttention};

/// Bytes that do not grow with the tokens in a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    shared: usize,
    per_thread: usize,
    /// What each thread holds for each position of the longest sequence.
    per_position: usize,
}

impl Workspace {
    /// A task holds its queries' scores of one run, and two sums for each.
    pub fn of_attention(shape: AttentionShape) -> Self {
        let queries = tokens_per_task(shape) * (shape.heads / shape.kv_heads);
        let per_thread = 4 * queries * (2 * (shape.head_dim + 2 * PANEL) + SOFTMAX_RUN);
        Self { shared: 0, per_thread, per_position: 0 }
    }

    /// A task lists its entries, in a vector that may have doubled. That is more than an indexer's
    /// scores and their order take.
    pub fn of_sparse_attention(op: &SparseAttention) -> Self {
        let (group, width) = (op.heads / op.kv_heads + PANEL, op.key.end.max(op.value.end));
        let values =
            (group + SOFTMAX_RUN) * (width + 2 * SOFTMAX_RUN) + RUNS_AT_ONCE * group * width;
        Self { shared: 0, per_thread: 4 * values, per_position: 2 * size_of::<KvEntry>() }
    }

    /// The absorbed queries and the attended latents each exist twice while heads are multiplied.
    pub fn of_latent_attention(LatentAttention { attention, .. }: &LatentAttention) -> Self {
        let row = 2 * attention.heads * (attention.key.len() + attention.value.len());
        Self { shared: 4 * LATENT_ROWS_AT_ONCE * row, ..Self::of_sparse_attention(attention) }
    }

    /// Layers run in turn, so together they need only the most that any does.
    pub fn max(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_thread: self.per_thread.max(other.per_thread),
            per_position: self.per_position.max(other.per_position),
        }
    }

    pub fn fixed_bytes(&self, threads: usize) -> u64 {
        self.per_thread.saturating_mul(threads).saturating_add(self.shared) as u64
    }

    pub fn bytes_per_position(&self, threads: usize) -> u64 {
        self.per_position.saturating_mul(threads) as u64
    }
}
