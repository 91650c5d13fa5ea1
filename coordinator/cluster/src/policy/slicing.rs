//! Which dense matrices are sliced, and which rows of them each worker keeps in its RAM.
//!
//! Slices are dealt for decode. A larger batch uses as much of them as [`split`] finds worthwhile.

use std::ops::Range;

use coli_kernels::MatmulRate;
use coli_kernels::format::PANEL;
use coli_proto::SliceBudget;

use super::shares::ROUTED;
use super::split::{Helper, Work, split};

/// A group is sliced only if that is predicted to cut its time to this share.
const WORTHWHILE: f64 = 0.85;

/// A worker, with the RAM that it can give to slices.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub helper: Helper,
    pub room_bytes: f64,
}

/// What else wants a worker's RAM.
pub struct ExpertCache {
    /// The experts that it would cache if it had no slices.
    pub bytes: f64,
    pub experts_per_layer: f64,
    /// Seconds to read one byte from its disk.
    pub disk_pace: f64,
}

/// The RAM for slices. A sliced byte saves the coordinator a read in every token, and a cached
/// expert saves a read from disk in only some, so slices displace experts unless the disk is slow.
pub fn room_bytes(budget: SliceBudget, cache: ExpertCache, home: MatmulRate) -> f64 {
    let miss = (ROUTED / cache.experts_per_layer).min(1.0) * cache.disk_pace;
    let unused = (budget.ram_bytes - budget.scratch_bytes()) as f64 - cache.bytes;
    let most = budget.slice_bytes() as f64;
    if miss < home.single.recip() { most } else { unused.clamp(0.0, most) }
}

/// For each group, the fraction of its rows that each candidate should hold.
pub fn deal(groups: &[Work], home: MatmulRate, candidates: &[Candidate]) -> Vec<Vec<f64>> {
    let mut dealt = vec![vec![0.0; candidates.len()]; groups.len()];
    let mut left = candidates.to_vec();
    // The largest groups gain the most from a round trip, so scarce RAM goes to them.
    let mut order: Vec<usize> = (0..groups.len()).collect();
    order.sort_by(|&a, &b| groups[b].weight_bytes.total_cmp(&groups[a].weight_bytes));
    for index in order {
        let work = groups[index];
        let fitting = |candidate: &Candidate| Helper {
            most: (candidate.room_bytes / work.weight_bytes).min(1.0),
            ..candidate.helper
        };
        let best = split(work, home, &left.iter().map(fitting).collect::<Vec<_>>());
        if best.seconds <= WORTHWHILE * work.seconds_at(home) {
            for (candidate, fraction) in left.iter_mut().zip(&best.fractions) {
                candidate.room_bytes -= fraction * work.weight_bytes;
            }
            dealt[index] = best.fractions;
        }
    }
    dealt
}

/// The time of all the groups, when the candidates hold what `dealt` says.
pub fn seconds(
    groups: &[Work],
    home: MatmulRate,
    candidates: &[Candidate],
    dealt: &[Vec<f64>],
) -> f64 {
    let of_group = |(&work, fractions): (&Work, &Vec<f64>)| {
        let holding = |(candidate, &most): (&Candidate, &f64)| Helper { most, ..candidate.helper };
        split(work, home, &candidates.iter().zip(fractions).map(holding).collect::<Vec<_>>())
            .seconds
    };
    groups.iter().zip(dealt).map(of_group).sum()
}

/// Cuts consecutive runs of whole panels from the start of a matrix. The coordinator has the rest.
pub fn cut(rows: usize, fractions: &[f64]) -> impl Iterator<Item = Range<usize>> {
    let boundary = move |share: f64| {
        ((share * rows as f64 / PANEL as f64).round() as usize).min(rows / PANEL) * PANEL
    };
    fractions.iter().scan(0.0, move |share, fraction| {
        let start = boundary(*share);
        *share += fraction;
        Some(start..boundary(*share))
    })
}

#[cfg(test)]
mod tests {
    use super::super::split::tests::{NEAR, RATE, square};
    use super::*;

    #[test]
    fn scarce_ram_goes_to_the_largest_groups_and_small_ones_stay_at_home() {
        let groups = [square(8192.0), square(1024.0), square(16384.0)];
        let dealt = |room_bytes| deal(&groups, RATE, &[Candidate { helper: NEAR, room_bytes }; 3]);
        let is_sliced = |room| dealt(room).iter().map(|group| group[0] > 0.0).collect::<Vec<_>>();
        assert_eq!(is_sliced(1e12), [true, false, true]);
        assert_eq!(is_sliced(100e6), [false, false, true]);
        assert_eq!(is_sliced(0.0), [false; 3]);
        assert!(dealt(100e6)[2].iter().all(|part| part * groups[2].weight_bytes <= 100e6));
    }

    #[test]
    fn slices_displace_experts_unless_the_disk_is_slow() {
        let budget = SliceBudget { ram_bytes: 100_000_000_000 };
        let room = |bytes, disk_rate: f64| {
            let cache =
                ExpertCache { bytes, experts_per_layer: 896.0, disk_pace: disk_rate.recip() };
            (room_bytes(budget, cache, RATE) / 1e9).round()
        };
        assert_eq!([room(400e9, 3e9), room(400e9, 1e8), room(90e9, 1e8)], [50.0, 0.0, 10.0]);
    }

    #[test]
    fn cuts_are_whole_panels_and_leave_a_short_last_one_at_home() {
        assert!(cut(160, &[0.2, 0.0, 0.5]).eq([0..32, 32..32, 32..112]));
        assert!(cut(47, &[0.5, 0.5]).eq([0..16, 16..32]));
    }
}
