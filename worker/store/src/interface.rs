//! The one way in which an engine reaches experts, on this machine or on others.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coli_checkpoint::expert::ExpertId;
use coli_device::Rounded;
use coli_device::gpu::{CardOutputs, Gpu};
use coli_kernels::{Activations, Form, Precision, ThreadPool, vector};
use half::bf16;
use serde::{Deserialize, Serialize};

/// Somewhere that experts run: this machine's store, or a cluster around it.
pub trait Experts: Send + Sync {
    /// Starts reads and requests without waiting, so that the caller can work meanwhile.
    fn submit(self: Arc<Self>, call: ExpertCall) -> Result<Box<dyn Pending>>;

    /// Fails while some expert cannot be computed anywhere. It is cheap enough for every request.
    fn check_available(&self) -> Result<(), Unavailable>;

    /// Totals since the start, workers' included.
    fn stats(&self) -> ExpertStats;

    /// Whether predicting the next layer's experts can save a wait for a disk.
    fn wants_hints(&self) -> bool;

    /// Whether the engine should keep two halves of a batch in flight, because other machines
    /// compute from RAM while this one is idle.
    fn wants_micro_batches(&self) -> bool {
        false
    }

    /// Whether every expert runs from this machine's RAM, so that a call waits for nothing.
    fn are_all_in_ram(&self) -> bool {
        false
    }

    /// Whether an expert is in some machine's RAM, as far as is known here.
    fn is_cached(&self, id: ExpertId) -> bool;

    /// The capacity of this machine's expert cache.
    fn cache_bytes(&self) -> u64;

    /// Changes that capacity. What no call is using goes back to the system at once.
    fn set_cache_bytes(&self, bytes: u64);

    /// Waits until this machine's cache has filled in the background, or filling has stalled.
    fn wait_until_warm(&self);

    /// The experts in this machine's cache, in RAM or on its card, in rising order.
    fn resident(&self) -> Vec<ExpertId>;

    /// Whether one of this machine's disks has the expert.
    fn holds(&self, id: ExpertId) -> bool;

    /// The tokens that this machine has seen routed to each expert, earlier runs included, in the
    /// order of the catalog.
    fn heat(&self) -> Vec<f32>;
}

/// Some experts cannot be computed for now, through no fault of the request. The text says which,
/// why, and what to do. A call that fails for this reason has it as the root of its error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

/// A submitted call. Dropping it cancels what has not run yet.
pub trait Pending: Send {
    /// Waits for the result, computing on the calling thread's thread pool whatever runs here.
    fn collect(self: Box<Self>) -> Result<ExpertOutputs>;

    /// As [`Self::collect`], for a caller whose card has the call's `input` and has work recorded. That
    /// work starts unless there is nothing to wait for, and outputs may stay on the card.
    fn collect_beside(self: Box<Self>, gpu: &Gpu, _input: &Rounded) -> Result<Collected> {
        gpu.submit();
        Ok(Collected { host: self.collect()?, on_card: CardOutputs::default() })
    }
}

/// A call's outputs. The rows that are on the card mean nothing on the host.
pub struct Collected {
    pub host: ExpertOutputs,
    pub on_card: CardOutputs,
}

/// One layer's work for its experts, over all the tokens of a batch.
#[derive(Clone, Debug)]
pub struct ExpertCall {
    pub layer: u32,
    /// One row for each token, however many experts it goes to.
    pub input: Arc<Activations>,
    /// The experts that have tokens, in rising order.
    pub groups: Vec<Group>,
    /// Experts that the next layer will probably want, likeliest first.
    pub hints: Vec<ExpertId>,
}

/// An expert, and the rows of the input that were routed to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub expert: u32,
    pub rows: Vec<u32>,
}

impl ExpertCall {
    /// The output row at which each group starts.
    pub fn first_outputs(&self) -> impl Iterator<Item = usize> {
        self.groups
            .iter()
            .scan(0, |next, group| Some(std::mem::replace(next, *next + group.rows.len())))
    }

