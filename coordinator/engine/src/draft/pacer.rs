//! How deep to draft. Acceptance alone misleads: drafts widen the union of experts, and what that
//! costs differs tenfold between machines. So this maximises measured tokens per second.

use std::time::Duration;

use super::lookup::LONGEST_MATCH;

/// The deepest that `auto` goes.
const MAX_DEPTH: usize = 8;
/// A running mean follows about this many of the latest samples: of times, and of guesses, which
/// scatter more.
const TIME_SAMPLES: f64 = 10.0;
const GUESS_SAMPLES: f64 = 32.0;
/// What is assumed at the start, or was learned long ago, counts as this many samples.
const PRIOR_SAMPLES: f64 = 2.0;
/// A draft must promise this much more than plain decoding, since the estimates are noisy.
const MARGIN: f64 = 1.08;
/// Costs are shares of a plain step. So many are timed at first, and then one in every interval.
const FIRST_PLAIN_STEPS: f64 = 3.0;
const PLAIN_INTERVAL: usize = 64;
/// A machine's speed drifts, so only so many steps after a plain one say what drafts cost.
const COMPARABLE_STEPS: usize = 8;
/// One cold or stalled step must not end drafting, so no cost counts as further above the mean.
const MOST_COST_RISE: f64 = 0.3;
/// The drafter's acceptance is only learned by trying it. While it does not pay, the steps between
/// tries double from the first of these to the second.
const PROBE_INTERVALS: [usize; 2] = [8, 256];

/// Where a draft comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The model's own draft layer (multi-token prediction).
    Drafter,
    /// Prompt lookup, after a match of this many tokens.
    Lookup(usize),
}

/// A mean that learns quickly from its first samples, and then forgets the oldest slowly.
#[derive(Clone, Copy)]
struct Mean {
    value: f64,
    samples: f64,
}

impl Mean {
    fn assume(value: f64) -> Self {
        Self { value, samples: PRIOR_SAMPLES }
    }

    fn add(&mut self, sample: f64, most_samples: f64) {
        self.samples = most_samples.min(self.samples + 1.0);
        self.value += (sample - self.value) / self.samples;
    }
}

/// Chooses the source and depth of drafts. All jobs share it, since it learns about the machine.
pub struct Pacer {
    /// Seconds for a step without a draft.
    plain_step: Mean,
    /// What each looked-up token adds to a step's time, as a share of a plain step.
    lookup_cost: Mean,
    /// The same for each token from the drafter, its own work included.
    drafter_cost: Mean,
    /// The chance that a looked-up token holds if those before it did, by the length of the match.
    lookup_acceptance: [Mean; LONGEST_MATCH + 1],
    /// The same for the drafter's first guess, and for those that it makes from its own states.
    drafter_acceptance: [Mean; 2],
    /// Steps since the drafter was last tried, and how many may pass.
    since_drafter: usize,
    probe_interval: usize,
    /// Steps since one without a draft was timed.
    since_plain: usize,
}

impl Default for Pacer {
    fn default() -> Self {
        // Lookups are judged at no cost, so there is no hurry to leave their assumptions.
        let lookup =
            |length| Mean { value: (0.08 * length as f64).min(0.85), samples: TIME_SAMPLES };
        Self {
            plain_step: Mean { value: 0.0, samples: 0.0 },
            lookup_cost: Mean::assume(0.35),
            drafter_cost: Mean::assume(0.4),
            lookup_acceptance: std::array::from_fn(lookup),
            drafter_acceptance: [Mean::assume(0.7); 2],
            since_drafter: 0,
            probe_interval: PROBE_INTERVALS[0],
            since_plain: 0,
        }
    }
}

impl Pacer {
    /// The chance that a source's token holds, once `accepted` before it have.
    fn acceptance(&mut self, source: Source, accepted: usize) -> &mut Mean {
        match source {
            Source::Drafter => &mut self.drafter_acceptance[accepted.min(1)],
            Source::Lookup(length) => {
                &mut self.lookup_acceptance[(length + accepted).min(LONGEST_MATCH)]
            }
        }
    }

    fn row_cost(&mut self, source: Source) -> &mut Mean {
        match source {
            Source::Drafter => &mut self.drafter_cost,
            Source::Lookup(_) => &mut self.lookup_cost,
        }
    }

    /// The best source and depth, if any draft should pay or the drafter is due for a try.
    pub fn plan(&mut self, sources: &[Source], room: usize) -> Option<(Source, usize)> {
        if room == 0
            || self.plain_step.samples < FIRST_PLAIN_STEPS
            || self.since_plain >= PLAIN_INTERVAL
        {
            return None;
        }
        let (mut best, mut best_gain) = (None, MARGIN);
        for &source in sources {
            let (mut all_hold, mut tokens) = (1.0, 1.0);
            for depth in 1..=room.min(MAX_DEPTH) {
                all_hold *= self.acceptance(source, depth - 1).value;
                tokens += all_hold;
                let gain = tokens / (1.0 + self.row_cost(source).value * depth as f64);
                if gain > best_gain {
                    (best, best_gain) = (Some((source, depth)), gain);
                }
            }
        }
        if let Some((Source::Drafter, _)) = best {
            self.probe_interval = (self.probe_interval - 1).max(PROBE_INTERVALS[0]);
        }
        if best.is_some()
            || !sources.contains(&Source::Drafter)
            || self.since_drafter < self.probe_interval
        {
            return best;
        }
        self.probe_interval = (2 * self.probe_interval).min(PROBE_INTERVALS[1]);
        self.drafter_acceptance[0].samples = PRIOR_SAMPLES;
        self.drafter_cost.samples = PRIOR_SAMPLES;
        Some((Source::Drafter, 1))
    }

