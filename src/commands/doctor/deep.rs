//! `--deep`: reads every weight, and checks whatever checksums there are.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coli_checkpoint::{Checkpoint, WeightFile};
use coli_convert::source::{self, Verdict};
use coli_engine::Weights;
use coli_host::progress::Progress;
use rayon::prelude::*;

use super::{Findings, list};

const CHECK: &str = "checksums";

/// `source` is the model that the user named, and `weights` what runs after any `--quant`.
pub fn check(source: &Checkpoint, weights: &Weights, findings: &mut Findings) {
    if weights.dense.folder() != source.folder() {
        container(&weights.dense, "the next start with --quant repairs it", findings);
    }
    match findings.unless_failed(CHECK, source::verify_download(source.location())) {
        None => {}
        Some(Some(verdict)) => download(verdict, findings),
        Some(None) if source.manifest().is_some() => {
            container(source, "repeat the `coli convert` command to repair it", findings);
        }
        Some(None) => plain_files(source, findings),
    }
}

fn container(checkpoint: &Checkpoint, remedy: &str, findings: &mut Findings) {
    let (faults, folder) = (checkpoint.verify_all(), checkpoint.folder().display());
    if !faults.is_empty() {
        let faults = list(faults.iter().map(|fault| format!("{fault:#}")));
        findings.problem(CHECK, format!("{folder} is damaged; {remedy}:{faults}"));
    } else if checkpoint.manifest().is_some_and(|manifest| manifest.tensors.is_empty()) {
        let advice = "its norms have none until you repeat the `coli convert` command";
        findings.warning(CHECK, format!("all checksums in {folder} match, but {advice}"));
    } else {
        findings.ok(CHECK, format!("all checksums in {folder} match"));
    }
}

fn download(verdict: Verdict, findings: &mut Findings) {
    let Verdict { sound, damaged, edited, unchecked, repair } = verdict;
    let names = |paths: &[PathBuf]| list(paths.iter().map(|path| path.display()));
    if !damaged.is_empty() {
        let message = format!("these files are damaged; `{repair}` fetches them again:");
        findings.problem(CHECK, message + &names(&damaged));
    } else if !unchecked.is_empty() {
        let message = format!("these files can be read, but have no checksum until `{repair}`:");
        findings.warning(CHECK, message + &names(&unchecked));
    } else {
        findings.ok(CHECK, format!("all {sound} files match the hub's checksums"));
    }
    if !edited.is_empty() {
        let message = "these files differ from the hub's; unless you edited them, delete them and";
        findings.warning(CHECK, format!("{message} run `{repair}`:{}", names(&edited)));
    }
}

/// A publisher's file carries no checksum, but coli has hashed any that it has run.
fn plain_files(checkpoint: &Checkpoint, findings: &mut Findings) {
    let count = checkpoint.files().len();
    let files: Vec<_> = (0..count).filter_map(|file| checkpoint.weight_file(file)).collect();
    let progress = Progress::bytes("checking files", files.iter().map(|f| f.stamp().size).sum());
    let has_checksum = |file: &WeightFile| -> Result<bool> {
        let (known, found) = (file.known_digest(), file.read_digest(&progress)?);
        ensure!(
            known.is_none_or(|known| known == found),
            "{} has other bytes than when it was last written",
            file.path().display()
        );
        Ok(known.is_some())
    };
    let results: Vec<_> = files.par_iter().map(|file| has_checksum(file)).collect();
    let faults =
        list(results.iter().filter_map(|result| Some(format!("{:#}", result.as_ref().err()?))));
    let unchecked = count - results.iter().filter(|result| matches!(result, Ok(true))).count();
    if !faults.is_empty() {
        findings.problem(CHECK, format!("check the drive, then fetch these files again:{faults}"));
    } else if unchecked == 0 {
        findings.ok(CHECK, format!("all {count} files are as they were when coli first ran them"));
    } else {
        let advice = "compare `sha256sum` with the publisher's";
        findings.warning(
            CHECK,
            format!("all {count} files can be read, but {unchecked} have no checksum; {advice}"),
        );
    }
}
