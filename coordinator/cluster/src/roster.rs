//! The members and their shares on disk, so that a coordinator's restart moves no expert.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use coli_proto::{bits, wire};
use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

use super::state::{Remembered, State};

const VERSION: u32 = 1;
/// An absence is saved in steps of this many seconds, so that it does not rewrite the file often.
const ABSENCE_STEP: f64 = 10.0;

pub struct Roster {
    /// `None` once the file should not or cannot be written.
    path: Option<PathBuf>,
    saved: Saved,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Saved {
    version: u32,
    experts: usize,
    replicas: usize,
    workers: Vec<Worker>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Worker {
    id: u64,
    name: String,
    address: String,
    transport: String,
    compute_rate: f64,
    compute_limit: f64,
    disk_rate: f64,
    disk_limit: f64,
    cache_bytes: u64,
    store_bytes: u64,
    has_origin: bool,
    share: String,
    own: String,
    /// How long coordinators have run without it since it was last seen.
    absent_seconds: f64,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Roster {
    /// Seats the workers that the last coordinator of this model had, as absent members. A file that
    /// cannot be used costs only that.
    pub fn open(state_dir: &Path, fingerprint: &str, state: &mut State, replicas: usize) -> Self {
        let path = state_dir.join("members").join(format!("{fingerprint}.json"));
        let mut roster = Self { path: Some(path.clone()), saved: Saved::default() };
        if path.exists()
            && let Err(error) = roster.restore(&path, state, replicas)
        {
            tracing::warn!(
                "shares are dealt afresh, since {} is unusable: {error:#}",
                path.display()
            );
        }
        roster
    }

    fn restore(&mut self, path: &Path, state: &mut State, replicas: usize) -> Result<()> {
        let json = std::fs::read(path)?;
        let Versioned { version } = serde_json::from_slice(&json)?;
        self.path.take_if(|_| version > VERSION);
        ensure!(version == VERSION, "it is from another release of coli");
        let saved: Saved = serde_json::from_slice(&json)?;
        // A draft layer adds experts, and shares of another numbering mean nothing.
        if saved.experts == state.heat.len() {
            let workers = saved.workers.iter().map(|worker| worker.remembered(saved.experts));
            state.remember(workers.collect::<Result<_>>()?, saved.replicas == replicas)?;
        }
        self.saved = saved;
        Ok(())
    }

    /// What to save, if that has changed. Writing is left to the caller, which can first unlock.
    pub fn update(&mut self, state: &State, replicas: usize, now: f64) -> bool {
        let with_share = state.workers().filter(|&worker| !state.members[worker].share.is_clear());
        let workers = with_share.map(|worker| Worker::of(state, worker, now)).collect();
        let current = Saved { version: VERSION, experts: state.heat.len(), replicas, workers };
        let is_settled = state.has_plan && state.unplanned_since.is_none();
        let is_news =
            current != self.saved && !(current.workers.is_empty() && self.saved.workers.is_empty());
        if is_settled && is_news {
            self.saved = current;
        }
        is_settled && is_news
    }

    pub fn write(&mut self) {
        let write =
            |path: &Path| coli_host::write_atomic(path, &serde_json::to_vec_pretty(&self.saved)?);
        if let Some(Err(error)) = self.path.as_deref().map(write) {
            tracing::warn!(
                "a restart will deal the shares afresh, since they cannot be saved: {error:#}"
            );
            self.path = None;
        }
    }
}

impl Worker {
    fn of(state: &State, worker: usize, now: f64) -> Self {
        let (member, peer) = (&state.members[worker], &state.peers[worker]);
        let text = |set: &FixedBitSet| BASE64_STANDARD.encode(bits::encode(set));
        let (compute, disk) = member.speed.rated_seconds(1.0);
        let absence = if member.is_connected() { 0.0 } else { now - peer.absent_since };
        Self {
            id: member.id,
            name: peer.name.clone(),
            address: peer.address.clone(),
            transport: peer.transport.to_string(),
            compute_rate: compute.recip().round().max(1.0),
            compute_limit: peer.compute_limit,
            disk_rate: disk.recip().round().max(1.0),
            disk_limit: peer.disk_limit,
            cache_bytes: member.cache_bytes,
            store_bytes: member.store_bytes,
            has_origin: member.has_origin,
            share: text(&member.share),
            own: text(&member.own),
            absent_seconds: (absence / ABSENCE_STEP).floor() * ABSENCE_STEP,
        }
    }

    fn remembered(&self, experts: usize) -> Result<Remembered> {
        let set = |text: &str| BASE64_STANDARD.decode(text).context("a set of experts is damaged");
        let none = bits::encode(&FixedBitSet::with_capacity(experts));
        let holdings = wire::Holdings {
            // Whatever of its share it still lacks, it fetches when it is back.
            held: set(&self.share)?.into(),
            own: set(&self.own)?.into(),
            resident: none.clone(),
            unchecked: none,
            store_bytes: self.store_bytes,
            trouble: String::new(),
        };
        let offer = wire::Offer {
            id: self.id,
            name: self.name.clone(),
            compute_rate: self.compute_rate,
            compute_limit: self.compute_limit,
            disk_rate: self.disk_rate,
            disk_limit: self.disk_limit,
            cache_bytes: self.cache_bytes,
            has_origin: self.has_origin,
            holdings: Some(holdings),
            slices: None,
        };
        let (address, transport) = (self.address.clone(), self.transport.parse()?);
        Ok(Remembered { offer, address, transport, absent_seconds: self.absent_seconds.max(0.0) })
    }
}
