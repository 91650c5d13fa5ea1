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

/// The event loop is left alone for between one and two of these.
const ABSENCE: Duration = Duration::from_millis(4);

pub struct Reactor {
    shared: Arc<Shared>,
}

struct Shared {
    runtime: Runtime,
    visits: AtomicU64,
    caretaker_drives: AtomicBool,
    step_aside: Notify,
    stopped: AtomicBool,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let shared = Arc::new(Shared {
            runtime: Builder::new_current_thread().enable_all().build()?,
            visits: AtomicU64::new(0),
            caretaker_drives: AtomicBool::new(false),
            step_aside: Notify::new(),
            stopped: AtomicBool::new(false),
        });
        let theirs = shared.clone();
        thread::Builder::new().name("network".into()).spawn(|| take_care(theirs))?;
        Ok(Self { shared })
    }

    /// For spawning tasks, which run whoever turns the loop.
    pub fn handle(&self) -> &tokio::runtime::Handle {
        self.shared.runtime.handle()
    }

    /// Turns the loop until `future` is done. Not for use inside another runtime.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let shared = &self.shared;
        shared.visits.fetch_add(1, SeqCst);
        if shared.caretaker_drives.load(SeqCst) {
            shared.step_aside.notify_one();
        }
        shared.runtime.block_on(future)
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

fn take_care(shared: Arc<Shared>) {
    // Outliving the owner means that the runtime is never dropped inside another.
    while Arc::strong_count(&shared) > 1 {
        let visits = shared.visits.load(SeqCst);
        thread::sleep(ABSENCE);
        if shared.visits.load(SeqCst) != visits || shared.stopped.load(SeqCst) {
            continue;
        }
        shared.caretaker_drives.store(true, SeqCst);
        // A visitor that is asleep in the loop keeps it; we then queue behind it without polling.
        shared.runtime.block_on(shared.step_aside.notified());
        shared.caretaker_drives.store(false, SeqCst);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.shared.step_aside.notify_one();
    }
}
