//! `coli mirror`: copies the most used experts to a second drive, and checks them.

mod choice;

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_host::Buffer;
use coli_host::progress::Progress;
use coli_kernels::ThreadPool;
use coli_models::Blueprint;
use coli_store::{Experts, Mirror, Reader, Source, Store, StoreOptions};
use indicatif::DecimalBytes;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use crate::options::ModelArgs;
use crate::output;
use crate::quantity::amount;
use choice::{Candidate, Choice, choose};

const GIB: f64 = (1 << 30) as f64;
/// Experts copied at once: enough to keep two drives busy, few enough to keep the order.
const BATCH: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// A folder on the second drive
    #[arg(long, env = "COLI_MODEL_MIRROR", value_name = "DIR")]
    mirror: PathBuf,
    /// The most that staged experts may take, in GiB; 0 is whatever fits
    #[arg(long, default_value_t = 0.0, value_name = "GIB", value_parser = amount)]
    budget_gib: f64,
    /// Space to leave free on that drive, in GiB
    #[arg(long, default_value_t = 10.0, value_name = "GIB", value_parser = amount)]
    reserve_gib: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show what `stage` would copy
    Plan,
    /// Copy the most used experts first; run it again to resume or refresh
    Stage,
    /// Compare every mirrored expert with the model's
    Verify,
}

#[derive(Serialize)]
struct Summary {
    /// The experts that are staged once the plan is carried out.
    experts: usize,
    bytes: u64,
    /// The experts in copies of the model's own files.
    experts_in_files: usize,
    model_experts: usize,
    copy_bytes: u64,
    displaced_experts: usize,
    /// The share of recorded uses that the mirror covers.
    heat_share: Option<f64>,
}

struct Job {
    catalog: Arc<Catalog>,
    /// A store without a cache over the model's own folder.
    original: Arc<Store>,
    mirror: Mirror,
}

pub fn run(args: Args) -> Result<()> {
    let weights = args.model.weights(&args.model.folder()?)?;
    let same = args.mirror.canonicalize().ok() == weights.experts.folder().canonicalize().ok();
    ensure!(!same, "--mirror is the model's own folder; name a folder on another drive");
    let catalog =
        Arc::new(Blueprint::with_experts(&weights.dense, &weights.experts, false)?.catalog);
    let _lock = (args.action == Action::Stage).then(|| lock(&args)).transpose()?;
    let mirror =
        Mirror::open(&args.mirror, &weights.experts, &weights.experts.fingerprint()?, &catalog)?;
    let state_dir = Some(args.model.state_dir());
    let options = StoreOptions { reads_in_flight: 1, state_dir, ..StoreOptions::default() };
    let original =
        Store::open(weights.experts, catalog.clone(), Arc::new(ThreadPool::new(1)), options)?;
    let job = Job { catalog, original, mirror };
    if args.action == Action::Verify {
        return job.verify(&args);
    }
    if args.action == Action::Stage {
        job.mirror.staged.remove_leftovers()?;
    }
    let (choice, summary) = job.plan(&args)?;
    if args.action == Action::Stage {
        job.stage(&choice, summary.copy_bytes)?;
    }
    if args.json { output::json(&summary) } else { show(&args, &summary) }
}

fn lock(args: &Args) -> Result<File> {
    let folder = args.mirror.display();
    let lock = fs::create_dir_all(&args.mirror)
        .and_then(|()| File::create(args.mirror.join(".coli-stage.lock")))
        .with_context(|| format!("cannot write to {folder}; choose another --mirror"))?;
    let taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
    ensure!(!taken, "another `coli mirror stage` is writing to {folder}; let it finish");
    Ok(lock)
}

impl Job {
    fn record_bytes(&self, id: ExpertId) -> u64 {
        self.catalog.layer(id.layer).map_or(0, |layer| layer.resident_bytes() as u64)
    }

