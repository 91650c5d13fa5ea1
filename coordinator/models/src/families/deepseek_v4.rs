//! DeepSeek V4: attention over a short window and over compressed groups of earlier tokens, with
//! hyper-connections. The first layers route by token id.

use anyhow::{Result, ensure};
use coli_kernels::{Activation, Rows, vector};
use serde::Deserialize;
use serde_json::Value;

use crate::layers::config::{clamped_silu, of_layer, only, within};
use crate::layers::gathered::{Gathered, append, owners};
use crate::layers::grouped::Grouped;
use crate::layers::hyper::HyperConfig;
use crate::layers::indexer::{IndexConfig, LatentQueries, MAX_GROUP, Ranking, Selection};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::Moe;
use crate::layers::norm::RmsNorm;
use crate::layers::pool::{Pool, PoolShape};
use crate::layers::rope::{Rope, RopeConfig};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::layers::transformer::{Block, Ends, Frame, Mixer, Shared, Transformer};
use crate::model::{Batch, Compute, ExpertShape, Linear, Role, Scope, Vector, parse, positive};
use crate::state::{LogId, LogShape, Order};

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
    /// Tokens to a compressed entry; 0 where a layer has only its window.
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

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    only(json, "hidden_act", "silu")?;
    only(json, "num_key_value_heads", 1)?;
    only(json, "norm_topk_prob", true)?;
    let (config, frame): (Config, Frame) = (parse(json)?, parse(json)?);
    let (index, rope): (IndexConfig, RopeConfig) = (parse(json)?, parse(json)?);
    let (hyper, activation) =
        (parse::<HyperConfig>(json)?.shape(config.epsilon())?, clamped_silu(config.swiglu_limit)?);
    let rotated = within(
        "qk_rope_head_dim",
        config.qk_rope_head_dim,
        0..=config.head_dim.min(index.index_head_dim),
    )?;
    let window_rope = Rope::new(rotated, rope.base(10_000.0))?;
    let long_rope = rope.yarn(rotated, config.compress_rope_theta.unwrap_or(160_000.0))?;

    root.skip("mtp.");
    let blocks = root.at("layers").layers(frame.num_hidden_layers, |layer, scope| {
        let ratio = of_layer("compress_ratios", &config.compress_ratios, layer)?;
        let rope = if within("compress_ratios", ratio, 0..=MAX_GROUP)? == 0 {
            &window_rope
        } else {
            &long_rope
        };
        let mixer = CompressedAttention::new(&scope.at("attn"), (&config, &index), ratio, rope)?;
        let moe = config.moe(&scope.at("ffn"), layer, activation)?;
        Ok(Block::new(hyper.connections(&scope, ["attn_norm", "ffn_norm"]), Box::new(mixer), moe))
    })?;
    let ends = Ends::new(&frame, (root, "embed"), (root, "head"), hyper.head(root, "norm"));
    Transformer::new(&frame, Ends { streams: hyper.streams, ..ends }, blocks)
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
        let shared_widths = (width, self.n_shared_experts.unwrap_or(1) * inner);
        let shared = Mlp::new(&scope.at("shared_experts"), names, shared_widths, activation);
        Ok(Moe::new(Router::new(&gate, width, routing, choice)?, [shared]))
    }
}

/// Makes one entry of each group of tokens, placed at the group's first position.
struct Compressor {
    value: Linear,
    gate: Linear,
    norm: RmsNorm,
    pool: Pool,
}

impl Compressor {
    fn new(scope: &Scope, config: &Config, shape: PoolShape) -> Self {
        let scope = scope.at("compressor");
        let [value, gate] = ["wkv", "wgate"].map(|name| {
            scope.linear(name, shape.input_width(), config.hidden_size, Role::Sensitive)
        });
        let norm = RmsNorm::new(&scope, "norm", shape.width, config.epsilon());
        Self { value, gate, norm, pool: Pool::new(&scope, shape, Some("ape")) }
    }

    fn append(&self, compute: Compute, input: &Rows, batch: &mut Batch, rope: &Rope) {
        let [values, gates] = Linear::forward_all(compute, [&self.value, &self.gate], input);
        self.pool.append(batch, (&values, Some(&gates)), |first, entry| {
            self.norm.apply(entry);
            rope.angles(compute, &[first]).rotate_last_pairs(0, entry);
        });
    }
}

struct Indexer {
    keys: Compressor,
    queries: LatentQueries,
    ranking: Ranking,
}

/// All heads share one entry per token or group, which is both key and value.
struct CompressedAttention {
    query_down: Linear,
    query_norm: RmsNorm,
    query_up: Linear,
    entry: Linear,
    entry_norm: RmsNorm,
    sinks: Vector,
    output_down: Grouped,
    output_up: Linear,
    epsilon: f32,
    rope: Rope,
    window: usize,
    recent: LogId,
    ratio: usize,
    compressor: Option<Compressor>,
    indexer: Option<Indexer>,
    attention: Gathered,
}

