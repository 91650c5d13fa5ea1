//! One whole file: resumed, checksummed, and given its name only when it is right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use coli_host::progress::Progress;
use indicatif::DecimalBytes;
use reqwest::Url;
use ring::digest;

use crate::cache::create_parent;
use crate::http::{Failure, Http, TRANSFER_RETRIES, body_offset};
use crate::id::is_hex;
use crate::listing::Entry;

const BUFFER_BYTES: usize = 1 << 20;

/// Refuses work that would fill the disk of `folder`, which need not exist yet.
pub fn ensure_space(folder: &Path, needed: u64, remedy: &str) -> Result<()> {
    let free = coli_host::free_space(folder)?;
    ensure!(
        needed <= free,
        "{} needs {} more, but its disk has {} free; {remedy}",
        folder.display(),
        DecimalBytes(needed),
        DecimalBytes(free)
    );
    Ok(())
}

/// Whether a file of the cache still has the SHA-256 that names it; `None` for any other file.
pub fn matches_cached_hash(path: &Path, progress: &Progress) -> Result<Option<bool>> {
    let check = || {
        let blob = fs::canonicalize(path)?;
        let name = blob.file_name().and_then(|name| name.to_str()).filter(|name| is_hex(name, 64));
        let Some(name) = name else { return Ok(None) };
        let mut hash = digest::Context::new(&digest::SHA256);
        hash_rest(&mut File::open(&blob)?, &mut hash, |read| progress.add(read))?;
        io::Result::Ok(Some(hex(hash.finish()) == name))
    };
    check().with_context(|| format!("cannot read {}", path.display()))
}

fn hash_rest(
    file: &mut File,
    hash: &mut digest::Context,
    mut advance: impl FnMut(u64),
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let read @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..read]);
        advance(read as u64);
    }
    Ok(())
}

fn partial_path(target: &Path) -> PathBuf {
    target.with_added_extension("incomplete")
}

/// How much of `target` earlier runs have fetched.
pub(crate) fn bytes_present(target: &Path, entry: &Entry) -> u64 {
    let len = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    if len(target) == entry.size { entry.size } else { len(&partial_path(target)).min(entry.size) }
}

pub(crate) fn fetch(
    http: &Http,
    url: &Url,
    name: &str,
    entry: &Entry,
    target: &Path,
    progress: &Progress,
) -> Result<()> {
    if fs::metadata(target).is_ok_and(|file| file.len() == entry.size) {
        progress.skip(entry.size);
        return Ok(());
    }
    create_parent(target)?;
    let mut partial = Partial::open(partial_path(target), entry, progress)?;
    // A bad start left by an earlier run, or a flipped bit, deserves one fresh try.
    for _ in 0..2 {
        http.retry(name, TRANSFER_RETRIES, || partial.extend(http, url))?;
        if partial.is_right() {
            return partial.finish(target);
        }
        tracing::warn!("{name} does not match its checksum; discarding it");
        partial.restart()?;
    }
    Err(anyhow!("it arrived twice with the wrong checksum; check HF_ENDPOINT and any proxy"))
}

/// The start of a file, with the hash of what it holds so far.
struct Partial<'a> {
    path: PathBuf,
    file: File,
    entry: &'a Entry,
    len: u64,
    /// The most that it has held, so that bytes fetched twice count as progress once.
    furthest: u64,
    hash: digest::Context,
    progress: &'a Progress,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, entry: &'a Entry, progress: &'a Progress) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&path);
        let mut file = file.with_context(|| cannot_write(&path))?;
        let (mut hash, mut len) = (empty_hash(entry), 0);
        hash_rest(&mut file, &mut hash, |read| len += read)?;
        let furthest = len.min(entry.size);
        progress.skip(furthest);
        Ok(Self { path, file, entry, len, furthest, hash, progress })
    }

    /// Fetches the rest.
    fn extend(&mut self, http: &Http, url: &Url) -> Result<(), Failure> {
        let size = self.entry.size;
        if self.len >= size {
            return Ok(());
        }
        let response = http.get(url, (self.len > 0).then_some((self.len, size - self.len)))?;
        match body_offset(&response)? {
            offset if offset == self.len => {}
            0 => self.restart()?,
            _ => return Err(anyhow!("the server sent the wrong range; check HF_ENDPOINT").into()),
        }
        let before = self.furthest;
        let mut body = response.take(size - self.len);
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.len < size {
            match body.read(&mut buffer) {
                Ok(0) => {
                    let error = anyhow!("the reply ended after {} of {size} bytes", self.len);
                    return Err(Failure::broken(error, self.furthest > before));
                }
                Ok(read) => self.append(&buffer[..read])?,
                Err(error) => return Err(Failure::broken(error, self.furthest > before)),
            }
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| cannot_write(&self.path))?;
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
        self.progress.add(self.len.saturating_sub(self.furthest));
        self.furthest = self.furthest.max(self.len);
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        // Windows cannot shorten a file through a handle that appends.
        File::create(&self.path).with_context(|| cannot_write(&self.path))?;
        (self.len, self.hash) = (0, empty_hash(self.entry));
        Ok(())
    }

    fn is_right(&self) -> bool {
        hex(self.hash.clone().finish()) == self.entry.hash()
    }

    fn finish(self, target: &Path) -> Result<()> {
        self.file.sync_all().with_context(|| cannot_write(&self.path))?;
        drop(self.file);
        fs::rename(&self.path, target).with_context(|| cannot_write(target))
    }
}

fn empty_hash(entry: &Entry) -> digest::Context {
    match entry.lfs_sha256 {
        Some(_) => digest::Context::new(&digest::SHA256),
        None => git_blob_hash(entry.size),
    }
}

pub(crate) fn git_blob_hash(size: u64) -> digest::Context {
    let mut hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {size}\0").as_bytes());
    hash
}

pub(crate) fn hex(digest: digest::Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; make room on that disk, then repeat the command", path.display())
}
