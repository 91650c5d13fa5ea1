//! Pooling groups of consecutive tokens into one log entry each.

use coli_kernels::{Rows, vector};

use crate::model::{Batch, Scope, Vector};
use crate::state::{FixedId, LogId, LogShape, Order};

#[derive(Clone, Copy)]
pub struct PoolShape {
    /// Tokens in a group.
    pub group: usize,
    /// Of an entry.
    pub width: usize,
    /// A token then brings twice the width: a half for the next group's entry, then one for its own.
    pub overlapping: bool,
    pub order: Order,
}

impl PoolShape {
    /// Groups that an entry is made from.
    fn span(self) -> usize {
        1 + usize::from(self.overlapping)
    }

    /// Of one token's values, or its gates.
    pub fn input_width(self) -> usize {
        self.span() * self.width
    }
}

/// Each channel of an entry is a mean of its tokens' values, weighted by a softmax of their gates.
pub struct Pool {
    shape: PoolShape,
    /// Added to the gates, by place in the group.
    position_bias: Option<Vector>,
    /// The values and gates of the latest tokens, each at its position modulo their count.
    recent: FixedId,
    pub log: LogId,
}

impl Pool {
    /// `position_bias` names that tensor, where there is one.
    pub fn new(scope: &Scope, shape: PoolShape, position_bias: Option<&str>) -> Self {
        let PoolShape { group, width, order, .. } = shape;
        Self {
            shape,
            position_bias: position_bias
                .map(|name| scope.vector(name, &[group, shape.input_width()])),
            recent: scope.fixed(shape.span() * group * 2 * shape.input_width()),
            log: scope.log(LogShape { tokens_per_entry: group, ..LogShape::new(order, 1, width) }),
        }
    }

    /// Takes in the batch. Without gates the mean is plain. `finish` gets each new entry, with the
    /// position of its group's first token, before it is logged.
    pub fn append(
        &self,
        batch: &mut Batch,
        (values, gates): (&Rows, Option<&Rows>),
        finish: impl Fn(usize, &mut [f32]),
    ) {
        let (group, input_width) = (self.shape.group, self.shape.input_width());
        for part in &mut batch.parts {
            for row in part.rows.clone() {
                let (position, recent) =
                    (batch.positions[row], part.sequence.fixed_mut(self.recent));
                let (own_values, own_gates) =
                    recent[self.slot(position)..][..2 * input_width].split_at_mut(input_width);
                own_values.copy_from_slice(&values[row]);
                if let Some(gates) = gates {
                    own_gates.copy_from_slice(&gates[row]);
                }
                if let Some(bias) = &self.position_bias {
                    vector::add_scaled(
                        own_gates,
                        1.0,
                        &bias[position % group * input_width..][..input_width],
                    );
                }
                if (position + 1).is_multiple_of(group) {
                    let first = position + 1 - group;
                    let mut entry = self.entry(recent, first);
                    finish(first, &mut entry);
                    part.sequence.log_mut(self.log).push(&entry);
                }
            }
        }
    }

    fn slot(&self, position: usize) -> usize {
        position % (self.shape.span() * self.shape.group) * 2 * self.shape.input_width()
    }

    fn entry(&self, recent: &[f32], first: usize) -> Vec<f32> {
        let (PoolShape { group, width, overlapping, .. }, input_width) =
            (self.shape, self.shape.input_width());
        let earliest = if overlapping { first.saturating_sub(group) } else { first };
        let members = (earliest..first + group).map(|position| {
            let half = if position < first { 0 } else { input_width - width };
            let values = &recent[self.slot(position) + half..];
            (&values[..width], &values[input_width..][..width])
        });
        let mut peaks = vec![f32::MIN; width];
        members.clone().for_each(|(_, gates)| vector::combine(&mut peaks, gates, f32::max));
        let [mut entry, mut totals, mut weights] = [(); 3].map(|()| vec![0.0; width]);
        for (values, gates) in members {
            weights.copy_from_slice(gates);
            vector::combine(
                &mut weights,
                &peaks,
                #[inline(always)]
                |gate, peak| vector::exp(gate - peak),
            );
            vector::add_scaled(&mut totals, 1.0, &weights);
            vector::multiply(&mut weights, values);
            vector::add_scaled(&mut entry, 1.0, &weights);
        }
        vector::combine(&mut entry, &totals, |sum, total| sum / total);
        entry
    }
}
