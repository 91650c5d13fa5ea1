//! The kernel set that runs anywhere. It defines the bits that every other set must give.

use super::{FloatProduct, KernelSet, Order, Panels, Tile, Tiling};
use crate::format::{
    BLOCK_HEADER, Column, Element, Format, Integer, Layout, PANEL, PLANAR_BLOCK, UNIT, UNIT_ORDER,
    widen_e8m0,
};
use crate::vector::add_products;

/// These kernels keep no sums in registers, so the sizes only decide how tasks are cut.
const TILING: Tiling = Tiling {
    tokens: 12,
    float_streams: 4,
    float_gemv_tokens: 2,
    integer_streams: 2,
    integer_gemv_tokens: 8,
    prefetch_bytes: 0,
};

pub(super) struct Scalar;

impl KernelSet for Scalar {
    fn name(&self) -> &'static str {
        "scalar"
    }

    fn tiling(&self) -> &'static Tiling {
        &TILING
    }

    unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
        let FloatProduct { lanes, inputs, start, order } = product;
        let (mut weights, mut scales) = ([0.0; PANEL], [1.0; PANEL]);
        let mut chains = vec![[0.0; PANEL]; inputs.len()];
        for (group, run) in
            (0..lanes.groups).flat_map(|group| lanes.runs(order).map(move |run| (group, run)))
        {
            let (bytes, cols) =
                (&lanes.bytes[group * lanes.group_stride..], group * PANEL..(group + 1) * PANEL);
            for (token, chain) in chains.iter_mut().enumerate() {
                match order {
                    Order::Chain => chain.copy_from_slice(&out.row(token)[cols.clone()]),
                    Order::Runs | Order::ShortRuns => chain.fill(0.0),
                }
            }
            for step in 0..run.depth {
                lanes.element.decode(&bytes[run.at + step * lanes.depth_stride..], &mut weights);
                for (chain, input) in chains.iter_mut().zip(inputs) {
                    for (sum, weight) in chain.iter_mut().zip(weights) {
                        *sum = input[start + run.first + step].mul_add(weight, *sum);
                    }
                }
            }
            let stored = &bytes[run.at - lanes.scale_bytes(order)..];
            match (lanes.element, order) {
                (Element::Fp8, Order::Runs) => Element::F32.decode(stored, &mut scales),
                (Element::Fp8, Order::ShortRuns) => {
                    scales = std::array::from_fn(|row| widen_e8m0(stored[row]));
                }
                _ => {}
            }
            for (token, chain) in chains.iter().enumerate() {
                let sums = &mut out.row(token)[cols.clone()];
                match order {
                    Order::Chain => sums.copy_from_slice(chain),
                    Order::Runs | Order::ShortRuns => add_products(sums, chain, &scales),
                }
            }
        }
    }

    unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], mut out: Tile<f32>) {
        let mut sums = vec![[0.0; PANEL]; inputs.len()];
        for index in 0..weights.count() {
            sums.fill([0.0; PANEL]);
            let panel = weights.panel(index);
            match weights.format {
                Format::Integer(format) => add_integer(format, weights, panel, inputs, &mut sums),
                Format::Planar(format) => {
                    add_planar(format.layout(), weights, panel, inputs, &mut sums)
                }
                float => unreachable!("{float} weights take no integer activations"),
            }
            for (token, sums) in sums.iter().enumerate() {
                out.store(token, index * PANEL, sums);
            }
        }
    }
}

/// The scale and the codes of one block of a token's activations.
fn input_block<'a>(weights: &Panels, input: &'a [u32], index: usize) -> (f32, &'a [i8]) {
    let words = weights.block_words();
    let (header, codes) = input[index * words..][..words].split_at(BLOCK_HEADER);
    (f32::from_bits(header[0]), bytemuck::cast_slice(codes))
}

/// A block's integer dot product is exact. Blocks join the sum in column order, each by one fused
/// multiply-add with the product of the two scales.
fn add_integer(
    format: Integer,
    weights: &Panels,
    panel: &[u8],
    inputs: &[&[u32]],
    sums: &mut [Column],
) {
    let unit_bytes = format.codes.unit_bytes();
    let mut codes = [[0; 64]; PANEL];
    let blocks = format.groups(panel, weights.cols).flat_map(|(scales, units)| {
        units.chunks_exact(weights.block / UNIT * unit_bytes).map(move |units| (scales, units))
    });
    for (index, (scales, units)) in blocks.take(weights.blocks()).enumerate() {
        for (unit, bytes) in units.chunks_exact(unit_bytes).enumerate() {
            for (row, decoded) in codes.iter_mut().zip(format.codes.decode_unit(bytes)) {
                row[unit * UNIT..][..UNIT].copy_from_slice(&decoded);
            }
        }
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            let (input_scale, values) = input_block(weights, input, index);
            for (row, sum) in sums.iter_mut().enumerate() {
                let products = codes[row].iter().zip(values);
                let dot: i32 = products.map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
                *sum = (dot as f32).mul_add(scales[row] * input_scale, *sum);
            }
        }
    }
}

/// A block makes one term, span by span: the exact dot product times the span's scale, and then the
/// exact sum of the activations times its minimum. All but the first product are fused with their
/// addition. Terms join the sum in column order, by a fused multiply-add with the block's scale.
fn add_planar(
    layout: Layout,
    weights: &Panels,
    panel: &[u8],
    inputs: &[&[u32]],
    sums: &mut [Column],
) {
    let span_cols = layout.span.min(weights.block);
    for index in 0..weights.blocks() {
        let first_col = index * weights.block;
        let block = layout.decode_block(panel, first_col / PLANAR_BLOCK);
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            let (input_scale, values) = input_block(weights, input, index);
            let mut terms = [0.0_f32; PANEL];
            for (part, values) in values.chunks_exact(span_cols).enumerate() {
                let start = first_col % PLANAR_BLOCK + part * span_cols;
                let (mut dots, mut total) = ([0; PANEL], 0);
                for (place, &value) in values.iter().enumerate() {
                    let column =
                        block.values[start + place / UNIT * UNIT + UNIT_ORDER[place % UNIT]];
                    for (dot, weight) in dots.iter_mut().zip(column) {
                        *dot += i32::from(i16::from(weight) * i16::from(value));
                    }
                    total += i32::from(value);
                }
                let span = start / layout.span;
                for (row, term) in terms.iter_mut().enumerate() {
                    let (dot, scale) = (dots[row] as f32, block.scales[span][row]);
                    *term = if part == 0 { dot * scale } else { dot.mul_add(scale, *term) };
                    if layout.has_min {
                        *term = (total as f32).mul_add(block.mins[span][row], *term);
                    }
                }
            }
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = term.mul_add(input_scale, *sum);
            }
        }
    }
}
