//! The parts that towers are made of.

use anyhow::{Result, ensure};
use coli_device::ops::{Norm, Rope, Rotation, Unary};
use coli_device::{Device, KvRun, Tensor, Vector, Weight};
use coli_kernels::{Activation, Rows, vector};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{REMEDY, only, parse, positive};
use crate::layers::rope::unscaled_rope;
use crate::quant::Role;
use crate::scope::Scope;

/// A block of two patches by two becomes one token.
pub const MERGED: usize = 4;
const CHANNELS: usize = 3;
/// A still image fills both frames of a patch.
const FRAMES: usize = 2;
const ROPE_BASE: f64 = 10_000.0;

/// The fields that every `vision_config` has.
#[derive(Clone, Copy, Deserialize)]
pub struct Sizes {
    pub depth: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub out_hidden_size: usize,
    pub patch_size: usize,
}

impl Sizes {
    pub fn parse(json: &Value) -> Result<Self> {
        only(json, "in_channels", CHANNELS)?;
        only(json, "temporal_patch_size", FRAMES)?;
        only(json, "spatial_merge_size", MERGED.isqrt())?;
        let sizes: Self = parse(json)?;
        let Self { hidden_size, num_heads, .. } = sizes;
        positive(&[("hidden_size", hidden_size), ("num_heads", num_heads)])?;
        ensure!(
            hidden_size.is_multiple_of(4 * num_heads) && sizes.head_dim() <= KvRun::MAX_HEAD_DIM,
            "config.json's tower cannot have {num_heads} heads over a width of {hidden_size}; {REMEDY}"
        );
        Ok(sizes)
    }

    pub fn head_dim(self) -> usize {
        self.hidden_size / self.num_heads
    }

    /// The values of one patch.
    pub fn patch_len(self) -> usize {
        CHANNELS * FRAMES * self.patch_size * self.patch_size
    }
}

pub struct Layers {
    pub sizes: Sizes,
    pub embedding: PatchEmbedding,
    pub blocks: Vec<Block>,
    pub merger: Box<dyn Merger>,
}

/// The way from a row with a block's four patches, side by side, to that block's token.
pub trait Merger: Send + Sync {
    fn forward(&self, device: &dyn Device, blocks: Tensor) -> Tensor;
}

pub struct Linear {
    weight: Weight,
    bias: Option<Vector>,
}

impl Linear {
    pub fn plain(scope: &Scope, name: &str, rows: usize, cols: usize) -> Self {
        Self { weight: scope.linear(name, rows, cols, Role::Wide), bias: None }
    }

    pub fn biased(scope: &Scope, name: &str, rows: usize, cols: usize) -> Self {
        let bias = Some(scope.at(name).vector("bias", &[rows]));
        Self { bias, ..Self::plain(scope, name, rows, cols) }
    }

    pub fn forward(&self, device: &dyn Device, x: &Tensor) -> Tensor {
        let mut output = device.linear(&self.weight, x);
        self.bias.iter().for_each(|bias| device.add_bias(bias, &mut output));
        output
    }
}

pub enum Mlp {
    Plain { up: Linear, activation: Unary, down: Linear },
    Gated { gate: Linear, up: Linear, activation: Activation, down: Linear },
}

impl Mlp {
    pub fn forward(&self, device: &dyn Device, x: &Tensor) -> Tensor {
        match self {
            Self::Plain { up, activation, down } => {
                let mut inner = up.forward(device, x);
                device.map(*activation, &mut inner);
                down.forward(device, &inner)
            }
            Self::Gated { gate, up, activation, down } => {
                let mut inner = gate.forward(device, x);
                device.glu(*activation, &mut inner, &up.forward(device, x));
                down.forward(device, &inner)
            }
        }
    }
}

/// An image's size in patches, which come block by block.
#[derive(Clone, Copy)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    /// A patch's row and column.
    fn place(self, patch: usize) -> [usize; 2] {
        let (block, within, blocks) = (patch / MERGED, patch % MERGED, self.columns / 2);
        [block / blocks * 2 + within / 2, block % blocks * 2 + within % 2]
    }
}

/// Some consecutive patches of an image.
#[derive(Clone, Copy)]
pub struct Band {
    pub grid: Grid,
    pub first: usize,
    pub len: usize,
}

impl Band {
    fn places(self) -> impl Iterator<Item = [usize; 2]> {
        (self.first..self.first + self.len).map(move |patch| self.grid.place(patch))
    }
}

/// A learned embedding for each cell of a square, which is stretched over the image.
pub struct PositionTable {
    pub cells: Vector,
    pub side: usize,
}

impl PositionTable {
    /// The two cells around a patch along one axis, each with its share.
    fn neighbours(&self, patch: usize, patches: usize) -> [(usize, f32); 2] {
        let (steps, scaled) = (patches - 1, patch * (self.side - 1));
        let (before, share) = (scaled / steps, (scaled % steps) as f32 / steps as f32);
        [(before, 1.0 - share), ((before + 1).min(self.side - 1), share)]
    }

