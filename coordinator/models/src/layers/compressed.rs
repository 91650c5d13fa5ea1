//! DeepSeek V4's attention, over a short window and over compressed entries of earlier tokens. All
//! heads share each entry, which is both key and value.

use anyhow::{Result, ensure};
use coli_device::ops::{KvView, Norm, Rope, Rotation, SparseAttention};
use coli_device::{KvId, KvLayout, KvShape, Tensor, Weight, Workspace};
use serde::Deserialize;

use super::attention_cost::Reach;
use super::mixer::{Context, Mixer};
use super::norm::rms_norm;
use crate::config::{positive, within};
use crate::quant::Role;
use crate::scope::Scope;

#[derive(Deserialize)]
pub struct CompressedConfig {
    hidden_size: usize,
    num_attention_heads: usize,
    pub head_dim: usize,
    pub qk_rope_head_dim: usize,
    q_lora_rank: usize,
    o_groups: usize,
    o_lora_rank: usize,
    sliding_window: usize,
}

/// What a layer sees beyond its window.
pub trait Entries: Send + Sync {
    fn cache(&self) -> KvId;

    /// Takes in the batch's tokens, and leaves the choice among the entries in the context.
    fn select(&self, ctx: &mut Context, x: &Tensor, query_latent: &Tensor);

    /// The most f32 values that it holds for each token.
    fn scratch_values(&self) -> usize;
}

pub struct CompressedAttention {
    q_down: Weight,
    q_norm: Norm,
    q_up: Weight,
    pub normalises_queries: bool,
    kv_proj: Weight,
    kv_norm: Norm,
    /// Each group of heads has a matrix of its own.
    o_down: Vec<Weight>,
    o_up: Weight,
    rope: Rope,
    window: usize,
    window_cache: KvId,
    entries: Option<Box<dyn Entries>>,
    attention: SparseAttention,
}

impl CompressedAttention {
    /// A layer that sees its window alone, until it is given entries.
    pub fn new(
        scope: &Scope,
        config: &CompressedConfig,
        rope: &Rope,
        epsilon: f32,
    ) -> Result<Self> {
        let (hidden, heads, width) =
            (config.hidden_size, config.num_attention_heads, config.head_dim);
        let (groups, rank) = (within("o_groups", config.o_groups, 1..=1024)?, config.o_lora_rank);
        let window = config.sliding_window;
        positive(&[("sliding_window", window)])?;
        ensure!(
            (heads * width).is_multiple_of(groups),
            "config.json's o_groups does not divide its heads"
        );
        let o_down = scope.slice("wo_a.weight", groups * rank, heads * width / groups);
        let group = |group| scope.matrix(o_down.clone().select(group * rank, 1, rank), Role::Bulk);
        let attention = SparseAttention {
            heads,
            kv_heads: 1,
            key: 0..width,
            value: 0..width,
            scale: 1.0 / (width as f32).sqrt(),
            sinks: Some(scope.vector("attn_sink", &[heads])),
        };
        scope.workspace(Workspace::of_sparse_attention(&attention));
        scope.attention_cost().add(2 * heads * width, Reach::Tokens(Some(window)));
        // `transformers` saves this norm under a shorter name.
        let kv_norm = if scope.has("norm.weight") == Some(true) { "norm" } else { "kv_norm" };
        let recent = KvShape { window: Some(window), ..KvShape::new(KvLayout::Values, 1, width) };
        Ok(Self {
            q_down: scope.linear("wq_a", config.q_lora_rank, hidden, Role::Sensitive),
            q_norm: rms_norm(scope, "q_norm", config.q_lora_rank, epsilon),
            q_up: scope.linear("wq_b", heads * width, config.q_lora_rank, Role::Bulk),
            normalises_queries: true,
            kv_proj: scope.linear("wkv", width, hidden, Role::Sensitive),
            kv_norm: rms_norm(scope, kv_norm, width, epsilon),
            o_down: (0..groups).map(group).collect(),
            o_up: scope.linear("wo_b", hidden, groups * rank, Role::Bulk),
            rope: rope.clone(),
            window,
            window_cache: scope.kv_cache(recent),
            entries: None,
            attention,
        })
    }

    pub fn set_entries(&mut self, scope: &Scope, entries: impl Entries + 'static, reach: Reach) {
        scope.attention_cost().add(2 * self.q_up.rows, reach);
        scope.keep_beside(self.window_cache, entries.cache());
        self.entries = Some(Box::new(entries));
    }
}

impl Mixer for CompressedAttention {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, angles, head_dim) = (ctx.device, ctx.angles(&self.rope), self.kv_proj.rows);
        let [mut q_latent, mut recent] = device.linears([&self.q_down, &self.kv_proj], x);
        device.norm(&self.kv_norm, &mut recent);
        device.rope(Rotation::LastPairs { head_dim }, &angles, &mut recent);
        device.kv_append(self.window_cache, ctx.batch, &recent);

        device.norm(&self.q_norm, &mut q_latent);
        self.entries.iter().for_each(|entries| entries.select(ctx, x, &q_latent));
        let mut queries = device.linear(&self.q_up, &q_latent);
        if self.normalises_queries {
            device.norm(&Norm::rms(head_dim, self.kv_norm.epsilon), &mut queries);
        }
        device.rope(Rotation::LastPairs { head_dim }, &angles, &mut queries);

        let selection = &ctx.carried.selection;
        let groups =
            self.entries.iter().map(|own| KvView::Groups { cache: own.cache(), selection });
        let window = KvView::Window { cache: self.window_cache, tokens: self.window };
        let views: Vec<_> = groups.chain([window]).collect();
        let mut attended = device.sparse_attention(&self.attention, ctx.batch, &queries, &views);
        drop(queries);
        // The values were rotated with the keys; this leaves them relative to the query.
        device.rope(Rotation::UndoLastPairs { head_dim }, &angles, &mut attended);
        device.linear(&self.o_up, &device.matmul_heads(&self.o_down, &attended))
    }

    fn scratch_values(&self) -> usize {
        4 * self.q_up.rows + self.entries.as_ref().map_or(0, |entries| entries.scratch_values())
    }
}
