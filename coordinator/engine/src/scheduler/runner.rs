//! The loop itself. Each turn of it reads its inbox and runs one layer of one step.
//!
//! Two steps can be under way: `decode` carries every task with few tokens to compute, and
//! `prefill` a chunk of the long prompts. A step whose tasks were all cancelled is paused and not
//! dropped, so that a client's retry picks it up at the layer where it stopped.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::anyhow;
use tracing::Span;

use super::cache::Cache;
use super::flight::{Flight, Leg};
use super::index::Reuse;
use super::policy::{self, FEW_TOKENS, Lane, REPLY_RESERVE, RETRY_WINDOW, TimeShare};
use super::task::Task;
use super::{Message, Rejected, Shared};
use crate::draft::{Draft, Pacer};
use crate::{Engine, Output, Sequence};

pub struct Runner<'e> {
    shared: &'e Shared,
    engine: &'e Engine,
    /// Bytes for running tasks; the cache has what they leave.
    budget: u64,
    cache: Cache<'e>,
    queue: VecDeque<Task>,
    /// Oldest first.
    running: Vec<Task>,
    decode: Option<Flight<'e>>,
    prefill: Option<Flight<'e>>,
    /// A prefill step that nobody wants at present.
    parked: Option<Flight<'e>>,
    time: TimeShare,
    pacer: Pacer,
    /// Whether something happened that may let a queued task in. Matching prefixes is too dear
    /// to repeat for every token.
    unsettled: bool,
}

impl<'e> Runner<'e> {
    pub fn new(shared: &'e Shared) -> Self {
        let engine = &*shared.engine;
        Self {
            shared,
            engine,
            budget: shared.config.state_bytes.unwrap_or_else(|| engine.state_budget()),
            cache: Cache::open(engine, shared.config.spill.as_ref()),
            queue: VecDeque::new(),
            running: Vec::new(),
            decode: None,
            prefill: None,
            parked: None,
            time: TimeShare::default(),
            pacer: Pacer::default(),
            unsettled: false,
        }
    }

