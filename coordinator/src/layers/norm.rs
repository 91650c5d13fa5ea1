//! Normalisation.

use coli_common::{Rows, vector};

use crate::model::{Compute, Scope, Vector};

/// RMSNorm. A row that is wider than the weight is normalised in pieces, as heads are.
pub struct RmsNorm {
    weight: Vector,
    epsilon: f32,
}

impl RmsNorm {
    pub fn new(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Self {
        Self { weight: scope.vector(&format!("{name}.weight"), &[width]), epsilon }
    }

    pub fn apply(&self, row: &mut [f32]) {
        let weight = &self.weight[..];
        for piece in row.chunks_mut(weight.len()) {
            vector::rms_normalise(piece, self.epsilon);
            vector::multiply(piece, weight);
        }
    }

    pub fn forward(&self, compute: Compute, input: &Rows) -> Rows {
        let mut output = input.clone();
        output.update(compute.team, |_, row| self.apply(row));
        output
    }
}
