//! The gated MLP of dense layers and shared experts.

use coli_checkpoint::expert::ExpertNames;
use coli_device::ops::Unary;
use coli_device::{Device, Tensor, Vector, Weight};
use coli_kernels::Activation;

use crate::quant::Role;
use crate::scope::Scope;

/// What a family calls an MLP's three matrices.
#[derive(Clone, Copy)]
pub struct MlpNames {
    gate: &'static str,
    up: &'static str,
    down: &'static str,
}

impl MlpNames {
    pub const PROJECTIONS: Self = Self { gate: "gate_proj", up: "up_proj", down: "down_proj" };
    pub const NUMBERED: Self = Self { gate: "w1", up: "w3", down: "w2" };

    /// The routed experts under `scope`: one by one, or stacked as `transformers` holds them.
    pub fn experts(self, scope: &Scope) -> ExpertNames {
        let (gate_up, down) = ("experts.gate_up_proj".to_owned(), "experts.down_proj".to_owned());
        if scope.has(&gate_up) == Some(true) {
            return ExpertNames::Stacked { gate_up, down, interleaved: false };
        }
        let tensor = |name| format!("experts.{{e}}.{name}.weight");
        ExpertNames::Separate {
            gate: tensor(self.gate),
            up: tensor(self.up),
            down: tensor(self.down),
        }
    }
}

pub struct Mlp {
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
    pub activation: Activation,
    /// One number that multiplies the output.
    pub scale: Option<Vector>,
}

impl Mlp {
    pub fn new(
        scope: &Scope,
        names: MlpNames,
        hidden: usize,
        inner: usize,
        activation: Activation,
    ) -> Self {
        Self {
            gate: scope.linear(names.gate, inner, hidden, Role::Bulk),
            up: scope.linear(names.up, inner, hidden, Role::Bulk),
            down: scope.linear(names.down, hidden, inner, Role::Bulk),
            activation,
            scale: None,
        }
    }

    pub fn forward(&self, device: &dyn Device, x: &Tensor) -> Tensor {
        self.finish(device, device.linears([&self.gate, &self.up], x))
    }

    /// Goes on from the products with [`Self::gate`] and [`Self::up`].
    pub fn finish(&self, device: &dyn Device, [mut inner, up]: [Tensor; 2]) -> Tensor {
        device.glu(self.activation, &mut inner, &up);
        drop(up);
        let mut output = device.linear(&self.down, &inner);
        self.scale.iter().for_each(|scale| device.map(Unary::Scale(scale[0]), &mut output));
        output
    }

    pub fn scratch_values(&self) -> usize {
        2 * self.gate.rows
    }
}
