//! Gathering the files that `coli rm` deletes: a model's own, and what coli derived from them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coli_checkpoint::{Checkpoint, Manifest};
use coli_convert::source::Source;
use coli_convert::source::conversions::{self, Conversion};
use coli_convert::source::library::{Holding, disk_bytes};
use coli_hub::{Hub, ModelCache, ModelId};

struct Item {
    what: String,
    paths: Vec<PathBuf>,
}

/// A `--quant` copy that outlives its source.
struct Kept {
    copy: Conversion,
    source: ModelId,
}

pub struct Removal {
    state_dir: PathBuf,
    items: Vec<Item>,
    kept: Vec<Kept>,
    /// Containers' folders, which go too unless a user's own files are left in them.
    folders: Vec<PathBuf>,
    /// The stores in the state folder that no worker is using. They stay locked until the end.
    idle_stores: Option<Vec<coli_service::Folder>>,
}

impl Removal {
    pub fn new(state_dir: PathBuf) -> Self {
        Self {
            state_dir,
            items: Vec::new(),
            kept: Vec::new(),
            folders: Vec::new(),
            idle_stores: None,
        }
    }

    pub fn add_model(&mut self, name: &str) -> Result<()> {
        let id = match Source::parse(name)? {
            Source::Hub(id) => id,
            Source::Local(path) => match ModelCache::of_snapshot(&path) {
                Some(cache) => cache.id().clone(),
                None if conversions::is_in(&path) => {
                    self.add_conversion(name, &path);
                    return Ok(());
                }
                None => bail!(
                    "{name} is neither a hub id nor one of coli's conversions, so coli leaves it \
                     alone; remove it by hand, or with the program that it belongs to"
                ),
            },
        };
        let holding = Holding::of(&Hub::from_env()?, &id);
        let Holding { models, paths } = holding.with_context(|| {
            format!("the hub cache has no {id}; `coli list` shows the models that are here")
        })?;
        let names: Vec<_> = models.iter().map(|model| model.id.to_string()).collect();
        let what = if names.is_empty() { id.to_string() } else { names.join(", ") };
        self.add(format!("{what}, in the hub cache"), paths);
        for model in models {
            if let Some(fingerprint) = fingerprint(&model.path) {
                self.add_learned(&fingerprint);
                self.add_copies(&fingerprint, Some(&model.id));
            }
        }
        Ok(())
    }

    fn add_conversion(&mut self, name: &str, folder: &Path) {
        self.add(format!("the conversion {name}"), conversions::own_files(folder));
        self.folders.push(folder.to_owned());
        if let Some(fingerprint) = fingerprint(folder) {
            self.add_learned(&fingerprint);
            self.add_copies(&fingerprint, None);
        }
    }

    /// The `--quant` copies of these weights. One that holds its experts stays.
    fn add_copies(&mut self, fingerprint: &str, source: Option<&ModelId>) {
        for copy in conversions::copies(&self.state_dir) {
            let manifest = Manifest::read(&copy.folder).ok().flatten();
            let is_checked = |it: &Manifest| it.checked_source.as_deref() == Some(fingerprint);
            if !is_named(&copy.folder, fingerprint) && !manifest.as_ref().is_some_and(is_checked) {
                continue;
            }
            if manifest.is_none_or(|manifest| manifest.experts.is_empty()) {
                self.add_conversion(&copy.name, &copy.folder);
            } else if let Some(source) = source.cloned() {
                self.kept.push(Kept { copy, source });
            }
        }
    }

    fn add_learned(&mut self, fingerprint: &str) {
        self.add("expert heat".into(), named_in(&self.state_dir.join("heat"), fingerprint));
        self.add_prefixes(fingerprint);
        self.add_shares(fingerprint);
    }

    /// The prefixes of the model with this fingerprint, or of all if it is empty. Their folders
    /// stay, since a server may be saving into one.
    pub fn add_prefixes(&mut self, fingerprint: &str) {
        let folders = named_in(&self.state_dir.join("prefixes"), fingerprint);
        let files = folders.iter().flat_map(|folder| named_in(folder, "")).collect();
        self.add("saved prefixes".into(), files);
    }

    /// The shares of the model with this fingerprint, or of all if it is empty.
    pub fn add_shares(&mut self, fingerprint: &str) {
        let idle = |store: PathBuf| {
            let opened = store.is_dir().then(|| coli_service::Folder::open(&store))?;
            opened.inspect_err(|_| tracing::info!("{} is in use, and stays", store.display())).ok()
        };
        let all = || named_in(&self.state_dir.join("workers"), "").into_iter().filter_map(idle);
        let stores = self.idle_stores.get_or_insert_with(|| all().collect()).iter();
        let shares = stores.flat_map(|it| named_in(&it.path().join("experts-v1"), fingerprint));
        let shares = shares.collect();
        self.add("worker shares".into(), shares);
    }

    /// Leaves out what has been added before, so that nothing is counted twice.
    fn add(&mut self, what: String, mut paths: Vec<PathBuf>) {
        for item in &mut self.items {
            paths.retain(|path| !item.paths.iter().any(|earlier| path.starts_with(earlier)));
            item.paths.retain(|earlier| !paths.iter().any(|path| earlier.starts_with(path)));
        }
        match self.items.iter_mut().find(|item| item.what == what) {
            Some(item) => item.paths.extend(paths),
            None => self.items.push(Item { what, paths }),
        }
    }

    /// What each item is, and the bytes that it takes.
    pub fn sizes(&self) -> Vec<(&str, u64)> {
        let items = self.items.iter().filter(|item| !item.paths.is_empty());
        items.map(|item| (&*item.what, item.paths.iter().map(|it| disk_bytes(it)).sum())).collect()
    }

    fn staying(&self) -> impl Iterator<Item = &Kept> {
        self.kept.iter().filter(|kept| !self.folders.contains(&kept.copy.folder))
    }

    pub fn kept(&self) -> impl Iterator<Item = &str> {
        self.staying().map(|kept| &*kept.copy.name)
    }

    pub fn carry_out(self) -> Result<()> {
        for Kept { copy, source } in self.staying() {
            conversions::remember(&self.state_dir, &copy.folder, Some(source))?;
        }
        // What was derived is found through the model's own files, so those go last.
        for path in self.items.iter().rev().flat_map(|item| &item.paths) {
            let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
            match if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    bail!("cannot remove {}: {error}; check its permissions", path.display())
                }
                _ => {}
            }
        }
        for folder in &self.folders {
            for inner in named_in(folder, "").iter().chain([folder]) {
                // This fails for a file and for a folder that is not empty, which are to stay.
                let _ = fs::remove_dir(inner);
            }
        }
        Ok(())
    }
}

/// A model that cannot be opened has not run, so nothing has been derived from it.
fn fingerprint(path: &Path) -> Option<String> {
    Checkpoint::open(path).ok()?.fingerprint().ok()
}

fn is_named(path: &Path, part: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(part))
}

/// The entries of a folder whose names contain `part`.
fn named_in(folder: &Path, part: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_named(path, part)).collect()
}
