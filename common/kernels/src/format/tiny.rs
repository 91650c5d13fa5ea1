//! Flushing tiny weights and scales to zero as they are loaded; see [`crate::vector::flush`].

use super::{FP8_GROUP_BYTES, FP8_SCALE_BYTES, Format, Integer, MXFP8_GROUP_BYTES, PANEL, Scale};
use crate::cpu::vectorised_narrowly;
use crate::vector::TINY_BITS;

/// The exponent of the least scale that is kept.
const LEAST_POWER: i8 = -40;

impl Format {
    /// Zeroes every weight or scale in `panels` that is below 2^-40. F16 has none.
    pub fn flush_tiny(self, cols: usize, panels: &mut [u8]) {
        let each_panel = panels.chunks_mut(self.panel_bytes(cols).max(1));
        match self {
            Self::F32 => flush_f32(panels),
            Self::Bf16 => flush_bf16(panels),
            Self::Fp8 => (each_panel.flat_map(|panel| panel.chunks_mut(FP8_GROUP_BYTES)))
                .for_each(|group| flush_f32(&mut group[..FP8_SCALE_BYTES])),
            Self::Mxfp8 => (each_panel.flat_map(|panel| panel.chunks_mut(MXFP8_GROUP_BYTES)))
                .for_each(|group| flush_e8m0(&mut group[..PANEL], 127)),
            Self::Integer(integer) if integer.scale != Scale::F16 => {
                each_panel.for_each(|panel| flush_scales(integer, cols, panel));
            }
            _ => {}
        }
    }
}

fn flush_scales(integer: Integer, cols: usize, panel: &mut [u8]) {
    let (header, groups) = panel.split_at_mut(integer.scale.header_bytes());
    flush_f32(header);
    for group in groups.chunks_mut(integer.group_bytes(cols)) {
        match integer.scale {
            Scale::F32 => flush_f32(&mut group[..4 * PANEL]),
            Scale::E8m0 => flush_e8m0(&mut group[..PANEL], 128),
            _ => return,
        }
    }
}

/// `one` is the byte that counts as 1.
fn flush_e8m0(scales: &mut [u8], one: u8) {
    let least = one.saturating_add_signed(LEAST_POWER);
    scales.iter_mut().for_each(|scale| *scale = if *scale < least { 0 } else { *scale });
}

fn flush_f32(bytes: &mut [u8]) {
    vectorised_narrowly(
        #[inline(always)]
        || {
            for value in bytes.as_chunks_mut().0 {
                *value = crate::vector::flush(f32::from_le_bytes(*value)).to_le_bytes();
            }
        },
    );
}

fn flush_bf16(bytes: &mut [u8]) {
    vectorised_narrowly(
        #[inline(always)]
        || {
            for value in bytes.as_chunks_mut().0 {
                let tiny = u16::from_le_bytes(*value) & 0x7fff < (TINY_BITS >> 16) as u16;
                *value = if tiny { [0; 2] } else { *value };
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use rand::{RngCore, SeedableRng};

    use super::*;
    use crate::format::Codes;

    #[test]
    fn only_tiny_weights_change_and_they_become_zero() {
        let integer = |codes, scale| Format::Integer(Integer { codes, group: 32, scale });
        let scaled = [integer(Codes::Int4, Scale::F32), integer(Codes::Fp4, Scale::E8m0)];
        let floats = [Format::F32, Format::Bf16, Format::Fp8, Format::Mxfp8];
        for format in floats.into_iter().chain(scaled) {
            let mut panel = vec![0; format.panel_bytes(300)];
            rand_chacha::ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut panel);
            let (mut before, mut after) = ([[0.0; PANEL]; 300], [[0.0; PANEL]; 300]);
            format.decode_panel(&panel, &mut before);
            format.flush_tiny(300, &mut panel);
            format.decode_panel(&panel, &mut after);
            // A code is at most 12, and a nonzero FP8 value is read as 2^-17 or more.
            let (gone, least) = (12.0 * 0.5_f32.powi(40), 0.5_f32.powi(57));
            let mut flushed = 0;
            for (before, after) in before.as_flattened().iter().zip(after.as_flattened()) {
                let same = before.to_bits() == after.to_bits();
                assert!(same || *after == 0.0 && before.abs() < gone, "{format}: {before}");
                assert!(*after == 0.0 || after.is_nan() || after.abs() >= least, "{format}");
                flushed += usize::from(!same);
            }
            assert!(flushed > 100, "{format}");
        }
    }
}
