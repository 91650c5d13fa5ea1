//! Quantising weights to int4 and int8, sixteen rows at a time.

use std::array::from_fn;

use super::element::widen_f16;
use super::{Codes, Column, Element, Integer, PANEL, UNIT};
use crate::cpu::vectorised_narrowly;

/// Where a group's largest weight may land, in int4 steps. Beyond 8 it is clipped, which buys
/// finer steps for all the others.
const INT4_REACHES: [f32; 12] = [6.75, 7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0, 9.5, 10.0];

#[inline(always)]
fn code(weight: f32, inverse_scale: f32, low: f32, high: f32) -> f32 {
    (weight * inverse_scale).round_ties_even().clamp(low, high)
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Finds each row's weight of the largest magnitude, with its sign.
#[inline(always)]
fn extremes(columns: &[Column]) -> Column {
    columns.iter().fold([0.0; PANEL], |best, column| {
        from_fn(|row| if column[row].abs() > best[row].abs() { column[row] } else { best[row] })
    })
}

/// Finds each row's scale of least squared error. It is signed, so that the extreme weight gets the
/// code -8, which has no positive twin.
#[inline(always)]
fn search_int4_scales(columns: &[Column]) -> Column {
    let extremes = extremes(columns);
    let (mut best_scale, mut best_fit) = ([0.0; PANEL], [0.0; PANEL]);
    for reach in INT4_REACHES {
        let inverses: Column = from_fn(|row| -reach * inverse(extremes[row]));
        let (mut products, mut squares) = ([0.0; PANEL], [0.0; PANEL]);
        for column in columns {
            for row in 0..PANEL {
                let code = code(column[row], inverses[row], -8.0, 7.0);
                products[row] += code * column[row];
                squares[row] += code * code;
            }
        }
        for row in 0..PANEL {
            let scale = products[row] * inverse(squares[row]);
            let fit = scale * products[row];
            // A NaN must reach the scale, or a broken weight would pass for a zero.
            if fit > best_fit[row] || fit.is_nan() {
                (best_scale[row], best_fit[row]) = (scale, fit);
            }
        }
    }
    best_scale
}

#[inline(always)]
fn encode_group(codes: Codes, columns: &[Column], group: &mut [u8]) {
    let wide = codes == Codes::Int8;
    let scales =
        if wide { extremes(columns).map(|x| x.abs() / 127.0) } else { search_int4_scales(columns) };
    let (stored, units) = group.split_at_mut(PANEL * 2);
    Element::F16.encode(&scales, stored);
    let inverses: Column =
        from_fn(|row| inverse(widen_f16(u16::from_le_bytes(stored.as_chunks().0[row]))));
    let (low, high, offset, mask) = if wide { (-127.0, 127.0, 0, 255) } else { (-8.0, 7.0, 8, 15) };
    for (index, unit) in units.chunks_exact_mut(codes.unit_bytes()).enumerate() {
        let mut words = [[0_u32; PANEL]; 2];
        for place in 0..UNIT {
            let column = columns.get(index * UNIT + place).unwrap_or(&[0.0; PANEL]);
            let (half, shift) = if wide { (place % 2, place / 2 * 8) } else { (0, place * 4) };
            for row in 0..PANEL {
                // The sum's low bits are the code in two's complement.
                let bits = (code(column[row], inverses[row], low, high) + 12_582_912.0).to_bits();
                words[half][row] |= (bits.wrapping_add(offset) & mask) << shift;
            }
        }
        unit.copy_from_slice(&bytemuck::bytes_of(&words)[..unit.len()]);
    }
}

pub(super) fn encode_panel(format: Integer, columns: &[Column], panel: &mut [u8]) {
    let cols = columns.len();
    let groups =
        columns.chunks(format.group_cols(cols)).zip(panel.chunks_mut(format.group_bytes(cols)));
    vectorised_narrowly(
        #[inline(always)]
        || {
            for (columns, group) in groups {
                encode_group(format.codes, columns, group);
            }
        },
    );
}
