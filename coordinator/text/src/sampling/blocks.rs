//! The vocabulary in blocks, so that several threads can share each pass over it. The blocks are
//! the same for any number of threads, and so is every result.

use std::sync::{Mutex, PoisonError};

use super::Scored;

/// A multiple of a mask's word.
pub(super) const BLOCK: usize = 2048;

/// Calls a task with each index below a count, on any threads, and returns when all are done.
pub type Spread = Box<dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Send>;

/// Its vectors are kept from token to token, so that a token allocates nothing.
#[derive(Default)]
pub(super) struct Block {
    pub first_token: usize,
    /// The logits after the mask, penalties and biases.
    pub scores: Vec<f32>,
    pub is_damaged: bool,
    pub best: f32,
    pub total_weight: f64,
    pub candidates: Vec<Scored>,
}

impl Block {
    /// Its part of a row of logits.
    pub fn part<'a>(&self, logits: &'a [f32]) -> &'a [f32] {
        &logits[self.first_token..logits.len().min(self.first_token + BLOCK)]
    }
}

pub(super) struct Blocks {
    blocks: Vec<Mutex<Block>>,
    pub spread: Spread,
}

impl Default for Blocks {
    fn default() -> Self {
        Self { blocks: Vec::new(), spread: Box::new(|count, task| (0..count).for_each(task)) }
    }
}

fn exclusive(block: &mut Mutex<Block>) -> &mut Block {
    block.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl Blocks {
    pub fn cover(&mut self, vocab: usize) {
        self.blocks.resize_with(vocab.div_ceil(BLOCK), Mutex::default);
        self.iter().enumerate().for_each(|(index, block)| block.first_token = index * BLOCK);
    }

    pub fn update(&mut self, task: impl Fn(&mut Block) + Sync) {
        let blocks = &self.blocks;
        (self.spread)(blocks.len(), &|index| {
            task(&mut blocks[index].lock().unwrap_or_else(PoisonError::into_inner));
        });
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Block> {
        self.blocks.iter_mut().map(exclusive)
    }

    pub fn score(&mut self, token: u32) -> Option<&mut f32> {
        let block = exclusive(self.blocks.get_mut(token as usize / BLOCK)?);
        block.scores.get_mut(token as usize % BLOCK)
    }

    pub fn best(&mut self) -> f32 {
        self.iter().fold(f32::NEG_INFINITY, |best, block| best.max(block.best))
    }

    /// Replaces `all` by every block's candidates.
    pub fn gather(&mut self, all: &mut Vec<Scored>) {
        all.clear();
        self.iter().for_each(|block| all.extend_from_slice(&block.candidates));
    }
}
