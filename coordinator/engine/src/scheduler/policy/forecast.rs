//! How long the rest of a prompt will take. A token costs more the deeper it lies, since it attends
//! to all before it.

use std::ops::Range;
use std::time::Duration;

/// The pace is that of the middle one of so many latest chunks.
const RECENT_CHUNKS: usize = 3;

/// Fits a line to the seconds that one job's chunks took for each token, against their depth. It
/// takes medians, so that a cold start or a busy moment does not tilt the line.
#[derive(Default)]
pub struct Forecast {
    chunks: Vec<Pace>,
    /// The most tokens in any of those.
    longest: usize,
    /// What a token's seconds grow by with each position.
    slope: f64,
}

#[derive(Clone, Copy)]
struct Pace {
    depth: f64,
    seconds_per_token: f64,
}

fn middle(tokens: &Range<usize>) -> f64 {
    (tokens.start + tokens.end) as f64 / 2.0
}

impl Pace {
    fn new(tokens: &Range<usize>, seconds: f64) -> Self {
        Self { depth: middle(tokens), seconds_per_token: seconds / tokens.len() as f64 }
    }
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

impl Forecast {
    /// Notes that the chunk of these `tokens` took `time`.
    pub fn chunk_done(&mut self, tokens: &Range<usize>, time: Duration) {
        // A chunk that ends early, for a snapshot, pays a step's fixed cost with fewer tokens.
        if tokens.len() * 2 < self.longest {
            return;
        } else if self.longest * 2 < tokens.len() {
            self.chunks.clear();
        }
        self.longest = self.longest.max(tokens.len());
        self.chunks.push(Pace::new(tokens, time.as_secs_f64()));
        let pairs = self.chunks.iter().zip(&self.chunks[self.chunks.len().div_ceil(2)..]);
        let slopes = pairs
            .filter(|(a, b)| a.depth < b.depth)
            .map(|(a, b)| (b.seconds_per_token - a.seconds_per_token) / (b.depth - a.depth));
        self.slope = median(slopes).unwrap_or(0.0).max(0.0);
    }

    /// The time until `total` tokens are computed, when this `share` of the chunk of `tokens` has
    /// taken `time`.
    pub fn left(
        &self,
        tokens: &Range<usize>,
        share: f64,
        time: Duration,
        total: usize,
    ) -> Duration {
        let running = [Pace::new(tokens, time.as_secs_f64() / share)];
        let recent = &self.chunks[self.chunks.len().saturating_sub(RECENT_CHUNKS)..];
        let seconds = |tokens: &Range<usize>| {
            let paces = if recent.is_empty() { &running } else { recent }.iter();
            let at_depth =
                |pace: &Pace| pace.seconds_per_token + self.slope * (middle(tokens) - pace.depth);
            median(paces.map(at_depth)).unwrap_or(0.0) * tokens.len() as f64
        };
        let left = (1.0 - share) * seconds(tokens) + seconds(&(tokens.end..total));
        Duration::try_from_secs_f64(left).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const CHUNK: usize = 500;
    const TOTAL: usize = 50_000;

    /// The forecast over the truth, in the middle of chunk `at`, where a token costs twice as much at
    /// the depth `doubling`. Times vary by 3%, and the first chunk finds the cache cold.
    fn ratio(doubling: f64, at: usize) -> f64 {
        let (mut forecast, mut random) = (Forecast::default(), ChaCha8Rng::seed_from_u64(1));
        let cost = |tokens: Range<usize>| {
            tokens.map(|depth| 0.01 * (1.0 + depth as f64 / doubling)).sum::<f64>()
        };
        let chunk = |index: usize| index * CHUNK..(index + 1) * CHUNK;
        for index in 0..at {
            let factor = if index == 0 { 3.0 } else { random.random_range(0.97..1.03) };
            forecast
                .chunk_done(&chunk(index), Duration::from_secs_f64(cost(chunk(index)) * factor));
        }
        let half = cost(chunk(at)) / 2.0;
        let left = forecast.left(&chunk(at), 0.5, Duration::from_secs_f64(half), TOTAL);
        left.as_secs_f64() / (half + cost(chunk(at).end..TOTAL))
    }

    #[test]
    fn after_a_tenth_of_the_prompt_the_forecast_is_within_a_fifth() {
        // Going by the pace so far would give a quarter of the truth in the first case.
        for doubling in [3000.0, 20_000.0, f64::INFINITY] {
            for at in [10, 30, 99] {
                assert!(
                    (0.8..1.2).contains(&ratio(doubling, at)),
                    "{doubling} {at}: {}",
                    ratio(doubling, at)
                );
            }
        }
    }

    #[test]
    fn the_first_chunk_is_judged_by_its_layers() {
        assert!((ratio(f64::INFINITY, 0) - 1.0).abs() < 1e-6);
    }
}
