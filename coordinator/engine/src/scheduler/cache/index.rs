//! Which cached prefix serves a prompt, and which one goes when room is short. It does no I/O.

use std::cmp::Reverse;

use super::prefix::{Prefix, Query, Reuse};

/// How many of a conversation's snapshots count as used by each of its turns.
const KEPT_SNAPSHOTS: usize = 6;

pub struct Cached<T> {
    pub prefix: Prefix,
    pub bytes: u64,
    /// The state itself, or where to find it.
    pub state: T,
}

/// Cached prefixes, least recently used first.
pub struct Index<T> {
    entries: Vec<Cached<T>>,
    capacity: usize,
}

impl<T> Index<T> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: Vec::new(), capacity }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }

    /// The position of the entry that supplies most, and how much. Of equals it is the shortest,
    /// which is the cheapest to read.
    fn best(&self, query: Query) -> Option<(usize, usize)> {
        let supplied = self.entries.iter().map(|entry| entry.prefix.supplies(query));
        supplied
            .enumerate()
            .filter(|&(_, len)| len > 0)
            .max_by_key(|&(at, len)| (len, Reverse(self.entries[at].prefix.tokens.len())))
    }

    /// The entry that supplies most, and how many tokens that is.
    pub fn find(&self, query: Query) -> Option<(&Cached<T>, usize)> {
        self.best(query).map(|(at, len)| (&self.entries[at], len))
    }

    pub fn supplies(&self, query: Query) -> usize {
        self.best(query).map_or(0, |(_, len)| len)
    }

    /// Marks the best match as used, unless it shares little more than a preamble.
    pub fn touch(&mut self, query: Query) {
        self.touch_snapshots(query);
        if let Some((at, len)) = self.best(query)
            && len * 2 >= self.entries[at].prefix.tokens.len()
        {
            self.entries[at..].rotate_left(1);
        }
    }

    /// Marks as used a few snapshots along the query, as far apart as can be. A conversation goes back
    /// to one when its earlier messages change, as when a template drops their reasoning.
    fn touch_snapshots(&mut self, query: Query) {
        let along = |entry: &Cached<T>| {
            (entry.prefix.reuse == Reuse::Whole)
                .then(|| entry.prefix.supplies(query))
                .filter(|&len| len > 0)
        };
        let mut lengths: Vec<_> = self.entries.iter().filter_map(along).chain([0]).collect();
        lengths.sort_unstable();
        while lengths.len() > KEPT_SNAPSHOTS + 1 {
            let nearest = (1..lengths.len() - 1).min_by_key(|&at| lengths[at] - lengths[at - 1]);
            lengths.remove(nearest.unwrap_or(1));
        }
        self.entries.sort_by_cached_key(|entry| along(entry).filter(|len| lengths.contains(len)));
    }

    /// The furthest place at which the query leaves a cached state's prompt, as a plain KV cache
    /// would be cut there.
    pub fn branch_point(&self, query: Query) -> usize {
        let within_prompt = |Cached { prefix: Prefix { tokens, tags, .. }, .. }: &Cached<T>| {
            let len = query.supplied_by(tokens, tags, Reuse::Cut);
            tags.boundaries.range(len + 1..).next().map(|_| len)
        };
        self.entries.iter().filter_map(within_prompt).max().unwrap_or(0)
    }

    /// Adds an entry, and returns those that it replaces. It takes over their boundaries, so that
    /// their prompts are served as well as before.
    pub fn insert(&mut self, mut new: Cached<T>) -> Vec<Cached<T>> {
        let replaced = self.remove(|old| old.prefix.is_replaced_by(&new.prefix));
        new.prefix.tags.boundaries.extend(replaced.iter().flat_map(|o| &o.prefix.tags.boundaries));
        self.entries.push(new);
        replaced
    }

    /// The longest entry that `prefix` would replace, if it is of the same conversation.
    pub fn predecessor(&self, prefix: &Prefix) -> Option<&Cached<T>> {
        let own = self.entries.iter().filter(|old| {
            old.prefix.is_replaced_by(prefix)
                && old.prefix.tags.conversation == prefix.tags.conversation
        });
        own.max_by_key(|old| old.prefix.tokens.len())
    }

    pub fn newest(&self) -> Option<&Cached<T>> {
        self.entries.last()
    }

    pub fn remove(&mut self, unwanted: impl Fn(&Cached<T>) -> bool) -> Vec<Cached<T>> {
        self.entries.extract_if(.., |entry| unwanted(entry)).collect()
    }

    /// Removes and returns entries until the rest fit the capacity and `budget` bytes.
    pub fn evict(&mut self, budget: u64) -> Vec<Cached<T>> {
        let mut evicted = Vec::new();
        // A place is worth more to a long prefix, so a run of side requests pushes out its own kind.
        // The newer half stays whatever its lengths.
        while self.entries.len() > self.capacity {
            let count = self.entries.len();
            let worth = |&at: &usize| self.entries[at].prefix.tokens.len() * count / (count - at);
            evicted
                .extend((0..count.div_ceil(2)).min_by_key(worth).map(|at| self.entries.remove(at)));
        }
        while self.bytes() > budget {
            evicted.push(self.entries.remove(0));
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::super::prefix::Tags;
    use super::*;

    /// An entry whose prompt ended a token before its state does.
    fn entry(tokens: &[u32], reuse: Reuse) -> Cached<()> {
        let tags = Tags { boundaries: [tokens.len() - 1].into(), ..Tags::default() };
        Cached { prefix: Prefix::new(tokens, &tags, reuse), bytes: tokens.len() as u64, state: () }
    }

    fn query(tokens: &[u32]) -> Query<'_> {
        Query::all(tokens, &Tags::default())
    }

    #[test]
    fn the_longest_match_wins_and_recurrent_state_matches_only_whole() {
        for (reuse, expected) in [(Reuse::Cut, 3), (Reuse::Whole, 2)] {
            let mut index = Index::new(8);
            for tokens in [&[1, 2, 3, 4][..], &[1, 2], &[1, 9, 3, 5]] {
                index.insert(entry(tokens, reuse));
            }
            assert_eq!(index.supplies(query(&[1, 2, 3, 5])), expected);
            assert_eq!(index.supplies(query(&[7])), 0);
        }
    }

    #[test]
    fn a_longer_state_replaces_all_but_a_recurrent_snapshot() {
        for (reuse, replaced) in [(Reuse::Cut, 1), (Reuse::Interim, 1), (Reuse::Whole, 0)] {
            let mut index = Index::new(8);
            index.insert(entry(&[1, 2], reuse));
            assert_eq!(index.insert(entry(&[1, 2, 3], reuse)).len(), replaced);
        }
    }

    #[test]
    fn an_earlier_turn_keeps_its_boundary_in_the_state_that_replaces_it() {
        let mut index = Index::new(8);
        index.insert(entry(&[1, 2, 3], Reuse::Cut));
        index.insert(entry(&[1, 2, 3, 4, 5, 6], Reuse::Cut));
        assert_eq!((index.count(), index.supplies(query(&[1, 2, 3, 9]))), (1, 2));
    }

    #[test]
    fn the_least_recently_used_goes_first() {
        let mut index = Index::new(8);
        for tokens in [[1, 1, 1], [2, 2, 2], [3, 3, 3]] {
            index.insert(entry(&tokens, Reuse::Cut));
        }
        index.touch(query(&[1, 1, 7]));
        index.touch(query(&[2, 7, 7]));
        let evicted: Vec<_> = index.evict(3).into_iter().map(|old| old.prefix.tokens).collect();
        assert_eq!(evicted, [[2, 2, 2], [3, 3, 3]]);
    }

    #[test]
    fn a_long_run_of_tool_calls_keeps_the_snapshot_at_its_start() {
        let (mut index, mut tokens) = (Index::new(16), vec![0; 3000]);
        for turn in 1..100 {
            index.touch(query(&tokens));
            index.insert(entry(&tokens, Reuse::Whole));
            index.insert(entry(&[&tokens[..], &[999; 50]].concat(), Reuse::Whole));
            index.evict(u64::MAX);
            assert_eq!(index.supplies(query(&tokens)), tokens.len());
            tokens.extend([turn; 100]);
        }
        assert_eq!(index.supplies(query(&[0; 4000])), 3000);
    }

    #[test]
    fn side_requests_do_not_push_out_a_long_conversation() {
        let mut index = Index::new(4);
        index.insert(entry(&[0; 500], Reuse::Cut));
        for title in 1..100 {
            index.insert(entry(&[title; 20], Reuse::Cut));
            index.evict(u64::MAX);
        }
        assert_eq!((index.count(), index.supplies(query(&[0; 500]))), (4, 500));
    }
}
