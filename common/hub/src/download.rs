//! One file's bytes from the hub. A transfer resumes where it broke off, and a whole file gets
//! its name only when its hash is right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use coli_host::progress::Progress;
use reqwest::Url;
use reqwest::blocking::Response;

use crate::hash::{BUFFER_BYTES, Hasher};
use crate::http::{Http, StorageAddress, body_offset};
use crate::listing::Entry;
use crate::retry::{Failure, TRANSFER_RETRIES};

/// A bad start that an earlier run left, or a flipped bit, deserves one fresh try.
const CHECKSUM_ATTEMPTS: usize = 2;
const WRONG_TWICE: &str =
    "it arrived twice with the wrong checksum; check HF_ENDPOINT and any proxy";

/// Where the bytes of `target` gather until they are all there.
pub fn incomplete_path(target: &Path) -> PathBuf {
    target.with_added_extension("incomplete")
}

/// The error for a download that could not be written.
pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; make room, or check the permissions, and try again", path.display())
}

/// Opens or creates a file, and keeps what it holds. Windows neither shortens, syncs nor locks a
/// file through a handle that may only append.
pub(crate) fn open_to_update(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(parent).with_context(|| cannot_write(parent))
}

/// A file of one commit on the hub.
pub(crate) struct HubFile<'a> {
    pub(crate) http: &'a Http,
    pub(crate) name: &'a str,
    pub(crate) entry: &'a Entry,
    pub(crate) url: Url,
    pub(crate) storage: &'a StorageAddress,
}

impl HubFile<'_> {
    /// Downloads the file, and then replaces whatever is at `target`.
    pub(crate) fn save(&self, target: &Path, progress: &Progress) -> Result<()> {
        create_parent(target)?;
        let mut partial = Partial::open(incomplete_path(target), self, progress)?;
        for _ in 0..CHECKSUM_ATTEMPTS {
            self.http.retry(self.name, TRANSFER_RETRIES, || partial.extend())?;
            if partial.hasher.matches() {
                return partial.finish(target);
            }
            tracing::warn!("{} does not match its checksum; discarding it", self.name);
            partial.restart()?;
        }
        bail!(WRONG_TWICE)
    }

    /// Downloads the file into memory.
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.entry.size as usize];
        for _ in 0..CHECKSUM_ATTEMPTS {
            self.read_at(0, &mut bytes)?;
            let mut hasher = self.hasher();
            hasher.update(&bytes);
            if hasher.matches() {
                return Ok(bytes);
            }
        }
        bail!(WRONG_TWICE)
    }

    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (mut filled, end) = (0, offset + buffer.len() as u64);
        self.http.retry(self.name, TRANSFER_RETRIES, || {
            let (before, start) = (filled, offset + filled as u64);
            if start == end {
                return Ok(());
            }
            let mut response = self.request(start..end)?;
            if body_offset(&response)? != start {
                let advice = "the server ignores byte ranges; download the whole model instead";
                return Err(anyhow!(advice).into());
            }
            while filled < buffer.len() {
                filled += read_some(&mut response, &mut buffer[filled..], filled > before)?;
            }
            Ok(())
        })
    }

    fn request(&self, range: Range<u64>) -> Result<Response, Failure> {
        match range == (0..self.entry.size) {
            true => self.http.get(&self.url),
            false => self.http.get_range(&self.url, self.storage, range),
        }
    }

    fn hasher(&self) -> Hasher<'_> {
        Hasher::new(self.entry.hash(), self.entry.size)
    }
}

/// Reads at least one byte. `advanced` says whether this reply has gained any ground so far.
fn read_some(body: &mut impl Read, buffer: &mut [u8], advanced: bool) -> Result<usize, Failure> {
    match body.read(buffer) {
        Ok(0) => Err(Failure::broken(anyhow!("the reply ended early"), advanced)),
        result => result.map_err(|error| Failure::broken(error, advanced)),
    }
}

/// The start of a file, with the hash of what it holds so far.
struct Partial<'a> {
    path: PathBuf,
    file: File,
    source: &'a HubFile<'a>,
    len: u64,
    /// The most that it has held, so that bytes fetched twice count as progress once.
    furthest: u64,
    hasher: Hasher<'a>,
    progress: &'a Progress,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, source: &'a HubFile<'a>, progress: &'a Progress) -> Result<Self> {
        let mut file = open_to_update(&path).with_context(|| cannot_write(&path))?;
        let (mut hasher, mut len) = (source.hasher(), 0);
        hasher.read(&mut file, |read| len += read)?;
        let furthest = len.min(source.entry.size);
        progress.skip(furthest);
        Ok(Self { path, file, source, len, furthest, hasher, progress })
    }

    /// Fetches the rest.
    fn extend(&mut self) -> Result<(), Failure> {
        let size = self.source.entry.size;
        if self.len >= size {
            return Ok(());
        }
        let response = self.source.request(self.len..size)?;
        match body_offset(&response)? {
            offset if offset == self.len => {}
            0 => self.restart()?,
            _ => return Err(anyhow!("the server sent the wrong range; check HF_ENDPOINT").into()),
        }
        let before = self.furthest;
        let mut body = response.take(size - self.len);
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.len < size {
            let read = read_some(&mut body, &mut buffer, self.furthest > before)?;
            self.append(&buffer[..read])?;
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| cannot_write(&self.path))?;
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        self.progress.add(self.len.saturating_sub(self.furthest));
        self.furthest = self.furthest.max(self.len);
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        let emptied = self.file.set_len(0).and_then(|()| self.file.rewind());
        emptied.with_context(|| cannot_write(&self.path))?;
        (self.len, self.hasher) = (0, self.source.hasher());
        Ok(())
    }

    fn finish(self, target: &Path) -> Result<()> {
        coli_host::sync(&self.file).with_context(|| cannot_write(&self.path))?;
        drop(self.file);
        coli_host::rename(&self.path, target).with_context(|| cannot_write(target))
    }
}
