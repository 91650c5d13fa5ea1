//! DeepSeek V4: attention over a short window and over compressed groups of earlier tokens, with
//! hyper-connections. The first layers route by token id.

use anyhow::Result;
use coli_device::ops::{PoolShape, Rope, Rotation, Selection, TopK};
use coli_device::{KvId, KvLayout, Tensor, Weight};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use crate::config::{BaseConfig, clamped_silu, draft_layers, of_layer, only, parse, within};
use crate::layers::attention_cost::Reach;
use crate::layers::compressed::{CompressedAttention, CompressedConfig, Entries};
use crate::layers::draft_input::{DraftInput, Projection};
use crate::layers::hyper::Mhc;
use crate::layers::indexer::{IndexConfig, MAX_GROUP, Ranker};
use crate::layers::mixer::Context;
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
    rms_norm_eps: Option<f32>,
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
    let v4 = V4::parse(json)?;
    root.skip("mtp.");
    // `transformers` saves all but the head under `model`.
    let (model, embedding) = match root.has("model.norm.weight") {
        Some(true) => (root.at("model"), root.at("model.embed_tokens")),
        _ => (root.clone(), root.at("embed")),
    };
    let blocks = model.at("layers").layers(v4.base.num_hidden_layers, |layer, scope| {
        v4.block(&scope, layer, v4.ratio(layer)?)
    })?;
    let exit = v4.mhc.head(&model, "norm");
    let mut ends = EmbeddingAndHead::new(&v4.base, &embedding, &root.at("head"), exit);
    (ends.streams, ends.passes_streams) = (v4.mhc.shape.streams, true);
    // Only the first release has this drafter. Later ones keep another kind under the same names.
    let drafter = root.at("mtp.0").drafter(draft_layers(json), |mtp| {
        let hidden = v4.base.hidden_size;
        let [embedding_norm, state_norm] =
            ["enorm", "hnorm"].map(|name| rms_norm(mtp, name, hidden, v4.epsilon));
        let projection = Projection::apart(mtp, ["e_proj", "h_proj"], hidden);
        let input = DraftInput { embedding_norm, state_norm, projection };
        ends.drafter(&v4.base, input, v4.block(mtp, blocks.len(), 0)?, v4.mhc.head(mtp, "norm"))
    });
    Ok(Model::new(Transformer::new(&v4.base, ends, blocks)?, drafter))
}

/// The settings and the layers that V4.1 has too.
pub(super) struct V4 {
    config: Config,
    pub base: BaseConfig,
    pub attention: CompressedConfig,
    pub index: IndexConfig,
    pub mhc: Mhc,
    pub epsilon: f32,
    activation: Activation,
    window_rope: Rope,
    /// This serves every layer with compressed entries.
    pub long_rope: Rope,
}

impl V4 {
    pub fn parse(json: &Value) -> Result<Self> {
        only(json, "hidden_act", "silu")?;
        only(json, "num_key_value_heads", 1)?;
        only(json, "norm_topk_prob", true)?;
        let (config, attention): (Config, CompressedConfig) = (parse(json)?, parse(json)?);
        let (index, rope): (IndexConfig, RopeConfig) = (parse(json)?, parse(json)?);
        let narrowest = attention.head_dim.min(index.index_head_dim);
        let rotated = within("qk_rope_head_dim", attention.qk_rope_head_dim, 0..=narrowest)?;
        let (epsilon, long_base) =
            (config.rms_norm_eps.unwrap_or(1e-6), config.compress_rope_theta.unwrap_or(160_000.0));
        Ok(Self {
            base: parse(json)?,
            mhc: Mhc::parse(json, epsilon)?,
            activation: clamped_silu(config.swiglu_limit)?,
            window_rope: unscaled_rope(rotated, rope.base(10_000.0))?,
            long_rope: rope.scaled_frequencies(rotated, long_base)?,
            config,
            attention,
            index,
            epsilon,
        })
    }

    pub fn ratio(&self, layer: usize) -> Result<usize> {
        let ratio = of_layer("compress_ratios", &self.config.compress_ratios, layer)?;
        within("compress_ratios", ratio, 0..=MAX_GROUP)
    }

    /// A layer's attention, as yet without its compressed entries.
    pub fn attention(&self, scope: &Scope, ratio: usize) -> Result<CompressedAttention> {
        let rope = if ratio == 0 { &self.window_rope } else { &self.long_rope };
        CompressedAttention::new(scope, &self.attention, rope, self.epsilon)
    }

