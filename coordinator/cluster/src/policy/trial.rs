//! Checking predictions about dense slices against the times that are seen.

use std::collections::VecDeque;

use coli_kernels::MatmulRate;

const SAMPLES_KEPT: usize = 5;
/// The first calls are cold, so slices are not judged on fewer than this.
const LEAST_SAMPLES: usize = 3;
/// The share of the time that may be lost to trying the slower way again.
const CURIOSITY: f64 = 0.005;
/// The weight of a new sample of a rate, and of its first measurement at each review.
const LEARNING: f64 = 0.1;
const FORGIVENESS: f64 = 0.01;

/// A machine's rate as it was measured, corrected by its answers.
#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    pub measured: MatmulRate,
    pub current: MatmulRate,
}

impl Gauge {
    pub fn new(measured: MatmulRate) -> Self {
        Self { measured, current: measured }
    }

    pub fn learn(&mut self, weight_bytes: f64, tokens: usize, seconds: f64) {
        let error = self.current.seconds(weight_bytes, tokens) / seconds.max(1e-9);
        let factor = error.clamp(0.25, 4.0).powf(LEARNING);
        if tokens as f64 * self.current.single > self.current.batched {
            self.current.batched *= factor;
        } else if tokens == 1 {
            self.current.single *= factor;
        }
    }

    /// Without this, a machine that once looked slow would never be tried again.
    pub fn forgive(&mut self) {
        let (current, measured) = (&mut self.current, self.measured);
        current.single *= (measured.single / current.single).max(1.0).powf(FORGIVENESS);
        current.batched *= (measured.batched / current.batched).max(1.0).powf(FORGIVENESS);
    }
}

#[derive(Default)]
struct Samples(VecDeque<f64>);

impl Samples {
    fn add(&mut self, sample: f64) {
        if self.0.len() == SAMPLES_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    fn median(&self) -> Option<f64> {
        let sorted = &mut [0.0; SAMPLES_KEPT][..self.0.len()];
        sorted.iter_mut().zip(&self.0).for_each(|(slot, sample)| *slot = *sample);
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied()
    }
}

/// The recent times of one kind of matmul, sliced and at home. They are multiples of the time that
/// the coordinator's measured rate predicts, so that batches of about one size compare.
#[derive(Default)]
pub struct Trial {
    sliced: Samples,
    at_home: Samples,
    /// Time that has been earned for trying the slower way.
    credit: f64,
}

struct Verdict {
    slices_win: bool,
    best: f64,
    margin: f64,
}

impl Trial {
    fn verdict(&self) -> Option<Verdict> {
        let sliced = self.sliced.median().filter(|_| self.sliced.0.len() >= LEAST_SAMPLES)?;
        let at_home = self.at_home.median().unwrap_or(1.0);
        let best = sliced.min(at_home);
        Some(Verdict {
            slices_win: sliced < at_home,
            best,
            margin: (sliced - at_home).abs().max(0.05 * best),
        })
    }

    /// Whether the next matmul of this kind should be sliced.
    pub fn wants_slices(&self) -> bool {
        self.verdict().is_none_or(|verdict| verdict.slices_win != (self.credit >= verdict.margin))
    }

    pub fn record(&mut self, was_sliced: bool, time: f64) {
        match self.verdict() {
            Some(verdict) if verdict.slices_win == was_sliced => self.credit += CURIOSITY * time,
            // A way that has just done better than the winner is tried again at once.
            Some(verdict) if time >= verdict.best => self.credit = 0.0,
            _ => {}
        }
        if was_sliced { &mut self.sliced } else { &mut self.at_home }.add(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of so many calls.
    fn run(trial: &mut Trial, calls: usize, sliced: f64, at_home: f64) -> f64 {
        let call = |_| {
            let is_sliced = trial.wants_slices();
            let time = if is_sliced { sliced } else { at_home };
            trial.record(is_sliced, time);
            time
        };
        (0..calls).map(call).sum::<f64>() / calls as f64
    }

    #[test]
    fn the_quicker_way_is_found_at_little_cost_whatever_was_predicted() {
        for (sliced, at_home) in [(0.2, 1.0), (3.0, 1.0), (0.8, 0.5), (1.5, 2.5), (1.0, 1.0)] {
            let mean = run(&mut Trial::default(), 3000, sliced, at_home);
            assert!(mean < 1.03 * sliced.min(at_home), "{sliced} and {at_home}: {mean}");
        }
    }

    #[test]
    fn a_stall_changes_nothing_and_a_lasting_change_is_followed() {
        let mut trial = Trial::default();
        run(&mut trial, 10, 0.3, 1.0);
        assert_eq!(run(&mut trial, 1, 20.0, 1.0), 20.0);
        assert!(trial.wants_slices());
        assert!(run(&mut trial, 300, 2.0, 1.0) < 1.03);
        run(&mut trial, 300, 0.3, 1.0);
        assert!(run(&mut trial, 300, 0.3, 1.0) < 0.31);
    }

    #[test]
    fn a_gauge_learns_each_rate_from_its_own_matmuls_and_forgives() {
        let mut gauge = Gauge::new(MatmulRate { single: 1e10, batched: 1e11 });
        (0..100).for_each(|_| gauge.learn(1e9, 1, 0.5));
        assert!((gauge.current.single / 2e9 - 1.0).abs() < 0.01 && gauge.current.batched == 1e11);
        (0..100).for_each(|_| gauge.learn(1e9, 400, 8.0));
        assert!((gauge.current.batched / 5e10 - 1.0).abs() < 0.01);
        (0..600).for_each(|_| gauge.forgive());
        assert!(gauge.current.single > 0.99e10 && gauge.current.single <= 1e10);
    }
}
