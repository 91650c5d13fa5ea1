//! Prompt lookup (n-gram drafts): guess what followed the latest tokens when they last occurred.

use std::collections::HashMap;

/// Matches are found by this many tokens, and then extended backwards.
const KEY_LENGTHS: [usize; 3] = [8, 3, 2];
/// Matches are measured up to this length, since a longer one is no more reliable.
pub const LONGEST_MATCH: usize = 12;

#[derive(Default)]
pub struct Lookup {
    /// From a hash of some tokens to the position after their latest occurrence.
    followers: HashMap<u64, usize>,
    indexed: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Match {
    /// How many of the latest tokens stood before the continuation, too.
    pub length: usize,
    start: usize,
}

fn key(tokens: &[u32]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(tokens))
}

impl Lookup {
    /// Finds an earlier occurrence of the last few `tokens`, which may only grow from call to call.
    pub fn find(&mut self, tokens: &[u32]) -> Option<Match> {
        let keys = |end: usize| {
            KEY_LENGTHS
                .into_iter()
                .filter(move |&length| length <= end)
                .map(move |length| key(&tokens[end - length..end]))
        };
        for end in self.indexed..tokens.len() {
            self.followers.extend(keys(end).map(|key| (key, end)));
        }
        self.indexed = tokens.len();
        let start = *keys(tokens.len()).find_map(|key| self.followers.get(&key))?;
        let pairs = tokens[..start].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        Some(Match { length: pairs.take_while(|(then, now)| then == now).count(), start })
    }
}

impl Match {
    /// A match that runs into the present is a loop, and goes on looping.
    pub fn continuation(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        tokens[self.start..].iter().copied().cycle().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(tokens: &[u32]) -> Option<(usize, Vec<u32>)> {
        let mut lookup = Lookup::default();
        lookup.find(&tokens[..tokens.len() / 2]);
        lookup.find(tokens).map(|found| (found.length, found.continuation(tokens, 3)))
    }

    #[test]
    fn a_longer_match_beats_a_later_one() {
        assert_eq!(draft(&[0, 1, 2, 3, 4, 5, 6, 2, 3, 9, 0, 1, 2, 3]), Some((4, vec![4, 5, 6])));
    }

    #[test]
    fn a_loop_goes_on() {
        assert_eq!(draft(&[7, 1, 2, 1, 2]), Some((2, vec![1, 2, 1])));
    }

    #[test]
    fn new_text_has_no_draft() {
        assert_eq!(draft(&[1, 2, 3, 2]), None);
        assert_eq!(draft(&[1]), None);
    }
}
