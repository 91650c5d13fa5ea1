//! colibri's E8 lattice code: 98 bytes for 256 weights, in rows that are stored rotated.
//!
//! A block is 64 indices into a grid of four-weight points, eight words and an f16 step. A word
//! serves 32 weights: it has four fields of seven signs, with the eighth sign being their parity,
//! and then a 4-bit scale.

use std::array::from_fn;

use super::interleave::interleave_groups;
use super::{Codec, Encoding, Evidence, PanelRows};
use crate::format::element::widen_f16;
use crate::format::{Codes, Format, Integer, Scale};

const BLOCK: usize = 256;
const BLOCK_BYTES: usize = 98;
/// The columns that share a scale.
const GROUP: usize = 32;
const FORMAT: Integer = Integer { codes: Codes::Lattice, group: GROUP as u16, scale: Scale::F32 };

/// The IQ3_XXS grid, which the encoding takes from ggml (MIT licence). A point is four nibbles,
/// lowest column first, each the rank of its magnitude among 4, 12, ..., 52, 62.
const GRID: [u16; 256] = [
    0x0000, 0x0002, 0x0004, 0x0011, 0x0013, 0x0017, 0x0020, 0x0022, 0x0031, 0x0042, 0x0073, 0x0075,
    0x0101, 0x0103, 0x0110, 0x0112, 0x0121, 0x0125, 0x0130, 0x0132, 0x0141, 0x0154, 0x0170, 0x0200,
    0x0202, 0x0204, 0x0211, 0x0220, 0x0222, 0x0231, 0x0233, 0x0237, 0x0251, 0x0257, 0x0275, 0x0301,
    0x0307, 0x0310, 0x0312, 0x0325, 0x0370, 0x0413, 0x0437, 0x0444, 0x0457, 0x0473, 0x0475, 0x0501,
    0x0507, 0x0532, 0x0552, 0x0635, 0x0664, 0x0710, 0x0714, 0x0716, 0x0743, 0x0761, 0x1001, 0x1003,
    0x1010, 0x1012, 0x1021, 0x1023, 0x1030, 0x1032, 0x1034, 0x1047, 0x1050, 0x1100, 0x1102, 0x1111,
    0x1120, 0x1122, 0x1201, 0x1203, 0x1210, 0x1212, 0x1221, 0x1230, 0x1272, 0x1300, 0x1302, 0x1320,
    0x1331, 0x1346, 0x1366, 0x1401, 0x1405, 0x1450, 0x1520, 0x1524, 0x1546, 0x1571, 0x1605, 0x1722,
    0x1740, 0x2000, 0x2002, 0x2011, 0x2013, 0x2020, 0x2022, 0x2026, 0x2031, 0x2042, 0x2101, 0x2103,
    0x2105, 0x2110, 0x2112, 0x2121, 0x2130, 0x2163, 0x2167, 0x2170, 0x2200, 0x2202, 0x2211, 0x2217,
    0x2220, 0x2222, 0x2237, 0x2240, 0x2255, 0x2301, 0x2310, 0x2314, 0x2370, 0x2374, 0x2435, 0x2453,
    0x2503, 0x2527, 0x2541, 0x2574, 0x2701, 0x2703, 0x2716, 0x2745, 0x3001, 0x3010, 0x3012, 0x3021,
    0x3023, 0x3050, 0x3065, 0x3072, 0x3100, 0x3102, 0x3120, 0x3131, 0x3144, 0x3146, 0x3201, 0x3203,
    0x3210, 0x3225, 0x3252, 0x3272, 0x3311, 0x3333, 0x3430, 0x3447, 0x3472, 0x3500, 0x3506, 0x3522,
    0x3555, 0x3614, 0x3636, 0x3663, 0x3733, 0x3760, 0x4004, 0x4017, 0x4035, 0x4037, 0x4053, 0x4057,
    0x4174, 0x4220, 0x4237, 0x4240, 0x4260, 0x4266, 0x4307, 0x4345, 0x4404, 0x4451, 0x4464, 0x4525,
    0x4543, 0x4570, 0x4705, 0x4710, 0x4712, 0x4730, 0x5012, 0x5041, 0x5070, 0x5100, 0x5106, 0x5126,
    0x5155, 0x5214, 0x5232, 0x5272, 0x5302, 0x5353, 0x5410, 0x5423, 0x5427, 0x5472, 0x5502, 0x5531,
    0x5650, 0x5724, 0x5742, 0x6024, 0x6044, 0x6046, 0x6064, 0x6121, 0x6161, 0x6217, 0x6264, 0x6330,
    0x6336, 0x6444, 0x6505, 0x6552, 0x6633, 0x6703, 0x6721, 0x7003, 0x7005, 0x7007, 0x7010, 0x7032,
    0x7052, 0x7126, 0x7140, 0x7212, 0x7245, 0x7252, 0x7300, 0x7315, 0x7333, 0x7360, 0x7421, 0x7441,
    0x7500, 0x7502, 0x7524, 0x7630,
];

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
        let rank = GRID[usize::from(block[col / 4])] >> (col % 4 * 4) & 15;
        let magnitude = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0][usize::from(rank)];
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
            let point =
                |half: usize| u32::from(GRID[usize::from(block[at * 8 + field * 2 + half])]);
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
