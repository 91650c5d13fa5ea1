//! Hyper-connections: several residual streams, which each sublayer reads and writes with gains
//! that depend on the token.

use anyhow::Result;
use coli_kernels::Rows;
use coli_kernels::vector::{self, sigmoid, silu};
use serde::Deserialize;

use super::config::within;
use super::norm::{RmsNorm, inverse_rms};
use super::residual::{Connection, Stream};
use super::scalar::Gate;
use crate::model::{Batch, Compute, Linear, Role, Scope, Vector};

const MAX_STREAMS: usize = 64;

#[derive(Deserialize)]
pub struct HyperConfig {
    hidden_size: usize,
    hc_mult: usize,
    hc_sinkhorn_iters: Option<usize>,
    hc_eps: Option<f32>,
}

/// What all manifold-constrained hyper-connections (mHC) of a model have in common.
#[derive(Clone, Copy)]
pub struct HyperShape {
    pub streams: usize,
    hidden: usize,
    iterations: usize,
    gain_epsilon: f32,
    norm_epsilon: f32,
}

impl HyperConfig {
    pub fn shape(&self, norm_epsilon: f32) -> Result<HyperShape> {
        Ok(HyperShape {
            streams: within("hc_mult", self.hc_mult, 1..=MAX_STREAMS)?,
            hidden: self.hidden_size,
            iterations: within(
                "hc_sinkhorn_iters",
                self.hc_sinkhorn_iters.unwrap_or(20),
                1..=1000,
            )?,
            gain_epsilon: self.hc_eps.unwrap_or(1e-6),
            norm_epsilon,
        })
    }
}

/// An mHC. A token's gains are one per stream to read, one per stream to write, and then a doubly
/// stochastic matrix that mixes the streams.
pub struct HyperConnection {
    shape: HyperShape,
    /// Without it the streams are averaged.
    projection: Option<Projection>,
    norm: RmsNorm,
}

struct Projection {
    matrix: Linear,
    bias: Vector,
    /// One for each kind of gain.
    scales: Vector,
}

impl HyperShape {
    /// A block's two connections, given the names of their norms.
    pub fn connections(self, scope: &Scope, [first, second]: [&str; 2]) -> [HyperConnection; 2] {
        let gains = (2 + self.streams) * self.streams;
        [("hc_attn", first), ("hc_ffn", second)].map(|(name, norm)| HyperConnection {
            projection: Some(self.projection(scope, name, gains, 3)),
            ..self.mean(scope, norm)
        })
    }

    /// An exit that weighs the streams.
    pub fn head(self, scope: &Scope, norm: &str) -> HyperConnection {
        let projection = Some(self.projection(scope, "hc_head", self.streams, 1));
        HyperConnection { projection, ..self.mean(scope, norm) }
    }

    /// An exit that averages the streams.
    pub fn mean(self, scope: &Scope, norm: &str) -> HyperConnection {
        let norm = RmsNorm::new(scope, norm, self.hidden, self.norm_epsilon);
        HyperConnection { shape: self, projection: None, norm }
    }

    fn projection(self, scope: &Scope, name: &str, gains: usize, kinds: usize) -> Projection {
        let slice = scope.slice(&format!("{name}_fn"), gains, self.streams * self.hidden);
        Projection {
            matrix: scope.matrix(slice, Role::Wide),
            bias: scope.vector(&format!("{name}_base"), &[gains]),
            scales: scope.vector(&format!("{name}_scale"), &[kinds]),
        }
    }

    /// Sinkhorn's iteration: rows and columns are made to sum to 1 in turn.
    fn balance(self, matrix: &mut [f32]) {
        let Self { streams, iterations, gain_epsilon, .. } = self;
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
        for _ in 1..iterations {
            normalise(streams, 1);
            normalise(1, streams);
        }
    }
}

impl HyperConnection {
    fn gains(&self, compute: Compute, rows: &Rows) -> Rows {
        let HyperShape { streams, gain_epsilon, norm_epsilon, .. } = self.shape;
        let Some(Projection { matrix, bias, scales }) = &self.projection else {
            return Rows::from_values(streams, vec![1.0 / streams as f32; rows.len() * streams]);
        };
        let mut gains = matrix.forward(compute, rows);
        compute.thread_pool.for_each(gains.iter_mut().zip(rows.iter()), |(gains, row)| {
            // The norm has no weight, so it can follow the projection.
            let normaliser = inverse_rms(row, norm_epsilon);
            for (index, (gain, bias)) in gains.iter_mut().zip(&bias[..]).enumerate() {
                let kind = (index / streams).min(2);
                let logit = *gain * normaliser * scales[kind] + bias;
                *gain = match kind {
                    0 => sigmoid(logit) + gain_epsilon,
                    1 => 2.0 * sigmoid(logit),
                    _ => logit,
                };
            }
            if let Some(mixing) = gains.get_mut(2 * streams..) {
                self.shape.balance(mixing);
            }
        });
        gains
    }
}

