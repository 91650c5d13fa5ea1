//! Numbers a catalog's experts from 0, in order of layer and then expert.
//!
//! An expert's number is its *key*. The cache, heat, placement and the wire all go by keys.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer};
use fixedbitset::FixedBitSet;

/// Twelve times the experts of the largest model known.
const MAX_EXPERTS: usize = 1 << 20;
const LAYERS_NAMED: usize = 4;
const RUNS_NAMED: usize = 8;

pub struct Keys {
    catalog: Arc<Catalog>,
    /// One entry for each of the catalog's layers.
    layers: Vec<LayerKeys>,
    count: usize,
}

struct LayerKeys {
    first: usize,
    record_bytes: usize,
}

impl Keys {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let mut count = 0;
        let layers = catalog.layers.iter().map(|layer| {
            let first = count;
            count += layer.count as usize;
            LayerKeys { first, record_bytes: layer.resident_bytes() }
        });
        Self { layers: layers.collect(), count, catalog }
    }

    /// Checks a catalog that goes over the network, or came over it.
    pub fn validated(catalog: Arc<Catalog>) -> Result<Self> {
        catalog.validate()?;
        let keys = Self::new(catalog);
        let count = keys.count;
        ensure!((1..=MAX_EXPERTS).contains(&count), "a cluster cannot serve {count} experts");
        Ok(keys)
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn key(&self, id: ExpertId) -> Result<usize> {
        let layers = &self.catalog.layers;
        (layers.binary_search_by_key(&id.layer, |layer| layer.layer).ok())
            .filter(|&index| id.expert < layers[index].count)
            .map(|index| self.layers[index].first + id.expert as usize)
            .with_context(|| format!("the model has no {id}"))
    }

    /// Checks a key that came from a peer. The methods that take a key rely on it.
    pub fn checked(&self, key: u32) -> Result<usize> {
        ensure!((key as usize) < self.count, "there is no expert number {key}");
        Ok(key as usize)
    }

    /// The keys of one layer's experts.
    pub fn range(&self, layer: u32) -> Result<Range<usize>> {
        let first = self.key(ExpertId { layer, expert: 0 })?;
        Ok(first..first + self.layer(first).count as usize)
    }

    pub fn id(&self, key: usize) -> ExpertId {
        let expert = (key - self.layers[self.layer_index(key)].first) as u32;
        ExpertId { layer: self.layer(key).layer, expert }
    }

    pub fn layer(&self, key: usize) -> &ExpertLayer {
        &self.catalog.layers[self.layer_index(key)]
    }

    pub fn record_bytes(&self, key: usize) -> usize {
        self.layers[self.layer_index(key)].record_bytes
    }

    /// The record size of each layer.
    pub fn record_sizes(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.record_bytes)
    }

    /// The experts of which `is_chosen` is true.
    pub fn select(&self, is_chosen: impl Fn(ExpertId) -> bool) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.count);
        self.catalog.ids().enumerate().for_each(|(key, id)| set.set(key, is_chosen(id)));
        set
    }

    /// The size of these experts' records together.
    pub fn bytes(&self, keys: impl IntoIterator<Item = usize>) -> u64 {
        keys.into_iter().map(|key| self.record_bytes(key) as u64).sum()
    }

    /// Names experts, given in rising order, as "layer 0: experts 1, 4-7; layer 2: experts 3".
    pub fn describe(&self, keys: &[usize]) -> String {
        let ids: Vec<_> = keys.iter().map(|&key| self.id(key)).collect();
        let layers = ids.chunk_by(|a, b| a.layer == b.layer).map(|layer| {
            let runs = layer.chunk_by(|a, b| a.expert + 1 == b.expert).map(|run| match run {
                [first, .., last] => format!("{}-{}", first.expert, last.expert),
                _ => run[0].expert.to_string(),
            });
            format!("layer {}: experts {}", layer[0].layer, abridge(runs, RUNS_NAMED, ", "))
        });
        abridge(layers, LAYERS_NAMED, "; ")
    }

    fn layer_index(&self, key: usize) -> usize {
        self.layers.partition_point(|layer| layer.first <= key) - 1
    }
}

fn abridge(mut items: impl Iterator<Item = String>, most: usize, separator: &str) -> String {
    let mut named: Vec<String> = items.by_ref().take(most).collect();
    named.extend(items.next().map(|_| "and more".into()));
    named.join(separator)
}
