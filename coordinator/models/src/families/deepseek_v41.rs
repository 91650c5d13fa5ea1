//! DeepSeek V4.1: V4, where a few layers make the compressed entries and choose among them for all
//! the others. Hyper-connections are read with the gains of the sublayer before, and engrams add
//! to the streams.

use anyhow::{Context as _, Result, ensure};
use coli_device::ops::{Blocks, Norm, PoolShape, Rope, Rotation};
use coli_device::{KvId, KvLayout, KvShape, Tensor, Weight};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::deepseek_v4::V4;
use crate::config::{REMEDY, parse, text_config, with_defaults, within};
use crate::layers::attention_cost::Reach;
use crate::layers::compressed::Entries;
use crate::layers::indexer::{MAX_BUDGET, MAX_GROUP, Narrowing, Ranker};
use crate::layers::mixer::Context;
use crate::layers::ngram::Engrams;
use crate::layers::norm::rms_norm;
use crate::layers::pool::PooledCache;
use crate::quant::Role;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

#[derive(Deserialize)]
struct Config {
    kv_source_layer_ids: Vec<usize>,
    index_source_layer_ids: Vec<usize>,
    /// This layer names the blocks of entries that later indexers choose in, unless it is negative.
    candidate_source_layer_id: Option<i64>,
    #[serde(default)]
    candidate_block_size: usize,
    #[serde(default)]
    candidate_topk_blocks: usize,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let defaults = json!({ "rms_norm_eps": 1e-20, "num_hash_layers": 0 });
    let json = &with_defaults(text_config(json), defaults);
    let (config, v4): (Config, _) = (parse(json)?, V4::parse(json)?);
    let (engrams, streams) = (Engrams::parse(json, root)?, v4.mhc.shape.streams);
    ["mtp.", "vision.", "aligner.", "image_"].into_iter().for_each(|prefix| root.skip(prefix));

    let mut latest = None;
    let blocks = root.at("layers").layers(v4.base.num_hidden_layers, |layer, scope| {
        let (attn, ratio) = (scope.at("attn"), v4.ratio(layer)?);
        let mut mixer = v4.attention(&attn, ratio)?;
        mixer.normalises_queries = false;
        if ratio > 0 {
            let entries = SharedEntries::new(&attn, &config, &v4, layer, &mut latest)?;
            mixer.set_entries(&attn, entries, Reach::ChosenGroups);
        }
        scope.skip("ffn.gate.bias_vl");
        let mut block = Block::new(
            v4.mhc.delayed(&scope, Some("hc_attn"), "attn_norm"),
            Box::new(mixer),
            v4.mhc.delayed(&scope, Some("hc_ffn"), "ffn_norm"),
            v4.moe(&scope.at("ffn"), layer)?,
        );
        if let Some(engrams) = &engrams {
            block.memory = engrams.of_layer(&scope.at("engram"), layer, streams, v4.epsilon)?;
        }
        Ok(block)
    })?;
    let exit = v4.mhc.delayed(root, None, "norm");
    let mut ends = EmbeddingAndHead::new(&v4.base, &root.at("embed"), &root.at("head"), exit);
    ends.streams = streams;
    Ok(Transformer::new(&v4.base, ends, blocks)?.into())
}

impl Config {
    fn narrowing(&self, v4: &V4, layer: usize) -> Result<Option<Narrowing>> {
        let source = self.candidate_source_layer_id.and_then(|id| usize::try_from(id).ok());
        let Some(source) = source.filter(|&source| source <= layer) else { return Ok(None) };
        let size = within("candidate_block_size", self.candidate_block_size, 1..=MAX_GROUP)?;
        // Beside the newest block, which may be nearly empty, there must be enough to choose from.
        let enough = v4.index.index_topk.div_ceil(size).saturating_add(1)..=MAX_BUDGET / size;
        let count = within("candidate_topk_blocks", self.candidate_topk_blocks, enough)?;
        ensure!(
            self.index_source_layer_ids.contains(&source)
                && v4.ratio(source)? == v4.ratio(layer)?,
            "config.json's candidate_source_layer_id names no indexer with the ratio of layer {layer}; {REMEDY}"
        );
        let kind = if layer == source { Narrowing::Nominates } else { Narrowing::Follows };
        Ok(Some(kind(Blocks { size, count })))
    }
}

/// The caches that one layer fills for those after it, with an entry for each `ratio` tokens.
#[derive(Clone, Copy)]
struct Caches {
    entries: KvId,
    keys: KvId,
    ratio: usize,
}

