//! A dense-only download: each shard's header, fingerprint samples and dense tensors.
//!
//! The ranges of `X.safetensors` lie end to end in `X.safetensors.ranges`. No file has holes or a
//! shard's name, so no program can mistake an absent expert for zeros.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::expert::ExpertNames;
use coli_checkpoint::{
    CONFIG_FILE, Checkpoint, Extent, Files, Folder, Header, MANIFEST_FILE, Manifest, PREFIX_BYTES,
    Shard, Stored,
};
use coli_host::json;
use coli_host::progress::Progress;
use coli_hub::ensure_space;
use coli_models::model::Blueprint;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Remote, SUPPORT_FILES, with_connections};

const INDEX_FILE: &str = "coli-partial.json";
const VERSION: u32 = 1;
const REQUEST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Index {
    /// The version, and the first field of the file.
    coli_partial: u32,
    /// The hub id, with its commit.
    model: String,
    shards: BTreeMap<String, Held>,
}

#[derive(Serialize, Deserialize)]
struct Held {
    /// Of the whole shard.
    len: u64,
    /// Start and length, in rising order, none touching the next.
    ranges: Vec<(u64, u64)>,
}

impl Held {
    fn new(len: u64, mut ranges: Vec<(u64, u64)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, run| {
            let touches = next.0 <= run.0 + run.1;
            if touches {
                run.1 = run.1.max(next.0 + next.1 - run.0);
            }
            touches
        });
        Self { len, ranges }
    }

    fn bytes(&self) -> u64 {
        self.ranges.iter().fold(0, |total, range| total.saturating_add(range.1))
    }

    /// Where these bytes of the shard lie in its file of ranges.
    fn position(&self, offset: u64, len: u64) -> Option<u64> {
        let mut before = 0_u64;
        for &(start, held) in &self.ranges {
            if offset >= start && (offset - start).checked_add(len)? <= held {
                return before.checked_add(offset - start);
            }
            before = before.checked_add(held)?;
        }
        None
    }
}

#[derive(Clone)]
struct Ranges {
    folder: PathBuf,
    index: Arc<Index>,
}

impl Files for Ranges {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let held = self.index.shards.get(file);
        let Some(position) = held.and_then(|held| held.position(offset, buffer.len() as u64))
        else {
            bail!(
                "this part was left out by `coli pull --dense-only`; let workers hold the experts, \
                 or fetch them with `coli pull --model {}`",
                self.index.model
            );
        };
        Folder(self.folder.clone()).read_at(&ranges_name(file), position, buffer)
    }

    fn holds(&self, file: &str, offset: u64, len: u64) -> bool {
        self.index.shards.get(file).is_some_and(|held| held.position(offset, len).is_some())
    }
}

fn ranges_name(shard: &str) -> String {
    format!("{shard}.ranges")
}

/// The index is written last, so this is true of finished downloads only.
pub(super) fn is_in(folder: &Path) -> bool {
    folder.join(INDEX_FILE).exists()
}

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let index: serde_json::Value = json::read(&folder.join(INDEX_FILE))?;
    let again = || format!("{} is damaged; repeat `coli pull --dense-only`", folder.display());
    let version = index["coli_partial"].as_u64().with_context(again)?;
    ensure!(
        version == u64::from(VERSION),
        "{} is of version {version}, and this coli reads version {VERSION}; upgrade coli",
        folder.join(INDEX_FILE).display()
    );
    let index = serde_json::from_value::<Index>(index).with_context(again)?.into();
    let files = Ranges { folder: folder.to_owned(), index };
    let header = |(name, held): (&String, &Held)| {
        let len = fs::metadata(folder.join(ranges_name(name))).map_or(0, |file| file.len());
        ensure!(len == held.bytes(), "{} is missing or truncated", ranges_name(name));
        Header::read(name, held.len, |offset, buffer| files.read_at(name, offset, buffer))
    };
    let headers = files.index.shards.par_iter().map(header).collect::<Result<_>>();
    let headers = headers.with_context(again)?;
    let manifest = Some(folder.join(MANIFEST_FILE)).filter(|path| path.exists());
    let manifest = manifest.map(|path| Manifest::parse(&json::read_text(&path)?)).transpose()?;
    let config = json::read(&folder.join(CONFIG_FILE))?;
    Checkpoint::from_headers(folder, config, manifest, headers, Box::new(files))
}

