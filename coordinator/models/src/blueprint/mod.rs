//! A model described without reading a weight. Loading, conversion, `info` and `plan` all start here.

mod card;
mod check;
mod groups;
mod load;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_checkpoint::gguf::Description;
use coli_checkpoint::{CONFIG_FILE, Checkpoint};
use coli_device::{Arena, StateLayout, Weight, Workspace};
use serde_json::Value;

use crate::config::positive;
use crate::families::gguf::Adapted;
use crate::families::{self, Model};
use crate::gguf::{Names, reworded};
use crate::inventory::{ConstantPlan, MatrixPlan, TensorPlan};
use crate::layers::attention_cost::AttentionCost;
use crate::quant::{Quant, Role};
use crate::scope::{Claims, Declared, Scope, Sources};
use crate::transformer::{Dimensions, Transformer};

pub struct Blueprint {
    /// The config's `model_type`.
    pub family: String,
    pub dimensions: Dimensions,
    pub matrices: Vec<MatrixPlan>,
    pub tensors: Vec<TensorPlan>,
    /// The routed experts, those of draft layers included.
    pub catalog: Catalog,
    pub state: Arc<StateLayout>,
    pub exact: bool,
    /// Past this many tokens these weights depart from the model, for want of its indexer.
    pub lossy_past: Option<usize>,
    pub model: Stage,
    /// The handle of each of `matrices`.
    weights: Vec<Weight>,
    drafter: Option<Stage>,
    draft_fault: Option<String>,
    drafting: bool,
    is_gguf: bool,
    workspace: Workspace,
    /// Tensors whose names start with one of these are known and unused.
    skipped: Vec<String>,
}

/// Something that the engine can step through: the model proper, or its drafter.
pub struct Stage {
    pub transformer: Transformer,
    /// The number of its first layer in the catalog.
    pub first_layer: usize,
    pub state: Arc<StateLayout>,
    attention: AttentionCost,
    arena: Arena,
    constants: Vec<ConstantPlan>,
}

impl Stage {
    fn new(transformer: Transformer, first_layer: usize, claims: Claims) -> Self {
        let Claims { arena, state, constants, attention } = claims;
        Self { transformer, first_layer, state: Arc::new(state), attention, arena, constants }
    }
}

