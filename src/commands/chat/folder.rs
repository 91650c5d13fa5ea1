//! The saved conversations: one file each in the state folder's `chats/`, and a folder of images.
//!
//! A process writes or deletes a conversation only while it holds the lock on `NAME.lock`, so two
//! chats never overwrite each other.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Utc};
use coli_engine::scheduler;
use coli_image::Image;
use xxhash_rust::xxh3::xxh3_64;

use super::transcript::{self, Album, PartnerName, Transcript, VERSION};

pub struct ChatFolder {
    state_dir: PathBuf,
    path: PathBuf,
    /// The locks are kept until the process ends, since it may write a conversation's prefixes
    /// until then.
    held: HashMap<String, File>,
}

impl ChatFolder {
    /// Creates the folder if need be, migrates what version 1 left and warns of unreadable files.
    pub fn open(state_dir: PathBuf) -> Result<Self> {
        let path = state_dir.join("chats");
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        (builder.recursive(true).create(&path).and_then(|()| path.read_dir()))
            .with_context(|| format!("cannot keep conversations in {}", path.display()))?;
        let folder = Self { state_dir, path, held: HashMap::new() };
        for name in folder.names() {
            if let Err(error) = folder.read(&name).and_then(|saved| folder.migrate(saved)) {
                tracing::warn!("leaving conversation {name} as it is: {error:#}");
            }
        }
        Ok(folder)
    }

    /// The conversations that can be read, with the one used last at the end.
    pub fn all(&self) -> Vec<Transcript> {
        let mut all: Vec<_> = self.names().iter().filter_map(|name| self.read(name).ok()).collect();
        all.sort_by_key(|transcript| transcript.saved_at_ms);
        all
    }

    /// Reads a conversation, and keeps other processes from changing it.
    pub fn take(&mut self, name: &str) -> Result<Transcript> {
        self.hold_saved(name)?;
        self.read(name)
    }

    /// The images of a conversation. It can go on without one that is lost, so that is a warning.
    pub fn album(&self, transcript: &Transcript) -> Album {
        let folder = self.file(&transcript.name, "images");
        let read = |name: &str| {
            let warn =
                |error: &anyhow::Error| tracing::warn!("{error:#}; the chat goes on without it");
            // A name in an edited file must not reach outside the folder.
            let image = Image::read(&folder.join(Path::new(name).file_name()?));
            Some((name.to_owned(), image.inspect_err(warn).ok()?))
        };
        transcript.images().into_iter().filter_map(read).collect()
    }

    pub fn save(&mut self, transcript: &mut Transcript, album: &Album) -> Result<()> {
        self.hold(&transcript.name)?;
        let folder = self.file(&transcript.name, "images");
        for image in transcript.images().into_iter().filter_map(|name| album.get(name)) {
            let path = folder.join(transcript::image_name(image));
            if !path.metadata().is_ok_and(|file| file.len() == image.bytes().len() as u64) {
                coli_host::write_private(&path, image.bytes())?;
            }
        }
        transcript.saved_at_ms = Utc::now().timestamp_millis();
        self.write(transcript)
    }

    /// Records `partner` in the conversations from version 1 that were held with it. `recogniser`
    /// reads the weights, so it is called only if there are conversations without a model.
    pub fn adopt<F: Fn(&str) -> bool>(
        &self,
        partner: &PartnerName,
        recogniser: impl FnOnce() -> F,
    ) {
        let mut orphans = self.all();
        orphans.retain(|transcript| transcript.partner.is_none());
        let Some(is_its_key) = (!orphans.is_empty()).then(recogniser) else { return };
        orphans.retain(|transcript| transcript.release_key.as_deref().is_some_and(&is_its_key));
        for Transcript { name, .. } in orphans {
            let adopted = self.lock(&name).and_then(|_lock| {
                self.write(&Transcript { partner: Some(partner.clone()), ..self.read(&name)? })
            });
            if let Err(error) = adopted {
                tracing::warn!("cannot record the model of conversation {name}: {error:#}");
            }
        }
    }

