//! A model described without reading a weight.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_checkpoint::{CONFIG_FILE, Checkpoint, Slice, Stored};
use coli_kernels::format::{Encoding, Format};
use coli_store::budget::Needs;
use rayon::prelude::*;
use serde_json::Value;

use super::family::Boxed;
use super::scope::{Claims, Declared, Sources};
use super::weights::Memory;
use super::{Family, Program, Quant, Role, Scope};
use crate::families;
use crate::state::Layout;

/// More than this would bury the remedy.
const PROBLEMS_SHOWN: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    /// Without draft layers.
    pub layers: usize,
    pub hidden: usize,
    /// The width of the logits; every token id is below it.
    pub vocab: usize,
    pub max_context: usize,
    pub experts_per_token: usize,
    /// The most f32 values that a step holds for each token, apart from the routed experts' work.
    pub scratch_values: usize,
}

/// A dense matrix.
#[derive(Clone, Debug)]
pub struct MatrixPlan {
    pub slice: Slice,
    pub role: Role,
    /// It is transposed as it is loaded.
    pub transposed: bool,
    pub draft: bool,
    /// BF16 when only a config is described.
    pub encoding: Encoding,
    pub stored: Option<Stored>,
    pub(super) range: Range<usize>,
}

/// A tensor that conversion copies as it is.
#[derive(Clone, Debug)]
pub struct TensorPlan {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: TensorKind,
    pub draft: bool,
    /// When only a config is described, a table on disk is taken to be FP8.
    pub stored_bytes: u64,
    pub(super) range: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    Floats,
    Integers,
    OnDisk,
}

impl TensorKind {
    /// Of one value in RAM.
    pub fn resident_bytes(self) -> usize {
        match self {
            Self::Floats => 4,
            Self::Integers => 8,
            Self::OnDisk => 0,
        }
    }
}

pub struct Blueprint {
    /// The config's `model_type`.
    pub family: String,
    pub dimensions: Dimensions,
    pub matrices: Vec<MatrixPlan>,
    pub tensors: Vec<TensorPlan>,
    /// Draft layers included.
    pub catalog: Catalog,
    pub state: Arc<Layout>,
    pub exact: bool,
    pub model: Stage,
    drafter: Option<Stage>,
    drafting: bool,
}

/// Something that the engine can step through: the model proper, or its drafter.
pub struct Stage {
    pub program: Program,
    /// The number of its first layer in the catalog.
    pub first_layer: usize,
    pub state: Arc<Layout>,
    pub(super) memory: Memory,
    pub(super) bytes: usize,
}

impl Stage {
    fn new(program: Program, first_layer: usize, Claims { memory, bytes, state }: Claims) -> Self {
        Self { program, first_layer, state: Arc::new(state), memory, bytes }
    }
}

impl Blueprint {
    /// Describes a checkpoint, and checks every tensor in it against the config.
    pub fn new(checkpoint: &Arc<Checkpoint>) -> Result<Self> {
        Self::with_experts(checkpoint, checkpoint, false)
    }

    /// As [`Self::new`], where `dense` may be a container that left the experts in their source.
    pub fn with_experts(
        dense: &Arc<Checkpoint>,
        experts: &Arc<Checkpoint>,
        exact: bool,
    ) -> Result<Self> {
        let (blueprint, skipped, mut problems) =
            Self::declare(dense.config(), Some(Sources { dense, experts }), exact)?;
        let located = blueprint.locate_experts(experts, &mut problems);
        if problems.is_empty() {
            let of_experts = if Arc::ptr_eq(dense, experts) { &located[..] } else { &[] };
            problems = blueprint.unknown_tensors(dense, of_experts, &skipped);
        }
        if problems.is_empty() {
            return Ok(blueprint);
        }
        let (folder, missing) = (experts.folder().display(), experts.missing_files());
        if !missing.is_empty() {
            bail!("{folder} lacks weight files; download them:\n  {}", missing.join("\n  "));
        }
        let names = experts.files().iter().map(|file| file.name.as_str());
        let gaps = gaps_in_numbering(names).into_iter().map(|name| format!("there is no {name}"));
        problems.splice(0..0, gaps);
        bail!(
            "the weights in {folder} do not match its {CONFIG_FILE}; download any missing shard, and the config of the same revision:{}",
            list(problems)
        )
    }

