//! The stages of a forward pass. The engine calls them, so it can pause at every layer.

use std::any::Any;
use std::ops::Range;

use anyhow::Result;
use coli_kernels::{Rows, ThreadPool, vector};

use super::Dimensions;
use crate::state::Sequence;

/// How arithmetic is done.
#[derive(Clone, Copy)]
pub struct Compute<'a> {
    pub thread_pool: &'a ThreadPool,
    /// Activations stay in f32.
    pub exact: bool,
    /// Replaces the plain choice of experts, when the user has asked for a routing shortcut.
    pub chooser: Option<Chooser<'a>>,
}

pub type Chooser<'a> = &'a (dyn Fn(&[f32], usize) -> Vec<usize> + Sync);

impl Compute<'_> {
    /// The `count` experts for a token, in rising order: normally those of the highest merit.
    pub fn choose_experts(&self, merits: &[f32], count: usize) -> Vec<usize> {
        self.chooser.unwrap_or(&vector::top_indices)(merits, count)
    }
}

/// The tokens of one step, one to a row. Several sequences may each bring any number.
pub struct Batch<'a> {
    pub tokens: &'a [u32],
    pub positions: &'a [usize],
    pub parts: Vec<Part<'a>>,
    /// For a drafter: the final state at the token before each row's. Otherwise empty.
    pub states: &'a Rows,
}

/// One sequence's consecutive rows in a batch.
pub struct Part<'a> {
    pub rows: Range<usize>,
    pub sequence: &'a mut Sequence,
}

/// Each row's experts and their weights, in rising order of expert.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes(pub Vec<Vec<(u32, f32)>>);

/// What a layer wants from its routed experts.
pub struct Routed {
    pub input: Rows,
    pub routes: Routes,
}

/// A model architecture. It knows nothing of weight formats, disks or workers.
///
/// Every row's result must depend on its own sequence alone, and not on how that is cut into steps.
pub trait Family: Send + Sync + 'static {
    /// What a step carries from layer to layer: the residual stream, and whatever layers share.
    type Pass: Send;

    fn dimensions(&self) -> Dimensions;

    fn embed(&self, compute: Compute, batch: &mut Batch) -> Result<Self::Pass>;

    /// Runs a layer up to its routed experts, or to its end if it has none.
    fn route(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Self::Pass,
        batch: &mut Batch,
    ) -> Result<Option<Routed>>;

    /// Guesses the routes of `layer` from the state after `route` of the layer before it.
    fn guess(
        &self,
        compute: Compute,
        layer: usize,
        pass: &Self::Pass,
        batch: &Batch,
    ) -> Option<Routes>;

    /// Work that can be done while the routed experts run, such as a shared expert.
    fn overlap(&self, _compute: Compute, _layer: usize, _pass: &mut Self::Pass, _input: &Rows) {}

    /// Finishes a layer with the weighted sum of its routed experts.
    fn merge(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Self::Pass,
        batch: &mut Batch,
        routed: Rows,
    );

    fn logits(&self, compute: Compute, pass: &Self::Pass, rows: &[usize]) -> Rows;

    /// What the head reads, for every row. A family with a drafter gives it, as does the drafter.
    fn final_states(&self, _compute: Compute, _pass: &Self::Pass) -> Rows {
        Rows::default()
    }
}

/// Some family's [`Family::Pass`].
pub type Pass = Box<dyn Any + Send>;

/// Any family, with its pass boxed.
pub type Program = Box<dyn Family<Pass = Pass>>;

pub(super) struct Boxed<F>(pub F);

const OWN_PASS: &str = "a pass only returns to the family that made it";

impl<F: Family> Family for Boxed<F> {
    type Pass = Pass;

    fn dimensions(&self) -> Dimensions {
        self.0.dimensions()
    }

    fn embed(&self, compute: Compute, batch: &mut Batch) -> Result<Pass> {
        Ok(Box::new(self.0.embed(compute, batch)?))
    }

    fn route(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
    ) -> Result<Option<Routed>> {
        self.0.route(compute, layer, pass.downcast_mut().expect(OWN_PASS), batch)
    }

    fn guess(&self, compute: Compute, layer: usize, pass: &Pass, batch: &Batch) -> Option<Routes> {
        self.0.guess(compute, layer, pass.downcast_ref().expect(OWN_PASS), batch)
    }

    fn overlap(&self, compute: Compute, layer: usize, pass: &mut Pass, input: &Rows) {
        self.0.overlap(compute, layer, pass.downcast_mut().expect(OWN_PASS), input);
    }

    fn merge(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
        routed: Rows,
    ) {
        self.0.merge(compute, layer, pass.downcast_mut().expect(OWN_PASS), batch, routed);
    }

    fn logits(&self, compute: Compute, pass: &Pass, rows: &[usize]) -> Rows {
        self.0.logits(compute, pass.downcast_ref().expect(OWN_PASS), rows)
    }

    fn final_states(&self, compute: Compute, pass: &Pass) -> Rows {
        self.0.final_states(compute, pass.downcast_ref().expect(OWN_PASS))
    }
}
