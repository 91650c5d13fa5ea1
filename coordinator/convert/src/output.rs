//! The folder being written: whose it is, what is done, and how it is finished.
//!
//! The journal lists finished jobs with their checksums. A later run believes a line only after
//! reading those bytes back, so nothing needs syncing until the end and a power cut costs only
//! what it lost.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{
    CONFIG_FILE, CONTAINER_VERSION, Extent, JOURNAL_FILE, MANIFEST_FILE, Manifest,
};
use coli_gguf::MMPROJ_FILE;
use coli_models::Quant;
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::layout::{Checksums, Layout, OutputFile, listed_checksums};
use crate::source::{STAGING_FOLDER, SUPPORT_FILES};

/// What operating systems leave in a folder that their user thinks empty.
const LITTER: [&str; 4] = [".DS_Store", "lost+found", "Thumbs.db", "desktop.ini"];
const READ_BYTES: usize = 1 << 20;

/// The folder holds something other than the conversion that was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{} holds {what}; name another folder, or delete it", folder.display())]
pub(crate) struct Occupied {
    folder: PathBuf,
    what: String,
}

impl Occupied {
    pub fn new(folder: &Path, what: impl Into<String>) -> Self {
        Self { folder: folder.to_owned(), what: what.into() }
    }

    pub fn by_another_model(folder: &Path) -> Self {
        Self::new(folder, "the conversion of another model or revision")
    }
}

/// Which conversion a folder holds. It is a line of the journal, and has the manifest's fields.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub coli_container: u32,
    pub quant: String,
    pub source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checked_source: Option<String>,
}

impl Identity {
    pub fn new(quant: Quant, source: String) -> Self {
        let quant = quant.to_string();
        Self { coli_container: CONTAINER_VERSION, quant, source, checked_source: None }
    }

    /// The best fingerprint of the source that is known.
    pub fn full_source(&self) -> &str {
        self.checked_source.as_ref().unwrap_or(&self.source)
    }

    /// `checksums` must have an entry for every job.
    pub fn manifest(&self, layout: &Layout, checksums: &Checksums) -> Manifest {
        Manifest {
            checked_source: self.checked_source.clone(),
            ..layout.manifest(&self.quant, &self.source, checksums)
        }
    }
}

/// What earlier runs have recorded in a folder.
#[derive(Default)]
pub(crate) struct Contents {
    pub identity: Option<Identity>,
    pub checksums: Checksums,
    /// Whether one of them got as far as the manifest.
    pub is_finished: bool,
}

impl Contents {
    pub fn read(folder: &Path) -> Result<Self> {
        // Windows refuses to read a locked journal, so `Output::claim` looks again.
        Self::with_journal(folder, &fs::read(folder.join(JOURNAL_FILE)).unwrap_or_default())
    }

    fn with_journal(folder: &Path, journal: &[u8]) -> Result<Self> {
        let manifest =
            Manifest::read(folder).map_err(|error| match error.is::<serde_json::Error>() {
                true => Occupied::new(folder, format!("a damaged {MANIFEST_FILE}")).into(),
                false => error,
            })?;
        let mut contents = manifest.map_or_else(Self::default, |manifest| {
            let checksums = listed_checksums(&manifest);
            let Manifest { coli_container, quant, source, checked_source, .. } = manifest;
            let identity = Identity { coli_container, quant, source, checked_source };
            Self { identity: Some(identity), checksums, is_finished: true }
        });
        // A line that is neither kind was torn by a kill.
        for line in journal.split(|&byte| byte == b'\n') {
            if let Ok((key, checksum)) = serde_json::from_slice(line) {
                contents.checksums.insert(key, checksum);
            } else if let Ok(identity) = serde_json::from_slice::<Identity>(line) {
                ensure!(
                    identity.coli_container == CONTAINER_VERSION,
                    "a newer coli began the conversion in {}; upgrade coli",
                    folder.display()
                );
                contents.identity = Some(identity);
            }
        }
        Ok(contents)
    }
}

/// A file that goes beside the weights, such as the tokenizer.
pub(crate) struct SupportFile {
    pub name: &'static str,
    pub bytes: Vec<u8>,
}

pub(crate) struct Output<'a> {
    pub folder: &'a Path,
    pub files: &'a [OutputFile],
    /// Locked for as long as it is open.
    journal: Mutex<File>,
}

impl<'a> Output<'a> {
    /// Takes the folder for the conversion `identity`, after waiting for any other process that
    /// has it. The caller has looked at it before, as `seen`, and found `vetted` to be right.
    /// Returns the checksums of all the work that may be kept.
    pub fn claim(
        folder: &'a Path,
        files: &'a [OutputFile],
        identity: &Identity,
        seen: &Contents,
        mut vetted: Checksums,
    ) -> Result<(Self, Checksums)> {
        fs::create_dir_all(folder).with_context(|| {
            format!("cannot create {}; name a writable place", folder.display())
        })?;
        let mut journal = lock_journal(folder).with_context(|| {
            format!("cannot write in {}; name a writable place", folder.display())
        })?;
        let mut text = Vec::new();
        journal.read_to_end(&mut text)?;
        let found = Contents::with_journal(folder, &text)?;
        let output = Self { folder, files, journal: Mutex::new(journal) };
        if found.identity.as_ref() == Some(identity) {
            vetted.extend(found.checksums);
        } else if found.identity != seen.identity {
            output.abandon_if_unused();
            return Err(Occupied::by_another_model(folder).into());
        }
        // The line break in front ends a torn line.
        output.append(format!("\n{}", serde_json::to_string(identity)?))?;
        Ok((output, vetted))
    }

