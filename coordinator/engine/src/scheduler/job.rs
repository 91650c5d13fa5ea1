//! What goes into the scheduler and what comes out.

use std::time::Duration;

use coli_text::Constraint;
use coli_text::sampling::{Choice, Params};
use serde::{Serialize, Serializer};

use crate::{Images, Stats};

/// One reply to generate.
pub struct Job {
    pub prompt: Vec<u32>,
    /// The prompt's images, as [`Scheduler::show`](super::Scheduler::show) gave them.
    pub images: Images,
    /// How many tokens of the prompt come before the assistant's turn. The next request of the
    /// conversation repeats these, so a family that cannot cut its state keeps a snapshot there.
    pub turn_start: usize,
    pub params: Params,
    pub constraint: Option<Constraint>,
    /// The longest reply. It also ends where the context does.
    pub max_tokens: usize,
    /// Whether to go on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Asks for the log-probability of each token of the prompt, with so many alternatives. The
    /// reply may then have no tokens.
    pub prompt_logprobs: Option<usize>,
    pub caching: Caching,
}

/// How a job uses the prefix cache.
#[derive(Clone, Debug, Default)]
pub struct Caching {
    /// Nothing is reused or kept, in memory or on disk.
    pub disabled: bool,
    /// Only jobs with the same salt, or with none, share prefixes.
    pub salt: Option<String>,
    /// Labels the job's prefixes, so that they can be deleted with their conversation.
    pub conversation: Option<String>,
}

/// Why a job was not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the prompt has {tokens} tokens, but the context holds {context}, reply included; \
         shorten it or raise --ctx"
    )]
    TooLong { tokens: usize, context: usize },
    #[error("the queue is full; retry later or raise --max-queue")]
    QueueFull,
    #[error("the request waited too long for its turn; retry later or raise --queue-timeout")]
    QueueTimeout,
    #[error("the engine has stopped; see the log for the cause, and start it again")]
    Stopped,
}

/// What a job reports, in this order.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "few events are queued at a time")]
pub enum Event {
    /// `done` of the prompt's `total` tokens are computed. The first of these comes when the job
    /// leaves the queue, and its `done` is what the prefix cache supplied. Within a chunk, `done`
    /// advances with the layers. `left` is a forecast of the time that the rest will take.
    Prefill {
        done: usize,
        total: usize,
        left: Option<Duration>,
    },
    /// The next token of the prompt, if their log-probabilities were asked for. The first has none.
    Prompt(Choice),
    /// A stop token is reported like any other.
    Token(Choice),
    Finished(Turn),
}

/// Why a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// A stop token came, or the reader had what it wanted.
    Stop,
    /// `max_tokens` or the end of the context was reached.
    Length,
    Cancelled,
    /// Seen only by [`Config::on_turn`](super::Config::on_turn): the reader gets the error itself.
    Failed,
}

/// Counts and timings of one job.
#[derive(Clone, Debug, Serialize)]
pub struct Turn {
    pub id: u64,
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Tokens that were guessed ahead, and those of them that held.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    #[serde(rename = "queue_s", serialize_with = "seconds")]
    pub queue: Duration,
    /// The time from leaving the queue to the first token.
    #[serde(rename = "prefill_s", serialize_with = "seconds")]
    pub prefill: Duration,
    /// The time from the first token to the last.
    #[serde(rename = "decode_s", serialize_with = "seconds")]
    pub decode: Duration,
    /// What the engine did while the job was out of the queue, for it and for jobs beside it.
    #[serde(skip)]
    pub work: Stats,
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

impl Turn {
    /// Prompt tokens computed per second; cached ones do not count.
    pub fn prefill_tok_s(&self) -> Option<f64> {
        let computed = self.prompt_tokens - self.cached_tokens;
        (self.generated_tokens > 0).then(|| computed as f64 / self.prefill.as_secs_f64())
    }

    /// Tokens per second after the first, which prefill yields.
    pub fn decode_tok_s(&self) -> Option<f64> {
        (self.generated_tokens > 1)
            .then(|| (self.generated_tokens - 1) as f64 / self.decode.as_secs_f64())
    }
}
