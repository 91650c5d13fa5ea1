//! DeepSeek V4: attention over a short window and over compressed groups of earlier tokens, with
//! hyper-connections. The first layers route by token id.

use anyhow::{Result, ensure};
use coli_device::ops::{KvView, Norm, PoolShape, Rope, Rotation, Selection, SparseAttention, TopK};
use coli_device::{KvId, KvLayout, KvShape, Tensor, Weight, Workspace};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use crate::config::{BaseConfig, clamped_silu, of_layer, only, parse, positive, within};
use crate::layers::hyper::Mhc;
use crate::layers::indexer::{IndexConfig, MAX_GROUP, Ranker};
use crate::layers::mixer::{Context, Mixer};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::Moe;
use crate::layers::norm::rms_norm;
use crate::layers::pool::{PoolFinish, PooledCache};
use crate::layers::rope::{RopeConfig, unscaled_rope};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::quant::Role;
use crate::scope::{ExpertShape, Scope};
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

/// The config marks the layers with an indexer, whose groups overlap, by this ratio alone.
const INDEXED_RATIO: usize = 4;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    rms_norm_eps: Option<f32>,
    num_attention_heads: usize,
    head_dim: usize,
    qk_rope_head_dim: usize,
    q_lora_rank: usize,
    o_groups: usize,
    o_lora_rank: usize,
    sliding_window: usize,
    /// How many tokens make a compressed entry, or 0 where a layer has only its window.
    compress_ratios: Vec<usize>,
    compress_rope_theta: Option<f64>,
    n_routed_experts: usize,
    n_shared_experts: Option<usize>,
    num_experts_per_tok: usize,
    num_hash_layers: Option<usize>,
    moe_intermediate_size: usize,
    scoring_func: Option<Scoring>,
    routed_scaling_factor: Option<f32>,
    swiglu_limit: Option<f32>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "hidden_act", "silu")?;
    only(json, "num_key_value_heads", 1)?;
    only(json, "norm_topk_prob", true)?;
    let (config, base): (Config, BaseConfig) = (parse(json)?, parse(json)?);
    let (index, rope): (IndexConfig, RopeConfig) = (parse(json)?, parse(json)?);
    let (mhc, activation) =
        (Mhc::parse(json, config.epsilon())?, clamped_silu(config.swiglu_limit)?);
    let rotated = within(
        "qk_rope_head_dim",
        config.qk_rope_head_dim,
        0..=config.head_dim.min(index.index_head_dim),
    )?;
    let window_rope = unscaled_rope(rotated, rope.base(10_000.0))?;
    let long_rope =
        rope.scaled_frequencies(rotated, config.compress_rope_theta.unwrap_or(160_000.0))?;

    root.skip("mtp.");
    let blocks = root.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        let ratio = of_layer("compress_ratios", &config.compress_ratios, layer)?;
        let rope = if within("compress_ratios", ratio, 0..=MAX_GROUP)? == 0 {
            &window_rope
        } else {
            &long_rope
        };
        let mixer = CompressedAttention::new(&scope.at("attn"), &config, &index, ratio, rope)?;
        let moe = config.moe(&scope.at("ffn"), layer, activation)?;
        let first = mhc.connection(&scope, "hc_attn", "attn_norm");
        Ok(Block::new(first, Box::new(mixer), mhc.connection(&scope, "hc_ffn", "ffn_norm"), moe))
    })?;
    let exit = mhc.head(root, "norm");
    let mut ends = EmbeddingAndHead::new(&base, &root.at("embed"), &root.at("head"), exit);
    ends.streams = mhc.shape.streams;
    Ok(Transformer::new(&base, ends, blocks)?.into())
}

impl Config {
    fn epsilon(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    fn moe(&self, scope: &Scope, layer: usize, activation: Activation) -> Result<Moe> {
        let (count, top_k, names) =
            (self.n_routed_experts, self.num_experts_per_tok, MlpNames::NUMBERED);
        let (width, inner) = (self.hidden_size, self.moe_intermediate_size);
        scope.experts(layer, ExpertShape { count, width, inner, activation }, names.experts(scope));
        let gate = scope.at("gate");
        let choice = if layer < self.num_hash_layers.unwrap_or(3) {
            Choice::Table(gate.integers("tid2eid", &[self.vocab_size, top_k]))
        } else {
            Choice::Biased(gate.vector("bias", &[count]))
        };
        let routing = Routing {
            scale: self.routed_scaling_factor.unwrap_or(1.5),
            ..Routing::new(count, top_k, self.scoring_func.unwrap_or(Scoring::SqrtSoftplus), true)
        };
        let inner = self.n_shared_experts.unwrap_or(1) * inner;
        let shared = Mlp::new(&scope.at("shared_experts"), names, width, inner, activation);
        Ok(Moe::new(Router::new(&gate, width, routing, choice)?, [shared]))
    }
}

/// Makes one entry of each group of tokens, placed at the group's first position.
struct Compressor {
    value: Weight,
    gate: Weight,
    pool: PooledCache,
}

impl Compressor {
    fn new(
        scope: &Scope,
        config: &Config,
        shape: PoolShape,
        layout: KvLayout,
        rope: &Rope,
    ) -> Self {
        let scope = scope.at("compressor");
        let [value, gate] = ["wkv", "wgate"].map(|name| {
            scope.linear(name, shape.input_width(), config.hidden_size, Role::Sensitive)
        });
        let norm = rms_norm(&scope, "norm", shape.width, config.epsilon());
        let rotation = Rotation::LastPairs { head_dim: shape.width };
        let mut pool = PooledCache::new(&scope, shape, layout, Some("ape"));
        pool.finish = Some(PoolFinish { norm, rope: rope.clone(), rotation });
        Self { value, gate, pool }
    }

