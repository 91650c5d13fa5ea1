//! Reading a dense-only download: each shard's header, fingerprint samples and dense tensors.
//!
//! The ranges of `X.safetensors` lie end to end in `X.safetensors.ranges`. No file has holes or a
//! shard's name, so no program can mistake an absent expert for zeros.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coli_host::progress::Progress;
use coli_host::{json, text};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::gguf::Part;
use crate::{CONFIG_FILE, Checkpoint, Digest, Files, Header, Manifest, WeightFile};

const INDEX_FILE: &str = "coli-partial.json";
const VERSION: u32 = 1;

/// What a dense-only download holds. It is written last, so it marks a finished download.
#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The version, and the first field of the file.
    coli_partial: u32,
    /// The hub id, with its commit.
    pub model: String,
    pub shards: BTreeMap<String, PartialShard>,
}

#[derive(Serialize, Deserialize)]
pub struct PartialShard {
    /// The length of the whole shard.
    pub len: u64,
    /// The hash of the whole shard, as the hub lists it. Early downloads lack it.
    pub sha256: Option<Digest>,
    /// The hash of the file of ranges, as it was downloaded. Early downloads lack it.
    pub ranges_sha256: Option<Digest>,
    /// The start and length of each range, in rising order, none touching the next.
    pub ranges: Vec<(u64, u64)>,
}

impl Index {
    pub fn new(model: String, shards: BTreeMap<String, PartialShard>) -> Self {
        Self { coli_partial: VERSION, model, shards }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(INDEX_FILE);
        let damaged = || format!("{} is damaged; repeat `coli pull --dense-only`", path.display());
        let index: Value = serde_json::from_str(&text::read(&path)?).with_context(damaged)?;
        let version = index["coli_partial"].as_u64().with_context(damaged)?;
        ensure!(
            version == u64::from(VERSION),
            "{} is of version {version}, and this coli reads version {VERSION}; upgrade coli",
            path.display()
        );
        serde_json::from_value(index).with_context(damaged)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        coli_host::write_atomic(&folder.join(INDEX_FILE), &serde_json::to_vec(self)?)
    }

    /// The command that checks this download and fetches again whatever is damaged.
    pub fn repair_command(&self) -> String {
        format!("coli pull --dense-only {}", self.model)
    }

    /// Takes the hashes that the index lacks from the hub's file list, which the cache keeps two
    /// folders up. A copy outside the cache is known by its commit instead.
    fn complete_hashes(&mut self, folder: &Path) {
        if self.shards.values().all(|shard| shard.sha256.is_some()) {
            return;
        }
        let commit = self.model.rsplit('@').next().unwrap_or_default();
        let tree = json::read(&folder.join(format!("../../trees/{commit}.json")));
        let tree: Value = tree.unwrap_or_else(|_| {
            tracing::warn!(
                "{} lacks the hub's hashes, so workers' own copies will not match it; `{}` makes \
                 a download that has them",
                folder.display(),
                self.repair_command()
            );
            Value::Null
        });
        for (name, shard) in &mut self.shards {
            let listed = Digest::deserialize(&tree["files"][name]["lfs_sha256"]);
            let by_commit = Digest::of(format!("{}/{name}", self.model).as_bytes());
            shard.sha256.get_or_insert(listed.unwrap_or(by_commit));
        }
    }
}

impl PartialShard {
    /// Sorts the ranges, and joins those that touch.
    pub fn new(len: u64, sha256: Option<Digest>, mut ranges: Vec<(u64, u64)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|(next_start, next_len), (start, len)| {
            let touches = *next_start <= *start + *len;
            if touches {
                *len = (*next_start + *next_len - *start).max(*len);
            }
            touches
        });
        Self { len, sha256, ranges_sha256: None, ranges }
    }

    /// The length of the file of ranges.
    pub fn bytes(&self) -> u64 {
        self.ranges.iter().fold(0, |total, &(_, len)| total.saturating_add(len))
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

    /// A file is hashed only if its stamp has changed since it was last found sound.
    fn open(&self, path: &Path) -> Result<WeightFile> {
        let file = WeightFile::open(path)?;
        ensure!(file.stamp().size == self.bytes(), "it is truncated");
        if let Some(expected) = self.ranges_sha256 {
            let hash = || file.compute_digest(&Progress::bytes("checking weights", self.bytes()));
            ensure!(
                file.known_digest().map_or_else(hash, Ok)? == expected,
                "it fails its checksum"
            );
        }
        Ok(file)
    }
}

