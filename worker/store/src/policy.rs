//! Which experts deserve the cache: frequency admission behind an adaptive recency window.
//!
//! A missed expert enters the window, which is least-recently-used. What leaves the window stays
//! only if it is used more often than the coldest expert of the main part. Skewed routing wants
//! no window and bursty routing nothing else, so a few window sizes are simulated beside the real
//! cache, which follows the one that has lately hit most.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The window sizes on trial, in quarters of the budget.
const WINDOWS: [u64; 4] = [0, 2, 3, 4];
/// A use counts half once the average expert has been used this many times more.
const HALF_LIFE: f64 = 16.0;
/// A trial's hits are remembered for about this many uses of the average expert.
const TRIAL_MEMORY: f64 = 4.0;

/// Experts are numbered from 0, over all layers.
pub struct Policy {
    usage: Usage,
    budget: u64,
    cache: Cache,
    trials: [Trial; WINDOWS.len()],
    /// The trial that the real cache follows.
    leader: usize,
}

struct Usage {
    size: Vec<u64>,
    last_use: Vec<u64>,
    /// log2 of the uses, each scaled up by how late it came. Unlike counts that decay, these only
    /// grow, so a hit never has to reorder a heap.
    frequency: Vec<f64>,
    uses: u64,
    half_lives: f64,
}

struct Trial {
    cache: Cache,
    hits: f64,
}

impl Policy {
    pub fn new(sizes: Vec<u64>, budget: u64) -> Self {
        let count = sizes.len();
        let (last_use, frequency) = (vec![0; count], vec![f64::NEG_INFINITY; count]);
        Self {
            usage: Usage { size: sizes, last_use, frequency, uses: 0, half_lives: 0.0 },
            budget,
            cache: Cache::new(count),
            trials: WINDOWS.map(|_| Trial { cache: Cache::new(count), hits: 0.0 }),
            leader: 0,
        }
    }

    pub fn contains(&self, key: usize) -> bool {
        self.cache.members[key]
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Notes the experts of one call, each with a weight, and lists those that lose their place.
    pub fn record(&mut self, call: &[(usize, f64)], evicted: &mut Vec<usize>) {
        let count = self.usage.size.len() as f64;
        for &(key, weight) in call {
            self.usage.record(key, weight);
        }
        let kept = (-(call.len() as f64) / (TRIAL_MEMORY * count)).exp();
        for (trial, quarters) in self.trials.iter_mut().zip(WINDOWS) {
            let hits = call.iter().filter(|(key, _)| !trial.cache.enter(*key, &self.usage)).count();
            trial.hits = trial.hits * kept + hits as f64;
            trial.cache.trim(&self.usage, self.budget, quarters, |_| ());
        }
        for challenger in 0..WINDOWS.len() {
            if self.trials[challenger].hits > self.trials[self.leader].hits {
                self.leader = challenger;
            }
        }
        for &(key, _) in call {
            self.cache.enter(key, &self.usage);
        }
        self.cache.trim(&self.usage, self.budget, WINDOWS[self.leader], |key| evicted.push(key));
    }

    pub fn resize(&mut self, budget: u64, evicted: &mut Vec<usize>) {
        self.budget = budget;
        self.record(&[], evicted);
    }

    /// Credits each expert with its share of earlier runs' uses.
    pub fn remember(&mut self, heat: &[f32]) {
        let mean = heat.iter().sum::<f32>() / heat.len() as f32;
        for (key, own) in heat.iter().enumerate().filter(|(_, own)| **own > 0.0) {
            // Half of what steady use builds up, so that a new subject soon prevails.
            self.usage.credit(key, f64::from(own / mean.max(16.0)) * HALF_LIFE * 0.7);
        }
    }

    /// Gives `key` a place if one is free, and says whether it has one.
    pub fn offer(&mut self, key: usize) -> bool {
        let trials = self.trials.iter_mut().map(|trial| &mut trial.cache);
        for cache in trials.chain([&mut self.cache]) {
            if !cache.members[key] && cache.bytes + self.usage.size[key] <= self.budget {
                cache.members[key] = true;
                cache.bytes += self.usage.size[key];
                cache.main.push(key, self.usage.rank(key));
            }
        }
        self.contains(key)
    }

    /// Takes away the places of the experts that are not to be kept.
    pub fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        let trials = self.trials.iter_mut().map(|trial| &mut trial.cache);
        for cache in trials.chain([&mut self.cache]) {
            cache.window.0.retain(|Reverse((_, key))| keep(*key));
            cache.main.0.retain(|Reverse((_, key))| keep(*key));
            cache.members.iter_mut().enumerate().for_each(|(key, member)| *member &= keep(key));
            let bytes = |heap: &Coldest| -> u64 {
                heap.0.iter().map(|Reverse((_, key))| self.usage.size[*key]).sum()
            };
            cache.window_bytes = bytes(&cache.window);
            cache.bytes = cache.window_bytes + bytes(&cache.main);
        }
    }
}

