//! The kernel set that runs anywhere. It defines the bits that every other set must give.

use super::{IntegerPanels, KernelSet, Lanes, Tile, Tiling};
use crate::format::{BLOCK_HEADER, PANEL, UNIT};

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

    unsafe fn accumulate(
        &self,
        lanes: &Lanes,
        inputs: &[&[f32]],
        start: usize,
        out: &mut Tile<f32>,
    ) {
        let mut weights = [0.0; PANEL];
        for group in 0..lanes.groups {
            for step in 0..lanes.depth {
                let at = group * lanes.group_stride + step * lanes.depth_stride;
                lanes.element.decode(&lanes.bytes[at..], &mut weights);
                for (token, input) in inputs.iter().enumerate() {
                    for (sum, weight) in out.row(token)[group * PANEL..].iter_mut().zip(weights) {
                        *sum = input[start + step].mul_add(weight, *sum);
                    }
                }
            }
        }
    }

    /// A block's integer dot product is exact. Blocks join the sum in column order, each by one
    /// fused multiply-add with the product of the two scales.
    unsafe fn matmul_int8(&self, weights: &IntegerPanels, inputs: &[&[u32]], mut out: Tile<f32>) {
        let IntegerPanels { format, cols, block, panels, .. } = *weights;
        let (unit_bytes, words) = (format.codes.unit_bytes(), weights.block_words());
        let mut codes = [[0; 64]; PANEL];
        for (panel, bytes) in panels.iter().enumerate() {
            let mut sums = vec![[0.0; PANEL]; inputs.len()];
            let blocks = format.groups(bytes, cols).flat_map(|(scales, units)| {
                units.chunks_exact(block / UNIT * unit_bytes).map(move |units| (scales, units))
            });
            for (index, (scales, units)) in blocks.take(weights.blocks).enumerate() {
                for (unit, bytes) in units.chunks_exact(unit_bytes).enumerate() {
                    for (row, decoded) in codes.iter_mut().zip(format.codes.decode_unit(bytes)) {
                        row[unit * UNIT..][..UNIT].copy_from_slice(&decoded);
                    }
                }
                for (input, sums) in inputs.iter().zip(&mut sums) {
                    let (header, values) = input[index * words..][..words].split_at(BLOCK_HEADER);
                    let values: &[i8] = bytemuck::cast_slice(values);
                    for (row, sum) in sums.iter_mut().enumerate() {
                        let dot: i32 = codes[row]
                            .iter()
                            .zip(values)
                            .map(|(&w, &x)| i32::from(w) * i32::from(x))
                            .sum();
                        *sum = (dot as f32).mul_add(scales[row] * f32::from_bits(header[0]), *sum);
                    }
                }
            }
            weights.store(panel, &sums, &mut out);
        }
    }
}
