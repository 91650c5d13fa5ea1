//! Finding a checkpoint's files in a folder.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_host::json;
use rayon::prelude::*;
use serde::Deserialize;

use super::{Checkpoint, Files, Header, MANIFEST_FILE, Manifest, WeightFile, partial};

pub const CONFIG_FILE: &str = "config.json";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// Marks a folder whose conversion has not reached its end.
pub const JOURNAL_FILE: &str = "coli-unfinished.jsonl";

/// The files of a local folder.
pub struct Folder(pub PathBuf);

impl Files for Folder {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        // Opening is cheap beside a read, and hundreds of shards would exhaust some fd limits.
        Ok(coli_host::read_exact_at(&File::open(self.0.join(file))?, buffer, offset)?)
    }

    fn read_once(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Ok(coli_host::read_uncached(&self.0.join(file), buffer, offset)?)
    }
}

impl Folder {
    /// Those that the index names, or else every safetensors file.
    fn shard_names(&self) -> Result<BTreeSet<String>> {
        let index = self.0.join(INDEX_FILE);
        if index.exists() {
            let damaged = || format!("{} is damaged; fetch it again", index.display());
            return indexed_shards(&json::read_text(&index)?).with_context(damaged);
        }
        let entries =
            self.0.read_dir().with_context(|| format!("cannot list {}", self.0.display()))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        // macOS leaves a hidden `._` twin of each file on foreign drives.
        Ok(names.filter(|name| name.ends_with(".safetensors") && !name.starts_with('.')).collect())
    }
}

/// A folder's shards by name, each held to what it was when the folder was opened.
struct OpenedShards(HashMap<String, Arc<WeightFile>>);

impl Files for OpenedShards {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0[file].read_at(offset, buffer, false)
    }

    fn read_once(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0[file].read_at(offset, buffer, true)
    }

    fn weight_file(&self, file: &str) -> Option<&Arc<WeightFile>> {
        self.0.get(file)
    }
}

fn open_shard(folder: &Path, name: &str) -> Result<(Header, WeightFile)> {
    let file = WeightFile::open(&folder.join(name))?;
    let read = |offset, buffer: &mut [u8]| file.read_at(offset, buffer, false);
    Ok((Header::read(name, file.stamp().size, read)?, file))
}

/// The files that an index names.
pub fn indexed_shards(index: &str) -> Result<BTreeSet<String>> {
    #[derive(Deserialize, PartialEq, Eq, Hash)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    #[derive(Deserialize)]
    struct Index<'a> {
        #[serde(borrow)]
        weight_map: HashMap<Name<'a>, Name<'a>>,
    }
    let index: Index = serde_json::from_str(index)?;
    let names: BTreeSet<&str> = index.weight_map.values().map(|name| &*name.0).collect();
    for name in &names {
        ensure!(
            Path::new(name).file_name().is_some_and(|file| file == *name),
            "{name:?} is no plain file name"
        );
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}

impl Checkpoint {
    /// Reads every header in a folder, and lists all files that are bad. Shards that are merely
    /// absent may not be needed, so they are left to [`Self::missing_files`].
    pub fn open(folder: &Path) -> Result<Self> {
        let (local, shown) = (Folder(folder.to_owned()), folder.display());
        ensure!(
            !folder.join(JOURNAL_FILE).exists(),
            "the conversion in {shown} is unfinished; repeat the `coli convert` command to resume it"
        );
        if partial::is_in(folder) {
            return partial::open(folder);
        }
        ensure!(
            folder.join(CONFIG_FILE).exists(),
            "{shown} has no {CONFIG_FILE}; --model must name the folder that holds it and the .safetensors files"
        );
        let config = json::read(&folder.join(CONFIG_FILE))?;
        let manifest = folder.join(MANIFEST_FILE);
        let manifest =
            manifest.exists().then(|| Manifest::parse(&json::read_text(&manifest)?)).transpose()?;
        let (present, missing): (Vec<_>, Vec<_>) =
            local.shard_names()?.into_iter().partition(|name| folder.join(name).exists());
        if present.is_empty() && missing.is_empty() {
            bail!(
                "{shown} has no .safetensors files; download the weights (GGUF and PyTorch files cannot be read)"
            );
        }
        let results: Vec<_> =
            present.par_iter().map(|name| open_shard(folder, name).context(name.clone())).collect();
        let mut problems: Vec<_> = results
            .iter()
            .filter_map(|result| Some(format!("{:#}", result.as_ref().err()?)))
            .collect();
        if !problems.is_empty() {
            problems.extend(missing.iter().map(|name| format!("{name}: it is missing")));
            bail!(
                "{shown} has bad weight files; download them again:\n  {}",
                problems.join("\n  ")
            );
        }
        let (headers, files): (_, Vec<_>) = results.into_iter().flatten().unzip();
        let files = present.into_iter().zip(files.into_iter().map(Arc::new));
        let files = Box::new(OpenedShards(files.collect()));
        Ok(Self { missing, ..Self::from_headers(folder, config, manifest, headers, files)? })
    }
}
