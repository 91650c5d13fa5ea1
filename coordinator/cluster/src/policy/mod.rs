//! The cluster's decisions: who stores an expert, who computes it in this call, what happens
//! when an answer does not come, and who takes which rows of the dense matrices.
//!
//! Nothing here has a socket or a clock. Times are seconds from any fixed moment, experts are
//! numbered through the whole model, and members are indices into a slice whose first entry is the
//! coordinator.

pub mod dispatch;
pub mod member;
pub mod placement;
pub mod routing;
pub mod shares;
pub mod slicing;
pub mod speed;
pub mod split;
pub mod trial;

#[cfg(test)]
mod simulation;

use std::ops::Range;

/// The experts of one layer.
#[derive(Clone, Debug)]
pub struct Layer {
    pub experts: Range<usize>,
    /// The size of one expert's record.
    pub bytes: u64,
}

impl Layer {
    fn total_experts(layers: &[Self]) -> usize {
        layers.last().map_or(0, |layer| layer.experts.end)
    }

    fn total_bytes(layers: &[Self]) -> f64 {
        layers.iter().map(|layer| layer.experts.len() as f64 * layer.bytes as f64).sum()
    }
}

/// The item with the smallest key; the first of equals.
fn least<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> f64) -> Option<T> {
    let keyed = items.into_iter().map(|item| (key(&item), item));
    keyed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, item)| item)
}
