//! What a model asks of a card, apart from its routed experts.

use coli_device::gpu::{Check, Demand, DenseWeight, Part, TABLE_BYTES, Workload};
use coli_device::{KvLayout, KvShape};
use coli_kernels::format::{Element, Format, PANEL};

use super::{Blueprint, Stage};
use crate::inventory::TensorKind;
use crate::quant::{Quant, Role};

/// A layer goes on a card only if the state of this many tokens fits beside it.
const LEAST_STATE_TOKENS: usize = 4096;

impl Blueprint {
    fn stages(&self) -> impl Iterator<Item = &Stage> {
        [&self.model].into_iter().chain(self.drafter())
    }

    /// The parts are the layers, and then the head with any drafter. `quant` is for a prediction only.
    pub fn workload(&self, quant: Option<Quant>, context: usize, chunk: usize) -> Workload {
        let layers = self.dimensions.layers;
        let part = |index: usize| {
            let own = index..=if index == layers { usize::MAX } else { index };
            let state = |tokens| {
                self.stages().map(|stage| stage.state.card_bytes(own.clone(), tokens)).sum::<u64>()
            };
            // A bank is filled to seven eighths at most.
            Part {
                least_state: state(context.min(LEAST_STATE_TOKENS)) / 7 * 8 + 8,
                most_state: 2 * state(context),
                ..Part::default()
            }
        };
        let vectors = self
            .tensors
            .iter()
            .filter(|plan| plan.kind == TensorKind::Floats && (self.drafting || !plan.draft));
        let vectors: u64 =
            vectors.map(|plan| DenseWeight::card_bytes(plan.range.len() as u64)).sum();
        let mut demand = Demand {
            parts: (0..=layers).map(part).collect(),
            scratch_fixed: vectors + TABLE_BYTES + 8 * self.dimensions.vocab as u64,
            scratch_per_token: self.footprint().scratch_per_token,
            chunk,
            ..Demand::default()
        };

        let (mut weights, mut checks) = (Vec::new(), self.state_checks());
        let matrices = self.matrices.iter().zip(&self.weights);
        for (plan, weight) in matrices
            .filter(|(plan, _)| plan.role != Role::Embedding && (self.drafting || !plan.draft))
        {
            let (part, format) = (
                plan.layer.min(layers),
                plan.resident_format(plan.converted_format(quant), self.exact),
            );
            demand.parts[part].weights +=
                DenseWeight::card_bytes(plan.resident_bytes(quant, self.exact));
            demand.largest_panel =
                demand.largest_panel.max(format.matrix_bytes(PANEL, weight.cols) as u64);
            let stays_in_ram = weight.region.is(&self.model.transformer.embedding().region);
            weights.push(DenseWeight { weight: weight.clone(), part, stays_in_ram });
            let check = Check::Matmul(format, format.input_form(self.exact));
            checks.extend((!checks.contains(&check)).then_some(check));
        }
        Workload { demand, weights, checks, exact: self.exact }
    }

    fn state_checks(&self) -> Vec<Check> {
        let mut checks = vec![Check::Rows];
        for state in self.stages().map(|stage| &stage.state) {
            let caches = state.kv_caches();
            let format = |cache: &KvShape| match cache.element {
                Element::F16 => Format::F16,
                Element::Bf16 => Format::Bf16,
                _ => Format::F32,
            };
            // An indexer's keys have one head, as few others do.
            let is_indexed = |cache: &&KvShape| cache.layout == KvLayout::Keys && cache.heads == 1;
            let attention = caches.iter().map(|cache| Check::Attention(format(cache)));
            let indexers =
                caches.iter().filter(is_indexed).map(|cache| Check::Indexer(format(cache)));
            for check in attention
                .chain(indexers)
                .chain(state.has_recurrent_state().then_some(Check::Recurrences))
            {
                checks.extend((!checks.contains(&check)).then_some(check));
            }
        }
        checks
    }
}
