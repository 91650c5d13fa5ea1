//! Hyper-connections: several residual streams, which each sublayer reads and writes with gains
//! that depend on the token.

use anyhow::Result;
use coli_device::ops::{HyperGains, HyperShape, Norm, Unary};
use coli_device::{Device, Gate, Tensor, Weight};
use serde::Deserialize;
use serde_json::Value;

use super::mixer::Context;
use super::norm::{rms_norm, zero_centred_norm};
use super::residual::{Branch, Connection, Stream};
use crate::config::{parse, within};
use crate::quant::Role;
use crate::scope::Scope;

const MAX_STREAMS: usize = 64;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    hc_mult: usize,
    hc_sinkhorn_iters: Option<usize>,
    hc_eps: Option<f32>,
}

/// Declares a model's manifold-constrained hyper-connections (mHC).
pub struct Mhc {
    pub shape: HyperShape,
    hidden: usize,
}

pub struct HyperConnection {
    streams: usize,
    /// Without a projection to gains, the streams are averaged.
    projection: Option<(Weight, HyperGains)>,
    norm: Norm,
}

impl Mhc {
    pub fn parse(json: &Value, norm_epsilon: f32) -> Result<Self> {
        let config: Config = parse(json)?;
        let iterations = config.hc_sinkhorn_iters.unwrap_or(20);
        let shape = HyperShape {
            streams: within("hc_mult", config.hc_mult, 1..=MAX_STREAMS)?,
            sinkhorn_iterations: within("hc_sinkhorn_iters", iterations, 1..=1000)?,
            gain_epsilon: config.hc_eps.unwrap_or(1e-6),
            norm_epsilon,
        };
        Ok(Self { shape, hidden: config.hidden_size })
    }

    /// A sublayer's connection, whose tensors start with `name`.
    pub fn connection(&self, scope: &Scope, name: &str, norm: &str) -> HyperConnection {
        let gains = (2 + self.shape.streams) * self.shape.streams;
        let projection = Some(self.projection(scope, name, gains, 3));
        HyperConnection { projection, ..self.mean(scope, norm) }
    }

    /// An exit that weighs the streams.
    pub fn head(&self, scope: &Scope, norm: &str) -> HyperConnection {
        let name = if scope.has("hc_head.hc_fn") == Some(true) { "hc_head.hc" } else { "hc_head" };
        let projection = Some(self.projection(scope, name, self.shape.streams, 1));
        HyperConnection { projection, ..self.mean(scope, norm) }
    }

    /// An exit that averages the streams.
    pub fn mean(&self, scope: &Scope, norm: &str) -> HyperConnection {
        let norm = rms_norm(scope, norm, self.hidden, self.shape.norm_epsilon);
        HyperConnection { streams: self.shape.streams, projection: None, norm }
    }

    /// A connection that is read with the gains of the one before. An exit has no `name`.
    pub fn delayed(&self, scope: &Scope, name: Option<&str>, norm: &str) -> DelayedConnection {
        DelayedConnection(match name {
            Some(name) => self.connection(scope, name, norm),
            None => self.mean(scope, norm),
        })
    }

    fn projection(
        &self,
        scope: &Scope,
        name: &str,
        gains: usize,
        kinds: usize,
    ) -> (Weight, HyperGains) {
        let slice = scope.slice(&format!("{name}_fn"), gains, self.shape.streams * self.hidden);
        let bias = scope.vector(&format!("{name}_base"), &[gains]);
        let scales = scope.vector(&format!("{name}_scale"), &[kinds]);
        (scope.matrix(slice, Role::Wide), HyperGains { shape: self.shape, bias, scales })
    }
}

impl HyperConnection {
    fn gains(&self, device: &dyn Device, stream: &Stream) -> Option<Tensor> {
        let (weight, op) = self.projection.as_ref()?;
        let mut gains = device.linear(weight, &stream.hidden);
        device.hyper_gains(op, &stream.hidden, &mut gains);
        Some(gains)
    }
}

