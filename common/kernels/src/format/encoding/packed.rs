//! Our own container, whose matrices are panels already. Its manifest names their formats, so
//! there is nothing to recognise.

use super::{Codec, PanelRows, Source};
use crate::format::Format;

pub(super) struct Packed(pub Format);

impl Codec for Packed {
    fn format(&self) -> Format {
        self.0
    }

    fn row_bytes(&self, _cols: usize) -> usize {
        0
    }

    fn stored_bytes(&self, rows: usize, cols: usize) -> usize {
        self.0.matrix_bytes(rows, cols)
    }

    fn pack(&self, source: &Source, out: &mut [u8]) {
        out.copy_from_slice(source.weights);
    }

    fn pack_panel(&self, _rows: &PanelRows, _panel: &mut [u8]) {
        unreachable!("panels are copied whole");
    }

    #[cfg(test)]
    fn decode(&self, _row: &super::tests::StoredRow, _col: usize) -> f64 {
        unreachable!("the reference decoder of panels is `Format::decode_panel`");
    }
}

#[cfg(test)]
mod tests {
    use crate::format::{Format, PANEL};

    /// The first eight weights of row 1, whose scale is 0.5 and whose other codes are `zero`.
    fn second_row(format: Format, zero: u8, words: &[[u8; 4]]) -> [f32; 8] {
        let mut panel = vec![zero; format.panel_bytes(64)];
        panel[2..4].copy_from_slice(&[0, 0x38]);
        for (index, word) in words.iter().enumerate() {
            panel[32 + 64 * index + 4..][..4].copy_from_slice(word);
        }
        let mut columns = [[0.0; PANEL]; 64];
        format.decode_panel(&panel, &mut columns);
        std::array::from_fn(|col| columns[col][1])
    }

    #[test]
    fn worked_bytes() {
        let int4 = second_row(Format::INT4, 0x88, &[[0x6f, 0x18, 0x90, 0xba]]);
        assert_eq!(int4, [3.5, -1.0, 0.0, -3.5, -4.0, 0.5, 1.0, 1.5]);
        let int8 = second_row(Format::INT8, 0, &[[0x7f, 0, 1, 2], [0xfe, 0x81, 3, 4]]);
        assert_eq!(int8, [63.5, -1.0, 0.0, -63.5, 0.5, 1.5, 1.0, 2.0]);
    }
}