    /// Describes what a config implies, with every matrix taken to be BF16.
    pub fn from_config(config: &Value) -> Result<Self> {
        let (blueprint, _, problems) = Self::declare(config, None, false)?;
        ensure!(
            problems.is_empty(),
            "{CONFIG_FILE} is impossible; restore the publisher's:{}",
            list(problems)
        );
        Ok(blueprint)
    }

    fn declare(
        config: &Value,
        sources: Option<Sources>,
        exact: bool,
    ) -> Result<(Self, Vec<String>, Vec<String>)> {
        let declared = RefCell::new(Declared::default());
        let root =
            Scope { declared: &declared, sources, exact, prefix: String::new(), draft: false };
        let family = config["model_type"].as_str().unwrap_or_default().to_owned();
        let program = families::declare(&family, config, &root)?;
        let Declared { main, draft, drafter, matrices, tensors, mut experts, skipped, problems } =
            declared.into_inner();
        experts.sort_by_key(|layer| layer.layer);
        let (dimensions, catalog) = (program.dimensions(), Catalog { layers: experts });
        super::positive(&[("max_position_embeddings", dimensions.max_context)])?;
        let model = Stage::new(program, 0, main);
        let drafter = drafter.map(|drafter| Stage::new(drafter, dimensions.layers, draft));
        let state = Arc::clone(&model.state);
        let blueprint = Self {
            family,
            dimensions,
            matrices,
            tensors,
            catalog,
            state,
            exact,
            model,
            drafter,
            drafting: false,
        };
        Ok((blueprint, skipped, problems))
    }

    /// Counts and loads the drafter too, if the checkpoint has one.
    pub fn set_drafting(&mut self, drafting: bool) {
        let ruined = |plan: &MatrixPlan| {
            plan.draft && plan.role == Role::Sensitive && plan.encoding.format().bits() < 8
        };
        self.drafting = drafting && self.drafter.is_some();
        if self.drafting && self.matrices.iter().any(ruined) {
            tracing::warn!(
                "the draft layer is stored in under 8 bits and would nearly always guess wrong, so it is left out; get its int8 files to use it"
            );
            self.drafting = false;
        }
    }

    pub fn drafter(&self) -> Option<&Stage> {
        self.drafter.as_ref().filter(|_| self.drafting)
    }

    pub fn program(family: impl Family) -> Program {
        Box::new(Boxed(family))
    }

    /// The index of every tensor that holds part of an expert.
    fn locate_experts(&self, checkpoint: &Checkpoint, problems: &mut Vec<String>) -> Vec<usize> {
        let locate_layer = |layer: &ExpertLayer| -> Result<Vec<usize>> {
            let mut tensors = Vec::new();
            for expert in 0..layer.count {
                tensors.extend(
                    layer.locate(checkpoint, expert)?.matrices.iter().flat_map(Stored::tensors),
                );
            }
            Ok(tensors)
        };
        let layers: Vec<_> = self.catalog.layers.par_iter().map(locate_layer).collect();
        layers
            .into_iter()
            .filter_map(|layer| layer.map_err(|problem| problems.push(format!("{problem:#}"))).ok())
            .flatten()
            .collect()
    }

    /// A tensor that nothing reads may be a scale, and without it the text is fluent but wrong.
    fn unknown_tensors(
        &self,
        checkpoint: &Checkpoint,
        of_experts: &[usize],
        skipped: &[String],
    ) -> Vec<String> {
        if checkpoint.manifest().is_some() {
            return Vec::new();
        }
        let mut known = vec![false; checkpoint.tensors().len()];
        let of_matrices =
            self.matrices.iter().flat_map(|plan| &plan.stored).flat_map(Stored::tensors);
        let plain =
            self.tensors.iter().filter_map(|plan| Some(&checkpoint.tensor(&plan.name)?.index));
        of_matrices.chain(of_experts).chain(plain).for_each(|&index| known[index] = true);
        let is_skipped = |name: &str| {
            name.ends_with(".inv_freq") || skipped.iter().any(|prefix| name.starts_with(prefix))
        };
        let unknown =
            checkpoint.tensors().filter(|(name, tensor)| !known[tensor.index] && !is_skipped(name));
        let file = |index: usize| &checkpoint.files()[index].name;
        let mut problems: Vec<_> = unknown
            .map(|(name, tensor)| {
                format!(
                    "{}: tensor {name:?} is unknown to {}",
                    file(tensor.extent.file),
                    self.family
                )
            })
            .collect();
        problems.sort();
        problems
    }

