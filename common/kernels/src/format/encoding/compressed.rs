//! The symmetric 4-bit integers of compressed-tensors, with a bf16 scale for each group of columns.
//!
//! Codes are offset by 8, and packed into little-endian i32 words from the low bits up. No kernel
//! reads bf16 scales, so those widen to f32.

use std::array::from_fn;

use super::interleave::interleave_groups;
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{Codes, Format, Integer, Scale};

pub(super) struct CompressedInt4 {
    pub group: u16,
}

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    let Evidence::RowScales { weights: Dtype::I32, scales: Dtype::Bf16, group } = *evidence else {
        return None;
    };
    Some(Encoding::CompressedInt4 { group: group.try_into().ok()? })
}

impl CompressedInt4 {
    fn integer(&self) -> Integer {
        Integer { codes: Codes::Int4, group: self.group, scale: Scale::F32 }
    }

    fn groups(&self, cols: usize) -> usize {
        cols.checked_div(self.group.into()).unwrap_or(1)
    }
}

impl Codec for CompressedInt4 {
    fn format(&self) -> Format {
        Format::Integer(self.integer())
    }

    fn is_valid(&self, cols: usize) -> bool {
        cols.is_multiple_of(self.group.max(8).into())
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        2 * self.groups(cols)
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        let row_bytes = 4 * self.groups(rows.cols);
        let mut widened = Vec::with_capacity(rows.scales.len() * row_bytes);
        for row in rows.scales {
            widened.extend(row.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]));
        }
        let scales = from_fn(|lane| &widened[lane * row_bytes..][..row_bytes]);
        interleave_groups(self.integer(), rows.cols, rows.weights, scales, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        let word = u32::from_le_bytes(row.weights.as_chunks().0[col / 8]);
        let group = col.checked_div(self.group.into()).unwrap_or(0);
        let scale = half::bf16::from_le_bytes(row.scales.as_chunks().0[group]);
        (f64::from(word >> (col % 8 * 4) & 15) - 8.0) * f64::from(scale)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_words() {
        let mut words = [0x8888_8888_u32; 8];
        (words[0], words[4]) = (0x0888_886f, 0x8888_88b1);
        let mut expected = [0.0; 64];
        (expected[0], expected[1], expected[7]) = (3.5, -1.0, -4.0);
        (expected[32], expected[33]) = (-14.0, 6.0);
        let (weights, half_then_two) = (words.map(u32::to_le_bytes).concat(), [0, 0x3f, 0, 0x40]);
        let encoding = Encoding::CompressedInt4 { group: 32 };
        assert_eq!(decode_row(encoding, 64, &weights, &half_then_two), expected);
    }
}
