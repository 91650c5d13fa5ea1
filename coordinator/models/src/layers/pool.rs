//! A KV cache with one entry for each group of consecutive tokens.

use coli_device::ops::{Norm, PoolShape, Pooling, Rope, Rotation};
use coli_device::{KvId, KvLayout, KvShape, Tensor};

use super::mixer::Context;
use crate::scope::Scope;

pub struct PooledCache {
    pooling: Pooling,
    pub finish: Option<PoolFinish>,
    pub cache: KvId,
}

/// Normalises a new entry, and gives it the position of its group's first token.
pub struct PoolFinish {
    pub norm: Norm,
    pub rope: Rope,
    pub rotation: Rotation,
}

impl PooledCache {
    /// `bias` names the tensor that is added to the gates, where there is one.
    pub fn new(scope: &Scope, shape: PoolShape, layout: KvLayout, bias: Option<&str>) -> Self {
        let position_bias =
            bias.map(|name| scope.vector(name, &[shape.group, shape.input_width()]));
        let recent = scope.recurrent_state(shape.state_values(), 2 * shape.input_width());
        let entries = KvShape::new(layout, 1, shape.width);
        let cache = scope.kv_cache(KvShape { tokens_per_entry: shape.group, ..entries });
        Self { pooling: Pooling { shape, position_bias, recent }, finish: None, cache }
    }

    /// Takes in the batch's tokens, and gives the entries that they complete. Without gates an
    /// entry is a plain mean.
    pub fn completed(&self, ctx: &mut Context, values: &Tensor, gates: Option<&Tensor>) -> Tensor {
        ctx.device.pool(&self.pooling, ctx.batch, values, gates)
    }

    /// Finishes the [`Self::completed`] entries, and adds them to the cache.
    pub fn append(&self, ctx: &mut Context, values: &Tensor, gates: Option<&Tensor>) {
        let device = ctx.device;
        let mut entries = self.completed(ctx, values, gates);
        let group = self.pooling.shape.group;
        if ctx.batch.completed_groups(group).is_empty() {
            return;
        }
        if let Some(PoolFinish { norm, rope, rotation }) = &self.finish {
            device.norm(norm, &mut entries);
            device.rope(*rotation, &ctx.group_angles(rope, group), &mut entries);
        }
        device.kv_append(self.cache, ctx.batch, &entries);
    }
}
