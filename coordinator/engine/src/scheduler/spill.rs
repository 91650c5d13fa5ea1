//! Prefixes in the state folder. A thread of its own writes them, so that decoding goes on.

use std::fs::{self, DirBuilder, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_128;

use super::file;
use super::index::{Index, Prefix, Reuse};
use crate::{Engine, Sequence};

const EXTENSION: &str = "prefix";
const PARTIAL_EXTENSION: &str = "partial";
const MAX_FILES: usize = 256;
/// Orders that the writer may be behind before the scheduler waits for it.
const BACKLOG: usize = 8;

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

enum Order {
    /// Deletes `evicted`, writes the state, and only then deletes what it `replaced`.
    Save { sequence: Sequence, reuse: Reuse, evicted: Vec<PathBuf>, replaced: Vec<PathBuf> },
    /// Dropped once every earlier order is done.
    Barrier(mpsc::Sender<()>),
}

pub struct Shelf {
    folder: PathBuf,
    max_bytes: u64,
    pub index: Index<PathBuf>,
    orders: SyncSender<Order>,
}

impl Shelf {
    pub fn open(spill: &Spill, engine: &Engine) -> Result<Self> {
        let folder = spill.state_dir.join("prefixes").join(engine.state_key());
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let mut index = (builder.recursive(true).create(&folder))
            .and_then(|()| scan(&folder))
            .with_context(|| format!("cannot use {}", folder.display()))?;
        delete(paths(index.evict(spill.max_bytes)));

        let (orders, inbox) = mpsc::sync_channel(BACKLOG);
        let target = folder.clone();
        std::thread::Builder::new()
            .name("prefix-writer".into())
            .spawn(move || inbox.into_iter().for_each(|order| obey(&target, order)))?;
        Ok(Self { folder, max_bytes: spill.max_bytes, index, orders })
    }

    /// Starts writing a state. The index lists it at once.
    pub fn save(&mut self, sequence: &Sequence, reuse: Reuse) {
        let tokens = sequence.tokens().to_vec();
        // The header and the state each list the tokens.
        let bytes = sequence.bytes() + 2 * size_of_val(&tokens[..]) as u64;
        if bytes > self.max_bytes {
            return;
        }
        let state = path_of(&self.folder, &tokens);
        let mut replaced = self.index.insert(Prefix { tokens, reuse, bytes, state });
        replaced.retain(|old| old.tokens != sequence.tokens());
        let evicted = paths(self.index.evict(self.max_bytes));
        if self.index.supplies(sequence.tokens()) < sequence.tokens().len() {
            return delete(evicted.into_iter().chain(paths(replaced)));
        }
        let (sequence, replaced) = (sequence.clone(), paths(replaced));
        self.order(Order::Save { sequence, reuse, evicted, replaced });
    }

    /// Reads the best match for `wanted`. A file that fails is forgotten, since its state can be
    /// computed again.
    pub fn load(&mut self, wanted: &[u32], engine: &Engine) -> Option<Sequence> {
        self.flush();
        let (prefix, _) = self.index.find(wanted)?;
        let (path, tokens) = (prefix.state.clone(), prefix.tokens.clone());
        let loaded = file::read(&path, engine).and_then(|sequence| {
            ensure!(sequence.tokens() == tokens, "it was replaced by another");
            Ok(sequence)
        });
        if let Err(error) = &loaded {
            tracing::warn!("discarding {}: {error:#}", path.display());
            self.index.remove(&tokens);
            delete([path]);
        } else {
            // The next start orders files by this time; without it, only by when they were written.
            let file = File::options().append(true).open(&path);
            let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        }
        loaded.ok()
    }

    /// Waits until everything ordered is written.
    pub fn flush(&self) {
        let (barrier, passed) = mpsc::channel();
        self.order(Order::Barrier(barrier));
        let _ = passed.recv();
    }

    fn order(&self, order: Order) {
        if self.orders.send(order).is_err() {
            tracing::warn!("prefixes are no longer saved: their writer has stopped");
        }
    }
}

/// Lists the folder's prefixes, and clears it of what a killed writer left.
fn scan(folder: &Path) -> std::io::Result<Index<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some(PARTIAL_EXTENSION) => delete([path]),
            Some(EXTENSION) => match describe(&path) {
                Ok(described) => found.push(described),
                Err(error) => {
                    tracing::warn!("discarding {}: {error:#}", path.display());
                    delete([path]);
                }
            },
            _ => {}
        }
    }
    found.sort_by_key(|(used, _)| *used);
    let mut index = Index::new(MAX_FILES);
    for (_, prefix) in found {
        delete(paths(index.insert(prefix)));
    }
    Ok(index)
}

fn describe(path: &Path) -> Result<(SystemTime, Prefix<PathBuf>)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let (tokens, reuse) = file::read_header(&mut BufReader::new(file))?;
    let prefix = Prefix { tokens, reuse, bytes: metadata.len(), state: path.to_owned() };
    Ok((metadata.modified()?, prefix))
}

fn obey(folder: &Path, order: Order) {
    match order {
        Order::Barrier(barrier) => drop(barrier),
        Order::Save { sequence, reuse, evicted, replaced } => {
            delete(evicted);
            match write(folder, &sequence, reuse) {
                Ok(()) => delete(replaced),
                Err(error) => tracing::warn!(
                    "cannot save a prefix in {}: {error:#}; free some space or move --state-dir",
                    folder.display()
                ),
            }
        }
    }
}

fn write(folder: &Path, sequence: &Sequence, reuse: Reuse) -> Result<()> {
    let free = coli_host::free_space(folder)?;
    ensure!(sequence.bytes() < free / 2, "it would take over half of the free space");
    let path = path_of(folder, sequence.tokens());
    let partial = path.with_extension(format!("{}.{PARTIAL_EXTENSION}", std::process::id()));
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.write(true).create(true).truncate(true).open(&partial)?;
    // No fsync: a file torn by a power cut fails its checksum, and is computed again.
    file::write(&file, sequence, reuse)
        .and_then(|()| Ok(fs::rename(&partial, path)?))
        .inspect_err(|_| delete([partial]))
}

fn path_of(folder: &Path, tokens: &[u32]) -> PathBuf {
    folder.join(format!("{:032x}.{EXTENSION}", xxh3_128(bytemuck::cast_slice(tokens))))
}

fn paths(prefixes: Vec<Prefix<PathBuf>>) -> Vec<PathBuf> {
    prefixes.into_iter().map(|prefix| prefix.state).collect()
}

fn delete(paths: impl IntoIterator<Item = PathBuf>) {
    for path in paths {
        // Another process that shares the folder may have been first.
        let _ = fs::remove_file(path);
    }
}
