//! Noting what a [trial](Sequence::begin_trial) needs to take back some of its tokens: the inputs of
//! each operation on recurrent state. Those are far smaller than a state for each position.

use std::sync::Arc;

use crate::ops::{Conv1d, DeltaInput, DeltaRule, Pooling};
use crate::sequence::{Noted, RecurrentId, Sequence};
use crate::{Batch, Device, Segment, Tensor};

/// An operation that overwrites one recurrent state.
pub(crate) trait Recurrence: Clone + Send + Sync + 'static {
    fn state(&self) -> RecurrentId;

    /// Runs it for its effect on the state.
    fn advance(&self, device: &dyn Device, batch: &mut Batch, inputs: Vec<Tensor>);
}

impl Recurrence for Pooling {
    fn state(&self) -> RecurrentId {
        self.recent
    }

    fn advance(&self, device: &dyn Device, batch: &mut Batch, inputs: Vec<Tensor>) {
        device.run_pool(self, batch, &inputs[0], inputs.get(1));
    }
}

impl Recurrence for Conv1d {
    fn state(&self) -> RecurrentId {
        self.history
    }

    fn advance(&self, device: &dyn Device, batch: &mut Batch, mut inputs: Vec<Tensor>) {
        device.run_conv1d(self, batch, &mut inputs[0]);
    }
}

impl Recurrence for DeltaRule {
    fn state(&self) -> RecurrentId {
        self.state
    }

    fn advance(&self, device: &dyn Device, batch: &mut Batch, mut inputs: Vec<Tensor>) {
        let [queries, keys, values, decay_logits, beta_logits] =
            std::array::from_fn(|index| std::mem::take(&mut inputs[index]));
        device.run_delta_rule(
            self,
            batch,
            DeltaInput { queries, keys, values, decay_logits, beta_logits },
        );
    }
}

/// Gives each sequence that is on trial the means to run `op` again, on the first of its rows.
pub(crate) fn note<D: Device + ?Sized>(
    device: &D,
    op: &impl Recurrence,
    batch: &mut Batch,
    inputs: &[&Tensor],
) {
    for segment in batch.segments.iter_mut().filter(|segment| segment.sequence.is_on_trial()) {
        let kept: Vec<_> = inputs.iter().map(|x| device.keep_rows(x, segment)).collect();
        let (state, op) = (op.state(), op.clone());
        let positions = batch.positions[segment.rows.clone()].to_vec();
        let run_again = move |device: &dyn Device, sequence: &mut Sequence| {
            let count = positions.partition_point(|&position| position < sequence.tokens().len());
            if count > 0 {
                let (rows, positions) = (Vec::from_iter(0..count), &positions[..count]);
                let inputs = kept.iter().map(|x| device.select_rows(x, &rows)).collect();
                let tokens = &sequence.tokens()[positions[0]..][..count].to_vec();
                let segments = vec![Segment { rows: 0..count, sequence }];
                op.advance(device, &mut Batch { tokens, positions, segments }, inputs);
            }
        };
        segment.sequence.note(Noted {
            state,
            is_on_card: device.is_card(),
            run_again: Arc::new(run_again),
        });
    }
}
