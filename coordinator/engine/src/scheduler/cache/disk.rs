//! The prefix cache's disk tier. A thread of its own does all reading and writing, in the order
//! asked, so that decoding goes on meanwhile.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::Result;

use super::file::{self, Unusable};
use super::folder;
use super::index::{Cached, Index};
use super::prefix::Prefix;
use crate::{Engine, Sequence};

const MAX_FILES: usize = 256;

/// Where prefixes are saved, and how many bytes one model's may take.
#[derive(Clone, Debug)]
pub struct Spill {
    pub state_dir: PathBuf,
    pub max_bytes: u64,
}

impl Spill {
    pub const DEFAULT_MAX_BYTES: u64 = 20_000_000_000;

    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self { state_dir: state_dir.into(), max_bytes: Self::DEFAULT_MAX_BYTES }
    }
}

/// What came of asking the disk for a state.
pub enum Loaded {
    State(Sequence),
    /// The file is missing, damaged or of a newer format, so it should be listed no longer.
    Gone(PathBuf),
    /// No file was needed, or it could not be read this time.
    Nothing,
}

pub struct DiskCache {
    folder: PathBuf,
    max_bytes: u64,
    /// The files, including those that are still to be written.
    pub index: Index<PathBuf>,
    pending_writes: Arc<AtomicUsize>,
    work: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
}

impl DiskCache {
    pub fn open(spill: &Spill, engine: &Engine) -> Result<Self> {
        let folder = folder::create(&spill.state_dir, engine.state_key())?;
        if let Err(error) = folder::delete_outdated(&spill.state_dir) {
            tracing::warn!("outdated prefixes stay on the disk: {error:#}");
        }
        let mut index = Index::new(MAX_FILES);
        for entry in folder::scan(&folder)? {
            folder::delete(paths(index.insert(entry)));
        }
        folder::delete(paths(index.evict(spill.max_bytes)));

        let (work, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new()
            .name("prefix-disk".into())
            .spawn(move || queue.into_iter().for_each(|work| work()))?;
        let (max_bytes, pending_writes) = (spill.max_bytes, Arc::default());
        Ok(Self { folder, max_bytes, index, pending_writes, work, thread })
    }

    /// Runs `work` on the disk's thread, after everything that was asked before.
    pub fn then(&self, work: impl FnOnce() + Send + 'static) {
        // If the thread has died, somebody may still be waiting for this.
        if let Err(mpsc::SendError(work)) = self.work.send(Box::new(work)) {
            work();
        }
    }

    pub fn pending_writes(&self) -> usize {
        self.pending_writes.load(Ordering::Relaxed)
    }

    /// Starts writing a state, and deleting the files that must make room for it. The file of an
    /// earlier state is added to, unless over half of it would then be pages and recurrent states
    /// that later ones supersede.
    pub fn save(&mut self, prefix: Prefix, sequence: Sequence) {
        let whole = file::size(&prefix, &sequence, 0);
        if whole > self.max_bytes {
            return;
        }
        let grown = self.index.predecessor(&prefix).and_then(|old| {
            let saved = old.prefix.tokens.len();
            let bytes = old.bytes + file::size(&prefix, &sequence, saved);
            (bytes <= self.max_bytes.min(2 * whole)).then(|| (old.state.clone(), saved, bytes))
        });
        let (path, saved, bytes) =
            grown.unwrap_or_else(|| (folder::new_path(&self.folder), 0, whole));
        let mut replaced = paths(self.index.insert(Cached { prefix, bytes, state: path.clone() }));
        replaced.retain(|old| *old != path);
        let evicted = paths(self.index.evict(self.max_bytes));
        self.then(|| folder::delete(evicted));
        let Some(entry) = self.index.newest().filter(|entry| entry.state == path) else {
            return self.then(|| folder::delete(replaced));
        };
        let (prefix, folder) = (entry.prefix.clone(), self.folder.clone());
        let pending = self.pending_writes.clone();
        pending.fetch_add(1, Ordering::Relaxed);
        self.then(move || {
            match folder::write(&folder, &path, &prefix, &sequence, saved) {
                Ok(()) => folder::delete(replaced),
                Err(error) => tracing::warn!(
                    "cannot save a prefix in {}: {error:#}; free some space or move --state-dir",
                    folder.display()
                ),
            }
            pending.fetch_sub(1, Ordering::Relaxed);
        });
    }

    /// Starts deleting a conversation's files.
    pub fn forget(&mut self, conversation: u128) {
        let files = paths(self.index.remove(|file| file.prefix.tags.conversation == conversation));
        self.then(|| folder::delete(files));
    }

    /// Waits until everything is written.
    pub fn close(self) {
        drop(self.work);
        // A panic of the thread has been printed.
        let _ = self.thread.join();
    }
}

/// Reads the state of `tokens` from a file whose own tokens begin with them.
pub fn load(path: &Path, tokens: &[u32], engine: &Engine) -> Loaded {
    match file::read(path, tokens.len(), engine) {
        Ok(mut sequence) => {
            let usable = sequence.can_truncate() || sequence.tokens().len() == tokens.len();
            if !usable || !sequence.tokens().starts_with(tokens) {
                // Another file has taken its name since it was listed.
                return Loaded::Gone(path.to_owned());
            }
            // The next start orders the files by this time, to find the least recently used.
            let file = File::options().append(true).open(path);
            let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
            sequence.truncate(tokens.len());
            Loaded::State(sequence)
        }
        Err(cause) => {
            folder::reject(path, &cause);
            match cause {
                Unusable::Unreadable(error) if error.kind() != ErrorKind::NotFound => {
                    Loaded::Nothing
                }
                _ => Loaded::Gone(path.to_owned()),
            }
        }
    }
}

fn paths(entries: Vec<Cached<PathBuf>>) -> Vec<PathBuf> {
    entries.into_iter().map(|entry| entry.state).collect()
}
