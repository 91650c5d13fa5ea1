//! MXFP8 in square blocks: an E4M3 byte for each weight, and a power of two for each 32 × 32.

use super::interleave::interleave;
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{FP8_FACTOR, Format, MXFP8_GROUP, MXFP8_GROUP_BYTES, PANEL};

/// What multiplies an E8M0 scale by [`FP8_FACTOR`].
const FACTOR_EXPONENT: u8 = (FP8_FACTOR as u32).ilog2() as u8;

pub(super) struct Mxfp8;

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    matches!(evidence, Evidence::SmallBlocks { scales: Dtype::E8m0 }).then_some(Encoding::Mxfp8)
}

impl Codec for Mxfp8 {
    fn format(&self) -> Format {
        Format::Mxfp8
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        cols.div_ceil(MXFP8_GROUP)
    }

    fn rows_per_scale(&self) -> usize {
        MXFP8_GROUP
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        for (index, group) in panel.chunks_mut(MXFP8_GROUP_BYTES).enumerate() {
            let (scales, codes) = group.split_at_mut(PANEL);
            for (out, row) in scales.iter_mut().zip(rows.scales) {
                *out = row[index].saturating_add(FACTOR_EXPONENT);
            }
            interleave::<1>(rows.weights, index * MXFP8_GROUP, codes);
        }
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        super::tests::e4m3(row.weights[col]) * super::tests::e8m0(row.scales[col / 32])
    }
}