impl Usage {
    fn record(&mut self, key: usize, weight: f64) {
        self.uses += 1;
        self.last_use[key] = self.uses;
        self.half_lives += weight / (HALF_LIFE * self.size.len() as f64);
        self.credit(key, weight);
    }

    fn credit(&mut self, key: usize, weight: f64) {
        let decayed = (self.frequency[key] - self.half_lives).exp2();
        self.frequency[key] = self.half_lives + (decayed + weight).log2();
    }

    /// The frequency in fixed point.
    fn rank(&self, key: usize) -> i64 {
        (self.frequency[key] * 1e6) as i64
    }

    fn recency(&self, key: usize) -> i64 {
        self.last_use[key] as i64
    }
}

struct Cache {
    members: Vec<bool>,
    window: Coldest,
    main: Coldest,
    window_bytes: u64,
    bytes: u64,
}

impl Cache {
    fn new(count: usize) -> Self {
        let (window, main) = Default::default();
        Self { members: vec![false; count], window, main, window_bytes: 0, bytes: 0 }
    }

    /// Puts `key` in the window if it is missing, and says whether it was.
    fn enter(&mut self, key: usize, usage: &Usage) -> bool {
        let missing = !std::mem::replace(&mut self.members[key], true);
        if missing {
            self.window.push(key, usage.recency(key));
            self.window_bytes += usage.size[key];
            self.bytes += usage.size[key];
        }
        missing
    }

    fn trim(&mut self, usage: &Usage, budget: u64, quarters: u64, mut evict: impl FnMut(usize)) {
        while self.window_bytes > budget / 4 * quarters
            && let Some(key) = self.window.pop(|key| usage.recency(key))
        {
            self.window_bytes -= usage.size[key];
            self.main.push(key, usage.rank(key));
        }
        while self.bytes > budget
            && let Some(key) = self.main.pop(|key| usage.rank(key))
        {
            self.members[key] = false;
            self.bytes -= usage.size[key];
            evict(key);
        }
    }
}

/// A min-heap of keys whose ranks only grow, and are brought up to date when they reach the top.
#[derive(Default)]
struct Coldest(BinaryHeap<Reverse<(i64, usize)>>);

impl Coldest {
    fn push(&mut self, key: usize, rank: i64) {
        self.0.push(Reverse((rank, key)));
    }

