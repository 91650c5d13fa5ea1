//! Handing a region's tasks to the threads.
//!
//! A region ends when its tasks are done, not when every thread has checked in, so a thread that
//! the system has put aside delays nobody unless it is in the middle of a task.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::layout::Layout;
use super::read_ahead::{Prediction, Reader};
use crate::cpu::prefetch;

/// Idle helpers spin this long. It outlasts the gaps within a decode step, a small call to a worker
/// included, so that they sleep only between steps.
const HELPER_SPIN: Duration = Duration::from_millis(1);
/// The caller spins this long for the last tasks. One that is later has lost its core, and the
/// caller's sleep frees another for it.
const CALLER_SPIN: Duration = Duration::from_micros(50);
/// After this, a spinning helper lets any other thread have its core. A busy neighbour then runs
/// between our tasks, and not in the middle of one.
const SELFISH_SPIN: Duration = Duration::from_micros(10);

pub(super) type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// A value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(pub T);

/// What the caller and the helper threads both see.
pub(super) struct Queues {
    pub layout: Layout,
    pub prediction: Padded<Prediction>,
    queues: Vec<Queue>,
    callers_order: Vec<usize>,
    task: Padded<AtomicPtr<Task<'static>>>,
    /// The queues with unfinished tasks. Counting those, and not the tasks, keeps the threads of a
    /// large machine from all writing one cache line.
    unfinished: Padded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stopping: AtomicBool,
    work_done: Signal,
}

#[derive(Default)]
struct Queue {
    tasks: Padded<Tasks>,
    /// The number of the latest call, and in the low half how many of the pool's threads it wants.
    call: AtomicU64,
    called: Signal,
}

#[derive(Default)]
struct Tasks {
    /// The tasks `next..end`, as `end << 32 | next`.
    unclaimed: AtomicU64,
    unfinished: AtomicUsize,
}

impl Tasks {
    fn claim(&self) -> Option<usize> {
        let take = |range: u64| ((range as u32) < (range >> 32) as u32).then_some(range + 1);
        self.unclaimed.fetch_update(AcqRel, Acquire, take).ok().map(|range| range as u32 as usize)
    }
}

/// A wait that spins and then sleeps; waking costs nothing while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait(
        &self,
        selfish: Duration,
        spin: Duration,
        mut idle: impl FnMut(),
        ready: impl Fn() -> bool,
    ) {
        let start = Instant::now();
        while start.elapsed() < spin {
            for _ in 0..32 {
                if ready() {
                    return;
                }
                idle();
            }
            if start.elapsed() >= selfish {
                thread::yield_now();
            }
        }
        let mut guard = self.lock.lock();
        self.sleepers.fetch_add(1, SeqCst);
        while !ready() {
            self.wake.wait(&mut guard);
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

impl Queues {
    pub fn new(layout: Layout) -> Self {
        Self {
            queues: layout.queues.iter().map(|_| Queue::default()).collect(),
            callers_order: layout.visiting_order(layout.queue_of(0)),
            layout,
            prediction: Padded::default(),
            task: Padded::default(),
            unfinished: Padded::default(),
            panic: Mutex::new(None),
            stopping: AtomicBool::new(false),
            work_done: Signal::default(),
        }
    }

    /// Runs each queue's share of `count` tasks on the threads whose rank is below `limit`.
    ///
    /// # Safety
    /// No other call of this may be under way on these queues.
    pub unsafe fn run(
        &self,
        shares: &[Range<usize>],
        count: usize,
        limit: usize,
        reader: &mut Reader,
        task: Task<'_>,
    ) {
        self.task.0.store((&raw const task).cast_mut().cast(), Release);
        self.unfinished.0.store(shares.iter().filter(|share| !share.is_empty()).count(), Relaxed);
        for (queue, share) in self.queues.iter().zip(shares).filter(|own| !own.1.is_empty()) {
            queue.tasks.0.unfinished.store(share.len(), Relaxed);
            queue.tasks.0.unclaimed.store((share.end as u64) << 32 | share.start as u64, Release);
        }
        let wanted = |&index: &usize| {
            self.layout.queues[index].ranks[0] < limit
                && (count >= limit || !shares[index].is_empty())
        };
        self.call((0..shares.len()).filter(wanted), limit);
        self.work(&self.callers_order);
        let is_done = || self.unfinished.0.load(SeqCst) == 0;
        self.work_done.wait(Duration::MAX, CALLER_SPIN, || self.idle(reader), is_done);
        let panic = self.panic.lock().take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn call(&self, queues: impl Iterator<Item = usize> + Clone, limit: usize) {
        for Queue { call, .. } in queues.clone().map(|index| &self.queues[index]) {
            call.store(((call.load(Relaxed) >> 32) + 1) << 32 | limit as u64, Release);
        }
        // One fence for all queues lets the stores above travel side by side.
        fence(SeqCst);
        queues.for_each(|index| self.queues[index].called.notify());
    }

    /// One turn of a wait.
    fn idle(&self, reader: &mut Reader) {
        match reader.next(&self.prediction.0) {
            Some(piece) => prefetch(std::ptr::without_provenance(piece.start), piece.len()),
            None => std::hint::spin_loop(),
        }
    }

    fn work(&self, order: &[usize]) {
        for tasks in order.iter().map(|&index| &self.queues[index].tasks.0) {
            let mut finished = 0;
            while let Some(index) = tasks.claim() {
                // SAFETY: `run` publishes the task before its queues and does not return until
                // every claimed index has been reported below, so the pointer is still live.
                let task = unsafe { *self.task.0.load(Acquire) };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                    *self.panic.lock() = Some(panic);
                }
                finished += 1;
            }
            if finished > 0
                && tasks.unfinished.fetch_sub(finished, AcqRel) == finished
                && self.unfinished.0.fetch_sub(1, SeqCst) == 1
            {
                self.work_done.notify();
            }
        }
    }

    /// The life of a helper thread.
    pub fn help(&self, rank: usize) {
        let home = self.layout.queue_of(rank);
        coli_host::bind_thread(&self.layout.queues[home].cpus);
        let (queue, order, mut answered) =
            (&self.queues[home], self.layout.visiting_order(home), 0);
        let mut reader = Reader::new(self.layout.seat(rank));
        loop {
            let is_called = || queue.call.load(SeqCst) != answered;
            queue.called.wait(SELFISH_SPIN, HELPER_SPIN, || self.idle(&mut reader), is_called);
            answered = queue.call.load(Acquire);
            if self.stopping.load(Relaxed) {
                return;
            }
            if rank < answered as u32 as usize {
                self.work(&order);
            }
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.call(0..self.queues.len(), 0);
    }
}