/// Downloads into `folder`, going on from wherever an earlier run stopped.
pub(super) fn fetch(remote: &Remote, folder: &Path) -> Result<()> {
    let (repo, checkpoint) = (&remote.repo, Arc::new(remote.open()?));
    let shards = dense_ranges(&checkpoint)?;
    fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
    let lock = File::create(folder.join("lock")).with_context(|| cannot_write(folder))?;
    if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another process is downloading into {}; wait for it to end", folder.display());
    }

    let small = SUPPORT_FILES.into_iter().chain([MANIFEST_FILE]);
    let small: Vec<_> = small.filter_map(|name| Some((name, repo.size(name).ok()?))).collect();
    let total = shards.values().map(Held::bytes).chain(small.iter().map(|file| file.1)).sum();
    let present =
        |name: &String| fs::metadata(folder.join(ranges_name(name))).map_or(0, |file| file.len());
    let needed = u64::saturating_sub(total, shards.keys().map(present).sum());
    ensure_space(folder, needed, "make room or point HF_HOME at a larger disk")?;

    let progress = Progress::bytes("downloading dense weights", total);
    for (name, _) in small {
        repo.download_to(name, &folder.join(name), &progress)?;
    }
    with_connections(|| {
        shards
            .par_iter()
            .try_for_each(|(name, held)| fetch_shard(remote, name, held, folder, &progress))
    })?;
    let index = Index { coli_partial: VERSION, model: repo.pinned_id().to_string(), shards };
    coli_host::write_atomic(&folder.join(INDEX_FILE), &serde_json::to_vec(&index)?)
}

/// Appends in order, so that the file's length says how far it has come.
fn fetch_shard(
    remote: &Remote,
    name: &str,
    held: &Held,
    folder: &Path,
    progress: &Progress,
) -> Result<()> {
    let path = folder.join(ranges_name(name));
    let mut file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .with_context(|| cannot_write(&path))?;
    let mut done = file.metadata()?.len();
    ensure!(done <= held.bytes(), "{} is too long; delete it and try again", path.display());
    progress.skip(done);
    let mut buffer = Vec::new();
    for &(start, len) in &held.ranges {
        let skipped = done.min(len);
        done -= skipped;
        for offset in (skipped..len).step_by(REQUEST_BYTES as usize) {
            buffer.resize(REQUEST_BYTES.min(len - offset) as usize, 0);
            remote.read_at(name, start + offset, &mut buffer)?;
            file.write_all(&buffer).with_context(|| cannot_write(&path))?;
            progress.add(buffer.len() as u64);
        }
    }
    file.sync_all().with_context(|| cannot_write(&path))
}

/// Everything but the tensors of routed experts, so that the ranges depend on the commit alone.
fn dense_ranges(checkpoint: &Arc<Checkpoint>) -> Result<BTreeMap<String, Held>> {
    let experts = expert_tensors(checkpoint)?;
    let dense = checkpoint.tensors().filter(|(_, tensor)| !experts.contains(&tensor.index));
    let files = checkpoint.files();
    let samples = (0..files.len()).flat_map(|file| checkpoint.samples(file));
    // A header is read through a fixed prefix, which a tiny one does not fill.
    let start = |shard: &Shard| shard.data_start.max(PREFIX_BYTES as u64).min(shard.len);
    let mut ranges: Vec<_> = files.iter().map(|shard| vec![(0, start(shard))]).collect();
    for Extent { file, offset, len } in dense.map(|(_, tensor)| tensor.extent).chain(samples) {
        ranges[file].push((offset, len));
    }
    let held = files.iter().zip(ranges);
    Ok(held.map(|(shard, ranges)| (shard.name.clone(), Held::new(shard.len, ranges))).collect())
}

fn expert_tensors(checkpoint: &Arc<Checkpoint>) -> Result<HashSet<usize>> {
    let mut tensors = HashSet::new();
    for layer in &Blueprint::new(checkpoint)?.catalog.layers {
        if let ExpertNames::Records { tensor } = &layer.names {
            tensors.insert(checkpoint.require(tensor)?.index);
        }
        for expert in 0..layer.count {
            tensors.extend(
                layer.locate(checkpoint, expert)?.matrices.iter().flat_map(Stored::tensors),
            );
        }
    }
    Ok(tensors)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; make room on that disk, then repeat the command", path.display())
}
