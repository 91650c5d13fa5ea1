//! Opening the checkpoint at a local path.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_host::{json, text};
use rayon::prelude::*;

use crate::gguf::Part;
use crate::shards::{INDEX_FILE, choose_shards};
use crate::{CONFIG_FILE, Checkpoint, Files, Header, Manifest, WeightFile, partial};

/// Marks a folder whose conversion has not reached its end.
pub const JOURNAL_FILE: &str = "coli-unfinished.jsonl";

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

impl Checkpoint {
    /// Opens a publisher's folder, a container, a dense-only download, or a GGUF by its folder or
    /// any part. It reads every header, and its error lists all files that are bad. Shards that are
    /// merely absent may not be needed, so they are left to [`Self::missing_files`].
    pub fn open(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        ensure!(
            !folder.join(JOURNAL_FILE).exists(),
            "the conversion in {shown} is unfinished; repeat the `coli convert` command to resume it"
        );
        if partial::is_in(folder) {
            return partial::open(folder);
        }
        if let Some(file) = coli_gguf::model_file(folder)? {
            return open_gguf(&file, false);
        }
        let (present, missing): (Vec<_>, Vec<_>) =
            shard_names(folder)?.into_iter().partition(|name| folder.join(name).exists());
        ensure!(
            folder.join(CONFIG_FILE).exists(),
            "{shown} has no {CONFIG_FILE}; --model must name the folder that holds it and the .safetensors files, or a GGUF file"
        );
        let (config, manifest) = (json::read(&folder.join(CONFIG_FILE))?, Manifest::read(folder)?);
        ensure!(
            !present.is_empty() || !missing.is_empty(),
            "{shown} has no .safetensors or GGUF files; download the weights (PyTorch files cannot be read)"
        );
        let results: Vec<_> =
            present.par_iter().map(|name| open_shard(folder, name).context(name.clone())).collect();
        let mut problems: Vec<_> = results
            .iter()
            .filter_map(|result| Some(format!("{:#}", result.as_ref().err()?)))
            .collect();
        if !problems.is_empty() {
            problems.extend(missing.iter().map(|name| format!("{name}: it is missing")));
            let remedy =
                if manifest.is_some() { "repeat `coli convert`" } else { "download them again" };
            bail!("{shown} has bad weight files; {remedy}:\n  {}", problems.join("\n  "));
        }
        let (headers, files): (_, Vec<_>) = results.into_iter().flatten().unzip();
        let files = present.into_iter().zip(files.into_iter().map(Arc::new));
        let files = Box::new(OpenedShards(files.collect()));
        Ok(Self { missing, ..Self::from_headers(folder, config, manifest, headers, files)? })
    }

    /// Opens a GGUF's vision tower, which [`Self::open`] refuses as no model.
    pub fn open_mmproj(file: &Path) -> Result<Self> {
        open_gguf(file, true)
    }
}

fn open_gguf(path: &Path, is_tower: bool) -> Result<Checkpoint> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.with_context(|| format!("{} is no UTF-8 name; rename it", path.display()))?;
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let (present, missing): (Vec<_>, Vec<_>) =
        coli_gguf::names::parts(name).into_iter().partition(|name| folder.join(name).exists());
    let open_part = |name: &String| {
        let file = WeightFile::open(&folder.join(name))?;
        let (len, read) = (file.stamp().size, |at, to: &mut [u8]| file.read_at(at, to, false));
        let mut part = Part::read(name, len, len, read)?;
        part.is_tower = is_tower;
        anyhow::Ok((part, (name.clone(), Arc::new(file))))
    };
    let damaged = |name: &str| {
        format!("cannot read {}; download it again", path.with_file_name(name).display())
    };
    let opened = present.par_iter().map(|name| open_part(name).with_context(|| damaged(name)));
    let (parts, files) = opened.collect::<Result<_>>()?;
    let files = Box::new(OpenedShards(files));
    Ok(Checkpoint { missing, ..Checkpoint::from_gguf(folder, path, parts, files)? })
}

fn shard_names(folder: &Path) -> Result<impl IntoIterator<Item = String>> {
    let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    let names: Vec<_> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    let index = folder.join(INDEX_FILE);
    let index = index.exists().then(|| text::read(&index)).transpose()?;
    choose_shards(&names.iter().map(String::as_str).collect::<Vec<_>>(), index.as_deref())
        .with_context(|| format!("cannot open {}", folder.display()))
}

fn open_shard(folder: &Path, name: &str) -> Result<(Header, WeightFile)> {
    let file = WeightFile::open(&folder.join(name))?;
    let read = |offset, buffer: &mut [u8]| file.read_at(offset, buffer, false);
    Ok((Header::read(name, file.stamp().size, read)?, file))
}
