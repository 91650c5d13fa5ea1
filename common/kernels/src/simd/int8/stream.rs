//! The kernel for a few tokens, which wait for memory: it multiplies each block as it decodes it,
//! from two distant panels by turns.

use std::array::from_fn;
use std::mem::MaybeUninit;

use super::bands::{Band, Records, STREAMS};
use super::decoder::Decoder;
use super::fold::add_block;
use crate::format::{LINE_BYTES, PANEL};
use crate::simd::Panels;
use crate::simd::isa::Isa;

/// This hides the latency of some machines' memory, and the tuner lengthens it on the others.
const LEAST_PREFETCH_BYTES: usize = 1024;

/// Adds a band's products to the sums of `T` tokens, each of which has room for every stream.
///
/// # Safety
/// As for [`super::matmul`], with a decoder and records that suit the weights.
pub(super) unsafe fn stream<I: Isa, D: Decoder<I>, const G: usize, const T: usize>(
    weights: &Panels,
    band: Band,
    records: Records,
    sums: *mut [I::Vector; G],
) {
    let (start, blocks) = (D::new(weights, 0), weights.blocks());
    let pace = weights.panel_bytes / blocks;
    let distance = LEAST_PREFETCH_BYTES * crate::cpu::prefetch_factor();
    // SAFETY: the panels and the records have this many blocks. A prefetch may point anywhere.
    unsafe {
        I::enter(
            #[inline(always)]
            move || {
                let mut decoder = start;
                // A turn takes `G` vectors, which are one panel or both.
                let turn_panels = G * I::LANES / PANEL;
                let turns = &band.panels[..band.present.next_multiple_of(turn_panels)];
                let mut staged = [[[const { MaybeUninit::uninit() }; 4]; G]; STREAMS];
                let place = |panels: &[*const u8], g: usize| {
                    (panels[g * I::LANES / PANEL], g * I::LANES % PANEL)
                };
                for (panels, staged) in turns.chunks_exact(turn_panels).zip(&mut staged) {
                    for (g, staged) in staged.iter_mut().enumerate() {
                        let (panel, lane) = place(panels, g);
                        decoder.stage(panel, lane, staged);
                    }
                }
                for block in 0..blocks {
                    let (records, mut next) = (records.of::<D, T>(0, block), decoder);
                    next.advance();
                    for (turn, panels) in turns.chunks_exact(turn_panels).enumerate() {
                        let ahead = block * pace + distance;
                        let staged = &mut staged[turn % STREAMS];
                        let mut parts = [decoder.block(panels[0], 0, &staged[0]); G];
                        for g in 1..G {
                            let (panel, lane) = place(panels, g);
                            parts[g] = decoder.block(panel, lane, &staged[g]);
                        }
                        let sums = from_fn(|t| sums.add(t * STREAMS / turn_panels + turn));
                        add_block::<I, D, G, T>(
                            &parts,
                            records,
                            sums,
                            #[inline(always)]
                            |unit| prefetch::<I, D>(panels, ahead, unit),
                        );
                        if block + 1 < blocks {
                            for (g, staged) in staged.iter_mut().enumerate() {
                                let (panel, lane) = place(panels, g);
                                next.stage(panel, lane, staged);
                            }
                        }
                    }
                    decoder = next;
                }
            },
        );
    }
}

/// Prefetches a unit's share of the block at `ahead`. In one burst, they would wait for each other.
///
/// # Safety
/// The CPU must have `I`'s features.
#[inline(always)]
unsafe fn prefetch<I: Isa, D: Decoder<I>>(panels: &[*const u8], ahead: usize, unit: usize) {
    let units = D::SHAPE.words / 2;
    let (each, spare) = (D::LINES / units, D::LINES % units);
    for panel in panels {
        let first = panel.wrapping_add(ahead + (unit * each + unit.min(spare)) * LINE_BYTES);
        for line in 0..each + usize::from(unit < spare) {
            // SAFETY: the caller's promise is passed on.
            unsafe { I::prefetch(first.wrapping_add(line * LINE_BYTES)) };
        }
    }
}
