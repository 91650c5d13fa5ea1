//! The residual stream, and the ways in which a sublayer is connected to it.

use coli_kernels::{Rows, vector};

use super::norm::{RmsNorm, inverse_rms};
use crate::model::{Batch, Compute, Scope, Vector};

/// What flows from sublayer to sublayer.
pub struct Stream {
    /// With hyper-connections, a row is several streams side by side.
    pub rows: Rows,
    /// Sums that [`AttentionResidual`]s have set aside.
    finished: Vec<Rows>,
}

impl Stream {
    pub fn new(embedded: Rows, copies: usize) -> Self {
        let repeated = || embedded.iter().flat_map(|row| row.repeat(copies)).collect();
        let rows = match copies {
            1 => embedded,
            _ => Rows::from_values(copies * embedded.width(), repeated()),
        };
        Self { rows, finished: Vec::new() }
    }

    pub fn select(&self, rows: &[usize]) -> Self {
        let select = |all: &Rows| all.select(rows.iter().copied());
        Self { rows: select(&self.rows), finished: self.finished.iter().map(select).collect() }
    }
}

pub trait Connection: Send + Sync {
    /// The sublayer's normalised input, and any gains that [`Self::write`] needs.
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows);

    fn write(
        &self,
        compute: Compute,
        stream: &mut Stream,
        batch: &mut Batch,
        gains: &Rows,
        output: Rows,
    );

    /// The most f32 values that it holds for each token.
    fn scratch_values(&self) -> usize {
        0
    }
}

/// The usual connection: normalise, run the sublayer, add.
pub struct PreNorm {
    pub norm: RmsNorm,
    pub output_scale: f32,
}

impl From<RmsNorm> for PreNorm {
    fn from(norm: RmsNorm) -> Self {
        Self { norm, output_scale: 1.0 }
    }
}

/// What most families call the norms before the mixer and the feed-forward part.
pub const BLOCK_NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];

impl Connection for PreNorm {
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows) {
        (self.norm.forward(compute, &stream.rows), Rows::default())
    }

    fn write(&self, compute: Compute, stream: &mut Stream, _: &mut Batch, _: &Rows, output: Rows) {
        stream.rows.add_scaled(compute.thread_pool, self.output_scale, &output);
    }
}

/// Reads a softmax-weighted mix of the finished sums of earlier layers and the running one.
pub struct AttentionResidual {
    key_weight: Vector,
    query: Vector,
    epsilon: f32,
    norm: RmsNorm,
    /// Its output begins a new running sum.
    restarts: bool,
    scratch_values: usize,
}

impl AttentionResidual {
    /// The tensors `{name}_norm` and `{name}_proj`, at a place where `finished` sums exist.
    pub fn new(
        scope: &Scope,
        (name, norm): (&str, &str),
        (hidden, epsilon): (usize, f32),
        finished: usize,
    ) -> Self {
        Self {
            key_weight: scope.vector(&format!("{name}_norm.weight"), &[hidden]),
            query: scope.vector(&format!("{name}_proj.weight"), &[1, hidden]),
            epsilon,
            norm: RmsNorm::new(scope, norm, hidden, epsilon),
            restarts: false,
            scratch_values: finished * hidden,
        }
    }

    pub fn restarting(self, restarts: bool) -> Self {
        Self { restarts, ..self }
    }
}

impl Connection for AttentionResidual {
    fn read(&self, compute: Compute, stream: &Stream) -> (Rows, Rows) {
        let mut query = self.query.to_vec();
        vector::multiply(&mut query, &self.key_weight);
        let mut mixed = Rows::zeros(stream.rows.len(), stream.rows.width());
        mixed.update(compute.thread_pool, |index, row| {
            let sums = || stream.finished.iter().chain([&stream.rows]).map(|sums| &sums[index]);
            let score = |sum| vector::dot(sum, &query) * inverse_rms(sum, self.epsilon);
            let mut weights: Vec<f32> = sums().map(score).collect();
            vector::softmax(&mut weights);
            sums().zip(weights).for_each(|(sum, weight)| vector::add_scaled(row, weight, sum));
            self.norm.apply(row);
        });
        (mixed, Rows::default())
    }

    fn write(&self, compute: Compute, stream: &mut Stream, _: &mut Batch, _: &Rows, output: Rows) {
        if self.restarts {
            stream.finished.push(std::mem::replace(&mut stream.rows, output));
        } else {
            stream.rows.add(compute.thread_pool, &output);
        }
    }

    fn scratch_values(&self) -> usize {
        self.scratch_values
    }
}
