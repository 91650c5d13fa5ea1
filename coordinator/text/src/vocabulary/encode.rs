//! Text to ids, a window at a time, since the tokenizer takes a hundred times a text's size.

use std::cell::Cell;

use anyhow::{Result, anyhow};
use tokenizers::{Encoding, Model, OffsetType, PostProcessor, PreTokenizer, Token};

use super::{BREAK, Vocabulary};
use crate::length::TooLong;

/// A window ends at the first end of a word after this many bytes.
const WINDOW: usize = 32 << 10;
/// Text without any end of a word is cut here all the same, which may add a token.
const MAX_WINDOW: usize = 128 << 10;
/// A window is encoded behind this much of the text before it, so that it is not taken for the
/// start of a text.
const LEAD: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// Users' text in it went through [`Vocabulary::quote`].
    Quoted,
    /// Every character is meant as it stands.
    Raw,
}

impl Vocabulary {
    /// Appends the ids of `text` to `tokens`. Fails with [`TooLong`] once those are far more than
    /// `context` holds.
    pub fn encode(
        &self,
        text: &str,
        source: Source,
        context: usize,
        tokens: &mut Vec<u32>,
    ) -> Result<()> {
        let mut start = 0;
        while start < text.len() {
            TooLong::check(tokens.len(), start, text.len(), context)?;
            let end = self.window_end(text, start, source)?;
            match self.encode_behind_lead(text, start..end, source)? {
                Some(ids) => tokens.extend(ids),
                None => tokens.extend(self.encode_window(&text[start..end], source)?),
            }
            start = end;
        }
        Ok(())
    }

    /// The ids of a short text of the format's own, as they are in the middle of a reply.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let line = format!("\n{text}");
        let ids = self.encode_behind_lead(&line, 1..line.len(), Source::Raw)?;
        ids.map_or_else(|| self.encode_window(text, Source::Raw), Ok)
    }

    /// Encodes a raw prompt: markers count, and a tokenizer that wants a BOS gets it.
    pub fn encode_raw(&self, prompt: &str, context: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode(prompt, Source::Raw, context, &mut ids)?;
        // The tokenizer's own `post_process` would also truncate and pad.
        let Some(processor) = self.tokenizer.get_post_processor() else { return Ok(ids) };
        let placeholder =
            Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = processor.process(placeholder, None, true).map_err(cannot_tokenize)?;
        let frame: Vec<_> = framed.get_ids().split(|&id| id == u32::MAX).collect();
        Ok(frame.join(&ids[..]))
    }

    fn window_end(&self, text: &str, start: usize, source: Source) -> Result<usize> {
        if text.len() - start <= 2 * WINDOW {
            return Ok(text.len());
        }
        let earliest = text.floor_char_boundary(start + WINDOW);
        let latest = text.floor_char_boundary(start + MAX_WINDOW);
        let parts_words =
            |c: char| c.is_whitespace() || "，。、".contains(c) || "!\"(),.:;<>?[]{}".contains(c);
        let word_ends = (text[earliest..latest].match_indices(parts_words))
            .map(|(at, _)| earliest + at)
            .filter(|&at| text[..at].ends_with(char::is_alphanumeric));
        for end in word_ends.take(64) {
            let after = text.floor_char_boundary(end + LEAD);
            if self.encode_behind_lead(text, end..after, source)?.is_some() {
                return Ok(end);
            }
        }
        let near = text.floor_char_boundary(latest - LEAD)..text.floor_char_boundary(latest + LEAD);
        let mut markers = self.marker_finder.find_iter(aho_corasick::Input::new(text).span(near));
        Ok(markers.find(|one| one.range().contains(&latest)).map_or(latest, |one| one.start()))
    }

    /// The ids of `text[range]` as they follow the text before it, unless a token spans the two.
    fn encode_behind_lead(
        &self,
        text: &str,
        range: std::ops::Range<usize>,
        source: Source,
    ) -> Result<Option<Vec<u32>>> {
        let lead = text.floor_char_boundary(range.start.saturating_sub(LEAD));
        let before = self.encode_window(&text[lead..range.start], source)?;
        let both = self.encode_window(&text[lead..range.end], source)?;
        Ok(both.strip_prefix(&before[..]).map(<[u32]>::to_vec))
    }

    fn encode_window(&self, window: &str, source: Source) -> Result<Vec<u32>> {
        if window.is_empty() {
            return Ok(Vec::new());
        }
        let tokenizer = &self.tokenizer;
        let encode = || {
            let added = tokenizer.get_added_vocabulary();
            let mut text = added.extract_and_normalize(tokenizer.get_normalizer(), window);
            if source == Source::Quoted && window.contains(BREAK) {
                text.normalize(|stretch| {
                    // A lone break goes, and a doubled one is the user's own character.
                    let dropped_last = Cell::new(false);
                    stretch.filter(|character| {
                        dropped_last.set(character == BREAK && !dropped_last.get());
                        !dropped_last.get()
                    });
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut text)?;
            }
            text.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
            text.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(cannot_tokenize)?.get_ids().into())
    }
}

fn cannot_tokenize(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot tokenize the text: {error}")
}
