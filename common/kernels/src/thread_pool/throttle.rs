//! `--compute-limit`: a cap on the weight bytes that a thread pool multiplies each second.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::ThreadPool;

/// A sleep that lasts too long is made up for by the next, but by no more than this.
const MOST_CREDIT: Duration = Duration::from_millis(1);

pub(super) struct Throttle {
    bytes_per_second: f64,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// When all the work that has begun may end.
    paid_until: Instant,
    overslept: Duration,
}

impl Ledger {
    /// When work that starts `now` and must take `cost` may end. Idle time earns nothing.
    fn charge(&mut self, cost: Duration, now: Instant) -> Instant {
        let credit = std::mem::take(&mut self.overslept);
        self.paid_until = self.paid_until.max(now.checked_sub(credit).unwrap_or(now)) + cost;
        self.paid_until
    }
}

/// Dropping this sleeps until the work has taken as long as the limit asks.
#[must_use]
pub struct Throttled<'a> {
    throttle: &'a Throttle,
    until: Instant,
}

impl Drop for Throttled<'_> {
    fn drop(&mut self) {
        if let Some(rest) = self.until.checked_duration_since(Instant::now()) {
            std::thread::sleep(rest);
            self.throttle.ledger.lock().overslept = self.until.elapsed().min(MOST_CREDIT);
        }
    }
}

impl ThreadPool {
    /// `bytes_per_second` is at least 1.
    pub fn with_compute_limit(mut self, bytes_per_second: Option<f64>) -> Self {
        self.throttle = bytes_per_second.map(|bytes_per_second| Throttle {
            bytes_per_second,
            ledger: Mutex::new(Ledger { paid_until: Instant::now(), overslept: Duration::ZERO }),
        });
        self
    }

    pub fn compute_limit(&self) -> Option<f64> {
        self.throttle.as_ref().map(|throttle| throttle.bytes_per_second)
    }

    /// Holds the caller to the compute limit, for the matmuls that it runs while it keeps the result.
    pub fn throttle(&self, weight_bytes: usize) -> Option<Throttled<'_>> {
        let throttle = self.throttle.as_ref()?;
        let cost = Duration::from_secs_f64(weight_bytes as f64 / throttle.bytes_per_second);
        Some(Throttled { throttle, until: throttle.ledger.lock().charge(cost, Instant::now()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_queues_behind_earlier_work_and_only_oversleeping_earns_credit() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let mut ledger = Ledger { paid_until: start, overslept: Duration::ZERO };
        assert_eq!(ledger.charge(millis(10), start), start + millis(10));
        assert_eq!(ledger.charge(millis(10), start + millis(3)), start + millis(20));
        assert_eq!(ledger.charge(millis(10), start + millis(500)), start + millis(510));
        ledger.overslept = millis(1);
        assert_eq!(ledger.charge(millis(10), start + millis(600)), start + millis(609));
        assert_eq!(ledger.charge(millis(10), start + millis(700)), start + millis(710));
    }
}
