//! Turning sixteen bytes of each of a panel's stored rows into four lines.
#![allow(unsafe_code)]

use std::array::from_fn;

use crate::format::PANEL;
use crate::format::planar::Line;

/// How a row's sixteen bytes become its four words.
#[derive(Clone, Copy)]
pub(super) enum Order {
    AsStored,
    /// Of each eight bytes, the even ones and then the odd ones.
    EvenOdd,
    /// The low nibbles of the bytes, and then their high nibbles.
    Nibbles,
}

impl Order {
    #[inline(always)]
    fn apply(self, bytes: [u8; 16]) -> [u8; 16] {
        match self {
            Self::AsStored => bytes,
            Self::EvenOdd => from_fn(|at| bytes[at / 8 * 8 + at % 4 * 2 + at / 4 % 2]),
            Self::Nibbles => {
                let [even, odd]: [[u8; 8]; 2] = from_fn(|odd| from_fn(|at| bytes[2 * at + odd]));
                let low: [u8; 8] = from_fn(|at| even[at] & 15 | odd[at] << 4);
                bytemuck::cast([low, from_fn(|at| even[at] >> 4 | odd[at] & 0xf0)])
            }
        }
    }
}

/// The lines from each row's sixteen bytes at `at`.
#[inline(always)]
pub(super) fn transpose(rows: &[&[u8]; PANEL], at: usize, order: Order) -> [Line; 4] {
    #[cfg(target_arch = "x86_64")]
    if crate::cpu::has_avx2() {
        // SAFETY: the CPU's features were just checked.
        return unsafe { with_avx2(rows, at, order) };
    }
    portable(rows, at, order)
}

#[inline(always)]
fn sixteen(row: &[u8], at: usize) -> [u8; 16] {
    bytemuck::pod_read_unaligned(&row[at..at + 16])
}

#[inline(never)]
fn portable(rows: &[&[u8]; PANEL], at: usize, order: Order) -> [Line; 4] {
    let mut lines = [[0; PANEL]; 4];
    for (row, bytes) in rows.iter().enumerate() {
        let words: [u32; 4] = bytemuck::cast(order.apply(sixteen(bytes, at)));
        for (line, word) in lines.iter_mut().zip(words) {
            line[row] = word;
        }
    }
    lines
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(rows: &[&[u8]; PANEL], at: usize, order: Order) -> [Line; 4] {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    let mut lines = [[_mm256_setzero_si256(); 2]; 4];
    for (half, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
        let mut pairs = [_mm256_setzero_si256(); 4];
        for (row, pair) in pairs.iter_mut().enumerate() {
            let bytes =
                _mm256_set_m128i(cast(sixteen(rows[row + 4], at)), cast(sixteen(rows[row], at)));
            *pair = match order {
                Order::AsStored => bytes,
                Order::EvenOdd => _mm256_shuffle_epi8(
                    bytes,
                    cast([Order::EvenOdd.apply(from_fn(|at| at as u8)); 2]),
                ),
                Order::Nibbles => {
                    let (mask, join) = (_mm256_set1_epi8(15), _mm256_set1_epi16(0x1001));
                    let low = _mm256_and_si256(bytes, mask);
                    let high = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask);
                    let (low, high) =
                        (_mm256_maddubs_epi16(low, join), _mm256_maddubs_epi16(high, join));
                    _mm256_packus_epi16(low, high)
                }
            };
        }
        let [a, b, c, d] = pairs;
        let (front, back) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
        lines[0][half] = _mm256_unpacklo_epi64(front, back);
        lines[1][half] = _mm256_unpackhi_epi64(front, back);
        let (front, back) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
        lines[2][half] = _mm256_unpacklo_epi64(front, back);
        lines[3][half] = _mm256_unpackhi_epi64(front, back);
    }
    cast(lines)
}
