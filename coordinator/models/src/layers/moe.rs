//! The coordinator's part of a mixture of experts: the router and the shared experts.

use anyhow::Result;
use coli_kernels::{Rows, vector};

use super::mlp::Mlp;
use super::norm::RmsNorm;
use super::router::Router;
use crate::model::{Compute, Linear, Routed, Routes};

pub struct Moe {
    pub router: Router,
    pub shared: Vec<Mlp>,
    /// Its sigmoid weighs the shared experts.
    pub shared_gate: Option<Linear>,
    pub latent: Option<Latent>,
}

/// A narrower space in which the routed experts work.
pub struct Latent {
    pub down: Linear,
    pub norm: Option<RmsNorm>,
    pub up: Linear,
}

/// What is kept while the routed experts run.
#[derive(Default)]
pub struct Waiting {
    /// The layer's input, where the routed experts got another.
    input: Option<Rows>,
    shared_weights: Rows,
    shared_sum: Option<Rows>,
}

impl Moe {
    pub fn new(router: Router, shared: impl IntoIterator<Item = Mlp>) -> Self {
        Self { router, shared: shared.into_iter().collect(), shared_gate: None, latent: None }
    }

    pub fn route(
        &self,
        compute: Compute,
        input: Rows,
        tokens: &[u32],
    ) -> Result<(Routed, Waiting)> {
        let (routes, shared_weights) = self.router.route(compute, &input, tokens)?;
        let (input, kept) = match &self.latent {
            Some(latent) => (latent.down.forward(compute, &input), Some(input)),
            None => (input, None),
        };
        Ok((Routed { input, routes }, Waiting { input: kept, shared_weights, shared_sum: None }))
    }

    pub fn guess(&self, compute: Compute, input: &Rows, tokens: &[u32]) -> Option<Routes> {
        Some(self.router.route(compute, input, tokens).ok()?.0)
    }

    pub fn run_shared(&self, compute: Compute, waiting: &mut Waiting, routed_input: &Rows) {
        let input = waiting.input.as_ref().unwrap_or(routed_input);
        if let Some(gate) = &self.shared_gate {
            waiting.shared_weights = gate.forward(compute, input);
            vector::map(waiting.shared_weights.values_mut(), vector::sigmoid);
        }
        let weights = &waiting.shared_weights;
        for (expert, mlp) in self.shared.iter().enumerate() {
            let mut output = mlp.forward(compute, input);
            output.update(compute.thread_pool, |index, row| {
                if !weights.is_empty() {
                    vector::scale(row, weights[index][expert]);
                }
                if let Some(sum) = &waiting.shared_sum {
                    vector::add_scaled(row, 1.0, &sum[index]);
                }
            });
            waiting.shared_sum = Some(output);
        }
    }

    pub fn merge(&self, compute: Compute, waiting: Waiting, mut routed: Rows) -> Rows {
        if let Some(Latent { norm, up, .. }) = &self.latent {
            if let Some(norm) = norm {
                norm.apply_all(compute, &mut routed);
            }
            routed = up.forward(compute, &routed);
        }
        if let Some(shared) = &waiting.shared_sum {
            routed.add(compute.thread_pool, shared);
        }
        routed
    }

    pub fn scratch_values(&self, hidden: usize) -> usize {
        self.shared.first().map_or(0, |mlp| mlp.scratch_values() + 2 * hidden)
    }
}
