//! RoPE of one row.

use coli_kernels::cpu::vectorised;

use crate::ops::{Rope, Rotation};

pub(super) fn angles(rope: &Rope, position_of_pair: impl Fn(usize) -> usize, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(rope.frequencies.len());
    for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
        // The product is rounded to f32, as it was in training.
        let (sin, cos) =
            libm::sincos(f64::from(position_of_pair(pair) as f32 * rope.frequencies[pair]));
        (*sine, *cosine) = (sin as f32 * rope.magnitude, cos as f32 * rope.magnitude);
    }
}

pub(super) fn rotate(rotation: Rotation, angles: &[f32], row: &mut [f32]) {
    let (Rotation::Halves { head_dim }
    | Rotation::FirstPairs { head_dim }
    | Rotation::LastPairs { head_dim }
    | Rotation::UndoLastPairs { head_dim }) = rotation;
    let last = head_dim - angles.len();
    for head in row.chunks_mut(head_dim) {
        match rotation {
            Rotation::Halves { .. } => turn_halves(angles, head),
            Rotation::FirstPairs { .. } => turn_pairs(angles, head, 1.0),
            Rotation::LastPairs { .. } => turn_pairs(angles, &mut head[last..], 1.0),
            Rotation::UndoLastPairs { .. } => turn_pairs(angles, &mut head[last..], -1.0),
        }
    }
}

fn turn_halves(angles: &[f32], head: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    vectorised(
        #[inline(always)]
        || {
            for ((first, second), (cosine, sine)) in
                firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
            {
                (*first, *second) =
                    (*first * cosine - *second * sine, *second * cosine + *first * sine);
            }
        },
    );
}

fn turn_pairs(angles: &[f32], values: &mut [f32], direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    vectorised(
        #[inline(always)]
        || {
            let pairs = values.as_chunks_mut().0.iter_mut();
            for ([even, odd], (cosine, sine)) in pairs.zip(cosines.iter().zip(sines)) {
                let sine = sine * direction;
                (*even, *odd) = (*even * cosine - *odd * sine, *odd * cosine + *even * sine);
            }
        },
    );
}
