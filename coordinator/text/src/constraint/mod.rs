//! Token masks that hold a reply to a grammar and to a reasoning budget.

mod budget;
mod distinct;
mod gbnf;
mod reply_grammar;
mod scan;
mod size;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::grammar::Source;
use crate::sampling::TokenMask;
use crate::vocabulary::Vocabulary;
use distinct::Distinct;

pub(crate) use budget::ReasoningBudget;
pub(crate) use reply_grammar::{for_chat, for_completion};

/// llguidance compiles by recursion, as deep as a grammar's rules are chained. The limits on
/// schemas and grammars keep that within this stack, of which only the used pages take memory.
const COMPILER_STACK: usize = 256 << 20;

/// Indexes the vocabulary for grammars. That is slow, so it is done once, when first needed.
pub(crate) fn index(vocabulary: &Vocabulary, stop_ids: &[u32]) -> Result<ParserFactory> {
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
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // Any optional property may come next, and the defaults give up at a few hundred of them.
    limits.max_items_in_row = 40_000;
    limits.step_max_items = 1_000_000;
    Ok(factory)
}

#[derive(Clone)]
pub(crate) struct CompiledGrammar {
    matcher: Matcher,
    /// An estimate of its memory, which its clones share.
    bytes: usize,
    distinct: Option<Distinct>,
    /// Whether the client asked for no guarantee, so that it may be dropped if it fails midway.
    pub is_optional: bool,
}

impl CompiledGrammar {
    fn mask(&mut self) -> Result<TokenMask> {
        let mut allowed = self.matcher.compute_mask_or_eos()?;
        if let Some(distinct) = &self.distinct {
            distinct.narrow(&mut allowed, &mut self.matcher)?;
            ensure!(!allowed.is_zero(), "uniqueItems leaves no value for an item");
        }
        Ok(TokenMask::from_words(allowed.as_slice().to_vec()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.distinct.iter_mut().for_each(|distinct| distinct.accept(token));
        self.matcher.consume_token(token)
    }
}

/// Writes a grammar and compiles it. What fails even at the first token fails here, where the
/// request can still be refused.
pub(crate) fn compile(
    factory: &ParserFactory,
    write: impl FnOnce() -> Result<Source> + Send,
) -> Result<CompiledGrammar> {
    let compile = || {
        let Source { grammar, landmarks } = write()?;
        let parser = factory.create_parser(grammar);
        let bytes = parser.as_ref().map_or(0, |tokens| size::estimate(&tokens.parser));
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask_or_eos().map_err(|error| {
            let cause = cause(&error);
            anyhow!("the format cannot be enforced: {cause}; mend or simplify that part of it")
        })?;
        let distinct = Distinct::new(landmarks, factory.tok_env());
        Ok(CompiledGrammar { matcher, bytes, distinct, is_optional: false })
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(COMPILER_STACK);
        let compiled = thread.spawn_scoped(scope, compile)?.join();
        compiled.ok().context("the format cannot be enforced; simplify it")?
    })
}

/// Follows one reply. Once its grammar is complete, only stop tokens are allowed.
#[derive(Clone)]
pub struct Constraint {
    pub(crate) grammar: Option<CompiledGrammar>,
    pub(crate) budget: Option<ReasoningBudget>,
    pub(crate) valid_tokens: Arc<TokenMask>,
    pub(crate) stop_ids: Arc<[u32]>,
}

impl Constraint {
    /// An estimate of the memory that this and all its clones hold.
    pub fn shared_bytes(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| grammar.bytes)
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<TokenMask> {
        let allowed = self.with_grammar(CompiledGrammar::mask)?;
        let allowed = allowed.unwrap_or_else(|| TokenMask::clone(&self.valid_tokens));
        Ok(self.budget.as_ref().and_then(|budget| budget.narrow(&allowed)).unwrap_or(allowed))
    }

    /// Moves past a token that the last mask allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if self.stop_ids.contains(&token) {
            return Ok(());
        }
        if let Some(budget) = &mut self.budget {
            budget.accept(token);
        }
        self.with_grammar(|grammar| grammar.accept(token)).map(drop)
    }

    /// `None` if there is no grammar, or if an optional one has just failed and is gone.
    fn with_grammar<T>(
        &mut self,
        act: impl FnOnce(&mut CompiledGrammar) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.grammar.as_mut().map(act).transpose() {
            Err(_) if self.grammar.take_if(|grammar| grammar.is_optional).is_some() => Ok(None),
            outcome => outcome.map_err(|error| Unenforceable(cause(&error)).into()),
        }
    }
}

/// A format that compiled has come to a dead end, or grown too costly, in the middle of a reply.
#[derive(Debug)]
pub struct Unenforceable(String);

impl fmt::Display for Unenforceable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "cannot hold the reply to its format ({}); simplify it, and leave out values that the \
             model's tokens or its syntax for calls cannot spell",
            self.0
        )
    }
}

impl std::error::Error for Unenforceable {}

/// One line of llguidance's error. The others quote a grammar that the client may never have seen.
fn cause(error: &anyhow::Error) -> String {
    let text = error.to_string();
    let line = text.lines().find_map(|line| line.strip_prefix("error: ")).or(text.lines().next());
    let line = line.unwrap_or_default();
    line.rsplit_once("JSON schema: ").map_or(line, |(_, cause)| cause).chars().take(300).collect()
}
