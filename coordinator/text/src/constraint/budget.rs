//! Ends a reply's reasoning when it has used its tokens.

use std::sync::Arc;

use anyhow::Result;

use crate::sampling::TokenMask;
use crate::syntax::Delimiters;
use crate::vocabulary::Vocabulary;

#[derive(Clone)]
pub(crate) struct ReasoningBudget {
    vocabulary: Arc<Vocabulary>,
    tokens_left: usize,
    /// The tokens that open reasoning. There are none if only the prompt can open it.
    open: Vec<u32>,
    /// The tokens that close it, and their text.
    close: Vec<u32>,
    close_text: &'static str,
    state: State,
    /// The reply so far.
    tokens: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Answering,
    Reasoning,
    /// The budget is spent, and this many of the closing tokens have been written.
    Closing(usize),
}

impl ReasoningBudget {
    /// `None` if the reply cannot reason at all.
    pub fn new(
        tokens: usize,
        reasoning: Delimiters,
        opened_by_prompt: bool,
        vocabulary: &Arc<Vocabulary>,
    ) -> Result<Option<Self>> {
        let mut open = vocabulary.encode_continuation(reasoning.open)?;
        if !open.first().is_some_and(|&id| vocabulary.is_marker(id)) {
            open.clear();
        }
        let close = vocabulary.encode_continuation(reasoning.close)?;
        if close.is_empty() || (open.is_empty() && !opened_by_prompt) {
            return Ok(None);
        }
        let mut budget = Self {
            vocabulary: vocabulary.clone(),
            tokens_left: tokens,
            open,
            close,
            close_text: reasoning.close,
            state: State::Answering,
            tokens: Vec::new(),
        };
        if opened_by_prompt {
            budget.state = budget.reasoning_or_closing();
        }
        Ok(Some(budget))
    }

    /// What is left of the `allowed` tokens while the reasoning is being closed.
    pub fn narrow(&self, allowed: &TokenMask) -> Option<TokenMask> {
        let State::Closing(written) = self.state else { return None };
        if allowed.allows(self.close[written]) {
            return Some(TokenMask::from_iter([self.close[written]]));
        }
        // A grammar takes whole characters only, so the one that was begun is finished first.
        let only_finishes = |&id: &u32| {
            allowed.allows(id) && self.vocabulary.bytes(id).iter().all(|byte| byte >> 6 == 0b10)
        };
        let finishing: TokenMask = (0..self.vocabulary.size()).filter(only_finishes).collect();
        (finishing != TokenMask::default()).then_some(finishing)
    }

    pub fn accept(&mut self, token: u32) {
        self.tokens.push(token);
        self.state = match self.state {
            State::Answering if !self.open.is_empty() && self.tokens.ends_with(&self.open) => {
                self.reasoning_or_closing()
            }
            State::Answering => State::Answering,
            State::Closing(written) if token == self.close[written] => {
                let done = written + 1 == self.close.len();
                if done { State::Answering } else { State::Closing(written + 1) }
            }
            _ if self.closed_by(token) => State::Answering,
            _ => {
                self.tokens_left = self.tokens_left.saturating_sub(1);
                self.reasoning_or_closing()
            }
        };
    }

    fn reasoning_or_closing(&self) -> State {
        if self.tokens_left == 0 { State::Closing(0) } else { State::Reasoning }
    }

    /// Whether the model has ended its reasoning by itself with `token`, the last one.
    fn closed_by(&self, token: u32) -> bool {
        if self.vocabulary.is_marker(self.close[0]) {
            return token == self.close[0];
        }
        let recent = &self.tokens[self.tokens.len().saturating_sub(self.close_text.len())..];
        self.vocabulary.decode(recent).contains(self.close_text)
    }
}
