//! A batch of f32 vectors, one per token.

use std::ops::{Index, IndexMut, Range};

use crate::simd::Tile;
use crate::{ThreadPool, vector};

/// Row-wise work on fewer values than this is done sooner than it is handed to another thread.
const VALUES_PER_TASK: usize = 16 * 1024;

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

    /// A copy of some columns of every row.
    pub fn columns(&self, columns: Range<usize>) -> Self {
        let rows: Vec<_> = self.iter().map(|row| &row[columns.clone()]).collect();
        Self { count: self.count, width: columns.len(), values: rows.concat() }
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
    pub fn update(&mut self, thread_pool: &ThreadPool, task: impl Fn(usize, &mut [f32]) + Sync) {
        for_each_row(thread_pool, &mut self.values, self.width, task);
    }

    /// Adds `scale * other`.
    pub fn add_scaled(&mut self, thread_pool: &ThreadPool, scale: f32, other: &Self) {
        assert_eq!((self.count, self.width), (other.count, other.width));
        self.update(thread_pool, |index, row| vector::add_scaled(row, scale, &other[index]));
    }

    pub fn add(&mut self, thread_pool: &ThreadPool, other: &Self) {
        self.add_scaled(thread_pool, 1.0, other);
    }
}

pub(crate) fn for_each_row<T: Send>(
    thread_pool: &ThreadPool,
    values: &mut [T],
    width: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let width = width.max(1);
    let rows_per_task = VALUES_PER_TASK.div_ceil(width);
    thread_pool.for_each(values.chunks_mut(rows_per_task * width).enumerate(), |(chunk, rows)| {
        for (offset, row) in rows.chunks_exact_mut(width).enumerate() {
            task(chunk * rows_per_task + offset, row);
        }
    });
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
    fn rows_added_in_several_tasks_follow_f64() {
        let (count, width) = (50, 1001);
        assert!(count * width > 3 * VALUES_PER_TASK);
        let wave = |pace: f32| {
            Rows::from_values(width, (0..count * width).map(|i| (i as f32 * pace).sin()).collect())
        };
        let (a, b) = (wave(0.7), wave(1.9));
        let exact =
            a.values.iter().zip(&b.values).map(|(&a, &b)| f64::from(a) + 0.375 * f64::from(b));
        let expected: Vec<f32> = exact.map(|sum| sum as f32).collect();
        for threads in [1, 3, 128] {
            let mut ours = a.clone();
            ours.add_scaled(&ThreadPool::new(threads), 0.375, &b);
            assert_eq!(ours.values, expected);
        }
    }
}
