//! Grouped-query attention (GQA) with its projections and RoPE.

use anyhow::{Result, ensure};
use coli_device::ops::{Attention, AttentionShape, Norm, Rope, Rotation, Unary};
use coli_device::{Device, Gate, KvLayout, KvShape, Tensor, Vector, Weight, Workspace};
use coli_kernels::format::Element;
use serde::Deserialize;

use super::attention_cost::Reach;
use super::mixer::{Context, Mixer};
use crate::config::{of_layer, positive};
use crate::quant::Role;
use crate::scope::Scope;

#[derive(Clone, Copy, Deserialize)]
pub struct AttentionConfig {
    pub hidden_size: usize,
    num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    #[serde(default)]
    attention_bias: bool,
}

impl AttentionConfig {
    pub fn shape(&self) -> Result<AttentionShape> {
        let heads = self.num_attention_heads;
        positive(&[("num_attention_heads", heads)])?;
        let head_dim = self.head_dim.unwrap_or(self.hidden_size / heads);
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        let scale = 1.0 / (head_dim as f32).sqrt();
        Ok(AttentionShape { heads, kv_heads, head_dim, scale, window: None })
    }
}

/// Which layers see only a window, in a family that has both kinds.
#[derive(Deserialize)]
pub struct WindowPattern {
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    SlidingAttention,
    FullAttention,
}

impl WindowPattern {
    /// Unless the config lists the layers, the last of each `period` sees every token.
    pub fn slides(&self, layer: usize, period: usize) -> Result<bool> {
        match &self.layer_types {
            Some(list) => Ok(of_layer("layer_types", list, layer)? == LayerType::SlidingAttention),
            None => Ok(!(layer + 1).is_multiple_of(period)),
        }
    }
}

/// Declares the KV cache of attention over every earlier token, or over a window of them.
pub fn dense_attention(
    scope: &Scope,
    shape: AttentionShape,
    element: Element,
) -> Result<Attention> {
    let AttentionShape { heads, kv_heads, head_dim, window, .. } = shape;
    ensure!(
        heads > 0 && heads.is_multiple_of(kv_heads) && head_dim > 0 && window != Some(0),
        "config.json implies {heads} query heads over {kv_heads} key heads of width {head_dim}, which is impossible"
    );
    scope.workspace(Workspace::of_attention(shape));
    scope.attention_cost().add(2 * heads * head_dim, Reach::Tokens(window));
    let cache = |layout| {
        scope.kv_cache(KvShape { window, element, ..KvShape::new(layout, kv_heads, head_dim) })
    };
    Ok(Attention {
        shape,
        keys: cache(KvLayout::Keys),
        values: cache(KvLayout::Values),
        sinks: None,
    })
}

pub struct Qkv {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
}

/// What happens between the projections, given the layer's input `x` too.
pub trait Attend: Send + Sync {
    fn attend(&self, ctx: &mut Context, x: &Tensor, qkv: Qkv) -> Tensor;
}

impl Attend for Attention {
    fn attend(&self, ctx: &mut Context, _: &Tensor, qkv: Qkv) -> Tensor {
        ctx.device.kv_append(self.keys, ctx.batch, &qkv.keys);
        ctx.device.kv_append(self.values, ctx.batch, &qkv.values);
        ctx.device.attention(self, ctx.batch, &qkv.queries, None)
    }
}

/// What sets one family's GQA apart.
pub struct GqaVariant {
    pub rope: Rope,
    /// RoPE pairs each value with its neighbour, and not with one of the other half.
    pub pairs_neighbours: bool,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
    /// The keys' projection gives the values too.
    pub keys_are_values: bool,
    /// A bound on queries, keys and values.
    pub clip: Option<f32>,
    /// In the query projection, each head is followed by a gate for its output.
    pub gated: bool,
    /// The config's `attention_bias` covers the output projection too.
    pub output_bias: bool,
}

impl GqaVariant {
    pub fn plain(rope: Rope) -> Self {
        Self {
            rope,
            pairs_neighbours: false,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            keys_are_values: false,
            clip: None,
            gated: false,
            output_bias: true,
        }
    }
}

