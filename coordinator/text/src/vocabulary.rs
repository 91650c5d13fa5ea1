//! Text to ids and back, keeping control markers apart from text that merely spells them.
//!
//! A *marker* is an added token such as `<|user|>`. Prompts are built as strings in which a
//! marker's spelling means the marker, so everything a user wrote first goes through
//! [`Vocabulary::quote`], which breaks such spellings with a noncharacter. Encoding finds the
//! markers, then removes the breaks, and only then cuts the text into tokens.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::{Model, OffsetType, PreTokenizer, Tokenizer};

use super::byte_alphabet;

/// Breaks a marker's spelling. Unicode reserves it for a program's internal use.
pub(super) const BREAK: char = '\u{FDD0}';

/// A stretch of a format's own text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Piece<'a> {
    Text(&'a str),
    Marker(u32, &'a str),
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
    marker_lengths: BTreeSet<usize>,
    marker_initials: [bool; 256],
}

impl Vocabulary {
    pub fn from_file(path: &Path) -> Result<Self> {
        let text = coli_host::json::read_text(path)?;
        let tokenizer = text.parse().map_err(|error| anyhow!("{error}")).with_context(|| {
            format!("{} is not a tokenizer; fetch the file again", path.display())
        })?;
        Self::new(tokenizer).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn new(tokenizer: Tokenizer) -> Result<Self> {
        let added = tokenizer.get_added_tokens_decoder();
        let plain = tokenizer.get_model().get_vocab_size() as u32;
        ensure!(plain > 0, "its vocabulary is empty; fetch the file again");
        // Runs of spaces are added tokens in some vocabularies, and are ordinary text.
        let markers: HashMap<_, _> = added
            .iter()
            .filter(|(_, token)| !token.content.trim().is_empty())
            .map(|(&id, token)| (token.content.clone(), id))
            .collect();
        let mut marker_initials = [false; 256];
        for marker in markers.keys() {
            marker_initials[usize::from(marker.as_bytes()[0])] = true;
        }
        let stages = serde_json::json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]);
        let byte_level = stages.to_string().contains("\"ByteLevel\"");
        Ok(Self {
            spelling: if byte_level { Spelling::ByteLevel } else { Spelling::SentencePiece },
            size: added.keys().map(|id| id.saturating_add(1)).fold(plain, u32::max),
            marker_ids: markers.values().copied().collect(),
            marker_lengths: markers.keys().map(String::len).collect(),
            marker_initials,
            markers,
            tokenizer,
        })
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
        self.spelling == Spelling::SentencePiece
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

    /// The longest marker that `text` begins with.
    fn marker_at<'a>(&self, text: &'a str) -> Option<(u32, &'a str)> {
        if !self.marker_initials[usize::from(*text.as_bytes().first()?)] {
            return None;
        }
        let mut heads = self.marker_lengths.iter().rev().filter_map(|&length| text.get(..length));
        heads.find_map(|head| Some((self.marker(head)?, head)))
    }

    /// Makes `text` safe to put in a prompt: whatever it spells, it is encoded as text.
    pub fn quote(&self, text: &str) -> String {
        let mut quoted = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            quoted.push(character);
            if self.marker_at(&text[at..]).is_some() {
                quoted.push(BREAK);
            }
        }
        quoted
    }

    /// Cuts a format's own text at the markers that this vocabulary has.
    pub fn pieces<'a>(&self, mut text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        while let Some((at, (id, spelling))) =
            text.char_indices().find_map(|(at, _)| Some((at, self.marker_at(&text[at..])?)))
        {
            pieces.extend([Piece::Text(&text[..at]), Piece::Marker(id, spelling)]);
            text = &text[at + spelling.len()..];
        }
        pieces.push(Piece::Text(text));
        pieces.retain(|piece| *piece != Piece::Text(""));
        pieces
    }

    /// Encodes a prompt whose users' text is quoted. Adds nothing.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let encode = || {
            let added = tokenizer.get_added_vocabulary();
            let mut text = added.extract_and_normalize(tokenizer.get_normalizer(), prompt);
            if prompt.contains(BREAK) {
                text.normalize(|stretch| {
                    stretch.filter(|character| character != BREAK);
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut text)?;
            }
            text.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
            text.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(|error| anyhow!("cannot tokenize the text: {error}"))?.get_ids().into())
    }

    /// Encodes a raw prompt: markers count, and a tokenizer that wants a BOS gets it.
    pub fn encode_raw(&self, prompt: &str) -> Result<Vec<u32>> {
        let ids = self.encode_prompt(prompt)?;
        let tokens = ids.into_iter().map(|id| tokenizers::Token::new(id, String::new(), (0, 0)));
        let mut encoding = tokenizers::Encoding::from_tokens(tokens.collect(), 0);
        // Not the tokenizer's own `post_process`, which would also truncate and pad.
        if let Some(processor) = self.tokenizer.get_post_processor() {
            encoding = tokenizers::PostProcessor::process(processor, encoding, None, true)
                .map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        }
        Ok(encoding.get_ids().into())
    }
}
