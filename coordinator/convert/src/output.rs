//! The folder being written: whose it is, what is done, and how it is finished.
//!
//! The journal lists finished jobs with their checksums. A later run believes a line only after
//! reading those bytes back, so nothing needs syncing until the end and a power cut costs only
//! what it lost.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::{
    CONFIG_FILE, CONTAINER_VERSION, Extent, JOURNAL_FILE, MANIFEST_FILE, Manifest,
};
use coli_host::json;
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::layout::{Checksums, OutputFile, listed_checksums};
use crate::source::SUPPORT_FILES;

/// Where the shards of a hub model wait for their turn.
pub(super) const STAGING_FOLDER: &str = "coli-shards";
/// What operating systems leave in a folder that their user thinks empty.
const LITTER: [&str; 4] = [".DS_Store", "lost+found", "Thumbs.db", "desktop.ini"];
const READ_BYTES: usize = 1 << 20;
const LOCK_POLL: Duration = Duration::from_millis(200);
/// How long another converter may hold the folder without finishing a job: one slow shard.
const LOCK_PATIENCE: Duration = Duration::from_secs(1800);

/// Which conversion a folder holds; the journal's first line.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    coli_container: u32,
    pub quant: String,
    pub source: String,
}

impl Identity {
    pub fn new(quant: String, source: String) -> Self {
        Self { coli_container: CONTAINER_VERSION, quant, source }
    }

    fn ensure_is(&self, found: &Self, folder: &Path) -> Result<()> {
        let what = match found.source == self.source {
            true => format!("this model converted to {}", found.quant),
            false => "the conversion of another model or revision".to_owned(),
        };
        ensure!(
            found == self,
            "{} holds {what}; name another folder, or delete it",
            folder.display()
        );
        Ok(())
    }
}

pub(super) struct Output<'a> {
    folder: &'a Path,
    files: &'a [OutputFile],
    /// Locked for as long as it is open.
    journal: Mutex<File>,
}

impl<'a> Output<'a> {
    /// Takes a folder that is new, empty, or an earlier run's of this same conversion. Returns the
    /// checksums that such a run recorded.
    pub fn claim(
        folder: &'a Path,
        files: &'a [OutputFile],
        identity: &Identity,
    ) -> Result<(Self, Checksums)> {
        fs::create_dir_all(folder).with_context(|| {
            format!("cannot create {}; name a writable place", folder.display())
        })?;
        ensure_ours(folder, files)?;
        finished_checksums(folder, identity)?;
        let path = folder.join(JOURNAL_FILE);
        let journal = File::options().read(true).append(true).create(true).open(&path);
        let mut journal = journal.with_context(|| {
            format!("cannot write in {}; name a writable place", folder.display())
        })?;
        wait_for_lock(&journal, folder)?;

        let mut text = Vec::new();
        journal.read_to_end(&mut text)?;
        let mut lines = text.split(|&byte| byte == b'\n');
        let found = lines.find_map(|line| serde_json::from_slice::<Identity>(line).ok());
        let mut checksums = finished_checksums(folder, identity)?;
        checksums
            .extend(lines.filter_map(|line| serde_json::from_slice::<(String, u64)>(line).ok()));
        let output = Self { folder, files, journal: Mutex::new(journal) };
        if !text.is_empty() && !text.ends_with(b"\n") {
            output.append(String::new())?;
        }
        match found {
            Some(found) => identity.ensure_is(&found, folder)?,
            None => output.append(serde_json::to_string(identity)?)?,
        }
        Ok((output, checksums))
    }

    /// Leaves no claim on a folder in which nothing was written, and no mark on a finished one.
    pub fn abandon_if_unused(self) {
        let has = |name: &str| self.folder.join(name).exists();
        if has(CONFIG_FILE) || !self.files.iter().any(|file| has(&file.name)) {
            let _ = fs::remove_file(self.folder.join(JOURNAL_FILE));
        }
    }

    /// Gives every file its header and its length.
    pub fn create_files(&self) -> Result<()> {
        (0..self.files.len()).try_for_each(|file| {
            let OutputFile { header, len, .. } = &self.files[file];
            self.change(file, |file| {
                coli_host::write_all_at(file, header, 0).and_then(|()| file.set_len(*len))
            })
        })
    }

    /// Writes `bytes` at `start` within `extent`.
    pub fn write(&self, extent: Extent, start: u64, bytes: &[u8]) -> Result<()> {
        self.change(extent.file, |file| coli_host::write_all_at(file, bytes, extent.offset + start))
    }

