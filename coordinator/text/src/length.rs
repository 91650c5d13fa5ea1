//! The refusal of a prompt that is too long to be worth encoding.

use std::fmt;

/// A prompt that is plainly past the context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TooLong {
    /// An estimate from the part that was encoded.
    pub tokens: usize,
    pub context: usize,
}

impl TooLong {
    /// Fails if the first `done` of a prompt's `total` bytes have made far too many `tokens`.
    ///
    /// A prompt that is only somewhat too long is encoded whole, so that its exact length is known.
    pub(crate) fn check(
        tokens: usize,
        done: usize,
        total: usize,
        context: usize,
    ) -> Result<(), Self> {
        if tokens <= Self::limit(context) {
            return Ok(());
        }
        let scale = if done == 0 { 1.0 } else { total as f64 / done as f64 };
        Err(Self { tokens: (tokens as f64 * scale).round() as usize, context })
    }

    /// The most tokens that are encoded for `context`.
    pub(crate) fn limit(context: usize) -> usize {
        context.saturating_mul(2).max(1 << 16)
    }
}

impl fmt::Display for TooLong {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, context } = self;
        write!(
            out,
            "the prompt has about {tokens} tokens, but the context holds {context}; shorten it or \
             raise --ctx"
        )
    }
}

impl std::error::Error for TooLong {}
