//! Decoding planar panels into vectors.

use std::marker::PhantomData;

use super::decoder::{Block, Decoder, Staged, plane};
use super::shape::{Fold, Raised, Shape, Shaped, reach};
use crate::format::{
    Element, Grid, HALF_LINE_BYTES, LINE_BYTES, Layout, PANEL, PLANAR_BLOCK, Packing, Planar,
    Values,
};
use crate::simd::Panels;
use crate::simd::isa::Isa;

/// Decodes the entry of [`Planar::ALL`] with this index.
#[derive(Clone, Copy)]
pub(super) struct PlanarDecoder<I, const INDEX: usize> {
    block: usize,
    isa: PhantomData<I>,
}

#[derive(Clone, Copy)]
pub(super) struct PlanarBlock<I: Isa, const INDEX: usize> {
    group: *const u8,
    /// The block's number in its group.
    block: usize,
    lane: usize,
    /// The rows' words in the block's first line.
    lines: *const u8,
    /// What [`Self::write_indices`] wrote, if a grid's indices have high bits.
    indices: *const I::Vector,
}

impl<I: Isa, const INDEX: usize> Shaped for PlanarDecoder<I, INDEX> {
    const SHAPE: Shape = {
        let layout = Self::LAYOUT;
        let bits = if let Packing::Planes { low, high } = layout.codes { low + high } else { 4 };
        let fold = if layout.has_min { Fold::PlanarWithMin } else { Fold::Planar };
        Shape::new(I::DOT, PLANAR_BLOCK / 4, layout.spans(), fold, reach(layout.values, bits))
    };
}

impl<I: Isa, const INDEX: usize> PlanarDecoder<I, INDEX> {
    const LAYOUT: Layout = Planar::ALL[INDEX].layout();
    const RAISED: Raised = Raised::new(Self::LAYOUT.values, Self::SHAPE.is_signed(I::DOT));

    /// # Safety
    /// As for [`Decoder::block`].
    #[inline(always)]
    unsafe fn locate(&self, panel: *const u8, lane: usize) -> PlanarBlock<I, INDEX> {
        let (blocks, group_bytes) = const { (Self::LAYOUT.blocks(), Self::LAYOUT.group_bytes()) };
        let (first, block_bytes) = const { (Self::LAYOUT.blocks_at(), Self::LAYOUT.block_bytes()) };
        let block = self.block % blocks;
        // SAFETY: these are the parts of the block's group in the caller's panel.
        unsafe {
            let group = panel.add(self.block / blocks * group_bytes);
            let lines = group.add(first + block * block_bytes + 4 * lane);
            PlanarBlock { group, block, lane, lines, indices: std::ptr::null() }
        }
    }
}

impl<I: Isa, const INDEX: usize> Decoder<I> for PlanarDecoder<I, INDEX> {
    type Block = PlanarBlock<I, INDEX>;
    const LINES: usize = Self::LAYOUT.group_bytes().div_ceil(Self::LAYOUT.blocks() * LINE_BYTES);
    // The types of most files have a second kernel, for the small batches of a server and of drafts.
    const STREAMED_TOKENS: usize = match Planar::ALL[INDEX] {
        Planar::Q4K | Planar::Q6K => 2,
        _ => 1,
    };

    #[inline(always)]
    fn new(_weights: &Panels, block: usize) -> Self {
        Self { block, isa: PhantomData }
    }

    fn offset(&self) -> i32 {
        Self::RAISED.offset
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.block += 1;
    }

    #[inline(always)]
    unsafe fn stage(&self, panel: *const u8, lane: usize, staged: &mut Staged<I::Vector>) {
        if const { matches!(Self::Block::GRID, Some(Grid { high_bits: 1.., .. })) } {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.locate(panel, lane).write_indices(staged.as_mut_ptr().cast()) }
        }
    }

    #[inline(always)]
    unsafe fn block(
        &self,
        panel: *const u8,
        lane: usize,
        staged: &Staged<I::Vector>,
    ) -> Self::Block {
        // SAFETY: the caller's promise is passed on.
        PlanarBlock { indices: staged.as_ptr().cast(), ..unsafe { self.locate(panel, lane) } }
    }
}

impl<I: Isa, const INDEX: usize> PlanarBlock<I, INDEX> {
    const LAYOUT: Layout = Planar::ALL[INDEX].layout();
    const GRID: Option<Grid> =
        if let Packing::Grid(grid) = Self::LAYOUT.codes { Some(grid) } else { None };

