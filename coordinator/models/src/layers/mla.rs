//! Multi-head latent attention (MLA), absorbed: the cache holds one latent for all heads, queries
//! are moved into its space, and only the attended sum is expanded to values.

use anyhow::Result;
use coli_kernels::Rows;
use serde::Deserialize;

use super::config::within;
use super::gathered::{Gathered, append, owners};
use super::grouped::Grouped;
use super::indexer::{Selection, TokenIndexer};
use super::norm::RmsNorm;
use super::rope::Rope;
use super::scalar::Gate;
use super::transformer::{Mixer, Shared};
use crate::model::{Batch, Compute, Linear, Role, Scope};
use crate::state::{LogId, LogShape, Order};

/// Absorbed queries are several times wider than the hidden state, so few exist at a time.
const ROWS_AT_ONCE: usize = 36;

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
pub enum Sight {
    All,
    Indexed(Box<TokenIndexer>),
    /// Those that the nearest indexer below chose.
    Borrowed,
}

/// What sets one family's MLA apart.
pub struct MlaVariant {
    /// Of the two latents' norms.
    pub epsilon: f32,
    pub rope: Option<Rope>,
    pub gated: bool,
    pub sight: Sight,
}

pub struct Mla {
    query_down: Linear,
    query_norm: RmsNorm,
    query_up: Linear,
    /// Gives the latent, and then a part of the key that all heads share.
    latent_down: Linear,
    latent_norm: RmsNorm,
    /// Transposed.
    key_up: Grouped,
    value_up: Grouped,
    gate: Option<Linear>,
    output: Linear,
    rope: Option<Rope>,
    sight: Sight,
    cache: LogId,
    attention: Gathered,
    scratch_values: usize,
}

impl Mla {
    pub fn new(scope: &Scope, config: &MlaConfig, variant: MlaVariant) -> Result<Self> {
        let heads = within("num_attention_heads", config.num_attention_heads, 1..=1024)?;
        let (hidden, query_rank, rank) =
            (config.hidden_size, config.q_lora_rank, config.kv_lora_rank);
        let (key_dim, value_dim) = (config.qk_nope_head_dim, config.v_head_dim);
        let (query_dim, entry) =
            (key_dim + config.qk_rope_head_dim, rank + config.qk_rope_head_dim);
        let expansion = scope.slice("kv_b_proj.weight", heads * (key_dim + value_dim), rank);
        let of_heads = |first, rows| {
            let expansion = &expansion;
            (0..heads).map(move |head| {
                expansion.clone().select(head * (key_dim + value_dim) + first, 1, rows)
            })
        };
        let MlaVariant { epsilon, rope, gated, sight } = variant;
        let of_indexer = match &sight {
            Sight::Indexed(indexer) => indexer.queries.scratch_values(),
            _ => 0,
        };
        Ok(Self {
            query_down: scope.linear("q_a_proj", query_rank, hidden, Role::Sensitive),
            query_norm: RmsNorm::new(scope, "q_a_layernorm", query_rank, epsilon),
            query_up: scope.linear("q_b_proj", heads * query_dim, query_rank, Role::Bulk),
            latent_down: scope.linear("kv_a_proj_with_mqa", entry, hidden, Role::Sensitive),
            latent_norm: RmsNorm::new(scope, "kv_a_layernorm", rank, epsilon),
            key_up: Grouped(
                of_heads(0, key_dim).map(|keys| scope.transposed(keys, Role::Sensitive)).collect(),
            ),
            value_up: Grouped(
                of_heads(key_dim, value_dim)
                    .map(|values| scope.matrix(values, Role::Sensitive))
                    .collect(),
            ),
            gate: gated.then(|| scope.linear("g_proj", heads * value_dim, hidden, Role::Bulk)),
            output: scope.linear("o_proj", hidden, heads * value_dim, Role::Bulk),
            rope,
            sight,
            cache: scope.log(LogShape::new(Order::Values, 1, entry)),
            attention: Gathered {
                heads,
                kv_heads: 1,
                key: 0..entry,
                value: 0..rank,
                scale: 1.0 / (query_dim as f32).sqrt(),
            },
            scratch_values: query_rank + entry + heads * (query_dim + 2 * value_dim) + of_indexer,
        })
    }

    fn attend(
        &self,
        compute: Compute,
        queries: Rows,
        batch: &Batch,
        selection: &Selection,
    ) -> Rows {
        let value_width = self.attention.heads * self.value_up.0[0].matrix().rows();
        let (owners, mut attended) = (owners(batch), Rows::zeros(queries.len(), value_width));
        for (band, out) in attended.values_mut().chunks_mut(ROWS_AT_ONCE * value_width).enumerate()
        {
            let rows = band * ROWS_AT_ONCE..band * ROWS_AT_ONCE + out.len() / value_width;
            let absorbed = self.key_up.forward(compute, &queries.select(rows.clone()));
            let latents = self.attention.forward(compute, &absorbed, None, |index| {
                let row = rows.start + index;
                let cache = owners[row].log(self.cache);
                selection.tokens(row, batch.positions[row]).map(|token| (cache, token)).collect()
            });
            out.copy_from_slice(self.value_up.forward(compute, &latents).values());
        }
        attended
    }
}

impl Mixer for Mla {
    fn forward(
        &self,
        compute: Compute,
        input: &Rows,
        batch: &mut Batch,
        shared: &mut Shared,
    ) -> Rows {
        let [mut query_latent, mut entries] =
            Linear::forward_all(compute, [&self.query_down, &self.latent_down], input);
        self.query_norm.apply_all(compute, &mut query_latent);
        entries.update(compute.thread_pool, |_, entry| {
            self.latent_norm.apply(&mut entry[self.attention.value.clone()]);
        });
        let mut queries = self.query_up.forward(compute, &query_latent);
        let angles = self.rope.as_ref().map(|rope| shared.angles(compute, rope, batch));
        if let Some(angles) = &angles {
            let query_dim = queries.width() / self.attention.heads;
            entries.update(compute.thread_pool, |row, entry| angles.rotate_last_pairs(row, entry));
            queries.update(compute.thread_pool, |row, heads| {
                heads.chunks_mut(query_dim).for_each(|head| angles.rotate_last_pairs(row, head));
            });
        }
        append(batch, self.cache, &entries);

        match &self.sight {
            Sight::All => shared.selection = Selection::default(),
            Sight::Indexed(indexer) => {
                shared.selection =
                    indexer.select(compute, (input, &query_latent), batch, angles.as_deref());
            }
            Sight::Borrowed => {}
        }
        let mut attended = self.attend(compute, queries, batch, &shared.selection);
        if let Some(gate) = &self.gate {
            let gates = gate.forward(compute, input);
            attended.update(compute.thread_pool, |row, values| {
                Gate::Sigmoid.apply(values, &gates[row])
            });
        }
        self.output.forward(compute, &attended)
    }

    fn scratch_values(&self) -> usize {
        self.scratch_values
    }
}
