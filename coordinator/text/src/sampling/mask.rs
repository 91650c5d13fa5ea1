//! A set of token ids, as bits.

/// The tokens that may be chosen. Ids past its end may not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenMask {
    words: Vec<u32>,
}

impl TokenMask {
    /// Bit `i % 32` of word `i / 32` allows token `i`.
    pub(crate) fn from_words(words: Vec<u32>) -> Self {
        Self { words }
    }

    pub fn allows(&self, token: u32) -> bool {
        self.words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// `scores` start at `first_token`, which is a multiple of 32.
    pub(super) fn apply(&self, first_token: usize, scores: &mut [f32]) {
        let words = self.words.iter().skip(first_token / 32).copied().chain(std::iter::repeat(0));
        for (block, word) in scores.chunks_mut(32).zip(words).filter(|&(_, word)| word != !0) {
            for (bit, score) in block.iter_mut().enumerate() {
                if word >> bit & 1 == 0 {
                    *score = f32::NEG_INFINITY;
                }
            }
        }
    }
}

impl FromIterator<u32> for TokenMask {
    fn from_iter<I: IntoIterator<Item = u32>>(tokens: I) -> Self {
        let mut words = Vec::new();
        for token in tokens {
            let index = token as usize / 32;
            if index >= words.len() {
                words.resize(index + 1, 0);
            }
            words[index] |= 1 << (token % 32);
        }
        Self { words }
    }
}
