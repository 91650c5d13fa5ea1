//! The loop: schedule, run one layer, postprocess. It does what the policy decides.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use anyhow::{Result, anyhow};
use coli_store::Unavailable;
use tracing::Span;

use super::cache::{Loaded, PrefixCache, Reuse, RunningState};
use super::encoder::{Encoder, Ended};
use super::job::{Event, Finish, Rejected};
use super::policy::{Action, Batch, JobId, Lane, Limits, Policy, Prefixes, StepId};
use super::step::{FinishedStep, RunningStep};
use super::task::Task;
use super::{LoopContext, Message};
use crate::draft::Pacer;
use crate::draft_setting::Draft;

pub struct Runner<'e> {
    context: &'e LoopContext,
    policy: Policy,
    tasks: Tasks,
    cache: PrefixCache,
    steps: BTreeMap<StepId, RunningStep<'e>>,
    pacer: Pacer,
    encoder: Encoder,
}

type Tasks = BTreeMap<JobId, Task>;

impl<'e> Runner<'e> {
    pub fn new(context: &'e LoopContext) -> Self {
        let LoopContext { engine, config, .. } = context;
        let cache = PrefixCache::open(engine, config.spill.as_ref());
        // A copy of a state shares all but a page and the recurrent part. A job has one copy as its
        // snapshot, and another for the trial of a draft.
        let copies = 1 + u64::from(cache.reuse != Reuse::Cut && engine.draft() != Draft::OFF);
        let (copy_bytes, sizes) = (copies * engine.sequence_bytes(1), engine.clone());
        let policy = Policy::new(Limits {
            max_running: config.max_running,
            queue_timeout: config.queue_timeout,
            step_tokens: engine.chunk(),
            state_bytes: config.state_bytes.unwrap_or_else(|| engine.state_budget()),
            footprint: Box::new(move |len| sizes.sequence_bytes(len) + copy_bytes),
        });
        let (tasks, steps, pacer) = Default::default();
        Self { context, policy, tasks, cache, steps, pacer, encoder: Encoder::new() }
    }

