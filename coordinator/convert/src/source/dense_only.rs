//! Fetching a dense-only download: every byte range of a model but its routed experts.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::expert::ExpertNames;
use coli_checkpoint::partial::{Index, PartialShard, hash_ranges, ranges_path};
use coli_checkpoint::{
    Checkpoint, Digest, Extent, Files, MANIFEST_FILE, PREFIX_BYTES, Shard, record_digest,
};
use coli_gguf::KEYS_FILE;
use coli_host::ensure_space;
use coli_host::progress::Progress;
use coli_hub::{cannot_write, incomplete_path};
use coli_models::Blueprint;
use rayon::prelude::*;

use super::files::SUPPORT_FILES;
use super::mmproj::Mmproj;
use super::remote::{Approve, Pending, Remote, with_connections};

const REQUEST_BYTES: u64 = 16 << 20;

/// Downloads into `folder`, going on from wherever an earlier run stopped. Of a finished download,
/// it keeps the files that match their checksums.
pub(super) fn fetch(remote: &Remote, folder: &Path, approve: Approve) -> Result<()> {
    let (repo, id) = (&remote.repo, remote.repo.pinned_id());
    let checkpoint = Arc::new(remote.open()?);
    let mut shards = dense_ranges(remote, &checkpoint)?;
    let _lock = coli_hub::lock(&folder.join("lock"), id.repo())?;
    keep_sound(&mut shards, folder);
    let mut pending: Vec<_> =
        shards.iter_mut().filter(|(_, shard)| shard.ranges_sha256.is_none()).collect();

    let small = SUPPORT_FILES
        .into_iter()
        .chain([MANIFEST_FILE])
        .filter(|name| !checkpoint.is_gguf() && repo.has(name));
    let small_bytes: u64 = small.clone().filter_map(|name| repo.size(name).ok()).sum();
    let range_bytes: u64 = pending.iter().map(|(_, shard)| shard.bytes()).sum();
    let incomplete = |name: &str| incomplete_path(&ranges_path(folder, name));
    let present = pending.iter().filter_map(|(name, _)| incomplete(name).metadata().ok());
    let needed = range_bytes.saturating_sub(present.map(|file| file.len()).sum()) + small_bytes;
    let mmproj = Mmproj::of(&checkpoint, Some(remote));
    let needed = needed + mmproj.as_ref().map_or(Ok(0), Mmproj::len)?;
    ensure_space(folder, needed, "make room or point HF_HOME at a larger disk")?;
    approve(&Pending::new(remote, needed))?;

    if checkpoint.is_gguf() {
        coli_host::write_atomic(&folder.join(KEYS_FILE), &checkpoint.gguf_keys()?)?;
    }
    mmproj.iter().try_for_each(|mmproj| mmproj.copy_into(folder))?;
    let progress = Progress::bytes("downloading dense weights", small_bytes + range_bytes);
    for name in small {
        repo.download_to(name, &folder.join(name), &progress)?;
    }
    with_connections(|| {
        pending.par_iter().with_max_len(1).try_for_each(|(name, shard)| {
            fetch_ranges(remote, name, shard, &incomplete(name), &progress)
        })
    })?;
    drop(progress);

    let progress = Progress::bytes("computing checksums", range_bytes);
    let digests = pending.par_iter().map(|(name, _)| hash_ranges(&incomplete(name), &progress));
    let digests: Vec<Digest> = digests.collect::<Result<_>>()?;
    for ((name, shard), digest) in pending.iter_mut().zip(digests) {
        let path = ranges_path(folder, name);
        coli_host::rename(&incomplete(name), &path).with_context(|| cannot_write(&path))?;
        record_digest(&path, digest);
        shard.ranges_sha256 = Some(digest);
    }
    Index::new(id.to_string(), shards).write(folder)
}

/// Copies in the checksum of each shard that an earlier download holds undamaged.
fn keep_sound(shards: &mut BTreeMap<String, PartialShard>, folder: &Path) {
    let Ok(earlier) = Index::read(folder) else { return };
    let total = earlier.shards.values().map(PartialShard::bytes).fold(0, u64::saturating_add);
    let progress = Progress::bytes("checking the cache", total);
    shards.par_iter_mut().for_each(|(name, shard)| {
        let earlier = earlier.shards.get(name).filter(|earlier| earlier.ranges == shard.ranges);
        shard.ranges_sha256 = earlier.and_then(|earlier| earlier.ranges_sha256).filter(|&digest| {
            hash_ranges(&ranges_path(folder, name), &progress).is_ok_and(|found| found == digest)
        });
    });
}

/// Writes in order, so that the file's length says how far it has come.
fn fetch_ranges(
    remote: &Remote,
    name: &str,
    shard: &PartialShard,
    path: &Path,
    progress: &Progress,
) -> Result<()> {
    // A GGUF's name may start with a folder.
    let file = fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(path));
    let file = file.with_context(|| cannot_write(path))?;
    // Each request is synced before the next, so only the last can have been torn by a power cut.
    let done = file.metadata()?.len().min(shard.bytes()).saturating_sub(REQUEST_BYTES);
    file.set_len(done).with_context(|| cannot_write(path))?;
    progress.skip(done);
    let (mut position, mut buffer) = (0, Vec::new());
    for &(start, len) in &shard.ranges {
        for offset in (done.saturating_sub(position)..len).step_by(REQUEST_BYTES as usize) {
            buffer.resize(REQUEST_BYTES.min(len - offset) as usize, 0);
            remote.read_at(name, start + offset, &mut buffer)?;
            coli_host::write_all_at(&file, &buffer, position + offset)
                .and_then(|()| coli_host::sync(&file))
                .with_context(|| cannot_write(path))?;
            progress.add(buffer.len() as u64);
        }
        position += len;
    }
    Ok(())
}

/// Everything but the tensors of routed experts, so that the ranges depend on the commit alone.
fn dense_ranges(
    remote: &Remote,
    checkpoint: &Arc<Checkpoint>,
) -> Result<BTreeMap<String, PartialShard>> {
    let experts = expert_tensors(checkpoint)?;
    let dense = checkpoint.tensors().filter(|(_, tensor)| !experts.contains(&tensor.index));
    let files = checkpoint.files();
    let samples = (0..files.len()).flat_map(|file| checkpoint.samples(file));
    // A header is read through a fixed prefix, which a tiny one does not fill.
    let header_len = |shard: &Shard| shard.data_start.max(PREFIX_BYTES as u64).min(shard.len);
    let mut ranges: Vec<_> = files.iter().map(|shard| vec![(0, header_len(shard))]).collect();
    for Extent { file, offset, len } in dense.map(|(_, tensor)| tensor.extent).chain(samples) {
        ranges[file].push((offset, len));
    }
    let partial = |(Shard { name, len, .. }, ranges): (&Shard, _)| {
        (name.clone(), PartialShard::new(*len, remote.sha256(name), ranges))
    };
    Ok(files.iter().zip(ranges).map(partial).collect())
}

fn expert_tensors(checkpoint: &Arc<Checkpoint>) -> Result<HashSet<usize>> {
    let mut tensors = HashSet::new();
    for layer in &Blueprint::new(checkpoint)?.catalog.layers {
        if let ExpertNames::Records { tensor } = &layer.names {
            tensors.insert(checkpoint.require(tensor)?.index);
        }
        for expert in 0..layer.count {
            tensors.extend(layer.locate(checkpoint, expert)?.tensors());
        }
    }
    Ok(tensors)
}
