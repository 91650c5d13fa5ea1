//! A dense-only download: each shard's header, fingerprint samples and dense tensors.
//!
//! The ranges of `X.safetensors` lie end to end in `X.safetensors.ranges`. No file has holes or a
//! shard's name, so no program can mistake an absent expert for zeros.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_host::json;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{CONFIG_FILE, Checkpoint, Digest, Files, Folder, Header, MANIFEST_FILE, Manifest};

pub const INDEX_FILE: &str = "coli-partial.json";
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The version, and the first field of the file.
    pub coli_partial: u32,
    /// The hub id, with its commit.
    pub model: String,
    pub shards: BTreeMap<String, Held>,
}

#[derive(Serialize, Deserialize)]
pub struct Held {
    /// Of the whole shard.
    pub len: u64,
    /// Of the whole shard, as the hub lists it.
    pub sha256: Option<Digest>,
    /// Start and length, in rising order, none touching the next.
    pub ranges: Vec<(u64, u64)>,
}

impl Held {
    pub fn new(len: u64, mut ranges: Vec<(u64, u64)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, run| {
            let touches = next.0 <= run.0 + run.1;
            if touches {
                run.1 = run.1.max(next.0 + next.1 - run.0);
            }
            touches
        });
        Self { len, sha256: None, ranges }
    }

    pub fn bytes(&self) -> u64 {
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

    fn sha256(&self, file: &str) -> Option<Digest> {
        self.index.shards.get(file)?.sha256
    }
}

pub fn ranges_name(shard: &str) -> String {
    format!("{shard}.ranges")
}

/// The index is written last, so this is true of finished downloads only.
pub fn is_in(folder: &Path) -> bool {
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