impl Connection for HyperConnection {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        let gains = self.gains(device, stream);
        let mut input = device.sum_streams(&stream.hidden, self.streams, gains.as_ref());
        device.norm(&self.norm, &mut input);
        Branch { input, gains: gains.unwrap_or_default() }
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, gains: &Tensor, output: Tensor) {
        ctx.device.mix_streams(&mut stream.hidden, gains, &output);
    }

    fn scratch_values(&self) -> usize {
        self.streams * self.norm.group
    }
}

/// Its gains for reading serve the next sublayer. The first of a model reads one stream alone.
pub struct DelayedConnection(HyperConnection);

impl Connection for DelayedConnection {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        let HyperConnection { streams, norm, .. } = &self.0;
        let mut input = match stream.finished.last() {
            Some(gains) => device.sum_streams(&stream.hidden, *streams, Some(gains)),
            None => device.select_columns(&stream.hidden, 1, 0..norm.group),
        };
        device.norm(norm, &mut input);
        input.into()
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, _: &Tensor, output: Tensor) {
        let gains = self.0.gains(ctx.device, stream).expect("an exit is only read");
        self.0.write(ctx, stream, &gains, output);
        stream.finished = vec![gains];
    }

    fn scratch_values(&self) -> usize {
        self.0.scratch_values()
    }
}

#[derive(Deserialize)]
pub struct GatedStreamsConfig {
    hidden_size: usize,
    pub hc_count: usize,
    hc_lowrank: usize,
}

/// Streams that never mix. Each value is read through a gate of its own.
pub struct GatedStreams {
    streams: usize,
    norm: Norm,
    down: Weight,
    up: Weight,
    /// An exit only reads, and has none.
    write_gains: Option<Weight>,
}

impl GatedStreams {
    pub fn exit(scope: &Scope, config: &GatedStreamsConfig, epsilon: f32) -> Result<Self> {
        let streams = within("hc_count", config.hc_count, 1..=MAX_STREAMS)?;
        let (group, rank) = (config.hidden_size, config.hc_lowrank);
        Ok(Self {
            streams,
            norm: Norm { group, ..zero_centred_norm(scope, "hc_norm", streams * group, epsilon) },
            down: scope.linear("input_mix_weight_down", rank, streams * group, Role::Sensitive),
            up: scope.linear("input_mix_weight_up", streams * group, rank, Role::Sensitive),
            write_gains: None,
        })
    }

    pub fn new(scope: &Scope, config: &GatedStreamsConfig, epsilon: f32) -> Result<Self> {
        let exit = Self::exit(scope, config, epsilon)?;
        let gains = scope.linear("block_inject_weight", exit.streams, exit.down.cols, Role::Wide);
        Ok(Self { write_gains: Some(gains), ..exit })
    }
}

impl Connection for GatedStreams {
    fn read(&self, device: &dyn Device, stream: &Stream) -> Branch {
        let share = Unary::Scale(1.0 / self.streams as f32);
        let mut normed = device.normed(&self.norm, &stream.hidden);
        let [mut low_rank, mut gains] = match &self.write_gains {
            Some(gains) => device.linears([&self.down, gains], &normed),
            None => [device.linear(&self.down, &normed), Tensor::default()],
        };
        for op in [share, Unary::Silu] {
            device.map(op, &mut low_rank);
        }
        for op in [share, Unary::Sigmoid, Unary::Scale(2.0)] {
            device.map(op, &mut gains);
        }
        device.gate(Gate::Sigmoid, &mut normed, &device.linear(&self.up, &low_rank));
        Branch { input: device.sum_streams(&normed, self.streams, None), gains }
    }

    fn write(&self, ctx: &mut Context, stream: &mut Stream, gains: &Tensor, output: Tensor) {
        ctx.device.add_to_streams(&mut stream.hidden, gains, &output);
    }

    fn scratch_values(&self) -> usize {
        2 * self.down.cols
    }
}