impl Connection for HyperConnection {
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows) {
        let (hidden, gains) = (self.shape.hidden, self.gains(compute, &stream.rows));
        let mut input = Rows::zeros(stream.rows.len(), hidden);
        input.update(compute.thread_pool, |index, row| {
            for (stream, &gain) in stream.rows[index].chunks(hidden).zip(&gains[index]) {
                vector::add_scaled(row, gain, stream);
            }
            self.norm.apply(row);
        });
        (input, gains)
    }

    fn write(
        &self,
        compute: Compute,
        stream: &mut Stream,
        _: &mut Batch,
        gains: &Rows,
        output: Rows,
    ) {
        let HyperShape { streams, hidden, .. } = self.shape;
        stream.rows.update(compute.thread_pool, |index, row| {
            let (before, (written, mixing)) =
                (row.to_vec(), gains[index][streams..].split_at(streams));
            for (to, stream) in row.chunks_mut(hidden).enumerate() {
                let gain = written[to];
                vector::combine(stream, &output[index], |_, output| gain * output);
                for (from, before) in before.chunks(hidden).enumerate() {
                    vector::add_scaled(stream, mixing[from * streams + to], before);
                }
            }
        });
    }

    fn scratch_values(&self) -> usize {
        self.shape.streams * self.shape.hidden
    }
}

/// Streams that never mix. Each value is read through a gate of its own.
pub struct GatedStreams {
    streams: usize,
    hidden: usize,
    norm: RmsNorm,
    down: Linear,
    up: Linear,
    /// An exit has none.
    write_gains: Option<Linear>,
}

impl GatedStreams {
    pub fn exit(scope: &Scope, [streams, hidden, rank]: [usize; 3], epsilon: f32) -> Result<Self> {
        let width = within("hc_count", streams, 1..=MAX_STREAMS)? * hidden;
        Ok(Self {
            streams,
            hidden,
            norm: RmsNorm::new(scope, "hc_norm", width, epsilon).plus_one().in_pieces(hidden),
            down: scope.linear("input_mix_weight_down", rank, width, Role::Sensitive),
            up: scope.linear("input_mix_weight_up", width, rank, Role::Sensitive),
            write_gains: None,
        })
    }

    /// `sizes` are the streams' count and width, and the rank of the gates.
    pub fn new(scope: &Scope, sizes: [usize; 3], epsilon: f32) -> Result<Self> {
        let (exit, [streams, hidden, _]) = (Self::exit(scope, sizes, epsilon)?, sizes);
        let gains = scope.linear("block_inject_weight", streams, streams * hidden, Role::Wide);
        Ok(Self { write_gains: Some(gains), ..exit })
    }
}

impl Connection for GatedStreams {
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows) {
        let share = 1.0 / self.streams as f32;
        let mut normed = self.norm.forward(compute, &stream.rows);
        let [mut low_rank, mut gains] = match &self.write_gains {
            Some(gains) => Linear::forward_all(compute, [&self.down, gains], &normed),
            None => [self.down.forward(compute, &normed), Rows::default()],
        };
        vector::map(low_rank.values_mut(), |value| silu(value * share));
        vector::map(gains.values_mut(), |value| 2.0 * sigmoid(value * share));
        let gates = self.up.forward(compute, &low_rank);
        normed.update(compute.thread_pool, |index, row| Gate::Sigmoid.apply(row, &gates[index]));
        let mut input = Rows::zeros(normed.len(), self.hidden);
        input.update(compute.thread_pool, |index, row| {
            normed[index]
                .chunks(self.hidden)
                .for_each(|gated| vector::add_scaled(row, share, gated));
        });
        (input, gains)
    }

    fn write(
        &self,
        compute: Compute,
        stream: &mut Stream,
        _: &mut Batch,
        gains: &Rows,
        output: Rows,
    ) {
        stream.rows.update(compute.thread_pool, |index, row| {
            for (stream, &gain) in row.chunks_mut(self.hidden).zip(&gains[index]) {
                vector::add_scaled(stream, gain, &output[index]);
            }
        });
    }

    fn scratch_values(&self) -> usize {
        2 * self.streams * self.hidden
    }
}
