//! The softmax of attention, taken in runs as in flash attention. Each run is weighed on its own,
//! and the runs are folded in order, so the bits do not depend on who computes which run.

use coli_kernels::cpu::vectorised;
use coli_kernels::vector::{self, flush};

use crate::ops::SOFTMAX_RUN;

/// The highest score of some entries, and the sum of their weights where that score weighs 1.
#[derive(Clone, Copy)]
pub(super) struct OnlineSoftmax {
    peak: f32,
    total: f32,
}

impl OnlineSoftmax {
    pub const VALUES: usize = 2;

    pub fn to_values(self) -> [f32; Self::VALUES] {
        [self.peak, self.total]
    }

    pub fn from_values([peak, total]: [f32; Self::VALUES]) -> Self {
        Self { peak, total }
    }

    /// The state before any entry. A sink is a score that has no value.
    pub fn new(sink: Option<f32>) -> Self {
        Self { peak: sink.unwrap_or(f32::MIN), total: f32::from(sink.is_some()) }
    }

    /// Replaces one run's scores by their weights. A score of minus infinity weighs nothing.
    pub fn weigh(scores: &mut [f32]) -> Self {
        debug_assert!(scores.len() <= SOFTMAX_RUN);
        let peak = vector::max(scores).max(f32::MIN);
        Self { peak, total: vector::exponentiate(scores, peak) }
    }

    /// Takes in the next run and its weighted sum of values.
    pub fn fold(&mut self, sums: &mut [f32], run: Self, run_sums: &[f32]) {
        let rises = run.peak > self.peak;
        let factor = vectorised(
            #[inline(always)]
            || {
                let factor = flush(vector::exp(-(self.peak - run.peak).abs()));
                *self = match rises {
                    true => Self { total: self.total.mul_add(factor, run.total), ..run },
                    false => Self { total: run.total.mul_add(factor, self.total), ..*self },
                };
                factor
            },
        );
        if rises {
            vector::combine(sums, run_sums, move |sum, run| flush(sum.mul_add(factor, run)));
        } else {
            vector::combine(sums, run_sums, move |sum, run| flush(run.mul_add(factor, sum)));
        }
    }

    /// Turns the folded sums into the weighted mean.
    pub fn finish(self, sums: &mut [f32]) {
        let factor = if self.total == 0.0 { 0.0 } else { 1.0 / self.total };
        vector::map(sums, move |sum| flush(sum * factor));
    }
}
