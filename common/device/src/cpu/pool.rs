//! Pooling groups of consecutive tokens into one entry each.

use coli_kernels::{Rows, vector};

use crate::batch::Batch;
use crate::ops::{PoolShape, Pooling};

pub(super) fn run(op: &Pooling, batch: &mut Batch, values: &Rows, gates: Option<&Rows>) -> Rows {
    let (group, input_width) = (op.shape.group, op.shape.input_width());
    let mut entries = Vec::new();
    for segment in &mut batch.segments {
        let recent = segment.sequence.recurrent_state(op.recent);
        for row in segment.rows.clone() {
            let position = batch.positions[row];
            let (own_values, own_gates) =
                recent[slot(op.shape, position)..][..2 * input_width].split_at_mut(input_width);
            own_values.copy_from_slice(&values[row]);
            if let Some(gates) = gates {
                own_gates.copy_from_slice(&gates[row]);
            }
            if let Some(bias) = &op.position_bias {
                let bias = &bias[position % group * input_width..][..input_width];
                vector::add_scaled(own_gates, 1.0, bias);
            }
            if (position + 1).is_multiple_of(group) {
                entries.extend(entry(op.shape, recent, position + 1 - group));
            }
        }
    }
    Rows::from_values(op.shape.width, entries)
}

fn slot(shape: PoolShape, position: usize) -> usize {
    position % shape.reach() * 2 * shape.input_width()
}

/// The entry of the group that starts at position `first`.
fn entry(shape: PoolShape, recent: &[f32], first: usize) -> Vec<f32> {
    let (PoolShape { group, width, overlapping }, input_width) = (shape, shape.input_width());
    let earliest = if overlapping { first.saturating_sub(group) } else { first };
    let members = (earliest..first + group).map(|position| {
        let half = if position < first { 0 } else { input_width - width };
        let values = &recent[slot(shape, position) + half..];
        (&values[..width], &values[input_width..][..width])
    });
    let mut peaks = vec![f32::MIN; width];
    members.clone().for_each(|(_, gates)| vector::combine(&mut peaks, gates, f32::max));
    let [mut entry, mut totals, mut weights] = [(); 3].map(|()| vec![0.0; width]);
    for (values, gates) in members {
        weights.copy_from_slice(gates);
        vector::combine(
            &mut weights,
            &peaks,
            #[inline(always)]
            |gate, peak| vector::exp(gate - peak),
        );
        vector::add_scaled(&mut totals, 1.0, &weights);
        vector::multiply(&mut weights, values);
        vector::add_scaled(&mut entry, 1.0, &weights);
    }
    vector::combine(&mut entry, &totals, |sum, total| vector::flush(sum / total));
    entry
}
