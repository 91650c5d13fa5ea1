//! Qwen3.8-Flash-Next: the shared Qwen layers on several gated streams, with an indexer in front
//! of attention and an n-gram memory.

use anyhow::{Result, ensure};
use coli_device::ops::{
    AttentionShape, KvView, Norm, PoolShape, Rope, Rotation, SparseAttention, TopK,
};
use coli_device::{Gate, KvId, KvLayout, KvShape, Tensor, Weight, Workspace};
use serde::Deserialize;
use serde_json::Value;

use super::qwen::Qwen;
use super::{Model, language_model};
use crate::config::{only, parse, text_config, within};
use crate::layers::attention::{Attend, Qkv};
use crate::layers::attention_cost::Reach;
use crate::layers::draft_input::Projection;
use crate::layers::hyper::{GatedStreams, GatedStreamsConfig};
use crate::layers::indexer::{MAX_BUDGET, MAX_GROUP};
use crate::layers::mixer::Context;
use crate::layers::ngram::NgramMemory;
use crate::layers::pool::{PoolFinish, PooledCache};
use crate::quant::Role;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

#[derive(Deserialize)]
struct Config {
    output_gate_type: Option<Gate>,
    norm_topk_prob: Option<bool>,
    /// The layers with an n-gram memory, counted from 1.
    ple_layer_ids: Option<Vec<usize>>,
    indexer_n_heads: usize,
    indexer_head_dim: usize,
    indexer_budget: usize,
    indexer_compress_ratio: usize,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let json = text_config(json);
    only(json, "indexer_kv_heads", 1)?;
    let (config, qwen) = (parse::<Config>(json)?, Qwen::parse(json, 1.0)?);
    let (hyper, epsilon) = (parse::<GatedStreamsConfig>(json)?, qwen.epsilon);
    let gate = config.output_gate_type.unwrap_or(Gate::Silu);

    let block = |layer, scope: &Scope| -> Result<Block> {
        let streams = |name| GatedStreams::new(&scope.at(name), &hyper, epsilon);
        Ok(Block::new(
            streams("attn_hyper_connection")?,
            qwen.mixer(scope, layer, gate, |own| IndexedAttention::new(own, &config, &qwen))?,
            streams("mlp_hyper_connection")?,
            qwen.moe(scope, layer, config.norm_topk_prob.unwrap_or(true))?,
        ))
    };
    let exit =
        |scope: &Scope| GatedStreams::exit(&scope.at("hyper_connection_mixer"), &hyper, epsilon);

    let (model, mut memories) = (language_model(root), 0);
    let blocks = model.at("layers").layers(qwen.base.num_hidden_layers, |layer, scope| {
        let mut block = block(layer, &scope)?;
        if config.ple_layer_ids.iter().flatten().any(|&id| id == layer + 1) {
            block.memory =
                Some(NgramMemory::new(&scope.at("ple"), &parse(json)?, memories, epsilon)?);
            memories += 1;
        }
        Ok(block)
    })?;
    let (embedding, head) = (model.at("embed_tokens"), root.at("lm_head"));
    let mut ends = EmbeddingAndHead::new(&qwen.base, &embedding, &head, exit(&model)?);
    (ends.streams, ends.passes_streams) = (hyper.hc_count, true);
    let drafter = root.at("mtp").drafter(qwen.draft_layers, |mtp| {
        let projection = match mtp.is_gguf() {
            true => Projection::joined(mtp, "fc", qwen.base.hidden_size),
            false => Projection::apart(mtp, ["fc_embedding", "fc_hidden"], qwen.base.hidden_size),
        };
        let input = qwen.draft_input(mtp, ends.streams, projection);
        ends.drafter(&qwen.base, input, block(blocks.len(), &mtp.at("layers.0"))?, exit(mtp)?)
    });
    Ok(Model::new(Transformer::new(&qwen.base, ends, blocks)?, drafter))
}

