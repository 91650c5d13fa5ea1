//! Whether reading a predicted expert early is a good bet.

use std::time::Duration;

/// The weight of the newest sample in each running mean.
const RECENT: f64 = 1.0 / 32.0;
/// Hints come likeliest first, and each eighth of the list is judged on its own record.
const GRADES: usize = 8;
/// Prediction pauses if it saves less than this share of a layer's time. It costs a few hundredths.
const LEAST_EARNINGS: f64 = 0.08;
/// While predicting is paused, one call in this many still tries it. A prime visits every layer.
const CALLS_PER_TRIAL: u32 = 17;

/// How far down its list a hint came.
#[derive(Clone, Copy, Default)]
pub struct Grade(u8);

impl Grade {
    pub fn new(position: usize, hints: usize) -> Self {
        Self((position * GRADES / hints) as u8)
    }
}

pub struct Odds {
    /// The share of predictions of uncached experts that came true, whether or not they were read.
    right: [f64; GRADES],
    /// Seconds of arithmetic between a prediction and its outcome.
    lead: Option<f64>,
    /// The mean number of experts that a call misses.
    misses: f64,
    /// The expected gain of the reads that one call's hints start.
    earnings: f64,
    calls_since_hints: u32,
}

impl Default for Odds {
    fn default() -> Self {
        Self { right: [0.7; GRADES], lead: None, misses: 1.0, earnings: 1.0, calls_since_hints: 0 }
    }
}

impl Odds {
    pub fn note_outcome(&mut self, grade: Grade, came_true: bool) {
        let right = &mut self.right[usize::from(grade.0)];
        *right += (f64::from(came_true) - *right) * RECENT;
    }

    pub fn note_call(&mut self, misses: usize) {
        self.misses += (misses as f64 - self.misses) * RECENT;
        self.calls_since_hints = self.calls_since_hints.saturating_add(1);
    }

    pub fn note_hints(&mut self) {
        self.earnings -= self.earnings * RECENT;
        self.calls_since_hints = 0;
    }

    pub fn note_read(&mut self, gain: f64) {
        self.earnings += gain * RECENT;
    }

    pub fn is_worth_predicting(&self) -> bool {
        self.earnings >= LEAST_EARNINGS || self.calls_since_hints >= CALLS_PER_TRIAL - 1
    }

    pub fn note_lead(&mut self, lead: Duration) {
        // Quick to fall, since decoding follows a prefill whose layers took far longer.
        let lead = lead.as_secs_f64().max(1e-5);
        let mean = self.lead.unwrap_or(lead).min(4.0 * lead);
        self.lead = Some(mean + (lead.min(4.0 * mean) - mean) * 2.0 * RECENT);
    }

    /// What a prefetch is expected to save, in leads, if it is a good bet. A right one saves the
    /// lead at most. A wrong one holds the drive for `committed`, which is felt as far as
    /// needed reads come meanwhile.
    pub fn gain(&self, grade: Grade, committed: Duration) -> Option<f64> {
        let (right, held) =
            (self.right[usize::from(grade.0)], committed.as_secs_f64() / self.lead?);
        let gain = right - (1.0 - right) * held * (self.misses * held).min(1.0);
        (right > 0.4 && gain > 0.0).then_some(gain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prediction_is_read_if_its_grade_is_sure_enough_for_what_a_mistake_would_cost() {
        let (mut odds, millis) = (Odds::default(), Duration::from_millis);
        let [sure, fair, poor] = [0, 5, 9].map(|position| Grade::new(position, 10));
        odds.note_lead(millis(500));
        for call in 0..400 {
            odds.note_lead(millis(1));
            odds.note_call(2);
            odds.note_outcome(sure, call % 50 > 0);
            odds.note_outcome(fair, call % 4 > 0);
            odds.note_outcome(poor, call % 10 == 0);
        }
        let verdicts = |odds: &Odds, read| {
            [sure, fair, poor].map(|grade| odds.gain(grade, millis(read)).is_some())
        };
        assert_eq!(verdicts(&odds, 1), [true, true, false]);
        assert_eq!(verdicts(&odds, 8), [true, false, false]);
        assert_eq!(verdicts(&odds, 500), [false; 3]);
        // A drive that is seldom needed has time for mistakes.
        (0..400).for_each(|_| odds.note_call(0));
        assert_eq!(verdicts(&odds, 8), [true, true, false]);
    }

    #[test]
    fn predicting_pauses_while_it_gains_little_and_resumes_by_trials() {
        let mut odds = Odds::default();
        let mut hinted_of_last_170 = |gain: f64| {
            let call = |_| {
                let is_hinted = odds.is_worth_predicting();
                odds.note_call(1);
                if is_hinted {
                    odds.note_hints();
                    odds.note_read(gain);
                }
                is_hinted
            };
            (0..470).map(call).skip(300).filter(|&is_hinted| is_hinted).count()
        };
        assert_eq!([0.5, 0.02, 0.3, 0.0].map(&mut hinted_of_last_170), [170, 10, 170, 10]);
    }
}