    pub fn run(mut self, inbox: Receiver<Message>) {
        let mut replan = true;
        let mut message = None;
        loop {
            for message in message.take().into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::Submit(task) => self.enqueue(*task),
                    Message::Wake => {}
                    Message::Shutdown => return self.close(),
                }
                (replan, self.unsettled) = (true, true);
            }
            if replan {
                self.plan();
            }
            let decode = self.decode.is_some() && self.has_readers();
            match self.time.choose(decode, self.prefill.is_some()) {
                Some(lane) => replan = self.advance(lane),
                None => message = Some(inbox.recv().unwrap_or(Message::Shutdown)),
            }
        }
    }

    fn enqueue(&mut self, mut task: Task) {
        if self.cache.reuse == Reuse::Cut {
            task.snapshot_at = task.prompt_len;
        }
        self.queue.push_back(task);
    }

    fn has_readers(&self) -> bool {
        !self.queue.is_empty() || self.live() > 0
    }

    /// Brings tasks and steps up to date after a message or the end of a step.
    fn plan(&mut self) {
        self.reap();
        self.make_room();
        loop {
            if std::mem::take(&mut self.unsettled) {
                self.admit();
                self.park_or_resume();
            }
            self.expire();
            if !self.unsettled {
                break;
            }
        }
        if self.decode.is_none() {
            self.decode = self.launch(Lane::Decode);
        }
        if self.prefill.is_none() {
            self.prefill = self.launch(Lane::Prefill);
        }
        if !self.has_readers() {
            self.decode.iter_mut().for_each(Flight::pause);
        }
        self.publish();
    }

    /// Ends cancelled jobs, and hands the states of ended ones to the cache.
    fn reap(&mut self) {
        for task in self.queue.iter_mut().chain(&mut self.running) {
            if let Some(finish) = task.verdict() {
                task.end(Ok(finish), self.shared);
            }
        }
        self.queue.retain(Task::is_live);
        let stale =
            |step: &Flight| step.last_advanced.elapsed() > RETRY_WINDOW && !self.is_wanted(step);
        if self.parked.as_ref().is_some_and(stale) {
            self.drop_parked();
        }
        while let Some(at) = self.running.iter().position(|t| !t.is_live() && !self.is_flying(t)) {
            self.release(at);
        }
    }

    /// Fails the jobs that have waited too long. One whose prefix is being computed is not idle.
    fn expire(&mut self) {
        for task in &mut self.queue {
            if task.follows.is_none() && task.waited() > self.shared.config.queue_timeout {
                task.end(Err(Rejected::QueueTimeout.into()), self.shared);
                self.unsettled = true;
            }
        }
        self.queue.retain(Task::is_live);
    }

    fn legs(&self) -> impl Iterator<Item = &Leg> {
        [&self.decode, &self.prefill, &self.parked].into_iter().flatten().flat_map(|f| &f.legs)
    }

    fn is_flying(&self, task: &Task) -> bool {
        self.legs().any(|leg| leg.task == task.id)
    }

    /// Takes a task out of the running ones, and leaves its states in the cache.
    fn release(&mut self, at: usize) -> Task {
        let mut task = self.running.remove(at);
        if let Some(sequence) = task.sequence.take().filter(|_| task.done > 0) {
            let work = std::mem::take(&mut task.unsaved_work);
            self.cache.save(&sequence, work, task.done < task.snapshot_at);
            self.cache.keep(sequence);
        }
        if let Some(snapshot) = task.snapshot.take() {
            self.cache.keep(snapshot);
        }
        self.unsettled = true;
        task
    }

    /// Bytes that a task holds at `len` tokens. A copy of a state shares all but a page and the
    /// fixed part. There is the snapshot, and another to go back to if a draft cannot be cut off.
    fn footprint(&self, len: usize) -> u64 {
        let rewinds = self.cache.reuse != Reuse::Cut && self.engine.draft() != Draft::OFF;
        self.engine.sequence_bytes(len) + (1 + u64::from(rewinds)) * self.engine.sequence_bytes(1)
    }

    fn live(&self) -> usize {
        self.running.iter().filter(|task| task.is_live()).count()
    }

    fn used(&self) -> u64 {
        self.running.iter().map(|task| self.footprint(task.tokens.len())).sum()
    }

    /// Keeps growing replies within the budget: the cache gives way first, then the youngest task.
    /// That one goes back to the queue, and later goes on from its cached or recomputed state.
    fn make_room(&mut self) {
        while self.used() > self.budget {
            if self.drop_parked() {
                continue;
            }
            let landed = |task: &Task| task.sequence.is_some();
            let Some(at) = self.running.iter().rposition(landed).filter(|&at| at > 0) else {
                break;
            };
            let task = self.release(at);
            self.queue.push_front(task);
            self.shared.status.lock().totals.preempted += 1;
        }
        self.cache.shrink(self.budget.saturating_sub(self.used()));
    }

    /// Starts queued tasks in order of arrival, as far as places and memory allow.
    fn admit(&mut self) {
        let mut at = 0;
        while at < self.queue.len() {
            if self.live() >= self.shared.config.max_running {
                break;
            }
            self.queue[at].follows = self.leader_of(&self.queue[at]);
            let task = &self.queue[at];
            if task.follows.is_some() {
                at += 1;
                continue;
            }
            let reserved = self.footprint(task.limit.min(task.tokens.len() + REPLY_RESERVE));
            if self.used() + reserved > self.budget && !self.running.is_empty() {
                if !self.drop_parked() {
                    break;
                }
                // Tasks that waited for the dropped step must look again.
                at = 0;
                continue;
            }
            let Some(mut task) = self.queue.remove(at) else { break };
            let left = self.budget.saturating_sub(self.used() + self.footprint(task.tokens.len()));
            let sequence = self.cache.restore(task.reusable(), &snapshots(&self.running), left);
            task.admit(sequence, self.engine);
            self.running.push(task);
        }
    }

    /// The running task that is about to compute a good part of this one's prompt.
    fn leader_of(&self, task: &Task) -> Option<u64> {
        let known = self.cache.supplies(task.reusable(), &snapshots(&self.running));
        let offer = |leader: &Task| {
            let (end, abandoned) = if leader.is_live() {
                (Some(leader.snapshot_at).filter(|&end| end > leader.done)?, 0)
            } else {
                let leg = self.legs().find(|leg| leg.task == leader.id)?;
                (leg.tokens.end, leg.tokens.len())
            };
            let supplied = self.cache.reuse.supplies(&leader.tokens[..end], task.reusable());
            let gain = supplied.saturating_sub(known);
            policy::worth_waiting(gain, abandoned).then_some((gain, leader.id))
        };
        self.running.iter().filter_map(offer).max().map(|(_, id)| id)
    }

    fn is_wanted(&self, flight: &Flight) -> bool {
        flight.legs.iter().any(|leg| {
            self.running.iter().any(|task| task.id == leg.task && task.is_live())
                || self.queue.iter().any(|task| task.follows == Some(leg.task))
        })
    }

    fn park_or_resume(&mut self) {
        let idle = self.prefill.as_ref().is_none_or(|flight| !self.is_wanted(flight));
        if idle && self.parked.as_ref().is_some_and(|flight| self.is_wanted(flight)) {
            std::mem::swap(&mut self.prefill, &mut self.parked);
        } else if idle && self.prefill.is_some() {
            self.drop_parked();
            self.parked = self.prefill.take();
            // Its memory can now be taken for a task that did not fit.
            self.unsettled = true;
        }
        self.parked.iter_mut().for_each(Flight::pause);
    }

    /// Gives up the parked step, if there is one. The chunks before it stay cached.
    fn drop_parked(&mut self) -> bool {
        let Some(flight) = self.parked.take() else { return false };
        for leg in flight.legs {
            if let Some(at) = self.running.iter().position(|task| task.id == leg.task) {
                self.release(at);
            }
        }
        true
    }

    /// Starts a step with every task that is ready for this lane.
    fn launch(&mut self, lane: Lane) -> Option<Flight<'e>> {
        let ready = |task: &Task| {
            task.sequence.is_some() && (task.demand() <= FEW_TOKENS) == (lane == Lane::Decode)
        };
        let demands: Vec<_> = self.running.iter().filter(|t| ready(t)).map(Task::demand).collect();
        if demands.is_empty() {
            return None;
        }
        let shares = policy::share(&demands, self.engine.chunk());
        let spare = self.engine.chunk().saturating_sub(shares.iter().sum());
        // A parked step holds its working memory, and the budget has that for one chunk.
        if lane == Lane::Prefill && self.parked.as_ref().is_some_and(|step| step.tokens() > spare) {
            self.drop_parked();
        }
        let span = self.running.iter().filter(|t| ready(t)).find_map(Task::span);
        let span = span.unwrap_or_else(Span::none);
        let (spare, alone) = (spare / shares.len(), self.live() == 1);
        let tasks = self.running.iter_mut().filter(|task| ready(task)).zip(shares);
        let board = |(task, count): (&mut Task, _)| {
            task.board(self.engine, &mut self.pacer, count, spare, alone)
        };
        let boarded = span.in_scope(|| tasks.filter_map(board).collect());
        Some(Flight::start(self.engine, boarded, span))
    }

    /// Runs one layer of a lane's step, and says whether that was its last.
    fn advance(&mut self, lane: Lane) -> bool {
        let slot = if lane == Lane::Decode { &mut self.decode } else { &mut self.prefill };
        let Some(flight) = slot else { return true };
        self.time.charge(lane, flight.advance());
        if let Some(flight) = slot.take_if(|flight| flight.has_arrived()) {
            self.land(flight);
            return true;
        }
        if let (Lane::Prefill, Some(flight)) = (lane, &self.prefill) {
            for leg in &flight.legs {
                if let Some(task) = self.running.iter_mut().find(|task| task.id == leg.task) {
                    task.report_prefill(flight.progress(leg));
                }
            }
            self.publish();
        }
        false
    }

    fn land(&mut self, flight: Flight) {
        match flight.land() {
            (legs, Ok(outputs), work) => {
                for (leg, output) in legs.iter().zip(outputs) {
                    self.deliver(leg, output, work, legs.len() == 1);
                }
            }
            (legs, Err(error), _) => {
                let aboard = |task: &&mut Task| legs.iter().any(|leg| leg.task == task.id);
                for task in self.running.iter_mut().filter(aboard) {
                    task.end(Err(anyhow!("{error:#}")), self.shared);
                }
            }
        }
    }

    /// Gives a task what a step computed for it.
    fn deliver(&mut self, leg: &Leg, output: Output, work: Duration, alone: bool) {
        let Some(task) = self.running.iter_mut().find(|task| task.id == leg.task) else { return };
        let outcome =
            task.settle(output, &mut self.pacer, alone.then_some(work), &self.shared.text);
        task.unsaved_work += work;
        if let Some(sequence) =
            task.sequence.as_ref().filter(|_| leg.tokens.end <= task.snapshot_at)
        {
            if self.cache.save(sequence, task.unsaved_work, task.done < task.snapshot_at) {
                task.unsaved_work = Duration::ZERO;
            }
            task.snapshot = Some(sequence.clone());
            self.unsettled = true;
        }
        if let Some(outcome) = outcome {
            task.end(outcome, self.shared);
        }
    }

    fn publish(&self) {
        let mut status = self.shared.status.lock();
        status.queued = self.queue.len();
        status.running.clear();
        status.running.extend(self.running.iter().filter_map(Task::status));
        status.cache = self.cache.usage();
    }

    fn close(mut self) {
        for task in self.queue.iter_mut().chain(&mut self.running) {
            let outcome = task.verdict().ok_or_else(|| Rejected::Stopped.into());
            task.end(outcome, self.shared);
        }
        while !self.running.is_empty() {
            self.release(0);
        }
        self.cache.close();
    }
}

fn snapshots(tasks: &[Task]) -> Vec<&Sequence> {
    tasks.iter().filter_map(|task| task.snapshot.as_ref()).collect()
}
