//! The prefix cache: states in memory, backed by the state folder. No call here waits for the disk,
//! but for opening and closing.

mod disk;
pub(super) mod file;
mod folder;
mod index;
mod prefix;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::policy::FEW_TOKENS;
use super::status::CacheUse;
use crate::{Engine, Sequence};
use disk::DiskCache;
use index::{Cached, Index};
use prefix::{Prefix, is_ambiguous};

pub use disk::{Loaded, Spill};
pub use folder::forget;
pub use prefix::{Query, Reuse, Tags, hash_label, message_ends};

const MAX_IN_MEMORY: usize = 32;
/// With this many states waiting to be written, only those that leave memory are added.
const MAX_PENDING_WRITES: usize = 8;
/// Computing that is always worth a file, however few tokens it covered.
const PRECIOUS_WORK: Duration = Duration::from_secs(10);

/// The snapshot of a running job, which others may share as if it were cached.
pub struct RunningState<'a> {
    pub sequence: &'a Sequence,
    pub tags: &'a Tags,
}

pub struct Restored {
    /// The state of the longest prefix in memory.
    pub sequence: Option<Sequence>,
    /// Whether the job must wait for the disk, to read a longer prefix or to free memory.
    pub awaits_disk: bool,
}

pub struct PrefixCache {
    engine: Arc<Engine>,
    /// How this family's states can be reused.
    pub reuse: Reuse,
    memory: Index<Sequence>,
    disk: Option<DiskCache>,
    /// Whether evicted states may still hold their memory, because they wait to be written.
    spilling: bool,
}

impl PrefixCache {
    pub fn open(engine: &Arc<Engine>, spill: Option<&Spill>) -> Self {
        let disk = spill.filter(|spill| spill.max_bytes > 0).and_then(|spill| {
            let warn = |error: &anyhow::Error| {
                tracing::warn!("prefixes will not survive a restart: {error:#}; move --state-dir");
            };
            DiskCache::open(spill, engine).inspect_err(warn).ok()
        });
        let reuse = if engine.new_sequence().can_truncate() { Reuse::Cut } else { Reuse::Whole };
        let memory = Index::new(MAX_IN_MEMORY);
        Self { engine: engine.clone(), reuse, memory, disk, spilling: false }
    }