impl CompressedAttention {
    fn new(
        scope: &Scope,
        (config, index): (&Config, &IndexConfig),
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
        let output_down = scope.slice("wo_a.weight", groups * rank, heads * width / groups);
        let group =
            |group| scope.matrix(output_down.clone().select(group * rank, 1, rank), Role::Bulk);

        let shape = PoolShape {
            group: ratio,
            width,
            overlapping: ratio == INDEXED_RATIO,
            order: Order::Values,
        };
        let indexer = shape.overlapping.then(|| -> Result<_> {
            let scope = scope.at("indexer");
            let keys = Compressor::new(
                &scope,
                config,
                PoolShape { width: index.index_head_dim, order: Order::Keys, ..shape },
            );
            let ranking = Ranking { keys: keys.pool.log, group: ratio, budget: index.index_topk };
            Ok(Indexer { keys, queries: LatentQueries::new(&scope, index)?, ranking })
        });
        Ok(Self {
            query_down: scope.linear("wq_a", config.q_lora_rank, hidden, Role::Sensitive),
            query_norm: RmsNorm::new(scope, "q_norm", config.q_lora_rank, epsilon),
            query_up: scope.linear("wq_b", heads * width, config.q_lora_rank, Role::Bulk),
            entry: scope.linear("wkv", width, hidden, Role::Sensitive),
            entry_norm: RmsNorm::new(scope, "kv_norm", width, epsilon),
            sinks: scope.vector("attn_sink", &[heads]),
            output_down: Grouped((0..groups).map(group).collect()),
            output_up: scope.linear("wo_b", hidden, groups * rank, Role::Bulk),
            epsilon,
            rope: rope.clone(),
            window,
            recent: scope
                .log(LogShape { window: Some(window), ..LogShape::new(Order::Values, 1, width) }),
            ratio,
            compressor: (ratio > 0).then(|| Compressor::new(scope, config, shape)),
            indexer: indexer.transpose()?,
            attention: Gathered {
                heads,
                kv_heads: 1,
                key: 0..width,
                value: 0..width,
                scale: 1.0 / (width as f32).sqrt(),
            },
        })
    }

    fn attend(
        &self,
        compute: Compute,
        queries: Rows,
        batch: &Batch,
        selection: &Selection,
    ) -> Rows {
        let owners = owners(batch);
        self.attention.forward(compute, &queries, Some(&self.sinks), |row| {
            let (owner, seen) = (owners[row], batch.positions[row] + 1);
            let recent = (seen.saturating_sub(self.window)..seen)
                .map(|token| (owner.log(self.recent), token));
            let compressed = self.compressor.iter().flat_map(|compressor| {
                selection
                    .groups(row, seen / self.ratio)
                    .map(|group| (owner.log(compressor.pool.log), group))
            });
            compressed.chain(recent).collect()
        })
    }
}

impl Mixer for CompressedAttention {
    fn forward(
        &self,
        compute: Compute,
        input: &Rows,
        batch: &mut Batch,
        shared: &mut Shared,
    ) -> Rows {
        let (angles, width) = (shared.angles(compute, &self.rope, batch), self.attention.key.len());
        let [mut latent, mut entries] =
            Linear::forward_all(compute, [&self.query_down, &self.entry], input);
        entries.update(compute.thread_pool, |row, entry| {
            self.entry_norm.apply(entry);
            angles.rotate_last_pairs(row, entry);
        });
        append(batch, self.recent, &entries);
        if let Some(compressor) = &self.compressor {
            compressor.append(compute, input, batch, &self.rope);
        }

        self.query_norm.apply_all(compute, &mut latent);
        let selection = self.indexer.as_ref().map(|Indexer { keys, queries, ranking }| {
            keys.append(compute, input, batch, &self.rope);
            let rotate = |row, head: &mut [f32]| angles.rotate_last_pairs(row, head);
            ranking.select(compute, batch, || queries.ask(compute, (input, &latent), rotate))
        });
        let mut queries = self.query_up.forward(compute, &latent);
        queries.update(compute.thread_pool, |row, heads| {
            for head in heads.chunks_mut(width) {
                vector::rms_normalise(head, self.epsilon);
                angles.rotate_last_pairs(row, head);
            }
        });

        let mut attended = self.attend(compute, queries, batch, &selection.unwrap_or_default());
        // The values were rotated with the keys; this leaves them relative to the query.
        attended.update(compute.thread_pool, |row, heads| {
            heads.chunks_mut(width).for_each(|head| angles.restore_last_pairs(row, head));
        });
        self.output_up.forward(compute, &self.output_down.forward(compute, &attended))
    }

    fn scratch_values(&self) -> usize {
        let of_indexer =
            self.indexer.as_ref().map_or(0, |indexer| indexer.queries.scratch_values());
        4 * self.attention.heads * self.attention.key.len() + of_indexer
    }
}
