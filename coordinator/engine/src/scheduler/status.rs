//! What the scheduler is doing, for health checks, metrics and the dashboard.

use serde::Serialize;

use super::job::{Finish, Turn};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub queued: usize,
    pub running: Vec<Running>,
    pub cache: CacheUse,
    pub totals: Totals,
}

/// A job that has left the queue.
#[derive(Clone, Debug, Serialize)]
pub struct Running {
    pub id: u64,
    pub prompt_tokens: usize,
    /// Tokens of the prompt that are computed or came from the cache.
    pub prefilled_tokens: usize,
    pub generated_tokens: usize,
}

/// What the prefix cache holds, in memory and on disk.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CacheUse {
    pub prefixes: usize,
    pub bytes: u64,
    pub disk_prefixes: usize,
    pub disk_bytes: u64,
}

/// Counts since the start. Tokens are counted when their job ends.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    pub completed: u64,
    pub cancelled: u64,
    pub failed: u64,
    /// Jobs turned away by a full queue.
    pub rejected: u64,
    /// Times that a job gave up its memory to older ones, and queued again.
    pub preempted: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

impl Totals {
    pub(super) fn add(&mut self, turn: &Turn) {
        *match turn.finish {
            Finish::Stop | Finish::Length => &mut self.completed,
            Finish::Cancelled => &mut self.cancelled,
            Finish::Failed => &mut self.failed,
        } += 1;
        self.prompt_tokens += turn.prompt_tokens as u64;
        self.cached_tokens += turn.cached_tokens as u64;
        self.generated_tokens += turn.generated_tokens as u64;
        self.drafted_tokens += turn.drafted_tokens as u64;
        self.accepted_tokens += turn.accepted_tokens as u64;
    }
}
