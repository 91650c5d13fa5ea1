//! One call: its parts go out, the answers are pieced together, and the engine's thread waits.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::expert::ExpertId;
use coli_proto::{Message, bits, printable, wire, wire_bytes};
use coli_store::{ExpertCall, ExpertOutputs, Experts, Keys, Pending};
use tokio::sync::Notify;

use super::policy::flight::{Flight, Stranded};
use super::policy::member::{COORDINATOR, Member, Standing};
use super::policy::routing::{self, Need};
use super::state::{REASON_CHARS, State};
use super::status::Cause;
use super::{Cluster, Shared};

/// An id on the wire is the call's, followed by this many bits for the attempt.
const ATTEMPT_BITS: u32 = 20;
/// A longer gap before a step's first call is taken for idleness, in seconds.
const STEP_GAP: f64 = 0.1;
/// No worker does this much between two answers; the bound keeps totals from overflowing.
const MOST_REPORTED: u64 = 1 << 44;

/// A call in flight, as the network's tasks see it.
pub struct Call {
    pub(super) flight: Flight,
    outputs: ExpertOutputs,
    /// The output row at which each need starts.
    first_rows: Vec<usize>,
    /// For each attempt, the needs that it has answered and the bytes of the next.
    cursors: Vec<(usize, usize)>,
    /// The attempt that was answered last, and how long it kept its worker busy.
    latest: Option<(usize, f64)>,
    last_failure: Option<String>,
    /// Signalled when there is something for [`Flight::advance`] to act on.
    wake: Arc<Notify>,
}

impl Call {
    pub fn new(needs: Vec<Need>, outputs: ExpertOutputs) -> Self {
        let starts =
            needs.iter().scan(0, |row, need| Some(std::mem::replace(row, *row + need.rows)));
        Self {
            first_rows: starts.collect(),
            flight: Flight::new(needs),
            outputs,
            cursors: Vec::new(),
            latest: None,
            last_failure: None,
            wake: Arc::default(),
        }
    }

    /// As [`Flight::advance`].
    pub fn advance(&mut self, members: &mut [Member], now: f64) -> Result<Range<usize>, Stranded> {
        let fresh = self.flight.advance(members, now)?;
        self.cursors.resize(fresh.end, (0, 0));
        Ok(fresh)
    }

    pub fn waits_for(&self, member: usize) -> bool {
        self.flight.attempts().iter().any(|attempt| attempt.member == member && attempt.is_open())
    }

    pub fn lose(&mut self, member: usize, members: &mut [Member]) {
        for attempt in 0..self.flight.attempts().len() {
            if self.flight.attempts()[attempt].member == member {
                self.flight.close(attempt, members);
                self.wake.notify_one();
            }
        }
    }

    /// Copies an attempt's next bytes into place. True when it is complete.
    fn receive(&mut self, attempt: usize, mut data: &[u8], now: f64) -> Result<bool> {
        let (answered, offset) = &mut self.cursors[attempt];
        let needs = &self.flight.attempts()[attempt].needs;
        while !data.is_empty() {
            let &need = needs.get(*answered).context("it sent more rows than were asked for")?;
            let first = self.first_rows[need];
            let rows = self.outputs.bytes_mut(first..first + self.flight.needs()[need].rows);
            let (now, later) = data.split_at(data.len().min(rows.len() - *offset));
            rows[*offset..][..now.len()].copy_from_slice(now);
            (*offset, data) = (*offset + now.len(), later);
            if *offset == rows.len() {
                (*answered, *offset) = (*answered + 1, 0);
            }
        }
        let is_complete = *answered == needs.len();
        self.flight.progressed(attempt, *answered, now);
        if self.flight.is_done() {
            self.wake.notify_one();
        }
        Ok(is_complete)
    }

    fn complete(&mut self, attempt: usize, busy: f64, members: &mut [Member], now: f64) {
        self.flight.close(attempt, members);
        let attempt = &self.flight.attempts()[attempt];
        let elapsed = if attempt.member == COORDINATOR { busy } else { now - attempt.sent_at };
        members[attempt.member].speed.answered(attempt.load, busy.min(elapsed), elapsed);
    }

