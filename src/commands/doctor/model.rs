//! The checks of a model: its files, its fit in RAM, its drive and its mirrors.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coli_checkpoint::Checkpoint;
use coli_convert::source::{self, Source as Named};
use coli_engine::Weights;
use coli_hub::{Hub, ModelCache};
use coli_models::Blueprint;
use coli_store::budget::{Budget, Limits};
use coli_store::{Mirror, ReadTest, Source};
use coli_text::TextModel;
use indicatif::DecimalBytes;

use super::{Args, Findings, deep, files_of};

/// Even a SATA SSD reads more bytes a second than this.
const SLOW_DRIVE: f64 = 400e6;

/// A model whose headers agree with its config.
struct Model {
    /// The model that the user named; `weights` may be its `--quant` copy.
    source: Arc<Checkpoint>,
    weights: Weights,
    blueprint: Blueprint,
}

pub fn check(args: &Args, ceiling: u64, findings: &mut Findings) {
    let name = &args.model.model;
    let Some(folder) = findings.unless_failed("model", downloaded(name)) else { return };
    let Some(folder) = folder else {
        return findings.warning("model", format!("{name} is not downloaded; run `coli pull`"));
    };
    let Some(model) = findings.unless_failed("model", open(args, &folder)) else {
        if let Some(cache) = ModelCache::of_snapshot(&folder) {
            let advice = format!("`coli pull {}` fetches what is missing or damaged", cache.id());
            findings.warning("model", advice);
        }
        return;
    };
    let Model { source, weights, blueprint } = &model;
    findings.ok(
        "model",
        format!(
            "{} in {}: dense weights of {}, {} experts of {} in all",
            blueprint.family,
            weights.dense.location().display(),
            DecimalBytes(blueprint.dense_bytes(None)),
            blueprint.catalog.ids().count(),
            DecimalBytes(blueprint.catalog.stored_bytes())
        ),
    );
    match TextModel::open(&folder) {
        Ok(_) => findings.ok("tokenizer", "it loads".into()),
        Err(error) => {
            findings.warning("tokenizer", format!("only `score --tokens` can run: {error:#}"))
        }
    }
    let streamed = fit(args, blueprint, ceiling, findings);
    drive(&model, streamed, findings);
    for folder in &args.resources.mirror {
        if let Err(error) = mirror(&model, folder, findings) {
            findings.warning("mirror", format!("{error:#}; check the drive or drop --mirror"));
        }
    }
    if args.deep {
        deep::check(source, weights, findings);
    }
}

/// The model's folder, without downloading anything.
fn downloaded(model: &str) -> Result<Option<PathBuf>> {
    Ok(match Named::parse(model)? {
        Named::Local(path) => Some(path),
        Named::Hub(id) => source::cached_folder(&Hub::from_env()?, &id),
    })
}

/// What a run would use, without converting anything.
fn open(args: &Args, folder: &Path) -> Result<Model> {
    let mut weights = Weights::open(folder)?;
    let source = Arc::clone(&weights.dense);
    let mut blueprint = Blueprint::new(&source)?;
    if let Some(quant) = args.model.quant
        && let Some(copy) =
            coli_convert::existing(&source, &blueprint, quant, &args.model.state_dir())?
    {
        weights = weights.converted(&copy)?;
        blueprint = Blueprint::with_experts(&weights.dense, &weights.experts, false)?;
    }
    Ok(Model { source, weights, blueprint })
}

/// Returns whether experts would be streamed.
fn fit(args: &Args, blueprint: &Blueprint, ceiling: u64, findings: &mut Findings) -> bool {
    let mut needs = coli_engine::needs(blueprint, coli_host::default_threads());
    needs.dense = blueprint.dense_bytes(args.model.quant);
    let limits = Limits { ceiling, context: args.ctx.filter(|&tokens| tokens > 0), chunk: None };
    let Some(budget) =
        findings.unless_failed("fit", Budget::new(&needs, limits).map_err(Into::into))
    else {
        return true;
    };
    let (cache, context) = (budget.cache_bytes(needs.state_fixed, 1), budget.context);
    let streamed = cache < needs.all_experts;
    let placement = match streamed {
        true => format!(
            "a cache of {} holds {}% of the experts, and the rest are streamed",
            DecimalBytes(cache),
            cache * 100 / needs.all_experts
        ),
        false => "every expert fits in RAM".into(),
    };
    findings.ok("fit", format!("{placement}; context of up to {context} tokens"));
    streamed
}

fn drive(model: &Model, streamed: bool, findings: &mut Findings) {
    let files = files_of(&model.weights.experts);
    let Some(layer) = model.blueprint.catalog.layers.first() else { return };
    if files.is_empty() {
        let advice =
            "this is a dense-only download: workers must hold the experts, or run `coli pull`";
        return findings.warning("disk", advice.into());
    }
    let (read_bytes, duration) = (layer.stored_bytes(), Duration::from_millis(400));
    let test = |direct| ReadTest { read_bytes, threads: 4, direct, duration }.run(&files);
    let (speed, way) = match test(true) {
        Ok(speed) => (Ok(speed), "direct"),
        Err(_) => (test(false), "buffered (the file system refuses direct I/O)"),
    };
    let speed = speed.map_err(|error| anyhow::anyhow!("{error:#}; check the drive"));
    let Some(speed) = findings.unless_failed("disk", speed) else { return };
    let summary = format!("{:.0} MB/s in expert-sized reads, {way}", speed / 1e6);
    if streamed && speed < SLOW_DRIVE {
        let advice =
            "that bounds decoding; move the model to an NVMe drive, or add one with --mirror";
        findings.warning("disk", format!("{summary}: {advice}"));
    } else {
        findings.ok("disk", summary);
    }
}

fn mirror(model: &Model, folder: &Path, findings: &mut Findings) -> Result<()> {
    let (checkpoint, catalog) = (&model.weights.experts, Arc::new(model.blueprint.catalog.clone()));
    let mirror = Mirror::open(folder, checkpoint, &checkpoint.fingerprint()?, &catalog)?;
    let held = catalog.ids().filter(|&id| mirror.holds(id)).count();
    let summary = format!("{} holds {held} of {} experts", folder.display(), catalog.ids().count());
    if !mirror.different.is_empty() {
        let names = super::list(&mirror.different);
        findings.warning(
            "mirror",
            format!("{summary}; copy these files again, as they differ:{names}"),
        );
    } else if held == 0 {
        findings.warning("mirror", format!("{summary}; fill it with `coli mirror stage`"));
    } else {
        findings.ok("mirror", summary);
    }
    Ok(())
}