    fn pop(&mut self, rank: impl Fn(usize) -> i64) -> Option<usize> {
        loop {
            let Reverse((filed, key)) = self.0.pop()?;
            match rank(key) {
                current if current > filed => self.push(key, current),
                _ => return Some(key),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const LAYERS: usize = 6;
    const EXPERTS: usize = 64;
    const TOP: usize = 4;

    /// One call per layer and token. Each pick repeats the previous token's with probability
    /// `sticky`; otherwise it is drawn afresh, evenly for a `skew` of 1.
    fn trace(tokens: usize, sticky: f64, skew: i32) -> Vec<Vec<usize>> {
        let mut rng = ChaCha8Rng::seed_from_u64(3);
        let mut calls: Vec<Vec<usize>> = Vec::new();
        for step in 0..tokens * LAYERS {
            let mut call = step.checked_sub(LAYERS).map_or(vec![], |last| calls[last].clone());
            call.retain(|_| rng.random_bool(sticky));
            while call.len() < TOP {
                let expert = (rng.random::<f64>().powi(skew) * EXPERTS as f64) as usize;
                let key = step % LAYERS * EXPERTS + expert;
                if !call.contains(&key) {
                    call.push(key);
                }
            }
            calls.push(call);
        }
        calls
    }

    fn hit_rate(calls: &[Vec<usize>], slots: usize) -> f64 {
        let mut policy = Policy::new(vec![4; LAYERS * EXPERTS], 4 * slots as u64);
        let mut hits = 0;
        for call in calls {
            hits += call.iter().filter(|&&key| policy.contains(key)).count();
            policy.record(&call.iter().map(|&key| (key, 1.0)).collect::<Vec<_>>(), &mut vec![]);
        }
        hits as f64 / (calls.len() * TOP) as f64
    }

    fn lru_hit_rate(calls: &[Vec<usize>], slots: usize) -> f64 {
        let (mut newest_first, mut hits) = (Vec::new(), 0);
        for call in calls {
            hits += call.iter().filter(|key| newest_first.contains(*key)).count();
            newest_first.retain(|key| !call.contains(key));
            newest_first.splice(0..0, call.iter().rev().copied());
            newest_first.truncate(slots);
        }
        hits as f64 / (calls.len() * TOP) as f64
    }

    #[test]
    fn flat_bursty_use_does_as_well_as_lru() {
        for sticky in [0.3, 0.6, 0.9] {
            let calls = trace(400, sticky, 1);
            for slots in [12, 26, 40, 96, 192] {
                let (ours, lru) = (hit_rate(&calls, slots), lru_hit_rate(&calls, slots));
                println!("sticky {sticky}, {slots} slots: {:+.1} points", 100.0 * (ours - lru));
                assert!(ours > lru - 0.02, "sticky {sticky}, {slots} slots: {ours} < {lru}");
            }
        }
    }

    #[test]
    fn skewed_use_hits_in_a_cache_smaller_than_one_token() {
        let calls = trace(400, 0.0, 4);
        assert_eq!(lru_hit_rate(&calls, 18), 0.0);
        assert!(hit_rate(&calls, 18) > 0.3);
        assert!(hit_rate(&calls, 96) > lru_hit_rate(&calls, 96) + 0.05);
    }

    #[test]
    fn the_window_follows_a_change_of_habit() {
        let mut policy = Policy::new(vec![4; LAYERS * EXPERTS], 4 * 40);
        for (sticky, skew, wide) in [(0.0, 4, false), (0.8, 1, true), (0.0, 4, false)] {
            for call in trace(300, sticky, skew) {
                policy.record(&call.iter().map(|&key| (key, 1.0)).collect::<Vec<_>>(), &mut vec![]);
            }
            assert_eq!(WINDOWS[policy.leader] > 0, wide);
        }
    }

    #[test]
    fn members_of_mixed_sizes_fit_a_changing_budget_and_every_loss_is_reported() {
        let mut rng = ChaCha8Rng::seed_from_u64(5);
        let sizes: Vec<u64> = (0..40).map(|_| rng.random_range(1..50)).collect();
        let mut policy = Policy::new(sizes.clone(), 300);
        let mut mirror = [false; 40];
        for _ in 0..3000 {
            let (key, mut evicted) = (rng.random_range(0..40), Vec::new());
            match rng.random_range(0..20) {
                0 => policy.resize(rng.random_range(0..600), &mut evicted),
                1 => mirror[key] = policy.offer(key),
                2 => {
                    policy.retain(|other| other != key);
                    mirror[key] = false;
                }
                _ => {
                    policy.record(&[(key, 1.0)], &mut evicted);
                    mirror[key] = true;
                }
            }
            evicted.iter().for_each(|&key| mirror[key] = false);
            assert!((0..40).all(|key| mirror[key] == policy.contains(key)));
            let held: u64 = (0..40).filter(|&key| mirror[key]).map(|key| sizes[key]).sum();
            assert!(held <= policy.budget());
        }
    }

    #[test]
    fn remembered_heat_outlasts_a_passing_expert() {
        let mut policy = Policy::new(vec![4; 8], 4);
        policy.remember(&[0.0, 0.0, 0.0, 32.0, 0.0, 0.0, 0.0, 0.0]);
        assert!(policy.offer(3) && !policy.offer(4));
        let mut evicted = Vec::new();
        policy.record(&[(5, 1.0)], &mut evicted);
        assert_eq!(evicted, [5]);
    }
}
