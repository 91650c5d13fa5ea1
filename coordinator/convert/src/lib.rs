//! Writing our own container: quantised dense matrices, and one kernel-ready record per expert.

mod layout;
mod output;
mod recipe;
pub mod safetensors;
pub mod source;
mod staging;
mod work;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{CONFIG_FILE, Checkpoint};
use coli_host::progress::Progress;
use coli_hub::{Hub, ensure_space};
use coli_models::model::{Blueprint, Quant};
use indicatif::DecimalBytes;
use rayon::prelude::*;

use self::layout::{Checksums, Job, Layout};
use self::output::{Identity, Output, STAGING_FOLDER};
use self::recipe::Recipe;
use self::staging::{Staged, Staging};
use crate::source::{Remote, SUPPORT_FILES, Source, with_connections};

pub use self::recipe::{as_records, rewrites_experts};

/// What a conversion did.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// Of the source, in this run; 0 if an earlier run had left nothing to do.
    pub bytes_converted: u64,
    pub container_bytes: u64,
}

/// Converts a folder or a hub id into a container that stands alone. Repeating it resumes an
/// unfinished conversion and repairs a damaged one.
pub fn convert(model: &str, folder: &Path, quant: Quant) -> Result<Summary> {
    let (source, staged) = match Source::parse(model)? {
        Source::Folder(local) => (source::open(&local)?, None),
        Source::Hub(id) => {
            let hub = Hub::from_env()?;
            match source::cached(&hub, &id) {
                Some(local) => (source::open(&local)?, None),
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
    let recipe = Recipe::new(&blueprint, quant, true)?;
    let identity = Identity::new(quant.to_string(), with_connections(|| source.fingerprint())?);
    let conversion = Conversion { source: &source, staged: staged.as_ref(), folder, identity };
    conversion.run(&recipe, "make room, or give --model a folder on a larger disk")
}

/// The container that `--quant` runs from, converted into the state folder on first use.
///
/// If its manifest lists no experts, they stay in `source`: they are small enough already, or a
/// dense-only download lacks them. If nothing would shrink, this is the source's own folder.
pub fn quantised(
    source: &Checkpoint,
    blueprint: &Blueprint,
    quant: Quant,
    state_dir: &Path,
) -> Result<PathBuf> {
    let (whole, identity, folder) = destination(source, blueprint, quant, state_dir)?;
    let recipe = Recipe::new(blueprint, quant, whole)?;
    if recipe.changes_nothing() {
        tracing::info!("--quant {quant} would shrink nothing, so the model runs as it is stored");
        return Ok(source.folder().to_owned());
    }
    if !whole {
        tracing::info!(
            "--quant {quant} applies to the dense weights; the experts run as they are stored"
        );
    }
    if !is_complete(&folder) {
        let conversion = Conversion { source, staged: None, folder: &folder, identity };
        conversion.run(&recipe, "make room, or point --state-dir at a larger disk")?;
    }
    Ok(folder)
}

/// The container that [`quantised`] has written already, if it has.
pub fn existing(
    source: &Checkpoint,
    blueprint: &Blueprint,
    quant: Quant,
    state_dir: &Path,
) -> Result<Option<PathBuf>> {
    let (.., folder) = destination(source, blueprint, quant, state_dir)?;
    Ok(is_complete(&folder).then_some(folder))
}

/// Whether `--quant` takes in the experts, and what it writes where.
fn destination(
    source: &Checkpoint,
    blueprint: &Blueprint,
    quant: Quant,
    state_dir: &Path,
) -> Result<(bool, Identity, PathBuf)> {
    let whole = rewrites_experts(blueprint, quant) && holds_experts(source, blueprint)?;
    let identity = Identity::new(quant.to_string(), source.fingerprint()?);
    let part = if whole { "" } else { "-dense" };
    let name = format!("{}-{}-{quant}{part}", blueprint.family, identity.source);
    Ok((whole, identity, state_dir.join("converted").join(name)))
}

fn is_complete(folder: &Path) -> bool {
    source::open(folder).is_ok_and(|container| {
        let lacks = |name: &str| container.tensor(name).is_none();
        container.manifest().is_some_and(|manifest| {
            !manifest.matrices.keys().any(|key| lacks(key))
                && !manifest.experts.values().any(|layer| lacks(&layer.tensor))
        })
    })
}

/// False for a dense-only download.
pub fn holds_experts(source: &Checkpoint, blueprint: &Blueprint) -> Result<bool> {
    let Some(layer) = blueprint.catalog.layers.first() else { return Ok(true) };
    Ok(layer.locate(source, 0)?.extents.iter().all(|&extent| source.holds(extent)))
}

struct Conversion<'a> {
    source: &'a Checkpoint,
    /// Present if the source is on the hub.
    staged: Option<&'a Staged>,
    folder: &'a Path,
    identity: Identity,
}

impl Conversion<'_> {
    fn run(&self, recipe: &Recipe, space_remedy: &str) -> Result<Summary> {
        let Self { source, folder, identity, .. } = self;
        let layout = Layout::new(source, recipe)?;
        let support = self.support_files()?;
        let (output, recorded) = Output::claim(folder, &layout.files, identity)?;
        let mut checksums = verified(&layout.jobs, &recorded, &output);
        let pending: Vec<_> =
            layout.jobs.iter().filter(|job| !checksums.contains_key(&job.key)).collect();
        let staging = self.staged.map(|staged| Staging::new(staged, source, &pending));

        let to_write: u64 = pending.iter().map(|job| job.writes.len).sum();
        let small: u64 = support.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        let needed = to_write + small + staging.as_ref().map_or(0, Staging::bytes_needed);
        if let Err(error) = ensure_space(folder, needed, space_remedy) {
            output.abandon_if_unused();
            return Err(error);
        }
        let bytes_converted = pending.iter().map(|job| job.bytes_read()).sum();
        if bytes_converted > 0 {
            let (from, to) = (DecimalBytes(bytes_converted), DecimalBytes(to_write));
            tracing::info!(
                "converting {from} to {to} of {} in {}",
                identity.quant,
                folder.display()
            );
        }

        output.create_files()?;
        checksums.extend(self.work_through(&pending, &output, staging)?);
        output.finish(&layout.manifest(&identity.quant, &identity.source, &checksums), support)?;
        Ok(Summary {
            bytes_converted,
            container_bytes: layout.files.iter().map(|file| file.len).sum(),
        })
    }

    /// Takes the jobs shard by shard. While shards are downloading, that sets the pace and is the
    /// progress that is shown.
    fn work_through(
        &self,
        pending: &[&Job],
        output: &Output,
        mut staging: Option<Staging>,
    ) -> Result<Checksums> {
        let (mut checksums, mut progress) = (Checksums::new(), None);
        for jobs in pending.chunk_by(|a, b| a.last_shard() == b.last_shard()) {
            if let Some(staging) = &mut staging {
                staging.advance_to(jobs[0].last_shard())?;
            }
            if progress.is_none() && !staging.as_ref().is_some_and(Staging::is_downloading) {
                let left = pending[checksums.len()..].iter().map(|job| job.bytes_read()).sum();
                progress = Some(Progress::bytes("converting", left));
            }
            let advance = |bytes| progress.iter().for_each(|progress| progress.add(bytes));
            checksums.extend(work::run(jobs, self.source, output, &advance)?);
        }
        Ok(checksums)
    }

    /// The config, the tokenizer and the chat template. They are read first, so that hours of work
    /// cannot fail at the end for want of one.
    fn support_files(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let read = |name: &str| match self.staged {
            Some(staged) => staged.remote.small_file(name),
            None => {
                let path = Some(self.source.folder().join(name))
                    .filter(|path| name == CONFIG_FILE || path.exists());
                let read = |path: PathBuf| {
                    std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
                };
                path.map(read).transpose()
            }
        };
        let found = SUPPORT_FILES
            .into_iter()
            .filter_map(|name| Some(read(name).transpose()?.map(|bytes| (name, bytes))));
        found.collect()
    }
}

/// The recorded checksums that the files still bear out.
fn verified(jobs: &[Job], recorded: &Checksums, output: &Output) -> Checksums {
    let claimed: Vec<_> =
        jobs.iter().filter_map(|job| Some((job, *recorded.get(&job.key)?))).collect();
    let progress = Progress::bytes(
        "checking earlier work",
        claimed.iter().map(|(job, _)| job.writes.len).sum(),
    );
    let sound = claimed.into_par_iter().filter(|(job, checksum)| {
        let found = output.checksum(job.writes);
        progress.add(job.writes.len);
        found == Some(*checksum)
    });
    sound.map(|(job, checksum)| (job.key.clone(), checksum)).collect()
}
