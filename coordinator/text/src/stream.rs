//! A reply as text, in which a marker differs from text that spells it.
//!
//! A marker's spelling stands between two noncharacters, so plain string searches can look for
//! delimiters that mix markers and text.

use crate::vocabulary::{Piece, Vocabulary};

const BEGIN: char = '\u{FDD1}';
const END: char = '\u{FDD2}';

/// If the model writes one of the two itself, it travels as a marker that no vocabulary has.
const ESCAPED_BEGIN: &str = "\t";
const ESCAPED_END: &str = "\n";

/// Turns tokens into text, waiting for the rest of a character that is split between them.
pub(super) struct Decoder(encoding_rs::Decoder);

impl Decoder {
    pub fn new() -> Self {
        Self(encoding_rs::UTF_8.new_decoder_without_bom_handling())
    }

    pub fn push(&mut self, token: u32, vocabulary: &Vocabulary) -> String {
        let bytes = vocabulary.bytes(token);
        if vocabulary.is_marker(token) {
            return format!("{}{BEGIN}{}{END}", self.finish(), String::from_utf8_lossy(&bytes));
        }
        let mut stream = String::new();
        for character in self.decode(&bytes, false).chars() {
            match character {
                BEGIN => stream += &format!("{BEGIN}{ESCAPED_BEGIN}{END}"),
                END => stream += &format!("{BEGIN}{ESCAPED_END}{END}"),
                _ => stream.push(character),
            }
        }
        stream
    }

    /// Gives up on an unfinished character, which becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        std::mem::replace(self, Self::new()).decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], last: bool) -> String {
        let room = self.0.max_utf8_buffer_length(bytes.len()).unwrap_or_default();
        let mut text = String::with_capacity(room);
        // With that much room, all of the bytes are taken.
        let _ = self.0.decode_to_string(bytes, &mut text, last);
        text
    }
}

/// A delimiter as it appears in the stream: as markers where the vocabulary has them.
pub(super) fn delimiter(text: &str, vocabulary: &Vocabulary) -> String {
    let pieces = vocabulary.pieces(text).into_iter().map(|piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Marker { spelling, .. } => format!("{BEGIN}{spelling}{END}"),
    });
    pieces.collect()
}

pub(super) fn has_marker(stream: &str) -> bool {
    stream.contains(BEGIN)
}

/// What a reader sees of the stream: control markers vanish and the others are spelled out.
pub(super) fn visible(stream: &str, vocabulary: &Vocabulary) -> String {
    let mut shown = String::new();
    for (index, text) in stream.split([BEGIN, END]).enumerate() {
        match (index % 2 == 1, text) {
            (true, ESCAPED_BEGIN) => shown.push(BEGIN),
            (true, ESCAPED_END) => shown.push(END),
            (true, marker) if vocabulary.is_hidden(marker) => {}
            _ => shown += text,
        }
    }
    shown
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

/// The length of the character or marker with which the stream begins.
pub(super) fn first_unit(stream: &str) -> usize {
    match stream.chars().next() {
        Some(BEGIN) => stream.find(END).map_or(stream.len(), |at| at + END.len_utf8()),
        first => first.map_or(0, char::len_utf8),
    }
}
