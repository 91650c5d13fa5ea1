//! Network I/O done by the thread that wants the result.
//!
//! Waking a thread costs tens of microseconds, and with a separate I/O thread at each end a round
//! trip needs six wake-ups. Here the computing thread turns the event loop itself whenever it sends
//! or waits. A caretaker thread takes over when it stays away, so a long computation delays
//! neither heartbeats nor transfers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::PAYLOAD_BYTES;

/// The event loop is left alone for between one and two of these.
const ABSENCE: Duration = Duration::from_millis(4);

pub struct Reactor {
    event_loop: Arc<EventLoop>,
    caretaker: thread::Thread,
}

struct EventLoop {
    runtime: Runtime,
    visits: AtomicU64,
    caretaker_drives: AtomicBool,
    /// The owner has asked the caretaker to take over.
    called: AtomicBool,
    step_aside: Notify,
    stopped: AtomicBool,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let event_loop = Arc::new(EventLoop {
            runtime: Builder::new_current_thread().enable_all().build()?,
            visits: AtomicU64::new(0),
            caretaker_drives: AtomicBool::new(false),
            called: AtomicBool::new(false),
            step_aside: Notify::new(),
            stopped: AtomicBool::new(false),
        });
        let theirs = event_loop.clone();
        let caretaker =
            thread::Builder::new().name("network".into()).spawn(|| take_care(theirs))?;
        Ok(Self { event_loop, caretaker: caretaker.thread().clone() })
    }

    /// For spawning tasks, which run whoever turns the loop.
    pub fn handle(&self) -> &tokio::runtime::Handle {
        self.event_loop.runtime.handle()
    }

    /// Turns the loop until `future` is done. Not for use inside another runtime.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let event_loop = &self.event_loop;
        event_loop.visits.fetch_add(1, SeqCst);
        if event_loop.caretaker_drives.load(SeqCst) {
            event_loop.step_aside.notify_one();
        }
        event_loop.runtime.block_on(future)
    }

    /// Turns the loop until `future` is done, or gives `None` after `limit`.
    pub fn wait<F: Future>(&self, limit: Duration, future: F) -> Option<F::Output> {
        self.block_on(async { tokio::time::timeout(limit, future).await.ok() })
    }

    /// Puts queued frames on the wire before a computation. If `traffic` is more bytes than the
    /// sockets take at once, the caretaker carries on without its usual delay.
    pub fn flush_and_leave(&self, traffic: usize) {
        self.flush_after(async {});
        if traffic > PAYLOAD_BYTES {
            self.event_loop.called.store(true, SeqCst);
            self.caretaker.unpark();
        }
    }

    /// Runs `future`, and then the tasks that are ready, which puts queued frames on the wire.
    pub fn flush_after<F: Future>(&self, future: F) -> F::Output {
        self.block_on(async {
            let output = future.await;
            tokio::task::yield_now().await;
            output
        })
    }
}

fn take_care(event_loop: Arc<EventLoop>) {
    // Outliving the owner means that the runtime is never dropped inside another.
    while Arc::strong_count(&event_loop) > 1 {
        let visits = event_loop.visits.load(SeqCst);
        thread::park_timeout(ABSENCE);
        let is_away =
            event_loop.called.swap(false, SeqCst) || event_loop.visits.load(SeqCst) == visits;
        if !is_away || event_loop.stopped.load(SeqCst) {
            continue;
        }
        event_loop.caretaker_drives.store(true, SeqCst);
        // A visitor that is asleep in the loop keeps it; we then queue behind it without polling.
        event_loop.runtime.block_on(event_loop.step_aside.notified());
        event_loop.caretaker_drives.store(false, SeqCst);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.event_loop.stopped.store(true, SeqCst);
        self.event_loop.step_aside.notify_one();
    }
}