    /// Leaves no claim on a folder in which nothing was written, and no mark on a finished one.
    pub fn abandon_if_unused(self) {
        let has = |name: &str| self.folder.join(name).exists();
        if has(CONFIG_FILE) || !self.files.iter().any(|file| has(&file.name)) {
            let _ = fs::remove_file(self.folder.join(JOURNAL_FILE));
        }
    }

    /// Gives every file its header and its length. One that has them is not touched, because a
    /// server may be reading it.
    pub fn create_files(&self) -> Result<()> {
        self.files.iter().enumerate().try_for_each(|(index, OutputFile { header, len, .. })| {
            self.change(index, |file| {
                let mut found = vec![0; header.len()];
                let has_header =
                    coli_host::read_exact_at(file, &mut found, 0).is_ok() && found == *header;
                if has_header && file.metadata()?.len() == *len {
                    return Ok(());
                }
                coli_host::write_all_at(file, header, 0).and_then(|()| file.set_len(*len))
            })
        })
    }

    /// Writes `bytes` at `start` within `extent`.
    pub fn write(&self, extent: Extent, start: u64, bytes: &[u8]) -> Result<()> {
        self.change(extent.file, |file| coli_host::write_all_at(file, bytes, extent.offset + start))
    }

    pub fn record(&self, key: &str, checksum: u64) -> Result<()> {
        self.append(serde_json::to_string(&(key, checksum))?)
    }

    /// The config comes last, since no program opens a model without it.
    pub fn finish(self, manifest: &Manifest, mut support: Vec<SupportFile>) -> Result<()> {
        (0..self.files.len())
            .into_par_iter()
            .try_for_each(|file| self.change(file, coli_host::sync))?;
        support.push(SupportFile { name: MANIFEST_FILE, bytes: serde_json::to_vec(manifest)? });
        support.sort_by_key(|file| file.name == CONFIG_FILE);
        for SupportFile { name, bytes } in support {
            coli_host::write_atomic(&self.folder.join(name), &bytes)?;
        }
        let _ = fs::remove_dir_all(self.folder.join(STAGING_FOLDER));
        let journal = self.folder.join(JOURNAL_FILE);
        match fs::remove_file(&journal) {
            // A run that waited for the lock finds the journal removed already.
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| cannot_write(&journal))
            }
            _ => Ok(()),
        }
    }

    fn change(&self, file: usize, change: impl Fn(&File) -> io::Result<()>) -> Result<()> {
        let path = self.folder.join(&self.files[file].name);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        file.and_then(|file| change(&file)).with_context(|| cannot_write(&path))
    }

    fn append(&self, line: String) -> Result<()> {
        let written = self.journal.lock().write_all((line + "\n").as_bytes());
        written.with_context(|| cannot_write(&self.folder.join(JOURNAL_FILE)))
    }
}

/// The checksum of what is in one of the folder's `files` now, if it can be read.
pub(crate) fn checksum(folder: &Path, files: &[OutputFile], extent: Extent) -> Option<u64> {
    let file = File::open(folder.join(&files[extent.file].name)).ok()?;
    let (mut hash, mut buffer) = (Xxh3::new(), vec![0; READ_BYTES.min(extent.len as usize)]);
    for offset in (extent.offset..extent.end()).step_by(READ_BYTES) {
        let piece = &mut buffer[..READ_BYTES.min((extent.end() - offset) as usize)];
        coli_host::read_exact_at(&file, piece, offset).ok()?;
        hash.update(piece);
    }
    Some(hash.digest())
}

/// Refuses a folder that holds anything which a conversion would not have written.
pub(crate) fn ensure_ours(folder: &Path, files: &[OutputFile]) -> Result<()> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
    // The journal is looked for last and the manifest after it, as another process may be writing.
    let begun = [JOURNAL_FILE, MANIFEST_FILE].iter().any(|name| folder.join(name).exists());
    let fixed =
        SUPPORT_FILES.into_iter().chain([JOURNAL_FILE, MANIFEST_FILE, MMPROJ_FILE, STAGING_FOLDER]);
    let tops = fixed.filter_map(|name| name.split('/').next());
    let ours: Vec<_> = tops.chain(files.iter().map(|file| &*file.name)).collect();
    let is_partial = |name: &str| name.ends_with(".tmp") || name.ends_with(".incomplete");
    for name in names.iter().map(|name| name.to_string_lossy()) {
        let is_ours = |own: &&str| name == *own || (name.starts_with(own) && is_partial(&name));
        // Another model may have other layers; its conversion is refused later, by its identity.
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

/// On a file system without locks, the checksums still catch two writers.
fn lock_journal(folder: &Path) -> io::Result<File> {
    let path = folder.join(JOURNAL_FILE);
    let journal = File::options().read(true).append(true).create(true).open(path)?;
    if let Err(TryLockError::WouldBlock) = journal.try_lock() {
        tracing::info!("another process is converting into {}; waiting for it", folder.display());
        journal.lock()?;
    }
    Ok(journal)
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {}; make room on that disk and repeat the command, which resumes",
        path.display()
    )
}
