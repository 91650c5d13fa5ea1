//! The connection with a norm on either side of its sublayer.

use coli_device::ops::{Norm, Unary};
use coli_device::{Device, Tensor, Vector};

use super::mixer::Context;
use super::residual::{Branch, Connection, Stream};

pub struct SandwichNorm {
    /// A sublayer without this reads the stream as it is.
    pub before: Option<Norm>,
    pub after: Norm,
    /// One number that then multiplies the whole stream.
    pub stream_scale: Option<Vector>,
}

impl Connection for SandwichNorm {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        let mut input = device.copy(&stream.hidden);
        self.before.iter().for_each(|norm| device.norm(norm, &mut input));
        input.into()
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, _: &Tensor, mut output: Tensor) {
        ctx.device.norm(&self.after, &mut output);
        ctx.device.add(&mut stream.hidden, &output);
        if let Some(scale) = &self.stream_scale {
            ctx.device.map(Unary::Scale(scale[0]), &mut stream.hidden);
        }
    }
}
