//! Drafts from a model's own draft layer (multi-token prediction).

use anyhow::Result;
use coli_kernels::{Rows, vector};

use crate::{Engine, Entry, Logits, Output, Sequence};

/// States that may wait. Taking them in together reads the layer's weights once.
const MOST_WAITING: usize = 64;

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

    fn run(
        &mut self,
        engine: &Engine,
        tokens: &[u32],
        states: Rows,
        logits: Logits,
    ) -> Result<(Rows, Rows)> {
        let sequence =
            self.sequence.take().ok_or_else(|| anyhow::anyhow!("the drafter has failed"))?;
        let Output { sequence, logits, states } =
            engine.run_drafter(Entry::new(sequence, tokens.to_vec(), logits), states)?;
        self.sequence = Some(sequence);
        Ok((logits, states))
    }

    /// Each state goes in with the token after it.
    fn take_in(&mut self, engine: &Engine, tokens: &[u32], logits: Logits) -> Result<(Rows, Rows)> {
        let states = std::mem::take(&mut self.waiting);
        self.run(engine, &tokens[self.end + 1 - states.len()..=self.end], states, logits)
    }

    /// Keeps the waiting states few while no draft is asked for.
    pub fn keep_up(&mut self, engine: &Engine, tokens: &[u32]) -> Result<()> {
        if self.waiting.len() >= MOST_WAITING && self.end < tokens.len() {
            self.take_in(engine, tokens, Logits::None)?;
        }
        Ok(())
    }

    /// Guesses the next `depth` tokens, each from the layer's own state after the one before.
    pub fn propose(&mut self, engine: &Engine, tokens: &[u32], depth: usize) -> Result<Vec<u32>> {
        let (mut logits, mut states) = self.take_in(engine, tokens, Logits::Last)?;
        // Rows made from guessed states are made again from the true ones.
        let true_rows = (depth > 1).then(|| self.sequence.clone());
        let mut draft = Vec::new();
        loop {
            draft
                .extend(vector::top_indices(logits.values(), 1).first().map(|&token| token as u32));
            if draft.len() >= depth {
                break;
            }
            (logits, states) =
                self.run(engine, &draft[draft.len() - 1..], states.take_last(1), Logits::Last)?;
        }
        if let Some(sequence) = true_rows {
            self.sequence = sequence;
        }
        Ok(draft)
    }
}
