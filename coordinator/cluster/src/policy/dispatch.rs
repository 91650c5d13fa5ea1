//! One call's way to a complete answer: first choice, hedging and failover.
//!
//! Calls are stateless and every member computes the same bits, so asking twice is always safe and
//! whichever answer comes first is used.

use super::member::{COORDINATOR, Member, Standing};
use super::routing::{self, Need};
use super::speed::Load;

/// How long a call waits for the only holder of an expert to come back.
pub const ORPHAN_SECONDS: f64 = 10.0;
/// How long a living worker may go without sending any part of an answer.
const STALL_SECONDS: f64 = 300.0;
/// A worker that reported a failure is left alone for this long, while it fetches the expert again.
const RETRY_SECONDS: f64 = 2.0;
const FAILURES_ALLOWED: usize = 3;

/// Part of a call, asked of one member.
#[derive(Debug)]
pub struct Attempt {
    pub member: usize,
    /// Indices into the call's needs, ascending; they are answered in this order.
    pub needs: Vec<usize>,
    pub load: Load,
    pub sent_at: f64,
    backlog: f64,
    patience: f64,
    heard_at: f64,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Open,
    /// Still open, but no longer relied on.
    Overdue,
    Closed,
    Failed {
        at: f64,
    },
}

impl Attempt {
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Overdue)
    }
}

/// Experts that nobody is left to compute.
#[derive(Debug, PartialEq)]
pub struct Stranded(pub Vec<usize>);

pub struct Dispatch {
    needs: Vec<Need>,
    done: Vec<bool>,
    attempts: Vec<Attempt>,
    /// Since when some need has had no open attempt.
    orphaned_at: Option<f64>,
}

impl Dispatch {
    pub fn new(needs: Vec<Need>) -> Self {
        Self { done: vec![false; needs.len()], needs, attempts: Vec::new(), orphaned_at: None }
    }