    /// The experts that will run.
    pub fn running_catalog(&self) -> Catalog {
        let runs =
            |layer: &&ExpertLayer| self.drafting || (layer.layer as usize) < self.dimensions.layers;
        Catalog { layers: self.catalog.layers.iter().filter(runs).cloned().collect() }
    }

    /// RAM for the dense weights, as stored or after `quant`.
    pub fn dense_bytes(&self, quant: Option<Quant>) -> u64 {
        let matrices = self
            .matrices
            .iter()
            .filter(|plan| self.drafting || !plan.draft)
            .map(|plan| plan.resident_bytes(quant, self.exact));
        let tensors = self.tensors.iter().filter(|plan| self.drafting || !plan.draft);
        matrices.chain(tensors.map(|plan| plan.range.len() as u64)).sum()
    }

    /// The figures that the RAM budget starts from.
    pub fn needs(&self) -> Needs {
        let Dimensions { vocab, max_context, experts_per_token, scratch_values, .. } =
            self.dimensions;
        let catalog = self.running_catalog();
        // Each routed row has its inner vector, unrounded and rounded, and then an output.
        let routed = |layer: &ExpertLayer| {
            layer.width * 4 + experts_per_token * (layer.inner * 8 + layer.width * 4)
        };
        let scratch = scratch_values * 4 + catalog.layers.iter().map(routed).max().unwrap_or(0);
        let layouts =
            || [Some(&self.model), self.drafter()].into_iter().flatten().map(|stage| &*stage.state);
        Needs {
            dense: self.dense_bytes(None),
            dense_by_quant: Quant::ALL
                .map(|quant| (quant.name(), self.dense_bytes(Some(quant))))
                .to_vec(),
            state_fixed: layouts().map(Layout::fixed_bytes).sum(),
            state_per_token: layouts().map(Layout::bytes_per_token).sum(),
            scratch_per_token: scratch as u64 + self.state.window_bytes_per_token(),
            largest_expert: catalog
                .layers
                .iter()
                .map(|layer| layer.resident_bytes() as u64)
                .max()
                .unwrap_or(0),
            all_experts: catalog.resident_bytes(),
            vocab,
            model_context: max_context,
            ..Needs::default()
        }
    }
}

impl MatrixPlan {
    pub fn resident_shape(&self) -> (usize, usize) {
        let (rows, cols) = (self.slice.rows, self.slice.cols());
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    /// Its format in RAM when the file holds it as `stored`.
    pub fn resident_format(&self, stored: Format, exact: bool) -> Format {
        match stored {
            Format::Fp8 | Format::Integer(_) if self.transposed && exact => Format::F32,
            Format::Fp8 | Format::Integer(_) if self.transposed => Format::F16,
            _ => stored,
        }
    }

    /// Its format in the file, after any `quant`.
    pub fn converted_format(&self, quant: Option<Quant>) -> Format {
        let stored = self.encoding.format();
        quant.map_or(stored, |quant| quant.of_layer(self.draft).format(self.role, stored))
    }

    pub fn resident_bytes(&self, quant: Option<Quant>, exact: bool) -> u64 {
        let (stored, (rows, cols)) = (self.converted_format(quant), self.resident_shape());
        self.resident_format(stored, exact).matrix_bytes(rows, cols) as u64
    }
}

/// colibri's containers have no index, so only their numbers tell which file was left behind.
fn gaps_in_numbering<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let number = |name: &str| name.strip_prefix("out-")?.strip_suffix(".safetensors")?.parse().ok();
    let numbers: Vec<u16> = names.filter_map(number).collect();
    let absent = (0..numbers.last().copied().unwrap_or(0)).filter(|n| !numbers.contains(n));
    absent.map(|number| format!("out-{number:05}.safetensors")).collect()
}

fn list(mut problems: Vec<String>) -> String {
    problems.dedup();
    let more = problems.len().saturating_sub(PROBLEMS_SHOWN);
    problems.truncate(PROBLEMS_SHOWN);
    problems.extend((more > 0).then(|| format!("and {more} more")));
    problems.iter().flat_map(|problem| ["\n  ", problem]).collect()
}
