//! One commit of a model: its files, whole or by range.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use coli_host::progress::Progress;
use indicatif::DecimalBytes;
use parking_lot::Mutex;
use reqwest::Url;

use crate::cache::RepoCache;
use crate::http::{Failure, Http, TRANSFER_RETRIES, body_offset};
use crate::listing::{Entry, Listing};
use crate::{ModelId, download, ensure_space};

/// One connection seldom fills a fast line.
const PARALLEL_FILES: usize = 4;
/// A download smaller than this is not announced.
const NOTABLE_BYTES: u64 = 100_000_000;

/// A model pinned to one commit, so that all its bytes belong together. Share it between threads.
pub struct Repo {
    http: Arc<Http>,
    cache: RepoCache,
    id: ModelId,
    commit: String,
    listing: Listing,
    /// Where the hub last redirected each file. Going there directly halves the round trips of
    /// a ranged read and spares the hub's request limit.
    storage: Mutex<HashMap<String, Url>>,
}

impl Repo {
    pub(crate) fn new(
        http: Arc<Http>,
        cache: RepoCache,
        id: ModelId,
        commit: String,
        listing: Listing,
    ) -> Self {
        Self { http, cache, id, commit, listing, storage: Mutex::default() }
    }

    /// The id that names this very commit.
    pub fn pinned_id(&self) -> ModelId {
        self.id.at(&self.commit)
    }

    /// Every file's name and size, in name order.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.listing.files.iter().map(|(name, entry)| (name.as_str(), entry.size))
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        Ok(self.entry(name)?.size)
    }

    /// In hex. The hub lists it for files in LFS, as weights are.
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

    /// Brings these files into the cache and returns the snapshot folder.
    pub fn download(&self, names: &[&str]) -> Result<PathBuf> {
        let mut missing = Vec::new();
        for &name in names.iter().filter(|name| self.cached_file(name).is_none()) {
            missing.push((name, self.entry(name)?));
        }
        if !missing.is_empty() {
            self.download_missing(&missing)?;
        }
        Ok(self.folder())
    }

    /// Makes this commit the one that its id means in the cache. Call it once the commit is
    /// usable: until then an older, complete one goes on working.
    pub fn remember(&self) -> Result<()> {
        self.cache.record(&self.id, &self.commit, &self.listing)
    }

    /// Downloads one file to a place outside the cache, with the same resuming and checking.
    pub fn download_to(&self, name: &str, target: &Path, progress: &Progress) -> Result<()> {
        download::fetch(&self.http, &self.url(name)?, name, self.entry(name)?, target, progress)
            .with_context(|| format!("cannot download {name} of {}", self.id))
    }

    /// Fills `buffer` from `offset` in a file, out of the cache if the file is there.
    ///
    /// The hub publishes checksums of whole files only, so a range is as sound as its transport.
    pub fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let size = self.size(name)?;
        ensure!(
            offset.checked_add(buffer.len() as u64).is_some_and(|end| end <= size),
            "{name} of {} has only {size} bytes; it is truncated on the hub",
            self.id
        );
        if let Some(path) = self.cached_file(name) {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(offset))?;
            return file
                .read_exact(buffer)
                .with_context(|| format!("cannot read {}", path.display()));
        }
        let mut filled = 0;
        let attempt = || self.read_rest(name, offset, buffer, &mut filled);
        let result = self.http.retry(name, TRANSFER_RETRIES, attempt);
        result.with_context(|| format!("cannot fetch part of {name} of {}", self.id))
    }

    fn read_rest(
        &self,
        name: &str,
        offset: u64,
        buffer: &mut [u8],
        filled: &mut usize,
    ) -> Result<(), Failure> {
        let before = *filled;
        if before == buffer.len() {
            return Ok(());
        }
        let start = offset + before as u64;
        let range = Some((start, (buffer.len() - before) as u64));
        let known = self.storage.lock().get(name).cloned();
        // Storage addresses expire, and then the hub hands out a new one.
        let mut response = match known.and_then(|url| self.http.get(&url, range).ok()) {
            Some(response) => response,
            None => self.http.get(&self.url(name)?, range)?,
        };
        if *response.url() != self.url(name)? {
            self.storage.lock().insert(name.to_owned(), response.url().clone());
        }
        if body_offset(&response)? != start {
            let advice = "the server ignores byte ranges; download the whole model instead";
            return Err(anyhow!(advice).into());
        }
        while *filled < buffer.len() {
            match response.read(&mut buffer[*filled..]) {
                Ok(0) => return Err(Failure::broken(anyhow!("a short reply"), *filled > before)),
                Ok(read) => *filled += read,
                Err(error) => return Err(Failure::broken(error, *filled > before)),
            }
        }
        Ok(())
    }

    fn download_missing(&self, missing: &[(&str, &Entry)]) -> Result<()> {
        let blobs = self.cache.blobs();
        let total: u64 = missing.iter().map(|(_, entry)| entry.size).sum();
        let present = |entry: &Entry| download::bytes_present(&blobs.join(entry.hash()), entry);
        let needed = total - missing.iter().map(|(_, entry)| present(entry)).sum::<u64>();
        ensure_space(&blobs, needed, "make room or point HF_HOME at a larger disk")?;
        if needed >= NOTABLE_BYTES && !self.http.settings.offline {
            let cache = self.http.settings.cache.display();
            tracing::info!("downloading {} of {} into {cache}", DecimalBytes(needed), self.id);
        }

        let progress = Progress::bytes(format!("downloading {}", self.id), total);
        let next = AtomicUsize::new(0);
        let failure = Mutex::new(None);
        let work = || {
            while let Some((name, entry)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                if let Err(error) = self.download_blob(name, entry, &progress) {
                    next.store(missing.len(), Ordering::Relaxed);
                    failure.lock().get_or_insert(error);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..PARALLEL_FILES.min(missing.len()) {
                scope.spawn(work);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn download_blob(&self, name: &str, entry: &Entry, progress: &Progress) -> Result<()> {
        let _lock = self.cache.lock(name, entry.hash())?;
        if self.cached_file(name).is_some() {
            progress.skip(entry.size);
            return Ok(());
        }
        self.download_to(name, &self.cache.blobs().join(entry.hash()), progress)?;
        self.cache.link(&self.commit, name, entry.hash())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.listing.files.get(name).with_context(|| format!("{} has no file {name}", self.id))
    }

    fn url(&self, name: &str) -> Result<Url> {
        let repo = self.id.repo().split('/');
        self.http.url(repo.chain(["resolve", &self.commit]).chain(name.split('/')))
    }
}
