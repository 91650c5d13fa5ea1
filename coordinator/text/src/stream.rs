//! A reply as text, in which a marker differs from text that spells it.
//!
//! A marker's spelling stands between two noncharacters that no token can produce, so plain
//! string searches can look for delimiters that mix markers and text.

use serde_json::Value;

use super::vocabulary::{Piece, Vocabulary};

const BEGIN: char = '\u{FDD1}';
const END: char = '\u{FDD2}';

/// Turns tokens into text, waiting for the rest of a character that is split between them.
#[derive(Default)]
pub(super) struct Decoder {
    partial: Vec<u8>,
}

impl Decoder {
    pub fn push(&mut self, token: u32, vocabulary: &Vocabulary) -> String {
        let bytes = vocabulary.bytes(token);
        if vocabulary.is_marker(token) {
            return format!("{}{BEGIN}{}{END}", self.finish(), String::from_utf8_lossy(&bytes));
        }
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held =
            self.partial.split_off(self.partial.len() - if unfinished { tail.len() } else { 0 });
        let text = self.finish();
        self.partial = held;
        text
    }

    /// Gives up on an unfinished character, which becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial))
            .replace([BEGIN, END], "\u{FFFD}")
    }
}

/// A delimiter as it appears in the stream: as markers where the vocabulary has them.
pub(super) fn delimiter(text: &str, vocabulary: &Vocabulary) -> String {
    let pieces = vocabulary.pieces(text).into_iter().map(|piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Marker(_, spelling) => format!("{BEGIN}{spelling}{END}"),
    });
    pieces.collect()
}

pub(super) fn has_marker(stream: &str) -> bool {
    stream.contains(BEGIN)
}

/// What a reader sees of the stream: control markers vanish and the others are spelled out.
pub(super) fn visible(stream: &str, vocabulary: &Vocabulary) -> String {
    let stretches = stream.split([BEGIN, END]).enumerate();
    let shown = stretches.filter(|(index, text)| index % 2 == 0 || !vocabulary.is_hidden(text));
    shown.map(|(_, text)| text).collect()
}

/// Finds `needle` in the stream, but never within a marker's spelling.
pub(super) fn find(stream: &str, needle: &str) -> Option<usize> {
    let outside =
        |&at: &usize| stream[..at].chars().rfind(|c| [BEGIN, END].contains(c)) != Some(BEGIN);
    stream.match_indices(needle).map(|(at, _)| at).find(outside)
}

/// Where the longest ending of `text` starts that more text could complete to a `needle`.
pub(super) fn undecided_from<'a>(text: &str, needles: impl Iterator<Item = &'a str>) -> usize {
    let starts = needles.filter_map(|needle| {
        let earliest = text.len().saturating_sub(needle.len());
        (earliest..text.len()).find(|&at| text.get(at..).is_some_and(|end| needle.starts_with(end)))
    });
    starts.min().unwrap_or(text.len())
}

/// Reads the text of a tool call from left to right.
pub(super) struct Cursor<'a> {
    stream: &'a str,
    vocabulary: &'a Vocabulary,
    /// What follows a JSON value, which is no longer part of `stream`.
    after_json: String,
}

impl<'a> Cursor<'a> {
    pub fn new(stream: &'a str, vocabulary: &'a Vocabulary) -> Self {
        Self { stream, vocabulary, after_json: String::new() }
    }

    /// Moves past the next `end` and returns a cursor over what came before it.
    pub fn split_off(&mut self, end: &str) -> Option<Self> {
        let end = delimiter(end, self.vocabulary);
        let (before, after) = self.stream.split_at(find(self.stream, &end)?);
        self.stream = &after[end.len()..];
        Some(Self::new(before, self.vocabulary))
    }

    /// Moves past the next `end` and returns the text before it.
    pub fn until(&mut self, end: &str) -> Option<String> {
        Some(self.split_off(end)?.rest())
    }

    pub fn rest(&mut self) -> String {
        visible(std::mem::take(&mut self.stream), self.vocabulary)
            + &std::mem::take(&mut self.after_json)
    }

    /// Reads one JSON value; only [`rest`](Self::rest) can follow.
    pub fn json(&mut self) -> Option<Value> {
        let text = self.rest();
        let mut values = serde_json::Deserializer::from_str(&text).into_iter();
        let value = values.next()?.ok()?;
        self.after_json = text[values.byte_offset()..].to_owned();
        Some(value)
    }
}
