//! Choosing a token's experts.

use anyhow::{Result, ensure};
use coli_kernels::{Rows, vector};
use serde::Deserialize;

use super::scalar::softplus;
use crate::model::{Compute, Integers, Linear, Role, Routes, Scope, Vector};

const ROWS_PER_TASK: usize = 64;
const DAMAGED: &str = "download or convert the model again";

type Route = Vec<(u32, f32)>;

/// How a router's outputs become scores.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[derive(Clone, Copy)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the chosen weights are made to sum to 1, before `scale`.
    pub renormalise: bool,
    pub scale: f32,
    /// The experts form this many groups, of which only the `top_groups` best are chosen from.
    pub groups: usize,
    pub top_groups: usize,
    /// Shared experts that the router weighs too, with sigmoids that sum to 1 with the chosen ones.
    pub shared: usize,
}

impl Routing {
    pub fn new(experts: usize, top_k: usize, scoring: Scoring, renormalise: bool) -> Self {
        Self {
            experts,
            top_k,
            scoring,
            renormalise,
            scale: 1.0,
            groups: 1,
            top_groups: 1,
            shared: 0,
        }
    }
}

/// What picks the experts, besides their scores.
pub enum Choice {
    Scores,
    /// Added to the scores for the choice, but not for the weights.
    Biased(Vector),
    /// Each token's experts, whatever the scores.
    Table(Integers),
}

pub struct Router {
    name: String,
    gate: Linear,
    routing: Routing,
    choice: Choice,
    learned_scale: Option<Vector>,
}

impl Router {
    /// `scope` holds the matrix `weight`.
    pub fn new(scope: &Scope, hidden: usize, routing: Routing, choice: Choice) -> Result<Self> {
        let Routing { experts, top_k, groups, top_groups, shared, .. } = routing;
        ensure!(
            (1..=experts).contains(&top_k),
            "config.json routes each token to {top_k} of {experts} experts, which is impossible"
        );
        ensure!(
            experts.is_multiple_of(groups)
                && top_groups <= groups
                && top_k <= experts / groups * top_groups,
            "config.json picks {top_k} of {experts} experts from {top_groups} of {groups} groups, which is impossible"
        );
        let gate = scope.matrix(scope.slice("weight", experts + shared, hidden), Role::Wide);
        Ok(Self { name: scope.name("weight"), gate, routing, choice, learned_scale: None })
    }

    pub fn with_learned_scale(self, scale: Vector) -> Self {
        Self { learned_scale: Some(scale), ..self }
    }

    pub fn top_k(&self) -> usize {
        self.routing.top_k
    }

    /// Each row's routes, and its weights for the [`Routing::shared`] experts.
    pub fn route(&self, compute: Compute, input: &Rows, tokens: &[u32]) -> Result<(Routes, Rows)> {
        let Routing { experts, shared, .. } = self.routing;
        let logits = self.gate.forward(compute, input);
        ensure!(
            vector::sum(logits.values()).is_finite(),
            "the router {} gave NaN or infinity, so its weights or earlier ones are damaged; {DAMAGED}",
            self.name
        );
        let listed = |&token| self.listed(token).unwrap_or_default();
        ensure!(
            tokens.iter().flat_map(listed).all(|expert| (0..experts as i64).contains(expert)),
            "the table of the router {} names an expert that does not exist; {DAMAGED}",
            self.name
        );
        let mut routes = vec![Vec::new(); input.len()];
        compute.thread_pool.for_each(
            routes.chunks_mut(ROWS_PER_TASK).enumerate(),
            |(band, routes)| {
                for (row, route) in (band * ROWS_PER_TASK..).zip(routes) {
                    *route = self.route_row(compute, &logits[row], tokens[row]);
                }
            },
        );
        let mut shared_weights = Vec::with_capacity(routes.len() * shared);
        for route in &mut routes {
            shared_weights.extend(route.drain(route.len() - shared..).map(|(_, weight)| weight));
        }
        Ok((Routes(routes), Rows::from_values(shared, shared_weights)))
    }

    fn listed(&self, token: u32) -> Option<&[i64]> {
        let Choice::Table(table) = &self.choice else { return None };
        table.chunks(self.routing.top_k).nth(token as usize)
    }

    /// The shared experts come last, numbered on from the routed ones.
    fn route_row(&self, compute: Compute, logits: &[f32], token: u32) -> Route {
        let Routing { experts, scoring, renormalise, scale, shared, .. } = self.routing;
        let mut scores = logits[..experts].to_vec();
        match scoring {
            Scoring::Softmax => vector::softmax(&mut scores),
            Scoring::Sigmoid => vector::map(&mut scores, vector::sigmoid),
            Scoring::SqrtSoftplus => vector::map(&mut scores, |logit| softplus(logit).sqrt()),
        }
        let mut chosen = match (&self.choice, self.listed(token)) {
            (_, Some(listed)) => listed.iter().map(|&expert| expert as usize).collect(),
            (Choice::Biased(bias), _) => self.best(
                compute,
                scores.iter().zip(&bias[..]).map(|(score, bias)| score + bias).collect(),
            ),
            _ => self.best(compute, logits[..experts].to_vec()),
        };
        chosen.extend(experts..experts + shared);
        chosen.sort_unstable();
        let weights = if shared > 0 {
            normalised_sigmoids(chosen.iter().map(|&expert| logits[expert]))
        } else {
            let total: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
            let divisor = if renormalise { total + 1e-20 } else { 1.0 };
            chosen.iter().map(|&expert| scores[expert] / divisor).collect()
        };
        let scale = scale * self.learned_scale.as_ref().map_or(1.0, |learned| learned[0]);
        let weigh = |(expert, weight): (usize, f32)| (expert as u32, weight * scale);
        let mut route: Route = chosen.into_iter().zip(weights).map(weigh).collect();
        // The table of a pruned model can name an expert twice.
        route.dedup_by(|again, first| {
            first.1 += if again.0 == first.0 { again.1 } else { 0.0 };
            again.0 == first.0
        });
        route
    }

    fn best(&self, compute: Compute, mut merits: Vec<f32>) -> Vec<usize> {
        let Routing { experts, top_k, groups, top_groups, .. } = self.routing;
        if top_groups < groups {
            let best_two = |group: &[f32]| {
                vector::top_indices(group, 2).into_iter().map(|index| group[index]).sum()
            };
            let group_merits: Vec<f32> = merits.chunks(experts / groups).map(best_two).collect();
            let kept = vector::top_indices(&group_merits, top_groups);
            for (group, merits) in merits.chunks_mut(experts / groups).enumerate() {
                if !kept.contains(&group) {
                    merits.fill(f32::NEG_INFINITY);
                }
            }
        }
        compute.choose_experts(&merits, top_k)
    }
}

/// Works with logarithms, since every one of the sigmoids can underflow.
fn normalised_sigmoids(logits: impl Iterator<Item = f32>) -> Vec<f32> {
    let mut weights: Vec<f32> = logits.map(|logit| -softplus(-logit)).collect();
    vector::softmax(&mut weights);
    weights
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sigmoids_that_underflow_keep_their_ratio() {
        let weights = normalised_sigmoids([-200.0, -200.0 + 3_f32.ln()].into_iter());
        assert!((weights[0] - 0.25).abs() < 1e-5 && (weights[1] - 0.75).abs() < 1e-5);
    }
}