/// Attention over the groups of tokens whose mean keys rank highest.
struct IndexedAttention {
    /// This gives the indexer's queries, and then its one key unless `index_key_proj` does.
    index_proj: Weight,
    index_key_proj: Option<Weight>,
    index_q_norm: Norm,
    index_keys: PooledCache,
    rope: Rope,
    top_k: TopK,
    /// An entry has each head's key and then its value.
    cache: KvId,
    attention: SparseAttention,
}

impl IndexedAttention {
    fn new(scope: &Scope, config: &Config, qwen: &Qwen) -> Result<Self> {
        let AttentionShape { heads, kv_heads, head_dim, scale, .. } = qwen.shape;
        let (scope, width) = (scope.at("indexer"), config.indexer_head_dim);
        let index_heads = within("indexer_n_heads", config.indexer_n_heads, 1..=1024)?;
        let group = within("indexer_compress_ratio", config.indexer_compress_ratio, 1..=MAX_GROUP)?;
        let budget = within("indexer_budget", config.indexer_budget, group..=MAX_BUDGET)? / group;
        ensure!(
            heads.is_multiple_of(kv_heads) && qwen.rope.width() <= width,
            "config.json's query heads are no multiple of its key heads, or its indexer_head_dim is too narrow for RoPE"
        );
        let project =
            |name, heads| scope.linear(name, heads * width, qwen.base.hidden_size, Role::Sensitive);
        let index_q_norm = qwen.norm(&scope, "q_layernorm", width);
        let shape = PoolShape { group, width, overlapping: false };
        let mut index_keys = PooledCache::new(&scope, shape, KvLayout::Keys, None);
        index_keys.finish = Some(PoolFinish {
            norm: qwen.norm(&scope, "k_layernorm", width),
            rope: qwen.rope.clone(),
            rotation: Rotation::Halves { head_dim: width },
        });
        let (key, value) = (0..head_dim, head_dim..2 * head_dim);
        let attention = SparseAttention { heads, kv_heads, key, value, scale, sinks: None };
        scope.workspace(Workspace::of_sparse_attention(&attention));
        let top_k = TopK { keys: index_keys.cache, group, budget, drops_tail: false };
        scope.attention_cost().add_indexer(index_heads * width, top_k);
        scope.attention_cost().add(2 * heads * head_dim, Reach::ChosenTokens);
        let (index_proj, index_key_proj) = match scope.is_gguf() {
            true => (project("q_proj", index_heads), Some(project("k_proj", 1))),
            false => (project("index_qk_proj", index_heads + 1), None),
        };
        Ok(Self {
            index_proj,
            index_key_proj,
            index_q_norm,
            rope: qwen.rope.clone(),
            top_k,
            index_keys,
            cache: scope.kv_cache(KvShape::new(KvLayout::Values, kv_heads, 2 * head_dim)),
            attention,
        })
    }
}

impl Attend for IndexedAttention {
    fn attend(&self, ctx: &mut Context, x: &Tensor, qkv: Qkv) -> Tensor {
        let (device, head_dim) = (ctx.device, self.index_q_norm.group);
        let entries = device.concat(&[&qkv.keys, &qkv.values], self.attention.kv_heads);
        device.kv_append(self.cache, ctx.batch, &entries);

        let mut projected = device.linear(&self.index_proj, x);
        if let Some(key_proj) = &self.index_key_proj {
            projected = device.concat(&[&projected, &device.linear(key_proj, x)], 1);
        }
        let key = projected.width() - head_dim..projected.width();
        self.index_keys.append(ctx, &device.select_columns(&projected, 1, key.clone()), None);
        let selection = self.top_k.trivial(ctx.batch).unwrap_or_else(|| {
            let mut queries = device.select_columns(&projected, 1, 0..key.start);
            device.norm(&self.index_q_norm, &mut queries);
            device.rope(Rotation::Halves { head_dim }, &ctx.angles(&self.rope), &mut queries);
            device.top_k(&self.top_k, ctx.batch, &queries, None)
        });
        let view = KvView::Tokens { cache: self.cache, selection: &selection };
        device.sparse_attention(&self.attention, ctx.batch, &qkv.queries, &[view])
    }
}
