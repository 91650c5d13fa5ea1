//! A model reduced to the figures that its needs and its speed depend on.

use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_cluster::policy::split::Work;
use coli_device::gpu::Demand;
use coli_engine::card::CARD_CHUNK;
use coli_kernels::format::Format;
use coli_models::{Blueprint, Quant, Role, TensorKind};
use coli_store::budget::Needs;

use crate::LONG_PROMPT_TOKENS;

/// Matrices of one format, all of which a token passes through.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub format: Format,
    pub bytes: f64,
    pub weights: f64,
}

/// Matrices that workers may take slices of, and that are multiplied together.
#[derive(Clone, Copy)]
pub(super) struct DenseGroup {
    pub work: Work,
    pub is_head: bool,
}

pub struct Workload {
    pub family: String,
    pub quant: Option<Quant>,
    pub(super) needs: Needs,
    pub(super) demand: Demand,
    pub(super) layers: usize,
    pub(super) experts_per_token: usize,
    /// The multiply-adds of the long prompt's attention.
    pub(super) attention: f64,
    pub(super) dense: Vec<Load>,
    pub(super) dense_groups: Vec<DenseGroup>,
    /// How many weights the output head has, which a prompt needs for its last token alone.
    pub(super) head_weights: f64,
    /// The experts as they run, after any `--quant`.
    pub(super) catalog: Catalog,
    pub download_bytes: u64,
    /// All of the download but its experts.
    pub(super) dense_download_bytes: u64,
    /// The size of what `--quant` writes.
    pub(super) converted_bytes: u64,
    /// Random routers favour no expert.
    pub(super) flat_routing: bool,
}

impl Workload {
    /// Describes a model that has been opened, and converted if it was to be.
    pub fn of_running(blueprint: &Blueprint) -> Self {
        Self::new(blueprint, None, coli_host::default_threads(), None, false)
    }

    pub(super) fn new(
        blueprint: &Blueprint,
        quant: Option<Quant>,
        threads: usize,
        file_bytes: Option<u64>,
        may_rewrite: bool,
    ) -> Self {
        let mut stored = blueprint.catalog.clone();
        stored.layers.retain(|layer| (layer.layer as usize) < blueprint.dimensions.layers);
        let rewritten =
            quant.filter(|&quant| may_rewrite && coli_convert::rewrites_experts(blueprint, quant));
        let as_run = |layer: &ExpertLayer| match rewritten {
            Some(quant) => coli_convert::as_records(blueprint, layer, quant),
            None => layer.clone(),
        };
        let catalog = Catalog { layers: stored.layers.iter().map(as_run).collect() };
        let needs = Needs {
            dense: blueprint.dense_bytes(quant),
            largest_expert: catalog
                .layers
                .iter()
                .map(|layer| layer.resident_bytes() as u64)
                .max()
                .unwrap_or(0),
            all_experts: catalog.resident_bytes(),
            ..coli_engine::needs(blueprint, threads)
        };
        let mut on_card = blueprint.workload(quant, needs.model_context, CARD_CHUNK);
        coli_store::add_experts(
            &mut on_card,
            &catalog,
            blueprint.dimensions.experts_per_token,
            &[],
        );

        let running = || blueprint.matrices.iter().filter(|plan| !plan.draft);
        let is_head = |rows: usize| rows >= needs.vocab;
        // An embedding costs a token one row, unless it is the head as well.
        let tied = !running().any(|plan| plan.role != Role::Embedding && is_head(plan.slice.rows));
        let (mut dense, mut head_weights) = (Vec::<Load>::new(), 0.0);
        for plan in running().filter(|plan| tied || plan.role != Role::Embedding) {
            let format = plan.converted_format(quant);
            let (bytes, weights) = (
                plan.resident_bytes(quant, false) as f64,
                (plan.slice.rows * plan.slice.cols()) as f64,
            );
            dense.push(Load { format: plan.resident_format(format, false), bytes, weights });
            head_weights += if is_head(plan.slice.rows) { weights } else { 0.0 };
        }

        let group = |indices: Vec<usize>| {
            let plans = || indices.iter().map(|&index| &blueprint.matrices[index]);
            let work = Work::of_token(plans().map(|plan| {
                let (rows, cols) = plan.resident_shape();
                (plan.resident_format(plan.converted_format(quant), false), rows, cols)
            }));
            let is_head = plans().any(|plan| is_head(plan.slice.rows));
            plans().all(|plan| !plan.draft).then_some(DenseGroup { work, is_head })
        };
        let dense_groups = blueprint.matrix_groups().into_iter().filter_map(group).collect();

        let matrices = running()
            .map(|plan| plan.encoding.stored_bytes(plan.slice.rows, plan.slice.cols()) as u64);
        let tensors = blueprint.tensors.iter().map(|plan| plan.stored_bytes);
        let (download_bytes, dense_download_bytes) = match file_bytes {
            Some(bytes) => (bytes, bytes.saturating_sub(blueprint.catalog.stored_bytes())),
            None => {
                let dense: u64 = matrices.chain(tensors).sum();
                (dense + stored.stored_bytes(), dense)
            }
        };
        let converted_bytes = match (quant, rewritten) {
            (_, Some(quant)) => {
                let records = blueprint
                    .catalog
                    .layers
                    .iter()
                    .map(|layer| coli_convert::as_records(blueprint, layer, quant));
                let tables =
                    blueprint.tensors.iter().filter(|plan| plan.kind == TensorKind::OnDisk);
                needs.dense
                    + tables.map(|plan| plan.stored_bytes).sum::<u64>()
                    + Catalog { layers: records.collect() }.stored_bytes()
            }
            _ if needs.dense != blueprint.dense_bytes(None) => needs.dense,
            _ => 0,
        };
        Self {
            family: blueprint.family.clone(),
            quant,
            attention: blueprint.attention_multiply_adds(LONG_PROMPT_TOKENS),
            needs,
            demand: on_card.demand,
            layers: blueprint.dimensions.layers,
            experts_per_token: blueprint.dimensions.experts_per_token,
            dense,
            dense_groups,
            head_weights,
            catalog,
            download_bytes,
            dense_download_bytes,
            converted_bytes,
            flat_routing: false,
        }
    }

    /// How many weights all routed experts have, without draft layers.
    pub fn routed_parameters(&self) -> u64 {
        self.catalog
            .layers
            .iter()
            .map(|layer| 3 * (layer.width * layer.inner) as u64 * u64::from(layer.count))
            .sum()
    }

    /// The weights that one decoded token passes through, in bytes of RAM.
    pub fn bytes_per_token(&self) -> u64 {
        let calls = (self.catalog.layers.len() * self.experts_per_token) as f64;
        let routed = self.expert().map(|load| load.bytes * calls);
        self.dense.iter().map(|load| load.bytes).chain(routed).sum::<f64>().round() as u64
    }

    /// Gate, up and down of the average expert.
    pub(super) fn expert(&self) -> impl Iterator<Item = Load> {
        let share = 1.0 / self.catalog.layers.len() as f64;
        self.catalog.layers.iter().flat_map(move |layer| {
            layer.formats().into_iter().zip(layer.shapes()).map(move |(format, (rows, cols))| {
                Load {
                    format,
                    bytes: format.matrix_bytes(rows, cols) as f64 * share,
                    weights: (rows * cols) as f64 * share,
                }
            })
        })
    }

    pub(super) fn formats(&self) -> impl Iterator<Item = Format> {
        self.dense.iter().copied().chain(self.expert()).map(|load| load.format)
    }
}
