//! What goes into a container, and in which format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use coli_checkpoint::expert::{ExpertLayer, ExpertNames};
use coli_checkpoint::{Checkpoint, Manifest, Stored};
use coli_kernels::format::{Encoding, Format};
use coli_models::{Blueprint, Quant, Role, TOWER_PREFIX, TensorKind, has_tower};

pub(crate) struct Recipe {
    pub quant: Quant,
    /// The key is the matrix's name in the container.
    pub matrices: BTreeMap<String, ConvertedMatrix>,
    /// Tensors that are copied as they are.
    pub plain: BTreeSet<String>,
    /// The vision tower's tensors, which are copied as they are too.
    pub tower: BTreeSet<String>,
    pub experts: Vec<ConvertedLayer>,
}

/// A dense matrix of the source, and the format that it will have.
pub(crate) struct ConvertedMatrix {
    pub stored: Stored,
    pub format: Format,
}

/// A layer's experts as the source has them, and as the container will.
pub(crate) struct ConvertedLayer {
    pub from: ExpertLayer,
    pub to: ExpertLayer,
}

impl Recipe {
    /// Without `whole`, the experts, the tower and any table that is read from disk stay in the
    /// source.
    pub fn new(
        source: &Checkpoint,
        blueprint: &Blueprint,
        quant: Quant,
        whole: bool,
    ) -> Result<Self> {
        let matrices = blueprint.matrices.iter().map(|plan| {
            let stored = plan.stored.clone().context("a config alone cannot be converted")?;
            Ok((
                plan.slice.key(),
                ConvertedMatrix { stored, format: plan.converted_format(Some(quant)) },
            ))
        });
        let plain =
            blueprint.tensors.iter().filter(|plan| whole || plan.kind != TensorKind::OnDisk);
        let layers = blueprint.catalog.layers.iter().filter(|_| whole);
        Ok(Self {
            quant,
            matrices: matrices.collect::<Result<_>>()?,
            plain: plain.map(|plan| plan.name.clone()).collect(),
            tower: tower_tensors(source).filter(|_| whole).map(String::from).collect(),
            experts: layers
                .map(|layer| ConvertedLayer {
                    from: layer.clone(),
                    to: as_records(blueprint, layer, quant),
                })
                .collect(),
        })
    }

    /// Leaves out the draft layer if `folder` holds a container that was finished without it. Adding
    /// it would change the fingerprint, by which heat, mirrors and workers' stores are found.
    pub fn fitted_to(mut self, folder: &Path, blueprint: &Blueprint) -> Self {
        let Ok(Some(manifest)) = Manifest::read(folder) else { return self };
        let matrices = blueprint.matrices.iter().filter(|plan| plan.draft);
        let keys: BTreeSet<String> = matrices.map(|plan| plan.slice.key()).collect();
        if keys.iter().any(|key| manifest.matrices.contains_key(key)) {
            return self;
        }
        self.matrices.retain(|key, _| !keys.contains(key));
        for plan in blueprint.tensors.iter().filter(|plan| plan.draft) {
            self.plain.remove(&plan.name);
        }
        self.experts.retain(|layer| (layer.from.layer as usize) < blueprint.dimensions.layers);
        self
    }

    pub fn changes_nothing(&self) -> bool {
        self.matrices.values().all(|matrix| matrix.stored.encoding.format() == matrix.format)
            && self.experts.iter().all(|layer| layer.from.formats() == layer.to.formats())
    }
}

/// The names of the tensors of a vision tower that can be run.
pub(crate) fn tower_tensors(source: &Checkpoint) -> impl Iterator<Item = &str> {
    let can_run = has_tower(source.config());
    source
        .tensors()
        .map(|(name, _)| name)
        .filter(move |name| can_run && name.starts_with(TOWER_PREFIX))
}

/// The name of the tensor that holds a layer's experts in a container.
pub(crate) fn records_tensor(layer: u32) -> String {
    format!("experts.{layer}")
}

/// The layer as a container holds it.
pub fn as_records(blueprint: &Blueprint, layer: &ExpertLayer, quant: Quant) -> ExpertLayer {
    let quant = quant.of_layer(layer.layer as usize >= blueprint.dimensions.layers);
    ExpertLayer {
        names: ExpertNames::Records { tensor: records_tensor(layer.layer) },
        encodings: layer.formats().map(|format| Encoding::Packed(quant.format(Role::Bulk, format))),
        ..layer.clone()
    }
}

/// Whether `--quant` rewrites the experts. It does not copy a terabyte for a few wide layers.
pub fn rewrites_experts(blueprint: &Blueprint, quant: Quant) -> bool {
    let layers = &blueprint.catalog.layers;
    let changes =
        |layer: &&ExpertLayer| as_records(blueprint, layer, quant).formats() != layer.formats();
    layers.iter().filter(changes).count() * 2 > layers.len()
}

/// False for a dense-only download.
pub fn holds_experts(source: &Checkpoint, blueprint: &Blueprint) -> Result<bool> {
    let Some(layer) = blueprint.catalog.layers.first() else { return Ok(true) };
    Ok(layer.locate(source, 0)?.extents.iter().all(|&extent| source.holds(extent)))
}
