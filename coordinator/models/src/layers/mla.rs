//! Multi-head latent attention (MLA), whose KV cache holds one latent for all heads.

use anyhow::Result;
use coli_device::ops::{KvView, LatentAttention, Norm, Rope, Rotation, Selection, SparseAttention};
use coli_device::{Gate, KvId, KvLayout, KvShape, Tensor, Weight, Workspace};
use serde::Deserialize;

use super::attention_cost::Reach;
use super::indexer::Indexer;
use super::mixer::{Context, Mixer};
use super::norm::rms_norm;
use crate::config::within;
use crate::quant::Role;
use crate::scope::Scope;

#[derive(Deserialize)]
pub struct MlaConfig {
    hidden_size: usize,
    num_attention_heads: usize,
    q_lora_rank: usize,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    v_head_dim: usize,
}

/// Which earlier tokens a layer attends to.
pub enum Sparsity {
    Dense,
    TopK(Box<Indexer>),
    /// The tokens are those that the nearest indexer below chose.
    ReuseTopK,
}

/// What sets one family's MLA apart.
pub struct MlaVariant {
    /// The epsilon of the two latents' norms.
    pub epsilon: f32,
    pub rope: Option<Rope>,
    pub gated: bool,
    pub sparsity: Sparsity,
}

pub struct Mla {
    q_down: Weight,
    q_norm: Norm,
    q_up: Weight,
    /// This gives the latent, and then a part of the key that all heads share.
    kv_down: Weight,
    kv_norm: Norm,
    attention: LatentAttention,
    gate: Option<Weight>,
    o_proj: Weight,
    rope: Option<Rope>,
    sparsity: Sparsity,
    cache: KvId,
}

impl Mla {
    pub fn new(scope: &Scope, config: &MlaConfig, variant: MlaVariant) -> Result<Self> {
        let heads = within("num_attention_heads", config.num_attention_heads, 1..=1024)?;
        let (hidden, q_rank, rank) = (config.hidden_size, config.q_lora_rank, config.kv_lora_rank);
        let (key_dim, value_dim) = (config.qk_nope_head_dim, config.v_head_dim);
        let (q_dim, entry) = (key_dim + config.qk_rope_head_dim, rank + config.qk_rope_head_dim);
        let kv_up = &scope.slice("kv_b_proj.weight", heads * (key_dim + value_dim), rank);
        let of_heads = |first, rows| {
            let own =
                move |head| kv_up.clone().select(head * (key_dim + value_dim) + first, 1, rows);
            (0..heads).map(own)
        };
        // A GGUF has the two parts apart, with the keys' part transposed already.
        let is_split = scope.is_gguf() && scope.has("kv_b_proj.weight") == Some(false);
        let stack = |name, rows, cols| {
            let own = |head| scope.slice(name, rows, cols).in_stack(head, heads);
            (0..heads).map(|head| scope.matrix(own(head), Role::Sensitive)).collect()
        };
        let MlaVariant { epsilon, rope, gated, sparsity } = variant;
        let is_dense = matches!(sparsity, Sparsity::Dense);
        let reach = if is_dense { Reach::Tokens(None) } else { Reach::ChosenTokens };
        scope.attention_cost().add(heads * (entry + rank), reach);
        let mla = Self {
            q_down: scope.linear("q_a_proj", q_rank, hidden, Role::Sensitive),
            q_norm: rms_norm(scope, "q_a_layernorm", q_rank, epsilon),
            q_up: scope.linear("q_b_proj", heads * q_dim, q_rank, Role::Bulk),
            kv_down: scope.linear("kv_a_proj_with_mqa", entry, hidden, Role::Sensitive),
            kv_norm: Norm {
                first_group_only: true,
                ..rms_norm(scope, "kv_a_layernorm", rank, epsilon)
            },
            attention: LatentAttention {
                attention: SparseAttention {
                    heads,
                    kv_heads: 1,
                    key: 0..entry,
                    value: 0..rank,
                    scale: 1.0 / (q_dim as f32).sqrt(),
                    sinks: None,
                },
                key_up: match is_split {
                    true => stack("k_b_proj.weight", rank, key_dim),
                    false => of_heads(0, key_dim)
                        .map(|keys| scope.transposed(keys, Role::Sensitive))
                        .collect(),
                },
                value_up: match is_split {
                    true => stack("v_b_proj.weight", value_dim, rank),
                    false => of_heads(key_dim, value_dim)
                        .map(|values| scope.matrix(values, Role::Sensitive))
                        .collect(),
                },
            },
            gate: gated.then(|| scope.linear("g_proj", heads * value_dim, hidden, Role::Bulk)),
            o_proj: scope.linear("o_proj", hidden, heads * value_dim, Role::Bulk),
            rope,
            sparsity,
            cache: scope.kv_cache(KvShape::new(KvLayout::Values, 1, entry)),
        };
        scope.workspace(Workspace::of_latent_attention(&mla.attention));
        Ok(mla)
    }

    pub fn with_score_factor(mut self, factor: f32) -> Self {
        self.attention.attention.scale *= factor;
        self
    }
}

impl Mixer for Mla {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let device = ctx.device;
        let Self { q_down, kv_down, .. } = self;
        let [mut q_latent, mut entries, index_keys] = match &self.sparsity {
            Sparsity::TopK(indexer) => device.linears([q_down, kv_down, &indexer.k_proj], x),
            _ => {
                let [q_latent, entries] = device.linears([q_down, kv_down], x);
                [q_latent, entries, Tensor::default()]
            }
        };
        device.norm(&self.q_norm, &mut q_latent);
        device.norm(&self.kv_norm, &mut entries);
        let mut queries = device.linear(&self.q_up, &q_latent);
        if let Some(rope) = &self.rope {
            let (angles, head_dim) =
                (ctx.angles(rope), self.q_up.rows / self.attention.key_up.len());
            device.rope(Rotation::LastPairs { head_dim }, &angles, &mut queries);
            device.rope(Rotation::LastPairs { head_dim: self.kv_down.rows }, &angles, &mut entries);
        }
        device.kv_append(self.cache, ctx.batch, &entries);

        match &self.sparsity {
            Sparsity::Dense => ctx.carried.selection = Selection::default(),
            Sparsity::TopK(indexer) => {
                ctx.carried.selection = indexer.select(ctx, x, index_keys, &q_latent)
            }
            Sparsity::ReuseTopK => {}
        }
        let view = KvView::Tokens { cache: self.cache, selection: &ctx.carried.selection };
        let mut attended = device.latent_attention(&self.attention, ctx.batch, &queries, view);
        drop(queries);
        if let Some(gate) = &self.gate {
            device.gate(Gate::Sigmoid, &mut attended, &device.linear(gate, x));
        }
        device.linear(&self.o_proj, &attended)
    }

    fn scratch_values(&self) -> usize {
        let of_indexer = match &self.sparsity {
            Sparsity::TopK(indexer) => indexer.ranker.scratch_values(),
            _ => 0,
        };
        self.q_down.rows + self.kv_down.rows + self.q_up.rows + 2 * self.o_proj.cols + of_indexer
    }
}
