//! Bringing the worker's share into its store, from the coordinator or the hub.
//!
//! Each expert is one atomic, checksummed record, so resuming is fetching what is not held, and a
//! record that is found damaged simply stops being held.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coli_checkpoint::expert::ExpertId;
use coli_checkpoint::{Checkpoint, checksum};
use coli_host::progress::Progress;
use coli_proto::wire::{self, Purpose};
use coli_proto::{Dialer, Link, Message, bits, printable};
use coli_store::{Experts, Keys, Source};
use fixedbitset::FixedBitSet;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;

use super::disk::{Disk, FULL, Room};
use super::model::Model;

/// Experts on their way at once, so that reading, sending and writing overlap.
pub const LANES: usize = 3;
/// How often the store is checked for records that have gone bad, and failures are retried.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Generous, since a request may queue behind every other worker's.
const PIECE_TIMEOUT: Duration = Duration::from_secs(120);
/// After this many failures the cause is hardly one bad expert, so the lane rests.
const FAILURES_PER_ROUND: usize = 8;

pub struct Share {
    experts: Vec<usize>,
    spare: FixedBitSet,
}

impl Share {
    pub fn check(share: wire::Share, keys: &Keys) -> Result<Self> {
        ensure!(share.experts.len() <= keys.count(), "a share is larger than the model");
        let experts = share.experts.iter().map(|&number| keys.checked(number));
        let spare = bits::decode(&share.spare, keys.count())?;
        Ok(Self { experts: experts.collect::<Result<_>>()?, spare })
    }
}

type Shares = watch::Receiver<Option<Arc<Share>>>;

pub struct Fetcher<'a> {
    pub dialer: &'a Dialer,
    pub session: u64,
    pub model: &'a Arc<Model>,
    /// Signalled when the coordinator should hear of new holdings without delay.
    pub changed: &'a Notify,
}

