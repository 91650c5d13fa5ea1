//! The matmul kernel for f32 activations, which attention uses too, for sets with 32 registers.

use std::array::from_fn;

use super::isa::Isa;
use super::{FloatProduct, Lanes, Order, Tile};
use crate::format::{Element, FP8_SCALE_BYTES, PANEL};

const ELEMENTS: [Element; 4] = [Element::F32, Element::F16, Element::Bf16, Element::Fp8];

/// # Safety
/// The CPU must have `I`'s features, and the arguments must pass the checks of
/// `Kernel::float_matmul`.
pub(super) unsafe fn accumulate<I: Isa>(product: FloatProduct, out: &mut Tile<f32>) {
    let run = match product.lanes.element {
        Element::F32 => all_tiles::<I, 0>,
        Element::F16 => all_tiles::<I, 1>,
        Element::Bf16 => all_tiles::<I, 2>,
        Element::Fp8 => all_tiles::<I, 3>,
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { run(product, out) }
}

/// A tile is four vectors wide where there are that many, and else takes more tokens.
unsafe fn all_tiles<I: Isa, const E: usize>(product: FloatProduct, out: &mut Tile<f32>) {
    let FloatProduct { lanes, inputs, .. } = product;
    let mut lane = 0;
    while lane < lanes.groups * PANEL {
        let wide = lane + 4 * I::LANES <= lanes.groups * PANEL;
        let mut token = 0;
        while token < inputs.len() {
            let left = inputs.len() - token;
            let (run, tokens): (unsafe fn(_, _, _, &mut _), _) =
                if const { 4 * I::LANES > PANEL } && !wide {
                    match left {
                        12.. => (tile::<I, E, 12, 1>, 12),
                        4.. => (tile::<I, E, 4, 1>, 4),
                        _ => (tile::<I, E, 1, 1>, 1),
                    }
                } else {
                    match left {
                        4.. => (tile::<I, E, 4, 4>, 4),
                        2.. => (tile::<I, E, 2, 4>, 2),
                        _ => (tile::<I, E, 1, 4>, 1),
                    }
                };
            // SAFETY: the tile's tokens and lanes are among those that the caller checked.
            unsafe { run(product, token, lane, out) };
            token += tokens;
        }
        lane += if wide { 4 * I::LANES } else { I::LANES };
    }
}

/// The microkernel: it multiplies `T` tokens from `token` by `G` vectors of lanes from `lane`.
unsafe fn tile<I: Isa, const E: usize, const T: usize, const G: usize>(
    product: FloatProduct,
    token: usize,
    lane: usize,
    out: &mut Tile<f32>,
) {
    let FloatProduct { lanes, inputs, start, order } = product;
    let Lanes { depth_stride, group_stride, prefetch, .. } = *lanes;
    let inputs: [*const u32; T] = from_fn(|t| inputs[token + t][start..].as_ptr().cast());
    let outputs: [*mut [I::Vector; G]; T] =
        from_fn(|t| out.row(token + t)[lane..][..G * I::LANES].as_mut_ptr().cast());
    let groups: [*const u8; G] =
        from_fn(|g| lanes.bytes[(lane + g * I::LANES) / PANEL * group_stride..].as_ptr());
    // SAFETY: the outputs were sliced to size above. The caller checked that `depth` steps of the
    // inputs and of these lanes are in bounds. A prefetch may point anywhere.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                // A tile starts a group, so each vector's place in its own is a constant.
                let (element, within) = (const { ELEMENTS[E] }, |g: usize| g * I::LANES % PANEL);
                for run in lanes.runs(order) {
                    let mut sums = [[I::splat(0); G]; T];
                    if order == Order::Chain {
                        for t in 0..T {
                            sums[t] = outputs[t].read_unaligned();
                        }
                    }
                    for step in 0..run.depth {
                        for g in 0..G {
                            let at = run.at + step * depth_stride + within(g) * element.bytes();
                            I::prefetch(groups[g].wrapping_add(at).wrapping_add(prefetch));
                            let weights = I::floats(element, groups[g].add(at));
                            for t in 0..T {
                                let input = I::splat(*inputs[t].add(run.first + step));
                                sums[t][g] = I::fma(input, weights, sums[t][g]);
                            }
                        }
                    }
                    if order != Order::Chain {
                        for g in 0..G {
                            let scales = match element {
                                Element::Fp8 if order == Order::ShortRuns => {
                                    let bytes = I::bytes(groups[g].add(run.at - PANEL + within(g)));
                                    I::shift_left(I::and(bytes, I::splat(255)), 23)
                                }
                                Element::Fp8 => {
                                    I::load(groups[g].add(run.at - FP8_SCALE_BYTES + 4 * within(g)))
                                }
                                _ => I::splat(1.0_f32.to_bits()),
                            };
                            for t in 0..T {
                                let before = I::load(outputs[t].cast::<I::Vector>().add(g).cast());
                                sums[t][g] = I::fma(sums[t][g], scales, before);
                            }
                        }
                    }
                    for t in 0..T {
                        outputs[t].write_unaligned(sums[t]);
                    }
                }
            },
        );
    }
}
