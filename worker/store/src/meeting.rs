//! Sharing a prefill's experts between the CPU and a card. The card takes those with the most tokens
//! and the CPU those with the fewest, until they meet, so neither's speed need be known.

use std::ops::Range;

use parking_lot::Mutex;

/// One thread cannot copy as fast as the bus carries.
const FEEDERS: usize = 3;

/// `items` are in rising order of work, and the first `light` are not worth sending. `on_card` takes
/// up to `at_once`, and says whether it could. What the card took is returned.
pub fn meet<T: Copy + Send + Sync>(
    items: &[T],
    light: usize,
    at_once: usize,
    mut on_cpu: impl FnMut(&[T]),
    on_card: impl Fn(&[T]) -> bool + Sync,
) -> Vec<T> {
    let left = Mutex::new(0..items.len());
    let take_heaviest = || {
        let mut left = left.lock();
        let count = left.len().div_ceil(2).min(at_once).min(left.end.saturating_sub(light));
        left.end -= count;
        Some(left.end..left.end + count).filter(|_| count > 0)
    };
    let take_lightest = || {
        let mut left = left.lock();
        let count = left.len().div_ceil(8).max(light.saturating_sub(left.start));
        left.start += count;
        Some(left.start - count..left.start).filter(|_| count > 0)
    };
    let (sent, refused) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let feed = |first: Range<usize>| {
        for range in [first].into_iter().chain(std::iter::from_fn(take_heaviest)) {
            if !on_card(&items[range.clone()]) {
                return refused.lock().extend(&items[range]);
            }
            sent.lock().extend(&items[range]);
        }
    };
    std::thread::scope(|scope| {
        for first in std::iter::from_fn(take_heaviest).take(FEEDERS) {
            let own = first.clone();
            if std::thread::Builder::new().spawn_scoped(scope, move || feed(own)).is_err() {
                refused.lock().extend(&items[first]);
            }
        }
        std::iter::from_fn(take_lightest).for_each(|range| on_cpu(&items[range]));
    });
    on_cpu(&refused.into_inner());
    sent.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_and_the_light_ones_on_the_cpu() {
        let items: Vec<usize> = (0..100).collect();
        for (light, accepted_from) in [(0, 0), (60, 0), (100, 0), (10, 92), (10, 100)] {
            let mut on_cpu: Vec<usize> = Vec::new();
            let sent =
                meet(&items, light, 4, |some| on_cpu.extend(some), |some| some[0] >= accepted_from);
            assert!(sent.iter().all(|&item| item >= light.max(accepted_from)));
            assert_eq!(sent.contains(&99), light.max(accepted_from) < 100);
            on_cpu.extend(sent);
            on_cpu.sort_unstable();
            assert_eq!(on_cpu, items);
        }
    }
}
