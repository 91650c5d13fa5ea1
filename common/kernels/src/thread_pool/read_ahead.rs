//! Threads that have no task read ahead in the weights that will be multiplied next.
//!
//! Decode waits for memory within its regions, and leaves memory idle between them. Every step takes
//! the dense matrices in one order, so the ones that come next are those that came next last time.

use std::array::from_fn;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use coli_host::{STRIPE_BYTES, node_of};

/// So many of a region's matrices are read ahead.
const MATRICES: usize = 4;
/// Several times what a model has. Regions that are gone are forgotten at this count.
const MOST_REGIONS: usize = 8192;
/// A thread reads no further, since its first lines would leave its caches again.
const MOST_BYTES: usize = 1 << 20;
/// A thread looks for a task after each piece of this size.
const PIECE_BYTES: usize = 2048;

/// The address and length of each matrix of a region. They are only ever prefetched, so they may be
/// stale.
#[derive(Clone, Copy, Default)]
pub(super) struct Weights([[usize; 2]; MATRICES]);

impl Weights {
    pub fn of<'a>(mut matrices: impl Iterator<Item = &'a [u8]>) -> Self {
        let place = |bytes: &[u8]| [bytes.as_ptr().addr(), bytes.len()];
        Self(from_fn(|_| matrices.next().map(place).unwrap_or_default()))
    }

    fn address(&self) -> usize {
        self.0[0][0]
    }
}

/// Which region followed which.
#[derive(Default)]
pub(super) struct Successors {
    known: HashMap<usize, Weights>,
    latest: usize,
}

impl Successors {
    /// Notes that a region's turn has come, and predicts the next one's weights.
    pub fn advance(&mut self, weights: Weights) -> Weights {
        if self.known.len() >= MOST_REGIONS {
            self.known.clear();
        }
        self.known.insert(std::mem::replace(&mut self.latest, weights.address()), weights);
        self.known.get(&self.latest).copied().unwrap_or_default()
    }
}

/// The prediction as all threads see it. One that is read while it changes only wastes a prefetch.
#[derive(Default)]
pub(super) struct Prediction([[AtomicUsize; 2]; MATRICES]);

impl Prediction {
    pub fn set(&self, weights: Weights) {
        let words = self.0.as_flattened().iter().zip(weights.0.as_flattened());
        // The address goes last, since it tells the readers that the rest has changed.
        words.rev().for_each(|(word, &value)| word.store(value, Release));
    }

    fn address(&self) -> usize {
        self.0[0][0].load(Acquire)
    }

    fn get(&self) -> Weights {
        Weights(self.0.each_ref().map(|words| words.each_ref().map(|word| word.load(Acquire))))
    }
}

/// Where a thread's tasks lie in a region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    /// Its place among the `threads` of its node.
    pub place: usize,
    pub threads: usize,
    pub node: usize,
    pub nodes: usize,
}

/// One thread's way through its part of the prediction.
pub(super) struct Reader {
    seat: Seat,
    weights: Weights,
    /// What is left of its part, counted through all the matrices.
    left: Range<usize>,
    bytes_read: usize,
}

impl Reader {
    pub fn new(seat: Seat) -> Self {
        Self { seat, weights: Weights::default(), left: 0..0, bytes_read: 0 }
    }

    /// The addresses to prefetch next, if any are left.
    pub fn next(&mut self, prediction: &Prediction) -> Option<Range<usize>> {
        let Seat { place, threads, node, nodes } = self.seat;
        if prediction.address() != self.weights.address() {
            let weights = prediction.get();
            let share = weights.0.iter().map(|[_, len]| len).sum::<usize>().div_ceil(threads);
            *self =
                Self { weights, left: place * share..(place + 1) * share, ..Self::new(self.seat) };
        }
        while !self.left.is_empty() && self.bytes_read < MOST_BYTES {
            let mut skipped = self.left.start;
            let rest = self.weights.0.iter().find_map(|&[address, len]| {
                let rest = (skipped < len).then(|| address + skipped..address + len);
                skipped = skipped.saturating_sub(len);
                rest
            })?;
            let is_near = node_of(rest.start, nodes) == node;
            let in_stripe = STRIPE_BYTES - rest.start % STRIPE_BYTES;
            let most = if is_near { PIECE_BYTES } else { STRIPE_BYTES };
            let len = rest.len().min(self.left.len()).min(in_stripe).min(most);
            self.left.start += len;
            if is_near {
                self.bytes_read += len;
                return Some(rest.start..rest.start + len);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weights(matrices: &[[usize; 2]]) -> Weights {
        Weights(from_fn(|index| matrices.get(index).copied().unwrap_or_default()))
    }

    /// All that a thread reads, with neighbouring pieces joined.
    fn read(seat: Seat, matrices: &[[usize; 2]]) -> Vec<[usize; 2]> {
        let (prediction, mut reader) = (Prediction::default(), Reader::new(seat));
        let mut all: Vec<[usize; 2]> = Vec::new();
        prediction.set(weights(matrices));
        while let Some(piece) = reader.next(&prediction) {
            match all.last_mut() {
                Some([_, end]) if *end == piece.start => *end = piece.end,
                _ => all.push([piece.start, piece.end]),
            }
        }
        all
    }

    #[test]
    fn the_second_step_is_predicted_from_the_first() {
        let (mut successors, step) = (Successors::default(), [100, 300, 200].map(|at| [[at, 7]]));
        let mut run = || step.map(|region| successors.advance(weights(&region)).address());
        assert_eq!([run(), run()], [[0, 0, 0], [300, 200, 100]]);
    }

    #[test]
    fn each_thread_reads_the_start_of_its_own_part() {
        let seat = |place| Seat { place, threads: 2, node: 0, nodes: 1 };
        let matrices = [[50_000, 3000], [10_000, 9001]];
        assert_eq!(read(seat(0), &matrices), [[50_000, 53_000], [10_000, 13_001]]);
        assert_eq!(read(seat(1), &matrices), [[13_001, 19_001]]);
        assert_eq!(read(seat(1), &[[2 << 20, 64 << 20]]), [[34 << 20, 35 << 20]]);
    }

    #[test]
    fn a_thread_leaves_the_stripes_of_other_nodes() {
        let seat = |node| Seat { place: 0, threads: 1, node, nodes: 2 };
        let matrix = [[STRIPE_BYTES - 500, STRIPE_BYTES + 900]];
        let edges =
            [[STRIPE_BYTES - 500, STRIPE_BYTES], [2 * STRIPE_BYTES, 2 * STRIPE_BYTES + 400]];
        assert_eq!(read(seat(0), &matrix), edges);
        assert_eq!(read(seat(1), &matrix), [[STRIPE_BYTES, STRIPE_BYTES + MOST_BYTES]]);
    }
}