impl Fetcher<'_> {
    pub async fn run(&self, mut shares: Shares) -> Infallible {
        loop {
            let news = tokio::time::timeout(CHECK_INTERVAL, shares.changed()).await;
            let Some(share) = shares.borrow_and_update().clone() else { continue };
            let Model { store, keys, trouble, .. } = &**self.model;
            let (model, wanted) = (self.model.clone(), share.clone());
            let missing = spawn_blocking(move || find_missing(&model, &wanted));
            let missing = missing.await.unwrap_or_default();
            if news.is_err() && missing.is_empty() && trouble.lock().is_empty() {
                continue;
            }
            let ids: Vec<ExpertId> = share.experts.iter().map(|&key| keys.id(key)).collect();
            store.cache_only(&ids);
            let failure = self.fetch_all(&share, &missing, &shares).await.err();
            let failure = failure.map(|error| format!("{error:#}")).unwrap_or_default();
            let earlier = std::mem::replace(&mut *trouble.lock(), failure.clone());
            if !failure.is_empty() && earlier.is_empty() {
                tracing::warn!("cannot fetch the whole share, and will try again: {failure}");
            }
            store.cache_only(&ids);
            self.changed.notify_one();
        }
    }

    /// Stops early when another share arrives.
    async fn fetch_all(
        &self,
        share: &Arc<Share>,
        missing: &[usize],
        shares: &Shares,
    ) -> Result<()> {
        if missing.is_empty() {
            return Ok(());
        }
        let Model { keys, disk, .. } = &**self.model;
        let (model, wanted) = (self.model.clone(), share.clone());
        let room =
            spawn_blocking(move || model.disk.room(&wanted.experts, &wanted.spare)).await??;
        let mut left = room.most_bytes();
        let mut fitting = missing.to_vec();
        fitting.retain(|&key| {
            let id = keys.id(key);
            // An expert that has a file already can take that file's room.
            disk.records.holds(id)
                || disk.unchecked(id).is_some()
                || left.checked_sub(keys.bytes([key])).inspect(|rest| left = *rest).is_some()
        });

        let progress = Progress::bytes("fetching experts", keys.bytes(fitting.iter().copied()));
        let (queue, room) = (Mutex::new(fitting.iter()), Arc::new(Mutex::new(room)));
        let next = || queue.lock().next().filter(|_| matches!(shares.has_changed(), Ok(false)));
        let ways = Mutex::new(Vec::new());
        let lane = async || {
            let (mut link, mut failures) = (None, Vec::new());
            while failures.len() < FAILURES_PER_ROUND
                && let Some(&key) = next()
            {
                match self.obtain(&mut link, key, room.clone()).await {
                    Ok(way) => {
                        progress.add(keys.bytes([key]));
                        ways.lock().push(way);
                    }
                    Err(error) => failures.push(error),
                }
            }
            failures.pop().map_or(Ok(()), Err)
        };
        join_all((0..LANES).map(|_| lane())).await.into_iter().collect::<Result<()>>()?;
        ensure!(fitting.len() == missing.len(), FULL);
        let count = |wanted| ways.lock().iter().filter(|&&way| way == wanted).count();
        let (fetched, total) = (count(Obtained::Fetched), share.experts.len());
        match count(Obtained::Adopted) {
            0 => tracing::info!("fetched {fetched} of a share of {total} experts"),
            kept => {
                tracing::info!("checked {kept} and fetched {fetched} of a share of {total} experts")
            }
        }
        Ok(())
    }

    async fn obtain(
        &self,
        link: &mut Option<Link>,
        key: usize,
        room: Arc<Mutex<Room>>,
    ) -> Result<Obtained> {
        let model = self.model.clone();
        let id = model.keys.id(key);
        let known = model.disk.unchecked(id).map(|record| record.checksum);
        let record = match (model.origin.clone(), known) {
            (None, _) => self.download(link, key, known).await?,
            // Only a coordinator that has the expert can spare the download.
            (Some(origin), Some(_)) => match self.download(link, key, known).await {
                Ok(record) => record,
                Err(_) => Some(self.read_from_hub(origin, key).await?),
            },
            (Some(origin), None) => Some(self.read_from_hub(origin, key).await?),
        };
        let keep = move || {
            let Disk { records, unchecked, .. } = &model.disk;
            let Some(record) =
                record.filter(|record| known.is_none_or(|sum| sum != checksum(record)))
            else {
                unchecked.iter().for_each(|unchecked| records.adopt(id, unchecked));
                return Ok(Obtained::Adopted);
            };
            model.disk.claim(&mut room.lock(), id, record.len() as u64)?;
            records.put(id, &record).map(|()| Obtained::Fetched)
        };
        spawn_blocking(keep).await?
    }

    async fn read_from_hub(&self, origin: Arc<Checkpoint>, key: usize) -> Result<Vec<u8>> {
        let (layer, id) = (self.model.keys.layer(key).clone(), self.model.keys.id(key));
        spawn_blocking(move || layer.read(&origin, id.expert)).await?
    }

    /// The coordinator's record, or `None` if that has the checksum `known`.
    async fn download(
        &self,
        link: &mut Option<Link>,
        key: usize,
        known: Option<u64>,
    ) -> Result<Option<Vec<u8>>> {
        let (id, len) = (self.model.keys.id(key), self.model.keys.record_bytes(key));
        // A link that fails in the middle of an expert is not put back.
        let mut open = match link.take() {
            Some(open) => open,
            None => self.dialer.dial(Purpose::Weights, self.session).await?,
        };
        open.sender
            .send(Message::Fetch(wire::Fetch { expert: key as u32, checksum: known }))
            .await?;
        let mut record = Vec::with_capacity(len);
        let expected = loop {
            match open.receiver.recv_within(PIECE_TIMEOUT).await? {
                Message::Piece(piece) => {
                    ensure!(record.len() + piece.data.len() <= len, "{id} arrived too long");
                    record.extend_from_slice(&piece.data);
                    if let Some(expected) = piece.checksum {
                        break expected;
                    }
                }
                Message::Failure(failure) => {
                    *link = Some(open);
                    bail!("the coordinator cannot send {id}: {}", printable(&failure.reason, 500))
                }
                _ => bail!("the coordinator sent an unexpected message"),
            }
        };
        *link = Some(open);
        if known == Some(expected) {
            return Ok(None);
        }
        ensure!(record.len() == len && checksum(&record) == expected, "{id} arrived damaged");
        Ok(Some(record))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Obtained {
    Fetched,
    /// A record that was on the disk already proved to be this model's.
    Adopted,
}

/// The part of the share that must be fetched. An expert whose read has failed is tried again
/// first, because most such failures pass.
fn find_missing(model: &Model, share: &Share) -> Vec<usize> {
    let Model { store, keys, disk, trouble, .. } = model;
    if model.has_no_room() || !trouble.lock().is_empty() {
        // If the drive has filled or been freed, the coordinator should deal the shares again.
        disk.update_capacity().ok();
    }
    let mut unreadable = store.unreadable();
    unreadable.retain(|&id| !store.holds(id) || store.read(id).is_err());
    let is_missing =
        |&key: &usize| !store.holds(keys.id(key)) || unreadable.contains(&keys.id(key));
    share.experts.iter().copied().filter(is_missing).collect()
}
