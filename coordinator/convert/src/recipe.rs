//! What goes into a container, and in which format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use coli_checkpoint::Stored;
use coli_checkpoint::expert::{ExpertLayer, ExpertNames};
use coli_kernels::format::{Encoding, Format};
use coli_models::model::{Blueprint, Quant, Role, TensorKind};

use super::layout::records_tensor;

pub(super) struct Recipe {
    /// By their names in the container.
    pub matrices: BTreeMap<String, (Stored, Format)>,
    /// Tensors that are copied as they are.
    pub plain: BTreeSet<String>,
    /// Each layer as it is and as it will be.
    pub experts: Vec<(ExpertLayer, ExpertLayer)>,
}

impl Recipe {
    /// Without `whole`, the experts and any table that is read from disk stay in the source.
    pub fn new(blueprint: &Blueprint, quant: Quant, whole: bool) -> Result<Self> {
        let matrices = blueprint.matrices.iter().map(|plan| {
            let stored = plan.stored.clone().context("a config alone cannot be converted")?;
            Ok((plan.slice.key(), (stored, plan.converted_format(Some(quant)))))
        });
        let plain =
            blueprint.tensors.iter().filter(|plan| whole || plan.kind != TensorKind::OnDisk);
        let layers = blueprint.catalog.layers.iter().filter(|_| whole);
        Ok(Self {
            matrices: matrices.collect::<Result<_>>()?,
            plain: plain.map(|plan| plan.name.clone()).collect(),
            experts: layers
                .map(|layer| (layer.clone(), as_records(blueprint, layer, quant)))
                .collect(),
        })
    }

    pub fn changes_nothing(&self) -> bool {
        self.matrices.values().all(|(stored, format)| stored.encoding.format() == *format)
            && self.experts.iter().all(|(from, to)| from.formats() == to.formats())
    }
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
