//! The experts of the model that the coordinator runs: where this worker has them, and its cache.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_kernels::MatmulRate;
use coli_proto::wire::{Holdings, Offer, SliceOffer, Welcome};
use coli_proto::{SliceBudget, bits};
use coli_store::measure::compute_rate;
use coli_store::{Experts, Files, Keys, Mirror, Source, Store, StoreOptions};
use parking_lot::Mutex;

use super::disk::{self, Disk};
use super::slices::Slices;
use super::{Config, ModelCopy, measure};

pub struct Model {
    pub keys: Arc<Keys>,
    pub store: Arc<Store>,
    pub disk: Disk,
    pub slices: Slices,
    /// The hub's copy, if experts come from there.
    pub origin: Option<Arc<Checkpoint>>,
    /// Why fetching is stuck, or empty.
    pub trouble: Mutex<String>,
    /// The copy that is read in place.
    own: Option<Arc<Files>>,
    welcome: Welcome,
    offer: Offer,
}

impl Model {
    pub fn open(config: &Config, welcome: Welcome) -> Result<Self> {
        let catalog: Arc<Catalog> = serde_json::from_str(&welcome.catalog)
            .context("the coordinator's catalog is malformed")?;
        let keys = Arc::new(Keys::validated(catalog.clone())?);
        // Until there is a share, nothing is worth loading.
        let options = StoreOptions { cache_only: Some(Vec::new()), ..(config.sizing)(&catalog)? };
        config.copy.iter().try_for_each(|copy| copy.check(&welcome))?;
        let disk = Disk::open(config.folder.path(), config.store_bytes, keys.clone(), &welcome)?;

        let mut sources: Vec<Arc<dyn Source>> = vec![disk.records.clone()];
        let (mut own, mut origin, mut disk_rate) = (None, None, None);
        match &config.copy {
            None => {}
            Some(ModelCopy::Remote(copy)) => origin = Some(copy.clone()),
            Some(ModelCopy::Local(copy)) => {
                let files = Arc::new(Files::new(copy.clone(), catalog.clone()));
                sources.push(own.insert(files).clone());
                for folder in &options.mirrors {
                    let mirror = Mirror::open(folder, copy, &welcome.fingerprint, &catalog);
                    sources.extend(Mirror::usable(mirror).map(|mirror| Arc::new(mirror) as _));
                }
                let files: Vec<PathBuf> =
                    (0..copy.files().len()).map(|file| copy.path(file)).collect();
                disk_rate = measure::disk_rate(&files, &catalog.layers[0]).ok();
            }
        }
        let disk_rate =
            disk_rate.unwrap_or_else(|| measure::store_rate(config.folder.path(), &catalog));
        let disk_limit = options.disk_limit.unwrap_or(0.0);
        let compute_rate = compute_rate(&config.thread_pool, &catalog.layers[0])?;
        let ram_bytes = options.cache_bytes;
        let MatmulRate { single: single_rate, batched: batched_rate } =
            MatmulRate::measure(&config.thread_pool, catalog.resident_bytes(), ram_bytes);
        let store = Store::with_sources(sources, catalog, config.thread_pool.clone(), options)?;
        let offer = Offer {
            id: config.folder.id(),
            name: config.name.clone(),
            cache_bytes: store.cache_bytes()
                + store.gpu().map_or(0, |gpu| gpu.placement().expert_bytes),
            compute_rate,
            disk_rate,
            disk_limit,
            has_origin: origin.is_some(),
            holdings: None,
            compute_limit: config.thread_pool.compute_limit().unwrap_or(0.0),
            slices: Some(SliceOffer { single_rate, batched_rate, ram_bytes }),
        };
        let gigabytes = |bytes| bytes as f64 / 1e9;
        let (cache, room) = (gigabytes(offer.cache_bytes), gigabytes(disk.capacity()));
        tracing::info!("offering {cache:.2} GB of RAM and {room:.2} GB of disk for experts");
        let others = gigabytes(disk.other_bytes()?);
        if others > 0.0 {
            tracing::info!(
                "the store has {others:.2} GB of experts that are not known to be this model's; \
                 those that prove to be are used, and the others make way as room is needed"
            );
        }
        let slices = Slices::new(SliceBudget { ram_bytes });
        Ok(Self {
            keys,
            store,
            disk,
            slices,
            origin,
            trouble: Mutex::default(),
            own,
            welcome,
            offer,
        })
    }

    pub fn is_described_by(&self, welcome: &Welcome) -> bool {
        (&self.welcome.fingerprint, &self.welcome.catalog)
            == (&welcome.fingerprint, &welcome.catalog)
    }

    pub fn offer(&self) -> Offer {
        Offer { holdings: Some(self.holdings()), ..self.offer.clone() }
    }

    /// Whether it can be given no expert at all, for want of room.
    pub fn has_no_room(&self) -> bool {
        let fits = |bytes: usize| bytes as u64 <= self.disk.capacity();
        !self.keys.record_sizes().any(fits) && !self.keys.catalog().ids().any(|id| self.owns(id))
    }

    pub fn holdings(&self) -> Holdings {
        let set = |has: &dyn Fn(ExpertId) -> bool| bits::encode(&self.keys.select(has));
        let (unchecked, unreadable) = (self.disk.unchecked.as_ref(), self.store.unreadable());
        Holdings {
            held: set(&|id| self.store.holds(id) && !unreadable.contains(&id)),
            own: set(&|id| self.owns(id)),
            resident: set(&|id| self.store.is_cached(id)),
            unchecked: set(&|id| unchecked.is_some_and(|records| records.holds(id))),
            store_bytes: self.disk.capacity(),
            trouble: if self.has_no_room() {
                disk::FULL.into()
            } else {
                self.trouble.lock().clone()
            },
        }
    }

    fn owns(&self, id: ExpertId) -> bool {
        self.own.as_ref().is_some_and(|files| files.holds(id))
    }
}
