//! The one generation loop: continuous batching over a prefix cache, on a thread of its own.
//!
//! `policy` decides what runs, and does no I/O. `runner` is the loop that carries that out on the
//! engine, with a `task` for each job. `cache` keeps prefixes in memory and on disk. Nothing here
//! needs an async runtime.

mod cache;
mod channel;
mod encoder;
mod job;
mod policy;
mod reporter;
mod runner;
mod status;
mod step;
mod task;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use coli_image::Image;
use coli_models::image_tokens::is_image;
use coli_text::TextModel;
use parking_lot::Mutex;

use crate::{Audience, Engine, Images};
use cache::Loaded;
use policy::JobId;
use reporter::Reporter;
use runner::Runner;
use task::Task;

pub use cache::{Spill, forget};
pub use channel::{Canceller, Generation, MAX_UNREAD_BYTES};
pub use job::{Caching, Event, Finish, Job, Rejected, Turn};
pub use status::{CacheUse, Running, Status, Totals};

/// Sees each job as it ends. It runs on the scheduler's thread, so it must be quick.
pub type TurnHook = Box<dyn Fn(&Turn) + Send + Sync>;

pub struct Config {
    /// The most jobs that are computed together, if memory permits.
    pub max_running: usize,
    /// The most jobs that wait for one of those places.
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
    /// This is long, because the prompt ahead may take a streamed model most of an hour.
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
    Submit(JobId, Box<Task>),
    /// The disk has done what a job's admission waited for.
    Loaded(JobId, Loaded),
    /// `done` is dropped once the conversation's prefixes are deleted.
    Forget {
        conversation: u128,
        done: mpsc::Sender<()>,
    },
    /// `done` is dropped once cached prefixes have freed so many bytes, if they hold that many.
    Free {
        bytes: u64,
        done: mpsc::Sender<()>,
    },
    /// A reader has cancelled its job or caught up with it, or an image is ready for the tower.
    Wake,
    Shutdown,
}

/// What the handle and the loop's thread both use.
struct LoopContext {
    engine: Arc<Engine>,
    text: Arc<TextModel>,
    config: Config,
    inbox: mpsc::Sender<Message>,
    /// Jobs submitted and not yet ended.
    open_jobs: AtomicUsize,
    status: Mutex<Status>,
}

/// The handle of the generation loop. Dropping it is [`Self::shutdown`].
pub struct Scheduler {
    context: Arc<LoopContext>,
    next_id: AtomicU64,
    /// The memory of all events that wait for their readers.
    unread_bytes: Arc<AtomicUsize>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Scheduler {
    pub fn start(engine: Arc<Engine>, text: Arc<TextModel>, config: Config) -> Result<Self> {
        let (open_jobs, status, unread_bytes) = Default::default();
        let (inbox, messages) = mpsc::channel();
        let context = Arc::new(LoopContext { engine, text, config, inbox, open_jobs, status });
        let thread = std::thread::Builder::new().name("scheduler".into()).spawn({
            let context = context.clone();
            move || Runner::new(&context).run(messages)
        })?;
        let thread = Mutex::new(Some(thread));
        Ok(Self { context, next_id: AtomicU64::new(1), unread_bytes, thread })
    }

    /// Queues a job. Its `queue`, `prefill` and `decode` spans are children of the current span.
    pub fn submit(&self, job: Job) -> Result<Generation, Rejected> {
        self.check(&job)?;
        let LoopContext { engine, text, config, inbox, open_jobs, status } = &*self.context;
        let places = config.max_running.saturating_add(config.max_queue);
        let take_place = |taken| (taken < places).then_some(taken + 1);
        if open_jobs.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_place).is_err() {
            status.lock().totals.rejected += 1;
            return Err(Rejected::QueueFull);
        }
        let waker = inbox.clone();
        // A scheduler that has stopped needs no waking.
        let wake = move || drop(waker.send(Message::Wake));
        let (events, generation) = channel::open(self.unread_bytes.clone(), wake);
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let reporter = Reporter::new(id, job.prompt.len(), events);
        let task = Task::new(job, reporter, engine, text);
        inbox.send(Message::Submit(id, Box::new(task))).map_err(|_| Rejected::Stopped)?;
        Ok(generation)
    }

    /// Drops the prefixes of a [`Caching::conversation`] from memory and from this model's folder,
    /// and waits for that. [`forget`] covers the other models.
    pub fn forget(&self, conversation: &str) {
        let (done, finished) = mpsc::channel();
        let conversation = cache::hash_label(conversation);
        // A scheduler that has stopped holds nothing, and drops `done` with the message.
        drop(self.context.inbox.send(Message::Forget { conversation, done }));
        let _ = finished.recv();
    }

    /// As [`Engine::show`], for a job. Cached prefixes make room for the images if they must.
    pub fn show(
        &self,
        tokens: Vec<u32>,
        images: &[Image],
        caching: &Caching,
    ) -> Result<(Vec<u32>, Images)> {
        if !images.is_empty() {
            self.make_room_for(images)?;
        }
        let cache::Tags { salt, conversation, .. } = cache::Tags::new(caching, []);
        let shared = (!caching.disabled).then_some(Audience::Shared { salt, conversation });
        self.engine().show(tokens, images, shared.unwrap_or(Audience::Private))
    }

    /// Says why [`Self::show`] would refuse an image, if so.
    pub fn check_image(&self, image: &Image) -> Result<()> {
        let check = || self.engine().check_image(image);
        check().or_else(|cause| {
            if self.make_room_for(std::slice::from_ref(image))? { check() } else { Err(cause) }
        })
    }

    /// Evicts prefixes if these images lack RAM, and says whether they did lack it.
    fn make_room_for(&self, images: &[Image]) -> Result<bool> {
        let bytes = self.engine().shortfall_for(images)?;
        if bytes > 0 {
            let (done, finished) = mpsc::channel();
            drop(self.context.inbox.send(Message::Free { bytes, done }));
            let _ = finished.recv();
        }
        Ok(bytes > 0)
    }

    fn check(&self, job: &Job) -> Result<(), Rejected> {
        let (context, vocab) = (self.engine().context(), self.engine().vocab());
        let is_known =
            |token: u32| (token as usize) < vocab || is_image(token) && !job.images.is_empty();
        let fault = if job.prompt.len() + job.max_tokens.min(1) > context {
            return Err(Rejected::TooLong { tokens: job.prompt.len(), context });
        } else if job.prompt.is_empty() {
            "the prompt is empty; give it at least one token".to_owned()
        } else if job.max_tokens == 0 && job.prompt_logprobs.is_none() {
            "the reply is limited to 0 tokens; allow it at least one".to_owned()
        } else if let Some(token) = job.prompt.iter().find(|&&token| !is_known(token)) {
            format!("the prompt holds token {token}; this model's ids are below {vocab}")
        } else if let Err(error) = job.params.check(vocab) {
            format!("{error:#}")
        } else {
            return Ok(());
        };
        Err(Rejected::Invalid(fault))
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.context.engine
    }

    pub fn text(&self) -> &Arc<TextModel> {
        &self.context.text
    }

    pub fn status(&self) -> Status {
        self.context.status.lock().clone()
    }

    /// False once the loop has ended, by a shutdown or a crash.
    pub fn is_running(&self) -> bool {
        self.thread.lock().as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Fails the open jobs after the current layer, saves the cached prefixes and waits for both.
    pub fn shutdown(&self) {
        let _ = self.context.inbox.send(Message::Shutdown);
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
