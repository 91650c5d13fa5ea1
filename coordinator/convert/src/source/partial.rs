//! Fetching a dense-only download.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::expert::ExpertNames;
use coli_checkpoint::partial::{Held, INDEX_FILE, Index, VERSION, ranges_name};
use coli_checkpoint::{Checkpoint, Extent, Files, MANIFEST_FILE, PREFIX_BYTES, Shard, Stored};
use coli_host::progress::Progress;
use coli_hub::ensure_space;
use coli_models::model::Blueprint;
use rayon::prelude::*;

use super::{Remote, SUPPORT_FILES, with_connections};

const REQUEST_BYTES: u64 = 16 << 20;

/// Downloads into `folder`, going on from wherever an earlier run stopped.
pub(super) fn fetch(remote: &Remote, folder: &Path) -> Result<()> {
    let (repo, checkpoint) = (&remote.repo, Arc::new(remote.open()?));
    let mut shards = dense_ranges(&checkpoint)?;
    if checkpoint.manifest().is_none() {
        for (held, digest) in shards.values_mut().zip(checkpoint.digests()?) {
            held.sha256 = Some(digest);
        }
    }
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
