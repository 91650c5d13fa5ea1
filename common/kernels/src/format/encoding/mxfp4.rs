//! MXFP4: E2M1 nibbles, low nibble first, with a power-of-two scale for each 32 columns.

use super::interleave::interleave_groups;
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{Codes, Format, Integer, Scale};

const GROUP: usize = 32;
const FORMAT: Integer = Integer { codes: Codes::Fp4, group: GROUP as u16, scale: Scale::E8m0 };

pub(super) struct Mxfp4;

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    use Dtype::{E8m0, I8, U8};
    matches!(evidence, Evidence::Dtypes { weights: I8 | U8, scales: Some(E8m0 | U8) })
        .then_some(Encoding::Mxfp4)
}

impl Codec for Mxfp4 {
    fn format(&self) -> Format {
        Format::Integer(FORMAT)
    }

    fn is_valid(&self, cols: usize) -> bool {
        cols.is_multiple_of(GROUP)
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        cols / GROUP
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        interleave_groups(FORMAT, rows.cols, rows.weights, rows.scales, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        use super::tests::{e2m1, e8m0, field};
        e2m1(field(row.weights, 4, col)) * e8m0(row.scales[col / GROUP])
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_bytes() {
        let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe].repeat(2);
        let positive = [0.0, 2.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0];
        let expected = [positive, positive.map(|x| -x)].concat().repeat(2);
        assert_eq!(decode_row(Encoding::Mxfp4, 32, &codes, &[129]), expected);
    }
}