/// The bytes that running a model takes beside its weights.
pub struct Footprint {
    /// One sequence's state that does not grow with its length.
    pub state_fixed: u64,
    pub state_per_token: u64,
    /// A step's activations, for each token in it.
    pub scratch_per_token: u64,
    pub workspace: Workspace,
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
        let describe = || {
            let (blueprint, problems) =
                Self::declare(dense.config(), Some(Sources { dense, experts }), exact)?;
            blueprint.check(dense, experts, problems).map(|()| blueprint)
        };
        if !experts.is_gguf() {
            return describe();
        }
        check::ensure_no_missing_file(experts)?;
        let shown = experts.location().display();
        describe().map_err(reworded).with_context(|| format!("cannot run {shown}"))
    }

    /// Describes what a config implies, with every matrix taken to be BF16.
    pub fn from_config(config: &Value) -> Result<Self> {
        let (blueprint, problems) = Self::declare(config, None, false)?;
        ensure!(
            problems.is_empty(),
            "{CONFIG_FILE} is impossible; restore the publisher's:{}",
            check::list(problems)
        );
        Ok(blueprint)
    }

    /// Returns the problems with single tensors too, so that the user hears of all at once.
    fn declare(
        config: &Value,
        sources: Option<Sources>,
        exact: bool,
    ) -> Result<(Self, Vec<String>)> {
        let Some(description) = Description::of(config)? else {
            return Self::declare_family(config, sources, None, exact);
        };
        let Adapted { config, names, skipped } = families::gguf::adapt(description)?;
        let (mut blueprint, mut problems) =
            Self::declare_family(&config, sources, Some(&names), exact)?;
        blueprint.skipped = skipped;
        problems.extend(names.problems());
        Ok((blueprint, problems))
    }

    fn declare_family(
        config: &Value,
        sources: Option<Sources>,
        gguf: Option<&Names>,
        exact: bool,
    ) -> Result<(Self, Vec<String>)> {
        let declared = RefCell::new(Declared::default());
        let family = config["model_type"].as_str().unwrap_or_default().to_owned();
        let Model { transformer, drafter, lossy_past } =
            families::declare(&family, config, &Scope::root(&declared, sources, gguf, exact))?;
        let (mut declared, dimensions) = (declared.into_inner(), transformer.dimensions);
        declared.experts.sort_by_key(|layer| layer.layer);
        positive(&[("max_position_embeddings", dimensions.max_context)])?;
        let model = Stage::new(transformer, 0, declared.main);
        let blueprint = Self {
            family,
            dimensions,
            matrices: declared.matrices,
            weights: declared.weights,
            tensors: declared.tensors,
            catalog: Catalog { layers: declared.experts },
            state: Arc::clone(&model.state),
            exact,
            lossy_past,
            model,
            drafter: drafter.map(|drafter| Stage::new(drafter, dimensions.layers, declared.draft)),
            draft_fault: declared.draft_fault,
            drafting: false,
            is_gguf: gguf.is_some(),
            workspace: declared.workspace,
            skipped: declared.skipped,
        };
        Ok((blueprint, declared.problems))
    }

    /// Counts and loads the drafter too, if the checkpoint has one.
    pub fn set_drafting(&mut self, drafting: bool) {
        let ruined = |plan: &MatrixPlan| {
            plan.draft && plan.role == Role::Sensitive && plan.encoding.format().bits() < 8
        };
        if let Some(fault) = self.draft_fault.as_ref().filter(|_| drafting) {
            tracing::warn!(
                "the draft layer is left out; download all of its files to use it: {fault}"
            );
        }
        self.drafting = drafting && self.drafter.is_some();
        // A GGUF has a scale for every few weights, and no other copy of the layer to turn to.
        if self.drafting && !self.is_gguf && self.matrices.iter().any(ruined) {
            tracing::warn!(
                "the draft layer is stored in under 8 bits and would nearly always guess wrong, so it is left out; get its int8 files to use it"
            );
            self.drafting = false;
        }
    }

    pub fn drafter(&self) -> Option<&Stage> {
        self.drafter.as_ref().filter(|_| self.drafting)
    }

    /// The experts that will run.
    pub fn running_catalog(&self) -> Catalog {
        let runs =
            |layer: &&ExpertLayer| self.drafting || (layer.layer as usize) < self.dimensions.layers;
        Catalog { layers: self.catalog.layers.iter().filter(runs).cloned().collect() }
    }

    /// The count of all weights, those of draft layers included.
    pub fn parameters(&self) -> u64 {
        // Two plans may read one matrix.
        let slices = self.matrices.iter().map(|plan| &plan.slice);
        let matrices: BTreeMap<_, _> =
            slices.map(|slice| (slice.key(), slice.rows * slice.cols())).collect();
        let tensors = self.tensors.iter().map(|plan| plan.shape.iter().product());
        let layers = self.catalog.layers.iter();
        let experts = layers.map(|layer| layer.parameters() * layer.count as usize);
        matrices.into_values().chain(tensors).chain(experts).map(|count| count as u64).sum()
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

    /// The multiply-adds that attention and indexers take over a prompt.
    pub fn attention_multiply_adds(&self, tokens: usize) -> f64 {
        self.model.attention.of_prompt(tokens)
    }

    pub fn footprint(&self) -> Footprint {
        let Dimensions { experts_per_token, scratch_values, .. } = self.dimensions;
        // Each routed row has its inner vector, unrounded and rounded, and then an output.
        let routed = |layer: &ExpertLayer| {
            layer.width * 4 + experts_per_token * (layer.inner * 8 + layer.width * 4)
        };
        let of_experts = self.running_catalog().layers.iter().map(routed).max().unwrap_or(0);
        let layouts =
            || [Some(&self.model), self.drafter()].into_iter().flatten().map(|stage| &*stage.state);
        Footprint {
            state_fixed: layouts().map(StateLayout::fixed_bytes).sum(),
            state_per_token: layouts().map(StateLayout::bytes_per_token).sum(),
            scratch_per_token: (scratch_values * 4 + of_experts) as u64
                + self.state.window_bytes_per_token(),
            workspace: self.workspace,
        }
    }
}
