//! Grouped-query attention with its projections and rotary positions.

use coli_kernels::{Rows, vector};

use super::attention::{Attention, AttentionShape};
use super::norm::RmsNorm;
use super::rope::{Angles, Rope};
use super::scalar::Gate;
use super::transformer::{Mixer, Shared};
use crate::model::{Batch, Compute, Linear, Role, Scope, Vector};

/// What happens between the projections.
pub trait Attend: Send + Sync {
    /// Takes the layer's input, and the finished queries, keys and values.
    fn attend(
        &self,
        compute: Compute,
        batch: &mut Batch,
        input: (&Rows, &Angles),
        projected: [&Rows; 3],
    ) -> Rows;
}

impl Attend for Attention {
    fn attend(
        &self,
        compute: Compute,
        batch: &mut Batch,
        _: (&Rows, &Angles),
        projected: [&Rows; 3],
    ) -> Rows {
        self.forward(compute, batch, projected, None)
    }
}

#[derive(Default)]
pub struct Extras {
    pub biased: bool,
    /// Of queries and of keys.
    pub norms: Option<[RmsNorm; 2]>,
    /// A bound on queries, keys and values.
    pub clip: Option<f32>,
    /// In the query projection, each head is followed by a gate for its output.
    pub gated: bool,
}

pub struct SelfAttention<A> {
    /// Query, key, value and output.
    projections: [Linear; 4],
    biases: Option<[Vector; 4]>,
    extras: Extras,
    shape: AttentionShape,
    rope: Rope,
    core: A,
}

impl<A> SelfAttention<A> {
    pub fn new(
        scope: &Scope,
        (hidden, shape): (usize, AttentionShape),
        rope: &Rope,
        extras: Extras,
        core: A,
    ) -> Self {
        let (query_width, key_width) =
            (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let projections = [
            ("q_proj", query_width * (1 + usize::from(extras.gated)), hidden, Role::Bulk),
            ("k_proj", key_width, hidden, Role::Sensitive),
            ("v_proj", key_width, hidden, Role::Sensitive),
            ("o_proj", hidden, query_width, Role::Bulk),
        ];
        let bias = |(name, rows, ..): (&str, _, _, _)| scope.at(name).vector("bias", &[rows]);
        Self {
            projections: projections
                .map(|(name, rows, cols, role)| scope.linear(name, rows, cols, role)),
            biases: extras.biased.then(|| projections.map(bias)),
            extras,
            shape,
            rope: rope.clone(),
            core,
        }
    }

    fn add_bias(&self, projection: usize, rows: &mut Rows) {
        if let Some(biases) = &self.biases {
            rows.iter_mut().for_each(|row| vector::add_scaled(row, 1.0, &biases[projection]));
        }
    }

    /// Leaves the queries, and returns the gates.
    fn split_gates(&self, both: &mut Rows) -> Rows {
        let [queries, gates] = [0, 1].map(|which| {
            let heads = both.values().chunks(self.shape.head_dim).skip(which).step_by(2);
            Rows::from_values(both.width() / 2, heads.collect::<Vec<_>>().concat())
        });
        *both = queries;
        gates
    }
}

impl<A: Attend> Mixer for SelfAttention<A> {
    fn forward(
        &self,
        compute: Compute,
        input: &Rows,
        batch: &mut Batch,
        shared: &mut Shared,
    ) -> Rows {
        let [query, key, value, output] = &self.projections;
        let angles = shared.angles(compute, &self.rope, batch);
        let mut projected = Linear::forward_all(compute, [query, key, value], input);
        projected.iter_mut().enumerate().for_each(|(which, rows)| self.add_bias(which, rows));
        let gates = self.extras.gated.then(|| self.split_gates(&mut projected[0]));
        for (which, rows) in projected.iter_mut().enumerate() {
            rows.update(compute.thread_pool, |index, row| {
                if let Some(norm) = self.extras.norms.as_ref().and_then(|norms| norms.get(which)) {
                    norm.apply(row);
                }
                if let Some(clip) = self.extras.clip {
                    vector::map(row, |value| value.clamp(-clip, clip));
                }
                if which < 2 {
                    row.chunks_mut(self.shape.head_dim)
                        .for_each(|head| angles.rotate_halves(index, head));
                }
            });
        }
        let mut attended = self.core.attend(compute, batch, (input, &angles), projected.each_ref());
        drop(projected);
        if let Some(gates) = gates {
            attended
                .update(compute.thread_pool, |index, row| Gate::Sigmoid.apply(row, &gates[index]));
        }
        let mut mixed = output.forward(compute, &attended);
        self.add_bias(3, &mut mixed);
        mixed
    }

    fn scratch_values(&self) -> usize {
        (4 + usize::from(self.extras.gated)) * self.shape.heads * self.shape.head_dim
    }
}