struct RangeFiles {
    index: Index,
    /// The file of ranges of each shard in the index.
    files: HashMap<String, WeightFile>,
}

impl Files for RangeFiles {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Some(position) = self.index.shards[file].position(offset, buffer.len() as u64) else {
            bail!(
                "this part was left out by `coli pull --dense-only`; let workers hold the experts, \
                 or fetch them with `coli pull {}`",
                self.index.model
            );
        };
        self.files[file].read_at(position, buffer, false)
    }

    fn holds(&self, file: &str, offset: u64, len: u64) -> bool {
        self.index.shards[file].position(offset, len).is_some()
    }

    fn sha256(&self, file: &str) -> Option<Digest> {
        self.index.shards[file].sha256
    }
}

pub fn ranges_path(folder: &Path, shard: &str) -> PathBuf {
    folder.join(format!("{shard}.ranges"))
}

/// Reads a whole file of ranges for its [`PartialShard::ranges_sha256`].
pub fn hash_ranges(path: &Path, progress: &Progress) -> Result<Digest> {
    let hash = || {
        let file = File::open(path)?;
        Digest::of_reads(file.metadata()?.len(), |offset, buffer, needed| {
            progress.add(needed as u64);
            Ok(coli_host::read_at_least(&file, buffer, offset, needed)?)
        })
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

/// Whether the folder holds a finished dense-only download.
pub fn is_in(folder: &Path) -> bool {
    folder.join(INDEX_FILE).exists()
}

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let mut index = Index::read(folder)?;
    index.complete_hashes(folder);
    let damaged = |name: &str| {
        let (path, repair) = (ranges_path(folder, name), index.repair_command());
        format!("{} is damaged; `{repair}` repairs it", path.display())
    };
    if index.shards.keys().any(|name| coli_gguf::names::has_extension(name)) {
        let open_part = |(name, shard): (&String, &PartialShard)| {
            // The first range starts with the header.
            let (file, held) = (shard.open(&ranges_path(folder, name))?, shard.ranges.first());
            let read = |offset, buffer: &mut [u8]| file.read_at(offset, buffer, false);
            let part = Part::read(name, shard.len, held.map_or(0, |&(_, len)| len), read)?;
            anyhow::Ok((part, (name.clone(), file)))
        };
        let opened =
            index.shards.par_iter().map(|each| open_part(each).with_context(|| damaged(each.0)));
        let (parts, files) = opened.collect::<Result<_>>()?;
        return Checkpoint::from_gguf(folder, folder, parts, Box::new(RangeFiles { index, files }));
    }
    let open_shard = |(name, shard): (&String, &PartialShard)| {
        let file = shard.open(&ranges_path(folder, name))?;
        let header = Header::read(name, shard.len, |offset, buffer| {
            let position = shard.position(offset, buffer.len() as u64);
            file.read_at(position.context("its header was left out")?, buffer, false)
        })?;
        anyhow::Ok((header, (name.clone(), file)))
    };
    let opened =
        index.shards.par_iter().map(|each| open_shard(each).with_context(|| damaged(each.0)));
    let (headers, files) = opened.collect::<Result<_>>()?;
    let manifest = Manifest::read(folder)?;
    let config = json::read(&folder.join(CONFIG_FILE))?;
    Checkpoint::from_headers(
        folder,
        config,
        manifest,
        headers,
        Box::new(RangeFiles { index, files }),
    )
}
