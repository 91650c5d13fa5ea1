//! The prefix cache: states in memory, backed by the state folder.

use std::time::Duration;

use super::index::{Index, Prefix, Reuse};
use super::policy::{self, FEW_TOKENS};
use super::spill::{Shelf, Spill};
use super::status::CacheUse;
use crate::{Engine, Sequence};

const MAX_IN_MEMORY: usize = 32;

pub struct Cache<'e> {
    engine: &'e Engine,
    /// How this family's states can be reused.
    pub reuse: Reuse,
    memory: Index<Sequence>,
    shelf: Option<Shelf>,
}

impl<'e> Cache<'e> {
    pub fn open(engine: &'e Engine, spill: Option<&Spill>) -> Self {
        let shelf = spill.filter(|spill| spill.max_bytes > 0).and_then(|spill| {
            let warn = |error: &anyhow::Error| {
                tracing::warn!("prefixes will not survive a restart: {error:#}; move --state-dir");
            };
            Shelf::open(spill, engine).inspect_err(warn).ok()
        });
        let reuse = if engine.new_sequence().can_truncate() { Reuse::Cut } else { Reuse::Whole };
        Self { engine, reuse, memory: Index::new(MAX_IN_MEMORY), shelf }
    }

    /// How many tokens of `wanted` need no computing, given the states of `running` jobs too.
    pub fn supplies(&self, wanted: &[u32], running: &[&Sequence]) -> usize {
        let on_disk = self.shelf.as_ref().map_or(0, |shelf| shelf.index.supplies(wanted));
        self.resident(wanted, running).map_or(0, |(_, len)| len).max(on_disk)
    }

    fn resident<'a>(
        &'a self,
        wanted: &[u32],
        running: &[&'a Sequence],
    ) -> Option<(&'a Sequence, usize)> {
        let live =
            running.iter().map(|&state| (state, self.reuse.supplies(state.tokens(), wanted)));
        let cached = self.memory.find(wanted).map(|(prefix, len)| (&prefix.state, len));
        live.chain(cached).filter(|&(_, len)| len > 0).max_by_key(|&(_, len)| len)
    }

    /// The state of the longest known prefix of `wanted`. The cache shrinks to `budget` bytes.
    pub fn restore(&mut self, wanted: &[u32], running: &[&Sequence], budget: u64) -> Sequence {
        let resident = self.resident(wanted, running).map(|(state, len)| (state.clone(), len));
        let (mut sequence, len) = resident.unwrap_or_else(|| (self.engine.new_sequence(), 0));
        self.memory.touch(wanted);
        self.shrink(budget);
        if let Some(shelf) = &mut self.shelf {
            let better = shelf.index.find(wanted).is_some_and(|(prefix, supplied)| {
                // A run with a longer context may have left it.
                prefix.tokens.len() <= self.engine.context()
                    && policy::worth_loading(prefix.tokens.len(), supplied.saturating_sub(len))
            });
            if better && let Some(loaded) = shelf.load(wanted, self.engine) {
                sequence = loaded;
            }
            shelf.index.touch(wanted);
        }
        let len = self.reuse.supplies(sequence.tokens(), wanted);
        if len < sequence.tokens().len() {
            sequence.truncate(len);
        }
        sequence
    }

    /// Keeps a state in memory, until [`Self::shrink`] needs the room.
    pub fn keep(&mut self, state: Sequence) {
        let tokens = state.tokens().to_vec();
        if self.memory.supplies(&tokens) == tokens.len() {
            return self.memory.touch(&tokens);
        }
        self.memory.insert(Prefix { tokens, reuse: self.reuse, bytes: state.bytes(), state });
    }

    /// Writes a state to disk if that is worth it, and says whether it was. `work` is the time
    /// spent on it since it was last saved; an `interim` state lies in the middle of a prompt.
    pub fn save(&mut self, state: &Sequence, work: Duration, interim: bool) -> bool {
        let Some(shelf) = &mut self.shelf else { return false };
        let len = state.tokens().len();
        let worth = policy::worth_saving(len, len - shelf.index.supplies(state.tokens()), work);
        if worth {
            let replaceable = interim && self.reuse == Reuse::Whole;
            shelf.save(state, if replaceable { Reuse::Interim } else { self.reuse });
        }
        worth
    }

    /// Moves states to disk until the rest fit in `budget` bytes.
    pub fn shrink(&mut self, budget: u64) {
        let evicted = self.memory.evict(budget);
        self.spill(evicted, FEW_TOKENS);
    }

    /// Saves each state with at least `min_unsaved` tokens that are in no file.
    fn spill(&mut self, states: Vec<Prefix<Sequence>>, min_unsaved: usize) {
        let Some(shelf) = &mut self.shelf else { return };
        for Prefix { tokens, state, reuse, .. } in states {
            if tokens.len() - shelf.index.supplies(&tokens) >= min_unsaved {
                shelf.save(&state, reuse);
                // Its memory is free only once it is written.
                shelf.flush();
            }
        }
    }

    /// Saves what memory holds, and waits for the writer.
    pub fn close(mut self) {
        let all = self.memory.evict(0);
        self.spill(all, 1);
        self.shelf.inspect(Shelf::flush);
    }

    pub fn usage(&self) -> CacheUse {
        let disk = self.shelf.as_ref().map(|shelf| &shelf.index);
        CacheUse {
            prefixes: self.memory.prefixes().len(),
            bytes: self.memory.bytes(),
            disk_prefixes: disk.map_or(0, |index| index.prefixes().len()),
            disk_bytes: disk.map_or(0, Index::bytes),
        }
    }
}
