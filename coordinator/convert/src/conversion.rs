//! One conversion from start to end: keeping what an earlier run did, and doing the rest.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{CONFIG_FILE, Checkpoint};
use coli_gguf::KEYS_FILE;
use coli_host::ensure_space;
use coli_host::progress::Progress;
use coli_hub::Hub;
use coli_models::{Blueprint, Quant};
use indicatif::DecimalBytes;
use rayon::prelude::*;

use crate::layout::{Checksums, Job, Layout};
use crate::output::{self, Contents, Identity, Occupied, Output, SupportFile};
use crate::recipe::{Recipe, holds_experts};
use crate::source::{
    self, Approve, Mmproj, Pending, Remote, STAGING_FOLDER, SUPPORT_FILES, Source, with_connections,
};
use crate::staging::{Staged, Staging};
use crate::work;

/// What a conversion did.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// Of the source, in this run; 0 if an earlier run had left nothing to do.
    pub bytes_converted: u64,
    pub container_bytes: u64,
}

/// Converts a local model or a hub id into a container that stands alone. Repeating it resumes an
/// unfinished conversion and repairs a damaged one.
pub fn convert(model: &str, folder: &Path, quant: Quant, approve: Approve) -> Result<Summary> {
    let (source, staged) = match Source::parse(model)? {
        Source::Local(local) => (Checkpoint::open(&local)?, None),
        Source::Hub(id) => {
            let hub = Hub::from_env()?;
            match source::cached(&hub, &id) {
                Some(local) => (Checkpoint::open(&local)?, None),
                None => {
                    let remote = Remote::new(source::latest(&hub, &id)?)?;
                    let staged = Staged { remote, folder: folder.join(STAGING_FOLDER) };
                    (staged.remote.open_with(Box::new(staged.clone()))?, Some(staged))
                }
            }
        }
    };
    let source = Arc::new(source);
    let blueprint = Blueprint::new(&source)?;
    ensure!(
        holds_experts(&source, &blueprint)?,
        "{model} is a dense-only download; give --repo the hub id, which is converted shard by shard"
    );
    let recipe = Recipe::new(&source, &blueprint, quant, true)?.fitted_to(folder, &blueprint);
    let conversion = Conversion::new(&source, staged.as_ref(), &recipe)?;
    output::ensure_ours(folder, &conversion.layout.files)?;
    if let Some(Staged { remote, .. }) = &staged {
        approve(&Pending::new(remote, source.files().iter().map(|file| file.len).sum()))?;
    }
    conversion.run(folder, "make room, or give --model a folder on a larger disk")
}

pub(crate) struct Conversion<'a> {
    source: &'a Checkpoint,
    /// Present if the source is on the hub.
    staged: Option<&'a Staged>,
    quant: Quant,
    layout: Layout<'a>,
    mmproj: Option<Mmproj<'a>>,
}

impl<'a> Conversion<'a> {
    pub fn new(
        source: &'a Checkpoint,
        staged: Option<&'a Staged>,
        recipe: &'a Recipe,
    ) -> Result<Self> {
        let remote = staged.map(|staged| &staged.remote);
        // A copy of the dense weights alone is always used together with its source.
        let mmproj = Mmproj::of(source, remote).filter(|_| !recipe.experts.is_empty());
        Ok(Self {
            source,
            staged,
            quant: recipe.quant,
            layout: Layout::new(source, recipe)?,
            mmproj,
        })
    }

    /// Fails with [`Occupied`], and writes nothing, if the folder holds some other conversion.
    pub fn run(&self, folder: &Path, space_remedy: &str) -> Result<Summary> {
        let Self { source, layout, .. } = self;
        // A damaged norm in a source container must not be given a fresh checksum.
        source.verify_tensors()?;
        source.verify_tower()?;
        let support = self.support_files()?;
        let found = Contents::read(folder)?;
        let (identity, vetted) = self.vet(&found, folder)?;
        let (output, recorded) = Output::claim(folder, &layout.files, &identity, &found, vetted)?;
        let mut checksums = still_sound(&layout.jobs, &recorded, &output);
        let pending: Vec<_> =
            layout.jobs.iter().filter(|job| !checksums.contains_key(&job.key)).collect();

        let to_write: u64 = pending.iter().map(|job| job.writes.len).sum();
        let small: u64 = support.iter().map(|file| file.bytes.len() as u64).sum();
        let staging = self.staged.map(|staged| Staging::new(staged, source, &pending));
        let tower = self.mmproj.as_ref().map_or(Ok(0), Mmproj::len)?;
        let needed = to_write + small + tower + staging.as_ref().map_or(0, Staging::bytes_needed);
        if let Err(error) = ensure_space(folder, needed, space_remedy) {
            output.abandon_if_unused();
            return Err(error);
        }
        let bytes_converted = pending.iter().map(|job| job.bytes_read()).sum();
        if bytes_converted > 0 {
            let (from, to) = (DecimalBytes(bytes_converted), DecimalBytes(to_write));
            tracing::info!("converting {from} to {to} of {} in {}", self.quant, folder.display());
        }

        output.create_files()?;
        checksums.extend(self.work_through(&pending, staging, "converting", |job, advance| {
            let write = |start, bytes: &[u8]| output.write(job.writes, start, bytes);
            let checksum = work::run(job, source, write, advance)?;
            output.record(&job.key, checksum).map(|()| checksum)
        })?);
        self.mmproj.iter().try_for_each(|mmproj| mmproj.copy_into(folder))?;
        output.finish(&identity.manifest(layout, &checksums), support)?;
        // Another process may have claimed the folder already, and will note this itself.
        let _ = Checkpoint::open(folder).map(|container| container.note_sound());
        let container_bytes = layout.files.iter().map(|file| file.len).sum();
        Ok(Summary { bytes_converted, container_bytes })
    }

