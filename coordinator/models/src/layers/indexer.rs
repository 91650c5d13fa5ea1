//! Indexers: a cheap score for each earlier token, or group of tokens, picks those that the real
//! attention sees.

use anyhow::{Result, ensure};
use coli_kernels::format::PANEL;
use coli_kernels::{Rows, ThreadPool, vector};
use serde::Deserialize;

use super::config::within;
use super::gathered::{across_or_within, append, owners};
use super::norm::LayerNorm;
use super::pool::{Pool, PoolShape};
use super::rope::Angles;
use crate::model::{Batch, Compute, Linear, Role, Scope};
use crate::state::{Log, LogId, LogShape, Order};

/// Keys whose scores, for all heads, stay in the second cache.
const KEYS_PER_TASK: usize = 512;
pub const MAX_GROUP: usize = 4096;
pub const MAX_BUDGET: usize = 1 << 30;

/// For each row, the groups of tokens that it attends to. The default is every token.
#[derive(Default)]
pub struct Selection {
    /// `None` where everything fits the budget.
    rows: Vec<Option<Vec<u32>>>,
    group: usize,
    drops_tail: bool,
}

impl Selection {
    /// Of the `complete` groups that the row can see, in rising order.
    pub fn groups(&self, row: usize, complete: usize) -> impl Iterator<Item = usize> {
        let chosen = self.rows.get(row).and_then(Option::as_ref);
        let all = 0..if chosen.is_some() { 0 } else { complete };
        all.chain(chosen.into_iter().flatten().map(|&group| group as usize))
    }

    /// The tokens of those groups, and then the tail that fills no group yet.
    pub fn tokens(&self, row: usize, position: usize) -> impl Iterator<Item = usize> {
        let (group, seen) = (self.group.max(1), position + 1);
        let tail = if self.drops_tail { seen } else { seen / group * group }..seen;
        let tokens = move |index| index * group..(index + 1) * group;
        self.groups(row, seen / group).flat_map(tokens).chain(tail)
    }
}

/// Ranks keys by the sum over heads of `weight * relu(query . key)`.
#[derive(Clone, Copy)]
pub struct Ranking {
    /// In [`Order::Keys`].
    pub keys: LogId,
    /// Tokens to a key.
    pub group: usize,
    /// In keys.
    pub budget: usize,
}

impl Ranking {
    /// `ask` gives the queries and any weights of their heads. It is not called while every key
    /// fits the budget.
    pub fn select(
        self,
        compute: Compute,
        batch: &Batch,
        ask: impl FnOnce() -> (Rows, Option<Rows>),
    ) -> Selection {
        let visible = |row: usize| (batch.positions[row] + 1) / self.group;
        let mut rows = vec![None; batch.tokens.len()];
        let crowded: Vec<_> =
            rows.iter_mut().enumerate().filter(|&(row, _)| visible(row) > self.budget).collect();
        if !crowded.is_empty() {
            let ((queries, weights), owners) = (ask(), owners(batch));
            across_or_within(compute.thread_pool, crowded, |(row, chosen)| {
                let (keys, weights) =
                    (owners[row].log(self.keys), weights.as_ref().map(|all| &all[row]));
                let merits =
                    merits(compute.thread_pool, keys, visible(row), &queries[row], weights);
                let best = vector::top_indices(&merits, self.budget);
                *chosen = Some(best.into_iter().map(|key| key as u32).collect());
            });
        }
        Selection { rows, group: self.group, drops_tail: false }
    }
}

fn merits(
    thread_pool: &ThreadPool,
    keys: &Log,
    count: usize,
    query: &[f32],
    weights: Option<&[f32]>,
) -> Vec<f32> {
    let heads: Vec<_> = query.chunks(keys.shape().width).collect();
    let mut merits = vec![0.0; count];
    thread_pool.for_each(merits.chunks_mut(KEYS_PER_TASK).enumerate(), |(task, merits)| {
        let (first, count) = (task * KEYS_PER_TASK, merits.len());
        let mut scores = Rows::zeros(heads.len(), count.next_multiple_of(PANEL));
        keys.scores(0, first..first + count, &heads, &mut scores.tile());
        for (head, scores) in scores.iter().enumerate() {
            let weight = weights.map_or(1.0, |weights| weights[head]);
            vector::combine(merits, &scores[..count], |merit, score| {
                merit + weight * score.max(0.0)
            });
        }
    });
    merits
}

#[derive(Deserialize)]
pub struct IndexConfig {
    hidden_size: usize,
    q_lora_rank: usize,
    index_n_heads: usize,
    pub index_head_dim: usize,
    pub index_topk: usize,
}