    /// Ranks the keys of a cache that has one for each `ratio` tokens.
    pub fn ranker(&self, scope: &Scope, keys: KvId, ratio: usize) -> Result<Ranker> {
        let top_k = TopK { keys, group: ratio, budget: self.index.index_topk, drops_tail: false };
        let rotation = Rotation::LastPairs { head_dim: self.index.index_head_dim };
        Ranker::new(scope, &self.index, top_k, Some((self.long_rope.clone(), rotation)))
    }

    pub fn moe(&self, scope: &Scope, layer: usize) -> Result<Moe> {
        let (config, names, activation) = (&self.config, MlpNames::NUMBERED, self.activation);
        let (count, top_k) = (config.n_routed_experts, config.num_experts_per_tok);
        let (width, inner) = (self.base.hidden_size, config.moe_intermediate_size);
        scope.experts(layer, ExpertShape { count, width, inner, activation }, names.experts(scope));
        let gate = scope.at("gate");
        let choice = if layer < config.num_hash_layers.unwrap_or(3) {
            Choice::Table(gate.integers("tid2eid", &[self.base.vocab_size, top_k]))
        } else {
            Choice::Biased(gate.vector("bias", &[count]))
        };
        let scoring = config.scoring_func.unwrap_or(Scoring::SqrtSoftplus);
        let routing = Routing {
            scale: config.routed_scaling_factor.unwrap_or(1.5),
            ..Routing::new(count, top_k, scoring, true)
        };
        let inner = config.n_shared_experts.unwrap_or(1) * inner;
        let shared = Mlp::new(&scope.at("shared_experts"), names, width, inner, activation);
        Ok(Moe::new(Router::new(&gate, width, routing, choice)?, [shared]))
    }

    fn block(&self, scope: &Scope, layer: usize, ratio: usize) -> Result<Block> {
        let (attn, overlapping) = (scope.at("attn"), ratio == INDEXED_RATIO);
        let shape = |width| PoolShape { group: ratio, width, overlapping };
        let indexer = overlapping.then(|| -> Result<_> {
            let (scope, shape) = (attn.at("indexer"), shape(self.index.index_head_dim));
            let keys = Compressor::new(&scope, self, shape, KvLayout::Keys);
            Ok(Indexer { ranker: self.ranker(&scope, keys.pool.cache, ratio)?, keys })
        });
        let (indexer, mut mixer) = (indexer.transpose()?, self.attention(&attn, ratio)?);
        if ratio > 0 {
            let compressor =
                Compressor::new(&attn, self, shape(self.attention.head_dim), KvLayout::Values);
            let reach = if overlapping { Reach::ChosenGroups } else { Reach::Groups(ratio) };
            mixer.set_entries(&attn, OwnEntries { compressor, indexer }, reach);
        }
        let moe = self.moe(&scope.at("ffn"), layer)?;
        let first = self.mhc.connection(scope, "hc_attn", "attn_norm");
        let second = self.mhc.connection(scope, "hc_ffn", "ffn_norm");
        Ok(Block::new(first, Box::new(mixer), second, moe))
    }
}

/// Makes one entry of each group of tokens, placed at the group's first position.
struct Compressor {
    value: Weight,
    gate: Weight,
    pool: PooledCache,
}

impl Compressor {
    fn new(scope: &Scope, v4: &V4, shape: PoolShape, layout: KvLayout) -> Self {
        let scope = scope.at("compressor");
        let [value, gate] = ["wkv", "wgate"].map(|name| {
            scope.linear(name, shape.input_width(), v4.base.hidden_size, Role::Sensitive)
        });
        let norm = rms_norm(&scope, "norm", shape.width, v4.epsilon);
        let rotation = Rotation::LastPairs { head_dim: shape.width };
        let mut pool = PooledCache::new(&scope, shape, layout, Some("ape"));
        pool.finish = Some(PoolFinish { norm, rope: v4.long_rope.clone(), rotation });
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

/// Without an indexer, a layer sees all of its entries.
struct OwnEntries {
    compressor: Compressor,
    indexer: Option<Indexer>,
}

impl Entries for OwnEntries {
    fn cache(&self) -> KvId {
        self.compressor.pool.cache
    }

    fn select(&self, ctx: &mut Context, x: &Tensor, query_latent: &Tensor) {
        self.compressor.append(ctx, x);
        ctx.carried.selection = self.indexer.as_ref().map_or_else(Selection::default, |indexer| {
            indexer.keys.append(ctx, x);
            indexer.ranker.select(ctx, x, query_latent)
        });
    }

    fn scratch_values(&self) -> usize {
        self.indexer.as_ref().map_or(0, |indexer| indexer.ranker.scratch_values())
    }
}