    /// Learns that the first `accepted` of `drafted` tokens held. A lookup that was not used
    /// counts too, since its first token can be checked for nothing.
    pub fn judge(&mut self, source: Source, drafted: usize, accepted: usize) {
        let samples = if source == Source::Drafter { GUESS_SAMPLES } else { TIME_SAMPLES };
        for index in 0..drafted.min(accepted + 1) {
            self.acceptance(source, index).add(f64::from(u8::from(index < accepted)), samples);
        }
        // Without this, some bad luck with second guesses would end them for good.
        if let (Source::Drafter, 1, [first, later]) =
            (source, drafted, &mut self.drafter_acceptance)
        {
            later.value += (first.value - later.value) / GUESS_SAMPLES;
        }
    }

    /// Learns how long a step took, drafting included, that verified so many `drafted` tokens.
    pub fn time(&mut self, source: Option<Source>, drafted: usize, time: Duration) {
        let (seconds, Mean { value: plain, samples }) = (time.as_secs_f64(), self.plain_step);
        self.since_drafter =
            if source == Some(Source::Drafter) { 0 } else { self.since_drafter + 1 };
        let is_plain_stale = self.since_plain >= COMPARABLE_STEPS;
        self.since_plain = if drafted == 0 { 0 } else { self.since_plain + 1 };
        match source.filter(|_| drafted > 0) {
            // A cold start or a stall says little about the steps to come.
            None if samples == 0.0
                || seconds < plain / 2.0
                || samples < FIRST_PLAIN_STEPS && seconds < plain =>
            {
                self.plain_step = Mean { value: seconds, samples: samples + 1.0 };
            }
            None => {
                let most_samples = if is_plain_stale { FIRST_PLAIN_STEPS } else { TIME_SAMPLES };
                self.plain_step.add(seconds.min(plain * 3.0), most_samples);
            }
            Some(source) if is_plain_stale => {
                let implied = seconds / (1.0 + self.row_cost(source).value * drafted as f64);
                self.plain_step.add(implied.min(plain * 3.0), TIME_SAMPLES);
            }
            Some(source) if plain > 0.0 => {
                let (cost, mean) =
                    ((seconds / plain - 1.0) / drafted as f64, self.row_cost(source));
                mean.add(cost.min(mean.value + MOST_COST_RISE).clamp(0.0, 1.5), TIME_SAMPLES);
            }
            Some(_) => {}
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
        reply_speed(source, acceptance, 3000, 1, |_| row_cost, |_| 1.0)
    }

    /// The cost of a drafted token and the machine's slowness are given for each step.
    fn reply_speed(
        source: Source,
        acceptance: f64,
        length: usize,
        seed: u64,
        row_cost: impl Fn(usize) -> f64,
        slowness: impl Fn(usize) -> f64,
    ) -> f64 {
        let (mut pacer, mut random) = (Pacer::default(), ChaCha8Rng::seed_from_u64(seed));
        let (mut tokens, mut time, mut step) = (0, 0.0, 0);
        while tokens < length {
            let depth = pacer.plan(&[source], 99).map_or(0, |(_, depth)| depth);
            let checked = if source == Source::Drafter { depth } else { depth.max(1) };
            let accepted = (0..checked).take_while(|_| random.random_bool(acceptance)).count();
            let work = (1.0 + row_cost(step) * depth as f64) * random.random_range(0.9..1.1);
            pacer.judge(source, checked, accepted);
            let seconds = Duration::from_secs_f64(work * slowness(step));
            pacer.time((depth > 0).then_some(source), depth, seconds);
            (tokens, time, step) = (tokens + 1 + accepted.min(depth), time + work, step + 1);
        }
        tokens as f64 / time
    }

    /// The mean speed of a drafter over many replies.
    fn mean_speed(
        acceptance: f64,
        length: usize,
        row_cost: impl Fn(usize) -> f64,
        slowness: impl Fn(usize) -> f64,
    ) -> f64 {
        let one =
            |seed| reply_speed(Source::Drafter, acceptance, length, seed, &row_cost, &slowness);
        (0..50).map(one).sum::<f64>() / 50.0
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
    fn a_first_reply_is_long_enough_to_judge_the_drafter() {
        let mean = |acceptance| mean_speed(acceptance, 200, |_| 0.35, |_| 1.0);
        // The best fixed depths give 1.44 and 1.
        assert!(mean(0.8) > 1.35 && mean(0.0) > 0.98, "{} {}", mean(0.8), mean(0.0));
    }

    #[test]
    fn neither_a_cold_first_draft_nor_a_drifting_machine_ends_drafting() {
        let cold = mean_speed(0.8, 200, |_| 0.45, |step| if step == 3 { 2.0 } else { 1.0 });
        let drifting = mean_speed(0.8, 2000, |_| 0.45, |step| [1.0, 1.5, 1.2][step / 40 % 3]);
        // The best fixed depth gives 1.28.
        assert!(cold > 1.2 && drifting > 1.2, "{cold} {drifting}");
    }

    #[test]
    fn drafts_that_become_costly_are_given_up() {
        let speed = mean_speed(0.7, 3000, |step| if step < 100 { 0.3 } else { 1.2 }, |_| 1.0);
        // To keep the first depth of 2 would give 0.66.
        assert!(speed > 0.9, "{speed}");
    }

    #[test]
    fn a_draft_stays_within_the_room() {
        let mut pacer = Pacer::default();
        (0..3).for_each(|_| pacer.time(None, 0, Duration::from_secs(1)));
        let plans = [0, 1].map(|room| pacer.plan(&[Source::Lookup(LONGEST_MATCH)], room));
        assert_eq!(plans, [None, Some((Source::Lookup(LONGEST_MATCH), 1))]);
    }
}
