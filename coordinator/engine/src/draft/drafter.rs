//! Drafts from a model's own draft layer (multi-token prediction).

use std::ops::Range;
use std::slice;

use anyhow::{Context, Result};
use coli_kernels::{Rows, vector};

use super::shortlist::shortlist;
use crate::stats::Phase;
use crate::{Engine, Entry, Logits, Output, Sequence};

/// States that may wait. Taking them in together reads the layer's weights once.
const MOST_WAITING: usize = 64;
/// So few waiting states go through the whole layer with the newest, which spares a step.
const FEW_WAITING: usize = 2;

/// One job's state in the draft layer. It starts at the first token that the job computes, so a
/// cached prefix costs it some context, which can lower acceptance and nothing else.
pub struct Drafter {
    /// Absent only after an error, which also ends the job.
    sequence: Option<Sequence>,
    /// The model's final states that the draft layer has not taken in, up to the latest.
    waiting: Rows,
    /// The position after the last of them.
    end: usize,
}

impl Drafter {
    pub fn new(engine: &Engine) -> Option<Self> {
        Some(Self {
            sequence: Some(engine.new_draft_sequence()?),
            waiting: Rows::default(),
            end: 0,
        })
    }

    /// Takes the states of the positions before `end`.
    pub fn follow(&mut self, states: Rows, end: usize) {
        self.waiting.append(states);
        self.end = end;
    }

    /// Whether the newest state is the one from which the last of `tokens` was sampled.
    pub fn is_ready(&self, tokens: &[u32]) -> bool {
        !self.waiting.is_empty() && self.end + 1 == tokens.len()
    }

    fn entry(&mut self, tokens: &[u32], logits: Logits) -> Result<Entry> {
        let sequence = self.sequence.take().context("the drafter has failed")?;
        Ok(Entry::new(sequence, tokens.to_vec(), logits))
    }

    /// The token after each waiting state, with which it goes in.
    fn waiting_tokens<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        &tokens[self.end + 1 - self.waiting.len()..=self.end]
    }

    /// Takes in all of the waiting states but the newest `kept`.
    fn take_in(&mut self, engine: &Engine, tokens: &[u32], kept: usize) -> Result<()> {
        let (tokens, newest) = (self.waiting_tokens(tokens), self.waiting.take_last(kept));
        let states = std::mem::replace(&mut self.waiting, newest);
        let entry = self.entry(&tokens[..states.len()], Logits::None)?;
        self.sequence = Some(engine.feed_drafter(entry, states)?);
        Ok(())
    }

    /// Keeps the waiting states few while no draft is asked for.
    pub fn keep_up(&mut self, engine: &Engine, tokens: &[u32]) -> Result<()> {
        if self.waiting.len() >= MOST_WAITING && self.end < tokens.len() {
            self.take_in(engine, tokens, 0)?;
        }
        Ok(())
    }

    /// The likeliest of the `candidates` to follow `tokens`, and the layer's own state there. A card
    /// has the head in one piece, and chooses from all tokens.
    fn guess(
        &mut self,
        engine: &Engine,
        tokens: &[u32],
        states: Rows,
        candidates: &[Range<usize>],
    ) -> Result<(u32, Rows)> {
        let model = &engine.blueprint.drafter().context("no drafter is loaded")?.transformer;
        let wanted = if model.has_head_on_card() { Logits::Last } else { Logits::None };
        let Output { sequence, logits, mut states } =
            engine.run_drafter(self.entry(tokens, wanted)?, states)?;
        self.sequence = Some(sequence);
        let state = states.take_last(1);
        let best = engine.timed(Phase::Head, || match wanted {
            Logits::None => {
                best(&model.partial_head(&engine.cpu, state.clone(), candidates), candidates)
            }
            _ => best(&[logits], slice::from_ref(&(0..engine.vocab()))),
        });
        Ok((best, state))
    }

    /// Guesses the next `depth` tokens, each from the layer's own state after the one before.
    pub fn propose(&mut self, engine: &Engine, tokens: &[u32], depth: usize) -> Result<Vec<u32>> {
        if self.waiting.len() > FEW_WAITING {
            self.take_in(engine, tokens, 1)?;
        }
        let candidates = shortlist(tokens, engine.vocab());
        let (tokens, states) = (self.waiting_tokens(tokens), std::mem::take(&mut self.waiting));
        let (mut token, mut state) = self.guess(engine, tokens, states, &candidates)?;
        // Rows made from guessed states are made again from the true ones.
        let (true_rows, mut draft) = (self.sequence.clone(), vec![token]);
        while draft.len() < depth {
            (token, state) = self.guess(engine, &[token], state, &candidates)?;
            draft.push(token);
        }
        self.sequence = true_rows;
        Ok(draft)
    }
}

/// The first id with the highest score, given the scores of each run of ids.
fn best(scores: &[Rows], runs: &[Range<usize>]) -> u32 {
    let highest = scores.iter().map(|run| vector::max(run.values())).fold(f32::MIN, f32::max);
    let mut all =
        scores.iter().zip(runs).flat_map(|(scores, ids)| ids.clone().zip(scores.values()));
    all.find(|&(_, &score)| score == highest).map_or(0, |(id, _)| id as u32)
}