/// An indexer's queries, made from the attention's query latent, and the weights of their heads.
pub struct LatentQueries {
    queries: Linear,
    weights: Linear,
    head_dim: usize,
    scratch_values: usize,
}

impl LatentQueries {
    pub fn new(scope: &Scope, config: &IndexConfig) -> Result<Self> {
        let (heads, head_dim) = (config.index_n_heads, config.index_head_dim);
        let budget = within("index_topk", config.index_topk, 1..=MAX_BUDGET)?;
        Ok(Self {
            queries: scope.linear("wq_b", heads * head_dim, config.q_lora_rank, Role::Sensitive),
            weights: scope.linear("weights_proj", heads, config.hidden_size, Role::Wide),
            head_dim,
            scratch_values: heads * head_dim + budget.min(1 << 16),
        })
    }

    /// `rotate` gets each head, after its row.
    pub fn ask(
        &self,
        compute: Compute,
        (input, latent): (&Rows, &Rows),
        rotate: impl Fn(usize, &mut [f32]) + Sync,
    ) -> (Rows, Option<Rows>) {
        let mut queries = self.queries.forward(compute, latent);
        queries.update(compute.thread_pool, |index, row| {
            row.chunks_mut(self.head_dim).for_each(|head| rotate(index, head));
        });
        (queries, Some(self.weights.forward(compute, input)))
    }

    /// With the selection.
    pub fn scratch_values(&self) -> usize {
        self.scratch_values
    }
}

/// The indexer of latent attention.
pub struct TokenIndexer {
    pub queries: LatentQueries,
    key: Linear,
    key_norm: LayerNorm,
    /// With the gates of its softmax.
    pool: Option<(Pool, Linear)>,
    ranking: Ranking,
    drops_tail: bool,
}

/// Tokens that share a key.
#[derive(Clone, Copy)]
pub struct KeyPooling {
    pub group: usize,
    /// Whether the tokens after the last whole group are always selected.
    pub keeps_tail: bool,
}

impl TokenIndexer {
    /// `rotated` leading values of each head carry the position.
    pub fn new(
        scope: &Scope,
        config: &IndexConfig,
        rotated: usize,
        pooling: Option<KeyPooling>,
    ) -> Result<Self> {
        let (hidden, width) = (config.hidden_size, config.index_head_dim);
        let group =
            within("index_kpool", pooling.map_or(1, |pooling| pooling.group), 1..=MAX_GROUP)?;
        ensure!(
            rotated <= width && config.index_topk.is_multiple_of(group),
            "config.json's index_head_dim is below qk_rope_head_dim, or its index_topk is no multiple of index_kpool"
        );
        let pool = pooling.map(|_| {
            let shape = PoolShape { group, width, overlapping: false, order: Order::Keys };
            let gates = scope.slice("index_kpool_compress_gate", width, hidden);
            let pool = Pool::new(scope, shape, Some("index_kpool_compress_ape"));
            (pool, scope.matrix(gates, Role::Sensitive))
        });
        let unpooled = || scope.log(LogShape::new(Order::Keys, 1, width));
        let keys = pool.as_ref().map_or_else(unpooled, |(pool, _)| pool.log);
        Ok(Self {
            queries: LatentQueries::new(scope, config)?,
            key: scope.linear("wk", width, hidden, Role::Sensitive),
            key_norm: LayerNorm::new(scope, "k_norm", width, 1e-6),
            pool,
            ranking: Ranking { keys, group, budget: config.index_topk / group },
            drops_tail: pooling.is_some_and(|pooling| !pooling.keeps_tail),
        })
    }

    pub fn select(
        &self,
        compute: Compute,
        (input, latent): (&Rows, &Rows),
        batch: &mut Batch,
        angles: Option<&Angles>,
    ) -> Selection {
        let rotate = |row, head: &mut [f32]| {
            if let Some(angles) = angles {
                angles.rotate_first_pairs(row, head);
            }
        };
        let mut keys = self.key.forward(compute, input);
        keys.update(compute.thread_pool, |row, key| {
            self.key_norm.apply(key);
            rotate(row, key);
        });
        match &self.pool {
            Some((pool, gates)) => {
                pool.append(batch, (&keys, Some(&gates.forward(compute, input))), |_, _| ());
            }
            None => append(batch, self.ranking.keys, &keys),
        }
        let ask = || self.queries.ask(compute, (input, latent), rotate);
        Selection { drops_tail: self.drops_tail, ..self.ranking.select(compute, batch, ask) }
    }
}
