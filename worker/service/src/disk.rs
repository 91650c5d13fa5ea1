//! The records in a worker's store folder, and the room that there is for more.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use coli_checkpoint::expert::ExpertId;
use coli_proto::wire::Welcome;
use coli_store::{Keys, Record, RecordFolder, Source};
use fixedbitset::FixedBitSet;

pub struct Disk {
    pub records: Arc<RecordFolder>,
    /// Records under the model's sampled fingerprint, which may be those of a fine-tune or of its
    /// base. None is used until its checksum has been compared with the real record's.
    pub unchecked: Option<RecordFolder>,
    root: PathBuf,
    keys: Arc<Keys>,
    /// The user's bound on all records together.
    most_bytes: u64,
    /// What this model's records may take, as the coordinator is told.
    capacity: AtomicU64,
}

/// The bytes that can still be stored, and what may be deleted for more.
pub struct Room {
    /// Negative while the records take more than the user allows.
    free: i64,
    /// The first to be deleted comes first.
    evictable: VecDeque<Evictable>,
}

struct Evictable {
    record: Record,
    bytes: u64,
}

impl Disk {
    pub fn open(
        root: &Path,
        most_bytes: Option<u64>,
        keys: Arc<Keys>,
        welcome: &Welcome,
    ) -> Result<Self> {
        let open = |fingerprint| RecordFolder::open(root, fingerprint, keys.clone());
        let records = Arc::new(open(&welcome.fingerprint)?);
        records.remove_leftovers()?;
        let sampled =
            Some(&welcome.sampled_fingerprint).filter(|&name| *name != welcome.fingerprint);
        let unchecked = sampled.map(|name| open(name)).transpose()?;
        let most_bytes = most_bytes.unwrap_or(u64::MAX).min(1 << 60);
        let disk =
            Self { records, unchecked, root: root.into(), keys, most_bytes, capacity: 0.into() };
        disk.capacity.store(disk.measure()?, Relaxed);
        Ok(disk)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    /// Follows the drive's free space, unless it has moved by less than a record.
    pub fn update_capacity(&self) -> Result<()> {
        let record = self.keys.record_sizes().min().unwrap_or(0) as u64;
        let capacity = self.measure()?;
        if capacity / record.max(1) != self.capacity() / record.max(1) {
            self.capacity.store(capacity, Relaxed);
        }
        Ok(())
    }

    pub fn unchecked(&self, id: ExpertId) -> Option<Record> {
        self.unchecked.as_ref()?.get(id)
    }

    /// The room for `share`. Records make way in this order: `spare` ones, which another machine
    /// has too, and then other models', oldest first. Those came from a coordinator or the hub, and
    /// can be fetched again.
    pub fn room(&self, share: &[usize], spare: &FixedBitSet) -> Result<Room> {
        let (others, ids) = (self.others()?, |key| self.keys.id(key));
        let used = self.records.bytes() + total(&others);
        let free = (self.capacity() as i64 - used as i64).min(self.free_space()? as i64);
        let awaited = share.iter().map(|&key| ids(key)).filter(|&id| !self.records.holds(id));
        let awaited: HashSet<_> = awaited.filter_map(|id| Some(self.unchecked(id)?.path)).collect();
        let spare = spare.ones().filter_map(|key| {
            Some(Evictable { record: self.records.get(ids(key))?, bytes: self.keys.bytes([key]) })
        });
        let others = others.into_iter().filter(|other| !awaited.contains(&other.record.path));
        Ok(Room { free, evictable: spare.chain(others).collect() })
    }

    /// Takes room for an expert that has arrived, deleting no more than that needs.
    pub fn claim(&self, room: &mut Room, id: ExpertId, bytes: u64) -> Result<()> {
        if self.records.holds(id) {
            // It replaces a record that cannot be read.
            return Ok(());
        }
        room.evictable.extend(self.unchecked(id).map(|record| Evictable { record, bytes }));
        while room.free < bytes as i64 {
            let Evictable { record, bytes } = room.evictable.pop_front().context(FULL)?;
            let is_in = |folder: &&RecordFolder| {
                folder.get(record.id).is_some_and(|held| held.path == record.path)
            };
            match self.unchecked.iter().chain([&*self.records]).find(is_in) {
                Some(folder) => folder.remove(record.id)?,
                None => record.delete()?,
            }
            room.free += bytes as i64;
        }
        room.free -= bytes as i64;
        Ok(())
    }

    /// The bytes of the records that are not known to be this model's.
    pub fn other_bytes(&self) -> Result<u64> {
        Ok(total(&self.others()?))
    }

    fn measure(&self) -> Result<u64> {
        let possible = self.records.bytes() + self.other_bytes()? + self.free_space()? / 10 * 9;
        Ok(possible.min(self.most_bytes))
    }

    fn free_space(&self) -> Result<u64> {
        Ok(coli_host::free_space(&self.root)?.min(1 << 60))
    }

    /// The records of other models, with the oldest first.
    fn others(&self) -> Result<Vec<Evictable>> {
        let mut others = Vec::new();
        for record in RecordFolder::of_all_models(&self.root)? {
            if self.records.get(record.id).is_none_or(|own| own.path != record.path)
                && let Ok(file) = record.path.metadata()
            {
                others.push((file.modified().ok(), Evictable { record, bytes: file.len() }));
            }
        }
        others.sort_by_key(|(written, _)| *written);
        Ok(others.into_iter().map(|(_, other)| other).collect())
    }
}

pub const FULL: &str = "the store has no room for more experts; free its drive or raise --store-gb";

impl Room {
    /// The bytes that would fit if all that may be deleted were.
    pub fn most_bytes(&self) -> u64 {
        (self.free + total(&self.evictable) as i64).max(0) as u64
    }
}

fn total<'a>(records: impl IntoIterator<Item = &'a Evictable>) -> u64 {
    records.into_iter().map(|record| record.bytes).sum()
}