    /// Decides whether what the folder holds is this conversion. Returns the identity that it is
    /// to have, and the checksums that are known to follow from the source.
    fn vet(&self, found: &Contents, folder: &Path) -> Result<(Identity, Checksums)> {
        let own = Identity::new(self.quant, self.source.fingerprint()?);
        let Some(held) = &found.identity else { return Ok((own, Checksums::new())) };
        let is_same = held.full_source() == own.source;
        let is_alike = held.checked_source.is_none()
            && !is_same
            && held.source == with_connections(|| self.source.sampled_fingerprint())?;
        ensure!(is_same || is_alike, Occupied::by_another_model(folder));
        let what = format!("this model converted to {}", held.quant);
        ensure!(held.quant == own.quant, Occupied::new(folder, what));
        if is_same {
            return Ok((held.clone(), found.checksums.clone()));
        }
        let checksums = self.check_against_source(found, folder)?;
        // A finished container keeps its fingerprint, and with it the data that is stored under it.
        let adopted = Identity { checked_source: Some(own.source.clone()), ..held.clone() };
        Ok((if found.is_finished { adopted } else { own }, checksums))
    }

    /// A sampled fingerprint cannot tell a fine-tune from its base model. So work that is filed
    /// under one is done again in memory, and compared.
    fn check_against_source(&self, found: &Contents, folder: &Path) -> Result<Checksums> {
        let done = |job: &&Job| {
            found.checksums.contains_key(&job.key)
                || (found.is_finished && !self.layout.is_of_tower(job))
        };
        let jobs: Vec<_> = self.layout.jobs.iter().filter(done).collect();
        tracing::info!("checking once that {} was made from these weights", folder.display());
        // Staged shards go by name, and one model's must not be left for the other.
        let unstage = || self.staged.map(|staged| std::fs::remove_dir_all(&staged.folder));
        unstage();
        let staging = self.staged.map(|staged| Staging::new(staged, self.source, &jobs));
        self.work_through(&jobs, staging, "comparing with the weights", |job, advance| {
            let expected = work::run(job, self.source, |_, _| Ok(()), advance)?;
            // These containers list no checksum for a tensor that was copied as it is.
            let listed = found.checksums.get(&job.key).copied();
            let actual =
                listed.or_else(|| output::checksum(folder, &self.layout.files, job.writes));
            let what = format!("a conversion whose {} does not follow from these weights", job.key);
            ensure!(actual == Some(expected), Occupied::new(folder, what));
            Ok(expected)
        })
        .inspect_err(|_| drop(unstage()))
    }

    /// Takes the jobs shard by shard, and collects the checksums that `work` returns. While
    /// shards are downloading, that sets the pace and is the progress that is shown.
    fn work_through(
        &self,
        jobs: &[&Job],
        mut staging: Option<Staging>,
        label: &str,
        work: impl Fn(&Job, &dyn Fn(u64)) -> Result<u64> + Sync,
    ) -> Result<Checksums> {
        let (mut checksums, mut progress) = (Checksums::new(), None);
        for of_shard in jobs.chunk_by(|a, b| a.last_shard() == b.last_shard()) {
            if let Some(staging) = &mut staging {
                staging.advance_to(of_shard[0].last_shard())?;
            }
            if progress.is_none() && !staging.as_ref().is_some_and(Staging::is_downloading) {
                let left = jobs[checksums.len()..].iter().map(|job| job.bytes_read()).sum();
                progress = Some(Progress::bytes(label, left));
            }
            let advance = |bytes| progress.iter().for_each(|progress| progress.add(bytes));
            for wave in work::waves(of_shard) {
                let done = wave.par_iter().map(|job| Ok((job.key.clone(), work(job, &advance)?)));
                checksums.extend(done.collect::<Result<Vec<_>>>()?);
            }
        }
        Ok(checksums)
    }

    /// The config, the tokenizer, the chat template and the settings for images. They are read
    /// first, so that hours of work cannot fail at the end for want of one.
    fn support_files(&self) -> Result<Vec<SupportFile>> {
        if self.source.is_gguf() {
            return Ok(vec![
                SupportFile { name: CONFIG_FILE, bytes: serde_json::to_vec(self.source.config())? },
                SupportFile { name: KEYS_FILE, bytes: self.source.gguf_keys()? },
            ]);
        }
        let mut files = Vec::new();
        for name in SUPPORT_FILES {
            let path = self.source.folder().join(name);
            let bytes = match self.staged {
                Some(staged) => staged.remote.small_file(name)?,
                None => (path.exists().then(|| std::fs::read(&path)).transpose())
                    .with_context(|| format!("cannot read {}", path.display()))?,
            };
            files.extend(bytes.map(|bytes| SupportFile { name, bytes }));
        }
        Ok(files)
    }
}

/// The recorded checksums that the files still bear out.
fn still_sound(jobs: &[Job], recorded: &Checksums, output: &Output) -> Checksums {
    let claimed: Vec<_> = jobs.iter().filter(|job| recorded.contains_key(&job.key)).collect();
    let bytes = claimed.iter().map(|job| job.writes.len).sum();
    let progress = Progress::bytes("checking earlier work", bytes);
    let sound = claimed.into_par_iter().filter_map(|job| {
        let found = output::checksum(output.folder, output.files, job.writes);
        progress.add(job.writes.len);
        found.filter(|&found| found == recorded[&job.key]).map(|found| (job.key.clone(), found))
    });
    sound.collect()
}
