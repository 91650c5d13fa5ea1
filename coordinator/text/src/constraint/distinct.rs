//! Enforces `uniqueItems`, which no grammar can state.
//!
//! A token is ruled out if it completes a repetition, or if the grammar leaves only repetitions
//! after it. The reply therefore comes to no dead end when a short list of values is used up.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::scan::{Scan, Summary};
use crate::grammar::Landmarks;

/// What most often gets a member away from the earlier ones, or to its end.
const LIKELY_BYTES: &[u8] = b"]}a\"1,";
/// The most tokens that are tried for one mask. A way on is taken for granted after that.
const MAX_TRIES: usize = 50_000;
const MAX_WAY: usize = 300;
/// Trailing zeros never change a number.
const MAX_NUMBER_LENGTH: usize = 24;

/// Follows one reply.
#[derive(Clone)]
pub(super) struct Distinct {
    landmarks: Arc<Landmarks>,
    tokens: TokEnv,
    /// The tokens that can end a member.
    ending_tokens: Arc<[u32]>,
    /// The end of the reply, as far as it is outside JSON.
    tail: Vec<u8>,
    /// The heading that came last.
    heading: Option<usize>,
    scan: Option<Scan>,
    /// Whether the value is no container unless a bracket comes next.
    needs_bracket: bool,
}

impl Distinct {
    /// `None` if nothing in the reply has to be distinct.
    pub fn new(landmarks: Landmarks, tokens: &TokEnv) -> Option<Self> {
        landmarks.values.first()?;
        let trie = tokens.tok_trie();
        let can_end = |&id: &u32| trie.token(id).iter().any(|byte| b"\",:]}".contains(byte));
        let mut distinct = Self {
            ending_tokens: (0..trie.vocab_size() as u32).filter(can_end).collect(),
            landmarks: landmarks.into(),
            tokens: tokens.clone(),
            tail: Vec::new(),
            heading: None,
            scan: None,
            needs_bracket: false,
        };
        distinct.enter(distinct.landmarks.first_heading);
        Some(distinct)
    }

    pub fn accept(&mut self, token: u32) {
        let tokens = self.tokens.clone();
        let bytes = tokens.tok_trie().token(token);
        let spelling = bytes.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]);
        if let Some(scan) = self.scan.as_mut().filter(|scan| scan.has_begun()) {
            if spelling.is_none() || Some(token) == self.landmarks.quote {
                feed(scan, token, bytes, self.landmarks.quote);
                self.scan.take_if(|scan| scan.is_over);
                return self.tail.clear();
            }
            self.scan = None;
        }
        for &byte in spelling.unwrap_or(bytes) {
            if let Some(scan) = &mut self.scan {
                scan.push(byte);
                if scan.has_begun() {
                    continue;
                } else if scan.is_over || self.needs_bracket {
                    self.scan = None;
                }
            }
            self.tail.push(byte);
            let mut headings = self.landmarks.headings.iter();
            match headings
                .rposition(|(text, _)| !text.is_empty() && self.tail.ends_with(text.as_bytes()))
            {
                Some(at) => self.enter(Some(self.landmarks.headings[at].1)),
                None => self.begin_value(false),
            }
        }
    }

    fn enter(&mut self, heading: Option<usize>) {
        (self.heading, self.scan) = (heading, None);
        self.begin_value(true);
    }

    /// Begins a scan if a value starts here, which is `at_heading` or later.
    fn begin_value(&mut self, at_heading: bool) {
        let here = self.landmarks.values.iter().filter(|value| {
            Some(value.heading) == self.heading
                && value.lead.is_empty() == at_heading
                && self.tail.ends_with(value.lead.as_bytes())
        });
        let roots: Vec<_> = here.map(|value| value.schema.clone()).collect();
        if !roots.is_empty() {
            (self.scan, self.needs_bracket) = (Some(Scan::new(roots.into())), !at_heading);
        }
    }

    /// Takes the tokens out of `allowed` that can only lead to a repetition.
    pub fn narrow(&self, allowed: &mut SimpleVob, matcher: &mut Matcher) -> Result<()> {
        let Some(scan) = self.scan.as_ref().filter(|scan| scan.is_watching()) else {
            return Ok(());
        };
        let (trie, quote) = (self.tokens.tok_trie(), self.landmarks.quote);
        let mut suspects = self.ending_tokens.to_vec();
        if !scan.is_safe() {
            let stays_close = |byte: u8| {
                let mut after = scan.clone();
                !(feed(&mut after, u32::MAX, &[byte], quote) && after.is_safe())
            };
            let is_close: Vec<_> = (0..=u8::MAX).map(stays_close).collect();
            let sequels = scan.sequels();
            let is_familiar = |bytes: &[u8]| {
                let next = sequels.partition_point(|&sequel| sequel < bytes);
                sequels.get(next).is_some_and(|sequel| sequel.starts_with(bytes))
            };
            // A string may take nearly any token, but few of them spell an earlier member further.
            let may_stay_close = |&id: &u32| {
                let bytes = trie.token(id);
                bytes.first().is_some_and(|&byte| is_close[usize::from(byte)])
                    && (!scan.in_string() || bytes.contains(&b'\\') || is_familiar(bytes))
            };
            suspects.extend((0..trie.vocab_size() as u32).filter(may_stay_close));
        }
        let known = HashMap::new();
        let mut search = Search { trie, quote, matcher, way: Vec::new(), tries: 0, known };
        for token in suspects.into_iter().chain(quote) {
            let Some(after) = allowed.is_allowed(token).then(|| search.after(scan, token)) else {
                continue;
            };
            let goes_on = match after {
                None => false,
                Some(after) if after.is_safe() => true,
                Some(after) => {
                    search.way = vec![token];
                    search.finds_a_way(&after)?
                }
            };
            allowed.set(token as usize, goes_on);
        }
        Ok(())
    }
}

