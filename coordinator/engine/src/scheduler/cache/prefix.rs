//! A cached prefix, and how much of a prompt it may supply.
//!
//! The count of reused tokens is reported to the caller, and shows in the timing too. If it were
//! exact, a caller could guess another's text one token at a time. So a state is cut only at a
//! boundary that its own prompts had, or else at the end of a whole block.

use std::collections::BTreeSet;

use coli_models::image_tokens::unambiguous_len;
use xxhash_rust::xxh3::xxh3_128;

use crate::scheduler::job::Caching;

/// Inside a message, tokens are reused in blocks of this many.
pub const BLOCK: usize = 64;

/// How a cached state can be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    /// It is a plain KV cache, which can be cut to any length.
    Cut,
    /// It is recurrent and cannot go back, so it serves only prompts that continue it.
    Whole,
    /// It is recurrent and from the middle of a prompt, so a later state of that prompt replaces it.
    Interim,
}

/// What is known of a state beside its tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags {
    /// The hash of the cache salt, or 0 without one.
    pub salt: u128,
    /// The hash of the conversation's label, or 0 without one.
    pub conversation: u128,
    /// The lengths at which a message or a whole prompt ended.
    pub boundaries: BTreeSet<usize>,
}

impl Tags {
    pub fn new(caching: &Caching, boundaries: impl IntoIterator<Item = usize>) -> Self {
        Self {
            salt: caching.salt.as_deref().map_or(0, hash_label),
            conversation: caching.conversation.as_deref().map_or(0, hash_label),
            boundaries: boundaries.into_iter().collect(),
        }
    }
}

pub fn hash_label(label: &str) -> u128 {
    xxh3_128(label.as_bytes())
}

/// The lengths at which messages end. Chat formats end one with a token that would stop a reply.
pub fn message_ends(tokens: &[u32], stop_ids: &[u32]) -> Vec<usize> {
    (1..=tokens.len()).filter(|&end| stop_ids.contains(&tokens[end - 1])).collect()
}

/// Whether the state of these tokens could be that of another image.
pub fn is_ambiguous(tokens: &[u32]) -> bool {
    unambiguous_len(tokens) < tokens.len()
}

/// Describes a cached state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub tokens: Vec<u32>,
    pub tags: Tags,
    pub reuse: Reuse,
}

impl Prefix {
    pub fn new(tokens: &[u32], tags: &Tags, reuse: Reuse) -> Self {
        let boundaries = tags.boundaries.range(..=tokens.len()).copied().collect();
        Self { tokens: tokens.to_vec(), tags: Tags { boundaries, ..*tags }, reuse }
    }

    pub fn supplies(&self, query: Query) -> usize {
        query.supplied_by(&self.tokens, &self.tags, self.reuse)
    }

    /// Whether this is of no further use beside `new`.
    pub fn is_replaced_by(&self, new: &Self) -> bool {
        self.tags.salt == new.tags.salt
            && match self.reuse {
                Reuse::Cut | Reuse::Interim => new.tokens.starts_with(&self.tokens),
                Reuse::Whole => new.tokens == self.tokens,
            }
    }
}

/// Tokens whose state is looked for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    tokens: &'a [u32],
    salt: u128,
    /// The most tokens that may be supplied.
    limit: usize,
}

impl<'a> Query<'a> {
    /// Asks for all but the last token, which must be computed for its logits.
    pub fn prompt(tokens: &'a [u32], tags: &Tags) -> Self {
        Self { tokens, salt: tags.salt, limit: tokens.len().saturating_sub(1) }
    }

    /// Asks for every token, to learn whether a state is cached already.
    pub fn all(tokens: &'a [u32], tags: &Tags) -> Self {
        Self { tokens, salt: tags.salt, limit: tokens.len() }
    }

    /// How many of the tokens the state of `held` supplies.
    pub fn supplied_by(self, held: &[u32], tags: &Tags, reuse: Reuse) -> usize {
        if tags.salt != self.salt {
            return 0;
        }
        if reuse != Reuse::Cut {
            let fits = self.tokens[..self.limit].starts_with(held) && !is_ambiguous(held);
            return if fits { held.len() } else { 0 };
        }
        let common = held.iter().zip(self.tokens).take_while(|(a, b)| a == b).count();
        let boundary = tags.boundaries.range(..=common).next_back().map_or(0, |&len| len);
        let cut = if common == held.len() { common } else { boundary.max(common / BLOCK * BLOCK) };
        unambiguous_len(&held[..cut.min(self.limit)])
    }
}

#[cfg(test)]
mod tests {
    use coli_models::image_tokens::spell;

    use super::*;

    /// 200 tokens, of which a message ended at 20 and the prompt at 150.
    fn cached(reuse: Reuse) -> Prefix {
        Prefix::new(&Vec::from_iter(0..200), &Tags::new(&Caching::default(), [20, 150]), reuse)
    }

    fn supplied(prefix: &Prefix, common: u32, tail: &[u32]) -> usize {
        let tokens: Vec<_> = (0..common).chain(tail.iter().copied()).collect();
        prefix.supplies(Query::prompt(&tokens, &Tags::default()))
    }

    #[test]
    fn a_state_is_cut_only_at_its_own_boundaries_and_at_blocks() {
        let prefix = cached(Reuse::Cut);
        let expected = [(19, 0), (20, 20), (63, 20), (64, 64), (149, 128), (151, 150), (200, 200)];
        for (common, reused) in expected {
            assert_eq!(supplied(&prefix, common, &[999]), reused, "{common}");
        }
    }

    #[test]
    fn only_a_repeat_of_the_whole_prompt_reuses_all_but_its_last_token() {
        let prefix = cached(Reuse::Cut);
        assert_eq!([140, 141, 150].map(|len| supplied(&prefix, len, &[])), [128, 128, 149]);
    }

    #[test]
    fn a_recurrent_state_serves_only_prompts_that_continue_it() {
        let prefix = cached(Reuse::Whole);
        assert_eq!([150, 200, 201].map(|len| supplied(&prefix, len, &[])), [0, 0, 200]);
    }

    #[test]
    fn an_image_whose_hash_starts_like_that_of_another_gets_none_of_its_state() {
        // The two images have their first four tokens in common.
        let [own, other] =
            [0, 1 << 127].map(|hash| Vec::from_iter((0..62).chain(spell(hash, 4).take(12))));
        let tags = Tags::default();
        let reused = |tokens: &[u32], len: usize, reuse| {
            Query::prompt(tokens, &tags).supplied_by(&own[..len], &tags, reuse)
        };
        for len in 63..74 {
            assert_eq!(reused(&other, len, Reuse::Whole), 0);
            assert_eq!(reused(&other, len, Reuse::Cut), 62);
        }
        assert_eq!([62, 67].map(|len| reused(&own, len, Reuse::Whole)), [62, 67]);
    }

    #[test]
    fn another_salt_neither_reuses_nor_replaces() {
        let (plain, mut salted) = (cached(Reuse::Cut), cached(Reuse::Cut));
        salted.tags.salt = hash_label("a");
        assert_eq!(supplied(&salted, 200, &[999]), 0);
        assert!(!plain.is_replaced_by(&salted) && plain.is_replaced_by(&plain));
    }
}
