//! A memory addressed by the latest few token ids. Its table stays on disk, and its rows are read
//! while the layers below run.

mod engram;
mod hash;
mod numpy;
mod ple;
mod table;
mod token_map;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use anyhow::Result;
use coli_device::ops::{Conv1d, Norm};
use coli_device::{Batch, Tensor, Weight};
use coli_kernels::Rows;

use super::mixer::Context;
use crate::image_tokens::ImageTokens;
pub use engram::Engrams;
use table::Table;

/// The most heads in all of a model's memories.
const MAX_HEADS: usize = 1024;
/// No n-gram has more tokens.
const LONGEST: usize = 16;

/// Rows that are being read.
pub struct Lookup(Receiver<Result<Rows>>);

trait Addressing: Send + Sync {
    /// Each head's row for the last of `tokens`.
    fn rows(&self, tokens: &[u32]) -> Vec<i64>;
}

pub struct NgramMemory {
    addressing: Box<dyn Addressing>,
    table: Arc<Table>,
    key: Weight,
    value: Weight,
    key_norm: Norm,
    query_norm: Norm,
    /// What was added may be added again, convolved over time.
    conv: Option<(Norm, Conv1d)>,
}

impl NgramMemory {
    pub fn scratch_values(&self) -> usize {
        2 * self.key.cols + self.value.rows + 2 * self.key.rows
    }

    pub fn start_lookup(&self, batch: &Batch, images: Option<ImageTokens>) -> Lookup {
        let histories = batch.sequences().into_iter().zip(batch.positions);
        let rows: Vec<_> = histories
            .flat_map(|(sequence, &position)| {
                let latest = &sequence.tokens()[position.saturating_sub(LONGEST)..=position];
                let id = |&token: &u32| images.map_or(token, |images| images.in_vocabulary(token));
                self.addressing.rows(&Vec::from_iter(latest.iter().map(id)))
            })
            .collect();
        let (table, width, (sender, receiver)) =
            (Arc::clone(&self.table), self.key.cols, channel());
        // Sending fails only when the step has been cancelled.
        rayon::spawn(move || drop(sender.send(table.read(&rows, width))));
        Lookup(receiver)
    }

    /// Adds what was looked up to each stream, as far as it agrees with that stream.
    pub fn add_to(&self, ctx: &mut Context, lookup: Lookup, streams: &mut Tensor) -> Result<()> {
        let (device, embedded) = (ctx.device, lookup.0.recv()??);
        let [mut gated, values] = device.linears([&self.key, &self.value], &device.write(embedded));
        device.norm(&self.key_norm, &mut gated);
        device.gate_by_agreement(&mut gated, &device.normed(&self.query_norm, streams), &values);
        device.add(streams, &gated);
        if let Some((norm, conv)) = &self.conv {
            device.norm(norm, &mut gated);
            device.conv1d(conv, ctx.batch, &mut gated);
            device.add(streams, &gated);
        }
        Ok(())
    }
}
