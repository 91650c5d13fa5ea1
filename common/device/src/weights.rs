//! Handles to dense weights. They are made first and filled later, all at once, so that describing
//! a model reads no weight.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use coli_host::Buffer;
use coli_kernels::Matrix;
use coli_kernels::format::Format;

use crate::gpu::matmul::Panels;
use crate::gpu::memory::CardRows;

const CACHE_LINE: usize = 64;

/// One allocation for many weights, so that they get huge pages.
#[derive(Default)]
pub struct Arena {
    memory: Arc<OnceLock<Buffer>>,
    bytes: usize,
}

impl Arena {
    pub fn reserve(&mut self, bytes: usize) -> Region {
        // An absurd config saturates here, and is then refused for its size.
        let range = self.bytes..self.bytes.saturating_add(bytes).min(1 << 60);
        self.bytes = range.end.next_multiple_of(CACHE_LINE);
        Region { memory: Arc::clone(&self.memory), range, elsewhere: Arc::default() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn fill(&self, bytes: Buffer) {
        self.memory.get_or_init(|| bytes);
    }
}

/// One weight's part of an [`Arena`].
#[derive(Clone)]
pub struct Region {
    memory: Arc<OnceLock<Buffer>>,
    range: Range<usize>,
    elsewhere: Arc<Elsewhere>,
}

/// Where a weight lies beside its arena.
#[derive(Default)]
struct Elsewhere {
    matrix: OnceLock<OnCard>,
    vector: OnceLock<CardRows>,
    /// The bytes of a matrix that had left RAM, read again after its card failed.
    restored: OnceLock<Buffer>,
}

struct OnCard {
    /// A matrix is cut by rows where a bank ends.
    pieces: Vec<Panels>,
    left_ram: bool,
}

impl Region {
    pub(crate) fn place(&self, pieces: Vec<Panels>, left_ram: bool) {
        self.elsewhere.matrix.get_or_init(|| OnCard { pieces, left_ram });
    }

    pub(crate) fn pieces(&self) -> &[Panels] {
        self.elsewhere.matrix.get().map_or(&[], |own| &own.pieces)
    }

    pub fn is_on_card(&self) -> bool {
        !self.pieces().is_empty()
    }

    /// Whether a card has the only copy. Its part of the arena is then never touched.
    pub fn is_away(&self) -> bool {
        self.elsewhere.matrix.get().is_some_and(|own| own.left_ram)
            && self.elsewhere.restored.get().is_none()
    }

    pub fn restore(&self, bytes: Buffer) {
        self.elsewhere.restored.get_or_init(|| bytes);
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.elsewhere, &other.elsewhere)
    }

    pub(crate) fn vector_on_card(&self) -> &OnceLock<CardRows> {
        &self.elsewhere.vector
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    fn bytes(&self) -> &[u8] {
        assert!(!self.is_away(), "a weight on a card is multiplied there");
        let in_arena =
            || &self.memory.get().expect("weights are uploaded before any step")[self.range()];
        self.elsewhere.restored.get().map_or_else(in_arena, Deref::deref)
    }
}

/// A dense matrix, whose rows are outputs and whose columns are inputs.
#[derive(Clone)]
pub struct Weight {
    pub region: Region,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

impl Weight {
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.format, self.rows, self.cols, self.region.bytes())
    }
}

/// A small float tensor, flat and widened to f32. The host can read it on any device.
#[derive(Clone)]
pub struct Vector(pub Region);

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

/// An integer tensor for the host, flat and widened to i64.
#[derive(Clone)]
pub struct Integers(pub Region);

impl Deref for Integers {
    type Target = [i64];

    fn deref(&self) -> &[i64] {
        bytemuck::cast_slice(self.0.bytes())
    }
}
