//! Which jobs run, and which of their tokens go into each step. It is given counts and the time,
//! and knows no clock, disk or engine.
//!
//! Three steps can be under way, taking turns layer by layer. The decode step carries every job with
//! few tokens to compute, and the prefill step a chunk of the prompts. The express step takes short
//! prompts past a long one. A prefill step whose jobs were all cancelled is paused, so that a
//! client's retry resumes it at the same layer.

mod fairness;
mod forecast;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use fairness::Lane;
use fairness::{TimeShare, split_budget};
pub use forecast::Forecast;

/// Tokens that cost about as much as a decode step. So few go into the decode step, and are not
/// worth waiting for or saving.
pub const FEW_TOKENS: usize = 32;
/// A job waits for another's prefix only if that spares it one in so many of the tokens awaited.
const WORTH_WAITING: usize = 4;
/// A job is admitted with room for this much of its reply. Reserving `max_tokens`, which clients
/// set to the whole context, would let in one job at a time.
const REPLY_RESERVE: usize = 256;
/// How long a paused step is kept for a retry. Its working memory is the expert cache's loss.
const RETRY_WINDOW: Duration = Duration::from_secs(900);

pub type JobId = u64;
pub type StepId = u64;

pub struct Limits {
    pub max_running: usize,
    pub queue_timeout: Duration,
    /// The most tokens in one step.
    pub step_tokens: usize,
    /// Memory for the running jobs' states. The prefix cache has what they leave.
    pub state_bytes: u64,
    /// The bytes that a job holds at a length of so many tokens.
    pub footprint: Box<dyn Fn(usize) -> u64>,
}

/// What jobs' tokens have in common with the prefix cache and with each other.
pub trait Prefixes {
    /// How many of the job's tokens need no computing.
    fn cached(&self, job: JobId) -> usize;
    /// How many of the job's tokens the state of `leader` will supply, once it has `len` tokens.
    fn shared(&self, job: JobId, leader: JobId, len: usize) -> usize;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Give the job the state of its longest cached prefix, and call [`Policy::ready`].
    Admit(JobId),
    /// Move the job's state to the prefix cache. The job is back in the queue.
    Preempt(JobId),
    /// Move the ended job's state to the prefix cache, and drop the job.
    Release(JobId),
    /// Fail the job, which has waited too long.
    TimeOut(JobId),
    Start(Batch),
    /// Drop a paused step with what it has computed.
    Discard(StepId),
}

/// The work of one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub step: StepId,
    pub lane: Lane,
    pub chunks: Vec<Chunk>,
    /// Whether just one job is running.
    pub alone: bool,
    last_advanced: Instant,
}

/// One job's part of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub job: JobId,
    pub tokens: Range<usize>,
    /// How many drafted tokens may follow them.
    pub draft_room: usize,
}

/// The lengths of a job's tokens, as far as scheduling needs them.
pub struct Lengths {
    /// The prompt and the reply so far.
    pub tokens: usize,
    /// The length at which the reply is cut off.
    pub limit: usize,
    /// Where a step must end so that other jobs can reuse the state, in ascending order.
    pub snapshots: Vec<usize>,
}

struct Request {
    id: JobId,
    lengths: Lengths,
    computed: usize,
    phase: Phase,
    /// When it arrived. This is cleared at admission, since a preempted job does not time out.
    waiting_since: Option<Instant>,
    /// The running job whose prefix this queued one waits for.
    leader: Option<JobId>,
    /// An ended job stays for as long as a step holds its state.
    ended: bool,
    /// Its reader is too far behind to be given more tokens.
    stalled: bool,
    /// Its next step would take an image that has yet to be encoded.
    awaits_image: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Queued,
    /// Admitted, and waiting for its cached prefix.
    Restoring,
    Ready,
    InStep,
}

