//! From a publisher's rows to panels, without loss.

use std::array::from_fn;

use super::element::FP8_FACTOR;
use super::fp8::{FP8_GROUP, FP8_GROUP_BYTES, FP8_SCALE_BYTES};
use super::{BlockScale, Codes, Encoding, Format, Integer, PANEL, UNIT, lattice};
use crate::simd::vectorised;
use crate::vector::widen_bf16;

/// Sixteen rows of one length.
type PanelRows<'a> = [&'a [u8]; PANEL];

/// The bytes of some rows of a stored matrix.
pub struct Source<'a> {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    /// Every `step`th stored row is wanted.
    pub step: usize,
    /// Stored rows before the first wanted one that share its row of scales.
    pub scale_phase: usize,
    pub weights: &'a [u8],
    pub scales: &'a [u8],
    /// NVFP4's factor for the whole matrix.
    pub factor: f32,
}

impl Source<'_> {
    pub fn pack(&self, out: &mut [u8]) {
        let format = self.encoding.format();
        assert_eq!(out.len(), format.matrix_bytes(self.rows, self.cols));
        if let Encoding::Packed(_) = self.encoding {
            return out.copy_from_slice(self.weights);
        }
        let row_bytes = self.encoding.row_bytes(self.cols);
        let scale_bytes = self.encoding.scale_row_bytes(self.cols);
        for (index, panel) in out.chunks_exact_mut(format.panel_bytes(self.cols)).enumerate() {
            // A short last panel repeats its last row; those lanes' results are never used.
            let stored = |lane: usize| (index * PANEL + lane).min(self.rows - 1) * self.step;
            let scale_row =
                |lane| (self.scale_phase + stored(lane)) / self.encoding.rows_per_scale();
            let weights = from_fn(|lane| &self.weights[stored(lane) * row_bytes..][..row_bytes]);
            let scales =
                from_fn(|lane| &self.scales[scale_row(lane) * scale_bytes..][..scale_bytes]);
            vectorised(
                #[inline(always)]
                || self.pack_panel(weights, scales, panel),
            );
        }
    }

    #[inline(always)]
    fn pack_panel(&self, weights: PanelRows, scales: PanelRows, panel: &mut [u8]) {
        match (self.encoding, self.encoding.format()) {
            (Encoding::Fp8(scale), _) => pack_fp8(scale, weights, scales, panel),
            (Encoding::Colibri { bits: bits @ (2 | 3), .. }, Format::Integer(format)) => {
                let nibbles = weights.map(|row| widen_to_nibbles(bits, row));
                self.pack_integer(format, from_fn(|lane| &nibbles[lane][..]), scales, panel);
            }
            (Encoding::E8, Format::Integer(format)) => {
                let expanded = weights.map(|row| {
                    let mut parts =
                        (vec![0; self.cols / 2], vec![0; self.cols / lattice::GROUP * 4]);
                    lattice::expand_row(row, &mut parts.0, &mut parts.1);
                    parts
                });
                let nibbles = from_fn(|lane| &expanded[lane].0[..]);
                self.pack_integer(format, nibbles, from_fn(|lane| &expanded[lane].1[..]), panel);
            }
            (_, Format::Integer(format)) => self.pack_integer(format, weights, scales, panel),
            (_, Format::F32) => interleave::<4>(weights, 0, panel),
            _ => interleave::<2>(weights, 0, panel),
        }
    }

    #[inline(always)]
    fn pack_integer(&self, format: Integer, codes: PanelRows, scales: PanelRows, panel: &mut [u8]) {
        let (header, groups) = panel.split_at_mut(format.scale.header_bytes());
        // Halved for the doubled codes.
        header.as_chunks_mut().0.fill((self.factor * FP8_FACTOR * 0.5).to_le_bytes());
        let units_per_group = format.group_cols(self.cols) / UNIT;
        for (index, group) in groups.chunks_mut(format.group_bytes(self.cols)).enumerate() {
            let (group_scales, units) = group.split_at_mut(format.scale.group_bytes());
            match group_scales.len() / PANEL {
                4 => interleave::<4>(scales, index, group_scales),
                _ => interleave::<1>(scales, index, group_scales),
            }
            match format.codes {
                Codes::Int8 => interleave_int8(codes, index * units_per_group, units),
                _ => interleave::<4>(codes, index * units_per_group, units),
            }
        }
    }
}

/// Item `index` of a row of `N`-byte items, with zeros past the row's end.
#[inline(always)]
fn item<const N: usize>(row: &[u8], index: usize) -> [u8; N] {
    match row.as_chunks().0.get(index) {
        Some(item) => *item,
        None => from_fn(|byte| row.get(index * N + byte).copied().unwrap_or(0)),
    }
}

/// Fills `out` with each row's item `first`, then each row's next item, and so on.
#[inline(always)]
fn interleave<const N: usize>(rows: PanelRows, first: usize, out: &mut [u8]) {
    const RUN: usize = 4;
    let columns: &mut [[[u8; N]; PANEL]] = out.as_chunks_mut().0.as_chunks_mut().0;
    let whole = (rows[0].len() / N).saturating_sub(first).min(columns.len()) / RUN * RUN;
    let (body, tail) = columns.split_at_mut(whole);
    for (index, run) in body.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        for (lane, row) in rows.iter().enumerate() {
            let items = &row.as_chunks().0[first + index * RUN..][..RUN];
            for at in 0..RUN {
                run[at][lane] = items[at];
            }
        }
    }
    for (index, column) in tail.iter_mut().enumerate() {
        *column = from_fn(|lane| item(rows[lane], first + whole + index));
    }
}

