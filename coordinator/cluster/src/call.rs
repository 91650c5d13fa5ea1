//! A call in flight: its attempts, and their answers pieced together.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_store::ExpertOutputs;
use tokio::sync::Notify;

use super::policy::dispatch::{Dispatch, Stranded};
use super::policy::member::{COORDINATOR, Member};
use super::policy::routing::Need;

/// An id on the wire is the call's, followed by this many bits for the attempt.
const ATTEMPT_BITS: u32 = 20;

/// Names one attempt of one call, in the messages about it.
#[derive(Clone, Copy)]
pub struct AttemptId {
    pub call: u64,
    pub attempt: usize,
}

impl AttemptId {
    pub fn from_wire(id: u64) -> Self {
        Self { call: id >> ATTEMPT_BITS, attempt: (id & ((1 << ATTEMPT_BITS) - 1)) as usize }
    }

    pub fn to_wire(self) -> u64 {
        self.call << ATTEMPT_BITS | self.attempt as u64
    }
}

/// A call in flight, as the network's tasks see it.
pub struct Call {
    pub dispatch: Dispatch,
    pub outputs: ExpertOutputs,
    /// The output row at which each need starts.
    first_rows: Vec<usize>,
    /// How far each attempt has been answered.
    cursors: Vec<Cursor>,
    /// The answer that a worker completed last.
    pub latest: Option<Answer>,
    pub last_failure: Option<String>,
    /// Signalled when there is something for [`Dispatch::advance`] to act on.
    pub wake: Arc<Notify>,
}

#[derive(Clone, Default)]
struct Cursor {
    /// The needs that have arrived whole.
    answered: usize,
    /// The bytes of the next need that have arrived.
    offset: usize,
}

#[derive(Clone, Copy)]
pub struct Answer {
    pub attempt: usize,
    /// The seconds for which it kept its worker busy.
    pub busy: f64,
}

impl Call {
    pub fn new(needs: Vec<Need>, outputs: ExpertOutputs) -> Self {
        let starts =
            needs.iter().scan(0, |row, need| Some(std::mem::replace(row, *row + need.rows)));
        Self {
            first_rows: starts.collect(),
            dispatch: Dispatch::new(needs),
            outputs,
            cursors: Vec::new(),
            latest: None,
            last_failure: None,
            wake: Arc::default(),
        }
    }

    /// Opens an attempt for every need that lacks a dependable one, and returns the new ones.
    pub fn advance(&mut self, members: &mut [Member], now: f64) -> Result<Range<usize>, Stranded> {
        let fresh = self.dispatch.advance(members, now)?;
        self.cursors.resize(fresh.end, Cursor::default());
        Ok(fresh)
    }

    pub fn waits_for(&self, member: usize) -> bool {
        self.dispatch.attempts().iter().any(|attempt| attempt.member == member && attempt.is_open())
    }

    pub fn lose(&mut self, member: usize, members: &mut [Member]) {
        for attempt in 0..self.dispatch.attempts().len() {
            if self.dispatch.attempts()[attempt].member == member {
                self.dispatch.close(attempt, members);
                self.wake.notify_one();
            }
        }
    }

    /// Copies an attempt's next bytes into place, and says whether it is complete.
    pub fn receive(&mut self, attempt: usize, mut data: &[u8], now: f64) -> Result<bool> {
        let Cursor { answered, offset } = &mut self.cursors[attempt];
        let needs = &self.dispatch.attempts()[attempt].needs;
        while !data.is_empty() {
            let &need = needs.get(*answered).context("it sent more rows than were asked for")?;
            let first = self.first_rows[need];
            let rows = self.outputs.bytes_mut(first..first + self.dispatch.needs()[need].rows);
            let (now, later) = data.split_at(data.len().min(rows.len() - *offset));
            rows[*offset..][..now.len()].copy_from_slice(now);
            (*offset, data) = (*offset + now.len(), later);
            if *offset == rows.len() {
                (*answered, *offset) = (*answered + 1, 0);
            }
        }
        let is_complete = *answered == needs.len();
        self.dispatch.progressed(attempt, *answered, now);
        if self.dispatch.is_done() {
            self.wake.notify_one();
        }
        Ok(is_complete)
    }

    pub fn complete(&mut self, attempt: usize, busy: f64, members: &mut [Member], now: f64) {
        self.dispatch.close(attempt, members);
        let attempt = &self.dispatch.attempts()[attempt];
        let elapsed = if attempt.member == COORDINATOR { busy } else { now - attempt.sent_at };
        members[attempt.member].speed.answered(attempt.load, busy.min(elapsed), elapsed);
    }

    pub fn fail(&mut self, attempt: usize, reason: String, members: &mut [Member], now: f64) {
        self.dispatch.failed(attempt, members, now);
        self.last_failure = Some(reason);
        self.wake.notify_one();
    }
}