    fn append(&self, ctx: &mut Context, x: &Tensor) {
        let [values, gates] = ctx.device.linears([&self.value, &self.gate], x);
        self.pool.append(ctx, &values, Some(&gates));
    }
}

struct Indexer {
    keys: Compressor,
    ranker: Ranker,
}

/// All heads share one entry per token or group, which is both key and value.
struct CompressedAttention {
    q_down: Weight,
    q_norm: Norm,
    q_up: Weight,
    kv_proj: Weight,
    kv_norm: Norm,
    /// Each group of heads has a matrix of its own.
    o_down: Vec<Weight>,
    o_up: Weight,
    rope: Rope,
    window: usize,
    window_cache: KvId,
    compressor: Option<Compressor>,
    indexer: Option<Indexer>,
    attention: SparseAttention,
}

impl CompressedAttention {
    fn new(
        scope: &Scope,
        config: &Config,
        index: &IndexConfig,
        ratio: usize,
        rope: &Rope,
    ) -> Result<Self> {
        let (hidden, heads, width) =
            (config.hidden_size, config.num_attention_heads, config.head_dim);
        let (groups, rank) = (within("o_groups", config.o_groups, 1..=1024)?, config.o_lora_rank);
        let (epsilon, window) = (config.epsilon(), config.sliding_window);
        positive(&[("sliding_window", window)])?;
        ensure!(
            (heads * width).is_multiple_of(groups),
            "config.json's o_groups does not divide its heads"
        );
        let o_down = scope.slice("wo_a.weight", groups * rank, heads * width / groups);
        let group = |group| scope.matrix(o_down.clone().select(group * rank, 1, rank), Role::Bulk);

        let shape = PoolShape { group: ratio, width, overlapping: ratio == INDEXED_RATIO };
        let indexer = shape.overlapping.then(|| -> Result<_> {
            let (scope, head_dim) = (scope.at("indexer"), index.index_head_dim);
            let shape = PoolShape { width: head_dim, ..shape };
            let keys = Compressor::new(&scope, config, shape, KvLayout::Keys, rope);
            let budget = index.index_topk;
            let top_k = TopK { keys: keys.pool.cache, group: ratio, budget, drops_tail: false };
            let rope = Some((rope.clone(), Rotation::LastPairs { head_dim }));
            Ok(Indexer { keys, ranker: Ranker::new(&scope, index, top_k, rope)? })
        });
        let attention = SparseAttention {
            heads,
            kv_heads: 1,
            key: 0..width,
            value: 0..width,
            scale: 1.0 / (width as f32).sqrt(),
            sinks: Some(scope.vector("attn_sink", &[heads])),
        };
        scope.workspace(Workspace::of_sparse_attention(&attention));
        let recent = KvShape { window: Some(window), ..KvShape::new(KvLayout::Values, 1, width) };
        Ok(Self {
            q_down: scope.linear("wq_a", config.q_lora_rank, hidden, Role::Sensitive),
            q_norm: rms_norm(scope, "q_norm", config.q_lora_rank, epsilon),
            q_up: scope.linear("wq_b", heads * width, config.q_lora_rank, Role::Bulk),
            kv_proj: scope.linear("wkv", width, hidden, Role::Sensitive),
            kv_norm: rms_norm(scope, "kv_norm", width, epsilon),
            o_down: (0..groups).map(group).collect(),
            o_up: scope.linear("wo_b", hidden, groups * rank, Role::Bulk),
            rope: rope.clone(),
            window,
            window_cache: scope.kv_cache(recent),
            compressor: (ratio > 0)
                .then(|| Compressor::new(scope, config, shape, KvLayout::Values, rope)),
            indexer: indexer.transpose()?,
            attention,
        })
    }
}

impl Mixer for CompressedAttention {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, angles, head_dim) = (ctx.device, ctx.angles(&self.rope), self.kv_proj.rows);
        let [mut q_latent, mut entries] = device.linears([&self.q_down, &self.kv_proj], x);
        device.norm(&self.kv_norm, &mut entries);
        device.rope(Rotation::LastPairs { head_dim }, &angles, &mut entries);
        device.kv_append(self.window_cache, ctx.batch, &entries);
        self.compressor.iter().for_each(|compressor| compressor.append(ctx, x));

        device.norm(&self.q_norm, &mut q_latent);
        let selection = &self.indexer.as_ref().map_or_else(Selection::default, |indexer| {
            indexer.keys.append(ctx, x);
            indexer.ranker.select(ctx, x, &q_latent)
        });
        let mut queries = device.linear(&self.q_up, &q_latent);
        device.norm(&Norm::rms(head_dim, self.kv_norm.epsilon), &mut queries);
        device.rope(Rotation::LastPairs { head_dim }, &angles, &mut queries);

        let groups =
            self.compressor.iter().map(|own| KvView::Groups { cache: own.pool.cache, selection });
        let recent = KvView::Window { cache: self.window_cache, tokens: self.window };
        let views: Vec<_> = groups.chain([recent]).collect();
        let mut attended = device.sparse_attention(&self.attention, ctx.batch, &queries, &views);
        drop(queries);
        // The values were rotated with the keys; this leaves them relative to the query.
        device.rope(Rotation::UndoLastPairs { head_dim }, &angles, &mut attended);
        device.linear(&self.o_up, &device.matmul_heads(&self.o_down, &attended))
    }

    fn scratch_values(&self) -> usize {
        let of_indexer = self.indexer.as_ref().map_or(0, |indexer| indexer.ranker.scratch_values());
        4 * self.q_up.rows + of_indexer
    }
}
