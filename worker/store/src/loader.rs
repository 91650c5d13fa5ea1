//! The reader threads, which load experts from the sources, and what they share with the calls.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coli_checkpoint::Changed;
use coli_checkpoint::expert::ExpertId;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::drives::Ending;
use super::files::Absent;
use super::keys::Keys;
use super::source::{Interest, Reader, Source};
use super::state::{Next, Outcome, State};

pub struct Loader {
    pub keys: Arc<Keys>,
    pub sources: Vec<Arc<dyn Source>>,
    pub state: Mutex<State>,
    /// Signalled whenever a read ends.
    pub arrived: Condvar,
    /// A drive that delivers nothing for this long has hung.
    pub deadline: Duration,
    /// The experts whose latest read failed from every source.
    pub unreadable: Mutex<BTreeSet<ExpertId>>,
    work: Condvar,
    buffered: bool,
    /// For each source, whether its failure has been reported.
    warned: Vec<AtomicBool>,
}

impl Loader {
    pub fn new(
        keys: Arc<Keys>,
        sources: Vec<Arc<dyn Source>>,
        state: State,
        buffered: bool,
    ) -> Self {
        let largest = keys.record_sizes().max().unwrap_or(0) as u64;
        Self {
            deadline: Duration::from_secs(120) + state.drives.commitment(4 * largest, 0),
            warned: sources.iter().map(|_| AtomicBool::new(false)).collect(),
            keys,
            sources,
            state: Mutex::new(state),
            arrived: Condvar::new(),
            unreadable: Mutex::default(),
            work: Condvar::new(),
            buffered,
        }
    }

    pub fn reader(&self) -> Reader {
        let mut reader = Reader::default();
        reader.buffered = self.buffered;
        reader
    }

    /// Wakes a reader for each read that could start; that is none when all is resident.
    pub fn wake_readers(&self, state: &State) {
        (0..state.startable()).all(|_| self.work.notify_one());
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_all();
    }

    /// The life of a reader thread.
    pub fn serve(&self) {
        let mut reader = self.reader();
        let mut state = self.state.lock();
        while !state.closed {
            let mut read = match state.next(Instant::now()) {
                Next::Read(read) => read,
                Next::Wait(until) => {
                    match until {
                        Some(time) => drop(self.work.wait_until(&mut state, time)),
                        None => self.work.wait(&mut state),
                    }
                    continue;
                }
            };
            if state.startable() > 0 {
                self.work.notify_one();
            }
            reader.interest = read.interest.clone();
            let outcome = MutexGuard::unlocked(&mut state, || {
                let Ok(record) = &mut read.record else { return Outcome::GaveUp };
                record.place();
                match self.fetch(read.key, record, &mut reader) {
                    Ok(()) => {
                        self.keys.layer(read.key).flush_tiny(record);
                        Outcome::Read
                    }
                    Err(_) if reader.gave_up => Outcome::GaveUp,
                    Err(error) => Outcome::Failed(format!("{error:#}")),
                }
            });
            reader.interest = Interest::default();
            state.finish(read, outcome);
            self.arrived.notify_all();
        }
    }

    /// Reads a record from the copy that will deliver it soonest, and from the others if need be.
    pub fn fetch(&self, key: usize, record: &mut [u8], reader: &mut Reader) -> Result<()> {
        let id = self.keys.id(key);
        let bytes = self.keys.layer(key).stored_bytes() as u64;
        // A lone source is asked regardless, since it can say best why it lacks an expert.
        let mut copies: Vec<usize> = (0..self.sources.len())
            .filter(|&source| self.sources.len() == 1 || self.sources[source].holds(id))
            .collect();
        let mut failures: Vec<(usize, anyhow::Error)> = Vec::new();
        reader.gave_up = false;
        while !reader.gave_up {
            let booking = self.state.lock().drives.book(&copies, bytes, Instant::now());
            let Some(booking) = booking else { break };
            let source = booking.drive;
            std::thread::sleep(booking.start.saturating_duration_since(Instant::now()));
            let result = self.sources[source].read(id, record, reader);
            let ending = match &result {
                Ok(()) => Ending::Delivered,
                Err(_) if reader.gave_up => Ending::GivenUp,
                Err(_) => Ending::Failed,
            };
            let mut state = self.state.lock();
            state.stats.bytes_read += std::mem::take(&mut reader.bytes_read);
            state.drives.finish(booking, ending, Instant::now());
            drop(state);
            let Err(error) = result else {
                failures.iter().for_each(|(failed, error)| self.warn_once(*failed, source, error));
                self.unreadable.lock().remove(&id);
                return Ok(());
            };
            failures.push((source, error));
            copies.retain(|&copy| copy != source);
        }
        if !reader.gave_up {
            self.unreadable.lock().insert(id);
        }
        let causes: Vec<String> = failures.iter().map(|(_, error)| format!("{error:#}")).collect();
        let causes = causes.join("; ");
        if failures.is_empty() {
            bail!("no folder on this machine holds {id}; start coli again with the whole model");
        } else if failures.iter().all(|(_, error)| error.is::<Changed>() || error.is::<Absent>()) {
            bail!("cannot load {id}: {causes}");
        }
        bail!(
            "cannot load {id}: {causes}; check the drive, run `coli doctor --deep`, and fetch or \
             convert what it finds damaged again"
        )
    }

    fn warn_once(&self, failed: usize, serving: usize, error: &anyhow::Error) {
        if !self.warned[failed].swap(true, Relaxed) {
            let serving = self.sources[serving].folder().display();
            tracing::warn!("{error:#}; using the copy in {serving} wherever this one fails");
        }
    }
}
