//! A rectangle of a row-major array that one thread may write.

use std::marker::PhantomData;

/// Like `&mut [T]` in two dimensions: it can be cut by rows or columns into disjoint parts.
pub struct Tile<'a, T> {
    start: *mut T,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

/// One of the parts that a tile was split into, and its place in that tile.
pub struct TilePart<'a, T> {
    pub first_row: usize,
    pub first_col: usize,
    pub tile: Tile<'a, T>,
}

// SAFETY: a tile is an exclusive borrow of its cells.
unsafe impl<T: Send> Send for Tile<'_, T> {}

impl<'a, T> Tile<'a, T> {
    pub fn new(values: &'a mut [T], cols: usize) -> Self {
        let rows = values.len().checked_div(cols).unwrap_or(0);
        Self { start: values.as_mut_ptr(), rows, cols, stride: cols, borrow: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies within the borrowed array, and no other tile covers its cells.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    /// Copies as many of `values` as fit to column `first` of a row.
    #[inline(always)]
    pub fn store<const N: usize>(&mut self, row: usize, first: usize, values: &[T; N])
    where
        T: Copy,
    {
        // If this were inlined, the compiler would merge both copies into one of unknown length.
        #[cold]
        #[inline(never)]
        fn store_part<T: Copy>(cells: &mut [T], values: &[T]) {
            cells.copy_from_slice(&values[..cells.len()]);
        }
        let cells = &mut self.row(row)[first..];
        match cells.first_chunk_mut() {
            Some(whole) => *whole = *values,
            None => store_part(cells, values),
        }
    }

    /// Sets every cell, from values that lie row after row.
    pub fn copy_from(&mut self, values: &[T])
    where
        T: Copy,
    {
        assert_eq!(values.len(), self.rows * self.cols);
        for (row, values) in values.chunks_exact(self.cols).enumerate() {
            self.row(row).copy_from_slice(values);
        }
    }

    /// Borrows the columns from `first` on.
    pub fn skip_cols(&mut self, first: usize) -> Tile<'_, T> {
        Tile {
            start: self.start.wrapping_add(first.min(self.cols)),
            cols: self.cols.saturating_sub(first),
            ..*self
        }
    }

    /// Cuts off and returns up to `count` leading rows.
    pub fn take_rows(&mut self, count: usize) -> Tile<'a, T> {
        let head = Tile { rows: count.min(self.rows), ..*self };
        self.start = self.start.wrapping_add(head.rows * self.stride);
        self.rows -= head.rows;
        head
    }

    /// Cuts off and returns up to `count` leading columns.
    pub fn take_cols(&mut self, count: usize) -> Tile<'a, T> {
        let head = Tile { cols: count.min(self.cols), ..*self };
        self.start = self.start.wrapping_add(head.cols);
        self.cols -= head.cols;
        head
    }

    /// The part of at most `rows` × `cols` that starts at a cell of the tile.
    ///
    /// # Safety
    /// While the part lives, nothing else may use its cells.
    pub(crate) unsafe fn part(
        &self,
        first: [usize; 2],
        rows: usize,
        cols: usize,
    ) -> TilePart<'a, T> {
        let [first_row, first_col] = first;
        assert!(first_row < self.rows && first_col < self.cols);
        let tile = Tile {
            start: self.start.wrapping_add(first_row * self.stride + first_col),
            rows: rows.min(self.rows - first_row),
            cols: cols.min(self.cols - first_col),
            ..*self
        };
        TilePart { first_row, first_col, tile }
    }

    /// Cuts the tile into parts of at most `rows` × `cols`.
    pub fn split(mut self, rows: usize, cols: usize) -> Vec<TilePart<'a, T>> {
        let mut parts = Vec::with_capacity(self.rows.div_ceil(rows) * self.cols.div_ceil(cols));
        for first_row in (0..self.rows).step_by(rows) {
            let mut band = self.take_rows(rows);
            let firsts = (0..band.cols).step_by(cols);
            parts.extend(firsts.map(|first_col| TilePart {
                first_row,
                first_col,
                tile: band.take_cols(cols),
            }));
        }
        parts
    }
}
