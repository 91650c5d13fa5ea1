//! Shards of a hub model, each on disk only while it is being converted.
//!
//! Three are held at most: the one in work, the one before it for experts that straddle the two,
//! and the next, which downloads meanwhile. Any other read goes to the hub by range.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use coli_checkpoint::{Checkpoint, Digest, Files};
use coli_host::progress::Progress;

use crate::layout::Job;
use crate::source::Remote;

const HELD_SHARDS: usize = 3;
/// A shard is downloaded whole, which gets it checksummed, if this share of it is needed.
const WORTH_STAGING: u64 = 4;

/// Reads from a staged shard if there is one, and from the hub if not.
#[derive(Clone)]
pub(crate) struct Staged {
    pub remote: Remote,
    pub folder: PathBuf,
}

impl Files for Staged {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match File::open(self.folder.join(file)) {
            Ok(staged) => Ok(coli_host::read_exact_at(&staged, buffer, offset)?),
            Err(_) => self.remote.read_at(file, offset, buffer),
        }
    }

    fn sha256(&self, file: &str) -> Option<Digest> {
        self.remote.sha256(file)
    }
}

struct Wanted<'a> {
    /// The shard's number among the source's files.
    file: usize,
    name: &'a str,
    len: u64,
}

pub(crate) struct Staging<'a> {
    staged: &'a Staged,
    /// The shards to download, in order.
    shards: Vec<Wanted<'a>>,
    /// How many of them have arrived.
    arrived: usize,
    download: Option<JoinHandle<Result<()>>>,
    progress: Option<Progress>,
}

impl<'a> Staging<'a> {
    pub fn new(staged: &'a Staged, source: &'a Checkpoint, jobs: &[&Job]) -> Self {
        let mut needed = BTreeMap::<usize, u64>::new();
        for extent in jobs.iter().flat_map(|job| &job.reads) {
            *needed.entry(extent.file).or_default() += extent.len;
        }
        let shards = needed.into_iter().filter_map(|(file, bytes)| {
            let shard = &source.files()[file];
            let cached = staged.remote.repo.cached_file(&shard.name).is_some();
            (!cached && bytes >= shard.len / WORTH_STAGING).then_some(Wanted {
                file,
                name: &shard.name,
                len: shard.len,
            })
        });
        let shards: Vec<_> = shards.collect();
        for entry in staged.folder.read_dir().into_iter().flatten().flatten() {
            // An earlier run may have left shards that it had finished with.
            let name = entry.file_name();
            if !shards.iter().any(|shard| name.to_string_lossy().starts_with(shard.name)) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Self { staged, shards, arrived: 0, download: None, progress: None }
    }

    /// The most disk that shards will take beyond what they take now.
    pub fn bytes_needed(&self) -> u64 {
        let windows = self.shards.windows(HELD_SHARDS.min(self.shards.len()).max(1));
        let peak = windows.map(|held| held.iter().map(|shard| shard.len).sum()).max().unwrap_or(0);
        u64::saturating_sub(peak, bytes_in(&self.staged.folder))
    }

    pub fn is_downloading(&self) -> bool {
        self.arrived < self.shards.len()
    }

    /// Waits for every shard up to number `file`, and starts on the one after.
    pub fn advance_to(&mut self, file: usize) -> Result<()> {
        while self.shards.get(self.arrived).is_some_and(|shard| shard.file <= file) {
            let download = self.download.take().unwrap_or_else(|| self.start_next());
            download.join().map_err(|_| anyhow!("the download stopped unexpectedly"))??;
            self.arrived += 1;
            if let Some(spent) = self.arrived.checked_sub(HELD_SHARDS) {
                std::fs::remove_file(self.staged.folder.join(self.shards[spent].name))?;
            }
        }
        if !self.is_downloading() {
            self.progress = None;
        } else if self.download.is_none() {
            self.download = Some(self.start_next());
        }
        Ok(())
    }

    /// The thread is not scoped, so that a failed conversion need not wait for a shard to arrive.
    fn start_next(&mut self) -> JoinHandle<Result<()>> {
        let total = self.shards.iter().map(|shard| shard.len).sum();
        let progress = self
            .progress
            .get_or_insert_with(|| Progress::bytes("downloading and converting", total))
            .clone();
        let (Staged { remote, folder }, name) =
            (self.staged.clone(), self.shards[self.arrived].name.to_owned());
        std::thread::spawn(move || remote.repo.download_to(&name, &folder.join(&name), &progress))
    }
}

fn bytes_in(folder: &Path) -> u64 {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}
