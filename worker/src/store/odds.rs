//! Whether reading a guessed expert early is a good bet.

use std::time::Duration;

/// The weight of the newest sample in each running mean.
const RECENT: f64 = 1.0 / 32.0;
/// Hints come likeliest first, and each eighth of the list is judged on its own record.
const GRADES: usize = 8;
/// Guessing takes a few hundredths of a layer's time, and a right guess saves one layer's at most.
const FEWEST_MISSES: f64 = 0.08;

/// How far down its list a hint came.
#[derive(Clone, Copy, Default)]
pub struct Grade(u8);

impl Grade {
    pub fn new(position: usize, hints: usize) -> Self {
        Self((position * GRADES / hints) as u8)
    }
}

pub struct Odds {
    /// The share of guesses at uncached experts that came true, whether or not they were read.
    right: [f64; GRADES],
    /// Seconds of arithmetic between a guess and its outcome.
    lead: Option<f64>,
    /// In one call.
    misses: f64,
}

impl Default for Odds {
    fn default() -> Self {
        Self { right: [0.7; GRADES], lead: None, misses: 1.0 }
    }
}

impl Odds {
    pub fn note_outcome(&mut self, grade: Grade, came_true: bool) {
        let right = &mut self.right[usize::from(grade.0)];
        *right += (f64::from(came_true) - *right) * RECENT;
    }

    pub fn note_misses(&mut self, misses: usize) {
        self.misses += (misses as f64 - self.misses) * RECENT;
    }

    pub fn is_worth_guessing(&self) -> bool {
        self.misses >= FEWEST_MISSES
    }

    pub fn note_lead(&mut self, lead: Duration) {
        // Quick to fall, since decoding follows a prefill whose layers took far longer.
        let lead = lead.as_secs_f64().max(1e-5);
        let mean = self.lead.unwrap_or(lead).min(4.0 * lead);
        self.lead = Some(mean + (lead.min(4.0 * mean) - mean) * 2.0 * RECENT);
    }

    /// A right guess saves the lead at most. A wrong one holds the drive for `committed`, which is
    /// felt as far as needed reads come meanwhile.
    pub fn favour(&self, grade: Grade, committed: Duration) -> bool {
        let (right, committed) = (self.right[usize::from(grade.0)], committed.as_secs_f64());
        self.lead.is_some_and(|lead| {
            let felt = (self.misses * committed / lead).min(1.0);
            right > 0.4 && right * lead > (1.0 - right) * committed * felt
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guess_is_read_if_its_grade_is_sure_enough_for_what_a_mistake_would_cost() {
        let (mut odds, millis) = (Odds::default(), Duration::from_millis);
        let [sure, fair, poor] = [0, 5, 9].map(|position| Grade::new(position, 10));
        odds.note_lead(millis(500));
        for call in 0..400 {
            odds.note_lead(millis(1));
            odds.note_misses(2);
            odds.note_outcome(sure, call % 50 > 0);
            odds.note_outcome(fair, call % 4 > 0);
            odds.note_outcome(poor, call % 10 == 0);
        }
        let verdicts =
            |odds: &Odds, read| [sure, fair, poor].map(|grade| odds.favour(grade, millis(read)));
        assert_eq!(verdicts(&odds, 1), [true, true, false]);
        assert_eq!(verdicts(&odds, 8), [true, false, false]);
        assert_eq!(verdicts(&odds, 500), [false; 3]);
        // A drive that is seldom needed has time for mistakes.
        (0..400).for_each(|_| odds.note_misses(0));
        assert_eq!(verdicts(&odds, 8), [true, true, false]);
    }

    #[test]
    fn guessing_pauses_while_misses_are_rare() {
        let mut odds = Odds::default();
        let mut with_a_miss_in = |calls: usize| {
            (1..=400).for_each(|call| odds.note_misses(usize::from(call % calls == 0)));
            odds.is_worth_guessing()
        };
        assert_eq!([2, 40, 4].map(&mut with_a_miss_in), [true, false, true]);
    }
}
