//! Whether reading a guessed expert early is a good bet.

use std::time::Duration;

/// The weight of the newest sample in each running mean.
const RECENT: f64 = 1.0 / 64.0;

pub struct Odds {
    /// The share of guesses at uncached experts that came true, whether or not they were read.
    right: f64,
    /// Seconds of arithmetic between a guess and its outcome.
    lead: Option<f64>,
}

impl Default for Odds {
    fn default() -> Self {
        Self { right: 0.7, lead: None }
    }
}

impl Odds {
    pub fn note_outcome(&mut self, right: bool) {
        self.right += (f64::from(right) - self.right) * RECENT;
    }

    pub fn note_lead(&mut self, lead: Duration) {
        // Quick to fall, since decoding follows a prefill whose layers took far longer.
        let lead = lead.as_secs_f64();
        let mean = self.lead.unwrap_or(lead).min(4.0 * lead);
        self.lead = Some(mean + (lead.min(4.0 * mean) - mean) * 4.0 * RECENT);
    }

    /// A right guess saves up to the lead. A wrong one delays the next read by the rest of
    /// `committed`, the drive time that cannot be taken back once it has started.
    pub fn favour(&self, committed: Duration) -> bool {
        let risk = (1.0 - self.right) * committed.as_secs_f64();
        self.right > 0.3 && self.lead.is_some_and(|lead| lead > risk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_stop_when_they_are_poor_or_reads_dwarf_the_lead() {
        let (mut odds, millis) = (Odds::default(), Duration::from_millis);
        odds.note_lead(millis(500));
        (0..100).for_each(|_| odds.note_lead(millis(1)));
        (0..400).for_each(|guess| odds.note_outcome(guess % 4 > 0));
        assert!(odds.favour(millis(3)) && !odds.favour(millis(6)));
        (0..400).for_each(|guess| odds.note_outcome(guess % 10 == 0));
        assert!(!odds.favour(Duration::ZERO));
    }
}
