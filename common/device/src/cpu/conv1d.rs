//! The causal convolution, cut into bands of channels.

use coli_kernels::simd::Tile;
use coli_kernels::{Rows, vector};

use super::Cpu;
use crate::batch::Batch;
use crate::ops::{Conv1d, ConvOutput, ConvShape};

const CHANNELS_PER_TASK: usize = 1024;

struct Task<'a> {
    first_position: usize,
    first_channel: usize,
    rows: Tile<'a, f32>,
    history: Tile<'a, f32>,
}

pub(super) fn run(cpu: &Cpu, op: &Conv1d, batch: &mut Batch, rows: &mut Rows) {
    let channels = rows.width();
    let (mut rest, mut tasks) = (rows.tile(), Vec::new());
    for segment in &mut batch.segments {
        let first_position = batch.positions[segment.rows.start];
        let mut rows = rest.take_rows(segment.rows.len());
        let mut history = Tile::new(segment.sequence.recurrent_state(op.history), channels);
        tasks.extend((0..channels).step_by(CHANNELS_PER_TASK).map(|first_channel| Task {
            first_position,
            first_channel,
            rows: rows.take_cols(CHANNELS_PER_TASK),
            history: history.take_cols(CHANNELS_PER_TASK),
        }));
    }
    cpu.threads.for_each(tasks, |task| convolve(op, task));
}

fn convolve(op: &Conv1d, Task { first_position, first_channel, mut rows, mut history }: Task) {
    let (ConvShape { taps, dilation, output }, reach) = (op.shape, op.shape.reach());
    let own = op.weights[first_channel * taps..][..rows.cols() * taps].chunks(taps);
    let by_age: Vec<Vec<f32>> =
        (0..taps).rev().map(|tap| own.clone().map(|taps| taps[tap]).collect()).collect();
    let (mut sums, mut terms) = (vec![0.0; rows.cols()], vec![0.0; rows.cols()]);
    for (index, position) in (first_position..first_position + rows.rows()).enumerate() {
        let row = rows.row(index);
        sums.copy_from_slice(row);
        vector::multiply(&mut sums, &by_age[0]);
        for (age, weights) in by_age.iter().enumerate().skip(1) {
            terms.copy_from_slice(history.row((position + reach - age * dilation) % reach));
            vector::multiply(&mut terms, weights);
            vector::add_scaled(&mut sums, 1.0, &terms);
        }
        history.row(position % reach).copy_from_slice(row);
        match output {
            ConvOutput::Silu => vector::combine(
                row,
                &sums,
                #[inline(always)]
                |_, sum| vector::silu(sum),
            ),
            ConvOutput::AddInput => vector::add_scaled(row, 1.0, &sums),
        }
        vector::flush_all(row);
    }
}
