//! ggml's types, decoded a weight at a time from their stored blocks.

use super::super::tests::{FACTOR, e2m1, e4m3, e8m0};
use super::Ggml;
use crate::format::Planar::*;
use crate::format::grids;

const IQ4: [f64; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
];

/// Weight `i` of a block.
pub fn decode(ggml: Ggml, block: &[u8], i: usize) -> f64 {
    // Reads `bits`-bit codes from runs of `run` bytes: each byte's lowest bits, then its next.
    let code = |at: usize, bits: usize, run: usize, i: usize| {
        let per_run = run * 8 / bits;
        let byte = block[at + i / per_run * run + i % run];
        usize::from(byte) >> (i % per_run / run * bits) & ((1 << bits) - 1)
    };
    let q = |at, bits, run, i| code(at, bits, run, i) as f64;
    let byte = |at: usize| usize::from(block[at]);
    let short = |at: usize| byte(at) | byte(at + 1) << 8;
    let word = |at: usize| short(at) | short(at + 2) << 16;
    let widen = |bits: usize| f64::from(half::f16::from_bits(bits as u16));
    let f16 = |at| widen(short(at));
    let odd = |field: usize| (2 * field + 1) as f64;
    let rank = |grid: &[u32], index: usize, width| (grid[index] >> (i % width * 4) & 15) as usize;
    let sign = |bit: usize| 1.0 - 2.0 * bit as f64;
    let field_sign =
        |seven: usize| sign((seven | (seven.count_ones() as usize % 2) << 7) >> (i % 8) & 1);
    let word_scale =
        |word: usize| odd(word >> 28) * field_sign(word >> (i % 32 / 8 * 7) & 127) * f16(0);
    let iq2 = |grid: &[u32], index| [8.0, 25.0, 43.0][rank(grid, index, 8)] / 8.0;
    let iq1 = |index, minus| rank(&grids::IQ1, index, 8) as f64 - 1.0 + sign(minus) / 8.0;
    let with_min = |value: f64| {
        let (j, s) = (i / 32, |at: usize| byte(4 + at));
        let (a, b) = match j {
            0..4 => (s(j) % 64, s(j + 4) % 64),
            _ => (s(j + 4) % 16 + s(j - 4) / 64 * 16, s(j + 4) / 16 + s(j) / 64 * 16),
        };
        f16(0) * a as f64 * value - f16(2) * b as f64
    };
    let planar = match ggml {
        Ggml::Q8_0 => return f16(0) * f64::from(block[2 + i] as i8),
        Ggml::Q4_0 => return f16(0) * (q(2, 4, 16, i) - 8.0),
        Ggml::Mxfp4 => return e8m0(block[0]) * e2m1(code(1, 4, 16, i) as u8),
        Ggml::Nvfp4 => {
            let scale = if block[i / 16] == 127 { 0.0 } else { e4m3(block[i / 16] & 127) };
            return scale * e2m1(code(4, 4, 8, i) as u8) * f64::from(FACTOR);
        }
        Ggml::Planar(planar) => planar,
    };
    match planar {
        Q4_1 => f16(0) * q(4, 4, 16, i) + f16(2),
        Q5_0 => f16(0) * (q(6, 4, 16, i) + 16.0 * q(2, 1, 1, i) - 16.0),
        Q5_1 => f16(0) * (q(8, 4, 16, i) + 16.0 * q(4, 1, 1, i)) + f16(2),
        Q2_0 => f16(0) * (q(2, 2, 1, i) - 1.0),
        Q1_0 => f16(0) * (2.0 * q(2, 1, 1, i) - 1.0),
        Q2K => {
            f16(80) * q(0, 4, 1, i / 16 * 2) * q(16, 2, 32, i)
                - f16(82) * q(0, 4, 1, i / 16 * 2 + 1)
        }
        Q3K => {
            let scale = q(96, 4, 8, i / 16) + 16.0 * q(104, 2, 4, i / 16) - 32.0;
            f16(108) * scale * (q(32, 2, 32, i) + 4.0 * q(0, 1, 32, i) - 4.0)
        }
        Q4K => with_min(q(16, 4, 32, i)),
        Q5K => with_min(q(48, 4, 32, i) + 16.0 * q(16, 1, 32, i)),
        Q6K => {
            let scale = f64::from(block[192 + i / 16] as i8);
            f16(208) * scale * (q(0, 4, 64, i) + 16.0 * q(128, 2, 32, i) - 32.0)
        }
        Iq4Nl => f16(0) * IQ4[code(2, 4, 16, i)],
        Iq4Xs => {
            f16(0)
                * (q(4, 4, 1, i / 32) + 16.0 * q(2, 2, 1, i / 32) - 32.0)
                * IQ4[code(8, 4, 16, i)]
        }
        Iq3Xxs => {
            let magnitudes = [4.0, 12.0, 20.0, 28.0, 36.0, 44.0, 52.0, 62.0];
            let magnitude = magnitudes[rank(&grids::IQ3_XXS, byte(2 + i / 4), 4)];
            word_scale(word(66 + i / 32 * 4)) * magnitude / 4.0
        }
        Iq3S => {
            let rank = rank(&grids::IQ3_S, byte(2 + i / 4) + 256 * code(66, 1, 1, i / 4), 4);
            f16(0) * odd(code(106, 4, 1, i / 32)) * odd(rank) * sign(code(74, 1, 1, i))
        }
        Iq2Xxs => {
            let at = 2 + i / 32 * 8;
            word_scale(word(at + 4)) * iq2(&grids::IQ2_XXS, byte(at + i % 32 / 8))
        }
        Iq2Xs => {
            let (u, scale) = (short(2 + i / 8 * 2), odd(code(66, 4, 1, i / 16)));
            f16(0) * scale * iq2(&grids::IQ2_XS, u % 512) * field_sign(u / 512)
        }
        Iq2S => {
            let entry = iq2(&grids::IQ2_S, byte(2 + i / 8) + 256 * code(66, 2, 1, i / 8));
            f16(0) * odd(code(74, 4, 1, i / 16)) * entry * sign(code(34, 1, 1, i))
        }
        Iq1S => {
            let u = short(34 + i / 32 * 2);
            let index = byte(2 + i / 8) + 256 * (u >> (i % 32 / 8 * 3) & 7);
            f16(0) * odd(u >> 12 & 7) * iq1(index, u >> 15)
        }
        Iq1M => {
            let d = widen((0..4).map(|k| short(48 + 2 * k) >> 12 << (4 * k)).sum());
            let (field, high) =
                (short(48 + i / 64 * 2) >> (i % 64 / 16 * 3), code(32, 4, 1, i / 8));
            d * odd(field & 7) * iq1(byte(i / 8) + 256 * (high % 8), high / 8)
        }
    }
}

/// Gives arbitrary blocks floats of a size that weights have, and leaves their signs.
pub fn make_scales_ordinary(ggml: Ggml, rows: &mut [u8]) {
    for block in rows.chunks_mut(ggml.kind().block_bytes) {
        let tops: &[usize] = match ggml {
            Ggml::Mxfp4 => {
                block[0] = 112 + block[0] % 16;
                &[]
            }
            Ggml::Nvfp4 => &[],
            Ggml::Planar(Iq1M) => {
                block[55] = block[55] & 0x8f | 0x20;
                &[]
            }
            Ggml::Planar(Q4_1 | Q5_1 | Q4K | Q5K) => &[1, 3],
            Ggml::Planar(Q2K) => &[81, 83],
            Ggml::Planar(Q3K) => &[109],
            Ggml::Planar(Q6K) => &[209],
            _ => &[1],
        };
        tops.iter().for_each(|&top| block[top] = block[top] & 0x8f | 0x20);
    }
}
