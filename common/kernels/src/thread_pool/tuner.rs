//! Finds the settings with which matmuls run fastest. It is given times, and has no clock.
//!
//! Once memory is saturated, further threads only get in each other's way, and the best distance to
//! prefetch at depends on the memory's latency. From time to time, a neighbouring setting is tried
//! on one of every two regions of the same size, and kept if it wins.

/// The multiples of a kernel's least prefetch distance. Further lines would leave the L1 cache again.
const PREFETCH_FACTORS: [usize; 4] = [1, 2, 4, 8];
/// With fewer threads than this, memory is not what limits them.
const LEAST_THREADS: usize = 4;
/// The regions before the first trial, during which pages are still being faulted in.
const WARM_UP: u32 = 64;
/// The regions between trials, so that those which lose cost under a hundredth of the time.
const REST: u32 = 2000;
const PAIRS: u32 = 48;
/// After so many pairs, a challenger that takes [`HOPELESS`] more time has lost.
const LEAST_PAIRS: u32 = 8;
const HOPELESS: f64 = 0.1;
/// A challenger must save this share of the time.
const MARGIN: f64 = 0.015;
/// One region that lost its core must not decide a trial, so no pair differs by more than this.
const MOST_DIFFERENCE: f64 = 0.4;
const MOST_UNPAIRED: usize = 32;

/// How one region of matmuls is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Settings {
    pub threads: usize,
    pub prefetch_factor: usize,
}

/// One region of matmuls. Those of one `size` are the same amount of work.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub is_decode: bool,
    pub size: u64,
}

pub(super) struct Tuners {
    prefill_threads: Tuner,
    decode_threads: Tuner,
    /// Only decode waits for memory. Its trials pause for those of the threads, so that a pair of
    /// regions differs in one thing.
    prefetch: Tuner,
}

impl Tuners {
    /// `fast_cores` is a count worth trying on a hybrid CPU.
    pub fn new(threads: usize, fast_cores: usize) -> Self {
        let [prefill_threads, decode_threads] =
            [(); 2].map(|()| Tuner::of_threads(threads, fast_cores));
        Self { prefill_threads, decode_threads, prefetch: Tuner::new(PREFETCH_FACTORS.into()) }
    }

    pub fn best(&self, is_decode: bool) -> Settings {
        let threads = if is_decode { &self.decode_threads } else { &self.prefill_threads };
        Settings { threads: threads.best(), prefetch_factor: self.prefetch.best() }
    }

    pub fn next(&self, Work { is_decode, size }: Work) -> Settings {
        let best = self.best(is_decode);
        match (is_decode, self.decode_threads.challenger()) {
            (false, _) => Settings { threads: self.prefill_threads.next(size), ..best },
            (true, Some(_)) => Settings { threads: self.decode_threads.next(size), ..best },
            (true, None) => Settings { prefetch_factor: self.prefetch.next(size), ..best },
        }
    }

    /// Notes the time of the region that [`Self::next`] was just asked about.
    pub fn note(&mut self, Work { is_decode, size }: Work, seconds: f64) {
        if !is_decode {
            return self.prefill_threads.note(size, seconds);
        }
        if self.decode_threads.challenger().is_none() {
            self.prefetch.note(size, seconds);
        }
        self.decode_threads.note(size, seconds);
    }
}

struct Tuner {
    /// The values to choose from, in order from the one that is used first.
    ladder: Vec<usize>,
    best: usize,
    tries_further: bool,
    /// The regions until the next trial, which is under way at 0.
    rest: u32,
    trial: Trial,
}

#[derive(Default)]
struct Trial {
    unpaired: Vec<Timing>,
    pairs: u32,
    /// The sum of the pairs' shorter times, by which they are weighed.
    seconds: f64,
    /// What the challenger has taken beyond the incumbent.
    extra_seconds: f64,
}

struct Timing {
    size: u64,
    by_challenger: bool,
    seconds: f64,
}

impl Tuner {
    fn new(ladder: Vec<usize>) -> Self {
        Self { ladder, best: 0, tries_further: true, rest: WARM_UP, trial: Trial::default() }
    }

    fn of_threads(threads: usize, fast_cores: usize) -> Self {
        let mut ladder = vec![threads];
        if threads >= LEAST_THREADS {
            ladder.extend([6, 4, 3, 2].map(|eighths| threads * eighths / 8));
            ladder.push(fast_cores.min(threads));
            ladder.retain(|&count| count > 1);
            ladder.sort_unstable_by(|a, b| b.cmp(a));
            ladder.dedup();
        }
        Self::new(ladder)
    }

    fn best(&self) -> usize {
        self.ladder[self.best]
    }

    fn challenger(&self) -> Option<usize> {
        let further = Some(self.best + 1).filter(|&step| step < self.ladder.len());
        let back = self.best.checked_sub(1);
        let step = if self.tries_further { further.or(back) } else { back.or(further) };
        step.filter(|_| self.rest == 0)
    }