    /// Joins each index's low byte and high bits. A line gives two vectors of u16: the indices of
    /// its even bytes, and those of its odd ones.
    ///
    /// # Safety
    /// As for [`Isa`], with room at `staged`.
    #[inline(always)]
    unsafe fn write_indices(&self, staged: *mut I::Vector) {
        let Some(grid) = Self::GRID else { return };
        for line in 0..grid.index_lines() {
            let bit = (self.block * grid.index_lines() + line) * grid.high_bits;
            let at = const { Self::LAYOUT.high_at() } + bit / 8 * LINE_BYTES + 4 * self.lane;
            // SAFETY: these are the block's line and its high bits.
            unsafe {
                let high = I::shift_right(I::load(self.group.add(at)), bit % 8);
                let (low, low_mask) =
                    (I::load(self.lines.add(line * LINE_BYTES)), I::splat(0x00ff_00ff));
                let high_mask = I::splat(0x0100_0100 * ((1 << grid.high_bits) - 1));
                staged.cast::<[I::Vector; 2]>().add(line).write([
                    I::or(I::and(low, low_mask), I::and(I::shift_left(high, 8), high_mask)),
                    I::or(I::and(I::shift_right(low, 8), low_mask), I::and(high, high_mask)),
                ]);
            }
        }
    }

    /// The points for the block's index of this number.
    ///
    /// # Safety
    /// As for [`Block`].
    #[inline(always)]
    unsafe fn points(&self, grid: Grid, index: usize) -> I::Vector {
        let (points, line, byte) = (grid.points.as_ptr(), index / 4, index % 4);
        // SAFETY: these are the rows' indices, and there is a point for each index of its bits.
        unsafe {
            if const { matches!(Self::GRID, Some(Grid { high_bits: 0, .. })) } {
                I::gather(points, self.lines.add(line * LINE_BYTES + byte))
            } else {
                I::gather(points, self.indices.add(2 * line + byte % 2).cast::<u16>().add(byte / 2))
            }
        }
    }
}

impl<I: Isa, const INDEX: usize> Block<I> for PlanarBlock<I, INDEX> {
    #[inline(always)]
    unsafe fn unit(&self, unit: usize) -> [I::Vector; 2] {
        // SAFETY: these are the block's lines.
        unsafe {
            let [mut even, mut odd] = [I::splat(0); 2];
            // The conditions are constants, so that only the format's own code is compiled.
            if const { Self::GRID.is_none() }
                && let Packing::Planes { low, high } = Self::LAYOUT.codes
            {
                [even, odd] = plane::<I>(self.lines, low, unit, 0);
                if const { matches!(Self::LAYOUT.codes, Packing::Planes { high: 1.., .. }) } {
                    let above = plane::<I>(self.lines.add(low * LINE_BYTES), high, unit, low);
                    (even, odd) = (I::or(even, above[0]), I::or(odd, above[1]));
                }
            }
            if const { Self::GRID.is_some() }
                && let Some(grid) = Self::GRID
            {
                let mut nibbles = self.points(grid, unit * grid.index_lines());
                if const { matches!(Self::GRID, Some(Grid { width: 4, .. })) } {
                    nibbles = I::or(nibbles, I::shift_left(self.points(grid, 2 * unit + 1), 16));
                }
                if grid.signed {
                    let signs = I::load(self.lines.add(grid.index_lines() * LINE_BYTES));
                    let signs = I::and(I::shift_left(signs, 3 - unit), I::splat(0x8888_8888));
                    nibbles = I::or(nibbles, signs);
                }
                let mask = I::splat(0x0f0f_0f0f);
                (even, odd) = (I::and(nibbles, mask), I::and(I::shift_right(nibbles, 4), mask));
            }
            if const { matches!(Self::LAYOUT.values, Values::Offset(_)) } {
                return [even, odd];
            }
            let table = &PlanarDecoder::<I, INDEX>::RAISED.table;
            [I::look_up(table, even), I::look_up(table, odd)]
        }
    }

    #[inline(always)]
    unsafe fn scale(&self, span: usize, min: bool) -> I::Vector {
        let Self { group, block, lane, .. } = *self;
        let (spans, span_fields) = const { (Self::LAYOUT.spans(), Self::LAYOUT.span_fields()) };
        let field = (block * spans + span) * span_fields + usize::from(min);
        // SAFETY: these are the rows' f16 and their fields in the block's group.
        unsafe {
            let at = usize::from(min) * HALF_LINE_BYTES + 2 * lane;
            let mut half = I::floats(Element::F16, group.add(at));
            if const { Self::LAYOUT.scale_bits == 0 } {
                return half;
            }
            if const { Self::LAYOUT.factor != 1.0 } {
                half = I::mul(half, I::splat(const { Self::LAYOUT.factor.to_bits() }));
            }
            let at =
                const { Self::LAYOUT.scales_at() } + field * Self::LAYOUT.scale_bits / 8 * PANEL;
            let mut fields = I::bytes(group.add(at + lane));
            if const { Self::LAYOUT.scale_bits == 4 } {
                fields = I::and(I::shift_right(fields, field % 2 * 4), I::splat(15));
                if const { Self::GRID.is_some() } {
                    fields = I::or(I::shift_left(fields, 1), I::splat(1));
                }
            }
            I::mul(half, I::to_float(fields))
        }
    }
}
