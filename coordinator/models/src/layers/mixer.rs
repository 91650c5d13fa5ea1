//! The part of a block in which tokens see earlier ones: attention or a recurrence.

use std::sync::Arc;

use coli_device::ops::{Rope, Sections, Selection};
use coli_device::{Batch, Device, Segment, Tensor};

use crate::image_tokens;

pub trait Mixer: Send + Sync {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor;

    /// The most f32 values that it holds for each token.
    fn scratch_values(&self) -> usize;
}

/// What a layer works with, beside its input.
pub struct Context<'a, 'b> {
    pub device: &'a dyn Device,
    pub batch: &'a mut Batch<'b>,
    pub carried: &'a mut Carried,
}

/// What the layers of one step pass on to each other.
#[derive(Default)]
pub struct Carried {
    angles: Vec<(Rope, Arc<Tensor>)>,
    /// These are set where an image has moved some sequence's positions off its tokens' indices.
    pub mrope: Option<Sections>,
    /// The choice of the latest layer with an indexer.
    pub selection: Selection,
    /// The blocks of keys that one indexer has nominated for the later ones.
    pub candidates: Selection,
}

impl Carried {
    /// The tensors and the selection. Between layers nothing else holds the angles.
    pub fn parts(&mut self) -> (impl Iterator<Item = &mut Tensor>, &mut Selection) {
        (self.angles.iter_mut().filter_map(|(_, angles)| Arc::get_mut(angles)), &mut self.selection)
    }
}

impl Context<'_, '_> {
    /// The RoPE angles of the batch's positions, which are computed once in a step.
    pub fn angles(&mut self, rope: &Rope) -> Arc<Tensor> {
        if let Some((_, angles)) = self.carried.angles.iter().find(|(known, _)| known == rope) {
            return Arc::clone(angles);
        }
        let angles = Arc::new(self.group_angles(rope, 1));
        self.carried.angles.push((rope.clone(), Arc::clone(&angles)));
        angles
    }

    /// The RoPE angles of the first token of each group of `group` tokens that the batch completes.
    pub fn group_angles(&self, rope: &Rope, group: usize) -> Tensor {
        let Some(sections) = self.carried.mrope else {
            return self.device.rope_angles(rope, &self.batch.completed_groups(group));
        };
        let positions = self.batch.segments.iter().flat_map(|Segment { rows, sequence }| {
            let first = self.batch.positions[rows.start];
            let all = image_tokens::positions(sequence.tokens()).step_by(group);
            all.take((first + rows.len()) / group).skip(first / group)
        });
        self.device.mrope_angles(rope, sections, &Vec::from_iter(positions))
    }
}
