//! What is remembered of the turns that have ended.

use std::collections::VecDeque;

use coli_engine::scheduler::{Running, Turn};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

const TURNS_KEPT: usize = 20;

pub struct Ended {
    pub turn: Turn,
    /// It is named as the turn ends, while the cluster's recent waits are the turn's own.
    pub bottleneck: Option<String>,
}

pub struct Ledger {
    /// The latest turns, newest first.
    pub recent: VecDeque<Ended>,
    pub queue_wait: Histogram,
    pub first_token: Histogram,
    /// Each turn's mean time between tokens.
    pub token_interval: Histogram,
    ended_tokens: u64,
    reported_tokens: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        // The buckets reach from a small model in RAM to a large one that streams its prompt from disk for an hour.
        let waits = || Histogram::new(exponential_buckets(0.01, 2.0, 20));
        Self {
            recent: VecDeque::new(),
            queue_wait: waits(),
            first_token: waits(),
            token_interval: Histogram::new(exponential_buckets(0.002, 2.0, 16)),
            ended_tokens: 0,
            reported_tokens: 0,
        }
    }
}

impl Ledger {
    pub fn record(&mut self, turn: &Turn, bottleneck: Option<String>) {
        self.ended_tokens += turn.generated_tokens as u64;
        self.queue_wait.observe(turn.queue.as_secs_f64());
        if turn.generated_tokens > 0 {
            self.first_token.observe((turn.queue + turn.prefill).as_secs_f64());
        }
        if let Some(speed) = turn.decode_tok_s() {
            self.token_interval.observe(speed.recip());
        }
        self.recent.truncate(TURNS_KEPT - 1);
        self.recent.push_front(Ended { turn: turn.clone(), bottleneck });
    }

    /// Counts running replies too, since one may take an hour. `running` may be out of date, and
    /// omits a reply that went back to the queue; the count never falls.
    pub fn generated_tokens(&mut self, running: &[Running]) -> u64 {
        let is_open = |job: &&Running| self.recent.iter().all(|ended| ended.turn.id != job.id);
        let open: usize = running.iter().filter(is_open).map(|job| job.generated_tokens).sum();
        self.reported_tokens = self.reported_tokens.max(self.ended_tokens + open as u64);
        self.reported_tokens
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use coli_engine::scheduler::Finish;

    #[test]
    fn running_tokens_are_counted_once_and_never_taken_back() {
        let job = |id, generated_tokens| Running {
            id,
            prompt_tokens: 1,
            prefilled_tokens: 1,
            generated_tokens,
        };
        let mut ledger = Ledger::default();
        assert_eq!(ledger.generated_tokens(&[job(1, 5), job(2, 3)]), 8);
        assert_eq!(ledger.generated_tokens(&[job(1, 6)]), 8);
        let turn = Turn {
            id: 1,
            finish: Finish::Stop,
            prompt_tokens: 1,
            cached_tokens: 0,
            generated_tokens: 10,
            drafted_tokens: 0,
            accepted_tokens: 0,
            queue: Duration::from_secs(1),
            prefill: Duration::from_secs(2),
            decode: Duration::from_secs(18),
            work: Default::default(),
        };
        ledger.record(&turn, None);
        assert_eq!(ledger.generated_tokens(&[job(1, 9), job(2, 4)]), 14);
        let (mut registry, mut text) =
            (prometheus_client::registry::Registry::default(), String::new());
        registry.register("first", "", ledger.first_token.clone());
        registry.register("interval", "", ledger.token_interval.clone());
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        assert!(text.contains("first_sum 3.0\n") && text.contains("interval_sum 2.0\n"), "{text}");
    }
}
