//! Plain F32, F16 and BF16: little-endian values, row after row, with no scales.

use super::interleave::interleave;
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{Element, Format, PANEL};

/// Holds the float format of the same type.
pub(super) struct Float(pub Format);

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    match evidence {
        Evidence::Dtypes { weights: Dtype::F32, .. } => Some(Encoding::F32),
        Evidence::Dtypes { weights: Dtype::F16, .. } => Some(Encoding::F16),
        Evidence::Dtypes { weights: Dtype::Bf16, .. } => Some(Encoding::Bf16),
        _ => None,
    }
}

impl Codec for Float {
    fn format(&self) -> Format {
        self.0
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        match self.0 {
            Format::F32 => interleave::<4>(rows.weights, 0, panel),
            _ => interleave::<2>(rows.weights, 0, panel),
        }
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        match self.0 {
            Format::F32 => f32::from_le_bytes(row.weights.as_chunks().0[col]).into(),
            Format::F16 => half::f16::from_le_bytes(row.weights.as_chunks().0[col]).into(),
            _ => half::bf16::from_le_bytes(row.weights.as_chunks().0[col]).into(),
        }
    }
}

/// A matrix of floats that lies column after column.
pub struct Transposed<'a> {
    pub element: Element,
    pub rows: usize,
    /// The number of values from one column to the next, and from one wanted row to the next.
    pub stride: usize,
    pub step: usize,
    /// These start with the first wanted value, and end in the last column.
    pub values: &'a [u8],
}

impl Transposed<'_> {
    /// Repacks the rows into panels of the same type.
    pub fn pack(&self, out: &mut [u8]) {
        match self.element.bytes() {
            4 => self.pack_as::<4>(out),
            _ => self.pack_as::<2>(out),
        }
    }

    fn pack_as<const N: usize>(&self, out: &mut [u8]) {
        let out: &mut [[[u8; N]; PANEL]] = out.as_chunks_mut().0.as_chunks_mut().0;
        let cols = out.len() / self.rows.div_ceil(PANEL);
        for (col, column) in self.values.as_chunks::<N>().0.chunks(self.stride).enumerate() {
            for (panel, out) in out[col..].iter_mut().step_by(cols).enumerate() {
                // A short last panel repeats its last row, as in every encoding.
                let row = |lane: usize| (panel * PANEL + lane).min(self.rows - 1);
                *out = std::array::from_fn(|lane| column[row(lane) * self.step]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_bytes() {
        assert_eq!(decode_row(Encoding::F32, 1, &[0, 0, 0xc0, 0x3f], &[]), [1.5]);
        assert_eq!(decode_row(Encoding::F16, 2, &[0, 0x3e, 0, 0xc0], &[]), [1.5, -2.0]);
        assert_eq!(decode_row(Encoding::Bf16, 2, &[0xc0, 0x3f, 0, 0xc0], &[]), [1.5, -2.0]);
    }
}
