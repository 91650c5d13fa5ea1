//! The causal convolution, cut into bands of channels.

use coli_kernels::AlignedScratch;
use coli_kernels::cpu::vectorised;
use coli_kernels::simd::Tile;
use coli_kernels::vector::{flush, silu};

use super::Cpu;
use crate::Tensor;
use crate::batch::{Batch, Segment};
use crate::ops::{Conv1d, ConvOutput, ConvShape};

/// A band of this many channels, with its weights and history, stays in the L1 cache.
const MOST_CHANNELS: usize = 1024;
const LEAST_CHANNELS: usize = 32;
/// A task with fewer outputs than this is done sooner than it is handed out.
const LEAST_OUTPUTS: usize = 64;

struct Task<'a> {
    op: &'a Conv1d,
    first_position: usize,
    first_channel: usize,
    rows: Tile<'a, f32>,
    history: Tile<'a, f32>,
}

pub(super) fn run(cpu: &Cpu, batch: &mut Batch, all: &mut [(&Conv1d, &mut Tensor)]) {
    let outputs: usize = all.iter().map(|(_, x)| x.rows.values().len()).sum();
    let share = outputs.div_ceil(cpu.threads.threads()).max(LEAST_OUTPUTS);
    // States are lent in the order of their ids.
    all.sort_by_key(|(op, _)| op.history);
    let mut rests: Vec<_> = all.iter_mut().map(|(op, x)| (*op, x.rows.tile())).collect();
    let ids: Vec<_> = rests.iter().map(|(op, _)| op.history).collect();
    let mut tasks = Vec::with_capacity(outputs / share + ids.len());
    for Segment { rows: own, sequence } in &mut batch.segments {
        let first_position = batch.positions[own.start];
        let band = share.div_ceil(own.len()).next_multiple_of(LEAST_CHANNELS).min(MOST_CHANNELS);
        for ((op, rest), history) in rests.iter_mut().zip(sequence.recurrent_states(&ids)) {
            let (channels, mut rows) = (rest.cols(), rest.take_rows(own.len()));
            let mut history = Tile::new(history, channels);
            tasks.extend((0..channels).step_by(band).map(|first_channel| Task {
                op,
                first_position,
                first_channel,
                rows: rows.take_cols(band),
                history: history.take_cols(band),
            }));
        }
    }
    cpu.threads.for_each(tasks, convolve);
}

fn convolve(Task { op, first_position, first_channel, mut rows, mut history }: Task) {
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
