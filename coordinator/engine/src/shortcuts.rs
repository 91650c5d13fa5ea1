//! Opt-in changes to the routing, which trade the model's own answer for fewer expert reads.

use std::sync::atomic::{AtomicUsize, Ordering};

use coli_kernels::top_k::{self, Indices};
use coli_models::{Chosen, Route, WeightedExpert};

use super::stats::RouteCounts;

/// A longer step reads nearly every expert anyway, so following the cache would only do harm.
const MOST_ROWS_TO_FOLLOW_THE_CACHE: usize = 32;

/// The routing shortcuts, all of which are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shortcuts {
    pub cache_route: Option<CacheRoute>,
    /// Keeps the heaviest experts that carry this share of a token's weight.
    pub top_p: Option<f32>,
    /// Keeps this many of the heaviest.
    pub top_k: Option<usize>,
    /// Drops the lightest uncached experts while a token has more than this many.
    pub budget: Option<usize>,
}

/// Keeps the `keep` best experts, and prefers cached ones among the `within` best for the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheRoute {
    pub keep: usize,
    /// The default is half as many again as a token takes.
    pub within: Option<usize>,
}

/// The shortcuts as they apply to one layer of one step.
pub(super) struct LayerShortcuts {
    shortcuts: Shortcuts,
    /// Whether each expert is cached, unless the cache is not to be followed.
    cached: Option<Vec<bool>>,
    replaced: AtomicUsize,
}

impl Shortcuts {
    /// Keeps state that was computed with shortcuts apart from all other state.
    pub(super) fn key(&self) -> String {
        if *self == Self::default() {
            return String::new();
        }
        format!("-lossy-{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{self:?}").as_bytes()))
    }

    pub(super) fn at(
        self,
        rows: usize,
        cached: impl FnOnce() -> Option<Vec<bool>>,
    ) -> LayerShortcuts {
        let follows = (self.cache_route.is_some() || self.budget.is_some())
            && rows <= MOST_ROWS_TO_FOLLOW_THE_CACHE;
        let cached = follows.then(cached).flatten();
        LayerShortcuts { shortcuts: self, cached, replaced: AtomicUsize::new(0) }
    }
}

impl LayerShortcuts {
    /// A token's experts, in rising order.
    pub fn choose(&self, scores: &[f32], count: usize) -> Indices {
        let (Some(CacheRoute { keep, within }), Some(cached)) =
            (self.shortcuts.cache_route, &self.cached)
        else {
            return top_k::indices(scores, count);
        };
        let mut ranked = top_k::indices(scores, within.unwrap_or(count + count / 2).max(count));
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        // A router bars an expert by giving it minus infinity.
        let preferred = |&rank: &usize| {
            let expert = ranked[rank];
            rank < keep.min(count) || (cached[expert] && scores[expert].is_finite())
        };
        let others = (0..ranked.len()).filter(|rank| !preferred(rank));
        let ranks = (0..ranked.len()).filter(preferred).chain(others).take(count);
        let replaced = ranks.clone().filter(|&rank| rank >= count).count();
        self.replaced.fetch_add(replaced, Ordering::Relaxed);
        let mut chosen: Indices = ranks.map(|rank| ranked[rank]).collect();
        chosen.sort_unstable();
        chosen
    }

    /// Drops experts, and returns how many routes there were and how many have been changed in all.
    pub fn prune(&self, routes: &mut [Route]) -> RouteCounts {
        if self.shortcuts == Shortcuts::default() {
            return RouteCounts::default();
        }
        let count = |routes: &[Route]| routes.iter().map(|route| route.routed.len()).sum::<usize>();
        let seen = count(routes);
        routes.iter_mut().for_each(|route| self.prune_token(&mut route.routed));
        let changed = seen.min(seen - count(routes) + self.replaced.load(Ordering::Relaxed));
        RouteCounts { seen: seen as u64, changed: changed as u64 }
    }

    /// The heaviest expert always stays, and those that stay share the weight of the dropped.
    fn prune_token(&self, route: &mut Chosen) {
        let Shortcuts { top_p, top_k, budget, .. } = self.shortcuts;
        let sum = |route: &[WeightedExpert]| route.iter().map(|chosen| chosen.weight).sum::<f32>();
        let total = sum(route);
        let mut kept = route.clone();
        kept.sort_by(|a, b| b.weight.abs().total_cmp(&a.weight.abs()));
        let enough = top_p.and_then(|share| {
            (1..kept.len()).find(|&count| sum(&kept[..count]).abs() >= share * total.abs())
        });
        kept.truncate(enough.into_iter().chain(top_k).min().unwrap_or(usize::MAX).max(1));
        if let (Some(budget), Some(cached)) = (budget, &self.cached) {
            for rank in (1..kept.len()).rev() {
                if kept.len() > budget && !cached[kept[rank].expert as usize] {
                    kept.remove(rank);
                }
            }
        }
        let factor = total / sum(&kept);
        if kept.len() < route.len() && factor.is_finite() {
            kept.sort_unstable_by_key(|chosen| chosen.expert);
            kept.iter_mut().for_each(|chosen| chosen.weight *= factor);
            *route = kept;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_layer(shortcuts: Shortcuts, cached: &[usize]) -> LayerShortcuts {
        let cached = Some((0..8).map(|expert| cached.contains(&expert)).collect());
        LayerShortcuts { shortcuts, cached, replaced: AtomicUsize::new(0) }
    }

    #[test]
    fn cached_experts_replace_only_the_lesser_and_only_from_near_the_top() {
        let scores = [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0];
        let shortcuts = Shortcuts {
            cache_route: Some(CacheRoute { keep: 2, within: Some(6) }),
            ..Shortcuts::default()
        };
        for (cached, chosen, replaced) in
            [(&[][..], [0, 1, 2, 3], 0), (&[5, 7], [0, 1, 2, 5], 1), (&[3, 4, 5], [0, 1, 3, 4], 1)]
        {
            let at_layer = at_layer(shortcuts, cached);
            assert_eq!(at_layer.choose(&scores, 4)[..], chosen);
            assert_eq!(at_layer.replaced.into_inner(), replaced);
        }
    }

    #[test]
    fn pruning_keeps_the_heaviest_and_the_total_weight() {
        let off = Shortcuts::default();
        let cases = [
            (Shortcuts { top_k: Some(1), ..off }, vec![(2, 1.5)]),
            (Shortcuts { top_p: Some(0.6), ..off }, vec![(2, 1.0), (5, 0.5)]),
            (Shortcuts { budget: Some(1), ..off }, vec![(0, 0.375), (2, 1.125)]),
        ];
        for (shortcuts, expected) in cases {
            let weighted = |&(expert, weight): &(u32, f32)| WeightedExpert { expert, weight };
            let routed =
                [(0, 0.25), (2, 0.75), (5, 0.375), (7, 0.125)].iter().map(weighted).collect();
            let mut routes = [Route { routed, ..Route::default() }];
            assert_eq!(
                at_layer(shortcuts, &[0]).prune(&mut routes),
                RouteCounts { seen: 4, changed: 4 - expected.len() as u64 }
            );
            assert_eq!(routes[0].routed, Chosen::from_iter(expected.iter().map(weighted)));
        }
    }

    #[test]
    fn state_from_shortcuts_has_its_own_key() {
        let keys =
            [None, Some(4), Some(5)].map(|top_k| Shortcuts { top_k, ..Shortcuts::default() }.key());
        assert!(keys[0].is_empty() && !keys[1].is_empty() && keys[1] != keys[2]);
    }
}