    pub fn needs(&self) -> &[Need] {
        &self.needs
    }

    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }

    pub fn is_done(&self) -> bool {
        self.done.iter().all(|&done| done)
    }

    /// Finds a member for every need that lacks a dependable one. Returns the attempts to send.
    pub fn advance(
        &mut self,
        members: &mut [Member],
        now: f64,
    ) -> Result<std::ops::Range<usize>, Stranded> {
        self.judge_attempts(members, now);
        let mut covered = self.done.clone();
        for attempt in self.attempts.iter().filter(|attempt| attempt.state == State::Open) {
            attempt.needs.iter().for_each(|&need| covered[need] = true);
        }
        let wanted: Vec<usize> = (0..covered.len()).filter(|&need| !covered[need]).collect();
        if wanted.is_empty() {
            self.orphaned_at = None;
            return Ok(self.attempts.len()..self.attempts.len());
        }
        let needs: Vec<Need> = wanted.iter().map(|&need| self.needs[need]).collect();
        let allowed = |index: usize, member| self.may_ask(members, wanted[index], member, now);
        let choices = routing::choose(members, &needs, allowed);

        let given_to = |member: Option<usize>| -> Vec<usize> {
            let chosen = wanted.iter().zip(&choices).filter(|(_, choice)| **choice == member);
            chosen.map(|(&need, _)| need).collect()
        };
        self.check_orphans(members, given_to(None), now)?;
        let first = self.attempts.len();
        for (index, member) in members.iter_mut().enumerate() {
            if choices.contains(&Some(index)) {
                self.open(index, member, given_to(Some(index)), now);
            }
        }
        Ok(first..self.attempts.len())
    }

    /// When to call [`Self::advance`] again if nothing happens before.
    pub fn next_deadline(&self, now: f64) -> f64 {
        let relied_on = self.attempts.iter().filter(|attempt| attempt.state == State::Open);
        relied_on.map(|attempt| attempt.heard_at + attempt.patience).fold(now + 0.1, f64::min)
    }

    /// The attempt's first `answered` needs have arrived whole.
    pub fn progressed(&mut self, attempt: usize, answered: usize, now: f64) {
        let attempt = &mut self.attempts[attempt];
        attempt.heard_at = now;
        attempt.needs[..answered].iter().for_each(|&need| self.done[need] = true);
    }

    /// Nothing more will come of the attempt: it is complete, cancelled, or its link is gone.
    pub fn close(&mut self, attempt: usize, members: &mut [Member]) {
        let attempt = &mut self.attempts[attempt];
        if attempt.is_open() {
            attempt.state = State::Closed;
            let member = &mut members[attempt.member];
            member.backlog = (member.backlog - attempt.backlog).max(0.0);
        }
    }

    /// The member said that it could not compute the attempt.
    pub fn failed(&mut self, attempt: usize, members: &mut [Member], now: f64) {
        self.close(attempt, members);
        self.attempts[attempt].state = State::Failed { at: now };
    }

    fn open(&mut self, index: usize, member: &mut Member, needs: Vec<usize>, now: f64) {
        let mut load = Load::default();
        needs.iter().for_each(|&need| load += self.needs[need].load_on(member));
        let backlog = member.speed.seconds(load);
        member.backlog += backlog;
        member.free_at = now + member.backlog;
        self.attempts.push(Attempt {
            member: index,
            needs,
            load,
            sent_at: now,
            backlog,
            patience: member.speed.patience(member.speed.round_trip() + member.backlog),
            heard_at: now,
            state: State::Open,
        });
    }

    fn judge_attempts(&mut self, members: &mut [Member], now: f64) {
        for index in 0..self.attempts.len() {
            let attempt = &mut self.attempts[index];
            // The coordinator's own part runs only when it is collected, so it cannot be late.
            if !attempt.is_open() || attempt.member == COORDINATOR {
                continue;
            }
            let (member, waited) = (&mut members[attempt.member], now - attempt.heard_at);
            let is_late = now >= attempt.heard_at + attempt.patience;
            if waited > STALL_SECONDS {
                self.failed(index, members, f64::INFINITY);
            } else if attempt.state == State::Open
                && (is_late || member.standing == Standing::Silent)
            {
                attempt.state = State::Overdue;
                member.overdue = waited;
            }
        }
    }

    fn attempts_at(&self, need: usize) -> impl Iterator<Item = &Attempt> + Clone {
        self.attempts.iter().filter(move |attempt| attempt.needs.binary_search(&need).is_ok())
    }

    fn has_given_up_on(&self, need: usize, member: usize) -> bool {
        let failures = self.attempts_at(need).filter(|attempt| {
            attempt.member == member && matches!(attempt.state, State::Failed { .. })
        });
        failures.count() >= if member == COORDINATOR { 1 } else { FAILURES_ALLOWED }
    }

    fn may_ask(&self, members: &[Member], need: usize, member: usize, now: f64) -> bool {
        let stands_in_the_way = |attempt: &Attempt| match attempt.state {
            State::Failed { at } => attempt.member == member && now < at + RETRY_SECONDS,
            State::Closed => false,
            // A worker that is slow but alive still can compute it, so the reserve stays out.
            State::Open | State::Overdue => {
                attempt.member == member
                    || members[member].standing == Standing::Reserve
                        && members[attempt.member].standing != Standing::Silent
            }
        };
        !self.attempts_at(need).any(stands_in_the_way) && !self.has_given_up_on(need, member)
    }

    /// Fails if needs that found no member have no prospect of one.
    fn check_orphans(
        &mut self,
        members: &[Member],
        mut unplaced: Vec<usize>,
        now: f64,
    ) -> Result<(), Stranded> {
        unplaced.retain(|&need| !self.attempts_at(need).any(Attempt::is_open));
        if unplaced.is_empty() {
            self.orphaned_at = None;
            return Ok(());
        }
        let may_recover = |&need: &usize| {
            let expert = self.needs[need].expert;
            members.iter().enumerate().any(|(index, member)| {
                member.standing != Standing::Forgotten
                    && (member.held.contains(expert) || member.share.contains(expert))
                    && !self.has_given_up_on(need, index)
            })
        };
        let since = self.orphaned_at.unwrap_or(now);
        if now < since + ORPHAN_SECONDS && unplaced.iter().all(may_recover) {
            self.orphaned_at = Some(since);
            return Ok(());
        }
        Err(Stranded(unplaced.into_iter().map(|need| self.needs[need].expert).collect()))
    }
}
