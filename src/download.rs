//! What is checked and asked before a download starts.

use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};
use coli_convert::source::Pending;
use coli_models::{Blueprint, Quant};
use coli_store::budget::{Budget, Limits, Needs};
use indicatif::DecimalBytes;

use crate::output;

/// On a terminal, a larger download needs a yes.
const LARGE_BYTES: u64 = 20_000_000_000;

/// Asks a question on the terminal. Where nobody is there to answer, the answer is yes.
pub fn confirm(question: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(true);
    }
    output::note(format!("{question} [y/N]"));
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

pub fn is_large(pending: &Pending) -> bool {
    pending.bytes > LARGE_BYTES
}

pub fn ask_if_large(pending: &Pending) -> Result<()> {
    let question = format!("Download {} of {}?", DecimalBytes(pending.bytes), pending.id().repo());
    ensure!(!is_large(pending) || confirm(&question)?, "the download was declined");
    Ok(())
}

/// Fails if the model could not start within `limits` once it is here.
pub fn ensure_fit(pending: &Pending, quant: Option<Quant>, limits: Limits) -> Result<()> {
    let fit = Budget::new(&needs(pending.blueprint()?, quant), limits);
    fit.map(drop).with_context(|| format!("{} would not run here", pending.id().repo()))
}

/// What the model needs once `quant` has been applied.
fn needs(blueprint: &Blueprint, quant: Option<Quant>) -> Needs {
    let mut needs = coli_engine::needs(blueprint, coli_host::default_threads());
    needs.dense = blueprint.dense_bytes(quant);
    if let Some(quant) = quant.filter(|&quant| coli_convert::rewrites_experts(blueprint, quant)) {
        let layers = blueprint.running_catalog().layers;
        let records = layers.iter().map(|layer| coli_convert::as_records(blueprint, layer, quant));
        needs.largest_expert = records.map(|it| it.resident_bytes() as u64).max().unwrap_or(0);
    }
    needs
}
