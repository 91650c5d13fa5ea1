//! Naming a matrix within a tensor.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::CONFIG_FILE;

/// No side of a real matrix comes near this, and products of such sizes cannot overflow.
const MAX_SIDE: usize = 1 << 22;

/// Some rows of a matrix that is a tensor, or one of a stack of them in a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub tensor: String,
    /// The rows and columns of the whole matrix.
    pub shape: (usize, usize),
    /// This matrix's index, and the stack's size.
    pub stack: Option<(usize, usize)>,
    pub first: usize,
    pub step: usize,
    pub rows: usize,
    /// The tensor holds the matrix column after column.
    pub transposed: bool,
}

impl Slice {
    pub fn new(tensor: impl Into<String>, rows: usize, cols: usize) -> Self {
        let (tensor, shape) = (tensor.into(), (rows, cols));
        Self { tensor, shape, stack: None, first: 0, step: 1, rows, transposed: false }
    }

    pub fn in_stack(self, index: usize, count: usize) -> Self {
        Self { stack: Some((index, count)), ..self }
    }

    /// Keeps only rows `first`, `first + step`, and so on, `rows` in all.
    pub fn select(self, first: usize, step: usize, rows: usize) -> Self {
        Self { first, step, rows, ..self }
    }

    pub fn cols(&self) -> usize {
        self.shape.1
    }

    /// Its name in our container: the tensor's, then any `[index]` and `[first:rows:step]`.
    pub fn key(&self) -> String {
        let stack = self.stack.map(|(index, _)| format!("[{index}]"));
        let partial = self.rows != self.shape.0;
        let rows = partial.then(|| format!("[{}:{}:{}]", self.first, self.rows, self.step));
        format!("{}{}{}", self.tensor, stack.unwrap_or_default(), rows.unwrap_or_default())
    }

    /// Checks that its sizes are possible, whatever the checkpoint holds.
    pub fn check(&self) -> Result<()> {
        let (index, count) = self.stack.unwrap_or((0, 1));
        let sizes =
            [self.shape.0, self.shape.1, self.rows, self.step, self.first.saturating_add(1)];
        let sound = sizes.iter().all(|size| (1..=MAX_SIDE).contains(size))
            && index < count
            && count <= 1 << 16;
        ensure!(
            sound && self.first + (self.rows - 1) * self.step < self.shape.0,
            "{CONFIG_FILE} gives tensor {} the impossible shape {:?}",
            self.tensor,
            self.shape
        );
        Ok(())
    }

    /// The shape of a tensor that has `rows` × `cols` for each matrix of the stack.
    pub(crate) fn stacked(&self, rows: usize, cols: usize) -> Vec<usize> {
        self.stack.map(|(_, count)| count).into_iter().chain([rows, cols]).collect()
    }
}
