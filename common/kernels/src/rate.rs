//! How fast a machine multiplies, measured in one way on every machine so that they compare.

use std::time::{Duration, Instant};

use crate::format::{Format, PANEL};
use crate::{Activations, Matrix, Rows, ThreadPool};

const FORMAT: Format = Format::INT8;
const COLS: usize = 1024;
/// As a scale or a weight, this byte is an ordinary number.
const FILLER: u8 = 0x3c;
const BATCH_TOKENS: usize = 32;
/// The best of several runs is taken, since a busy moment must not decide a share.
const RUNS: usize = 5;
const ENOUGH: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatmulRate {
    /// Weight bytes a second for one token, which memory or the compute limit sets.
    pub single: f64,
    /// Weight bytes times tokens a second for many tokens, which arithmetic sets.
    pub batched: f64,
}

impl MatmulRate {
    /// The rate of a machine that is never asked.
    pub const NONE: Self = Self { single: 1.0, batched: 1.0 };

    /// Times the pool on a probe that grows with `model_bytes`, so that a large model's does not
    /// fit the CPU's caches, and that takes at most `spare_bytes` of RAM.
    pub fn measure(thread_pool: &ThreadPool, model_bytes: u64, spare_bytes: u64) -> Self {
        let bytes = (model_bytes / 8).min(spare_bytes).clamp(256 << 10, 256 << 20) as usize;
        let rows = bytes / FORMAT.panel_bytes(COLS) * PANEL;
        let weights = vec![FILLER; FORMAT.matrix_bytes(rows, COLS)];
        let matrix = Matrix::new(FORMAT, rows, COLS, &weights);
        let rate = |matrix: Matrix, tokens: usize| {
            let input = Rows::from_values(COLS, vec![0.5; COLS * tokens]);
            let input = Activations::new(thread_pool, &input, FORMAT.input_form(false));
            let (start, mut best) = (Instant::now(), Duration::MAX);
            for _ in (0..RUNS).take_while(|&run| run < 2 || start.elapsed() < ENOUGH) {
                let run = Instant::now();
                Matrix::matmul_all(thread_pool, &[(matrix, &input)]);
                best = best.min(run.elapsed());
            }
            (matrix.bytes().len() * tokens) as f64 / best.as_secs_f64().max(1e-7)
        };
        Self {
            single: rate(matrix, 1).min(thread_pool.compute_limit().unwrap_or(f64::INFINITY)),
            batched: rate(matrix.slice(0, (rows / 8).max(PANEL)), BATCH_TOKENS),
        }
    }

    pub fn seconds(&self, weight_bytes: f64, tokens: usize) -> f64 {
        weight_bytes * self.single.recip().max(tokens as f64 / self.batched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compute_limit_caps_the_rate_of_one_token_and_not_that_of_arithmetic() {
        let rate = MatmulRate::measure(&ThreadPool::new(1).with_compute_limit(Some(8.0)), 0, 0);
        assert_eq!((rate.single, rate.seconds(16.0, 1), rate.seconds(16.0, 2)), (8.0, 2.0, 2.0));
        assert_eq!(MatmulRate { single: 8.0, batched: 32.0 }.seconds(16.0, 64), 32.0);
    }
}