    /// How many of the query's tokens need no computing.
    pub fn supplies<'a>(
        &'a self,
        query: Query,
        running: impl Iterator<Item = RunningState<'a>>,
    ) -> usize {
        let on_disk = self.disk.as_ref().map_or(0, |disk| disk.index.supplies(query));
        self.in_memory(query, running).map_or(0, |(_, len)| len).max(on_disk)
    }

    /// Where the query leaves an earlier prompt, if states cannot be cut there.
    pub fn branch_point(&self, query: Query) -> Option<usize> {
        let indexed = || self.disk.as_ref().map_or(0, |disk| disk.index.branch_point(query));
        (self.reuse != Reuse::Cut).then(|| self.memory.branch_point(query).max(indexed()))
    }

    /// The state in memory that supplies most, and how many tokens that is.
    fn in_memory<'s, 'r: 's>(
        &'s self,
        query: Query,
        running: impl Iterator<Item = RunningState<'r>>,
    ) -> Option<(&'s Sequence, usize)> {
        let running = running.map(|RunningState { sequence, tags }| {
            (sequence, query.supplied_by(sequence.tokens(), tags, self.reuse))
        });
        let cached = self.memory.find(query).map(|(entry, len)| (&entry.state, len));
        running.chain(cached).filter(|&(_, len)| len > 0).max_by_key(|&(_, len)| len)
    }

    /// Finds a job's longest prefix, and shrinks the cache to `budget` bytes to make room for the
    /// job. If the job has to await the disk, `done` is called from another thread.
    pub fn restore<'r>(
        &mut self,
        query: Option<Query>,
        running: impl Iterator<Item = RunningState<'r>>,
        budget: u64,
        done: impl FnOnce(Loaded) + Send + 'static,
    ) -> Restored {
        let found = query.and_then(|query| self.in_memory(query, running));
        let in_memory = found.map_or(0, |(_, len)| len);
        let mut sequence = found.map(|(state, _)| state.clone());
        sequence.iter_mut().for_each(|sequence| sequence.truncate(in_memory));
        query.inspect(|&query| self.memory.touch(query));
        self.shrink(budget);

        let Some(disk) = &mut self.disk else { return Restored { sequence, awaits_disk: false } };
        query.inspect(|&query| disk.index.touch(query));
        let file = query.and_then(|query| disk.index.find(query)).filter(|(file, supplied)| {
            // A run with a longer context may have left it.
            let len = file.prefix.tokens.len();
            len <= self.engine.context() && worth_loading(len, supplied.saturating_sub(in_memory))
        });
        let awaits_disk = std::mem::take(&mut self.spilling) || file.is_some();
        if let Some((file, supplied)) = file {
            let (path, tokens) = (file.state.clone(), file.prefix.tokens[..supplied].to_vec());
            let engine = self.engine.clone();
            engine.make_room(file.bytes, engine.running_tokens.load(Ordering::Relaxed));
            disk.then(move || done(disk::load(&path, &tokens, &engine)));
        } else if awaits_disk {
            disk.then(|| done(Loaded::Nothing));
        }
        Restored { sequence, awaits_disk }
    }

    /// Stops listing a file that turned out to be unusable.
    pub fn unlist(&mut self, path: &Path) {
        if let Some(disk) = &mut self.disk {
            disk.index.remove(|file| file.state == path);
        }
    }

    /// Keeps a state in memory, until [`Self::shrink`] needs the room.
    pub fn keep(&mut self, state: Sequence, tags: &Tags) {
        if is_ambiguous(state.tokens()) {
            return;
        }
        let query = Query::all(state.tokens(), tags);
        if self.memory.supplies(query) == state.tokens().len() {
            return self.memory.touch(query);
        }
        let prefix = Prefix::new(state.tokens(), tags, self.reuse);
        self.memory.insert(Cached { prefix, bytes: state.bytes(), state });
    }

    /// Writes a state to disk if that is worth it, and says whether it was. `work` is the time
    /// spent on it since it was last saved; an `interim` state lies in the middle of a prompt.
    pub fn save(&mut self, state: &Sequence, tags: &Tags, work: Duration, interim: bool) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        if is_ambiguous(state.tokens()) {
            return false;
        }
        let len = state.tokens().len();
        let unsaved = len - disk.index.supplies(Query::all(state.tokens(), tags));
        let replaceable = interim && self.reuse == Reuse::Whole;
        let reuse = if replaceable { Reuse::Interim } else { self.reuse };
        let prefix = Prefix::new(state.tokens(), tags, reuse);
        let earlier = disk.index.predecessor(&prefix).filter(|_| reuse == Reuse::Cut);
        let to_write = len - earlier.map_or(0, |file| file.prefix.tokens.len());
        let worth =
            worth_saving(to_write, unsaved, work) && disk.pending_writes() < MAX_PENDING_WRITES;
        if worth {
            disk.save(prefix, state.clone());
        }
        worth
    }

    /// Moves states to disk until the rest fit in `budget` bytes.
    pub fn shrink(&mut self, budget: u64) {
        self.spill(budget, FEW_TOKENS);
    }

    /// Evicts states that take `bytes`, and calls `done` once that memory is free.
    pub fn free(&mut self, bytes: u64, done: impl FnOnce() + Send + 'static) {
        self.shrink(self.memory.bytes().saturating_sub(bytes));
        match &self.disk {
            Some(disk) => disk.then(done),
            None => done(),
        }
    }

    /// Evicts states, and saves each with at least `min_unsaved` tokens that are in no file.
    fn spill(&mut self, budget: u64, min_unsaved: usize) {
        let evicted = self.memory.evict(budget);
        let Some(disk) = &mut self.disk else { return };
        for Cached { prefix, state, .. } in evicted {
            let saved = disk.index.supplies(Query::all(&prefix.tokens, &prefix.tags));
            if prefix.tokens.len() - saved >= min_unsaved {
                disk.save(prefix, state);
            }
            self.spilling |= disk.pending_writes() > 0;
        }
    }

    /// Drops a conversation's prefixes, and calls `done` once its files are deleted.
    pub fn forget(&mut self, conversation: u128, done: impl FnOnce() + Send + 'static) {
        self.memory.remove(|entry| entry.prefix.tags.conversation == conversation);
        let Some(disk) = &mut self.disk else { return done() };
        disk.forget(conversation);
        disk.then(done);
    }

    /// Saves what memory holds, and waits until it is written.
    pub fn close(mut self) {
        self.spill(0, 1);
        self.disk.into_iter().for_each(DiskCache::close);
    }

    pub fn usage(&self) -> CacheUse {
        let disk = self.disk.as_ref().map(|disk| &disk.index);
        CacheUse {
            prefixes: self.memory.count(),
            bytes: self.memory.bytes(),
            disk_prefixes: disk.map_or(0, Index::count),
            disk_bytes: disk.map_or(0, Index::bytes),
        }
    }
}

/// Whether to write `len` tokens of a state, of which `unsaved` are in no file and took `work` to
/// compute. The share keeps a long conversation that cannot be appended to a file from being
/// rewritten for every short turn on a fast model.
fn worth_saving(len: usize, unsaved: usize, work: Duration) -> bool {
    unsaved > 0 && (work >= PRECIOUS_WORK || unsaved >= FEW_TOKENS.max(len / 8))
}

/// Whether to read a file of `len` tokens for `gain` tokens more than memory offers.
fn worth_loading(len: usize, gain: usize) -> bool {
    gain >= FEW_TOKENS.min(len / 2).max(len / 64).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_for_much_work_or_much_growth() {
        let quick = Duration::from_millis(100);
        assert!(worth_saving(2000, 2000, quick));
        assert!(!worth_saving(2000, 100, quick));
        assert!(worth_saving(2000, 3, Duration::from_secs(60)));
        assert!(!worth_saving(2000, 0, Duration::from_secs(60)));
        assert!(worth_loading(2000, 1999) && worth_loading(20, 19));
        assert!(!worth_loading(30_000, 60));
    }
}
