//! A batch of f32 vectors, one per token.

use std::ops::{Index, IndexMut};

use bytemuck::Zeroable;

use crate::ThreadPool;
use crate::simd::Tile;

/// Row-wise work on fewer values than this is done sooner than it is handed to another thread.
const VALUES_PER_TASK: usize = 8 * 1024;

/// Row-major vectors of one width; `rows[i]` is the `i`th.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    count: usize,
    width: usize,
    values: Vec<f32>,
}

impl Rows {
    pub fn zeros(count: usize, width: usize) -> Self {
        Self { count, width, values: vec![0.0; count * width] }
    }

    /// Zeros that all threads write together, if they are many.
    #[track_caller]
    pub fn zeros_on(thread_pool: &ThreadPool, count: usize, width: usize) -> Self {
        Self { count, width, values: thread_pool.zeros(count * width) }
    }

    /// Calls `fill(index, row)` on every zeroed row, on several threads when there are many.
    #[track_caller]
    pub fn build(
        thread_pool: &ThreadPool,
        count: usize,
        width: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        let values = build_rows(thread_pool, count, width, width, fill);
        Self { count, width, values }
    }

    pub fn from_values(width: usize, values: Vec<f32>) -> Self {
        assert!(values.len().is_multiple_of(width), "a partial row");
        Self { count: values.len() / width.max(1), width, values }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    pub(crate) fn into_values(self) -> Vec<f32> {
        self.values
    }

    pub fn iter(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width.max(1))
    }

    pub fn iter_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width.max(1))
    }

    pub fn tile(&mut self) -> Tile<'_, f32> {
        Tile::new(&mut self.values, self.width)
    }

    /// A copy of the given rows, in the given order.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let rows: Vec<_> = rows.into_iter().map(|row| &self[row]).collect();
        Self { count: rows.len(), width: self.width, values: rows.concat() }
    }

    /// Moves the other's rows to the end. If there were none before, its width is taken over too.
    pub fn append(&mut self, mut other: Self) {
        if self.is_empty() {
            *self = other;
        } else if !other.is_empty() {
            assert_eq!(self.width, other.width);
            self.count += other.count;
            self.values.append(&mut other.values);
        }
    }

    /// Cuts off the last `count` rows, without a copy if that is all of them.
    pub fn take_last(&mut self, count: usize) -> Self {
        self.count -= count;
        let values = match self.count {
            0 => std::mem::take(&mut self.values),
            kept => self.values.split_off(kept * self.width),
        };
        Self { count, width: self.width, values }
    }

    /// Calls `task(index, row)` on every row, on several threads when there are many.
    #[track_caller]
    pub fn update(&mut self, thread_pool: &ThreadPool, task: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, rows) = (self.width.max(1), rows_per_task(thread_pool, self.count, self.width));
        thread_pool.for_each(self.values.chunks_mut(rows * width).enumerate(), |(chunk, own)| {
            (chunk * rows..).zip(own.chunks_exact_mut(width)).for_each(|(at, row)| task(at, row));
        });
    }
}

fn rows_per_task(thread_pool: &ThreadPool, count: usize, width: usize) -> usize {
    VALUES_PER_TASK.div_ceil(width.max(1)).max(count / (4 * thread_pool.threads()))
}

/// Makes `count` rows of `width` values, each of which is worth the work on `cost` f32 values.
#[track_caller]
pub(crate) fn build_rows<T: Zeroable + Send>(
    thread_pool: &ThreadPool,
    count: usize,
    width: usize,
    cost: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) -> Vec<T> {
    // A task fills its rows while they are still in the cache from being zeroed.
    let rows = rows_per_task(thread_pool, count, cost).min(8 * VALUES_PER_TASK / cost.max(1) + 1);
    thread_pool.build(count * width, rows * width, |chunk, own| {
        (chunk * rows..).zip(own.chunks_exact_mut(width)).for_each(|(at, row)| fill(at, row));
    })
}

impl Index<usize> for Rows {
    type Output = [f32];

    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }
}

impl IndexMut<usize> for Rows {
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_built_and_updated_in_several_tasks_each_know_their_index() {
        let (count, width) = (50, 1001);
        assert!(count * width > 3 * VALUES_PER_TASK);
        let expected: Vec<_> = (0..count * width).map(|at| (at / width * 3) as f32).collect();
        for pool in [1, 3, 128].map(ThreadPool::new) {
            let add =
                |index, row: &mut [f32]| row.iter_mut().for_each(|value| *value += index as f32);
            let mut rows = Rows::build(&pool, count, width, add);
            rows.update(&pool, |index, row| add(2 * index, row));
            assert_eq!(rows.values, expected);
        }
    }
}
