//! Top-k of a router's or an indexer's scores, without sorting and without allocating.

use smallvec::SmallVec;

use crate::cpu::vectorised;

/// As many indices as any model's token has experts fit without an allocation.
pub type Indices = SmallVec<[usize; 32]>;

/// These integers have the order of `f32::total_cmp`.
#[inline(always)]
fn rank(score: f32) -> i32 {
    let bits = score.to_bits() as i32;
    bits ^ ((bits >> 31) & i32::MAX)
}

/// The number of scores whose rank exceeds `bar`.
fn count_above(scores: &[f32], bar: i32) -> usize {
    vectorised(
        #[inline(always)]
        || scores.iter().map(|&score| u32::from(rank(score) > bar)).sum::<u32>() as usize,
    )
}

/// A rank that at most `count` scores exceed, and how many of those that equal it make up `count`.
/// It is found by bisection, since counting has no branch to mispredict.
fn bar(scores: &[f32], count: usize) -> (i32, usize) {
    let (mut low, mut high, mut missing) = (i32::MIN, i32::MAX, count);
    while low < high && missing > 0 {
        let middle = low.wrapping_add_unsigned(low.abs_diff(high) / 2);
        match count.checked_sub(count_above(scores, middle)) {
            Some(rest) => (high, missing) = (middle, rest),
            None => low = middle + 1,
        }
    }
    (high, missing)
}

/// Calls `take` with the indices of the `count` highest scores, in rising order. Ties go to the
/// lower index.
pub fn for_each(scores: &[f32], count: usize, mut take: impl FnMut(usize)) {
    let (bar, mut ties) = bar(scores, count.min(scores.len()));
    for (first, scores) in (0..).step_by(32).zip(scores.chunks(32)) {
        let mut reaching = mask_from(scores, bar);
        while reaching != 0 {
            let at = reaching.trailing_zeros() as usize;
            let is_tie = rank(scores[at]) == bar;
            if !is_tie || ties > 0 {
                ties -= usize::from(is_tie);
                take(first + at);
            }
            reaching &= reaching - 1;
        }
    }
}

/// A bit for each of up to 32 scores, which is set if its rank is at least `bar`.
fn mask_from(scores: &[f32], bar: i32) -> u32 {
    vectorised(
        #[inline(always)]
        || {
            (0..)
                .zip(scores)
                .fold(0, |mask, (at, &score)| mask | u32::from(rank(score) >= bar) << at)
        },
    )
}

/// The indices that [`for_each`] takes.
pub fn indices(scores: &[f32], count: usize) -> Indices {
    let mut indices = Indices::new();
    for_each(scores, count, |index| indices.push(index));
    indices
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Few values, so that they tie, with the lowest and the highest rank among them.
    fn score() -> impl Strategy<Value = f32> {
        let special = [0, 1 << 31, u32::MAX, u32::MAX >> 1, 0xff80_0000, 0x3f80_0000, 0x3f80_0001];
        prop_oneof![prop::sample::select(special.to_vec()).prop_map(f32::from_bits), -9.0..9_f32]
    }

    proptest! {
        #![proptest_config(coli_testkit::seeded(500))]

        #[test]
        fn the_choice_is_that_of_a_stable_sort(
            scores in prop::collection::vec(score(), 0..200),
            count in 0..210_usize,
        ) {
            let mut best: Vec<usize> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            best.truncate(count);
            best.sort_unstable();
            prop_assert_eq!(&indices(&scores, count)[..], best);
        }
    }
}