/// Takes a token, and returns false if it completes a repetition. Strings that stand between two
/// `quote` tokens are given to the scan as JSON's.
fn feed(scan: &mut Scan, token: u32, bytes: &[u8], quote: Option<u32>) -> bool {
    if Some(token) == quote {
        return scan.push(b'"');
    }
    bytes.iter().all(|&byte| {
        let needs_escape = quote.is_some() && scan.in_string() && b"\"\\".contains(&byte);
        (!needs_escape || scan.push(b'\\')) && scan.push(byte)
    })
}

/// Looks for bytes that the grammar allows and that make each open member a new one.
struct Search<'a> {
    trie: &'a TokTrie,
    quote: Option<u32>,
    matcher: &'a mut Matcher,
    /// The tokens that lead from the reply so far to the state being looked at.
    way: Vec<u32>,
    tries: usize,
    /// Whether there is a way on from each state. Tokens of several lengths lead to the same ones.
    known: HashMap<Summary, bool>,
}

impl Search<'_> {
    /// `None` if `token` completes a repetition.
    fn after(&self, scan: &Scan, token: u32) -> Option<Scan> {
        let (mut after, bytes) = (scan.clone(), self.trie.token(token));
        if bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) && Some(token) != self.quote {
            return Some(Scan::new(Arc::default()));
        }
        feed(&mut after, token, bytes, self.quote).then_some(after)
    }

    fn finds_a_way(&mut self, scan: &Scan) -> Result<bool> {
        if scan.is_safe() {
            return Ok(true);
        }
        let summary = scan.summary();
        if let Some(&goes_on) = self.known.get(&summary) {
            return Ok(goes_on);
        }
        let gives_up = self.tries > MAX_TRIES || self.way.len() > MAX_WAY;
        let goes_on = gives_up || self.some_byte_leads_on(scan)?;
        self.known.insert(summary, goes_on);
        Ok(goes_on)
    }

    fn some_byte_leads_on(&mut self, scan: &Scan) -> Result<bool> {
        let mut bytes = LIKELY_BYTES.to_vec();
        bytes.extend(scan.familiar_byte().filter(|byte| !LIKELY_BYTES.contains(byte)));
        let first = bytes.clone();
        bytes.extend((0..TokTrie::SPECIAL_TOKEN_MARKER).filter(|byte| !first.contains(byte)));
        bytes.retain(|byte| match byte {
            b'0' => scan.number_length() < MAX_NUMBER_LENGTH,
            _ => scan.in_string() || !byte.is_ascii_whitespace(),
        });
        let trie = self.trie;
        for token in
            self.quote.into_iter().chain(bytes.iter().filter_map(|&byte| trie.token_id(&[byte])))
        {
            self.tries += 1;
            self.way.push(token);
            if self.matcher.validate_tokens(&self.way)? == self.way.len()
                && let Some(after) = self.after(scan, token)
                && self.finds_a_way(&after)?
            {
                return Ok(true);
            }
            self.way.pop();
        }
        Ok(false)
    }
}
