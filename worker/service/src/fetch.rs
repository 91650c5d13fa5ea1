//! Bringing the worker's share into its store, from the coordinator or the hub.
//!
//! Each expert is one atomic, checksummed record, so resuming is fetching what is not held, and a
//! record that is found corrupt simply stops being held.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coli_checkpoint::checksum;
use coli_checkpoint::expert::ExpertId;
use coli_host::progress::Progress;
use coli_proto::wire::{self, Purpose};
use coli_proto::{Dialer, Link, Message, bits, printable};
use coli_store::{Experts, Keys, Source};
use fixedbitset::FixedBitSet;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;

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
            let Model { store, keys, .. } = &**self.model;
            let is_missing = |&number: &usize| !store.holds(keys.id(number));
            let missing: Vec<usize> = share.experts.iter().copied().filter(is_missing).collect();
            if news.is_err() && missing.is_empty() {
                continue;
            }
            let ids: Vec<ExpertId> = share.experts.iter().map(|&number| keys.id(number)).collect();
            store.cache_only(&ids);
            let trouble = self.fetch_all(&share, &missing, &shares).await.err();
            let trouble = trouble.map(|error| format!("{error:#}")).unwrap_or_default();
            let earlier = std::mem::replace(&mut *self.model.trouble.lock(), trouble.clone());
            if !trouble.is_empty() && earlier.is_empty() {
                tracing::warn!("cannot fetch the whole share, and will try again: {trouble}");
            }
            if !missing.is_empty() && !missing.iter().any(is_missing) {
                tracing::info!(
                    "fetched {} of a share of {} experts",
                    missing.len(),
                    share.experts.len()
                );
            }
            store.cache_only(&ids);
            self.changed.notify_one();
        }
    }

    /// Stops early when another share arrives.
    async fn fetch_all(&self, share: &Share, missing: &[usize], shares: &Shares) -> Result<()> {
        let size = |&number: &usize| self.model.keys.record_bytes(number) as u64;
        let wanted = missing.iter().map(size).sum();
        let (model, spare) = (self.model.clone(), share.spare.clone());
        let mut room = spawn_blocking(move || make_room(&model, &spare, wanted)).await??;
        let fitting = missing.iter().take_while(|number| {
            room.checked_sub(size(number)).inspect(|left| room = *left).is_some()
        });
        let fitting: Vec<usize> = fitting.copied().collect();

        let progress = Progress::bytes("fetching experts", wanted);
        let queue = Mutex::new(fitting.iter());
        let next = || queue.lock().next().filter(|_| matches!(shares.has_changed(), Ok(false)));
        let lane = async || {
            let (mut link, mut failures) = (None, Vec::new());
            while failures.len() < FAILURES_PER_ROUND
                && let Some(number) = next()
            {
                match self.fetch(&mut link, *number).await {
                    Ok(()) => progress.add(size(number)),
                    Err(error) => failures.push(error),
                }
            }
            failures.pop().map_or(Ok(()), Err)
        };
        join_all((0..LANES).map(|_| lane())).await.into_iter().collect::<Result<()>>()?;
        ensure!(
            fitting.len() == missing.len(),
            "the store is full of experts that others have yet to take over; raise --store-gb"
        );
        Ok(())
    }

    async fn fetch(&self, link: &mut Option<Link>, number: usize) -> Result<()> {
        let model = self.model.clone();
        let id = model.keys.id(number);
        let record = match model.origin.clone() {
            Some(origin) => {
                let layer = model.keys.layer(number).clone();
                spawn_blocking(move || layer.read(&origin, id.expert)).await??
            }
            None => {
                // A link that failed mid-expert is not put back.
                let mut open = match link.take() {
                    Some(open) => open,
                    None => self.dialer.dial(Purpose::Weights, self.session).await?,
                };
                let record = download(&mut open, number, &model.keys).await?;
                *link = Some(open);
                record
            }
        };
        spawn_blocking(move || model.shelf.put(id, &record)).await?
    }
}

async fn download(link: &mut Link, number: usize, keys: &Keys) -> Result<Vec<u8>> {
    let (id, len) = (keys.id(number), keys.record_bytes(number));
    link.sender.send(Message::Fetch(wire::Fetch { expert: number as u32 })).await?;
    let mut record = Vec::with_capacity(len);
    loop {
        let piece = match link.receiver.recv_within(PIECE_TIMEOUT).await? {
            Message::Piece(piece) => piece,
            Message::Failure(failure) => {
                bail!("the coordinator cannot send {id}: {}", printable(&failure.reason, 500))
            }
            _ => bail!("the coordinator sent an unexpected message"),
        };
        ensure!(record.len() + piece.data.len() <= len, "{id} arrived too long");
        record.extend_from_slice(&piece.data);
        if let Some(expected) = piece.checksum {
            ensure!(record.len() == len && checksum(&record) == expected, "{id} arrived damaged");
            return Ok(record);
        }
    }
}

/// Deletes spare experts until `wanted` more bytes fit, and returns the room that there then is.
/// Others are kept: they cost nothing, and serve if their new owner fails.
fn make_room(model: &Model, spare: &FixedBitSet, wanted: u64) -> Result<u64> {
    let Model { shelf, keys, .. } = model;
    let mut used = shelf.bytes();
    for number in spare.ones().filter(|&number| shelf.holds(keys.id(number))) {
        if used + wanted <= model.store_bytes() {
            break;
        }
        shelf.remove(keys.id(number))?;
        used = used.saturating_sub(keys.record_bytes(number) as u64);
    }
    Ok(model.store_bytes().saturating_sub(used))
}