    fn sample(&self, band: Band, width: usize) -> Rows {
        let mut sampled = Rows::zeros(band.len, width);
        for (out, [row, column]) in sampled.iter_mut().zip(band.places()) {
            for (y, of_row) in self.neighbours(row, band.grid.rows) {
                for (x, of_column) in self.neighbours(column, band.grid.columns) {
                    let cell = &self.cells[(y * self.side + x) * width..][..width];
                    vector::add_scaled(out, of_row * of_column, cell);
                }
            }
        }
        sampled
    }
}

pub struct PatchEmbedding {
    projection: Linear,
    /// A GGUF has a matrix for each frame, and `projection` is then the first's.
    second_frame: Option<Weight>,
    positions: Option<PositionTable>,
}

impl PatchEmbedding {
    pub fn new(tower: &Scope, sizes: Sizes, positions: Option<PositionTable>) -> Self {
        let (scope, rows) = (tower.at("patch_embed"), sizes.hidden_size);
        let cols = sizes.patch_len() / if scope.is_gguf() { FRAMES } else { 1 };
        let second_frame = scope
            .is_gguf()
            .then(|| scope.matrix(scope.slice("proj.weight.1", rows, cols), Role::Wide));
        Self { projection: Linear::biased(&scope, "proj", rows, cols), second_frame, positions }
    }

    pub fn forward(&self, device: &dyn Device, band: Band, patches: &Tensor) -> Tensor {
        let mut hidden = match &self.second_frame {
            None => self.projection.forward(device, patches),
            Some(second) => {
                let frame = device.select_columns(patches, CHANNELS, 0..second.cols / CHANNELS);
                let mut sum = self.projection.forward(device, &frame);
                device.add(&mut sum, &device.linear(second, &frame));
                sum
            }
        };
        if let Some(table) = &self.positions {
            let positions = device.write(table.sample(band, hidden.width()));
            device.add(&mut hidden, &positions);
        }
        hidden
    }
}

/// Attention among an image's patches, and then an MLP.
pub struct Block {
    sizes: Sizes,
    attention_norm: Norm,
    qkv: Linear,
    /// The norms of queries and of keys.
    pub head_norms: [Option<Norm>; 2],
    /// This turns half of a head's pairs, once by the row and once by the column.
    rope: Rope,
    output: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
}

impl Block {
    /// `norm` declares a norm of the tower's kind by its name.
    pub fn new(scope: &Scope, sizes: Sizes, norm: impl Fn(&str) -> Norm, mlp: Mlp) -> Result<Self> {
        let width = sizes.hidden_size;
        Ok(Self {
            sizes,
            attention_norm: norm("norm1"),
            qkv: Linear::biased(scope, "attn.qkv", 3 * width, width),
            head_norms: [None, None],
            rope: unscaled_rope(sizes.head_dim() / 2, ROPE_BASE)?,
            output: Linear::biased(scope, "attn.proj", width, width),
            mlp_norm: norm("norm2"),
            mlp,
        })
    }

    /// A band's queries, and its keys and values.
    pub fn project(
        &self,
        device: &dyn Device,
        band: Band,
        hidden: &Tensor,
    ) -> (Tensor, Vec<KvRun>) {
        let (width, head_dim) = (self.sizes.hidden_size, self.sizes.head_dim());
        let joined = self.qkv.forward(device, &device.normed(&self.attention_norm, hidden));
        let [mut queries, mut keys, values] = [0, 1, 2]
            .map(|part| device.select_columns(&joined, 1, part * width..(part + 1) * width));
        drop(joined);
        let by_axis = [0, 1].map(|axis| {
            device.rope_angles(&self.rope, &Vec::from_iter(band.places().map(|place| place[axis])))
        });
        // Each has its cosines and then its sines, which are joined as two heads would be.
        let angles = device.concat(&by_axis.each_ref(), 2);
        for (x, norm) in [&mut queries, &mut keys].into_iter().zip(&self.head_norms) {
            norm.iter().for_each(|norm| device.norm(norm, x));
            device.rope(Rotation::Halves { head_dim }, &angles, x);
        }
        (queries, device.kv_runs(self.sizes.num_heads, &keys, &values))
    }

    /// Takes a band through the rest of the block, given the whole image's keys and values.
    pub fn finish(&self, device: &dyn Device, hidden: &mut Tensor, queries: Tensor, kv: &[KvRun]) {
        let attended = self.output.forward(device, &device.unmasked_attention(&queries, kv));
        device.add(hidden, &attended);
        drop((queries, attended));
        let output = self.mlp.forward(device, &device.normed(&self.mlp_norm, hidden));
        device.add(hidden, &output);
    }
}
