//! Floating-point numbers as weights and the KV cache hold them.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::PANEL;
use crate::cpu::vectorised;
use crate::vector::{narrow_bf16, widen_bf16};

/// How many values are converted at a time in a buffer on the stack.
const RUN: usize = 64;

/// A little-endian number type that the float kernel widens to f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
    Bf16,
    /// E4M3, read as 1/256 of its value: then its bits are the top of an f16.
    Fp8,
}

/// What a value decoded as [`Element::Fp8`] must be multiplied by.
pub const FP8_FACTOR: f32 = 256.0;

#[inline(always)]
pub(crate) fn widen_fp8(byte: u8) -> f32 {
    widen_f16((i16::from(byte as i8) << 7) as u16 & 0xbf80)
}

/// This compiles without branches, so that loops over it vectorise.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let magnitude = match rest {
        0..0x400 => (rest as f32 * (1.0 / 16_777_216.0)).to_bits(),
        0x400..0x7c00 => (rest << 13) + (112 << 23),
        _ => rest << 13 | 0x7f80_0000,
    };
    f32::from_bits(sign | magnitude)
}

impl Element {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    /// Fills `values` from the start of `bytes`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = widen(*bytes);
            }
        }
        let bytes = &bytes[..values.len() * self.bytes()];
        #[cfg(target_arch = "x86_64")]
        if self == Self::F16 && crate::cpu::try_widen_f16(bytes, values) {
            return;
        }
        if let (Self::F16, Ok(halves)) = (self, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
            return halves.convert_to_f32_slice(values);
        }
        vectorised(
            #[inline(always)]
            || match self {
                Self::F32 => each(bytes, values, f32::from_le_bytes),
                Self::F16 => each(bytes, values, |pair| widen_f16(u16::from_le_bytes(pair))),
                Self::Bf16 => each(bytes, values, |pair| widen_bf16(u16::from_le_bytes(pair))),
                Self::Fp8 => each(bytes, values, |[byte]| widen_fp8(byte)),
            },
        );
    }

    /// Rounds to nearest. F16 saturates, since one infinity in the KV cache would spoil every
    /// later token. FP8 is only ever read.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        let bytes = &mut bytes[..values.len() * self.bytes()];
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::Bf16 => vectorised(
                #[inline(always)]
                || {
                    for (pair, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                        *pair = narrow_bf16(value).to_le_bytes();
                    }
                },
            ),
            Self::F16 => {
                let (mut capped, mut halves) = ([0.0; RUN], [f16::ZERO; RUN]);
                for (values, bytes) in values.chunks(RUN).zip(bytes.chunks_mut(2 * RUN)) {
                    for (capped, value) in capped.iter_mut().zip(values) {
                        *capped = value.clamp(-65504.0, 65504.0);
                    }
                    halves.convert_from_f32_slice(&capped);
                    bytes.copy_from_slice(bytemuck::cast_slice(&halves[..values.len()]));
                }
            }
            Self::Fp8 => unreachable!("nothing is rounded to FP8"),
        }
    }

    /// Writes `values` as one of a panel's sixteen rows.
    pub fn encode_lane(self, values: &[f32], lane: usize, panel: &mut [u8]) {
        fn scatter<const N: usize>(encoded: &[u8], lane: usize, columns: &mut [u8]) {
            let columns = columns.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0;
            for (column, value) in columns.iter_mut().zip(encoded.as_chunks().0) {
                column[lane] = *value;
            }
        }
        let mut encoded = [0; RUN * 4];
        for (values, columns) in
            values.chunks(RUN).zip(panel.chunks_mut(RUN * PANEL * self.bytes()))
        {
            let encoded = &mut encoded[..values.len() * self.bytes()];
            self.encode(values, encoded);
            if self == Self::F32 {
                scatter::<4>(encoded, lane, columns)
            } else {
                scatter::<2>(encoded, lane, columns)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()));
        }
    }

    #[test]
    fn fp8_worked_bytes() {
        let values = [0x38, 0xc4, 0x7e, 0x01].map(|byte| widen_fp8(byte) * FP8_FACTOR);
        assert_eq!(values, [1.0, -3.0, 448.0, 1.0 / 512.0]);
    }

    #[test]
    fn f16_saturates() {
        let (mut bytes, mut values) = ([0; 6], [0.0; 3]);
        Element::F16.encode(&[1e9, -1e9, 1.5], &mut bytes);
        Element::F16.decode(&bytes, &mut values);
        assert_eq!(values, [65504.0, -65504.0, 1.5]);
    }
}
