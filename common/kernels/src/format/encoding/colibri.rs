//! colibri's integers of 8, 4, 3 or 2 bits, with an f32 scale for each row or group of columns.
//!
//! 8-bit codes are two's complement. Narrower ones are offset by half of their range and packed
//! from a byte's low bits up. A 3-bit group of 64 is 16 bytes of the two low bits and then 8 bytes
//! of the high bit. No kernel reads 2 or 3 bits, so those widen to 4.

use std::array::from_fn;

use super::interleave::interleave_groups;
use super::{Codec, Encoding, Evidence, PanelRows};
use crate::format::{Codes, Format, Integer, Scale};

/// Only groups of 64 have been published, so they win where a short row makes two sizes look alike.
const INT4_GROUPS: [u16; 8] = [64, 16, 32, 48, 96, 128, 192, 256];
const INT3_GROUP_BYTES: usize = 24;

pub(super) struct Colibri {
    pub bits: u8,
    /// The columns that share a scale, or 0 for the whole row.
    pub group: u16,
}

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    let Evidence::Sizes(sizes) = evidence else { return None };
    let attempt = |bits, group, names: &[&str]| {
        Some(Encoding::Colibri { bits, group }).filter(|&encoding| sizes.fit(encoding, names))
    };
    let mut groups = INT4_GROUPS.into_iter().filter(|&group| usize::from(group) <= sizes.cols);
    attempt(8, 0, &["int8-row"])
        // A row that is one group has a scale per row, under either name.
        .or_else(|| attempt(4, 0, &["int4-row", "int4-grouped"]))
        .or_else(|| groups.find_map(|group| attempt(4, group, &["int4-grouped"])))
        .or_else(|| attempt(2, 0, &["int2-row"]))
        .or_else(|| attempt(3, 64, &["int3-g64"]))
}

impl Colibri {
    fn integer(&self) -> Integer {
        let codes = if self.bits == 8 { Codes::Int8 } else { Codes::Int4 };
        Integer { codes, group: self.group, scale: Scale::F32 }
    }
}

impl Codec for Colibri {
    fn format(&self) -> Format {
        Format::Integer(self.integer())
    }

    fn name(&self) -> String {
        match self.group {
            0 => format!("int{}-row", self.bits),
            group => format!("int{}-g{group}", self.bits),
        }
    }

    fn is_valid(&self, _cols: usize) -> bool {
        matches!((self.bits, self.group), (2 | 4 | 8, _) | (3, 64))
    }

    fn row_bytes(&self, cols: usize) -> usize {
        match self.bits {
            3 => cols.div_ceil(64) * INT3_GROUP_BYTES,
            bits => (cols * usize::from(bits)).div_ceil(8),
        }
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        4 * if self.group == 0 { 1 } else { cols.div_ceil(self.group.into()) }
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        if self.bits >= 4 {
            return interleave_groups(self.integer(), rows.cols, rows.weights, rows.scales, panel);
        }
        let nibbles = rows.weights.map(|row| widen_to_nibbles(self.bits, row));
        let codes = from_fn(|lane| &nibbles[lane][..]);
        interleave_groups(self.integer(), rows.cols, codes, rows.scales, panel);
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        use super::tests::field;
        let code = match self.bits {
            8 => row.weights[col] as i8,
            3 => {
                let (low, high) = row.weights[col / 64 * INT3_GROUP_BYTES..].split_at(16);
                (field(low, 2, col % 64) + 4 * field(high, 1, col % 64)) as i8 - 4
            }
            bits => field(row.weights, bits.into(), col) as i8 - (1 << (bits - 1)),
        };
        let group = col.checked_div(self.group.into()).unwrap_or(0);
        f64::from(code) * f64::from(f32::from_le_bytes(row.scales.as_chunks().0[group]))
    }
}

/// Rewrites a row of int2 or int3 codes as int4 nibbles of the same values.
fn widen_to_nibbles(bits: u8, row: &[u8]) -> Vec<u8> {
    // This moves each of four 2-bit fields to the bottom of its own nibble.
    let spread =
        |byte: u8| (0..4).fold(0, |all, at| all | u16::from(byte >> (2 * at) & 3) << (4 * at));
    if bits == 2 {
        return row.iter().flat_map(|&byte| (spread(byte) + 0x6666).to_le_bytes()).collect();
    }
    let quads = row.chunks_exact(INT3_GROUP_BYTES).flat_map(|group| {
        (0..16).map(move |quad| {
            let thirds = u16::from(group[16 + quad / 2] >> (quad % 2 * 4));
            let thirds = (0..4).fold(0, |all, at| all | (thirds >> at & 1) << (4 * at + 2));
            (spread(group[quad]) | thirds) + 0x4444
        })
    });
    quads.flat_map(u16::to_le_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    fn colibri(bits: u8, group: u16, cols: usize, weights: &[u8], scales: &[f32]) -> Vec<f32> {
        decode_row(Encoding::Colibri { bits, group }, cols, weights, bytemuck::cast_slice(scales))
    }

    #[test]
    fn per_row_worked_bytes() {
        assert_eq!(colibri(8, 0, 4, &[0x7f, 0xfe, 0x00, 0x81], &[0.5]), [63.5, -1.0, 0.0, -63.5]);
        assert_eq!(colibri(4, 0, 4, &[0x6f, 0x18], &[0.5]), [3.5, -1.0, 0.0, -3.5]);
        assert_eq!(colibri(2, 0, 4, &[0xe7], &[0.5]), [0.5, -0.5, 0.0, 0.5]);
    }

    #[test]
    fn grouped_worked_bytes() {
        let int4 = [&[0x6f][..], &[0x88; 31], &[0xb1], &[0x88; 31]].concat();
        let expected = [&[3.5, -1.0][..], &[0.0; 62], &[-14.0, 6.0], &[0.0; 62]].concat();
        assert_eq!(colibri(4, 64, 128, &int4, &[0.5, 2.0]), expected);

        let int3 = [&[0xd7, 0xca][..], &[0; 14], &[0xd5], &[0xff; 7]].concat();
        let expected = [&[1.5, -1.5, 0.5, -0.5, 1.0, -1.0, 0.0, 1.5][..], &[0.0; 56]].concat();
        assert_eq!(colibri(3, 64, 64, &int3, &[0.5]), expected);
    }
}
