//! The one generation loop: continuous batching over a prefix cache, on a thread of its own.
//!
//! `policy` and `index` decide and do no I/O; `runner` drives the engine; `cache`, `spill` and
//! `file` keep prefixes. Nothing here needs an async runtime.

mod cache;
mod file;
mod flight;
mod index;
mod job;
mod policy;
mod runner;
mod spill;
mod status;
mod task;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use coli_text::TextModel;
use parking_lot::Mutex;

use crate::Engine;
use runner::Runner;
use task::Task;

pub use job::{Canceller, Event, Finish, Generation, Job, Rejected, Turn};
pub use spill::Spill;
pub use status::{CacheUse, Running, Status, Totals};

/// Sees each job as it ends. It runs on the scheduler's thread, so it must be quick.
pub type TurnHook = Box<dyn Fn(&Turn) + Send + Sync>;

pub struct Config {
    /// Jobs computed together, memory permitting.
    pub max_running: usize,
    /// Jobs that may wait beyond those.
    pub max_queue: usize,
    pub queue_timeout: Duration,
    /// Bytes for all sequences and cached prefixes; `None` takes the engine's allowance.
    pub state_bytes: Option<u64>,
    /// `None` keeps prefixes in memory only.
    pub spill: Option<Spill>,
    pub on_turn: Option<TurnHook>,
}

impl Config {
    pub const MAX_RUNNING: usize = 16;
    pub const MAX_QUEUE: usize = 64;
    /// Long, because the prompt ahead may take a streamed model most of an hour.
    pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(3600);
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_running: Self::MAX_RUNNING,
            max_queue: Self::MAX_QUEUE,
            queue_timeout: Self::QUEUE_TIMEOUT,
            state_bytes: None,
            spill: None,
            on_turn: None,
        }
    }
}

enum Message {
    Submit(Box<Task>),
    /// A job was cancelled.
    Wake,
    Shutdown,
}

/// What the handle and the thread both use.
struct Shared {
    engine: Arc<Engine>,
    text: Arc<TextModel>,
    config: Config,
    /// Jobs submitted and not yet ended.
    open: AtomicUsize,
    status: Mutex<Status>,
}

/// The handle of the generation loop. Dropping it is [`Self::shutdown`].
pub struct Scheduler {
    shared: Arc<Shared>,
    inbox: mpsc::Sender<Message>,
    next_id: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Scheduler {
    pub fn start(engine: Arc<Engine>, text: Arc<TextModel>, config: Config) -> Result<Self> {
        let (open, status) = Default::default();
        let shared = Arc::new(Shared { engine, text, config, open, status });
        let (inbox, messages) = mpsc::channel();
        let thread = std::thread::Builder::new().name("scheduler".into()).spawn({
            let shared = shared.clone();
            move || Runner::new(&shared).run(messages)
        })?;
        Ok(Self { shared, inbox, next_id: AtomicU64::new(1), thread: Mutex::new(Some(thread)) })
    }

    /// Queues a job. Its `queue`, `prefill` and `decode` spans are children of the current span.
    pub fn submit(&self, job: Job) -> Result<Generation, Rejected> {
        self.check(&job)?;
        let Shared { config, open, status, engine, .. } = &*self.shared;
        let places = config.max_running.saturating_add(config.max_queue);
        let take_place = |taken| (taken < places).then_some(taken + 1);
        if open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_place).is_err() {
            status.lock().totals.rejected += 1;
            return Err(Rejected::QueueFull);
        }
        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        let canceller = Canceller { verdict: Arc::default(), inbox: self.inbox.clone() };
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let task = Task::new(id, job, engine.context(), sender, canceller.verdict.clone());
        self.inbox.send(Message::Submit(Box::new(task))).map_err(|_| Rejected::Stopped)?;
        Ok(Generation { events, canceller, ended: false })
    }

    fn check(&self, job: &Job) -> Result<(), Rejected> {
        let (context, vocab) = (self.engine().context(), self.engine().vocab());
        let fault = if job.prompt.len() >= context {
            return Err(Rejected::TooLong { tokens: job.prompt.len(), context });
        } else if job.prompt.is_empty() {
            "the prompt is empty; give it at least one token".to_owned()
        } else if job.max_tokens == 0 {
            "the reply is limited to 0 tokens; allow it at least one".to_owned()
        } else if let Some(token) = job.prompt.iter().find(|&&token| token as usize >= vocab) {
            format!("the prompt holds token {token}; this model's ids are below {vocab}")
        } else if let Err(error) = job.params.check(vocab) {
            format!("{error:#}")
        } else {
            return Ok(());
        };
        Err(Rejected::Invalid(fault))
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.shared.engine
    }

    pub fn text(&self) -> &Arc<TextModel> {
        &self.shared.text
    }

    pub fn status(&self) -> Status {
        self.shared.status.lock().clone()
    }

    /// False once the loop has ended, by a shutdown or a crash.
    pub fn is_running(&self) -> bool {
        self.thread.lock().as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Fails the open jobs after the current layer, saves the cached prefixes and waits for both.
    pub fn shutdown(&self) {
        let _ = self.inbox.send(Message::Shutdown);
        let thread = self.thread.lock().take();
        // A panic of the thread has been printed, and its jobs were told.
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.shutdown();
    }
}