    /// The checksum of what is there now, if it can be read.
    pub fn checksum(&self, extent: Extent) -> Option<u64> {
        let file = File::open(self.folder.join(&self.files[extent.file].name)).ok()?;
        let (mut hash, mut buffer) = (Xxh3::new(), vec![0; READ_BYTES.min(extent.len as usize)]);
        for offset in (extent.offset..extent.end()).step_by(READ_BYTES) {
            let piece = &mut buffer[..READ_BYTES.min((extent.end() - offset) as usize)];
            coli_host::read_exact_at(&file, piece, offset).ok()?;
            hash.update(piece);
        }
        Some(hash.digest())
    }

    pub fn record(&self, key: &str, checksum: u64) -> Result<()> {
        self.append(serde_json::to_string(&(key, checksum))?)
    }

    /// The config comes last, since no program opens a model without it.
    pub fn finish(self, manifest: &Manifest, mut support: Vec<(&str, Vec<u8>)>) -> Result<()> {
        (0..self.files.len())
            .into_par_iter()
            .try_for_each(|file| self.change(file, File::sync_all))?;
        support.push((MANIFEST_FILE, serde_json::to_vec(manifest)?));
        support.sort_by_key(|(name, _)| *name == CONFIG_FILE);
        for (name, bytes) in support {
            coli_host::write_atomic(&self.folder.join(name), &bytes)?;
        }
        let _ = fs::remove_dir_all(self.folder.join(STAGING_FOLDER));
        // A run that waited for the lock finds the journal removed already.
        let journal = self.folder.join(JOURNAL_FILE);
        let _ = fs::remove_file(&journal);
        ensure!(!journal.exists(), cannot_write(&journal));
        Ok(())
    }

    fn change(&self, file: usize, change: impl Fn(&File) -> std::io::Result<()>) -> Result<()> {
        let path = self.folder.join(&self.files[file].name);
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        file.and_then(|file| change(&file)).with_context(|| cannot_write(&path))
    }

    fn append(&self, line: String) -> Result<()> {
        let written = self.journal.lock().write_all((line + "\n").as_bytes());
        written.with_context(|| cannot_write(&self.folder.join(JOURNAL_FILE)))
    }
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {}; make room on that disk and repeat the command, which resumes",
        path.display()
    )
}

fn finished_checksums(folder: &Path, identity: &Identity) -> Result<Checksums> {
    let path = folder.join(MANIFEST_FILE);
    if !path.exists() {
        return Ok(Checksums::new());
    }
    let manifest = Manifest::parse(&json::read_text(&path)?).with_context(|| {
        format!("cannot reuse {}; name another folder, or delete it", folder.display())
    })?;
    identity.ensure_is(&Identity::new(manifest.quant.clone(), manifest.source.clone()), folder)?;
    Ok(listed_checksums(&manifest))
}

fn ensure_ours(folder: &Path, files: &[OutputFile]) -> Result<()> {
    let begun = [JOURNAL_FILE, MANIFEST_FILE].iter().any(|name| folder.join(name).exists());
    let fixed = SUPPORT_FILES.into_iter().chain([JOURNAL_FILE, MANIFEST_FILE, STAGING_FOLDER]);
    let tops = fixed.filter_map(|name| name.split('/').next());
    let ours: Vec<_> = tops.chain(files.iter().map(|file| &*file.name)).collect();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        // The files of a conversion of another model are refused later, by that name.
        let is_ours =
            |own: &&str| name == *own || (name.starts_with(own) && name.ends_with(".tmp"));
        let expected = begun && (ours.iter().any(is_ours) || name.starts_with("experts-"));
        ensure!(
            expected || LITTER.contains(&&*name) || name.starts_with("._"),
            "{} holds {name}, which a conversion did not write; --model names the output, so give \
             a new or empty folder",
            folder.display()
        );
    }
    Ok(())
}

fn wait_for_lock(journal: &File, folder: &Path) -> Result<()> {
    let (mut seen, mut since) = (None, Instant::now());
    while let Err(TryLockError::WouldBlock) = journal.try_lock() {
        if seen.is_none() {
            tracing::info!(
                "another process is converting into {}; waiting for it",
                folder.display()
            );
        }
        let len = Some(journal.metadata()?.len());
        if len != seen {
            (seen, since) = (len, Instant::now());
        } else if since.elapsed() > LOCK_PATIENCE {
            bail!("a process holds {} but converts nothing; stop it", folder.display());
        }
        std::thread::sleep(LOCK_POLL);
    }
    Ok(())
}
