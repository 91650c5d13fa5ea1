//! NVFP4: E2M1 nibbles, low nibble first, with an E4M3 scale for each 16 columns and one f32
//! factor for the whole matrix.

use super::interleave::interleave_groups;
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{Codes, FP8_FACTOR, Format, Integer, Scale};

const GROUP: usize = 16;
const FORMAT: Integer = Integer { codes: Codes::Fp4, group: GROUP as u16, scale: Scale::E4m3 };

pub(super) struct Nvfp4;

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    matches!(evidence, Evidence::Dtypes { weights: Dtype::U8, scales: Some(Dtype::E4m3) })
        .then_some(Encoding::Nvfp4)
}

/// Gives a panel its rows' factors, and returns the rest of it.
pub(super) fn write_header(factor: f32, panel: &mut [u8]) -> &mut [u8] {
    let (header, groups) = panel.split_at_mut(FORMAT.scale.header_bytes());
    // The factor is halved because the kernels double E2M1 values to make them integers.
    header.as_chunks_mut().0.fill((factor * FP8_FACTOR * 0.5).to_le_bytes());
    groups
}

impl Codec for Nvfp4 {
    fn format(&self) -> Format {
        Format::Integer(FORMAT)
    }

    fn is_valid(&self, cols: usize) -> bool {
        cols.is_multiple_of(GROUP)
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        cols / GROUP
    }

    fn has_factor(&self) -> bool {
        true
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        write_header(rows.factor, panel);
        interleave_groups(FORMAT, rows.cols, rows.weights, rows.scales, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        use super::tests::{FACTOR, e2m1, e4m3, field};
        e2m1(field(row.weights, 4, col)) * e4m3(row.scales[col / GROUP]) * f64::from(FACTOR)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_bytes() {
        // The group's scale is 2, and the tests' factor is 3.
        let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe];
        let positive = [0.0, 3.0, 6.0, 9.0, 12.0, 18.0, 24.0, 36.0];
        let expected = [positive, positive.map(|x| -x)].concat();
        assert_eq!(decode_row(Encoding::Nvfp4, 16, &codes, &[0x40]), expected);
    }
}