#[inline(always)]
fn interleave_int8(rows: PanelRows, first: usize, units: &mut [u8]) {
    for (index, unit) in units.chunks_exact_mut(Codes::Int8.unit_bytes()).enumerate() {
        let words: &mut [[u8; 4]] = unit.as_chunks_mut().0;
        for (lane, row) in rows.iter().enumerate() {
            let [a, b, c, d, e, f, g, h] = item(row, first + index);
            (words[lane], words[PANEL + lane]) = ([a, c, e, g], [b, d, f, h]);
        }
    }
}

#[inline(always)]
fn pack_fp8(kind: BlockScale, weights: PanelRows, scales: PanelRows, panel: &mut [u8]) {
    for (index, group) in panel.chunks_mut(FP8_GROUP_BYTES).enumerate() {
        let (group_scales, codes) = group.split_at_mut(FP8_SCALE_BYTES);
        for (out, row) in group_scales.as_chunks_mut().0.iter_mut().zip(scales) {
            let scale = match kind {
                BlockScale::F32 => f32::from_le_bytes(item(row, index)),
                BlockScale::Bf16 => widen_bf16(u16::from_le_bytes(item(row, index))),
                BlockScale::E8m0 => f32::from_bits(u32::from(row[index]) << 23),
            };
            *out = (scale * FP8_FACTOR).to_le_bytes();
        }
        interleave::<1>(weights, index * FP8_GROUP, codes);
    }
}

/// A row of colibri's int2 or int3 codes as int4 nibbles of the same values.
fn widen_to_nibbles(bits: u8, row: &[u8]) -> Vec<u8> {
    // Four 2-bit fields, each to the bottom of its own nibble.
    let spread =
        |byte: u8| (0..4).fold(0, |all, at| all | u16::from(byte >> (2 * at) & 3) << (4 * at));
    if bits == 2 {
        return row.iter().flat_map(|&byte| (spread(byte) + 0x6666).to_le_bytes()).collect();
    }
    let quads = row.chunks_exact(24).flat_map(|group| {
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
    use super::*;
    use crate::Matrix;

    fn decode(encoding: Encoding, cols: usize, weights: &[u8], scales: &[u8]) -> Vec<f32> {
        let source = Source {
            encoding,
            rows: 1,
            cols,
            step: 1,
            scale_phase: 0,
            weights,
            scales,
            factor: 3.0,
        };
        let mut panel = vec![0; encoding.format().panel_bytes(cols)];
        source.pack(&mut panel);
        let mut row = vec![0.0; cols];
        Matrix::new(encoding.format(), 1, cols, &panel).read_row(0, &mut row);
        row
    }

    fn colibri(bits: u8, group: u16, cols: usize, weights: &[u8], scales: &[f32]) -> Vec<f32> {
        decode(Encoding::Colibri { bits, group }, cols, weights, bytemuck::cast_slice(scales))
    }

    #[test]
    fn colibri_per_row_worked_bytes() {
        assert_eq!(colibri(8, 0, 4, &[0x7f, 0xfe, 0x00, 0x81], &[0.5]), [63.5, -1.0, 0.0, -63.5]);
        assert_eq!(colibri(4, 0, 4, &[0x6f, 0x18], &[0.5]), [3.5, -1.0, 0.0, -3.5]);
        assert_eq!(colibri(2, 0, 4, &[0xe7], &[0.5]), [0.5, -0.5, 0.0, 0.5]);
    }

    #[test]
    fn colibri_grouped_worked_bytes() {
        let int4 = [&[0x6f][..], &[0x88; 31], &[0xb1], &[0x88; 31]].concat();
        let expected = [&[3.5, -1.0][..], &[0.0; 62], &[-14.0, 6.0], &[0.0; 62]].concat();
        assert_eq!(colibri(4, 64, 128, &int4, &[0.5, 2.0]), expected);

        let int3 = [&[0xd7, 0xca][..], &[0; 14], &[0xd5], &[0xff; 7]].concat();
        let expected = [&[1.5, -1.5, 0.5, -0.5, 1.0, -1.0, 0.0, 1.5][..], &[0.0; 56]].concat();
        assert_eq!(colibri(3, 64, 64, &int3, &[0.5]), expected);
    }

    #[test]
    fn e8_worked_bytes() {
        let block = [&[1, 3][..], &[0; 62], &[1, 0, 0, 0x10], &[0; 28], &[0, 0x38]].concat();
        let row = decode(Encoding::E8, 256, &block, &[]);
        assert_eq!(row[..8], [-3.75, 0.75, 0.75, 0.75, 2.25, 2.25, 0.75, -0.75]);
    }

    #[test]
    fn fp4_codes_are_low_nibble_first() {
        let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe];
        let e2m1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let scaled = |scale: f32| [e2m1.map(|x| x * scale), e2m1.map(|x| -x * scale)].concat();
        assert_eq!(decode(Encoding::Mxfp4, 32, &codes.repeat(2), &[129]), scaled(4.0).repeat(2));
        assert_eq!(decode(Encoding::Nvfp4, 16, &codes, &[0x40]), scaled(2.0 * 3.0));
    }
}
