//! `--deep`: reads every weight, and checks whatever checksums there are.

use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_checkpoint::{Checkpoint, Stored};
use coli_host::Buffer;
use coli_host::progress::Progress;
use coli_store::{Files, Reader, Source};
use indicatif::DecimalBytes;
use rayon::prelude::*;

use super::model::Model;
use super::{Findings, files_of, list};

/// Of a publisher's file, read at a time.
const READ_BYTES: u64 = 8 << 20;

pub fn check(model: &Model, findings: &mut Findings) {
    let (dense, experts) = (&model.weights.dense, &model.weights.experts);
    if dense.manifest().is_some() {
        container(model, findings);
    }
    if experts.manifest().is_none() {
        publishers(experts, findings);
    }
}

fn container(Model { weights, blueprint }: &Model, findings: &mut Findings) {
    let catalog = Arc::new(blueprint.catalog.clone());
    let records = Arc::ptr_eq(&weights.dense, &weights.experts);
    let layers = if records { &catalog.layers[..] } else { &[] };
    let matrices: Vec<&Stored> = blueprint.matrices.iter().flat_map(|plan| &plan.stored).collect();
    let size = |stored: &Stored| stored.encoding.format().matrix_bytes(stored.rows, stored.cols);
    let total = matrices.iter().map(|stored| size(stored) as u64).sum::<u64>()
        + if records { catalog.resident_bytes() } else { 0 };
    let progress = Progress::bytes("checking weights", total);

    let mut results: Vec<Result<()>> = Vec::new();
    for stored in matrices {
        results.push(Buffer::zeroed(size(stored)).and_then(|mut panels| {
            progress.add(panels.len() as u64);
            stored.load(&weights.dense, stored.encoding.format(), &mut panels)
        }));
    }
    let files = Files::new(weights.experts.clone(), catalog.clone());
    for layer in layers {
        let ids: Vec<_> = catalog.ids().filter(|id| id.layer == layer.layer).collect();
        results.par_extend(ids.into_par_iter().map(|id| {
            let mut record = Buffer::zeroed(layer.resident_bytes())?;
            progress.add(record.len() as u64);
            files.read(id, &mut record, &mut Reader::default())
        }));
    }
    let (count, faults) = (results.len(), faults(results));
    match faults.is_empty() {
        true => {
            findings.ok("checksums", format!("all {count} match, over {}", DecimalBytes(total)))
        }
        false => findings.problem(
            "checksums",
            format!(
                "{} of {count} fail; check the drive, delete {} and convert the model again:{}",
                faults.len(),
                weights.dense.folder().display(),
                list(&faults)
            ),
        ),
    }
}

/// A publisher's file has a checksum only as a blob of the hub's cache; any other is just read.
fn publishers(checkpoint: &Checkpoint, findings: &mut Findings) {
    let files = files_of(checkpoint);
    let total = files.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
    let progress = Progress::bytes("checking files", total);
    let check = |path: &std::path::PathBuf| -> Result<bool> {
        let matches = coli_hub::matches_cached_hash(path, &progress)?;
        ensure!(matches != Some(false), "{} fails the hub's SHA-256", path.display());
        if matches.is_none() {
            let file = std::fs::File::open(path)?;
            let mut reader = std::io::Read::take(&file, READ_BYTES);
            loop {
                let copied = std::io::copy(&mut reader, &mut std::io::sink());
                match copied
                    .map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))?
                {
                    0 => break,
                    bytes => progress.add(bytes),
                }
                reader.set_limit(READ_BYTES);
            }
        }
        Ok(matches.is_some())
    };
    let results: Vec<_> = files.par_iter().map(check).collect();
    let (count, hashed) =
        (files.len(), results.iter().filter(|result| matches!(result, Ok(true))).count());
    let faults = faults(results);
    if !faults.is_empty() {
        let remedy = "check the drive, then delete these files and download them again";
        findings.problem("checksums", format!("{remedy}:{}", list(&faults)));
    } else if hashed == count {
        findings.ok("checksums", format!("all {count} files match the hub's SHA-256"));
    } else {
        findings.warning(
            "checksums",
            format!(
                "all {count} files can be read, but {} have no checksum; compare `sha256sum` with \
                 the publisher's, or use `coli convert`, whose output has them",
                count - hashed
            ),
        );
    }
}

fn faults<T>(results: Vec<Result<T>>) -> Vec<String> {
    results.into_iter().filter_map(|result| Some(format!("{:#}", result.err()?))).collect()
}
