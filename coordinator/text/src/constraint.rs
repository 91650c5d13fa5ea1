//! Token masks that hold a reply to a grammar.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::vocabulary::Vocabulary;
use crate::sampling::TokenMask;

/// Indexes the vocabulary for grammars. That is slow, so it is done once, when first needed.
pub(super) fn index(vocabulary: &Vocabulary, stop_ids: &[u32]) -> Result<ParserFactory> {
    ensure!(!stop_ids.is_empty(), "the model has no stop token, so a format cannot be enforced");
    let words: Vec<_> = (0..vocabulary.size())
        .map(|id| {
            let mut bytes = vocabulary.bytes(id);
            if vocabulary.is_marker(id) || stop_ids.contains(&id) {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            bytes
        })
        .collect();
    let trie = TokTrie::from(&TokRxInfo::new(vocabulary.size(), stop_ids[0]), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(stop_ids)));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// Follows one reply through its grammar. Once the reply is complete, only stop tokens are allowed.
pub struct Constraint {
    matcher: Matcher,
    stop_ids: Arc<[u32]>,
}

impl Constraint {
    pub(super) fn new(factory: &ParserFactory, lark: String, stop_ids: Arc<[u32]>) -> Result<Self> {
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        if let Some(error) = matcher.get_error() {
            // The later lines quote the generated grammar, which the client never saw.
            let cause = error.lines().next().unwrap_or_default();
            let cause = cause.rsplit_once("JSON schema: ").map_or(cause, |(_, cause)| cause);
            bail!("the schema cannot be enforced: {cause}; simplify that part of it");
        }
        Ok(Self { matcher, stop_ids })
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<TokenMask> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(gave_up)?;
        Ok(TokenMask::from_words(allowed.as_slice().to_vec()))
    }

    /// Moves past a token that the last mask allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if self.stop_ids.contains(&token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(gave_up)
    }
}

fn gave_up(error: anyhow::Error) -> anyhow::Error {
    let error = error.to_string();
    anyhow!("cannot hold the reply to its format: {}", error.lines().next().unwrap_or_default())
}