    pub fn run(mut self, inbox: Receiver<Message>) {
        let (mut idle, mut changed) = (false, true);
        loop {
            let awaited = idle.then(|| inbox.recv().unwrap_or(Message::Shutdown));
            for message in awaited.into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::Submit(job, task) => self.add(job, *task),
                    Message::Loaded(job, loaded) => self.receive_prefix(job, loaded),
                    Message::Forget { conversation, done } => self.forget(conversation, done),
                    Message::Free { bytes, done } => self.cache.free(bytes, move || drop(done)),
                    Message::Wake => {}
                    Message::Shutdown => return self.close(),
                }
                changed = true;
            }
            if std::mem::take(&mut changed) {
                self.schedule();
            }
            let step = self.policy.next_step();
            if self.encoder.is_due(step.is_some()) {
                (idle, changed) = (false, self.encode());
                continue;
            }
            idle = step.is_none();
            if let Some(finished) = step.and_then(|step| self.run_layer(step)) {
                self.postprocess(finished);
                changed = true;
            }
        }
    }

    /// Tells the policy what the readers want, and does what it decides.
    fn schedule(&mut self) {
        for (&job, task) in &mut self.tasks {
            let Some(events) = task.reporter.as_ref().map(|r| &r.events) else { continue };
            self.policy.set_stalled(job, events.is_stalled());
            if let Some(finish) = events.verdict() {
                end(task, Ok(finish), &mut self.policy, self.context);
            }
        }
        loop {
            self.gather_images();
            let prefixes = KnownPrefixes { tasks: &self.tasks, cache: &self.cache };
            let actions = self.policy.schedule(Instant::now(), &prefixes);
            if actions.is_empty() {
                break;
            }
            actions.into_iter().for_each(|action| self.apply(action));
        }
        self.cache.shrink(self.policy.spare_bytes());
        let (engine, inbox) = (&self.context.engine, self.context.inbox.clone());
        let awaited = self.tasks.values().filter_map(|task| task.awaited_image.as_ref());
        self.encoder.choose(awaited, engine, move || drop(inbox.send(Message::Wake)));
        engine.forget_rows(None);
        for step in self.policy.idle_steps() {
            self.steps.entry(step).and_modify(RunningStep::close_span);
        }
        self.publish();
    }

    /// Tells the policy which jobs must wait for an image, and what memory the largest takes.
    fn gather_images(&mut self) {
        for (&job, task) in self.tasks.iter_mut().filter(|(_, task)| !task.images.is_empty()) {
            task.gather_images(&self.context.engine);
            self.policy.set_awaits_image(job, task.awaited_image.is_some());
        }
        let awaited = self.tasks.values().filter_map(|task| task.awaited_image.as_ref());
        let lent = awaited.map(|image| self.context.engine.state_bytes_for(image)).max();
        self.policy.set_lent_bytes(lent.unwrap_or(0));
    }

    /// Runs a band of an image, and says whether that was the end of it.
    fn encode(&mut self) -> bool {
        let Some(Ended { key, rows }) = self.encoder.advance(&self.context.engine) else {
            return false;
        };
        for task in self.tasks.values_mut() {
            if let Err(error) = &rows
                && task.awaited_image.as_ref().is_some_and(|image| image.key == key)
            {
                end(task, Err(copy_error(error)), &mut self.policy, self.context);
            }
        }
        // The jobs take hold of the rows before anything can evict them.
        self.gather_images();
        true
    }

    /// Runs one layer of a step, and returns the step if that was its last.
    fn run_layer(&mut self, id: StepId) -> Option<FinishedStep> {
        let step = self.steps.get_mut(&id)?;
        self.policy.layer_done(step.batch.lane, step.run_layer(), Instant::now());
        let shows_progress = step.batch.lane != Lane::Decode;
        for chunk in step.batch.chunks.iter().filter(|_| shows_progress) {
            if let Some(reporter) = &mut task(&mut self.tasks, chunk.job).reporter {
                reporter.layer_done(&chunk.tokens, step.share_done(), step.started.elapsed());
            }
        }
        if step.is_done() {
            for index in 0..step.batch.chunks.len() {
                let chunk = &step.batch.chunks[index];
                let task = task(&mut self.tasks, chunk.job);
                if let Some(positions) = task.positions_to_score(chunk) {
                    step.visit_logits(index, positions, |logits| task.score(Some(logits)));
                }
            }
            return self.steps.remove(&id).map(RunningStep::finish);
        }
        if shows_progress {
            self.publish();
        }
        None
    }

    /// Samples each job's next tokens, caches its prompt's state, and ends it if it is complete.
    fn postprocess(&mut self, FinishedStep { batch, outputs, work }: FinishedStep) {
        self.policy.step_done(batch.lane);
        let outputs = match outputs {
            Ok(outputs) => outputs,
            Err(error) => {
                for chunk in &batch.chunks {
                    let task = task(&mut self.tasks, chunk.job);
                    end(task, Err(copy_error(&error)), &mut self.policy, self.context);
                }
                return;
            }
        };
        let time = (batch.chunks.len() == 1).then_some(work);
        for (chunk, output) in batch.chunks.iter().zip(outputs) {
            let task = task(&mut self.tasks, chunk.job);
            let LoopContext { engine, text, .. } = self.context;
            let outcome = task.finish_step(output, time, engine, text, &mut self.pacer);
            task.take_snapshot(chunk, work, &mut self.cache);
            self.policy.ready(chunk.job, task.computed(), task.tokens.len());
            if let Some(outcome) = outcome {
                end(task, outcome, &mut self.policy, self.context);
            }
        }
    }

    fn add(&mut self, job: JobId, task: Task) {
        let arrived = task.reporter.as_ref().map_or_else(Instant::now, |r| r.submitted);
        self.policy.add(job, task.lengths(), arrived);
        self.tasks.insert(job, task);
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Admit(job) => self.restore_prefix(job),
            Action::Preempt(job) => {
                task(&mut self.tasks, job).release(&mut self.cache);
                self.context.status.lock().totals.preempted += 1;
            }
            Action::Release(job) => {
                task(&mut self.tasks, job).release(&mut self.cache);
                self.tasks.remove(&job);
            }
            Action::TimeOut(job) => {
                let outcome = Err(Rejected::QueueTimeout.into());
                end(task(&mut self.tasks, job), outcome, &mut self.policy, self.context);
            }
            Action::Start(batch) => self.start(batch),
            Action::Discard(step) => drop(self.steps.remove(&step)),
        }
    }

    /// Gives a job its longest prefix in memory. If the disk has work to do first, the job is
    /// admitted when that is reported, and the others go on meanwhile.
    fn restore_prefix(&mut self, job: JobId) {
        let inbox = self.context.inbox.clone();
        let restored = self.cache.restore(
            self.tasks[&job].query(),
            running_states(&self.tasks),
            self.policy.spare_bytes(),
            move |loaded| drop(inbox.send(Message::Loaded(job, loaded))),
        );
        task(&mut self.tasks, job).sequence = restored.sequence;
        if !restored.awaits_disk {
            self.receive_prefix(job, Loaded::Nothing);
        }
    }

    fn receive_prefix(&mut self, job: JobId, loaded: Loaded) {
        let task = task(&mut self.tasks, job);
        match loaded {
            Loaded::State(sequence) => task.sequence = Some(sequence),
            Loaded::Gone(path) => self.cache.unlist(&path),
            Loaded::Nothing => {}
        }
        task.admit(&self.context.engine);
        task.snapshot_branch_point(&self.cache);
        self.policy.set_snapshots(job, task.lengths().snapshots);
        self.policy.ready(job, task.computed(), task.tokens.len());
    }

    fn start(&mut self, batch: Batch) {
        let engine = &*self.context.engine;
        let reporter = batch.chunks.iter().find_map(|c| self.tasks[&c.job].reporter.as_ref());
        let span = reporter.map_or_else(Span::none, |reporter| reporter.phase_span.clone());
        let entries = batch.chunks.iter().map(|chunk| {
            task(&mut self.tasks, chunk.job).entry(chunk, batch.alone, engine, &mut self.pacer)
        });
        let entries = span.in_scope(|| entries.collect());
        self.steps.insert(batch.step, RunningStep::start(engine, batch, entries, span));
    }

    fn forget(&mut self, conversation: u128, done: std::sync::mpsc::Sender<()>) {
        for task in self.tasks.values_mut() {
            task.tags.take_if(|tags| tags.conversation == conversation);
        }
        self.context.engine.forget_rows(Some(conversation));
        self.cache.forget(conversation, move || drop(done));
    }

    fn publish(&self) {
        let reporters = self.policy.running().filter_map(|job| self.tasks[&job].reporter.as_ref());
        let mut status = self.context.status.lock();
        status.queued = self.policy.queued();
        status.running.clear();
        status.running.extend(reporters.map(|reporter| reporter.progress.clone()));
        status.cache = self.cache.usage();
    }

    fn close(mut self) {
        for task in self.tasks.values_mut() {
            let verdict = task.reporter.as_ref().and_then(|reporter| reporter.events.verdict());
            let outcome = verdict.ok_or_else(|| Rejected::Stopped.into());
            end(task, outcome, &mut self.policy, self.context);
            task.release(&mut self.cache);
        }
        self.cache.close();
    }
}

