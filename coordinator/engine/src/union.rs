//! From each token's routes to one call for the whole batch, and back.

use std::collections::BTreeMap;

use coli_checkpoint::expert::ExpertId;
use coli_kernels::{Rows, ThreadPool};
use coli_models::model::Routes;
use coli_store::{ExpertOutputs, Group};

/// For each token, its experts' output rows and weights, in rising order of expert.
pub(super) struct Recipe(Vec<Vec<(u32, f32)>>);

/// Each distinct expert once, with the rows that want it.
pub(super) fn unite(Routes(mut routes): Routes, experts: u32) -> (Vec<Group>, Recipe) {
    let mut rows = vec![Vec::new(); experts as usize];
    for (row, route) in routes.iter().enumerate() {
        route.iter().for_each(|&(expert, _)| rows[expert as usize].push(row as u32));
    }
    let mut next_output: Vec<u32> = rows
        .iter()
        .scan(0, |next, rows| Some(std::mem::replace(next, *next + rows.len() as u32)))
        .collect();
    for (slot, _) in routes.iter_mut().flatten() {
        let next = &mut next_output[*slot as usize];
        *slot = std::mem::replace(next, *next + 1);
    }
    let groups = (0..)
        .zip(rows)
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(expert, rows)| Group { expert, rows });
    (groups.collect(), Recipe(routes))
}

impl Recipe {
    /// The order of addition is the experts', wherever and whenever each of them ran.
    pub fn weigh(&self, thread_pool: &ThreadPool, outputs: &ExpertOutputs) -> Rows {
        let mut sums = Rows::zeros(self.0.len(), outputs.width());
        sums.update(thread_pool, |row, sum| {
            for &(output, weight) in &self.0[row] {
                outputs.add_into(output as usize, weight, sum);
            }
        });
        sums
    }
}

/// The guessed experts, those with the most weight first.
pub(super) fn hints(layer: u32, guess: &Routes) -> Vec<ExpertId> {
    let mut totals = BTreeMap::<u32, f32>::new();
    guess
        .0
        .iter()
        .flatten()
        .for_each(|&(expert, weight)| *totals.entry(expert).or_default() += weight);
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by(|a, b| b.1.total_cmp(&a.1));
    totals.into_iter().map(|(expert, _)| ExpertId { layer, expert }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_is_asked_once_and_each_token_finds_its_rows() {
        let routes = Routes(vec![vec![(1, 0.1), (5, 0.2)], vec![(0, 0.3), (5, 0.4)]]);
        let likeliest: Vec<_> = hints(7, &routes).iter().map(|id| id.expert).collect();
        assert_eq!(likeliest, [5, 0, 1]);
        let (groups, recipe) = unite(routes, 8);
        let groups: Vec<_> = groups.into_iter().map(|group| (group.expert, group.rows)).collect();
        assert_eq!(groups, [(0, vec![1]), (1, vec![0]), (5, vec![0, 1])]);
        assert_eq!(recipe.0, [[(1, 0.1), (2, 0.2)], [(0, 0.3), (3, 0.4)]]);
    }
}
