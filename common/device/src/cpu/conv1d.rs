//! The causal convolution, cut into bands of channels.

use coli_kernels::cpu::vectorised;
use coli_kernels::simd::Tile;
use coli_kernels::vector::{flush, silu};
use coli_kernels::{AlignedScratch, Rows};

use super::Cpu;
use crate::batch::Batch;
use crate::ops::{Conv1d, ConvOutput, ConvShape};

/// A band of this many channels, with its weights and history, stays in the L1 cache.
const MOST_CHANNELS: usize = 1024;
const LEAST_CHANNELS: usize = 32;
/// A task with fewer outputs than this is done sooner than it is handed out.
const LEAST_OUTPUTS: usize = 512;

struct Task<'a> {
    first_position: usize,
    first_channel: usize,
    rows: Tile<'a, f32>,
    history: Tile<'a, f32>,
}

pub(super) fn run(cpu: &Cpu, op: &Conv1d, batch: &mut Batch, rows: &mut Rows) {
    let (channels, share) = (rows.width(), rows.values().len().div_ceil(cpu.threads.threads()));
    let (mut rest, mut tasks) = (rows.tile(), Vec::new());
    for segment in &mut batch.segments {
        let first_position = batch.positions[segment.rows.start];
        let own_share = share.max(LEAST_OUTPUTS).div_ceil(segment.rows.len());
        let band = own_share.next_multiple_of(LEAST_CHANNELS).min(MOST_CHANNELS);
        let mut rows = rest.take_rows(segment.rows.len());
        let mut history = Tile::new(segment.sequence.recurrent_state(op.history), channels);
        tasks.extend((0..channels).step_by(band).map(|first_channel| Task {
            first_position,
            first_channel,
            rows: rows.take_cols(band),
            history: history.take_cols(band),
        }));
    }
    cpu.threads.for_each(tasks, |task| convolve(op, task));
}

fn convolve(op: &Conv1d, Task { first_position, first_channel, mut rows, mut history }: Task) {
    let (ConvShape { taps, dilation, output }, reach) = (op.shape, op.shape.reach());
    let width = rows.cols();
    let (mut by_age, mut sums) = (AlignedScratch::new(taps * width), AlignedScratch::new(width));
    let own = op.weights[first_channel * taps..][..width * taps].chunks_exact(taps);
    for (weights, tap) in by_age.chunks_mut(width).zip((0..taps).rev()) {
        weights.iter_mut().zip(own.clone()).for_each(|(weight, taps)| *weight = taps[tap]);
    }
    let (by_age, sums) = (&by_age[..], &mut sums[..]);
    for (index, position) in (first_position..first_position + rows.rows()).enumerate() {
        let row = rows.row(index);
        vectorised(
            #[inline(always)]
            || {
                for (sum, (input, weight)) in sums.iter_mut().zip(row.iter().zip(by_age)) {
                    *sum = input * weight;
                }
                for (age, weights) in by_age.chunks_exact(width).enumerate().skip(1) {
                    let earlier = history.row((position + reach - age * dilation) % reach);
                    for (sum, (input, weight)) in sums.iter_mut().zip(earlier.iter().zip(weights)) {
                        *sum += input * weight;
                    }
                }
                history.row(position % reach).copy_from_slice(row);
                let results = row.iter_mut().zip(&*sums);
                match output {
                    ConvOutput::Silu => {
                        for (value, &sum) in results {
                            *value = flush(silu(sum));
                        }
                    }
                    ConvOutput::AddInput => {
                        for (value, &sum) in results {
                            *value = flush(*value + sum);
                        }
                    }
                }
            },
        );
    }
}
