//! The residual stream, and the ways in which a sublayer is connected to it.

use coli_device::ops::{Norm, ResidualAttention};
use coli_device::{Device, Tensor};

use super::mixer::Context;
use super::norm::rms_norm;
use crate::scope::Scope;

/// What flows from sublayer to sublayer.
pub struct Stream {
    /// With hyper-connections, a row is several streams side by side.
    pub hidden: Tensor,
    /// What connections have set aside for later ones: the sums of [`AttentionResidual`]s, or the
    /// gains of a delayed hyper-connection.
    pub finished: Vec<Tensor>,
}

/// A sublayer's normalised input, and any gains with which its output is to be written.
pub struct Branch {
    pub input: Tensor,
    pub gains: Tensor,
}

impl From<Tensor> for Branch {
    fn from(input: Tensor) -> Self {
        Self { input, gains: Tensor::default() }
    }
}

pub trait Connection: Send + Sync {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch;

    fn write(&self, ctx: &mut Context, stream: &mut Stream, gains: &Tensor, output: Tensor);

    /// The most f32 values that it holds for each token.
    fn scratch_values(&self) -> usize {
        0
    }
}

/// What most families call the norms before the mixer and the feed-forward part.
pub const INPUT_NORM: &str = "input_layernorm";
pub const POST_ATTENTION_NORM: &str = "post_attention_layernorm";

/// The usual connection: normalise, run the sublayer, add.
pub struct PreNorm {
    pub norm: Norm,
    pub output_scale: f32,
}

impl From<Norm> for PreNorm {
    fn from(norm: Norm) -> Self {
        Self { norm, output_scale: 1.0 }
    }
}

impl Connection for PreNorm {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        device.normed(&self.norm, &stream.hidden).into()
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, _: &Tensor, output: Tensor) {
        ctx.device.add_scaled(&mut stream.hidden, self.output_scale, &output);
    }
}

/// Reads a softmax-weighted mix of the finished sums of earlier layers and the running one.
pub struct AttentionResidual {
    attention: ResidualAttention,
    norm: Norm,
    /// Whether this layer's output begins a new running sum.
    pub restarts: bool,
    scratch_values: usize,
}

impl AttentionResidual {
    /// The tensors `{name}_norm` and `{name}_proj`, at a place where `finished` sums exist.
    pub fn new(
        scope: &Scope,
        name: &str,
        norm: &str,
        hidden: usize,
        epsilon: f32,
        finished: usize,
    ) -> Self {
        let attention = ResidualAttention {
            key_norm_weight: scope.vector(&format!("{name}_norm.weight"), &[hidden]),
            query: scope.vector(&format!("{name}_proj.weight"), &[1, hidden]),
            epsilon,
        };
        let norm = rms_norm(scope, norm, hidden, epsilon);
        Self { attention, norm, restarts: false, scratch_values: finished * hidden }
    }
}

impl Connection for AttentionResidual {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        let sums: Vec<_> = stream.finished.iter().chain([&stream.hidden]).collect();
        let mut mixed = device.residual_attention(&self.attention, &sums);
        device.norm(&self.norm, &mut mixed);
        mixed.into()
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, _: &Tensor, output: Tensor) {
        if self.restarts {
            stream.finished.push(std::mem::replace(&mut stream.hidden, output));
        } else {
            ctx.device.add(&mut stream.hidden, &output);
        }
    }

    fn scratch_values(&self) -> usize {
        self.scratch_values
    }
}