struct Projection {
    weight: Weight,
    bias: Option<Vector>,
}

impl Projection {
    fn add_bias(&self, device: &dyn Device, mut product: Tensor) -> Tensor {
        self.bias.iter().for_each(|bias| device.add_bias(bias, &mut product));
        product
    }
}

pub struct Gqa<A> {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Option<Projection>,
    o_proj: Projection,
    variant: GqaVariant,
    shape: AttentionShape,
    core: A,
}

impl<A> Gqa<A> {
    pub fn new(
        scope: &Scope,
        config: &AttentionConfig,
        variant: GqaVariant,
        core: A,
    ) -> Result<Self> {
        let (shape, hidden) = (config.shape()?, config.hidden_size);
        let (q_width, kv_width) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let projection = |name, rows, cols, role, may_have_bias: bool| Projection {
            weight: scope.linear(name, rows, cols, role),
            bias: (config.attention_bias && may_have_bias)
                .then(|| scope.at(name).vector("bias", &[rows])),
        };
        let q_rows = if variant.gated { 2 * q_width } else { q_width };
        Ok(Self {
            q_proj: projection("q_proj", q_rows, hidden, Role::Bulk, true),
            k_proj: projection("k_proj", kv_width, hidden, Role::Sensitive, true),
            v_proj: (!variant.keys_are_values)
                .then(|| projection("v_proj", kv_width, hidden, Role::Sensitive, true)),
            o_proj: projection("o_proj", hidden, q_width, Role::Bulk, variant.output_bias),
            variant,
            shape,
            core,
        })
    }

    fn project(&self, device: &dyn Device, x: &Tensor) -> Qkv {
        let Self { q_proj, k_proj, v_proj, .. } = self;
        let Some(v_proj) = v_proj else {
            let [queries, keys] = device.linears([&q_proj.weight, &k_proj.weight], x);
            let (queries, keys) = (q_proj.add_bias(device, queries), k_proj.add_bias(device, keys));
            return Qkv { values: device.copy(&keys), queries, keys };
        };
        let [queries, keys, values] =
            device.linears([&q_proj.weight, &k_proj.weight, &v_proj.weight], x);
        Qkv {
            queries: q_proj.add_bias(device, queries),
            keys: k_proj.add_bias(device, keys),
            values: v_proj.add_bias(device, values),
        }
    }
}

impl<A: Attend> Mixer for Gqa<A> {
    fn forward(&self, ctx: &mut Context, x: &Tensor) -> Tensor {
        let (device, AttentionShape { heads, head_dim, .. }) = (ctx.device, self.shape);
        let GqaVariant { rope, pairs_neighbours, q_norm, k_norm, v_norm, clip, gated, .. } =
            &self.variant;
        let Qkv { mut queries, mut keys, mut values } = self.project(device, x);
        let gates = gated.then(|| device.select_columns(&queries, heads, head_dim..2 * head_dim));
        if *gated {
            queries = device.select_columns(&queries, heads, 0..head_dim);
        }
        q_norm.iter().for_each(|norm| device.norm(norm, &mut queries));
        k_norm.iter().for_each(|norm| device.norm(norm, &mut keys));
        v_norm.iter().for_each(|norm| device.norm(norm, &mut values));
        if let Some(bound) = *clip {
            for tensor in [&mut queries, &mut keys, &mut values] {
                device.map(Unary::Clamp(bound), tensor);
            }
        }
        let angles = ctx.angles(rope);
        let rotation = match pairs_neighbours {
            true => Rotation::FirstPairs { head_dim },
            false => Rotation::Halves { head_dim },
        };
        device.rope(rotation, &angles, &mut queries);
        device.rope(rotation, &angles, &mut keys);

        let mut attended = self.core.attend(ctx, x, Qkv { queries, keys, values });
        gates.iter().for_each(|gates| device.gate(Gate::Sigmoid, &mut attended, gates));
        self.o_proj.add_bias(device, device.linear(&self.o_proj.weight, &attended))
    }

    fn scratch_values(&self) -> usize {
        (4 + usize::from(self.variant.gated)) * self.shape.heads * self.shape.head_dim
    }
}
