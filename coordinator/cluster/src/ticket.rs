//! The engine's side of a call: its parts go out, and the engine's thread waits for the answers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coli_checkpoint::expert::ExpertId;
use coli_proto::{Message, wire};
use coli_store::{ExpertCall, ExpertOutputs, Experts, Keys, Pending};
use tokio::sync::Notify;

use super::call::{AttemptId, Call};
use super::policy::dispatch::Stranded;
use super::policy::member::{COORDINATOR, Member, Standing};
use super::policy::routing::{self, Need};
use super::state::{Collected, State};
use super::status::Cause;
use super::{Cluster, Coordinator};

/// A longer gap before a step's first call is taken for idleness, in seconds.
const STEP_GAP: f64 = 0.1;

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
            need(&cluster.coordinator, id, group.rows.len(), outputs.row_bytes())
        };
        let needs: Vec<Need> = call.groups.iter().map(need).collect::<Result<_>>()?;

        let mut state = cluster.coordinator.state.lock();
        for need in &needs {
            state.heat[need.expert] = state.heat[need.expert].saturating_add(1);
        }
        refresh_resident(&cluster.coordinator, &mut state.members[COORDINATOR], &needs);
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
        let coordinator = &*self.cluster.coordinator;
        let now = coordinator.now();
        let mut guard = coordinator.state.lock();
        let state = &mut *guard;
        let call = state.calls.get_mut(&self.id).context("the call is gone")?;
        if call.dispatch.is_done() && self.call.hints.is_empty() {
            return Ok(None);
        }
        let fresh = match call.advance(&mut state.members, now) {
            Ok(fresh) => fresh,
            Err(Stranded(experts)) => {
                let failure = call.last_failure.take();
                bail!(state.unavailable(&coordinator.keys, &experts, failure));
            }
        };
        let (earlier, attempts) = call.dispatch.attempts().split_at(fresh.start);
        for before in earlier {
            let is_repeated = |need| attempts.iter().any(|attempt| attempt.needs.contains(need));
            state.peers[before.member].counters.failovers +=
                u64::from(before.needs.iter().any(is_repeated));
        }
        let hinting =
            deal_hints(coordinator, &mut state.members, &std::mem::take(&mut self.call.hints))?;

        let (mut own_part, mut has_sent) = (None, false);
        for (index, member) in state.members.iter().enumerate() {
            let attempt = attempts.iter().position(|attempt| attempt.member == index);
            let needs = attempt.map_or(&[][..], |attempt| &attempts[attempt].needs);
            let hints = if hinting { &member.hinted[..] } else { &[] };
            let attempt = attempt.map(|attempt| fresh.start + attempt);
            if needs.is_empty() && hints.is_empty() {
                continue;
            } else if index == COORDINATOR {
                own_part = Some((attempt, local_part(&self.call, needs, hints, &coordinator.keys)));
            } else {
                let id =
                    attempt.map_or(0, |attempt| AttemptId { call: self.id, attempt }.to_wire());
                let part = wire_part(&self.call, needs, hints, &coordinator.keys)?;
                state.peers[index].send(Message::Call(wire::Call { id, ..part }));
                has_sent = true;
            }
        }
        let deadline = call.dispatch.next_deadline(now);
        drop(guard);

        if has_sent {
            self.cluster.reactor.flush_after(async {});
        }
        if let Some((attempt, part)) = own_part {
            let pending = coordinator.store.clone().submit(part)?;
            self.local.extend(attempt.map(|attempt| (attempt, pending)));
        }
        Ok(Some(deadline))
    }

    fn compute_locally(&mut self, attempt: usize, pending: Box<dyn Pending>) -> Result<()> {
        let coordinator = &self.cluster.coordinator;
        let start = coordinator.now();
        let outcome = pending.collect();
        let now = coordinator.now();
        let state = &mut *coordinator.state.lock();
        state.profile.add(Cause::LocalExperts, now - start);
        let call = state.calls.get_mut(&self.id).context("the call is gone")?;
        match outcome {
            Ok(outputs) => {
                let needs = &call.dispatch.attempts()[attempt].needs;
                let rows = needs.iter().map(|&need| call.dispatch.needs()[need].rows).sum();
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
        for attempt in 0..call.dispatch.attempts().len() {
            let member = call.dispatch.attempts()[attempt].member;
            if call.dispatch.attempts()[attempt].is_open() {
                call.dispatch.close(attempt, &mut state.members);
                let cancel = wire::Cancel { id: AttemptId { call: self.id, attempt }.to_wire() };
                state.peers[member].send(Message::Cancel(cancel));
            }
        }
        Some(call)
    }
}

impl Pending for Ticket {
    fn collect(mut self: Box<Self>) -> Result<ExpertOutputs> {
        let cluster = self.cluster.clone();
        let coordinator = &cluster.coordinator;
        let (start, mut waited) = (coordinator.now(), 0.0);
        loop {
            while let Some((attempt, pending)) = self.local.pop_front() {
                self.compute_locally(attempt, pending)?;
            }
            let Some(deadline) = self.advance()? else { break };
            if self.local.is_empty() {
                let idle_from = coordinator.now();
                let limit = Duration::from_secs_f64((deadline - idle_from).max(0.0));
                cluster.reactor.wait(limit, self.wake.notified());
                waited += coordinator.now() - idle_from;
            }
        }

        let now = coordinator.now();
        let state = &mut *coordinator.state.lock();
        let call = self.withdraw(state).context("the call is gone")?;
        state.blame(&call, waited, now);
        let remote = f64::from(u8::from(call.latest.is_some()));
        state.recently_remote += 0.05 * (remote - state.recently_remote);
        if let Some(last) =
            state.last_collected.replace(Collected { layer: self.call.layer, at: now })
            && (last.layer < self.call.layer || start - last.at < STEP_GAP)
        {
            state.profile.add(Cause::Dense, (start - last.at).max(0.0));
        }
        Ok(call.outputs)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.withdraw(&mut self.cluster.coordinator.state.lock());
    }
}

fn need(coordinator: &Coordinator, id: ExpertId, rows: usize, row_bytes: usize) -> Result<Need> {
    let expert = coordinator.keys.key(id)?;
    Ok(Need { expert, bytes: coordinator.keys.record_bytes(expert) as u64, rows, row_bytes })
}

/// Workers report what is in their RAM; the coordinator can simply look.
fn refresh_resident(coordinator: &Coordinator, own: &mut Member, needs: &[Need]) {
    if own.standing == Standing::Ready {
        for &Need { expert, .. } in needs {
            own.resident.set(expert, coordinator.store.is_cached(coordinator.keys.id(expert)));
        }
    }
}

/// Notes in the members who should prefetch each hint. The result is false if there are none.
fn deal_hints(
    coordinator: &Coordinator,
    members: &mut [Member],
    hints: &[ExpertId],
) -> Result<bool> {
    if !hints.is_empty() {
        let likely: Vec<Need> =
            hints.iter().map(|&id| need(coordinator, id, 1, 0)).collect::<Result<_>>()?;
        refresh_resident(coordinator, &mut members[COORDINATOR], &likely);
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