impl Request {
    fn snapshots_ahead(&self) -> impl Iterator<Item = usize> {
        self.lengths.snapshots.iter().copied().filter(|&at| at > self.computed)
    }

    /// How many tokens can be computed before a snapshot or a sample is due.
    fn demand(&self) -> usize {
        self.snapshots_ahead().next().unwrap_or(self.lengths.tokens) - self.computed
    }

    /// How many tokens are left to compute before it samples.
    fn backlog(&self) -> usize {
        self.lengths.tokens - self.computed
    }

    /// A backlog of up to `short` tokens goes by the express lane.
    fn is_ready_for(&self, lane: Lane, short: usize) -> bool {
        let own = || match self.demand() {
            ..=FEW_TOKENS => Lane::Decode,
            _ if self.backlog() <= short => Lane::Express,
            _ => Lane::Prefill,
        };
        self.phase == Phase::Ready && !self.stalled && !self.awaits_image && own() == lane
    }
}

impl Batch {
    fn tokens(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.tokens.len()).sum()
    }
}

pub struct Policy {
    limits: Limits,
    queue: VecDeque<Request>,
    /// The admitted jobs, with the oldest first.
    running: Vec<Request>,
    decode: Option<Batch>,
    express: Option<Batch>,
    prefill: Option<Batch>,
    /// A prefill step that nobody wants at present.
    paused: Option<Batch>,
    steps_started: StepId,
    time: TimeShare,
    /// Whether something happened that may let a queued job in. Matching prefixes is too slow to
    /// repeat for every token.
    retry_admission: bool,
    /// The part of [`Limits::state_bytes`] that the encoding of an image takes.
    lent_bytes: u64,
    actions: Vec<Action>,
}