    /// The rows of all groups together.
    pub fn output_rows(&self) -> usize {
        self.groups.iter().map(|group| group.rows.len()).sum()
    }

    /// Zeroed room for the call's result.
    pub fn empty_outputs(&self) -> ExpertOutputs {
        ExpertOutputs::zeros(self.input.form(), self.output_rows(), self.input.cols())
    }
}

/// One unweighted row for each row of each group, in the call's order. They are rounded here
/// exactly as on the wire, so that it makes no difference where an expert ran.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertOutputs {
    width: usize,
    pub(crate) values: Values,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

impl ExpertOutputs {
    /// The values are f32 if the input is, and otherwise bf16.
    pub fn zeros(input: Form, rows: usize, width: usize) -> Self {
        let values = match input.precision {
            Precision::F32 => Values::F32(vec![0.0; rows * width]),
            _ => Values::Bf16(bytemuck::zeroed_vec(rows * width)),
        };
        Self { width, values }
    }

    /// As [`Self::zeros`], with every thread doing a part.
    pub(crate) fn zeros_on(threads: &ThreadPool, input: Form, rows: usize, width: usize) -> Self {
        let values = match input.precision {
            Precision::F32 => Values::F32(threads.zeros(rows * width)),
            _ => Values::Bf16(threads.zeros(rows * width)),
        };
        Self { width, values }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row_bytes(&self) -> usize {
        self.width * if matches!(self.values, Values::F32(_)) { 4 } else { 2 }
    }

    /// Some rows in their wire form.
    pub fn bytes(&self, rows: Range<usize>) -> &[u8] {
        let all: &[u8] = match &self.values {
            Values::F32(values) => bytemuck::cast_slice(values),
            Values::Bf16(values) => bytemuck::cast_slice(values),
        };
        &all[rows.start * self.row_bytes()..rows.end * self.row_bytes()]
    }

    pub fn bytes_mut(&mut self, rows: Range<usize>) -> &mut [u8] {
        let row_bytes = self.row_bytes();
        let all: &mut [u8] = match &mut self.values {
            Values::F32(values) => bytemuck::cast_slice_mut(values),
            Values::Bf16(values) => bytemuck::cast_slice_mut(values),
        };
        &mut all[rows.start * row_bytes..rows.end * row_bytes]
    }

    /// Adds `weight` times one row to `sum`.
    pub fn add_into(&self, row: usize, weight: f32, sum: &mut [f32]) {
        let range = row * self.width..(row + 1) * self.width;
        match &self.values {
            Values::F32(values) => vector::add_scaled(sum, weight, &values[range]),
            Values::Bf16(values) => vector::add_scaled_bf16(sum, weight, &values[range]),
        }
    }
}

/// Running totals. A *use* is one expert in one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertStats {
    pub uses: u64,
    /// Uses that needed no disk read since the expert's last use, so a prefetch is a miss.
    pub hits: u64,
    /// Uses that workers served.
    pub remote_uses: u64,
    pub bytes_read: u64,
    /// Time that `collect` spent idle, waiting for this machine's disks.
    pub disk_wait: Duration,
    /// Time that `collect` spent idle, waiting for workers.
    pub network_wait: Duration,
}

impl ExpertStats {
    /// What has happened since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            uses: self.uses.saturating_sub(earlier.uses),
            hits: self.hits.saturating_sub(earlier.hits),
            remote_uses: self.remote_uses.saturating_sub(earlier.remote_uses),
            bytes_read: self.bytes_read.saturating_sub(earlier.bytes_read),
            disk_wait: self.disk_wait.saturating_sub(earlier.disk_wait),
            network_wait: self.network_wait.saturating_sub(earlier.network_wait),
        }
    }

    pub fn hit_rate(&self) -> Option<f64> {
        self.share(self.hits)
    }

    pub fn remote_share(&self) -> Option<f64> {
        self.share(self.remote_uses)
    }

    fn share(&self, part: u64) -> Option<f64> {
        (self.uses > 0).then(|| (part as f64 / self.uses as f64).min(1.0))
    }
}
