//! One commit of a model: its files, whole or by range, from the cache or else from the hub.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_host::progress::Progress;
use indicatif::DecimalBytes;
use rayon::prelude::*;

use crate::cache::ModelCache;
use crate::download::{HubFile, incomplete_path};
use crate::hash::file_matches;
use crate::http::{Http, StorageAddress};
use crate::id::ModelId;
use crate::listing::{Entry, Listing};

/// One connection seldom fills a fast line.
const PARALLEL_FILES: usize = 4;
/// A download smaller than this is not announced.
const NOTABLE_BYTES: u64 = 100_000_000;
const MAX_SMALL_FILE_BYTES: u64 = 500_000_000;

/// A model pinned to one commit, so that all its bytes belong together. Share it between threads.
pub struct Repo {
    http: Arc<Http>,
    cache: ModelCache,
    commit: String,
    listing: Listing,
    /// There is one for each file of the listing.
    storage: HashMap<String, StorageAddress>,
}

impl Repo {
    pub(crate) fn new(
        http: Arc<Http>,
        cache: ModelCache,
        commit: String,
        listing: Listing,
    ) -> Self {
        let names = listing.files.keys().cloned();
        let storage = names.map(|name| (name, StorageAddress::default())).collect();
        Self { http, cache, commit, listing, storage }
    }

    /// The id that names this very commit.
    pub fn pinned_id(&self) -> ModelId {
        self.cache.id().at(&self.commit)
    }

