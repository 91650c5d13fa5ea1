//! Qwen3.8-Flash-Next: the shared Qwen layers on several gated streams, with an indexer in front
//! of attention and an n-gram memory.

use anyhow::{Result, ensure};
use coli_kernels::Rows;
use serde::Deserialize;
use serde_json::Value;

use super::language_model;
use super::qwen::Qwen;
use crate::layers::attention::AttentionShape;
use crate::layers::config::{only, text_config, within};
use crate::layers::gathered::{Gathered, append, owners};
use crate::layers::hyper::GatedStreams;
use crate::layers::indexer::{MAX_BUDGET, MAX_GROUP, Ranking};
use crate::layers::ngram::NgramMemory;
use crate::layers::norm::RmsNorm;
use crate::layers::pool::{Pool, PoolShape};
use crate::layers::rope::{Angles, Rope};
use crate::layers::scalar::Gate;
use crate::layers::self_attention::Attend;
use crate::layers::transformer::{Block, Ends, Transformer};
use crate::model::{Batch, Compute, Linear, Role, Scope, parse};
use crate::state::{LogId, LogShape, Order};

#[derive(Deserialize)]
struct Config {
    hc_count: usize,
    hc_lowrank: usize,
    output_gate_type: Option<Gate>,
    norm_topk_prob: Option<bool>,
    /// Counted from 1.
    ple_layer_ids: Option<Vec<usize>>,
    indexer_n_heads: usize,
    indexer_head_dim: usize,
    indexer_budget: usize,
    indexer_compress_ratio: usize,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    let json = text_config(json);
    only(json, "indexer_kv_heads", 1)?;
    let (config, qwen) = (parse::<Config>(json)?, Qwen::parse(json, 1.0)?);
    let (sizes, epsilon) =
        ([config.hc_count, qwen.frame.hidden_size, config.hc_lowrank], qwen.epsilon);
    let gate = config.output_gate_type.unwrap_or(Gate::Silu);

    let (model, mut memories) = (language_model(root), 0);
    root.skip("mtp.");
    let blocks = model.at("layers").layers(qwen.frame.num_hidden_layers, |layer, scope| {
        let streams = |name| GatedStreams::new(&scope.at(name), sizes, epsilon);
        let mut block = Block::new(
            [streams("attn_hyper_connection")?, streams("mlp_hyper_connection")?],
            qwen.mixer((layer, &scope), gate, |own| IndexedAttention::new(own, &config, &qwen))?,
            qwen.moe((layer, &scope), config.norm_topk_prob.unwrap_or(true))?,
        );
        if config.ple_layer_ids.iter().flatten().any(|&id| id == layer + 1) {
            block.memory =
                Some(NgramMemory::new(&scope.at("ple"), &parse(json)?, memories, epsilon)?);
            memories += 1;
        }
        Ok(block)
    })?;
    let exit = GatedStreams::exit(&model.at("hyper_connection_mixer"), sizes, epsilon)?;
    let ends = Ends::new(&qwen.frame, (&model, "embed_tokens"), (root, "lm_head"), exit);
    Transformer::new(&qwen.frame, Ends { streams: config.hc_count, ..ends }, blocks)
}

/// Attention over the groups of tokens whose mean keys rank highest.
struct IndexedAttention {
    /// The indexer's queries, and then its one key.
    projection: Linear,
    query_norm: RmsNorm,
    key_norm: RmsNorm,
    index_dim: usize,
    rope: Rope,
    pool: Pool,
    ranking: Ranking,
    /// For each head, its key and then its value.
    cache: LogId,
    attention: Gathered,
}

impl IndexedAttention {
    fn new(scope: &Scope, config: &Config, qwen: &Qwen) -> Result<Self> {
        let AttentionShape { heads, kv_heads, head_dim, scale, .. } = qwen.attention;
        let (scope, width) = (scope.at("indexer"), config.indexer_head_dim);
        let index_heads = within("indexer_n_heads", config.indexer_n_heads, 1..=1024)?;
        let group = within("indexer_compress_ratio", config.indexer_compress_ratio, 1..=MAX_GROUP)?;
        let budget = within("indexer_budget", config.indexer_budget, group..=MAX_BUDGET)? / group;
        ensure!(
            heads.is_multiple_of(kv_heads) && qwen.rope.width() <= width,
            "config.json's query heads are no multiple of its key heads, or its indexer_head_dim is too narrow for RoPE"
        );
        let pool = Pool::new(
            &scope,
            PoolShape { group, width, overlapping: false, order: Order::Keys },
            None,
        );
        let rows = (index_heads + 1) * width;
        Ok(Self {
            projection: scope.linear(
                "index_qk_proj",
                rows,
                qwen.frame.hidden_size,
                Role::Sensitive,
            ),
            query_norm: qwen.norm(&scope, "q_layernorm", width),
            key_norm: qwen.norm(&scope, "k_layernorm", width),
            index_dim: width,
            rope: qwen.rope.clone(),
            ranking: Ranking { keys: pool.log, group, budget },
            pool,
            cache: scope.log(LogShape::new(Order::Values, kv_heads, 2 * head_dim)),
            attention: Gathered {
                heads,
                kv_heads,
                key: 0..head_dim,
                value: head_dim..2 * head_dim,
                scale,
            },
        })
    }
}

impl Attend for IndexedAttention {
    fn attend(
        &self,
        compute: Compute,
        batch: &mut Batch,
        (input, angles): (&Rows, &Angles),
        [queries, keys, values]: [&Rows; 3],
    ) -> Rows {
        let heads = [keys, values].map(|rows| rows.values().chunks(self.attention.key.len()));
        let [key_heads, value_heads] = heads;
        let paired: Vec<_> = key_heads.zip(value_heads).flat_map(<[_; 2]>::from).collect();
        append(batch, self.cache, &Rows::from_values(2 * keys.width(), paired.concat()));

        let projected = self.projection.forward(compute, input);
        let key_start = projected.width() - self.index_dim;
        self.pool.append(
            batch,
            (&projected.columns(key_start..projected.width()), None),
            |first, key| {
                self.key_norm.apply(key);
                self.rope.angles(compute, &[first]).rotate_halves(0, key);
            },
        );
        let selection = self.ranking.select(compute, batch, || {
            let mut queries = projected.columns(0..key_start);
            queries.update(compute.thread_pool, |row, heads| {
                self.query_norm.apply(heads);
                heads.chunks_mut(self.index_dim).for_each(|head| angles.rotate_halves(row, head));
            });
            (queries, None)
        });

        let owners = owners(batch);
        self.attention.forward(compute, queries, None, |row| {
            let tokens = selection.tokens(row, batch.positions[row]);
            tokens.map(|token| (owners[row].log(self.cache), token)).collect()
        })
    }
}