    fn plan(&self, args: &Args) -> Result<(Choice, Summary)> {
        let Mirror { files, staged, .. } = &self.mirror;
        let (free, heat) = (coli_host::free_space(&args.mirror)?, self.original.heat());
        let budget = if args.budget_gib > 0.0 { (args.budget_gib * GIB) as u64 } else { u64::MAX };
        // What is staged is never deleted merely because something else has filled the drive.
        let room =
            budget.min(staged.bytes() + free.saturating_sub((args.reserve_gib * GIB) as u64));
        let (in_files, candidates): (Vec<_>, Vec<_>) = (self.catalog.ids().zip(&heat))
            .map(|(id, &heat)| Candidate {
                id,
                bytes: self.record_bytes(id),
                heat,
                staged: staged.holds(id),
            })
            .partition(|candidate| files.holds(candidate.id));
        let smallest = candidates.iter().map(|candidate| candidate.bytes).min().unwrap_or(0);
        ensure!(
            room >= smallest,
            "no expert of {} fits in {}, whose drive has {} free; raise --budget-gib, or lower \
             --reserve-gib from {}",
            DecimalBytes(smallest),
            args.mirror.display(),
            DecimalBytes(free),
            args.reserve_gib
        );
        let choice = choose(candidates, room);
        let total_heat: f64 = heat.iter().copied().map(f64::from).sum();
        let covered: f64 =
            choice.chosen.iter().chain(&in_files).map(|one| f64::from(one.heat)).sum();
        let summary = Summary {
            experts: choice.chosen.len(),
            bytes: choice.chosen.iter().map(|one| one.bytes).sum(),
            experts_in_files: in_files.len(),
            model_experts: heat.len(),
            copy_bytes: choice.chosen.iter().filter(|one| !one.staged).map(|one| one.bytes).sum(),
            displaced_experts: choice.displaced.len(),
            heat_share: (total_heat > 0.0).then(|| covered / total_heat),
        };
        Ok((choice, summary))
    }

    fn stage(&self, choice: &Choice, copy_bytes: u64) -> Result<()> {
        let staged = &self.mirror.staged;
        choice.displaced.iter().try_for_each(|&id| staged.remove(id))?;
        let progress = Progress::bytes("staging experts", copy_bytes);
        let missing: Vec<_> = choice.chosen.iter().filter(|one| !one.staged).collect();
        missing.chunks(BATCH).try_for_each(|batch| {
            batch.par_iter().try_for_each(|one| {
                let stored = staged.put(one.id, &self.original.read(one.id)?);
                progress.add(one.bytes);
                stored.context("staging stopped; make room or check the drive, and run it again")
            })
        })
    }

    fn verify(&self, args: &Args) -> Result<()> {
        let (mirror, folder) = (&self.mirror, args.mirror.display());
        let held: Vec<_> = self.catalog.ids().filter(|&id| mirror.holds(id)).collect();
        let bytes = held.iter().map(|&id| self.record_bytes(id)).sum();
        let progress = Progress::bytes("comparing experts", bytes);
        let mut faults: Vec<_> = mirror
            .different
            .iter()
            .map(|name| format!("{name} is not a copy of the model's"))
            .collect();
        for batch in held.chunks(BATCH) {
            let results: Vec<_> = batch.par_iter().map(|&id| self.compare(id)).collect();
            progress.add(batch.iter().map(|&id| self.record_bytes(id)).sum());
            faults.extend(results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
        }
        if !faults.is_empty() {
            bail!(
                "the mirror {folder} is faulty; run `coli mirror stage` to replace staged experts, \
                 and copy whole files again:{}",
                super::doctor::list(&faults)
            );
        }
        ensure!(!held.is_empty(), "{folder} holds nothing of this model; run `coli mirror stage`");
        match args.json {
            true => output::json(&json!({ "experts": held.len(), "bytes": bytes })),
            false => output::line(format!(
                "{} experts ({}) in {folder} match the model",
                held.len(),
                DecimalBytes(bytes)
            )),
        }
    }

    /// What is wrong with the mirror's copy. A staged record that proves damaged or different is
    /// deleted, to be staged again; one that merely cannot be read is kept.
    fn compare(&self, id: ExpertId) -> Result<Option<String>> {
        let original = self.original.read(id)?;
        let mut copy = Buffer::zeroed(original.len())?;
        if let Err(error) = self.mirror.read(id, &mut copy, &mut Reader::default()) {
            return Ok(Some(format!("{error:#}")));
        }
        if *copy == *original {
            return Ok(None);
        }
        self.mirror.staged.remove(id)?;
        Ok(Some(format!("{id} differs from the model's")))
    }
}

fn show(args: &Args, summary: &Summary) -> Result<()> {
    let Summary { experts, experts_in_files, model_experts, displaced_experts, .. } = *summary;
    let (holds, copied, removed) = match args.action {
        Action::Stage => ("holds", "copied", "removed"),
        _ => ("would hold", "to copy", "to remove"),
    };
    output::line(format!(
        "{} {holds} {} of {model_experts} experts: {experts} staged ({}), {experts_in_files} in whole files",
        args.mirror.display(),
        experts + experts_in_files,
        DecimalBytes(summary.bytes),
    ))?;
    let copy = DecimalBytes(summary.copy_bytes);
    output::line(format!("{copy} {copied}, {displaced_experts} colder experts {removed}"))?;
    output::line(match summary.heat_share {
        Some(share) => format!("they cover {:.0}% of recorded expert use", share * 100.0),
        None => "no expert use is recorded yet, so they are spread evenly over the layers".into(),
    })
}