    /// Deletes the conversation's own file last, so that a failure can be retried. `forget_at` is
    /// given the address of each server that may hold its prefixes.
    pub fn delete(&mut self, name: &str, forget_at: impl Fn(&str) -> Result<()>) -> Result<()> {
        self.hold_saved(name)?;
        scheduler::forget(&self.state_dir, name)?;
        // A damaged file can be deleted too, though it cannot say what else belongs to it.
        if let Ok(mut transcript) = self.read(name) {
            while let Some(url) = transcript.servers.pop_first() {
                forget_at(&url)?;
                // The next server may want another key, and so another run.
                self.write(&transcript)?;
            }
            self.remove_from_release_history(&transcript)?;
        }
        let images = self.file(name, "images");
        if images.exists() {
            fs::remove_dir_all(&images)
                .with_context(|| format!("cannot delete {}", images.display()))?;
        }
        remove(&self.file(name, "json"))?;
        remove(&self.file(name, "lock"))
    }

    /// The input history of version 1, in rustyline's format. Nothing is added to it: newer lines
    /// come from the conversations themselves, and so are deleted with them.
    pub fn release_history(&self) -> PathBuf {
        self.path.join("history")
    }

    fn remove_from_release_history(&self, transcript: &Transcript) -> Result<()> {
        let path = self.release_history();
        if !path.exists() {
            return Ok(());
        }
        let escape = |text: String| text.replace('\\', r"\\").replace('\n', r"\n");
        let typed: HashSet<_> = transcript.typed().map(escape).collect();
        let history = coli_host::text::read(&path)?;
        let kept = history.lines().filter(|line| !typed.contains(*line));
        coli_host::write_private(
            &path,
            kept.flat_map(|line| [line, "\n"]).collect::<String>().as_bytes(),
        )
    }

    /// Gives a conversation of version 1 a name of its own. The name follows from the file, so a
    /// migration that is interrupted or runs twice makes one copy.
    fn migrate(&self, old: Transcript) -> Result<()> {
        if old.version == VERSION {
            return Ok(());
        }
        let path = self.file(&old.name, "json");
        let saved_at: DateTime<Utc> = path.metadata()?.modified()?.into();
        let new = Transcript {
            name: transcript::name_from(xxh3_64(&serde_json::to_vec(&(&old.name, &old))?)),
            version: VERSION,
            release_key: Some(old.name),
            saved_at_ms: saved_at.timestamp_millis(),
            ..old
        };
        let _lock = self.lock(&new.name)?;
        if !self.file(&new.name, "json").exists() {
            self.write(&new)?;
        }
        remove(&path)
    }

    fn names(&self) -> Vec<String> {
        let entries = self.path.read_dir().into_iter().flatten().flatten();
        let name = |entry: fs::DirEntry| {
            Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned())
        };
        entries.filter_map(name).collect()
    }

    fn file(&self, name: &str, extension: &str) -> PathBuf {
        self.path.join(format!("{name}.{extension}"))
    }

    fn read(&self, name: &str) -> Result<Transcript> {
        let path = self.file(name, "json");
        let saved: Transcript = serde_json::from_str(&coli_host::text::read(&path)?)
            .with_context(|| format!("{} is damaged; mend it or --delete it", path.display()))?;
        ensure!(
            (1..=VERSION).contains(&saved.version),
            "{} has version {}, and this coli reads up to {VERSION}; upgrade coli",
            path.display(),
            saved.version
        );
        Ok(Transcript { name: name.to_owned(), ..saved })
    }

    fn write(&self, transcript: &Transcript) -> Result<()> {
        let path = self.file(&transcript.name, "json");
        coli_host::write_private(&path, &serde_json::to_vec_pretty(transcript)?)
    }

    /// As [`Self::hold`], for a name from the user, which must not reach outside the folder.
    fn hold_saved(&mut self, name: &str) -> Result<()> {
        ensure!(
            self.names().iter().any(|saved| saved == name),
            "there is no conversation {name:?} in {}; see `coli chat --list`",
            self.path.display()
        );
        self.hold(name)
    }

    fn hold(&mut self, name: &str) -> Result<()> {
        if !self.held.contains_key(name) {
            self.held.insert(name.to_owned(), self.lock(name)?);
        }
        Ok(())
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.file(name, "lock");
        let file =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        // On a file system without locks, saving unguarded loses less than not saving.
        let is_held_elsewhere = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_held_elsewhere, "conversation {name} is in use by another chat");
        Ok(file)
    }
}

fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))
}
