//! colibri's E8 lattice code: 98 bytes for 256 weights, in rows that are stored rotated.
//!
//! A block is 64 indices into ggml's IQ3_XXS grid, eight words and an f16 step. A word
//! serves 32 weights: it has four fields of seven signs, with the eighth sign being their parity,
//! and then a 4-bit scale.

use std::array::from_fn;

use super::interleave::interleave_groups;
use super::{Codec, Encoding, Evidence, PanelRows};
use crate::format::element::widen_f16;
use crate::format::grids::IQ3_XXS;
use crate::format::{Codes, Format, Integer, Scale};

const BLOCK: usize = 256;
const BLOCK_BYTES: usize = 98;
/// The columns that share a scale.
const GROUP: usize = 32;
const FORMAT: Integer = Integer { codes: Codes::Lattice, group: GROUP as u16, scale: Scale::F32 };

pub(super) struct E8;

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    let Evidence::Sizes(sizes) = evidence else { return None };
    // The scales are inside the blocks, and the scale tensor is one float that serves as a tag.
    let fits = sizes.scale_bytes == 4 && sizes.weights_fit(Encoding::E8, &["e8-iq3-lattice"]);
    fits.then_some(Encoding::E8)
}

impl Codec for E8 {
    fn format(&self) -> Format {
        Format::Integer(FORMAT)
    }

    fn is_valid(&self, cols: usize) -> bool {
        cols.is_multiple_of(BLOCK)
    }

    fn row_bytes(&self, cols: usize) -> usize {
        cols / BLOCK * BLOCK_BYTES
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        let mut nibbles = rows.weights.map(|_| vec![0; rows.cols / 2]);
        let mut scales = rows.weights.map(|_| vec![0; rows.cols / GROUP * 4]);
        for (lane, row) in rows.weights.iter().enumerate() {
            expand_row(row, &mut nibbles[lane], &mut scales[lane]);
        }
        let (codes, scales) =
            (from_fn(|lane| &nibbles[lane][..]), from_fn(|lane| &scales[lane][..]));
        interleave_groups(FORMAT, rows.cols, codes, scales, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        let (block, col) = (&row.weights[col / BLOCK * BLOCK_BYTES..], col % BLOCK);
        let rank = IQ3_XXS[usize::from(block[col / 4])] >> (col % 4 * 4) & 15;
        let magnitude = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0][rank as usize];
        let word = u32::from_le_bytes(block[64..].as_chunks().0[col / GROUP]);
        let seven = word >> (col % GROUP / 8 * 7) & 127;
        let negative = if col % 8 == 7 { seven.count_ones() % 2 } else { seven >> (col % 8) & 1 };
        let step = f64::from(half::f16::from_le_bytes([block[96], block[97]]));
        step * (f64::from(word >> 28) + 0.5) * magnitude / 4.0 * (1.0 - 2.0 * f64::from(negative))
    }
}

/// Turns one stored row into [`Codes::Lattice`] nibbles and an f32 scale per group.
fn expand_row(row: &[u8], nibbles: &mut [u8], scales: &mut [u8]) {
    let groups = row.chunks_exact(BLOCK_BYTES).flat_map(|block| (0..8).map(move |at| (block, at)));
    let outputs = nibbles.chunks_exact_mut(GROUP / 2).zip(scales.as_chunks_mut().0);
    for ((block, at), (nibbles, scale)) in groups.zip(outputs) {
        let word = u32::from_le_bytes(block[64..].as_chunks().0[at]);
        let step = widen_f16(u16::from_le_bytes([block[96], block[97]]));
        // The grid is divided by 4, and our codes are half of it.
        *scale = (step * ((word >> 28) as f32 + 0.5) / 2.0).to_le_bytes();
        for (field, nibbles) in nibbles.as_chunks_mut().0.iter_mut().enumerate() {
            let point = |half: usize| IQ3_XXS[usize::from(block[at * 8 + field * 2 + half])];
            let seven = word >> (7 * field) & 127;
            let signs = seven | (seven.count_ones() & 1) << 7;
            let negative =
                (0..8).fold(0, |all, column| all | (signs >> column & 1) << (4 * column + 3));
            *nibbles = (point(0) | point(1) << 16 | negative).to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_bytes() {
        let block = [&[1, 3][..], &[0; 62], &[1, 0, 0, 0x10], &[0; 28], &[0, 0x38]].concat();
        let row = decode_row(Encoding::E8, 256, &block, &[]);
        assert_eq!(row[..8], [-3.75, 0.75, 0.75, 0.75, 2.25, 2.25, 0.75, -0.75]);
    }
}
