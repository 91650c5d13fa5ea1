//! GLM-5.3-Flash's tower: RMSNorm, normalised heads and clamped SwiGLU.

use anyhow::Result;
use coli_device::ops::{Norm, Unary};
use coli_device::{Device, Tensor};
use serde::Deserialize;
use serde_json::Value;

use super::Design;
use super::layers::{Block, Layers, Linear, MERGED, Merger, Mlp, PatchEmbedding, Sizes};
use crate::config::{clamped_silu, only, parse};
use crate::layers::norm::{layer_norm, rms_norm};
use crate::scope::Scope;

const EPSILON: f32 = 1e-5;

pub const DESIGN: Design = Design {
    families: &["glm5_next"],
    declare,
    projectors: &["glm5v", "glm5next"],
    placeholder: "<|image|>",
    sections: None,
};

#[derive(Deserialize)]
struct Config {
    projection_intermediate_size: usize,
    rms_norm_eps: Option<f32>,
    swiglu_limit: Option<f32>,
}

fn declare(json: &Value, tower: &Scope) -> Result<Layers> {
    only(json, "hidden_act", "silu")?;
    only(json, "attention_bias", true)?;
    let (sizes, config) = (Sizes::parse(json)?, parse::<Config>(json)?);
    let (epsilon, activation) =
        (config.rms_norm_eps.unwrap_or(EPSILON), clamped_silu(config.swiglu_limit)?);
    let (width, out) = (sizes.hidden_size, sizes.out_hidden_size);
    let mlp = |linear: &dyn Fn(&str, usize, usize) -> Linear, width, inner| Mlp::Gated {
        gate: linear("gate_proj", inner, width),
        up: linear("up_proj", inner, width),
        activation,
        down: linear("down_proj", width, inner),
    };
    let blocks = tower.at("blocks").layers(sizes.depth, |_, scope| {
        let linear = |name: &str, rows, cols| Linear::biased(&scope.at("mlp"), name, rows, cols);
        let mlp = mlp(&linear, width, sizes.intermediate_size);
        let mut block =
            Block::new(&scope, sizes, |name| rms_norm(&scope, name, width, epsilon), mlp)?;
        block.head_norms = ["attn.q_norm", "attn.k_norm"]
            .map(|name| Some(rms_norm(&scope, name, sizes.head_dim(), epsilon)));
        Ok(block)
    })?;
    let scope = tower.at("merger");
    let linear = |name: &str, rows, cols| Linear::plain(&scope, name, rows, cols);
    let merger = Box::new(Downsampling {
        patch_norm: rms_norm(tower, "post_layernorm", width, epsilon),
        convolution: Linear::biased(tower, "downsample", out, MERGED * width),
        projection: linear("proj", out, out),
        norm: layer_norm(&scope, "post_projection_norm", out, EPSILON),
        mlp: mlp(&linear, out, config.projection_intermediate_size),
    });
    Ok(Layers { sizes, embedding: PatchEmbedding::new(tower, sizes, None), blocks, merger })
}

struct Downsampling {
    patch_norm: Norm,
    /// Its columns go by channel, and then by patch.
    convolution: Linear,
    projection: Linear,
    norm: Norm,
    mlp: Mlp,
}

impl Merger for Downsampling {
    fn forward(&self, device: &dyn Device, mut blocks: Tensor) -> Tensor {
        let width = self.patch_norm.group;
        device.norm(&self.patch_norm, &mut blocks);
        let patches: [_; MERGED] = std::array::from_fn(|patch| {
            device.select_columns(&blocks, 1, patch * width..(patch + 1) * width)
        });
        let merged = self.convolution.forward(device, &device.concat(&patches.each_ref(), width));
        drop((blocks, patches));
        let mut projected = self.projection.forward(device, &merged);
        device.norm(&self.norm, &mut projected);
        device.map(Unary::Gelu, &mut projected);
        self.mlp.forward(device, &projected)
    }
}
