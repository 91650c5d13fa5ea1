//! Tokenising a text of any length in little memory. A tokenizer takes a hundred times the size of
//! its input, so the text is cut where that changes no token, and encoded a piece at a time.

use anyhow::Result;
use coli_text::TextModel;

const PIECE_BYTES: usize = 16 << 10;
/// How much text on each side of a cut may decide the tokens next to it.
const MARGIN_BYTES: usize = 256;

pub struct PieceEncoder {
    /// Text that is not encoded yet, after `context` bytes that are.
    text: String,
    /// Encoding a piece behind the text before it keeps it from being taken for a text's start.
    context: usize,
    /// The tokens that the tokenizer puts after every text.
    closing: Vec<u32>,
}

impl PieceEncoder {
    pub fn new(model: &TextModel) -> Result<Self> {
        let (first, mut second) = (model.encode("a")?, model.encode("b")?);
        let common = first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b);
        // A tokenizer that knows neither letter has all of its tokens in common.
        let count = if first == second { 0 } else { common.count() };
        let closing = second.split_off(second.len() - count);
        Ok(Self { text: String::new(), context: 0, closing })
    }

    /// The tokens of a whole text.
    pub fn encode(model: &TextModel, text: &str) -> Result<Vec<u32>> {
        let mut encoder = Self::new(model)?;
        Ok([encoder.push(model, text)?, encoder.finish(model)?].concat())
    }

    /// Takes more text, and returns the tokens that later text cannot change.
    pub fn push(&mut self, model: &TextModel, text: &str) -> Result<Vec<u32>> {
        self.text.push_str(text);
        let mut tokens = Vec::new();
        while self.text.len() > PIECE_BYTES + 2 * MARGIN_BYTES {
            let cut = self.find_cut(model)?;
            tokens.extend(self.tokens_up_to(model, cut)?);
            let start = self.margin_before(cut);
            self.text.drain(..start);
            self.context = cut - start;
        }
        Ok(tokens)
    }

    /// The tokens that are left at the end of the text.
    pub fn finish(&self, model: &TextModel) -> Result<Vec<u32>> {
        Ok([self.tokens_up_to(model, self.text.len())?, self.closing.clone()].concat())
    }

    fn tokens_up_to(&self, model: &TextModel, end: usize) -> Result<Vec<u32>> {
        let mut tokens = self.unclosed(model, &self.text[..end])?;
        if self.context > 0 {
            let known = self.unclosed(model, &self.text[..self.context])?.len();
            tokens.drain(..known.min(tokens.len()));
        }
        Ok(tokens)
    }

    fn unclosed(&self, model: &TextModel, text: &str) -> Result<Vec<u32>> {
        let mut tokens = model.encode(text)?;
        tokens.truncate(tokens.len().saturating_sub(self.closing.len()));
        Ok(tokens)
    }

    fn margin_before(&self, cut: usize) -> usize {
        self.text.floor_char_boundary(cut - MARGIN_BYTES)
    }

    /// A place near the end of a piece where the tokens before it do not depend on the text after
    /// it. Spaces are tried first, since tokenizers start afresh there.
    fn find_cut(&self, model: &TextModel) -> Result<usize> {
        let near =
            (PIECE_BYTES / 2..=PIECE_BYTES).rev().filter(|&at| self.text.is_char_boundary(at));
        let spaces = near.clone().filter(|&at| self.text[at..].starts_with([' ', '\n']));
        for cut in spaces.take(16).chain(near.take(MARGIN_BYTES)) {
            let (start, end) =
                (self.margin_before(cut), self.text.floor_char_boundary(cut + MARGIN_BYTES));
            let before = self.unclosed(model, &self.text[start..cut])?;
            if self.unclosed(model, &self.text[start..end])?.starts_with(&before) {
                return Ok(cut);
            }
        }
        // Only a token longer than the margin leaves no such place, and it is then cut in two.
        Ok(self.text.floor_char_boundary(PIECE_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use serde_json::json;

    use super::*;

    /// A tokenizer that merges runs of letters and of spaces, marks a text's first word as
    /// SentencePiece does, and puts a token on each side of the text.
    fn merging_tokenizer() -> TextModel {
        let merges = [["a", "a"], ["aa", "aa"], ["▁", "▁"], ["▁", "b"], ["b", "é"], ["\n", "\n"]];
        let letters = ["<s>", "</s>", "a", "b", "é", "▁", "\n"].map(String::from);
        let names = letters.into_iter().chain(merges.map(|pair| pair.concat()));
        let vocab: serde_json::Map<_, _> = names.zip((0..).map(|id| json!(id))).collect();
        let marker = |id, content| {
            json!({ "id": id, "content": content, "special": true, "normalized": false,
                    "single_word": false, "lstrip": false, "rstrip": false })
        };
        let tokenizer = json!({
            "added_tokens": [marker(0, "<s>"), marker(1, "</s>")],
            "pre_tokenizer":
                { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
            "post_processor": { "type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1] },
            "model": { "type": "BPE", "vocab": vocab, "merges": merges },
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        TextModel::open(folder.path()).unwrap()
    }

    #[test]
    fn pieces_give_the_tokens_of_the_whole_text() {
        let (model, mut random) = (merging_tokenizer(), ChaCha8Rng::seed_from_u64(0));
        for words in [&["a", "b", "é", " ", "\n", "</s>"][..], &["a", "bé"], &["a"], &[" "]] {
            let mut text = String::new();
            while text.len() < 4 * PIECE_BYTES {
                text += &words.choose(&mut random).unwrap().repeat(random.random_range(1..6));
            }
            let whole = model.encode(&text).unwrap();
            assert!(PieceEncoder::encode(&model, &text).unwrap() == whole, "{words:?}");
        }
    }
}
