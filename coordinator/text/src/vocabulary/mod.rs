//! Text to ids and back, keeping control markers apart from text that merely spells them.
//!
//! A *marker* is an added token such as `<|user|>`. Prompts are built as strings in which a
//! marker's spelling means the marker, so everything a user wrote first goes through
//! [`Vocabulary::quote`], which breaks such spellings with a noncharacter. Encoding finds the
//! markers, then removes the breaks, and only then cuts the text into tokens.

pub(crate) mod byte_alphabet;
mod encode;
mod gguf;
mod splitting;
mod tiktoken;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use aho_corasick::{AhoCorasick, Input, MatchKind};
use anyhow::{Context, Result, anyhow, bail, ensure};
use tokenizers::{AddedToken, Model, Tokenizer};

use crate::folder::Folder;

pub(crate) use encode::Source;

/// Breaks a marker's spelling. Unicode reserves it for a program's internal use, and where a user
/// writes it all the same, it is doubled.
pub(super) const BREAK: char = '\u{FDD0}';

/// A stretch of a format's own text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Piece<'a> {
    Text(&'a str),
    Marker { id: u32, spelling: &'a str },
}

/// How the vocabulary writes a token's bytes.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    /// One printable character for each byte.
    ByteLevel,
    /// `▁` for a space and `<0x0A>` for a lone byte.
    SentencePiece,
}

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    spelling: Spelling,
    size: u32,
    markers: HashMap<String, u32>,
    marker_ids: HashSet<u32>,
    marker_finder: AhoCorasick,
    /// Finds the chat format's role markers that are not tokens.
    plain_role_finder: AhoCorasick,
}

impl Vocabulary {
    pub fn open(folder: &Folder) -> Result<Self> {
        if let Some(header) = &folder.gguf {
            let read = || {
                let (tokenizer, size) = gguf::read(header)?;
                anyhow::Ok(Self { size, ..Self::new(tokenizer)? })
            };
            return read().with_context(|| format!("cannot use {}", folder.path.display()));
        }
        let json = folder.path.join("tokenizer.json");
        let (path, tokenizer) = if json.exists() {
            let parsed = coli_host::text::read(&json)?.parse().map_err(|error| anyhow!("{error}"));
            let broken = || format!("{} is not a tokenizer; fetch the file again", json.display());
            (json.clone(), parsed.with_context(broken)?)
        } else if let Some(ranks) = tiktoken::find(&folder.path) {
            (ranks.clone(), tiktoken::read(&ranks, folder)?)
        } else {
            bail!(
                "{} has no tokenizer.json or tiktoken.model; copy the publisher's there",
                folder.path.display()
            )
        };
        Self::new(tokenizer).with_context(|| format!("cannot use {}", path.display()))
    }

