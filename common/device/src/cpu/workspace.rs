//! The memory that attention takes beside its inputs and outputs, for the RAM budget.

use coli_kernels::Scratch;
use coli_kernels::format::PANEL;

use super::attention::tokens_per_task;
use super::runs::runs_in_a_wave;
use super::sparse_attention::{MOST_HEADS_PER_TASK, latent_rows_at_once};
use super::top_k;
use crate::ops::{AttentionShape, LatentAttention, SOFTMAX_RUN, SparseAttention};

/// Bytes that do not grow with the tokens in a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    per_thread: usize,
    /// A weighed run that waits to be folded.
    per_run: usize,
    per_latent_row: usize,
    /// What each thread holds for each position of the longest sequence.
    per_position: usize,
}

impl Workspace {
    /// A task holds its queries' scores and sums of one run.
    pub fn of_attention(shape: AttentionShape) -> Self {
        let queries = tokens_per_task(shape) * (shape.heads / shape.kv_heads);
        let per_run = 4 * queries * (shape.head_dim + PANEL);
        Self { per_thread: per_run + 4 * queries * SOFTMAX_RUN, per_run, ..Self::default() }
    }

    /// A task also holds its queries and one run's entries. An indexer has some rows of scores for
    /// each thread, and ranks one of them.
    pub fn of_sparse_attention(op: &SparseAttention) -> Self {
        let heads = (op.heads / op.kv_heads).next_multiple_of(PANEL).min(MOST_HEADS_PER_TASK);
        let width = op.key.end.max(op.value.end) + 3 * PANEL;
        Self {
            per_thread: 4 * (2 * heads * (width + SOFTMAX_RUN) + SOFTMAX_RUN * width),
            per_run: 4 * heads * (op.value.len() + PANEL),
            per_latent_row: 0,
            per_position: 4 * (top_k::ROWS_PER_THREAD + 1),
        }
    }

    /// A row has its absorbed queries, and its attended latents before and after rounding.
    pub fn of_latent_attention(LatentAttention { attention, .. }: &LatentAttention) -> Self {
        let values = attention.heads * (attention.key.len() + 2 * attention.value.len());
        Self { per_latent_row: 4 * values, ..Self::of_sparse_attention(attention) }
    }

    /// Layers run in turn, so together they need only the most that any does.
    pub fn max(self, other: Self) -> Self {
        Self {
            per_thread: self.per_thread.max(other.per_thread),
            per_run: self.per_run.max(other.per_run),
            per_latent_row: self.per_latent_row.max(other.per_latent_row),
            per_position: self.per_position.max(other.per_position),
        }
    }

    pub fn fixed_bytes(&self, threads: usize) -> u64 {
        let parts = [
            (self.per_thread.saturating_add(Scratch::KEPT_BYTES), threads),
            (self.per_run, runs_in_a_wave(threads)),
            (self.per_latent_row, latent_rows_at_once(threads)),
        ];
        let bytes = parts.map(|(each, count)| each.saturating_mul(count) as u64);
        bytes.into_iter().fold(0, u64::saturating_add)
    }

    pub fn bytes_per_position(&self, threads: usize) -> u64 {
        self.per_position.saturating_mul(threads) as u64
    }
}
