//! From each token's routes to one call for the whole batch, and back.

use std::collections::BTreeMap;

use coli_checkpoint::expert::ExpertId;
use coli_device::gpu::{Gpu, Term};
use coli_device::{Device, Tensor};
use coli_kernels::{Rows, ThreadPool, vector};
use coli_models::{Route, WeightedExpert};
use coli_store::{Collected, ExpertOutputs, Group};

/// For each token, where its experts' outputs will lie, in rising order of expert.
pub(super) struct Combine(Vec<Vec<Term>>);

/// Lists each distinct expert once, with the rows that want it.
pub(super) fn dispatch(routes: &[Route], experts: u32) -> (Vec<Group>, Combine) {
    // These hold each expert's number of rows at first, and then its place among the groups.
    let mut places = vec![0_u32; experts as usize];
    let all = routes.iter().flat_map(|route| &route.routed);
    all.for_each(|chosen| places[chosen.expert as usize] += 1);
    let (mut groups, mut first_outputs, mut outputs) = (Vec::new(), Vec::new(), 0);
    for (expert, place) in (0..).zip(&mut places).filter(|(_, rows)| **rows > 0) {
        let rows = std::mem::replace(place, groups.len() as u32) as usize;
        groups.push(Group { expert, rows: Vec::with_capacity(rows) });
        first_outputs.push(outputs);
        outputs += rows;
    }
    let terms = (0..).zip(routes).map(|(row, route)| {
        let term = |&WeightedExpert { expert, weight }: &WeightedExpert| {
            let place = places[expert as usize] as usize;
            let output_row = first_outputs[place] + groups[place].rows.len();
            groups[place].rows.push(row);
            Term { output_row, weight: vector::flush(weight) }
        };
        route.routed.iter().map(term).collect()
    });
    let combine = Combine(terms.collect());
    (groups, combine)
}

impl Combine {
    /// The sums on a card. Without outputs there, the host's sums are less to send up.
    pub fn on_card(
        &self,
        gpu: &Gpu,
        thread_pool: &ThreadPool,
        Collected { host, on_card }: &Collected,
    ) -> Tensor {
        if on_card.is_empty() {
            return gpu.write(self.weighted_sums(thread_pool, host));
        }
        gpu.combine(
            &self.0,
            host.width(),
            host.bytes(0..self.0.iter().map(Vec::len).sum()),
            on_card,
        )
    }

    /// The order of addition is the experts', wherever and whenever each of them ran.
    pub fn weighted_sums(&self, thread_pool: &ThreadPool, outputs: &ExpertOutputs) -> Rows {
        Rows::build(thread_pool, self.0.len(), outputs.width(), |row, sum| {
            self.0[row].iter().for_each(|term| outputs.add_into(term.output_row, term.weight, sum));
        })
    }
}

/// The predicted experts, those with the most weight first.
pub(super) fn hints(layer: u32, predicted: &[Route]) -> Vec<ExpertId> {
    let mut totals = BTreeMap::<u32, f32>::new();
    for chosen in predicted.iter().flat_map(|route| &route.routed) {
        *totals.entry(chosen.expert).or_default() += chosen.weight;
    }
    let mut experts: Vec<_> = totals.keys().copied().collect();
    experts.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    experts.into_iter().map(|expert| ExpertId { layer, expert }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_is_asked_once_and_each_token_finds_its_rows() {
        let routes = [[(1, 0.1), (5, 0.2)], [(0, 0.3), (5, 0.4)]].map(|route| Route {
            routed: route.map(|(expert, weight)| WeightedExpert { expert, weight })[..].into(),
            ..Route::default()
        });
        let likeliest: Vec<_> = hints(7, &routes).iter().map(|id| id.expert).collect();
        assert_eq!(likeliest, [5, 0, 1]);
        let (groups, combine) = dispatch(&routes, 8);
        let groups: Vec<_> = groups.into_iter().map(|group| (group.expert, group.rows)).collect();
        assert_eq!(groups, [(0, vec![1]), (1, vec![0]), (5, vec![0, 1])]);
        let term = |output_row, weight| Term { output_row, weight };
        assert_eq!(combine.0, [[term(1, 0.1), term(2, 0.2)], [term(0, 0.3), term(3, 0.4)]]);
    }
}
