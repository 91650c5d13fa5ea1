//! `coli info`

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::Checkpoint;
use coli_convert::source;
use coli_models::{Blueprint, MatrixPlan, Role};
use indicatif::{DecimalBytes, HumanCount};
use serde::Serialize;

use super::pull::NamedModel;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: NamedModel,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info<'a> {
    model: &'a str,
    family: &'a str,
    /// The recipe of our own container.
    quant: Option<&'a str>,
    layers: usize,
    hidden: usize,
    vocab: usize,
    max_context: usize,
    expert_layers: usize,
    experts_per_layer: u32,
    experts_per_token: usize,
    /// This count includes draft layers.
    parameters: u64,
    active_parameters: u64,
    files: usize,
    file_bytes: u64,
    tensors: usize,
    tensor_bytes: u64,
    /// The sizes are as stored, without draft layers.
    dense_bytes: u64,
    expert_bytes: u64,
    bytes_per_expert: u64,
    draft_bytes: u64,
    /// Stored bytes by format.
    dense_formats: BTreeMap<String, u64>,
    expert_formats: BTreeMap<String, u64>,
    state_bytes_per_token: u64,
    state_fixed_bytes: u64,
    /// This is false for a dense-only download.
    holds_experts: bool,
}

impl<'a> Info<'a> {
    fn new(model: &'a str, checkpoint: &'a Checkpoint, blueprint: &'a Blueprint) -> Result<Self> {
        let (dimensions, running) = (blueprint.dimensions, blueprint.running_catalog());
        // Two plans may read one matrix.
        let matrices: BTreeMap<_, _> =
            blueprint.matrices.iter().map(|plan| (plan.slice.key(), plan)).collect();
        let (mut dense_formats, mut expert_formats) = (BTreeMap::new(), BTreeMap::new());
        let mut draft_bytes = blueprint.catalog.stored_bytes() - running.stored_bytes();
        let mut count = |draft, format: String, bytes| match draft {
            true => draft_bytes += bytes,
            false => *dense_formats.entry(format).or_default() += bytes,
        };
        let mut active_parameters = 0;
        for MatrixPlan { slice, encoding, draft, .. } in matrices.values() {
            count(
                *draft,
                encoding.to_string(),
                encoding.stored_bytes(slice.rows, slice.cols()) as u64,
            );
        }
        for plan in
            blueprint.matrices.iter().filter(|plan| !plan.draft && plan.role != Role::Embedding)
        {
            active_parameters += (plan.slice.rows * plan.slice.cols()) as u64;
        }
        for plan in &blueprint.tensors {
            let tensor = checkpoint.require(&plan.name)?;
            count(plan.draft, tensor.type_name(), plan.stored_bytes);
        }
        for layer in &running.layers {
            active_parameters += (layer.parameters() * dimensions.experts_per_token) as u64;
            for (encoding, bytes) in layer.stored_parts() {
                let bytes = bytes as u64 * u64::from(layer.count);
                *expert_formats.entry(encoding.to_string()).or_default() += bytes;
            }
        }
        let typical = running.layers.last();
        Ok(Self {
            model,
            family: &blueprint.family,
            quant: checkpoint.manifest().map(|manifest| &*manifest.quant),
            layers: dimensions.layers,
            hidden: dimensions.hidden,
            vocab: dimensions.vocab,
            max_context: dimensions.max_context,
            expert_layers: running.layers.len(),
            experts_per_layer: typical.map_or(0, |layer| layer.count),
            experts_per_token: dimensions.experts_per_token,
            parameters: blueprint.parameters(),
            active_parameters,
            files: checkpoint.files().len(),
            file_bytes: checkpoint.files().iter().map(|file| file.len).sum(),
            tensors: checkpoint.tensors().len(),
            tensor_bytes: checkpoint.tensors().map(|(_, tensor)| tensor.extent.len).sum(),
            dense_bytes: dense_formats.values().sum(),
            expert_bytes: running.stored_bytes(),
            bytes_per_expert: typical.map_or(0, |layer| layer.stored_bytes() as u64),
            draft_bytes,
            dense_formats,
            expert_formats,
            state_bytes_per_token: blueprint.state.bytes_per_token(),
            state_fixed_bytes: blueprint.state.fixed_bytes(),
            holds_experts: coli_convert::holds_experts(checkpoint, blueprint)?,
        })
    }

    fn rows(&self) -> Vec<(&str, String)> {
        let Self { family, layers, hidden, vocab, max_context, files, .. } = self;
        let container = self.quant.map(|quant| format!(", in coli's {quant} container"));
        let absent = if self.holds_experts { "" } else { "; not downloaded" };
        let mut rows = vec![
            ("model", format!("{}{}", self.model, container.unwrap_or_default())),
            (
                "family",
                format!(
                    "{family}: {layers} layers of width {hidden}, vocabulary {vocab}, context {max_context}"
                ),
            ),
            (
                "parameters",
                format!(
                    "{}, {} for a token",
                    short_count(self.parameters),
                    short_count(self.active_parameters)
                ),
            ),
            (
                "routing",
                format!(
                    "{} of {} experts, in {} layers",
                    self.experts_per_token, self.experts_per_layer, self.expert_layers
                ),
            ),
            ("files", format!("{files}, of {}", exact_bytes(self.file_bytes))),
            (
                "tensors",
                format!(
                    "{}, of {}",
                    HumanCount(self.tensors as u64),
                    exact_bytes(self.tensor_bytes)
                ),
            ),
            (
                "dense",
                format!("{}: {}", exact_bytes(self.dense_bytes), formats(&self.dense_formats)),
            ),
            (
                "experts",
                format!(
                    "{}: {}{absent}",
                    exact_bytes(self.expert_bytes),
                    formats(&self.expert_formats)
                ),
            ),
            ("one expert", exact_bytes(self.bytes_per_expert)),
            (
                "a sequence",
                format!(
                    "{} a token, and {} fixed",
                    DecimalBytes(self.state_bytes_per_token),
                    DecimalBytes(self.state_fixed_bytes)
                ),
            ),
        ];
        rows.extend(
            (self.draft_bytes > 0).then(|| ("draft layers", exact_bytes(self.draft_bytes))),
        );
        rows
    }
}

fn exact_bytes(bytes: u64) -> String {
    format!("{} ({} bytes)", DecimalBytes(bytes), HumanCount(bytes))
}

pub fn short_count(count: u64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    match units.into_iter().find(|(unit, _)| count as f64 >= *unit) {
        Some((unit, name)) => format!("{:.2} {name}", count as f64 / unit),
        None => HumanCount(count).to_string(),
    }
}

/// Lists the formats, the one with the most bytes first.
fn formats(bytes: &BTreeMap<String, u64>) -> String {
    let mut formats: Vec<_> = bytes.iter().collect();
    formats.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
    formats.into_iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ")
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = Arc::new(source::inspect(args.model.name())?);
    let blueprint = Blueprint::new(&checkpoint)?;
    let info = Info::new(args.model.name(), &checkpoint, &blueprint)?;
    if args.json {
        output::json(&info)
    } else {
        output::line(output::table(info.rows().iter().map(|(name, text)| [*name, text])))
    }
}
