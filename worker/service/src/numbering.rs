//! Experts as they are named on the wire: by one number through the whole model.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer};
use coli_proto::Bitmap;
use coli_store::Keys;

/// Twelve times the experts of the largest model known.
const MAX_EXPERTS: usize = 1 << 20;

/// The store's [`Keys`], with checks for what comes from a peer.
pub struct Numbering {
    catalog: Arc<Catalog>,
    keys: Keys,
}

impl Numbering {
    pub fn new(catalog: Arc<Catalog>) -> Result<Self> {
        catalog.validate()?;
        let keys = Keys::new(catalog.clone());
        let count = keys.count();
        ensure!((1..=MAX_EXPERTS).contains(&count), "a cluster cannot serve {count} experts");
        Ok(Self { catalog, keys })
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub fn count(&self) -> usize {
        self.keys.count()
    }

    /// A layer, and the numbers of its experts.
    pub fn layer(&self, layer: u32) -> Result<(&ExpertLayer, Range<usize>)> {
        let entry =
            self.catalog.layer(layer).with_context(|| format!("layer {layer} has no experts"))?;
        let first = self.keys.key(ExpertId { layer, expert: 0 })?;
        Ok((entry, first..first + entry.count as usize))
    }

    pub fn number(&self, id: ExpertId) -> Result<usize> {
        self.keys.key(id)
    }

    pub fn checked(&self, number: u32) -> Result<usize> {
        ensure!((number as usize) < self.count(), "there is no expert number {number}");
        Ok(number as usize)
    }

    /// `number` is below [`Self::count`], here and in the methods below.
    pub fn id(&self, number: usize) -> ExpertId {
        self.keys.id(number)
    }

    pub fn layer_of(&self, number: usize) -> &ExpertLayer {
        self.keys.layer(number)
    }

    pub fn record_bytes(&self, number: usize) -> u64 {
        self.keys.record_bytes(number) as u64
    }

    /// The experts of which `holds` is true.
    pub fn select(&self, holds: impl Fn(ExpertId) -> bool) -> Bitmap {
        let mut ids = self.catalog.ids();
        Bitmap::from_fn(self.count(), |_| ids.next().is_some_and(&holds))
    }

    /// The size of the records of those experts of which `counts` is true.
    pub fn bytes(&self, counts: impl Fn(usize) -> bool) -> u64 {
        (0..self.count())
            .filter(|&number| counts(number))
            .map(|number| self.record_bytes(number))
            .sum()
    }
}
