//! Choosing a token's experts. The device computes the router's logits, and the host does the rest.

use anyhow::{Result, ensure};
use coli_device::ops::{Norm, Unary};
use coli_device::{Device, Integers, Tensor, Vector, Weight, softplus};
use coli_kernels::top_k::{self, Indices};
use coli_kernels::{AlignedScratch, Rows, vector};
use serde::Deserialize;
use smallvec::SmallVec;

use crate::quant::Role;
use crate::scope::Scope;

const DAMAGED: &str = "download or convert the model again";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WeightedExpert {
    pub expert: u32,
    pub weight: f32,
}

/// Tokens are routed in parallel tasks, so their lists have room for any model's without allocating.
pub type Chosen = SmallVec<[WeightedExpert; 16]>;
type Weights = SmallVec<[f32; 32]>;

/// One token's experts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// These are in rising order of expert.
    pub routed: Chosen,
    /// The weight of each shared expert, in a family whose router gives one.
    pub shared: SmallVec<[f32; 4]>,
}

/// Picks so many experts by their scores, in rising order. Normally it takes the highest.
pub type ChooseExperts<'a> = &'a dyn Fn(&[f32], usize) -> Indices;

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
    /// The bias is added to the scores for the choice, but not for the weights.
    Biased(Vector),
    /// A table lists each token's experts, whatever the scores.
    Table(Integers),
}

pub struct Router {
    name: String,
    pub gate: Weight,
    routing: Routing,
    choice: Choice,
    /// One number multiplies all weights, or each expert has its own.
    learned_scale: Option<Vector>,
    /// This is added to the logits, so it changes the weights too.
    bias: Option<Vector>,
    /// A norm of its input, and a factor of the result.
    input_norm: Option<(Norm, f32)>,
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
        Ok(Self {
            name: scope.name("weight"),
            gate,
            routing,
            choice,
            learned_scale: None,
            bias: None,
            input_norm: None,
        })
    }

    pub fn with_learned_scale(self, scale: Vector) -> Self {
        Self { learned_scale: Some(scale), ..self }
    }

    pub fn with_bias(self, bias: Vector) -> Self {
        Self { bias: Some(bias), ..self }
    }

    pub fn with_input_norm(self, norm: Norm, factor: f32) -> Self {
        Self { input_norm: Some((norm, factor)), ..self }
    }

    pub fn top_k(&self) -> usize {
        self.routing.top_k
    }

    /// What [`Self::gate`] multiplies, if that is not `x` itself.
    pub fn input(&self, device: &dyn Device, x: &Tensor) -> Option<Tensor> {
        self.input_norm.as_ref().map(|(norm, factor)| {
            let mut normed = device.normed(norm, x);
            device.map(Unary::Scale(*factor), &mut normed);
            normed
        })
    }

    /// Turns the product with [`Self::gate`] into the logits.
    pub fn add_bias(&self, device: &dyn Device, mut product: Tensor) -> Tensor {
        self.bias.iter().for_each(|bias| device.add_bias(bias, &mut product));
        product
    }

    /// Checks the logits of these tokens.
    pub fn logits(&self, logits: Rows, tokens: &[u32]) -> Result<RouterLogits<'_>> {
        ensure!(
            vector::sum(logits.values()).is_finite(),
            "the router {} gave NaN or infinity, so its weights or earlier ones are damaged; {DAMAGED}",
            self.name
        );
        let mut listed = tokens.iter().flat_map(|&token| self.listed(token).unwrap_or_default());
        ensure!(
            listed.all(|expert| (0..self.routing.experts as i64).contains(expert)),
            "the table of the router {} names an expert that does not exist; {DAMAGED}",
            self.name
        );
        Ok(RouterLogits { router: self, logits })
    }

    fn listed(&self, token: u32) -> Option<&[i64]> {
        let Choice::Table(table) = &self.choice else { return None };
        table.chunks(self.routing.top_k).nth(token as usize)
    }

    /// Bars the experts outside the best groups, and chooses among the rest.
    fn best(&self, scores: &mut [f32], choose: ChooseExperts) -> Indices {
        let Routing { experts, top_k, groups, top_groups, .. } = self.routing;
        if top_groups < groups {
            let best_two = |group: &[f32]| {
                top_k::indices(group, 2).into_iter().map(|index| group[index]).sum()
            };
            let group_scores: Weights = scores.chunks(experts / groups).map(best_two).collect();
            let kept = top_k::indices(&group_scores, top_groups);
            for (group, scores) in scores.chunks_mut(experts / groups).enumerate() {
                if !kept.contains(&group) {
                    scores.fill(f32::NEG_INFINITY);
                }
            }
        }
        choose(scores, top_k)
    }
}

/// A router's output for each row of a batch.
pub struct RouterLogits<'m> {
    router: &'m Router,
    logits: Rows,
}

impl RouterLogits<'_> {
    pub fn route(&self, row: usize, token: u32, choose: ChooseExperts) -> Route {
        let (router, logits) = (self.router, &self.logits[row]);
        let Routing { experts, scoring, renormalise, scale, shared, .. } = router.routing;
        let mut room = AlignedScratch::new(2 * experts);
        let (scores, merits) = room.split_at_mut(experts);
        scores.copy_from_slice(&logits[..experts]);
        match scoring {
            Scoring::Softmax => vector::softmax(scores),
            Scoring::Sigmoid => vector::map(scores, vector::sigmoid),
            Scoring::SqrtSoftplus => vector::map(scores, |logit| softplus(logit).sqrt()),
        }
        let mut chosen = match (&router.choice, router.listed(token)) {
            (_, Some(listed)) => listed.iter().map(|&expert| expert as usize).collect(),
            (Choice::Biased(bias), _) => {
                merits.copy_from_slice(scores);
                vector::add_scaled(merits, 1.0, &bias[..experts]);
                router.best(merits, choose)
            }
            _ => {
                merits.copy_from_slice(&logits[..experts]);
                router.best(merits, choose)
            }
        };
        // The shared experts are numbered on from the routed ones.
        chosen.extend(experts..experts + shared);
        chosen.sort_unstable();
        let mut weights = if shared > 0 {
            normalised_sigmoids(chosen.iter().map(|&expert| logits[expert]))
        } else {
            let total: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
            let divisor = if renormalise { total + 1e-20 } else { 1.0 };
            chosen.iter().map(|&expert| scores[expert] / divisor).collect()
        };
        for (weight, expert) in weights.iter_mut().zip(&chosen) {
            let learned = router.learned_scale.as_ref().map(|all| all[expert % all.len()]);
            *weight *= scale * learned.unwrap_or(1.0);
        }
        let shared = weights.drain(weights.len() - shared..).collect();
        let weigh = |(expert, weight)| WeightedExpert { expert: expert as u32, weight };
        let mut routed: Chosen = chosen.into_iter().zip(weights).map(weigh).collect();
        // The table of a pruned model can name an expert twice.
        routed.dedup_by(|again, first| {
            first.weight += if again.expert == first.expert { again.weight } else { 0.0 };
            again.expert == first.expert
        });
        Route { routed, shared }
    }
}

/// Works with logarithms, since every one of the sigmoids can underflow.
fn normalised_sigmoids(logits: impl Iterator<Item = f32>) -> Weights {
    let mut weights: Weights = logits.map(|logit| -softplus(-logit)).collect();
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