fn task(tasks: &mut Tasks, job: JobId) -> &mut Task {
    tasks.get_mut(&job).expect("a task is kept until the policy releases its job")
}

/// Sends a job's last event. Later calls do nothing.
fn end(task: &mut Task, outcome: Result<Finish>, policy: &mut Policy, context: &LoopContext) {
    let Some(reporter) = task.reporter.take() else { return };
    let turn = reporter.turn(&outcome, task.drafts(), &context.engine);
    policy.end(turn.id);
    // These come before the event, so that a reader who acts on it finds its job counted.
    context.open_jobs.fetch_sub(1, Ordering::Relaxed);
    context.status.lock().totals.add(&turn);
    if let Some(hook) = &context.config.on_turn {
        reporter.request_span.in_scope(|| hook(&turn));
    }
    reporter.events.send(outcome.map(|_| Event::Finished(turn)));
}

/// A step's error for one of its jobs. Unreachable experts keep their type, because a server
/// answers that failure as one that passes.
fn copy_error(error: &anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    if error.is::<Unavailable>() { Unavailable(message).into() } else { anyhow!(message) }
}

fn running_states(tasks: &Tasks) -> impl Iterator<Item = RunningState<'_>> {
    tasks.values().filter_map(|task| {
        Some(RunningState { sequence: task.snapshot.as_ref()?, tags: task.tags.as_ref()? })
    })
}

/// Answers the policy's questions about tokens.
struct KnownPrefixes<'a> {
    tasks: &'a Tasks,
    cache: &'a PrefixCache,
}

impl Prefixes for KnownPrefixes<'_> {
    fn cached(&self, job: JobId) -> usize {
        let query = self.tasks[&job].query();
        query.map_or(0, |query| self.cache.supplies(query, running_states(self.tasks)))
    }

    fn shared(&self, job: JobId, leader: JobId, len: usize) -> usize {
        let leader = &self.tasks[&leader];
        let (Some(query), Some(tags)) = (self.tasks[&job].query(), &leader.tags) else { return 0 };
        query.supplied_by(&leader.tokens[..len], tags, self.cache.reuse)
    }
}