impl Policy {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: VecDeque::new(),
            running: Vec::new(),
            decode: None,
            express: None,
            prefill: None,
            paused: None,
            steps_started: 0,
            time: TimeShare::default(),
            retry_admission: false,
            lent_bytes: 0,
            actions: Vec::new(),
        }
    }

    pub fn add(&mut self, id: JobId, lengths: Lengths, arrived: Instant) {
        self.queue.push_back(Request {
            id,
            lengths,
            computed: 0,
            phase: Phase::Queued,
            waiting_since: Some(arrived),
            leader: None,
            ended: false,
            stalled: false,
            awaits_image: false,
        });
        self.retry_admission = true;
    }

    /// Notes that a job has its state back, from the cache or a step: `computed` of its `tokens`.
    pub fn ready(&mut self, job: JobId, computed: usize, tokens: usize) {
        let Some(request) = self.request(job) else { return };
        let new_prefix =
            request.phase == Phase::Restoring || request.snapshots_ahead().next().is_some();
        (request.phase, request.computed) = (Phase::Ready, computed);
        request.lengths.tokens = tokens;
        self.retry_admission |= new_prefix;
    }

    /// Replaces the [`Lengths::snapshots`] of a job that is being admitted.
    pub fn set_snapshots(&mut self, job: JobId, snapshots: Vec<usize>) {
        if let Some(request) = self.request(job) {
            request.lengths.snapshots = snapshots;
        }
    }

    /// Notes that a job has finished, failed or been cancelled.
    pub fn end(&mut self, job: JobId) {
        let Some(request) = self.request(job) else { return };
        request.ended = true;
        self.retry_admission = true;
    }

    pub fn set_stalled(&mut self, job: JobId, stalled: bool) {
        let Some(request) = self.request(job) else { return };
        self.retry_admission |= std::mem::replace(&mut request.stalled, stalled) != stalled;
    }

    pub fn set_awaits_image(&mut self, job: JobId, awaits_image: bool) {
        if let Some(request) = self.request(job) {
            request.awaits_image = awaits_image;
        }
    }

    /// Sets aside some of the states' memory, for as long as an image is encoded.
    pub fn set_lent_bytes(&mut self, bytes: u64) {
        self.retry_admission |= std::mem::replace(&mut self.lent_bytes, bytes) > bytes;
    }

    /// What to do next. Call it again once these actions are done, until it returns none.
    pub fn schedule(&mut self, now: Instant, prefixes: &impl Prefixes) -> Vec<Action> {
        self.release_ended(now);
        self.preempt_if_over_budget();
        // Each stage waits for the actions of the one before, since they change the prefix cache.
        while self.actions.is_empty() && std::mem::take(&mut self.retry_admission) {
            self.admit_one(prefixes);
            if self.actions.is_empty() {
                self.pause_or_resume();
            }
        }
        if self.actions.is_empty() {
            self.time_out(now);
        }
        // An encoding ends without any step, so jobs that would outgrow its loan can wait for it.
        let has_room = self.lent_bytes == 0 || self.spare_bytes() > 0;
        for lane in Lane::ALL {
            if has_room && self.actions.is_empty() && self.slot(lane).is_none() {
                *self.slot(lane) = self.start(lane, now);
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// The step whose next layer should run, if any has work.
    pub fn next_step(&mut self) -> Option<StepId> {
        let is_open = self.has_open_jobs();
        let has_work =
            Lane::ALL.map(|lane| self.slot(lane).is_some() && (is_open || lane == Lane::Prefill));
        let lane = self.time.choose(|lane| has_work[lane as usize])?;
        self.slot(lane).as_ref().map(|batch| batch.step)
    }

    /// Notes that a layer of a lane's step took `time`, and ended at `now`.
    pub fn layer_done(&mut self, lane: Lane, time: Duration, now: Instant) {
        self.time.charge(lane, time);
        if let Some(batch) = self.slot(lane) {
            batch.last_advanced = now;
        }
    }

    /// Frees a lane. Each job of its step must then be reported as [`Self::ready`] or ended.
    pub fn step_done(&mut self, lane: Lane) {
        if let Some(batch) = self.slot(lane).take() {
            self.leave_step(&batch);
        }
    }

    /// The steps that wait for a client to come back.
    pub fn idle_steps(&self) -> impl Iterator<Item = StepId> {
        let short = self.decode.iter().chain(&self.express).filter(|_| !self.has_open_jobs());
        short.chain(&self.paused).map(|batch| batch.step)
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The jobs that hold a state, oldest first.
    pub fn running(&self) -> impl Iterator<Item = JobId> {
        self.running.iter().map(|request| request.id)
    }

    /// The memory that running jobs and an encoding leave to the prefix cache.
    pub fn spare_bytes(&self) -> u64 {
        self.limits.state_bytes.saturating_sub(self.used_bytes() + self.lent_bytes)
    }

    fn used_bytes(&self) -> u64 {
        self.running.iter().map(|request| (self.limits.footprint)(request.lengths.tokens)).sum()
    }

    fn request(&mut self, job: JobId) -> Option<&mut Request> {
        self.running.iter_mut().chain(&mut self.queue).find(|request| request.id == job)
    }

    fn slot(&mut self, lane: Lane) -> &mut Option<Batch> {
        match lane {
            Lane::Decode => &mut self.decode,
            Lane::Express => &mut self.express,
            Lane::Prefill => &mut self.prefill,
        }
    }

    fn open_running(&self) -> usize {
        self.running.iter().filter(|request| !request.ended).count()
    }

    fn has_open_jobs(&self) -> bool {
        !self.queue.is_empty() || self.open_running() > 0
    }

    /// The longest backlog that counts as short: it fits a step, and another is twice as long.
    fn short_backlog(&self) -> usize {
        let computing = self.running.iter().filter(|request| !request.ended && !request.stalled);
        (computing.map(Request::backlog).max().unwrap_or(0) / 2).min(self.limits.step_tokens)
    }

    fn is_restoring(&self) -> bool {
        self.running.iter().any(|request| request.phase == Phase::Restoring)
    }

    fn leave_step(&mut self, batch: &Batch) {
        for chunk in &batch.chunks {
            if let Some(request) = self.request(chunk.job) {
                request.phase = Phase::Ready;
            }
        }
    }

    fn release_ended(&mut self, now: Instant) {
        let stale = |batch: &Batch| now - batch.last_advanced > RETRY_WINDOW;
        if self.paused.as_ref().is_some_and(|batch| stale(batch) && !self.is_wanted(batch)) {
            self.discard_paused();
        }
        let mut keep = |request: &Request| {
            let over = request.ended && matches!(request.phase, Phase::Queued | Phase::Ready);
            if over {
                self.actions.push(Action::Release(request.id));
                self.retry_admission = true;
            }
            !over
        };
        self.queue.retain(&mut keep);
        self.running.retain(keep);
    }

    /// Keeps growing replies within the budget: a paused step gives way first, then the youngest
    /// job. The oldest always goes on, so that some job finishes.
    fn preempt_if_over_budget(&mut self) {
        if self.used_bytes() > self.limits.state_bytes
            && !self.discard_paused()
            && let Some(at @ 1..) = self.running.iter().rposition(|r| r.phase == Phase::Ready)
        {
            self.preempt(at);
        }
    }

    fn preempt(&mut self, at: usize) {
        let request = Request { phase: Phase::Queued, ..self.running.remove(at) };
        self.actions.push(Action::Preempt(request.id));
        self.queue.push_front(request);
        self.retry_admission = true;
    }

    /// Admits the first queued job that waits for no other, or else makes room for it. While a long
    /// prompt holds the memory that it needs, short jobs that fit may pass it.
    fn admit_one(&mut self, prefixes: &impl Prefixes) {
        // The next job may want the very prefix that is being read.
        if self.is_restoring() {
            return;
        }
        let stalled = self.running.iter().rposition(|r| r.stalled && r.phase == Phase::Ready);
        let has_place = self.open_running() < self.limits.max_running;
        if !has_place && stalled.is_none() {
            return;
        }
        let (short, mut next, mut is_blocked) = (self.short_backlog(), None, false);
        for at in 0..self.queue.len() {
            self.queue[at].leader = self.leader_of(self.queue[at].id, prefixes);
            let request = &self.queue[at];
            let Lengths { tokens, limit, .. } = request.lengths;
            let may_not_pass = || is_blocked && tokens - prefixes.cached(request.id) > short;
            if request.leader.is_some() || request.stalled || may_not_pass() {
                continue;
            }
            let reserve = (self.limits.footprint)(limit.min(tokens + REPLY_RESERVE));
            if has_place && (reserve <= self.spare_bytes() || self.running.is_empty()) {
                next = Some(at);
                break;
            } else if let Some(at) = stalled {
                return self.preempt(at);
            } else if self.discard_paused() || short <= FEW_TOKENS {
                return;
            }
            is_blocked = true;
        }
        let Some(request) = next.and_then(|at| self.queue.remove(at)) else { return };
        self.actions.push(Action::Admit(request.id));
        self.running.push(Request { phase: Phase::Restoring, waiting_since: None, ..request });
        self.retry_admission = true;
    }

    /// The running job that is about to compute a good part of this one's prompt.
    fn leader_of(&self, job: JobId, prefixes: &impl Prefixes) -> Option<JobId> {
        let cached = prefixes.cached(job);
        let gain = |leader: &Request| {
            let gain_at = |len| prefixes.shared(job, leader.id, len).saturating_sub(cached);
            if !leader.ended {
                // A preamble is not worth the wait for a whole chunk.
                let worth = |len: usize| {
                    let awaited = (len - leader.computed).min(self.limits.step_tokens);
                    Some(gain_at(len)).filter(|gain| gain * WORTH_WAITING >= awaited)
                };
                return leader
                    .snapshots_ahead()
                    .filter(|_| !leader.stalled)
                    .filter_map(worth)
                    .max();
            }
            // A cancelled chunk is finished only for a job that needs at least half of it.
            let batches =
                [&self.decode, &self.express, &self.prefill, &self.paused].into_iter().flatten();
            let chunk = batches.flat_map(|b| &b.chunks).find(|chunk| chunk.job == leader.id)?;
            Some(gain_at(chunk.tokens.end)).filter(|gain| gain * 2 >= chunk.tokens.len())
        };
        let gains = self.running.iter().filter_map(|leader| Some((gain(leader)?, leader.id)));
        gains.filter(|&(gain, _)| gain >= FEW_TOKENS).max().map(|(_, leader)| leader)
    }

    /// Fails the jobs that have waited too long. One whose prefix is being computed is not idle.
    fn time_out(&mut self, now: Instant) {
        // Admission is held up by a read then, and not by other jobs.
        if self.is_restoring() {
            return;
        }
        for request in self.queue.iter().filter(|request| request.leader.is_none()) {
            if request.waiting_since.is_some_and(|since| now - since > self.limits.queue_timeout) {
                self.actions.push(Action::TimeOut(request.id));
            }
        }
    }

    fn is_wanted(&self, batch: &Batch) -> bool {
        batch.chunks.iter().any(|chunk| {
            self.running.iter().any(|request| request.id == chunk.job && !request.ended)
                || self.queue.iter().any(|request| request.leader == Some(chunk.job))
        })
    }

    fn pause_or_resume(&mut self) {
        if self.prefill.as_ref().is_some_and(|batch| self.is_wanted(batch)) {
            return;
        }
        if self.paused.as_ref().is_some_and(|batch| self.is_wanted(batch)) {
            std::mem::swap(&mut self.prefill, &mut self.paused);
        } else if self.prefill.is_some() {
            self.discard_paused();
            self.paused = self.prefill.take();
            // Its memory can now be taken for a job that did not fit.
            self.retry_admission = true;
        }
    }

    /// Gives up the paused step, and says whether there was one. Its earlier chunks stay cached.
    fn discard_paused(&mut self) -> bool {
        let Some(batch) = self.paused.take() else { return false };
        self.leave_step(&batch);
        self.actions.push(Action::Discard(batch.step));
        true
    }

    /// Makes a step of every job that is ready for this lane.
    fn start(&mut self, lane: Lane, now: Instant) -> Option<Batch> {
        let short = self.short_backlog();
        let ready = self.running.iter().filter(|request| request.is_ready_for(lane, short));
        let demands: Vec<_> = ready.map(Request::demand).collect();
        if demands.is_empty() {
            return None;
        }
        // The long prompt's stream stays in memory while the express step runs.
        let budget = self.limits.step_tokens / if lane == Lane::Express { 2 } else { 1 };
        let shares = split_budget(&demands, budget);
        let spare = budget.saturating_sub(shares.iter().sum());
        // A paused step holds its working memory, and the budget has that for one step.
        if lane == Lane::Prefill && self.paused.as_ref().is_some_and(|b| b.tokens() > spare) {
            self.discard_paused();
            return None;
        }
        let ready = self.running.iter_mut().filter(|request| request.is_ready_for(lane, short));
        let chunks = ready.zip(shares).map(|(request, count)| {
            request.phase = Phase::InStep;
            let Lengths { tokens, limit, .. } = request.lengths;
            Chunk {
                job: request.id,
                tokens: request.computed..request.computed + count,
                draft_room: (spare / demands.len()).min(limit.saturating_sub(tokens + 1)),
            }
        });
        let chunks = chunks.collect();
        self.steps_started += 1;
        let (step, alone) = (self.steps_started, self.open_running() == 1);
        let batch = Batch { step, lane, chunks, alone, last_advanced: now };
        self.actions.push(Action::Start(batch.clone()));
        Some(batch)
    }
}
