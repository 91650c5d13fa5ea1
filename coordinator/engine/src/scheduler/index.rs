//! Which stored prefix serves a prompt, and which one goes when room is short. No I/O.

/// How a stored state can be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    /// It can be cut to any length.
    Cut,
    /// Only whole: a recurrent state cannot go back.
    Whole,
    /// Only whole, and taken in the middle of a prompt, so a later state of that prompt replaces it.
    Interim,
}

impl Reuse {
    /// How many tokens of `wanted` the state of `held` supplies.
    pub fn supplies(self, held: &[u32], wanted: &[u32]) -> usize {
        match self {
            Self::Cut => held.iter().zip(wanted).take_while(|(a, b)| a == b).count(),
            Self::Whole | Self::Interim if wanted.starts_with(held) => held.len(),
            Self::Whole | Self::Interim => 0,
        }
    }
}

pub struct Prefix<T> {
    pub tokens: Vec<u32>,
    pub reuse: Reuse,
    pub bytes: u64,
    pub state: T,
}

/// Stored prefixes, least recently used first.
pub struct Index<T> {
    prefixes: Vec<Prefix<T>>,
    capacity: usize,
}

impl<T> Index<T> {
    pub fn new(capacity: usize) -> Self {
        Self { prefixes: Vec::new(), capacity }
    }

    pub fn prefixes(&self) -> &[Prefix<T>] {
        &self.prefixes
    }

    pub fn bytes(&self) -> u64 {
        self.prefixes.iter().map(|prefix| prefix.bytes).sum()
    }

    /// The position of the prefix that supplies most of `wanted`, and how much. Of equals it is
    /// the smallest, which is the cheapest to read.
    fn best(&self, wanted: &[u32]) -> Option<(usize, usize)> {
        let supplied = self.prefixes.iter().map(|p| p.reuse.supplies(&p.tokens, wanted));
        supplied
            .enumerate()
            .filter(|&(_, len)| len > 0)
            .max_by_key(|&(at, len)| (len, std::cmp::Reverse(self.prefixes[at].tokens.len())))
    }

    /// The longest match for `wanted`, and its length.
    pub fn find(&self, wanted: &[u32]) -> Option<(&Prefix<T>, usize)> {
        self.best(wanted).map(|(at, len)| (&self.prefixes[at], len))
    }

    pub fn supplies(&self, wanted: &[u32]) -> usize {
        self.best(wanted).map_or(0, |(_, len)| len)
    }

    /// Marks the match for `wanted` as used, unless they share little more than a preamble.
    pub fn touch(&mut self, wanted: &[u32]) {
        if let Some((at, len)) = self.best(wanted)
            && len * 2 >= self.prefixes[at].tokens.len()
        {
            self.prefixes[at..].rotate_left(1);
        }
    }

    /// Adds a prefix, and returns those that it makes redundant.
    pub fn insert(&mut self, new: Prefix<T>) -> Vec<Prefix<T>> {
        let redundant = |old: &mut Prefix<T>| match old.reuse {
            Reuse::Cut | Reuse::Interim => new.tokens.starts_with(&old.tokens),
            Reuse::Whole => new.tokens == old.tokens,
        };
        let replaced = self.prefixes.extract_if(.., redundant).collect();
        self.prefixes.push(new);
        replaced
    }

    pub fn remove(&mut self, tokens: &[u32]) {
        self.prefixes.retain(|prefix| prefix.tokens != tokens);
    }

    /// Removes and returns prefixes until the rest fit the capacity and `budget` bytes.
    pub fn evict(&mut self, budget: u64) -> Vec<Prefix<T>> {
        let mut evicted = Vec::new();
        // A place is worth more to a long prefix, so a run of side requests pushes out its own kind.
        while self.prefixes.len() > self.capacity {
            let count = self.prefixes.len();
            let worth = |&at: &usize| self.prefixes[at].tokens.len() * count / (count - at);
            evicted.extend((0..count).min_by_key(worth).map(|at| self.prefixes.remove(at)));
        }
        while self.bytes() > budget {
            evicted.push(self.prefixes.remove(0));
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(tokens: &[u32], reuse: Reuse) -> Prefix<()> {
        Prefix { tokens: tokens.to_vec(), reuse, bytes: tokens.len() as u64, state: () }
    }

    fn held(index: &Index<()>) -> Vec<&[u32]> {
        index.prefixes().iter().map(|prefix| &prefix.tokens[..]).collect()
    }

    #[test]
    fn the_longest_match_wins_and_recurrent_state_matches_only_whole() {
        for (reuse, expected) in [(Reuse::Cut, 3), (Reuse::Whole, 2)] {
            let mut index = Index::new(8);
            for tokens in [&[1, 2, 3, 4][..], &[1, 2], &[1, 9, 3, 5]] {
                index.insert(prefix(tokens, reuse));
            }
            assert_eq!(index.supplies(&[1, 2, 3, 5]), expected);
            assert_eq!(index.supplies(&[7]), 0);
        }
    }

    #[test]
    fn a_longer_state_replaces_all_but_a_recurrent_snapshot() {
        for (reuse, replaced) in [(Reuse::Cut, 1), (Reuse::Interim, 1), (Reuse::Whole, 0)] {
            let mut index = Index::new(8);
            index.insert(prefix(&[1, 2], reuse));
            assert_eq!(index.insert(prefix(&[1, 2, 3], reuse)).len(), replaced);
        }
    }

    #[test]
    fn the_least_recently_used_goes_first() {
        let mut index = Index::new(8);
        for tokens in [[1, 1, 1], [2, 2, 2], [3, 3, 3]] {
            index.insert(prefix(&tokens, Reuse::Cut));
        }
        index.touch(&[1, 1, 7]);
        index.touch(&[2, 7, 7]);
        index.evict(6);
        assert_eq!(held(&index), [[3, 3, 3], [1, 1, 1]]);
    }

    #[test]
    fn side_requests_do_not_push_out_a_long_conversation() {
        let mut index = Index::new(4);
        index.insert(prefix(&[0; 500], Reuse::Cut));
        for title in 1..100 {
            index.insert(prefix(&[title; 20], Reuse::Cut));
            index.evict(u64::MAX);
        }
        assert_eq!((index.prefixes().len(), index.supplies(&[0; 500])), (4, 500));
    }
}
