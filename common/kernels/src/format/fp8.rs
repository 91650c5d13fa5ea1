//! FP8 panels: for each 128 columns, sixteen f32 scales and then a byte per weight, by column.
//!
//! Publishers share a scale between 128 rows; repeating it lets a panel start at any row.

use super::{Column, Element, PANEL};

pub(crate) const FP8_GROUP: usize = 128;
pub(crate) const FP8_SCALE_BYTES: usize = PANEL * 4;
pub(crate) const FP8_GROUP_BYTES: usize = FP8_SCALE_BYTES + FP8_GROUP * PANEL;

pub(super) fn panel_bytes(cols: usize) -> usize {
    cols.div_ceil(FP8_GROUP) * FP8_SCALE_BYTES + cols * PANEL
}

pub(super) fn decode_panel(panel: &[u8], columns: &mut [Column]) {
    for (group, columns) in panel.chunks(FP8_GROUP_BYTES).zip(columns.chunks_mut(FP8_GROUP)) {
        let mut scales = [0.0; PANEL];
        Element::F32.decode(group, &mut scales);
        Element::Fp8.decode(&group[FP8_SCALE_BYTES..], columns.as_flattened_mut());
        for column in columns {
            *column = std::array::from_fn(|row| column[row] * scales[row]);
        }
    }
}
