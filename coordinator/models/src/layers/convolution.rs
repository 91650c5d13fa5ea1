//! A short causal convolution over time, each channel on its own.

use anyhow::Result;
use coli_kernels::simd::Tile;
use coli_kernels::{Rows, vector};

use super::config::within;
use crate::model::{Batch, Compute, Scope, Vector};
use crate::state::FixedId;

const CHANNELS_PER_TASK: usize = 1024;

/// What becomes of the convolved value.
#[derive(Clone, Copy)]
pub enum Finish {
    Silu,
    AddInput,
}

#[derive(Clone, Copy)]
pub struct Taps {
    pub count: usize,
    /// Tokens from one tap to the next.
    pub dilation: usize,
    pub finish: Finish,
}

impl Taps {
    /// `key` is the config's name for `count`.
    pub fn new(key: &str, count: usize, finish: Finish) -> Result<Self> {
        Ok(Self { count: within(key, count, 1..=64)?, dilation: 1, finish })
    }

    /// Past inputs that are kept.
    fn reach(self) -> usize {
        ((self.count - 1) * self.dilation).max(1)
    }
}

pub struct Convolution {
    /// Each channel's taps, oldest first.
    weights: Vector,
    taps: Taps,
    /// The latest inputs, each in the row of its position modulo their count.
    history: FixedId,
}

impl Convolution {
    pub fn new(scope: &Scope, name: &str, channels: usize, taps: Taps) -> Self {
        let weights = scope.vector(&format!("{name}.weight"), &[channels, 1, taps.count]);
        Self { weights, taps, history: scope.fixed(taps.reach() * channels) }
    }

    pub fn apply(&self, compute: Compute, batch: &mut Batch, rows: &mut Rows) {
        let channels = rows.width();
        let (mut rest, mut tasks) = (rows.tile(), Vec::new());
        for part in &mut batch.parts {
            let (count, position) = (part.rows.len(), batch.positions[part.rows.start]);
            let history = Tile::new(part.sequence.fixed_mut(self.history), channels);
            let histories = history.split(self.taps.reach(), CHANNELS_PER_TASK);
            let bands = rest.take_rows(count).split(count, CHANNELS_PER_TASK);
            tasks.extend(bands.into_iter().zip(histories).map(|task| (position, task)));
        }
        compute.thread_pool.for_each(tasks, |(position, ((_, channel, rows), (.., history)))| {
            self.convolve(position, channel, rows, history);
        });
    }

    fn convolve(&self, start: usize, channel: usize, mut rows: Tile<f32>, mut history: Tile<f32>) {
        let (Taps { count, dilation, finish }, reach) = (self.taps, self.taps.reach());
        let own = self.weights[channel * count..][..rows.cols() * count].chunks(count);
        let by_age: Vec<Vec<f32>> =
            (0..count).rev().map(|tap| own.clone().map(|taps| taps[tap]).collect()).collect();
        let (mut sums, mut terms) = (vec![0.0; rows.cols()], vec![0.0; rows.cols()]);
        for (index, position) in (start..start + rows.rows()).enumerate() {
            let row = rows.row(index);
            sums.copy_from_slice(row);
            vector::multiply(&mut sums, &by_age[0]);
            for (age, weights) in by_age.iter().enumerate().skip(1) {
                terms.copy_from_slice(history.row((position + reach - age * dilation) % reach));
                vector::multiply(&mut terms, weights);
                vector::add_scaled(&mut sums, 1.0, &terms);
            }
            history.row(position % reach).copy_from_slice(row);
            match finish {
                Finish::Silu => vector::combine(
                    row,
                    &sums,
                    #[inline(always)]
                    |_, sum| vector::silu(sum),
                ),
                Finish::AddInput => vector::add_scaled(row, 1.0, &sums),
            }
        }
    }
}
