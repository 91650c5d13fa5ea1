//! Which failures are worth another attempt, and how long to pause before it.

use std::time::Duration;

use anyhow::{Error, Result};
use backon::{BlockingRetryable, ExponentialBuilder};

/// A lookup fails soon, since someone is watching. A transfer of hours rides out a few minutes.
pub(crate) const LOOKUP_RETRIES: usize = 2;
pub(crate) const TRANSFER_RETRIES: usize = 7;

/// A failed attempt.
pub(crate) struct Failure {
    pub(crate) kind: Kind,
    error: Error,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Another attempt would fail in the same way.
    Fatal,
    /// The server is overloaded or down.
    Busy,
    /// The connection failed before it gained any ground.
    Broken,
    /// The transfer broke after it had gained ground, so the count of retries starts again.
    Interrupted,
}

impl Failure {
    pub(crate) fn new(kind: Kind, error: Error) -> Self {
        Self { kind, error }
    }

    pub(crate) fn broken(error: impl Into<Error>, advanced: bool) -> Self {
        let kind = if advanced { Kind::Interrupted } else { Kind::Broken };
        Self::new(kind, error.into().context("the connection broke or went silent"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(Kind::Fatal, error)
    }
}

/// Repeats `attempt` until it succeeds, fails for good, or fails `retries` more times in a row.
/// The pause doubles each time.
pub(crate) fn retry<T>(
    what: &str,
    retries: usize,
    first_pause: Duration,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let pauses = ExponentialBuilder::new().with_min_delay(first_pause).with_max_times(retries);
    loop {
        let result = (&mut attempt)
            .retry(pauses)
            .when(|failure| matches!(failure.kind, Kind::Busy | Kind::Broken))
            .notify(|Failure { error, .. }, pause| {
                tracing::warn!("{what}: {}; trying again in {pause:.0?}", error.root_cause());
            })
            .call();
        match result {
            Err(Failure { kind: Kind::Interrupted, error }) => {
                tracing::warn!("{what}: {}; resuming", error.root_cause());
            }
            result => return result.map_err(|failure| failure.error),
        }
    }
}
