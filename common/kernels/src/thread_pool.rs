//! The resident threads that run a step's short parallel regions.
//!
//! A region ends when its tasks are done, not when every thread has checked in, so a thread that
//! the system has put aside delays nobody unless it is in the middle of a task.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Idle helpers spin this long. It outlasts the gaps within a decode step, a small call to a worker
/// included, so that they sleep only between steps.
const HELPER_SPIN: Duration = Duration::from_millis(1);
/// The caller spins this long for the last tasks. One that is later has lost its core, and the
/// caller's sleep frees another for it.
const CALLER_SPIN: Duration = Duration::from_micros(50);
/// After this, a spinning helper lets any other thread have its core. A busy neighbour then runs
/// between our tasks, and not in the middle of one.
const SELFISH_SPIN: Duration = Duration::from_micros(10);

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// A fixed number of threads, the caller among them.
pub struct ThreadPool {
    state: Arc<PoolState>,
    helpers: Vec<JoinHandle<()>>,
    in_use: Mutex<()>,
}

/// What the caller and the helper threads both see.
struct PoolState {
    task: AtomicPtr<Task<'static>>,
    /// Each thread starts on its own run of tasks, so that it streams through adjacent weights.
    queues: Vec<TaskQueue>,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stopping: AtomicBool,
    work_arrived: Signal,
    work_done: Signal,
}

/// The unclaimed tasks `next..end`, as `end << 32 | next`, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct TaskQueue(AtomicU64);

impl TaskQueue {
    fn is_open(&self) -> bool {
        let range = self.0.load(SeqCst);
        (range as u32) < (range >> 32) as u32
    }

    fn claim(&self) -> Option<usize> {
        let take = |range: u64| ((range as u32) < (range >> 32) as u32).then_some(range + 1);
        self.0.fetch_update(AcqRel, Acquire, take).ok().map(|range| range as u32 as usize)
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
    fn wait(&self, selfish: Duration, spin: Duration, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while start.elapsed() < spin {
            for _ in 0..32 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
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

impl PoolState {
    fn work(&self, home: usize) {
        let mut finished = 0;
        for queue in self.queues[home..].iter().chain(&self.queues[..home]) {
            while let Some(index) = queue.claim() {
                // SAFETY: `run` publishes the task before its queues and does not return until
                // every claimed index has been reported below, so the pointer is still live.
                let task = unsafe { *self.task.load(Acquire) };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                    *self.panic.lock() = Some(panic);
                }
                finished += 1;
            }
        }
        if finished > 0 && self.unfinished.fetch_sub(finished, SeqCst) == finished {
            self.work_done.notify();
        }
    }

    fn help(&self, home: usize) {
        while !self.stopping.load(SeqCst) {
            self.work(home);
            let called = || self.queues[home].is_open() || self.stopping.load(SeqCst);
            self.work_arrived.wait(SELFISH_SPIN, HELPER_SPIN, called);
        }
    }
}

impl ThreadPool {
    /// Work is cut into a queue for each of `threads`. Threads beyond the CPUs at hand are not
    /// started, since they would only interrupt each other's tasks. The others steal from their
    /// queues, as they do from that of a thread which the system refuses.
    pub fn new(threads: usize) -> Self {
        let threads = threads.max(1);
        let cpus = thread::available_parallelism().map_or(threads, usize::from);
        Self::start(threads, cpus.min(threads))
    }

    /// Makes `threads` queues, and has `running` threads serve them.
    pub(crate) fn start(threads: usize, running: usize) -> Self {
        let state = Arc::new(PoolState {
            task: AtomicPtr::default(),
            queues: (0..threads).map(|_| TaskQueue::default()).collect(),
            unfinished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            stopping: AtomicBool::new(false),
            work_arrived: Signal::default(),
            work_done: Signal::default(),
        });
        let spawn = |home| {
            let state = Arc::clone(&state);
            thread::Builder::new()
                .name(format!("compute-{home}"))
                .spawn(move || state.help(home))
                .ok()
        };
        let helpers = (1..running).filter_map(|index| spawn(index * threads / running)).collect();
        Self { state, helpers, in_use: Mutex::new(()) }
    }

    pub fn threads(&self) -> usize {
        self.state.queues.len()
    }

    /// Calls `task(i)` for each `i` below `count`. While the pool is busy, as in a nested call,
    /// the caller does all the work itself.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_region(count, &task);
    }

    /// Hands each item to one task, so that tasks can write to their own parts of a result.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        let slots: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
        self.run(slots.len(), |index| {
            if let Some(item) = slots[index].lock().take() {
                task(item);
            }
        });
    }

    fn run_region(&self, count: usize, task: Task<'_>) {
        let divisible = count > 1 && count < u32::MAX as usize && !self.helpers.is_empty();
        let Some(_turn) = divisible.then(|| self.in_use.try_lock()).flatten() else {
            return (0..count).for_each(task);
        };
        let state = &*self.state;
        state.task.store((&raw const task).cast_mut().cast(), Release);
        state.unfinished.store(count, Relaxed);
        let bound = |home: usize| (count * home).div_ceil(self.threads()) as u64;
        for (home, queue) in state.queues.iter().enumerate().rev() {
            queue.0.store(bound(home + 1) << 32 | bound(home), SeqCst);
        }
        state.work_arrived.notify();
        state.work(0);
        state.work_done.wait(Duration::MAX, CALLER_SPIN, || state.unfinished.load(SeqCst) == 0);
        let panic = state.panic.lock().take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl fmt::Display for ThreadPool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (threads, running) = (self.threads(), self.helpers.len() + 1);
        write!(out, "{threads} threads")?;
        if running < threads { write!(out, ", {running} at a time") } else { Ok(()) }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.stopping.store(true, SeqCst);
        self.state.work_arrived.notify();
        for helper in self.helpers.drain(..) {
            // Helpers catch their tasks' panics, so there is no failure to pass on.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5, 128] {
            let thread_pool = ThreadPool::new(threads);
            for count in (0..40).chain([127, 128, 129, 1000]).cycle().take(1000) {
                let mut runs = vec![0; count];
                thread_pool.for_each(&mut runs, |runs| *runs += 1);
                assert_eq!(runs, vec![1; count]);
            }
        }
    }

    #[test]
    fn regions_nest() {
        let (thread_pool, total) = (ThreadPool::new(3), AtomicUsize::new(0));
        thread_pool.run(4, |_| thread_pool.run(5, |index| _ = total.fetch_add(index, Relaxed)));
        assert_eq!(total.into_inner(), 40);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let thread_pool = ThreadPool::new(3);
        assert!(
            catch_unwind(AssertUnwindSafe(|| thread_pool.run(9, |i| assert_ne!(i, 7)))).is_err()
        );
        let mut done = [false; 9];
        thread_pool.for_each(&mut done, |done| *done = true);
        assert_eq!(done, [true; 9]);
    }
}