    /// The two take turns at going first, since the second may find more in the caches.
    fn is_challengers_turn(&self, size: u64) -> bool {
        let earlier = self.trial.unpaired.iter().find(|timing| timing.size == size);
        earlier.map_or(self.trial.pairs % 2 == 1, |earlier| !earlier.by_challenger)
    }

    fn next(&self, size: u64) -> usize {
        self.ladder
            [self.challenger().filter(|_| self.is_challengers_turn(size)).unwrap_or(self.best)]
    }

    fn note(&mut self, size: u64, seconds: f64) {
        let Some(challenger) = self.challenger() else {
            self.rest = self.rest.saturating_sub(1);
            return;
        };
        let (by_challenger, trial) = (self.is_challengers_turn(size), &mut self.trial);
        let Some(at) = trial.unpaired.iter().position(|timing| timing.size == size) else {
            if trial.unpaired.len() == MOST_UNPAIRED {
                trial.unpaired.remove(0);
            }
            return trial.unpaired.push(Timing { size, by_challenger, seconds });
        };
        let earlier = trial.unpaired.remove(at).seconds;
        let extra = if by_challenger { seconds - earlier } else { earlier - seconds };
        let shorter = seconds.min(earlier);
        trial.extra_seconds += extra.clamp(-MOST_DIFFERENCE * shorter, MOST_DIFFERENCE * shorter);
        trial.seconds += shorter;
        trial.pairs += 1;

        let loss = trial.extra_seconds / trial.seconds;
        if trial.pairs < PAIRS && (trial.pairs < LEAST_PAIRS || loss < HOPELESS) {
            return;
        }
        let is_further = challenger > self.best;
        if loss < -MARGIN {
            // The winner goes on in its direction at once.
            (self.best, self.tries_further) = (challenger, is_further);
        } else {
            (self.rest, self.tries_further) = (REST, !is_further);
        }
        self.trial = Trial::default();
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Runs layers of noisy regions, and returns their time over that at the best count throughout.
    fn run(tuner: &mut Tuner, speed: impl Fn(usize) -> f64) -> f64 {
        let (mut rng, mut total, mut ideal) = (ChaCha8Rng::seed_from_u64(1), 0.0, 0.0);
        let highest = tuner.ladder.iter().map(|&count| speed(count)).fold(0.0, f64::max);
        for size in [30, 10, 1, 80, 40].into_iter().cycle().take(20_000) {
            let seconds = size as f64 / speed(tuner.next(size));
            let stall = if rng.random_bool(0.01) { 30.0 } else { 1.0 };
            tuner.note(size, seconds * stall * rng.random_range(0.9..1.1));
            (total, ideal) = (total + seconds, ideal + size as f64 / highest);
        }
        total / ideal
    }

    /// Speed grows up to `knee` threads, and then falls by a tenth with each doubling.
    fn saturating(knee: usize) -> impl Fn(usize) -> f64 {
        move |count| {
            count.min(knee) as f64 * 0.9_f64.powf((count as f64 / knee as f64).log2().max(0.0))
        }
    }

    #[test]
    fn it_settles_where_memory_saturates_and_follows_a_change() {
        let mut tuner = Tuner::of_threads(128, 128);
        for knee in [48, 128, 32, 64] {
            run(&mut tuner, saturating(knee));
            let time = run(&mut tuner, saturating(knee));
            assert!(tuner.best() == knee && time < 1.01, "{knee}: {}, {time}", tuner.best());
        }
    }

    #[test]
    fn the_threads_and_the_prefetch_distance_are_tuned_apart() {
        for (threads, knee, factor) in [(64, 32, 4), (2, 2, 8), (1, 1, 2), (16, 16, 1)] {
            let (mut tuners, mut rng) =
                (Tuners::new(threads, threads), ChaCha8Rng::seed_from_u64(1));
            for size in [30, 10, 1, 80, 40].into_iter().cycle().take(20_000) {
                let work = Work { is_decode: size != 80, size };
                let own = tuners.next(work);
                let speed = if work.is_decode {
                    let steps = own.prefetch_factor.ilog2().abs_diff(usize::ilog2(factor));
                    saturating(knee)(own.threads) * 0.92_f64.powi(steps as i32)
                } else {
                    own.threads as f64
                };
                tuners.note(work, size as f64 / speed * rng.random_range(0.9..1.1));
            }
            assert_eq!(tuners.best(true), Settings { threads: knee, prefetch_factor: factor });
            assert_eq!(tuners.best(false).threads, threads);
        }
    }

    #[test]
    fn trials_cost_next_to_nothing_where_every_thread_helps() {
        let mut tuner = Tuner::of_threads(64, 64);
        assert!(run(&mut tuner, |count| count as f64) < 1.005 && tuner.best() == 64);
    }

    #[test]
    fn a_hybrid_may_settle_on_its_fast_cores_and_a_small_pool_is_left_alone() {
        let mut tuner = Tuner::of_threads(24, 8);
        run(&mut tuner, saturating(8));
        assert_eq!(tuner.best(), 8);
        assert_eq!(Tuner::of_threads(3, 3).ladder, [3]);
    }
}
