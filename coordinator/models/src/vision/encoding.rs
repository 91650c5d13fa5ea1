//! One image on its way through a tower, a band of patches at a time.
//!
//! All that outlasts a band is in RAM, and grows linearly with the patches. So the caller can do
//! other work between bands, and each may run on another device.

use std::sync::Arc;

use anyhow::Result;
use coli_device::{Device, KvRun, Tensor};
use coli_kernels::Rows;

use super::layers::{Band, Grid, MERGED};
use super::tower::Tower;

pub struct Encoding {
    tower: Arc<Tower>,
    grid: Grid,
    phase: Phase,
    /// The patches that are through this phase.
    done: usize,
    patches: Rows,
    hidden: Rows,
    queries: Rows,
    kv: Vec<KvRun>,
    output: Rows,
}

/// Every patch goes through one phase before any starts the next. The numbers are those of blocks.
#[derive(Clone, Copy)]
enum Phase {
    Embed,
    Project(usize),
    Attend(usize),
    Merge,
}

impl Encoding {
    /// A band has a multiple of this many patches, unless it is the last.
    pub const LEAST_BAND: usize = KvRun::ENTRIES;
    /// A longer one would gain nothing.
    pub const MOST_BAND: usize = 2048;
    /// The multiply-adds of a band for each thread of a CPU, which take about a tenth of a second.
    const WORK_PER_THREAD: u64 = 5_000_000_000;

    /// `patches` has the values of `rows` × `columns` patches, in blocks of two by two.
    pub fn new(tower: Arc<Tower>, rows: usize, columns: usize, patches: Vec<f32>) -> Self {
        let sizes = tower.layers.sizes;
        let patches = Rows::from_values(sizes.patch_len(), patches);
        assert!(patches.len() == rows * columns && (rows | columns).is_multiple_of(2));
        let (queries, kv, output) = Default::default();
        let hidden = Rows::zeros(patches.len(), sizes.hidden_size);
        let (grid, phase) = (Grid { rows, columns }, Phase::Embed);
        Self { tower, grid, phase, done: 0, patches, hidden, queries, kv, output }
    }

    /// The band for an image of so many patches that keeps a CPU's other work waiting only briefly.
    pub fn cpu_band(tower: &Tower, patches: usize, threads: usize) -> usize {
        let per_patch = tower.work(patches) / (tower.layers.blocks.len() * patches) as u64;
        let band = (Self::WORK_PER_THREAD * threads as u64 / per_patch) as usize;
        band.clamp(1, Self::MOST_BAND).next_multiple_of(Self::LEAST_BAND)
    }

    /// How far it has come, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let blocks = self.tower.layers.blocks.len();
        let done = match self.phase {
            Phase::Embed => 0.0,
            Phase::Project(block) => block as f64,
            Phase::Attend(block) => block as f64 + self.done as f64 / self.hidden.len() as f64,
            Phase::Merge => blocks as f64,
        };
        done / blocks as f64
    }

    /// Runs a band of up to `most` patches, and gives the image's rows after the last. Their bits
    /// do not depend on the bands. After an error nothing has changed.
    pub fn advance(&mut self, device: &dyn Device, most: usize) -> Result<Option<Rows>> {
        let (layers, count) = (&self.tower.layers, self.hidden.len());
        let len = ((most / Self::LEAST_BAND).max(1) * Self::LEAST_BAND).min(count - self.done);
        let (band, width) = (Band { grid: self.grid, first: self.done, len }, self.hidden.width());
        let own =
            |all: &Rows| all.values()[band.first * all.width()..][..len * all.width()].to_vec();
        let input = |all: &Rows| device.write(Rows::from_values(all.width(), own(all)));
        let store = |x: Tensor, all: &mut Rows| {
            let rows = device.read(x)?;
            all.values_mut()[band.first * width..][..len * width].copy_from_slice(rows.values());
            anyhow::Ok(())
        };
        match self.phase {
            Phase::Embed => store(
                layers.embedding.forward(device, band, &input(&self.patches)),
                &mut self.hidden,
            )?,
            Phase::Project(block) => {
                let (queries, kv) =
                    layers.blocks[block].project(device, band, &input(&self.hidden));
                store(queries, &mut self.queries)?;
                self.kv.extend(kv);
            }
            Phase::Attend(block) => {
                let mut hidden = input(&self.hidden);
                layers.blocks[block].finish(device, &mut hidden, input(&self.queries), &self.kv);
                store(hidden, &mut self.hidden)?;
            }
            Phase::Merge => {
                let blocks = device.write(Rows::from_values(MERGED * width, own(&self.hidden)));
                self.output.append(device.read(layers.merger.forward(device, blocks))?);
            }
        }
        self.done += len;
        Ok(if self.done == count { self.end_phase() } else { None })
    }

    fn end_phase(&mut self) -> Option<Rows> {
        self.done = 0;
        self.phase = match self.phase {
            Phase::Embed => {
                self.patches = Rows::default();
                self.queries = Rows::zeros(self.hidden.len(), self.hidden.width());
                Phase::Project(0)
            }
            Phase::Project(block) => Phase::Attend(block),
            Phase::Attend(block) => {
                self.kv.clear();
                let is_last = block + 1 == self.tower.layers.blocks.len();
                if is_last { Phase::Merge } else { Phase::Project(block + 1) }
            }
            Phase::Merge => return Some(std::mem::take(&mut self.output)),
        };
        None
    }
}
