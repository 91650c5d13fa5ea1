//! Turning sixteen bytes of each of a panel's stored rows into four lines.
#![allow(unsafe_code)]

use std::array::from_fn;

use bytemuck::{Pod, cast};

use crate::format::PANEL;
use crate::format::planar::Line;

// How a row's sixteen bytes become its four words.
pub(super) const AS_STORED: u8 = 0;
/// Of each eight bytes, the even ones and then the odd ones.
pub(super) const EVEN_ODD: u8 = 1;
/// The low nibbles of the bytes, and then their high nibbles.
pub(super) const NIBBLES: u8 = 2;

/// Sixteen rows of one length, so that one check of bounds serves them all.
pub(super) struct StoredRows<'a> {
    rows: [&'a [u8]; PANEL],
    #[cfg(target_arch = "x86_64")]
    has_avx2: bool,
}

impl<'a> StoredRows<'a> {
    pub fn new(rows: [&'a [u8]; PANEL]) -> Self {
        assert!(rows.iter().all(|row| row.len() == rows[0].len()));
        Self {
            rows,
            #[cfg(target_arch = "x86_64")]
            has_avx2: crate::cpu::has_avx2(),
        }
    }

    /// Each row's item at byte `at`.
    #[inline(always)]
    pub fn items<T: Pod>(&self, at: usize) -> [T; PANEL] {
        assert!(self.rows[0].get(at..).is_some_and(|rest| rest.len() >= size_of::<T>()));
        let mut items = [T::zeroed(); PANEL];
        for (item, row) in items.iter_mut().zip(&self.rows) {
            // SAFETY: every row is as long as the first, which was just checked.
            *item = unsafe { row.as_ptr().add(at).cast::<T>().read_unaligned() };
        }
        items
    }

    /// The lines from each row's sixteen bytes at `at`.
    #[inline(always)]
    pub fn lines<const ORDER: u8>(&self, at: usize) -> [Line; 4] {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            // SAFETY: `new` checked the CPU's features.
            return unsafe { with_avx2::<ORDER>(self, at) };
        }
        portable::<ORDER>(self, at)
    }
}

#[inline(always)]
fn reordered<const ORDER: u8>(bytes: [u8; 16]) -> [u8; 16] {
    match ORDER {
        AS_STORED => bytes,
        EVEN_ODD => from_fn(|at| bytes[at / 8 * 8 + at % 4 * 2 + at / 4 % 2]),
        _ => {
            let [even, odd]: [[u8; 8]; 2] = from_fn(|odd| from_fn(|at| bytes[2 * at + odd]));
            let low: [u8; 8] = from_fn(|at| even[at] & 15 | odd[at] << 4);
            cast([low, from_fn(|at| even[at] >> 4 | odd[at] & 0xf0)])
        }
    }
}

#[inline(never)]
fn portable<const ORDER: u8>(rows: &StoredRows, at: usize) -> [Line; 4] {
    let mut lines = [[0; PANEL]; 4];
    for (row, bytes) in rows.items(at).into_iter().enumerate() {
        let words: [u32; 4] = cast(reordered::<ORDER>(bytes));
        for (line, word) in lines.iter_mut().zip(words) {
            line[row] = word;
        }
    }
    lines
}

#[cfg(target_arch = "x86_64")]
#[inline(never)]
#[target_feature(enable = "avx2")]
fn with_avx2<const ORDER: u8>(rows: &StoredRows, at: usize) -> [Line; 4] {
    use std::arch::x86_64::*;

    let mut lines = [[_mm256_setzero_si256(); 2]; 4];
    for (half, rows) in rows.items::<__m128i>(at).as_chunks::<8>().0.iter().enumerate() {
        let mut pairs = [_mm256_setzero_si256(); 4];
        for (row, pair) in pairs.iter_mut().enumerate() {
            let bytes = _mm256_set_m128i(rows[row + 4], rows[row]);
            *pair = match ORDER {
                AS_STORED => bytes,
                EVEN_ODD => _mm256_shuffle_epi8(
                    bytes,
                    cast([reordered::<ORDER>(from_fn(|at| at as u8)); 2]),
                ),
                _ => {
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
