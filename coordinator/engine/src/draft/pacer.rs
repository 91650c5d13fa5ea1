//! How deep to draft. Acceptance alone misleads: drafts widen the union of experts, and what that
//! costs differs tenfold between machines. So this maximises measured tokens per second.

use std::time::Duration;

use super::lookup::LONGEST_MATCH;

/// The deepest that `auto` goes.
const MAX_DEPTH: usize = 8;
/// The weight of the newest measurement in each running mean.
const RECENCY: f64 = 0.1;
/// A draft must promise this much more than plain decoding, since the estimates are noisy.
const MARGIN: f64 = 1.08;
/// The drafter's acceptance is only learned by trying it, once in this many plain steps.
const PROBE_INTERVAL: usize = 64;

/// Where a draft comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The model's own draft layer (multi-token prediction).
    Drafter,
    /// Prompt lookup, after a match of this many tokens.
    Lookup(usize),
}

/// Chooses the source and depth of drafts. All jobs share it, since it learns about the machine.
pub struct Pacer {
    /// Seconds for a step without a draft.
    plain_step: Option<f64>,
    /// What each looked-up token adds to a step's time, as a share of a plain step.
    lookup_cost: f64,
    /// The same for each token from the drafter, its own work included.
    drafter_cost: f64,
    /// The chance that a looked-up token holds if those before it did, by the length of the match.
    lookup_acceptance: [f64; LONGEST_MATCH + 1],
    drafter_acceptance: f64,
    /// Steps since the drafter was last tried.
    since_drafter: usize,
    /// Steps since one without a draft was timed.
    since_plain: usize,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            plain_step: None,
            lookup_cost: 0.35,
            drafter_cost: 0.4,
            lookup_acceptance: std::array::from_fn(|length| (0.08 * length as f64).min(0.85)),
            drafter_acceptance: 0.7,
            since_drafter: 0,
            since_plain: 0,
        }
    }
}

fn blend(mean: &mut f64, sample: f64) {
    *mean += RECENCY * (sample - *mean);
}

impl Source {
    /// The same source, once `accepted` of its tokens have held.
    fn after(self, accepted: usize) -> Self {
        match self {
            Self::Drafter => self,
            Self::Lookup(length) => Self::Lookup((length + accepted).min(LONGEST_MATCH)),
        }
    }
}

impl Pacer {
    fn acceptance(&mut self, source: Source) -> &mut f64 {
        match source {
            Source::Drafter => &mut self.drafter_acceptance,
            Source::Lookup(length) => &mut self.lookup_acceptance[length],
        }
    }

    fn row_cost(&mut self, source: Source) -> &mut f64 {
        match source {
            Source::Drafter => &mut self.drafter_cost,
            Source::Lookup(_) => &mut self.lookup_cost,
        }
    }

    /// The best source and depth, if any draft should pay. With `rewinds`, a step that is not
    /// accepted whole must compute its accepted tokens again.
    pub fn plan(
        &mut self,
        sources: &[Source],
        room: usize,
        rewinds: bool,
    ) -> Option<(Source, usize)> {
        // Costs are shares of a plain step, so one is timed now and then.
        if room == 0 || self.plain_step.is_none() || self.since_plain >= PROBE_INTERVAL {
            return None;
        }
        let (mut best, mut best_gain) = (None, MARGIN);
        for &source in sources {
            let (mut all_hold, mut tokens) = (1.0, 1.0);
            for depth in 1..=room.min(MAX_DEPTH) {
                all_hold *= *self.acceptance(source.after(depth - 1));
                tokens += all_hold;
                let repeated = if rewinds { tokens - all_hold * (depth + 1) as f64 } else { 0.0 };
                let gain = tokens / (1.0 + *self.row_cost(source) * (depth as f64 + repeated));
                if gain > best_gain {
                    (best, best_gain) = (Some((source, depth)), gain);
                }
            }
        }
        let probe = sources.contains(&Source::Drafter) && self.since_drafter >= PROBE_INTERVAL;
        best.or(probe.then_some((Source::Drafter, 1)))
    }

    /// Learns that the first `accepted` of `drafted` tokens held. A lookup that was not used
    /// counts too, since its first token can be checked for nothing.
    pub fn judge(&mut self, source: Source, drafted: usize, accepted: usize) {
        for index in 0..drafted.min(accepted + 1) {
            blend(self.acceptance(source.after(index)), f64::from(u8::from(index < accepted)));
        }
    }

    /// Learns how long a step took, drafting included, that had `extra_rows` beyond the one.
    pub fn time(&mut self, source: Option<Source>, extra_rows: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        self.since_drafter =
            if source == Some(Source::Drafter) { 0 } else { self.since_drafter + 1 };
        self.since_plain = if extra_rows == 0 { 0 } else { self.since_plain + 1 };
        match (source, self.plain_step.as_mut()) {
            (_, None) if extra_rows == 0 => self.plain_step = Some(seconds),
            // A cold start or a stall says little about the steps to come.
            (_, Some(plain)) if extra_rows == 0 && seconds < *plain / 2.0 => *plain = seconds,
            (_, Some(plain)) if extra_rows == 0 => blend(plain, seconds.min(*plain * 3.0)),
            (Some(source), Some(&mut plain)) if plain > 0.0 => {
                blend(
                    self.row_cost(source),
                    ((seconds / plain - 1.0) / extra_rows as f64).clamp(0.0, 1.5),
                );
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// The speed, as a multiple of plain decoding, on a simulated machine and text.
    fn speed(source: Source, acceptance: f64, row_cost: f64) -> f64 {
        let (mut pacer, mut random) = (Pacer::default(), ChaCha8Rng::seed_from_u64(1));
        let (mut tokens, mut time) = (0, 0.0);
        for _ in 0..3000 {
            let depth = pacer.plan(&[source], 99, false).map_or(0, |(_, depth)| depth);
            let checked = if source == Source::Drafter { depth } else { depth.max(1) };
            let accepted = (0..checked).take_while(|_| random.random_bool(acceptance)).count();
            let seconds = (1.0 + row_cost * depth as f64) * random.random_range(0.9..1.1);
            pacer.judge(source, checked, accepted);
            pacer.time((depth > 0).then_some(source), depth, Duration::from_secs_f64(seconds));
            (tokens, time) = (tokens + 1 + accepted.min(depth), time + seconds);
        }
        tokens as f64 / time
    }

    #[test]
    fn the_same_acceptance_is_used_on_one_machine_and_left_on_another() {
        for source in [Source::Drafter, Source::Lookup(5)] {
            // The best fixed depths give 1.65 and 1.
            assert!(speed(source, 0.7, 0.18) > 1.55, "{source:?}");
            assert!(speed(source, 0.7, 0.95) > 0.97, "{source:?}");
        }
    }

    #[test]
    fn useless_drafts_cost_next_to_nothing() {
        assert!(speed(Source::Drafter, 0.0, 0.8) > 0.97);
        assert!(speed(Source::Lookup(3), 0.05, 0.4) > 0.99);
    }

    #[test]
    fn a_draft_stays_within_the_room() {
        let mut pacer = Pacer::default();
        pacer.time(None, 0, Duration::from_secs(1));
        let plans = [0, 1].map(|room| pacer.plan(&[Source::Lookup(LONGEST_MATCH)], room, false));
        assert_eq!(plans, [None, Some((Source::Lookup(LONGEST_MATCH), 1))]);
    }
}
