//! MXFP8 panels: for each 32 columns, sixteen E8M0 scales and then a byte per weight, by column.

use super::{Column, Element, PANEL};

/// The columns that share a scale.
pub const MXFP8_GROUP: usize = 32;
pub(crate) const MXFP8_GROUP_BYTES: usize = PANEL + MXFP8_GROUP * PANEL;

/// The byte 0 counts as zero.
#[inline(always)]
pub fn widen_e8m0(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23)
}

pub(super) fn panel_bytes(cols: usize) -> usize {
    (cols.div_ceil(MXFP8_GROUP) + cols) * PANEL
}

pub(super) fn decode_panel(panel: &[u8], columns: &mut [Column]) {
    for (group, columns) in panel.chunks(MXFP8_GROUP_BYTES).zip(columns.chunks_mut(MXFP8_GROUP)) {
        Element::Fp8.decode(&group[PANEL..], columns.as_flattened_mut());
        for column in columns {
            *column = std::array::from_fn(|row| column[row] * widen_e8m0(group[row]));
        }
    }
}
