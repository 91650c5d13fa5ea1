//! FP8: an E4M3 byte for each weight, and a scale for each 128 × 128 of them or for each row.

use serde::{Deserialize, Serialize};

use super::interleave::{interleave, item};
use super::{Codec, Dtype, Encoding, Evidence, PanelRows};
use crate::format::{FP8_FACTOR, FP8_GROUP, FP8_GROUP_BYTES, FP8_SCALE_BYTES, Format};
use crate::vector::widen_bf16;

pub(super) struct Fp8 {
    pub scale: BlockScale,
    pub by_row: bool,
}

/// The type in which a block's scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockScale {
    F32,
    Bf16,
    E8m0,
}

impl BlockScale {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::E8m0 => 1,
        }
    }
}

pub(super) fn recognise(evidence: &Evidence) -> Option<Encoding> {
    let kind = |scales| match scales {
        Dtype::F32 => Some(BlockScale::F32),
        Dtype::Bf16 => Some(BlockScale::Bf16),
        Dtype::E8m0 => Some(BlockScale::E8m0),
        _ => None,
    };
    match *evidence {
        Evidence::Dtypes { weights: Dtype::E4m3, scales } => kind(scales?).map(Encoding::Fp8),
        Evidence::RowScales { weights: Dtype::E4m3, scales, group: 0 } => {
            kind(scales).map(Encoding::Fp8Rows)
        }
        Evidence::Sizes(sizes) => Some(Encoding::Fp8(BlockScale::F32))
            .filter(|&encoding| sizes.fit(encoding, &["fp8-e4m3-b128"])),
        _ => None,
    }
}

impl Codec for Fp8 {
    fn format(&self) -> Format {
        Format::Fp8
    }

    fn scale_row_bytes(&self, cols: usize) -> usize {
        self.scale.bytes() * if self.by_row { 1 } else { cols.div_ceil(FP8_GROUP) }
    }

    fn rows_per_scale(&self) -> usize {
        if self.by_row { 1 } else { FP8_GROUP }
    }

    #[inline(always)]
    fn pack_panel(&self, rows: &PanelRows, panel: &mut [u8]) {
        for (index, group) in panel.chunks_mut(FP8_GROUP_BYTES).enumerate() {
            let (group_scales, codes) = group.split_at_mut(FP8_SCALE_BYTES);
            let block = if self.by_row { 0 } else { index };
            for (out, row) in group_scales.as_chunks_mut().0.iter_mut().zip(rows.scales) {
                let scale = match self.scale {
                    BlockScale::F32 => f32::from_le_bytes(item(row, block)),
                    BlockScale::Bf16 => widen_bf16(u16::from_le_bytes(item(row, block))),
                    BlockScale::E8m0 => f32::from_bits(u32::from(row[block]) << 23),
                };
                *out = (scale * FP8_FACTOR).to_le_bytes();
            }
            interleave::<1>(rows.weights, index * FP8_GROUP, codes);
        }
    }

    #[cfg(test)]
    fn decode(&self, row: &super::tests::StoredRow, col: usize) -> f64 {
        let block = if self.by_row { 0 } else { col / 128 };
        let scale = match self.scale {
            BlockScale::F32 => f32::from_le_bytes(row.scales.as_chunks().0[block]).into(),
            BlockScale::Bf16 => half::bf16::from_le_bytes(row.scales.as_chunks().0[block]).into(),
            BlockScale::E8m0 => super::tests::e8m0(row.scales[block]),
        };
        super::tests::e4m3(row.weights[col]) * scale
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::decode_row;
    use super::*;

    #[test]
    fn worked_bytes() {
        let weights = [&[0x38, 0xc4, 0x7e, 0x01][..], &[0; 124], &[0x38]].concat();
        let expected = [&[0.5, -1.5, 224.0, 1.0 / 1024.0][..], &[0.0; 124], &[4.0]].concat();
        let half_then_four: [(_, &[u8]); 3] = [
            (BlockScale::F32, &[0, 0, 0, 0x3f, 0, 0, 0x80, 0x40]),
            (BlockScale::Bf16, &[0, 0x3f, 0x80, 0x40]),
            (BlockScale::E8m0, &[126, 129]),
        ];
        for (kind, scales) in half_then_four {
            assert_eq!(decode_row(Encoding::Fp8(kind), 129, &weights, scales), expected);
            let by_row =
                decode_row(Encoding::Fp8Rows(kind), 129, &weights, &scales[..kind.bytes()]);
            assert_eq!((&by_row[..128], by_row[128]), (&expected[..128], 0.5));
        }
    }
}
