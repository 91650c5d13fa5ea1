//! The input of a draft layer (multi-token prediction).

use coli_device::ops::Norm;
use coli_device::{Device, Tensor, Weight};

use crate::quant::Role;
use crate::scope::Scope;

/// Joins a token's embedding with each stream of the model's state before that token.
pub struct DraftInput {
    pub embedding_norm: Norm,
    pub state_norm: Norm,
    pub projection: Projection,
}

pub enum Projection {
    /// This reads the embedding, and then the state.
    Joined(Weight),
    Apart {
        embedding: Weight,
        state: Weight,
    },
}

impl Projection {
    pub fn joined(scope: &Scope, name: &str, hidden: usize) -> Self {
        Self::Joined(scope.linear(name, hidden, 2 * hidden, Role::Sensitive))
    }

    /// `names` are those of the embedding's matrix and of the state's.
    pub fn apart(scope: &Scope, names: [&str; 2], hidden: usize) -> Self {
        let [embedding, state] =
            names.map(|name| scope.linear(name, hidden, hidden, Role::Sensitive));
        Self::Apart { embedding, state }
    }
}

impl DraftInput {
    /// Gives as many streams as `states` has.
    pub fn forward(&self, device: &dyn Device, mut embedded: Tensor, mut states: Tensor) -> Tensor {
        device.norm(&self.embedding_norm, &mut embedded);
        device.norm(&self.state_norm, &mut states);
        let hidden = embedded.width();
        if let Projection::Apart { embedding, .. } = &self.projection {
            embedded = device.linear(embedding, &embedded);
        }
        let stream = |first| {
            let own = device.select_columns(&states, 1, first..first + hidden);
            match &self.projection {
                Projection::Joined(both) => {
                    device.linear(both, &device.concat(&[&embedded, &own], 1))
                }
                Projection::Apart { state, .. } => {
                    let mut sum = device.linear(state, &own);
                    device.add(&mut sum, &embedded);
                    sum
                }
            }
        };
        let streams: Vec<_> = (0..states.width()).step_by(hidden).map(stream).collect();
        device.concat(&Vec::from_iter(&streams), 1)
    }
}
