//! The rows of the latest images. A recurrent state cannot be cut, so a change early in a
//! conversation means computing its tokens again, though not encoding its images again.

use std::sync::{Arc, Weak};

use coli_kernels::Rows;

use super::images::{Audience, Key, Shown};
use super::loans::Loan;

pub(crate) struct Encoded {
    pub rows: Rows,
    pub loan: Loan,
}

struct Cached {
    key: Key,
    first_token: Option<u32>,
    audience: Audience,
    prompt: Weak<()>,
    encoded: Arc<Encoded>,
}

/// The least recently used come first.
#[derive(Default)]
pub(super) struct RowCache(Vec<Cached>);

impl RowCache {
    pub fn get(&mut self, key: Key) -> Option<Arc<Encoded>> {
        let place = self.0.iter().position(|cached| cached.key == key)?;
        self.0[place..].rotate_left(1);
        self.0.last().map(|cached| Arc::clone(&cached.encoded))
    }

    /// The rows of an image that starts with this token. One token may be another image's too, so
    /// they serve only for guesses.
    pub fn guess(&self, first_token: u32) -> Option<Arc<Encoded>> {
        let found = self.0.iter().rfind(|cached| cached.first_token == Some(first_token));
        found.map(|cached| Arc::clone(&cached.encoded))
    }

    pub fn insert(&mut self, image: &Shown, encoded: Arc<Encoded>) {
        let (first_token, prompt) = (image.tokens().next(), Arc::downgrade(&image.prompt));
        self.0.push(Cached {
            key: image.key,
            first_token,
            audience: image.audience,
            prompt,
            encoded,
        });
    }

    /// Drops rows that nobody holds, the oldest first, until the bytes that are left are few enough.
    pub fn evict_until(&mut self, is_enough: impl Fn(u64) -> bool) {
        while !is_enough(self.0.iter().map(|cached| cached.encoded.loan.bytes()).sum())
            && let Some(place) = self.0.iter().position(|one| Arc::strong_count(&one.encoded) == 1)
        {
            self.0.remove(place);
        }
    }

    /// Drops the rows of private prompts that have ended, and those of the `unwanted` conversation.
    pub fn forget(&mut self, unwanted: Option<u128>) {
        self.0.retain(|cached| match cached.audience {
            Audience::Private => cached.prompt.strong_count() > 0,
            // A step may be about to look for rows that its job holds.
            _ if Arc::strong_count(&cached.encoded) > 1 => true,
            Audience::Shared { conversation, .. } => Some(conversation) != unwanted,
        });
    }
}
