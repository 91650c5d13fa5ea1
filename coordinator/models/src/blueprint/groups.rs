//! Which dense matrices workers may take rows of, and which of those share a matmul.

use std::collections::HashMap;

use coli_device::{MatmulGroup, NumberedWeight};

use super::Blueprint;
use crate::inventory::MatrixPlan;
use crate::quant::Role;

/// A fused projection is cut into at most this many matrices; more are one for each head.
const MOST_FUSED: usize = 4;

#[derive(PartialEq, Eq, Hash)]
struct GroupKey<'a> {
    module: &'a str,
    cols: usize,
    is_output: bool,
}

/// `layers.0.attention` for `layers.0.attention.q_proj.weight`.
fn module(plan: &MatrixPlan) -> &str {
    plan.slice.tensor.rsplitn(3, '.').nth(2).unwrap_or_default()
}

impl Blueprint {
    /// Groups of indices into [`Self::matrices`]. A module's matrices of one width read the same
    /// input, but for its output projection. Routers and the small matrices of single heads stay at
    /// home, and an embedding is never multiplied.
    pub fn matrix_groups(&self) -> Vec<Vec<usize>> {
        let (mut parts, mut last) = (HashMap::new(), HashMap::new());
        for (index, plan) in self.matrices.iter().enumerate() {
            *parts.entry(&plan.slice.tensor).or_insert(0) += 1;
            last.insert(module(plan), index);
        }
        let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for (index, plan) in self.matrices.iter().enumerate() {
            if matches!(plan.role, Role::Wide | Role::Embedding)
                || parts[&plan.slice.tensor] > MOST_FUSED
                || plan.draft && !self.drafting
            {
                continue;
            }
            let (module, (rows, cols)) = (module(plan), plan.resident_shape());
            let is_output = last[module] == index && rows == self.dimensions.hidden;
            let place = *places.entry(GroupKey { module, cols, is_output }).or_insert(groups.len());
            groups.resize(groups.len().max(place + 1), Vec::new());
            groups[place].push(index);
        }
        groups
    }

    /// The groups of [`Self::matrix_groups`], as handles to the weights, but for those on a card.
    pub fn matmul_groups(&self) -> Vec<MatmulGroup> {
        let numbered = |index: usize| NumberedWeight {
            number: index as u32,
            weight: self.weights[index].clone(),
        };
        self.matrix_groups()
            .into_iter()
            .filter(|group| !self.weights[group[0]].region.is_on_card())
            .map(|group| group.into_iter().map(numbered).collect())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn attention_is_two_groups_and_the_router_and_the_embedding_are_in_none() {
        let config =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/olmoe/config.json");
        let blueprint = Blueprint::from_config(&coli_host::json::read(&config).unwrap()).unwrap();
        let name =
            |&index: &usize| blueprint.matrices[index].slice.tensor.rsplit('.').nth(1).unwrap();
        let names = |group: &Vec<usize>| group.iter().map(name).collect::<Vec<_>>().join(" ");
        let mut groups: Vec<String> = blueprint.matrix_groups().iter().map(names).collect();
        assert_eq!(groups.len(), 2 * blueprint.dimensions.layers + 1);
        groups.sort();
        groups.dedup();
        assert_eq!(groups, ["lm_head", "o_proj", "q_proj k_proj v_proj"]);
    }
}
