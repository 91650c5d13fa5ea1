//! The matmul kernel for f32 activations, which attention uses too, for sets with 32 registers.

use std::array::from_fn;

use super::isa::Isa;
use super::{Lanes, Tile};
use crate::format::{Element, PANEL};

const ELEMENTS: [Element; 4] = [Element::F32, Element::F16, Element::Bf16, Element::Fp8];

/// # Safety
/// The CPU must have `I`'s features, and the arguments must pass the checks of
/// `Kernel::accumulate`.
pub(super) unsafe fn accumulate<I: Isa>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    out: &mut Tile<f32>,
) {
    let run = match lanes.element {
        Element::F32 => all_tiles::<I, 0>,
        Element::F16 => all_tiles::<I, 1>,
        Element::Bf16 => all_tiles::<I, 2>,
        Element::Fp8 => all_tiles::<I, 3>,
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { run(lanes, inputs, start, out) }
}

/// A tile is four vectors wide where there are that many, and else takes more tokens.
unsafe fn all_tiles<I: Isa, const E: usize>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    out: &mut Tile<f32>,
) {
    let mut lane = 0;
    while lane < lanes.groups * PANEL {
        let wide = lane + 4 * I::LANES <= lanes.groups * PANEL;
        let mut token = 0;
        while token < inputs.len() {
            let left = inputs.len() - token;
            let (run, tokens): (unsafe fn(&_, &_, _, _, _, &mut _), _) =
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
            unsafe { run(lanes, inputs, start, token, lane, out) };
            token += tokens;
        }
        lane += if wide { 4 * I::LANES } else { I::LANES };
    }
}

/// The microkernel: it multiplies `T` tokens from `token` by `G` vectors of lanes from `lane`.
unsafe fn tile<I: Isa, const E: usize, const T: usize, const G: usize>(
    lanes: &Lanes,
    inputs: &[&[f32]],
    start: usize,
    token: usize,
    lane: usize,
    out: &mut Tile<f32>,
) {
    let Lanes { depth, depth_stride, group_stride, prefetch, .. } = *lanes;
    let inputs: [*const u32; T] = from_fn(|t| inputs[token + t][start..].as_ptr().cast());
    let outputs: [*mut [I::Vector; G]; T] =
        from_fn(|t| out.row(token + t)[lane..][..G * I::LANES].as_mut_ptr().cast());
    let sources: [*const u8; G] = from_fn(|g| {
        let lane = lane + g * I::LANES;
        lanes.bytes[lane / PANEL * group_stride + lane % PANEL * ELEMENTS[E].bytes()..].as_ptr()
    });
    // SAFETY: the outputs were sliced to size above. The caller checked that `depth` steps of the
    // inputs and of these lanes are in bounds. A prefetch may point anywhere.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let mut sums = [[I::splat(0); G]; T];
                for t in 0..T {
                    sums[t] = outputs[t].read_unaligned();
                }
                for step in 0..depth {
                    for g in 0..G {
                        let source = sources[g].add(step * depth_stride);
                        I::prefetch(source.wrapping_add(prefetch));
                        let weights = I::floats(const { ELEMENTS[E] }, source);
                        for t in 0..T {
                            sums[t][g] =
                                I::fma(I::splat(*inputs[t].add(step)), weights, sums[t][g]);
                        }
                    }
                }
                for t in 0..T {
                    outputs[t].write_unaligned(sums[t]);
                }
            },
        );
    }
}
