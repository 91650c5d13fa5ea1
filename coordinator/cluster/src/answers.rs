//! What a worker's answers do to their calls and to the cluster's accounts.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coli_proto::{Message, bits, printable, wire, wire_bytes};
use coli_store::Keys;

use super::call::{Answer, AttemptId, Call};
use super::state::{REASON_CHARS, State};
use super::status::Cause;

/// No worker does this much between two answers; the bound keeps totals from overflowing.
const MOST_REPORTED: u64 = 1 << 44;

impl State {
    /// Takes in a message from a worker's calls link. An error ends that worker's session.
    pub(super) fn hear(
        &mut self,
        worker: usize,
        message: Message,
        keys: &Keys,
        now: f64,
    ) -> Result<()> {
        self.members[worker].heard();
        self.peers[worker].counters.received_bytes += wire_bytes(&message);
        if let Message::Products(products) = message {
            return self.peers[worker].slices.hear(products);
        }
        let id = match &message {
            Message::Rows(rows) => {
                rows.work.iter().try_for_each(|work| self.account(worker, work, keys))?;
                rows.id
            }
            Message::Failure(failure) => failure.id,
            _ => bail!("it sent an unexpected message"),
        };
        let AttemptId { call, attempt } = AttemptId::from_wire(id);
        let is_awaited = |call: &&mut Call| {
            call.dispatch.attempts().get(attempt).is_some_and(|a| a.member == worker && a.is_open())
        };
        // Anything else is the late answer to a call that has been settled.
        let Some(call) = self.calls.get_mut(&call).filter(is_awaited) else {
            return Ok(());
        };
        if let Message::Failure(failure) = &message {
            let (name, reason) =
                (&self.peers[worker].name, printable(&failure.reason, REASON_CHARS));
            tracing::warn!("worker {name} failed a call: {reason}");
            call.fail(attempt, format!("worker {name}: {reason}"), &mut self.members, now);
        } else if let Message::Rows(rows) = message {
            let is_complete = call.receive(attempt, &rows.data, now)?;
            ensure!(is_complete == rows.work.is_some(), "its answer has the wrong length");
            if let Some(work) = rows.work {
                let busy = work.busy_micros as f64 / 1e6;
                call.complete(attempt, busy, &mut self.members, now);
                call.latest = Some(Answer { attempt, busy });
            }
        }
        Ok(())
    }

    fn account(&mut self, worker: usize, work: &wire::Work, keys: &Keys) -> Result<()> {
        let counts = [work.hits, work.misses, work.bytes_read];
        ensure!(counts.iter().all(|&count| count < MOST_REPORTED), "its counters are impossible");
        let experts = keys.range(work.layer)?;
        if !work.resident.is_empty() {
            let resident = bits::decode(&work.resident, experts.len())?;
            for (index, expert) in experts.enumerate() {
                self.members[worker].resident.set(expert, resident.contains(index));
            }
        }
        let (peer, uses) = (&mut self.peers[worker], work.hits + work.misses);
        peer.hits += work.hits;
        peer.counters.expert_calls += uses;
        peer.counters.disk_bytes += work.bytes_read;
        self.remote.hits += work.hits;
        self.remote.uses += uses;
        self.remote.bytes_read += work.bytes_read;
        Ok(())
    }

    /// Charges the engine's idle time to the worker that answered last.
    pub(super) fn blame(&mut self, call: &Call, waited: f64, now: f64) {
        let Some(Answer { attempt, busy }) = call.latest else { return };
        let attempt = &call.dispatch.attempts()[attempt];
        let (worker, speed) = (attempt.member, &self.members[attempt.member].speed);
        self.remote.network_wait += Duration::from_secs_f64(waited);
        self.peers[worker].counters.waited_seconds += waited;
        let working = waited * (busy / (now - attempt.sent_at).max(1e-9)).min(1.0);
        let disk = speed.disk_seconds(attempt.load.read);
        let reading = working * disk / (disk + speed.compute_seconds(attempt.load.computed));
        self.profile.add(Cause::Disk(worker), reading);
        self.profile.add(Cause::Compute(worker), working - reading);
        self.profile.add(Cause::Network(worker), waited - working);
    }
}
