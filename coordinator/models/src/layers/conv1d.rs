//! Declaring short causal convolutions.

use anyhow::Result;
use coli_device::ops::{Conv1d, ConvOutput, ConvShape};

use crate::config::within;
use crate::scope::Scope;

/// `key` is the config's name for the number of taps.
pub fn conv_shape(key: &str, taps: usize, output: ConvOutput) -> Result<ConvShape> {
    Ok(ConvShape { taps: within(key, taps, 1..=64)?, dilation: 1, output })
}

pub fn conv1d(scope: &Scope, name: &str, channels: usize, shape: ConvShape) -> Conv1d {
    let weights = scope.at(name).vector("weight", &[channels, 1, shape.taps]);
    Conv1d { shape, weights, history: scope.recurrent_state(shape.reach() * channels, channels) }
}
