//! Memory for a task's partial results.
//!
//! Threads share the allocator's arenas, so short tasks that took this from the heap would queue
//! for its lock.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

use crate::Rows;

const LINE_VALUES: usize = 16;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// The smallest spare vector that has room for `len` values, or else a new one.
pub(crate) fn take(len: usize) -> Vec<f32> {
    let spare = SPARE.with_borrow_mut(|spare| {
        let fitting = (0..spare.len()).filter(|&at| spare[at].capacity() >= len);
        fitting.min_by_key(|&at| spare[at].capacity()).map(|at| spare.remove(at))
    });
    spare.unwrap_or_else(|| Vec::with_capacity(len))
}

/// Keeps a vector, in place of those that have gone unused for longest.
pub(crate) fn keep(values: Vec<f32>) {
    let bytes = |values: &Vec<f32>| 4 * values.capacity();
    if (1..=Scratch::KEPT_BYTES).contains(&bytes(&values)) {
        SPARE.with_borrow_mut(|spare| {
            spare.push(values);
            while spare.len() > 16 || spare.iter().map(bytes).sum::<usize>() > Scratch::KEPT_BYTES {
                spare.remove(0);
            }
        });
    }
}

/// [`Rows`] whose memory this thread keeps for its next task.
pub struct Scratch(Rows);

impl Scratch {
    /// The most that a thread keeps. A task that needs more is long enough to afford the allocator.
    pub const KEPT_BYTES: usize = 1 << 20;

    pub fn zeros(count: usize, width: usize) -> Self {
        let mut values = take(count * width);
        values.clear();
        values.resize(count * width, 0.0);
        Self(Rows::from_values(width, values))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        keep(std::mem::take(&mut self.0).into_values());
    }
}

impl Deref for Scratch {
    type Target = Rows;

    fn deref(&self) -> &Rows {
        &self.0
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Rows {
        &mut self.0
    }
}

/// Values that start on a cache line, so that no vector load spans two. They come from the same
/// memory as [`Scratch`], and hold whatever an earlier task left there.
pub struct AlignedScratch {
    values: Vec<f32>,
    own: Range<usize>,
}

impl AlignedScratch {
    pub fn new(len: usize) -> Self {
        let mut values = take(len + LINE_VALUES);
        values.resize(values.len().max(len + LINE_VALUES), 0.0);
        let start = (values.as_ptr().addr() / 4).wrapping_neg() % LINE_VALUES;
        Self { values, own: start..start + len }
    }
}

impl Drop for AlignedScratch {
    fn drop(&mut self) {
        keep(std::mem::take(&mut self.values));
    }
}

impl Deref for AlignedScratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.own.clone()]
    }
}

impl DerefMut for AlignedScratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.own.clone()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_reused_as_zeros_and_what_is_kept_is_bounded() {
        let (mut first, large) = (Scratch::zeros(3, 50), AlignedScratch::new(9000));
        assert_eq!((large.len(), large.as_ptr().addr() % 64), (9000, 0));
        first.values_mut().fill(7.0);
        let place = first.values().as_ptr();
        drop((first, large));
        let second = Scratch::zeros(2, 40);
        assert_eq!((&*second, second.values().as_ptr()), (&Rows::zeros(2, 40), place));
        drop([100_000, 100_000, 100_000, 300_000].map(|len| Scratch::zeros(1, len)));
        assert_eq!(
            SPARE.with_borrow(|spare| Vec::from_iter(spare.iter().map(Vec::len))),
            [100_000; 2]
        );
    }
}