struct Compressor {
    value: Weight,
    /// A group of one token needs no pooling.
    pool: Option<(Weight, PooledCache)>,
    norm: Norm,
    key: Weight,
    key_norm: Norm,
    rope: Rope,
    caches: Caches,
}

impl Compressor {
    fn new(scope: &Scope, v4: &V4, ratio: usize) -> Self {
        let (own, indexer) = (scope.at("compressor"), scope.at("indexer"));
        let (width, key_width) = (v4.attention.head_dim, v4.index.index_head_dim);
        let project = |name| own.linear(name, width, v4.base.hidden_size, Role::Sensitive);
        let cache = |layout, width| {
            scope.kv_cache(KvShape { tokens_per_entry: ratio, ..KvShape::new(layout, 1, width) })
        };
        let shape = PoolShape { group: ratio, width, overlapping: false };
        let pool = (ratio > 1).then(|| PooledCache::new(&own, shape, KvLayout::Values, None));
        let entries = pool.as_ref().map_or_else(|| cache(KvLayout::Values, width), |it| it.cache);
        Self {
            value: project("wkv"),
            pool: pool.map(|pool| (project("wgate"), pool)),
            norm: rms_norm(&own, "norm", width, v4.epsilon),
            key: indexer.linear("wk", key_width, width, Role::Sensitive),
            key_norm: rms_norm(&indexer, "k_norm", key_width, v4.epsilon),
            rope: v4.long_rope.clone(),
            caches: Caches { entries, keys: cache(KvLayout::Keys, key_width), ratio },
        }
    }

    fn append(&self, ctx: &mut Context, x: &Tensor) {
        let (device, positions) = (ctx.device, ctx.batch.completed_groups(self.caches.ratio));
        let mut entries = match &self.pool {
            Some((gate, pool)) => {
                let [values, gates] = device.linears([&self.value, gate], x);
                pool.completed(ctx, &values, Some(&gates))
            }
            None => device.linear(&self.value, x),
        };
        if positions.is_empty() {
            return;
        }
        device.norm(&self.norm, &mut entries);
        let mut keys = device.linear(&self.key, &entries);
        device.norm(&self.key_norm, &mut keys);
        let angles = device.rope_angles(&self.rope, &positions);
        for (cache, mut rows) in [(self.caches.entries, entries), (self.caches.keys, keys)] {
            device.rope(Rotation::LastPairs { head_dim: rows.width() }, &angles, &mut rows);
            device.kv_append(cache, ctx.batch, &rows);
        }
    }
}

/// Without a compressor a layer sees the latest entries, and without a ranker the latest choice.
struct SharedEntries {
    compressor: Option<Compressor>,
    ranker: Option<Ranker>,
    cache: KvId,
}

impl SharedEntries {
    fn new(
        scope: &Scope,
        config: &Config,
        v4: &V4,
        layer: usize,
        latest: &mut Option<Caches>,
    ) -> Result<Self> {
        let (ratio, compresses) = (v4.ratio(layer)?, config.kv_source_layer_ids.contains(&layer));
        let ranks = config.index_source_layer_ids.contains(&layer);
        let compressor = compresses.then(|| Compressor::new(scope, v4, ratio));
        *latest = compressor.as_ref().map(|own| own.caches).or(*latest);
        let caches = latest.filter(|caches| caches.ratio == ratio && (ranks || !compresses));
        let caches = caches.with_context(|| format!(
            "config.json's kv_source_layer_ids and index_source_layer_ids give layer {layer} no indexed entries of its ratio; {REMEDY}"
        ))?;
        let ranker = ranks.then(|| -> Result<_> {
            let mut ranker = v4.ranker(&scope.at("indexer"), caches.keys, ratio)?;
            ranker.narrowing = config.narrowing(v4, layer)?;
            Ok(ranker)
        });
        Ok(Self { compressor, ranker: ranker.transpose()?, cache: caches.entries })
    }
}

impl Entries for SharedEntries {
    fn cache(&self) -> KvId {
        self.cache
    }

    fn select(&self, ctx: &mut Context, x: &Tensor, query_latent: &Tensor) {
        self.compressor.iter().for_each(|compressor| compressor.append(ctx, x));
        if let Some(ranker) = &self.ranker {
            ctx.carried.selection = ranker.select(ctx, x, query_latent);
        }
    }

    fn scratch_values(&self) -> usize {
        self.ranker.as_ref().map_or(0, Ranker::scratch_values)
    }
}
