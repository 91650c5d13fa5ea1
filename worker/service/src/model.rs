//! The experts of the model that the coordinator runs: where this worker has them, and its cache.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::Catalog;
use coli_proto::bits;
use coli_proto::wire::{Holdings, Offer, Welcome};
use coli_store::{Experts, Keys, Mirror, Shelf, Source, Store, StoreOptions};
use fixedbitset::FixedBitSet;
use parking_lot::Mutex;

use super::copy::{self, OwnFiles};
use super::{Config, ModelCopy, measure};

pub struct Model {
    pub keys: Arc<Keys>,
    pub store: Arc<Store>,
    pub shelf: Arc<Shelf>,
    /// The hub's copy, if experts come from there.
    pub origin: Option<Arc<Checkpoint>>,
    /// Why fetching is stuck, or empty.
    pub trouble: Mutex<String>,
    own: Option<Arc<OwnFiles>>,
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
        let shelf =
            Arc::new(Shelf::open(config.folder.path(), &welcome.fingerprint, catalog.clone())?);
        shelf.remove_leftovers()?;

        let mut sources: Vec<Arc<dyn Source>> = vec![shelf.clone()];
        let (mut own, mut origin, mut disk_rate) = (None, None, None);
        match &config.copy {
            None => {}
            Some(ModelCopy::Remote(copy)) => {
                copy::check(copy, &catalog, &welcome)?;
                origin = Some(copy.clone());
            }
            Some(ModelCopy::Local(copy)) => {
                copy::check(copy, &catalog, &welcome)?;
                sources
                    .push(own.insert(Arc::new(OwnFiles::new(copy.clone(), keys.clone()))).clone());
                for folder in &options.mirrors {
                    let mirror = Mirror::open(folder, copy, &welcome.fingerprint, &catalog);
                    sources.extend(Mirror::usable(mirror).map(|mirror| Arc::new(mirror) as _));
                }
                let files: Vec<PathBuf> =
                    (0..copy.files().len()).map(|file| copy.path(file)).collect();
                disk_rate = measure::disk_rate(&files, &catalog.layers[0]).ok();
            }
        }
        let probe = || measure::probe_disk(config.folder.path(), &catalog);
        let disk_rate = disk_rate.map_or_else(probe, Ok)?;
        let disk_limit = options.disk_limit.unwrap_or(0.0);
        let compute_rate =
            coli_store::measure::compute_rate(&config.thread_pool, &catalog.layers[0])?;
        let store = Store::with_sources(sources, catalog, config.thread_pool.clone(), options)?;
        let offer = Offer {
            id: config.folder.id(),
            name: config.name.clone(),
            store_bytes: room(config, &shelf)?,
            cache_bytes: store.cache_bytes(),
            compute_rate,
            disk_rate,
            disk_limit,
            has_origin: origin.is_some(),
            holdings: None,
        };
        let [cache, room] = [offer.cache_bytes, offer.store_bytes].map(|bytes| bytes as f64 / 1e9);
        tracing::info!("offering {cache:.2} GB of RAM and {room:.2} GB of disk for experts");
        Ok(Self { keys, store, shelf, origin, trouble: Mutex::default(), own, welcome, offer })
    }

    pub fn is_described_by(&self, welcome: &Welcome) -> bool {
        (&self.welcome.fingerprint, &self.welcome.catalog)
            == (&welcome.fingerprint, &welcome.catalog)
    }

    pub fn store_bytes(&self) -> u64 {
        self.offer.store_bytes
    }

    pub fn offer(&self) -> Offer {
        Offer { holdings: Some(self.holdings()), ..self.offer.clone() }
    }

    pub fn holdings(&self) -> Holdings {
        let none = || FixedBitSet::with_capacity(self.keys.count());
        Holdings {
            held: bits::encode(&self.keys.select(|id| self.store.holds(id))),
            own: bits::encode(&self.own.as_ref().map_or_else(none, |files| files.held())),
            resident: bits::encode(&self.keys.select(|id| self.store.is_cached(id))),
            trouble: self.trouble.lock().clone(),
        }
    }
}

/// How many bytes of records this model may keep. Other models' shares count, and are left alone.
fn room(config: &Config, shelf: &Shelf) -> Result<u64> {
    let siblings = shelf.folder().parent().into_iter().flat_map(entries);
    let mut of_others = 0;
    for other in siblings.filter(|path| path != shelf.folder()) {
        let bytes: u64 =
            entries(&other).flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        let gigabytes = bytes as f64 / 1e9;
        tracing::info!(
            "{} has {gigabytes:.2} GB of another model; it may be deleted",
            other.display()
        );
        of_others += bytes;
    }
    let possible = shelf.bytes() + coli_host::free_space(config.folder.path())? / 10 * 9;
    Ok(config.store_bytes.map_or(possible, |bytes| bytes.saturating_sub(of_others).min(possible)))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
