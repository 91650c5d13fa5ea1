//! Choosing a token's experts.

use anyhow::{Result, ensure};
use coli_common::{Rows, vector};

use crate::model::{Compute, Linear, Role, Routes, Scope};

/// Picks the largest of a softmax over all experts.
pub struct Router {
    name: String,
    gate: Linear,
    top_k: usize,
    /// Whether the chosen weights are made to sum to 1.
    renormalise: bool,
}

impl Router {
    pub fn new(
        scope: &Scope,
        name: &str,
        (experts, hidden): (usize, usize),
        top_k: usize,
        renormalise: bool,
    ) -> Result<Self> {
        ensure!(
            (1..=experts).contains(&top_k),
            "config.json routes each token to {top_k} of {experts} experts, which is impossible"
        );
        Ok(Self {
            name: scope.name(name),
            gate: scope.linear(name, experts, hidden, Role::Wide),
            top_k,
            renormalise,
        })
    }

    pub fn route(&self, compute: Compute, input: &Rows) -> Result<Routes> {
        let mut scores = self.gate.forward(compute, input);
        ensure!(
            vector::sum(scores.values()).is_finite(),
            "the router {} gave NaN or infinity, so its weights or earlier ones are damaged; download or convert the model again",
            self.name
        );
        let mut routes = vec![Vec::new(); input.len()];
        let bands = scores
            .values_mut()
            .chunks_mut(64 * self.gate.matrix().rows())
            .zip(routes.chunks_mut(64));
        compute.team.for_each(bands, |(scores, routes)| {
            for (scores, route) in scores.chunks_mut(self.gate.matrix().rows()).zip(routes) {
                *route = self.choose(scores);
            }
        });
        Ok(Routes(routes))
    }

    fn choose(&self, scores: &mut [f32]) -> Vec<(u32, f32)> {
        let chosen = vector::top_indices(scores, self.top_k);
        vector::softmax(scores);
        let total =
            if self.renormalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
        chosen.into_iter().map(|expert| (expert as u32, scores[expert] / total)).collect()
    }
}
