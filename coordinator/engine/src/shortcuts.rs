//! Opt-in changes to the routing, which trade the model's own answer for fewer expert reads.

use std::sync::atomic::{AtomicUsize, Ordering};

use coli_checkpoint::expert::ExpertId;
use coli_kernels::vector;
use coli_models::model::Routes;

use super::Engine;

/// A longer step reads nearly every expert anyway, so following the cache would only do harm.
const MOST_ROWS_TO_FOLLOW_THE_CACHE: usize = 32;

/// All are off by default.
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
    /// By default half as many again as a token takes.
    pub within: Option<usize>,
}

/// The shortcuts as they apply to one layer of one step.
pub(super) struct Detour {
    shortcuts: Shortcuts,
    /// By expert; absent where the cache is not to be followed.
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

    pub(super) fn at(self, engine: &Engine, layer: u32, rows: usize) -> Detour {
        let follows = (self.cache_route.is_some() || self.budget.is_some())
            && rows <= MOST_ROWS_TO_FOLLOW_THE_CACHE;
        let is_cached = |expert| engine.experts.is_cached(ExpertId { layer, expert });
        let experts = engine.blueprint.catalog.layer(layer).filter(|_| follows);
        let cached = experts.map(|experts| (0..experts.count).map(is_cached).collect());
        Detour { shortcuts: self, cached, replaced: AtomicUsize::new(0) }
    }
}

impl Detour {
    /// A token's experts, in rising order.
    pub fn choose(&self, merits: &[f32], count: usize) -> Vec<usize> {
        let (Some(CacheRoute { keep, within }), Some(cached)) =
            (self.shortcuts.cache_route, &self.cached)
        else {
            return vector::top_indices(merits, count);
        };
        let mut ranked =
            vector::top_indices(merits, within.unwrap_or(count + count / 2).max(count));
        ranked.sort_by(|&a, &b| merits[b].total_cmp(&merits[a]));
        let mut ranked: Vec<_> = ranked.into_iter().enumerate().collect();
        // A router bars an expert by giving it minus infinity.
        let preferred = |rank, expert: usize| {
            rank < keep.min(count) || (cached[expert] && merits[expert].is_finite())
        };
        ranked.sort_by_key(|&(rank, expert)| !preferred(rank, expert));
        ranked.truncate(count);
        self.replaced
            .fetch_add(ranked.iter().filter(|(rank, _)| *rank >= count).count(), Ordering::Relaxed);
        let mut chosen: Vec<_> = ranked.into_iter().map(|(_, expert)| expert).collect();
        chosen.sort_unstable();
        chosen
    }

    /// Drops experts, and returns how many routes there were and how many have been changed in all.
    pub fn prune(&self, routes: &mut Routes) -> (usize, usize) {
        if self.shortcuts == Shortcuts::default() {
            return (0, 0);
        }
        let count = |routes: &Routes| routes.0.iter().map(Vec::len).sum::<usize>();
        let before = count(routes);
        routes.0.iter_mut().for_each(|route| self.prune_token(route));
        (before, before.min(before - count(routes) + self.replaced.load(Ordering::Relaxed)))
    }

    /// The heaviest expert always stays, and those that stay share the weight of the dropped.
    fn prune_token(&self, route: &mut Vec<(u32, f32)>) {
        let Shortcuts { top_p, top_k, budget, .. } = self.shortcuts;
        let sum = |route: &[(u32, f32)]| route.iter().map(|(_, weight)| weight).sum::<f32>();
        let total = sum(route);
        let mut kept = route.clone();
        kept.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
        let enough = top_p.and_then(|share| {
            (1..kept.len()).find(|&count| sum(&kept[..count]).abs() >= share * total.abs())
        });
        kept.truncate(enough.into_iter().chain(top_k).min().unwrap_or(usize::MAX).max(1));
        if let (Some(budget), Some(cached)) = (budget, &self.cached) {
            for rank in (1..kept.len()).rev() {
                if kept.len() > budget && !cached[kept[rank].0 as usize] {
                    kept.remove(rank);
                }
            }
        }
        let factor = total / sum(&kept);
        if kept.len() < route.len() && factor.is_finite() {
            kept.sort_unstable_by_key(|(expert, _)| *expert);
            *route = kept.into_iter().map(|(expert, weight)| (expert, weight * factor)).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detour(shortcuts: Shortcuts, cached: &[usize]) -> Detour {
        let cached = Some((0..8).map(|expert| cached.contains(&expert)).collect());
        Detour { shortcuts, cached, replaced: AtomicUsize::new(0) }
    }

    #[test]
    fn cached_experts_replace_only_the_lesser_and_only_from_near_the_top() {
        let merits = [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0];
        let shortcuts = Shortcuts {
            cache_route: Some(CacheRoute { keep: 2, within: Some(6) }),
            ..Shortcuts::default()
        };
        for (cached, chosen, replaced) in
            [(&[][..], [0, 1, 2, 3], 0), (&[5, 7], [0, 1, 2, 5], 1), (&[3, 4, 5], [0, 1, 3, 4], 1)]
        {
            let detour = detour(shortcuts, cached);
            assert_eq!(detour.choose(&merits, 4), chosen);
            assert_eq!(detour.replaced.into_inner(), replaced);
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
            let mut routes = Routes(vec![vec![(0, 0.25), (2, 0.75), (5, 0.375), (7, 0.125)]]);
            assert_eq!(detour(shortcuts, &[0]).prune(&mut routes), (4, 4 - expected.len()));
            assert_eq!(routes.0[0], expected);
        }
    }

    #[test]
    fn state_from_shortcuts_has_its_own_key() {
        let keys =
            [None, Some(4), Some(5)].map(|top_k| Shortcuts { top_k, ..Shortcuts::default() }.key());
        assert!(keys[0].is_empty() && !keys[1].is_empty() && keys[1] != keys[2]);
    }
}
