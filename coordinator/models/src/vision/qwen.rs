//! The tower of Qwen3.5 and its successors: learned positions, LayerNorm and plain GELU MLPs.

use anyhow::{Result, ensure};
use coli_device::ops::{Norm, Sections, Unary};
use coli_device::{Device, Tensor};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Design;
use super::layers::{
    Block, Layers, Linear, MERGED, Merger, Mlp, PatchEmbedding, PositionTable, Sizes,
};
use crate::config::{REMEDY, only, parse};
use crate::layers::norm::layer_norm;
use crate::scope::Scope;

const EPSILON: f32 = 1e-6;

pub const DESIGN: Design = Design {
    families: &["qwen3_5_moe", "qwen4_exp", "qwen4_moe"],
    declare,
    projectors: &["qwen3vl_merger"],
    placeholder: "<|image_pad|>",
    sections: Some(Sections([11, 11, 10])),
};

#[derive(Deserialize)]
struct Config {
    num_position_embeddings: usize,
}

fn declare(json: &Value, tower: &Scope) -> Result<Layers> {
    only(json, "hidden_act", "gelu_pytorch_tanh")?;
    only(json, "deepstack_visual_indexes", json!([]))?;
    let (sizes, cells) = (Sizes::parse(json)?, parse::<Config>(json)?.num_position_embeddings);
    let (width, side) = (sizes.hidden_size, cells.isqrt());
    ensure!(
        side > 0 && side * side == cells,
        "config.json's {cells} position embeddings are no square; {REMEDY}"
    );
    let mlp = |scope: &Scope, [cols, inner, rows]: [usize; 3], activation| Mlp::Plain {
        up: Linear::biased(scope, "linear_fc1", inner, cols),
        activation,
        down: Linear::biased(scope, "linear_fc2", rows, inner),
    };
    let table = PositionTable { cells: tower.vector("pos_embed.weight", &[cells, width]), side };
    let blocks = tower.at("blocks").layers(sizes.depth, |_, scope| {
        let mlp = mlp(&scope.at("mlp"), [width, sizes.intermediate_size, width], Unary::TanhGelu);
        Block::new(&scope, sizes, |name| layer_norm(&scope, name, width, EPSILON), mlp)
    })?;
    let (scope, merged) = (tower.at("merger"), MERGED * width);
    let merger = Box::new(Concatenation {
        norm: layer_norm(&scope, "norm", width, EPSILON),
        mlp: mlp(&scope, [merged, merged, sizes.out_hidden_size], Unary::Gelu),
    });
    Ok(Layers { sizes, embedding: PatchEmbedding::new(tower, sizes, Some(table)), blocks, merger })
}

struct Concatenation {
    /// This normalises each patch on its own.
    norm: Norm,
    mlp: Mlp,
}

impl Merger for Concatenation {
    fn forward(&self, device: &dyn Device, mut blocks: Tensor) -> Tensor {
        device.norm(&self.norm, &mut blocks);
        self.mlp.forward(device, &blocks)
    }
}
