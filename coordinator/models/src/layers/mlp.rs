//! The gated MLP of dense layers and shared experts.

use coli_checkpoint::expert::ExpertNames;
use coli_kernels::{Activation, Rows, vector};

use crate::model::{Compute, Linear, Role, Scope, Vector};

/// What a family calls gate, up and down.
#[derive(Clone, Copy)]
pub struct MlpNames([&'static str; 3]);

impl MlpNames {
    pub const PROJECTIONS: Self = Self(["gate_proj", "up_proj", "down_proj"]);
    pub const NUMBERED: Self = Self(["w1", "w3", "w2"]);

    /// The routed experts under `scope`: one by one, or stacked as `transformers` holds them.
    pub fn experts(self, scope: &Scope) -> ExpertNames {
        let (gate_up, down) = ("experts.gate_up_proj".to_owned(), "experts.down_proj".to_owned());
        if scope.has(&gate_up) == Some(true) {
            return ExpertNames::Stacked { gate_up, down, interleaved: false };
        }
        let [gate, up, down] = self.0.map(|name| format!("experts.{{e}}.{name}.weight"));
        ExpertNames::Separate { gate, up, down }
    }
}

pub struct Mlp {
    /// Gate, up and down.
    pub projections: [Linear; 3],
    pub inner: usize,
    pub activation: Activation,
    /// One number that multiplies the output.
    pub scale: Option<Vector>,
}

impl Mlp {
    pub fn new(
        scope: &Scope,
        MlpNames([gate, up, down]): MlpNames,
        (hidden, inner): (usize, usize),
        activation: Activation,
    ) -> Self {
        let projections = [(gate, inner, hidden), (up, inner, hidden), (down, hidden, inner)]
            .map(|(name, rows, cols)| scope.linear(name, rows, cols, Role::Bulk));
        Self { projections, inner, activation, scale: None }
    }

    pub fn forward(&self, compute: Compute, input: &Rows) -> Rows {
        let [gate, up, down] = &self.projections;
        let [mut inner, up] = Linear::forward_all(compute, [gate, up], input);
        inner.update(compute.thread_pool, |index, row| self.activation.apply(row, &up[index]));
        drop(up);
        let mut output = down.forward(compute, &inner);
        if let Some(scale) = &self.scale {
            vector::scale(output.values_mut(), scale[0]);
        }
        output
    }

    pub fn scratch_values(&self) -> usize {
        2 * self.inner
    }
}
