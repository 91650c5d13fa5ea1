//! Reading and writing the residual streams of one row, which lie side by side.

use coli_kernels::AlignedScratch;
use coli_kernels::vector::{self, sigmoid};

use super::runs::Few;
use crate::ops::{HyperGains, HyperShape};

/// What an unweighted RMSNorm would multiply `values` by.
fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    1.0 / (vector::dot(values, values) / values.len() as f32 + epsilon).sqrt()
}

pub(super) fn hyper_gains(op: &HyperGains, streams: &[f32], gains: &mut [f32]) {
    let HyperShape { streams: count, gain_epsilon, norm_epsilon, .. } = op.shape;
    // The norm has no weight, so it can follow the projection.
    let normaliser = inverse_rms(streams, norm_epsilon);
    for (index, (gain, bias)) in gains.iter_mut().zip(&op.bias[..]).enumerate() {
        let kind = (index / count).min(2);
        let logit = *gain * normaliser * op.scales[kind] + bias;
        *gain = match kind {
            0 => sigmoid(logit) + gain_epsilon,
            1 => 2.0 * sigmoid(logit),
            _ => logit,
        };
    }
    if let Some(mixing) = gains.get_mut(2 * count..) {
        sinkhorn(op.shape, mixing);
    }
    vector::flush_all(gains);
}

/// Makes the rows and the columns sum to 1, in turn.
fn sinkhorn(shape: HyperShape, matrix: &mut [f32]) {
    let HyperShape { streams, sinkhorn_iterations, gain_epsilon, .. } = shape;
    matrix.chunks_mut(streams).for_each(vector::softmax);
    matrix.iter_mut().for_each(|gain| *gain += gain_epsilon);
    let mut normalise = |line_stride: usize, step: usize| {
        for line in 0..streams {
            let cells = (0..streams).map(|cell| line * line_stride + cell * step);
            let total = cells.clone().map(|cell| matrix[cell]).sum::<f32>() + gain_epsilon;
            cells.for_each(|cell| matrix[cell] /= total);
        }
    };
    normalise(1, streams);
    for _ in 1..sinkhorn_iterations {
        normalise(streams, 1);
        normalise(1, streams);
    }
}

pub(super) fn sum(streams: &[f32], gains: Option<&[f32]>, sum: &mut [f32]) {
    let share = 1.0 / (streams.len() / sum.len()) as f32;
    for (index, stream) in streams.chunks(sum.len()).enumerate() {
        vector::add_scaled(sum, gains.map_or(share, |gains| gains[index]), stream);
    }
}

pub(super) fn mix(streams: &mut [f32], gains: &[f32], output: &[f32]) {
    let count = streams.len() / output.len();
    let (write_gains, mixing) = gains[count..].split_at(count);
    let mut before = AlignedScratch::new(streams.len());
    before.copy_from_slice(streams);
    for (to, stream) in streams.chunks_mut(output.len()).enumerate() {
        let gain = write_gains[to];
        vector::combine(stream, output, |_, output| gain * output);
        for (from, before) in before.chunks(output.len()).enumerate() {
            vector::add_scaled(stream, mixing[from * count + to], before);
        }
    }
}

pub(super) fn gate_by_agreement(keys: &mut [f32], queries: &[f32], value: &[f32]) {
    for (key, query) in keys.chunks_mut(value.len()).zip(queries.chunks(value.len())) {
        let score = vector::dot(key, query) / (value.len() as f32).sqrt();
        let root = if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt().copysign(score) };
        let gate = sigmoid(root);
        vector::combine(key, value, |_, value| gate * value);
    }
}

pub(super) fn attend<'a>(
    residuals: impl Iterator<Item = &'a [f32]> + Clone,
    query: &[f32],
    epsilon: f32,
    out: &mut [f32],
) {
    let score = |residual| vector::dot(residual, query) * inverse_rms(residual, epsilon);
    let mut weights: Few<f32> = residuals.clone().map(score).collect();
    vector::softmax(&mut weights);
    vector::flush_all(&mut weights);
    residuals.zip(weights).for_each(|(residual, weight)| vector::add_scaled(out, weight, residual));
}