    fn fail(&mut self, attempt: usize, reason: String, members: &mut [Member], now: f64) {
        self.flight.failed(attempt, members, now);
        self.last_failure = Some(reason);
        self.wake.notify_one();
    }
}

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
        let id = match &message {
            Message::Rows(rows) => {
                rows.work.iter().try_for_each(|work| self.account(worker, work, keys))?;
                rows.id
            }
            Message::Failure(failure) => failure.id,
            _ => bail!("it sent an unexpected message"),
        };
        let attempt = (id & ((1 << ATTEMPT_BITS) - 1)) as usize;
        let is_awaited = |call: &&mut Call| {
            call.flight.attempts().get(attempt).is_some_and(|a| a.member == worker && a.is_open())
        };
        // Anything else is the late answer to a call that has been settled.
        let Some(call) = self.calls.get_mut(&(id >> ATTEMPT_BITS)).filter(is_awaited) else {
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
                call.latest = Some((attempt, busy));
            }
        }
        Ok(())
    }

    fn account(&mut self, worker: usize, work: &wire::Work, keys: &Keys) -> Result<()> {
        let counts = [work.hits, work.misses, work.bytes_read];
        ensure!(counts.iter().all(|&count| count < MOST_REPORTED), "its counters are impossible");
        let experts = keys.range(work.layer)?;
        let resident = bits::decode(&work.resident, experts.len())?;
        for (index, expert) in experts.enumerate() {
            self.members[worker].resident.set(expert, resident.contains(index));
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
    fn blame(&mut self, call: &Call, waited: f64, now: f64) {
        let Some((attempt, busy)) = call.latest else { return };
        let attempt = &call.flight.attempts()[attempt];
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

/// The engine's handle on a call.
struct Ticket {
    cluster: Arc<Cluster>,
    id: u64,
    call: ExpertCall,
    wake: Arc<Notify>,
    /// The coordinator's own attempts, which are computed when the call is collected.
    local: VecDeque<(usize, Box<dyn Pending>)>,
}

pub fn submit(cluster: Arc<Cluster>, call: ExpertCall) -> Result<Box<dyn Pending>> {
    let mut ticket = Ticket::new(cluster, call)?;
    ticket.advance()?;
    Ok(Box::new(ticket))
}

impl Ticket {
    fn new(cluster: Arc<Cluster>, call: ExpertCall) -> Result<Self> {
        let outputs = call.empty_outputs();
        let need = |group: &coli_store::Group| {
            let id = ExpertId { layer: call.layer, expert: group.expert };
            need(&cluster.shared, id, group.rows.len(), outputs.row_bytes())
        };
        let needs: Vec<Need> = call.groups.iter().map(need).collect::<Result<_>>()?;

        let mut state = cluster.shared.state.lock();
        for need in &needs {
            state.heat[need.expert] = state.heat[need.expert].saturating_add(1);
        }
        refresh_resident(&cluster.shared, &mut state.members[COORDINATOR], &needs);
        state.next_call += 1;
        let id = state.next_call;
        let record = Call::new(needs, outputs);
        let wake = record.wake.clone();
        state.calls.insert(id, record);
        drop(state);
        Ok(Self { cluster, id, call, wake, local: VecDeque::new() })
    }

    /// Sends whatever has no dependable attempt. Returns when to do so again; `None` once done.
    fn advance(&mut self) -> Result<Option<f64>> {
        let shared = &*self.cluster.shared;
        let now = shared.now();
        let mut guard = shared.state.lock();
        let state = &mut *guard;
        let call = state.calls.get_mut(&self.id).context("the call is gone")?;
        if call.flight.is_done() && self.call.hints.is_empty() {
            return Ok(None);
        }
        let fresh = match call.advance(&mut state.members, now) {
            Ok(fresh) => fresh,
            Err(Stranded(experts)) => {
                let failure = call.last_failure.take();
                bail!(state.unavailable(&shared.keys, &experts, failure));
            }
        };
        let (earlier, attempts) = call.flight.attempts().split_at(fresh.start);
        for before in earlier {
            let is_repeated = |need| attempts.iter().any(|attempt| attempt.needs.contains(need));
            state.peers[before.member].counters.failovers +=
                u64::from(before.needs.iter().any(is_repeated));
        }
        let hinting =
            deal_hints(shared, &mut state.members, &std::mem::take(&mut self.call.hints))?;

        let mut own_part = None;
        for (index, member) in state.members.iter().enumerate() {
            let attempt = attempts.iter().position(|attempt| attempt.member == index);
            let needs = attempt.map_or(&[][..], |attempt| &attempts[attempt].needs);
            let hints = if hinting { &member.hinted[..] } else { &[] };
            let attempt = attempt.map(|attempt| fresh.start + attempt);
            if needs.is_empty() && hints.is_empty() {
                continue;
            } else if index == COORDINATOR {
                own_part = Some((attempt, local_part(&self.call, needs, hints, &shared.keys)));
            } else {
                let id = attempt.map_or(0, |attempt| wire_id(self.id, attempt));
                let part = wire_part(&self.call, needs, hints, &shared.keys)?;
                state.peers[index].send(Message::Call(wire::Call { id, ..part }));
            }
        }
        let deadline = call.flight.next_deadline(now);
        let has_workers = state.members.len() > 1;
        drop(guard);

        if has_workers {
            self.cluster.reactor.flush_after(async {});
        }
        if let Some((attempt, part)) = own_part {
            let pending = shared.store.clone().submit(part)?;
            self.local.extend(attempt.map(|attempt| (attempt, pending)));
        }
        Ok(Some(deadline))
    }

    fn compute_locally(&mut self, attempt: usize, pending: Box<dyn Pending>) -> Result<()> {
        let shared = &self.cluster.shared;
        let start = shared.now();
        let outcome = pending.collect();
        let now = shared.now();
        let state = &mut *shared.state.lock();
        state.profile.add(Cause::LocalExperts, now - start);
        let call = state.calls.get_mut(&self.id).context("the call is gone")?;
        match outcome {
            Ok(outputs) => {
                let needs = &call.flight.attempts()[attempt].needs;
                let rows = needs.iter().map(|&need| call.flight.needs()[need].rows).sum();
                call.receive(attempt, outputs.bytes(0..rows), now)?;
                call.complete(attempt, now - start, &mut state.members, now);
            }
            Err(error) => call.fail(attempt, format!("{error:#}"), &mut state.members, now),
        }
        Ok(())
    }

    /// Takes the call out of flight, and cancels the attempts that are still open.
    fn withdraw(&self, state: &mut State) -> Option<Call> {
        let mut call = state.calls.remove(&self.id)?;
        for attempt in 0..call.flight.attempts().len() {
            let member = call.flight.attempts()[attempt].member;
            if call.flight.attempts()[attempt].is_open() {
                call.flight.close(attempt, &mut state.members);
                let cancel = wire::Cancel { id: wire_id(self.id, attempt) };
                state.peers[member].send(Message::Cancel(cancel));
            }
        }
        Some(call)
    }
}

impl Pending for Ticket {
    fn collect(mut self: Box<Self>) -> Result<ExpertOutputs> {
        let cluster = self.cluster.clone();
        let shared = &cluster.shared;
        let (start, mut waited) = (shared.now(), 0.0);
        loop {
            while let Some((attempt, pending)) = self.local.pop_front() {
                self.compute_locally(attempt, pending)?;
            }
            let Some(deadline) = self.advance()? else { break };
            if self.local.is_empty() {
                let idle_from = shared.now();
                let limit = Duration::from_secs_f64((deadline - idle_from).max(0.0));
                let woken = async { tokio::time::timeout(limit, self.wake.notified()).await.ok() };
                cluster.reactor.block_on(woken);
                waited += shared.now() - idle_from;
            }
        }

        let now = shared.now();
        let state = &mut *shared.state.lock();
        let call = self.withdraw(state).context("the call is gone")?;
        state.blame(&call, waited, now);
        let remote = f64::from(u8::from(call.latest.is_some()));
        state.recently_remote += 0.05 * (remote - state.recently_remote);
        if let Some((layer, end)) = state.last_collected.replace((self.call.layer, now))
            && (layer < self.call.layer || start - end < STEP_GAP)
        {
            state.profile.add(Cause::Dense, (start - end).max(0.0));
        }
        Ok(call.outputs)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.withdraw(&mut self.cluster.shared.state.lock());
    }
}

fn wire_id(call: u64, attempt: usize) -> u64 {
    call << ATTEMPT_BITS | attempt as u64
}

fn need(shared: &Shared, id: ExpertId, rows: usize, row_bytes: usize) -> Result<Need> {
    let expert = shared.keys.key(id)?;
    Ok(Need { expert, bytes: shared.keys.record_bytes(expert) as u64, rows, row_bytes })
}

/// Workers report what is in their RAM; the coordinator can simply look.
fn refresh_resident(shared: &Shared, coordinator: &mut Member, needs: &[Need]) {
    if coordinator.standing == Standing::Ready {
        for &Need { expert, .. } in needs {
            coordinator.resident.set(expert, shared.store.is_cached(shared.keys.id(expert)));
        }
    }
}

/// False if there are none to deal.
fn deal_hints(shared: &Shared, members: &mut [Member], hints: &[ExpertId]) -> Result<bool> {
    if !hints.is_empty() {
        let likely: Vec<Need> =
            hints.iter().map(|&id| need(shared, id, 1, 0)).collect::<Result<_>>()?;
        refresh_resident(shared, &mut members[COORDINATOR], &likely);
        routing::hint(members, &likely);
    }
    Ok(!hints.is_empty())
}

fn local_part(call: &ExpertCall, needs: &[usize], hints: &[usize], keys: &Keys) -> ExpertCall {
    ExpertCall {
        layer: call.layer,
        input: call.input.clone(),
        groups: needs.iter().map(|&need| call.groups[need].clone()).collect(),
        hints: hints.iter().map(|&hint| keys.id(hint)).collect(),
    }
}

/// The given groups, with only the input rows that they use, each once.
fn wire_part(
    call: &ExpertCall,
    needs: &[usize],
    hints: &[usize],
    keys: &Keys,
) -> Result<wire::Call> {
    let mut input = Vec::new();
    let (mut places, mut sent) = (vec![None; call.input.rows()], 0);
    let mut place = |&row: &u32| {
        *places[row as usize].get_or_insert_with(|| {
            call.input.write_row(row as usize, &mut input);
            sent += 1;
            sent - 1
        })
    };
    let group = |&need: &usize| wire::Group {
        expert: call.groups[need].expert,
        rows: call.groups[need].rows.iter().map(&mut place).collect(),
    };
    let groups = needs.iter().map(group).collect();
    Ok(wire::Call {
        layer: call.layer,
        exact: call.input.form() != keys.layer(keys.range(call.layer)?.start).input_form(false),
        input: input.into(),
        groups,
        hints: hints.iter().map(|&hint| hint as u32).collect(),
        traceparent: coli_host::trace::layer_traceparent().unwrap_or_default(),
        ..wire::Call::default()
    })
}
