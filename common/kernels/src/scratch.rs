//! Rows for a task's partial results.
//!
//! Threads share the allocator's arenas, so short tasks that took these from the heap would queue
//! for its lock.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use crate::Rows;

/// A task with more values than this is long enough to afford the allocator.
const MAX_KEPT_VALUES: usize = 8 * 1024;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// [`Rows`] whose memory this thread keeps for its next task.
pub struct Scratch(Rows);

impl Scratch {
    pub fn zeros(count: usize, width: usize) -> Self {
        let mut values = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        values.clear();
        values.resize(count * width, 0.0);
        Self(Rows::from_values(width, values))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let values = std::mem::take(&mut self.0).into_values();
        if values.capacity() <= MAX_KEPT_VALUES {
            SPARE.with_borrow_mut(|spare| spare.push(values));
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_rows_are_reused_as_zeros_and_large_ones_are_not_kept() {
        let mut first = Scratch::zeros(3, 50);
        first.values_mut().fill(7.0);
        let place = first.values().as_ptr();
        drop(first);
        let second = Scratch::zeros(2, 40);
        assert_eq!((&*second, second.values().as_ptr()), (&Rows::zeros(2, 40), place));
        drop(Scratch::zeros(2, MAX_KEPT_VALUES));
        assert!(SPARE.with_borrow(Vec::is_empty));
    }
}
