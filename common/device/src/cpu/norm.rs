//! RMSNorm and LayerNorm of one row.

use coli_kernels::vector;

use crate::ops::Norm;

pub(super) fn apply(norm: &Norm, row: &mut [f32]) {
    let row = if norm.first_group_only { &mut row[..norm.group] } else { row };
    let mut weights = norm.weight.as_deref().unwrap_or_default().chunks(norm.group).cycle();
    for group in row.chunks_mut(norm.group) {
        if norm.bias.is_some() {
            let mean = vector::sum(group) / group.len() as f32;
            vector::map(group, |value| vector::flush(value - mean));
        }
        vector::rms_norm(group, norm.epsilon);
        match weights.next() {
            Some(weight) if norm.plus_one => {
                vector::combine(group, weight, |value, weight| value * (1.0 + weight));
            }
            Some(weight) => vector::multiply(group, weight),
            None => {}
        }
        if let Some(bias) = &norm.bias {
            vector::add_scaled(group, 1.0, bias);
        }
    }
}
