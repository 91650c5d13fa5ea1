//! Numbers a catalog's experts from 0, in order of layer and then expert.

use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer};

pub struct Keys {
    catalog: Arc<Catalog>,
    /// The first key and the record size of each layer.
    layers: Vec<(usize, usize)>,
    count: usize,
}

impl Keys {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let mut count = 0;
        let layers = catalog.layers.iter().map(|layer| {
            count += layer.count as usize;
            (count - layer.count as usize, layer.resident_bytes())
        });
        Self { layers: layers.collect(), count, catalog }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn key(&self, id: ExpertId) -> Result<usize> {
        let layers = &self.catalog.layers;
        (layers.binary_search_by_key(&id.layer, |layer| layer.layer).ok())
            .filter(|&index| id.expert < layers[index].count)
            .map(|index| self.layers[index].0 + id.expert as usize)
            .with_context(|| format!("the model has no {id}"))
    }

    pub fn id(&self, key: usize) -> ExpertId {
        let expert = (key - self.layers[self.layer_index(key)].0) as u32;
        ExpertId { layer: self.layer(key).layer, expert }
    }

    pub fn layer(&self, key: usize) -> &ExpertLayer {
        &self.catalog.layers[self.layer_index(key)]
    }

    pub fn record_bytes(&self, key: usize) -> usize {
        self.layers[self.layer_index(key)].1
    }

    /// The record size of each layer.
    pub fn record_sizes(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|&(_, bytes)| bytes)
    }

    fn layer_index(&self, key: usize) -> usize {
        self.layers.partition_point(|&(first, _)| first <= key) - 1
    }
}
