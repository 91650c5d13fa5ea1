//! Normalisation.

use coli_kernels::{Rows, vector};

use crate::model::{Compute, Scope, Vector};

/// RMSNorm. A row that is wider than the weight is normalised in pieces, as heads are.
pub struct RmsNorm {
    weight: Vector,
    epsilon: f32,
    piece: usize,
    plus_one: bool,
}

impl RmsNorm {
    pub fn new(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Self {
        let weight = scope.vector(&format!("{name}.weight"), &[width]);
        Self { weight, epsilon, piece: width, plus_one: false }
    }

    /// Multiplies by one more than the stored weight.
    pub fn plus_one(self) -> Self {
        Self { plus_one: true, ..self }
    }

    /// Normalises each `piece` values on their own, under their own part of the weight.
    pub fn in_pieces(self, piece: usize) -> Self {
        Self { piece, ..self }
    }

    pub fn apply(&self, row: &mut [f32]) {
        let weights = self.weight.chunks(self.piece).cycle();
        for (piece, weight) in row.chunks_mut(self.piece).zip(weights) {
            vector::rms_normalise(piece, self.epsilon);
            if self.plus_one {
                vector::combine(piece, weight, |value, weight| value * (1.0 + weight));
            } else {
                vector::multiply(piece, weight);
            }
        }
    }

    pub fn apply_all(&self, compute: Compute, rows: &mut Rows) {
        rows.update(compute.thread_pool, |_, row| self.apply(row));
    }

    pub fn forward(&self, compute: Compute, input: &Rows) -> Rows {
        let mut output = input.clone();
        self.apply_all(compute, &mut output);
        output
    }
}

/// Centres, normalises, scales and shifts.
pub struct LayerNorm {
    scale: RmsNorm,
    bias: Vector,
}

impl LayerNorm {
    pub fn new(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Self {
        let bias = scope.at(name).vector("bias", &[width]);
        Self { scale: RmsNorm::new(scope, name, width, epsilon), bias }
    }

    pub fn apply(&self, row: &mut [f32]) {
        let mean = vector::sum(row) / row.len() as f32;
        vector::map(row, |value| value - mean);
        self.scale.apply(row);
        vector::add_scaled(row, 1.0, &self.bias);
    }
}

/// What an unweighted RMSNorm would multiply `values` by.
pub fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    1.0 / (vector::dot(values, values) / values.len() as f32 + epsilon).sqrt()
}
