//! Dense slices: workers multiply rows of the coordinator's large matrices.
//!
//! [`dealing`] tells each worker which rows to keep, and [`matmul`] uses those that have arrived.
//! The coordinator keeps every row, so whatever does not come back in time is computed here.

pub mod dealing;
mod division;
pub mod holder;
mod matmul;

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use coli_device::{DenseCounts, MatmulGroup, Offload, Weight};
use coli_kernels::format::PANEL;
use coli_kernels::{Activations, MatmulRate, Matrix, Rows};
use coli_proto::{MATMUL_BYTES, wire};

use super::Cluster;
use super::policy::trial::{Gauge, Trial};

/// A round's input and output exist about this many times over while it runs.
const SCRATCH_COPIES: u64 = 4;
/// Rounds of this size fit in what every RAM ceiling sets aside for the program.
const LEAST_ROUND_BYTES: u64 = 1 << 20;

/// The matrices that may be sliced, and the accounts of their use.
#[derive(Default)]
pub struct Dense {
    model: OnceLock<Model>,
    bytes: AtomicU64,
    remote_bytes: AtomicU64,
}

struct Model {
    key: String,
    groups: Vec<MatmulGroup>,
    weights: HashMap<u32, Weight>,
    /// A matmul names its matrices by their bytes alone.
    by_address: HashMap<usize, u32>,
}

/// The part of the cluster's state that is about slices and not about one worker.
pub struct Slicing {
    home: Gauge,
    trials: HashMap<Kind, Trial>,
    /// The last deal, unless there has been none.
    deal: Option<dealing::Deal>,
    /// The RAM that the expert cache has left to matmuls.
    scratch_bytes: u64,
}

/// Matmuls that take about the same time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    weight_bytes: u64,
    output_bytes: u64,
    /// Rounded up to a power of two.
    tokens: usize,
}

impl Slicing {
    pub fn new(home: MatmulRate) -> Self {
        Self { home: Gauge::new(home), trials: HashMap::new(), deal: None, scratch_bytes: 0 }
    }

    /// Sets part of the expert cache's RAM aside while anything is sliced, and returns the rest.
    pub fn take_scratch(&mut self, cache_bytes: u64) -> u64 {
        let is_wanted = self.deal.as_ref().is_some_and(dealing::Deal::slices_anything);
        let most = SCRATCH_COPIES * MATMUL_BYTES as u64;
        self.scratch_bytes = if is_wanted { most.min(cache_bytes / 4) } else { 0 };
        cache_bytes - self.scratch_bytes
    }

    fn round_bytes(&self) -> u64 {
        (self.scratch_bytes / SCRATCH_COPIES).max(LEAST_ROUND_BYTES)
    }
}

impl Dense {
    pub fn counts(&self) -> DenseCounts {
        DenseCounts {
            bytes: self.bytes.load(Relaxed),
            remote_bytes: self.remote_bytes.load(Relaxed),
        }
    }

    /// The panels that a worker has asked for.
    pub fn panels(&self, slice: wire::Slice) -> Result<&[u8]> {
        let weight = self.model.get().and_then(|model| model.weights.get(&slice.matrix));
        let (weight, rows) = (weight.context("no such matrix")?, slice.range());
        ensure!(rows.start.is_multiple_of(PANEL) && rows.end <= weight.rows, "no such rows");
        Ok(weight.matrix().slice(rows.start, rows.len()).bytes())
    }
}

impl Model {
    fn number(&self, matrix: &Matrix) -> Option<u32> {
        let number = *self.by_address.get(&matrix.bytes().as_ptr().addr())?;
        (self.weights[&number].rows == matrix.rows()).then_some(number)
    }
}

impl Offload for Cluster {
    fn adopt(&self, key: &str, mut groups: Vec<MatmulGroup>) {
        groups.retain(|group| !group.is_empty());
        let weights: HashMap<u32, Weight> =
            groups.iter().flatten().map(|matrix| (matrix.number, matrix.weight.clone())).collect();
        let address = |weight: &Weight| weight.matrix().bytes().as_ptr().addr();
        let by_address =
            weights.iter().map(|(&number, weight)| (address(weight), number)).collect();
        let model = Model { key: key.into(), groups, weights, by_address };
        self.coordinator.dense.model.get_or_init(|| model);
        self.coordinator.changed.notify_one();
    }

    fn matmul_all(&self, products: &[(Matrix, &Activations)]) -> Vec<Rows> {
        self.count_local(products.iter().map(|(matrix, _)| matrix.bytes().len()).sum());
        matmul::run(self, products)
    }

    fn count_local(&self, bytes: usize) {
        self.coordinator.dense.bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn counts(&self) -> DenseCounts {
        self.coordinator.dense.counts()
    }
}
