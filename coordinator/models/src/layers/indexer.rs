//! Indexers, as in DeepSeek's sparse attention: a cheap score for each earlier token, or group of
//! tokens, picks those that the real attention sees.

use anyhow::{Result, ensure};
use coli_device::ops::{Blocks, Candidates, Norm, PoolShape, Rope, Rotation, Selection, TopK};
use coli_device::{KvLayout, KvShape, Tensor, Weight};
use serde::Deserialize;

use super::mixer::Context;
use super::norm::layer_norm;
use super::pool::PooledCache;
use crate::config::within;
use crate::quant::Role;
use crate::scope::Scope;

pub const MAX_GROUP: usize = 4096;
pub const MAX_BUDGET: usize = 1 << 30;

#[derive(Deserialize)]
pub struct IndexConfig {
    hidden_size: usize,
    q_lora_rank: usize,
    index_n_heads: usize,
    pub index_head_dim: usize,
    pub index_topk: usize,
}

/// Ranks keys with queries that are made from the attention's query latent.
pub struct Ranker {
    q_proj: Weight,
    head_weights: Weight,
    top_k: TopK,
    rope: Option<(Rope, Rotation)>,
    pub narrowing: Option<Narrowing>,
}

/// A ranker's part where one layer names the blocks of keys that later ones choose in.
#[derive(Clone, Copy)]
pub enum Narrowing {
    Nominates(Blocks),
    Follows(Blocks),
}

impl Ranker {
    pub fn new(
        scope: &Scope,
        config: &IndexConfig,
        top_k: TopK,
        rope: Option<(Rope, Rotation)>,
    ) -> Result<Self> {
        let (heads, head_dim) = (config.index_n_heads, config.index_head_dim);
        within("index_topk", config.index_topk, 1..=MAX_BUDGET)?;
        scope.attention_cost().add_indexer(heads * head_dim, top_k);
        Ok(Self {
            q_proj: scope.linear("wq_b", heads * head_dim, config.q_lora_rank, Role::Sensitive),
            head_weights: scope.linear("weights_proj", heads, config.hidden_size, Role::Wide),
            top_k,
            rope,
            narrowing: None,
        })
    }

    fn rotate(&self, ctx: &mut Context, heads: &mut Tensor) {
        if let Some((rope, rotation)) = &self.rope {
            ctx.device.rope(*rotation, &ctx.angles(rope), heads);
        }
    }

    pub fn select(&self, ctx: &mut Context, x: &Tensor, query_latent: &Tensor) -> Selection {
        self.top_k.trivial(ctx.batch).unwrap_or_else(|| {
            let [mut queries, weights] =
                ctx.device.products([(&self.q_proj, query_latent), (&self.head_weights, x)]);
            self.rotate(ctx, &mut queries);
            let nominees = &mut ctx.carried.candidates;
            let candidates = match self.narrowing {
                None => Candidates::All,
                Some(Narrowing::Nominates(blocks)) => Candidates::Nominate(blocks, nominees),
                Some(Narrowing::Follows(blocks)) => Candidates::Within(blocks, nominees),
            };
            ctx.device.top_k_among(&self.top_k, candidates, ctx.batch, &queries, Some(&weights))
        })
    }

    /// The count includes the selection and any candidates.
    pub fn scratch_values(&self) -> usize {
        let blocks = |(Narrowing::Nominates(own) | Narrowing::Follows(own))| own.count;
        self.q_proj.rows + (self.top_k.budget + self.narrowing.map_or(0, blocks)).min(1 << 16)
    }
}

/// The indexer of MLA.
pub struct Indexer {
    pub ranker: Ranker,
    pub k_proj: Weight,
    k_norm: Norm,
    /// Where tokens share keys, their pool and the projection to the gates of its softmax.
    pool: Option<(PooledCache, Weight)>,
}

#[derive(Clone, Copy)]
pub struct KeyPooling {
    /// How many tokens share a key.
    pub group: usize,
    /// Whether the tokens after the last whole group are always selected.
    pub keeps_tail: bool,
}

impl Indexer {
    pub fn new(
        scope: &Scope,
        config: &IndexConfig,
        rope: Option<&Rope>,
        pooling: Option<KeyPooling>,
    ) -> Result<Self> {
        let (hidden, width) = (config.hidden_size, config.index_head_dim);
        let group =
            within("index_kpool", pooling.map_or(1, |pooling| pooling.group), 1..=MAX_GROUP)?;
        ensure!(
            rope.map_or(0, Rope::width) <= width && config.index_topk.is_multiple_of(group),
            "config.json's index_head_dim is below qk_rope_head_dim, or its index_topk is no multiple of index_kpool"
        );
        let pool = pooling.map(|_| {
            let shape = PoolShape { group, width, overlapping: false };
            let gates = scope.slice("index_kpool_compress_gate", width, hidden);
            let bias = Some("index_kpool_compress_ape");
            let pool = PooledCache::new(scope, shape, KvLayout::Keys, bias);
            (pool, scope.matrix(gates, Role::Sensitive))
        });
        let unpooled = || scope.kv_cache(KvShape::new(KvLayout::Keys, 1, width));
        let top_k = TopK {
            keys: pool.as_ref().map_or_else(unpooled, |(pool, _)| pool.cache),
            group,
            budget: config.index_topk / group,
            drops_tail: pooling.is_some_and(|pooling| !pooling.keeps_tail),
        };
        let rope = rope.map(|rope| (rope.clone(), Rotation::FirstPairs { head_dim: width }));
        Ok(Self {
            ranker: Ranker::new(scope, config, top_k, rope)?,
            k_proj: scope.linear("wk", width, hidden, Role::Sensitive),
            k_norm: layer_norm(scope, "k_norm", width, 1e-6),
            pool,
        })
    }

    /// `keys` are `x` times [`Self::k_proj`], which is too small for a matmul of its own.
    pub fn select(
        &self,
        ctx: &mut Context,
        x: &Tensor,
        mut keys: Tensor,
        query_latent: &Tensor,
    ) -> Selection {
        let device = ctx.device;
        device.norm(&self.k_norm, &mut keys);
        self.ranker.rotate(ctx, &mut keys);
        match &self.pool {
            Some((pool, gates)) => pool.append(ctx, &keys, Some(&device.linear(gates, x))),
            None => device.kv_append(self.ranker.top_k.keys, ctx.batch, &keys),
        }
        self.ranker.select(ctx, x, query_latent)
    }
}