    fn new(tokenizer: Tokenizer) -> Result<Self> {
        let added = tokenizer.get_added_tokens_decoder();
        let plain = tokenizer.get_model().get_vocab_size() as u32;
        ensure!(plain > 0, "its vocabulary is empty; fetch the file again");
        let markers: HashMap<_, _> = added
            .iter()
            .filter(|(_, token)| is_markup(token))
            .map(|(&id, token)| (token.content.clone(), id))
            .collect();
        let stages = serde_json::json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]);
        let byte_level = stages.to_string().contains("\"ByteLevel\"");
        Ok(Self {
            spelling: if byte_level { Spelling::ByteLevel } else { Spelling::SentencePiece },
            size: added.keys().map(|id| id.saturating_add(1)).fold(plain, u32::max),
            marker_ids: markers.values().copied().collect(),
            marker_finder: finder(markers.keys())?,
            plain_role_finder: finder(&[])?,
            markers,
            tokenizer,
        })
    }

    /// Names the role markers that only a change of the text can keep users from spelling.
    pub fn set_plain_role_markers(&mut self, markers: &[String]) -> Result<()> {
        self.plain_role_finder = finder(markers)?;
        Ok(())
    }

    /// One more than the largest id.
    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn has_token(&self, id: u32) -> bool {
        self.tokenizer.id_to_token(id).is_some()
    }

    pub fn marker(&self, spelling: &str) -> Option<u32> {
        self.markers.get(spelling).copied()
    }

    pub fn is_marker(&self, id: u32) -> bool {
        self.marker_ids.contains(&id)
    }

    /// Whether a marker is pure control, never shown to a reader.
    pub fn is_hidden(&self, spelling: &str) -> bool {
        self.tokenizer.get_added_vocabulary().is_special_token(spelling)
    }

    /// Whether a text's first word carries a space that is no part of the text.
    pub fn prefixes_a_space(&self) -> bool {
        let mut ids = Vec::new();
        self.spelling == Spelling::SentencePiece
            && self.encode("a", Source::Raw, usize::MAX, &mut ids).is_ok()
            && self.decode(&ids).starts_with(' ')
    }

    /// The bytes of a token, which need not be whole characters; none for an unused id.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        if let Some(added) = self.tokenizer.get_added_vocabulary().simple_id_to_token(id) {
            return added.into_bytes();
        }
        let token = self.tokenizer.get_model().id_to_token(id).unwrap_or_default();
        match self.spelling {
            Spelling::ByteLevel => byte_alphabet::decode(&token).unwrap_or_else(|| token.into()),
            Spelling::SentencePiece => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => token.replace('▁', " ").into(),
                }
            }
        }
    }

    /// The text of `tokens`, with markers spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.bytes(token)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Makes `text` safe to put in a prompt: whatever it spells, it is encoded as text.
    pub fn quote(&self, text: &str) -> String {
        let mut text = Cow::from(text);
        if text.contains(BREAK) {
            text = text.replace(BREAK, &format!("{BREAK}{BREAK}")).into();
        }
        // No token tells a plain role marker from text, so a space goes before its last character.
        let roles = occurrences(&self.plain_role_finder, &text);
        let mut last_characters: Vec<_> = roles.map(|role| role.end - 1).collect();
        last_characters.sort_unstable();
        if !last_characters.is_empty() {
            text = insert(&text, ' ', last_characters.into_iter()).into();
        }
        let markers = occurrences(&self.marker_finder, &text);
        insert(&text, BREAK, markers.map(|marker| text.ceil_char_boundary(marker.start + 1)))
    }

    /// Cuts a format's own text at the markers that this vocabulary has.
    pub fn pieces<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let (mut pieces, mut done) = (Vec::new(), 0);
        for found in self.marker_finder.find_iter(text) {
            let spelling = &text[found.range()];
            pieces.push(Piece::Text(&text[done..found.start()]));
            pieces.extend(self.marker(spelling).map(|id| Piece::Marker { id, spelling }));
            done = found.end();
        }
        pieces.push(Piece::Text(&text[done..]));
        pieces.retain(|piece| *piece != Piece::Text(""));
        pieces
    }
}

/// Whether an added token is a marker. Others are words or runs of spaces, and so ordinary text.
/// Publishers do not flag every marker as special, but they all set theirs in brackets or bars.
fn is_markup(token: &AddedToken) -> bool {
    let text = token.content.trim();
    let is_sign = |character: char| !character.is_alphanumeric() && character != '_';
    let bracketed = text.starts_with(is_sign) && text.ends_with(is_sign);
    let is_named = text.contains(char::is_alphabetic) || text.starts_with("<|");
    !text.is_empty() && (token.special || (bracketed && is_named))
}

fn finder<'a>(spellings: impl IntoIterator<Item = &'a String>) -> Result<AhoCorasick> {
    Ok(AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?)
}

/// The longest match at each place in `text`, even where matches overlap.
fn occurrences(finder: &AhoCorasick, text: &str) -> impl Iterator<Item = aho_corasick::Span> {
    let from = |start: usize| Some(finder.find(Input::new(text).range(start..))?.span());
    std::iter::successors(from(0), move |last| from(last.start + 1))
}

/// `text` with `character` at each of the rising byte offsets `places`.
fn insert(text: &str, character: char, places: impl Iterator<Item = usize>) -> String {
    let (mut out, mut done) = (String::with_capacity(text.len()), 0);
    for place in places {
        out += &text[done..place];
        out.push(character);
        done = place;
    }
    out + &text[done..]
}