    /// Every file's name, in order.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.listing.files.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.listing.files.contains_key(name)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        Ok(self.entry(name)?.size)
    }

    /// The file's SHA-256 in hex. The hub lists it for large files only.
    pub fn sha256(&self, name: &str) -> Option<&str> {
        self.listing.files.get(name)?.lfs_sha256.as_deref()
    }

    /// The snapshot folder, which holds whichever files have been downloaded.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The file's place in the cache, if it is there.
    pub fn cached_file(&self, name: &str) -> Option<PathBuf> {
        let entry = self.listing.files.get(name)?;
        let path = self.folder().join(name);
        let len = fs::metadata(&path).ok()?.len();
        // People edit configs in place, but weights of another size are damaged.
        (len == entry.size || entry.lfs_sha256.is_none()).then_some(path)
    }

    /// Brings into the cache those of these files that it lacks, and returns their names.
    pub fn download<'a>(&self, names: &[&'a str]) -> Result<Vec<&'a str>> {
        let mut missing = names.to_vec();
        missing.retain(|name| self.cached_file(name).is_none());
        self.download_blobs(&missing)?;
        Ok(missing)
    }

    /// As [`Self::download`], but reads the cached files too and replaces those that are damaged.
    pub fn repair(&self, names: &[&str]) -> Result<()> {
        let sizes =
            names.iter().filter_map(|name| self.cached_file(name).and(self.size(name).ok()));
        let progress = Progress::bytes("checking the cache", sizes.sum());
        let is_bad = |name: &&str| {
            let path = self.folder().join(name);
            let is_sound = self.is_sound(name, &path, |read| progress.add(read));
            if !is_sound && path.exists() {
                tracing::warn!("{name} in the cache differs from the hub's; fetching it again");
            }
            !is_sound
        };
        let bad: Vec<_> = names.par_iter().copied().filter(is_bad).collect();
        drop(progress);
        self.download_blobs(&bad)
    }

    /// Makes this commit the one that its id means in the cache. Call it once the commit is
    /// usable: until then an older, complete one goes on working.
    pub fn remember(&self) -> Result<()> {
        self.cache.record(&self.commit, &self.listing)
    }

    /// Makes `target` a true copy of a file. What is there already stays only if its hash is right.
    pub fn download_to(&self, name: &str, target: &Path, progress: &Progress) -> Result<()> {
        if self.is_sound(name, target, |_| {}) {
            progress.skip(self.size(name)?);
            return Ok(());
        }
        self.keep_edit(name, target)?;
        self.on_hub(name, |file| file.save(target, progress))
    }

    /// The whole of a small file, out of the cache if it is there.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        if let Some(path) = self.cached_file(name) {
            return fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        }
        let size = self.size(name)?;
        ensure!(size <= MAX_SMALL_FILE_BYTES, "{name} on the hub is absurdly large ({size} bytes)");
        self.on_hub(name, |file| file.read())
    }

    /// Fills `buffer` from `offset` in a file, out of the cache if the file is there.
    ///
    /// The hub publishes checksums of whole files only, so a range is as sound as its transport.
    pub fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let size = self.size(name)?;
        ensure!(
            offset.checked_add(buffer.len() as u64).is_some_and(|end| end <= size),
            "{name} of {} has only {size} bytes; it is truncated on the hub",
            self.cache.id()
        );
        match self.cached_file(name) {
            Some(path) => File::open(&path)
                .and_then(|file| coli_host::read_exact_at(&file, buffer, offset))
                .with_context(|| format!("cannot read {}", path.display())),
            None => self.on_hub(name, |file| file.read_at(offset, buffer)),
        }
    }

    /// The bytes that fetching these files would add to the cache. It fails if they do not fit.
    pub fn room_for(&self, names: &[&str]) -> Result<u64> {
        let mut needed = 0;
        for name in names {
            let entry = self.entry(name)?;
            let blob = self.cache.blob(entry.hash());
            let len = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
            if len(&blob) != entry.size {
                needed += entry.size.saturating_sub(len(&incomplete_path(&blob)));
            }
        }
        coli_host::ensure_space(
            &self.folder(),
            needed,
            "make room or point HF_HOME at a larger disk",
        )?;
        Ok(needed)
    }

    fn download_blobs(&self, names: &[&str]) -> Result<()> {
        let (id, cache) = (self.cache.id(), &self.http.settings.cache);
        let total = names.iter().map(|name| self.size(name)).sum::<Result<u64>>()?;
        let needed = self.room_for(names)?;
        if needed >= NOTABLE_BYTES && !self.http.settings.offline {
            tracing::info!("downloading {} of {id} into {}", DecimalBytes(needed), cache.display());
        }

        let progress = Progress::bytes(format!("downloading {id}"), total);
        let download = |name: &&str| {
            let (hash, linked) = (self.entry(name)?.hash(), self.folder().join(name));
            let _lock = self.cache.lock_blob(name, hash)?;
            // A snapshot without links holds the file itself, which another process may have
            // brought meanwhile.
            if !linked.is_symlink() {
                if self.is_sound(name, &linked, |read| progress.skip(read)) {
                    return Ok(());
                }
                self.keep_edit(name, &linked)?;
            }
            self.download_to(name, &self.cache.blob(hash), &progress)?;
            self.cache.link(&self.commit, name, hash)
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_FILES).build()?;
        pool.install(|| names.par_iter().with_max_len(1).try_for_each(download))
    }

    /// Whether `path` holds the file's true bytes. One that cannot be read is of no use either.
    fn is_sound(&self, name: &str, path: &Path, advance: impl FnMut(u64)) -> bool {
        self.entry(name).is_ok_and(|entry| {
            fs::metadata(path).is_ok_and(|file| file.len() == entry.size)
                && file_matches(path, entry.hash(), advance).unwrap_or(false)
        })
    }

    /// Saves a config or a template that is about to be replaced, as it may be the user's work.
    fn keep_edit(&self, name: &str, path: &Path) -> Result<()> {
        let is_weights =
            [".safetensors", ".gguf"].iter().any(|end| name.to_lowercase().ends_with(end));
        if is_weights || !path.exists() {
            return Ok(());
        }
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut copy = self.cache.assets().join("edited").join(name);
        while fs::read(&copy).is_ok_and(|earlier| earlier != bytes) {
            copy.add_extension("new");
        }
        coli_host::write_atomic(&copy, &bytes)?;
        tracing::warn!("{name} was edited or damaged; that version is kept as {}", copy.display());
        Ok(())
    }

    fn on_hub<T>(&self, name: &str, work: impl FnOnce(&HubFile) -> Result<T>) -> Result<T> {
        let (id, entry) = (self.cache.id(), self.entry(name)?);
        let path = id.repo().split('/').chain(["resolve", &self.commit]).chain(name.split('/'));
        let (http, storage) = (&*self.http, &self.storage[name]);
        work(&HubFile { http, name, entry, url: http.url(path)?, storage })
            .with_context(|| format!("cannot fetch {name} of {id}"))
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let entry = self.listing.files.get(name);
        entry.with_context(|| format!("{} has no file {name}", self.cache.id()))
    }
}
