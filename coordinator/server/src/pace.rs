//! Takes a fast model's tokens a few at a time.
//!
//! Every core computes, so waking the server and then the client for a token interrupts a task that
//! all the other threads wait for.

use std::time::Duration;

use anyhow::Result;
use coli_engine::generate::{Replies, Update};
use futures_util::FutureExt;
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout_at};

/// Twenty pieces a second still read as a flow.
const REST: Duration = Duration::from_millis(50);

pub struct Paced {
    pub replies: Replies,
    /// The end of the rest that follows the latest wake-up.
    rest_until: Option<Instant>,
}

impl Paced {
    pub fn new(replies: Replies) -> Self {
        Self { replies, rest_until: None }
    }

    /// As [`Replies::next`]. Neither the first update nor a choice's last one is put off.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        if let Some(until) = self.rest_until {
            // This look leaves no waker behind, so the scheduler's next token wakes nobody.
            if let Some(next) = unconstrained(self.replies.next()).now_or_never() {
                return next;
            }
            let _ = timeout_at(until, self.replies.ending()).await;
        }
        let next = self.replies.next().await;
        self.rest_until = Some(Instant::now() + REST);
        next
    }
}
