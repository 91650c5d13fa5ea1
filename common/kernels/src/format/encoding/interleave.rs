//! The byte moves that turn sixteen stored rows into a panel, which the encodings share.

use std::array::from_fn;

use crate::format::{Codes, Integer, PANEL, UNIT};

/// Sixteen rows of one length.
type ByteRows<'a> = [&'a [u8]; PANEL];

/// Fills an integer panel, but for its header, from rows that already hold the format's codes and
/// scales in column order.
#[inline(always)]
pub(super) fn interleave_groups(
    format: Integer,
    cols: usize,
    codes: ByteRows,
    scales: ByteRows,
    panel: &mut [u8],
) {
    let groups = &mut panel[format.scale.header_bytes()..];
    let units_per_group = format.group_cols(cols) / UNIT;
    for (index, group) in groups.chunks_mut(format.group_bytes(cols)).enumerate() {
        let (group_scales, units) = group.split_at_mut(format.scale.group_bytes());
        match group_scales.len() / PANEL {
            4 => interleave::<4>(scales, index, group_scales),
            2 => interleave::<2>(scales, index, group_scales),
            _ => interleave::<1>(scales, index, group_scales),
        }
        match format.codes {
            Codes::Int8 => interleave_int8(codes, index * units_per_group, units),
            _ => interleave::<4>(codes, index * units_per_group, units),
        }
    }
}

/// Item `index` of a row of `N`-byte items, with zeros past the row's end.
#[inline(always)]
pub(super) fn item<const N: usize>(row: &[u8], index: usize) -> [u8; N] {
    match row.as_chunks().0.get(index) {
        Some(item) => *item,
        None => from_fn(|byte| row.get(index * N + byte).copied().unwrap_or(0)),
    }
}

/// Fills `out` with each row's item `first`, then each row's next item, and so on.
#[inline(always)]
pub(super) fn interleave<const N: usize>(rows: ByteRows, first: usize, out: &mut [u8]) {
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
fn interleave_int8(rows: ByteRows, first: usize, units: &mut [u8]) {
    for (index, unit) in units.chunks_exact_mut(Codes::Int8.unit_bytes()).enumerate() {
        let words: &mut [[u8; 4]] = unit.as_chunks_mut().0;
        for (lane, row) in rows.iter().enumerate() {
            let [a, b, c, d, e, f, g, h] = item(row, first + index);
            (words[lane], words[PANEL + lane]) = ([a, c, e, g], [b, d, f, h]);
        }
    }
}
