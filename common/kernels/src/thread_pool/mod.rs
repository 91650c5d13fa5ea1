//! The resident threads that run a step's short parallel regions.
//!
//! [`layout`] seats the threads and shares out tasks, [`queues`] hands the tasks over, [`tuner`]
//! chooses a matmul's threads and prefetch distance, [`read_ahead`] gives idle threads weights to
//! prefetch, and [`trace`] simulates more cores than there are.
#![allow(unsafe_code)]

mod layout;
mod queues;
mod read_ahead;
#[cfg(test)]
mod tests;
mod throttle;
mod trace;
mod tuner;

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bytemuck::Zeroable;
use coli_host::Topology;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::cpu;
use layout::Layout;
use queues::{Queues, Task};
use read_ahead::{Reader, Successors, Weights};
use trace::Recorder;
use tuner::{Tuners, Work};

pub use throttle::Throttled;
pub use trace::{Recorded, Region, SiteTime, Trace};

/// Fewer bytes than this are zeroed sooner than a region is started.
const LEAST_SHARED_ZEROS: usize = 512 * 1024;
const ZEROED_BYTES_PER_TASK: usize = 64 * 1024;
/// With up to this many tokens for each weight, memory limits a matmul and not arithmetic.
const MOST_DECODE_TOKENS: usize = 4;

/// A fixed number of threads, the caller among them.
pub struct ThreadPool {
    queues: Arc<Queues>,
    helpers: Vec<JoinHandle<()>>,
    /// The number of threads that work is cut for.
    threads: AtomicUsize,
    /// Whoever holds this runs a region.
    turn: Mutex<Turn>,
    throttle: Option<throttle::Throttle>,
}

struct Turn {
    shares: Vec<Range<usize>>,
    /// There are none once the count has been fixed.
    tuners: Option<Tuners>,
    recorder: Option<Recorder>,
    successors: Successors,
    /// The caller's own.
    reader: Reader,
}

/// The matmuls of one region.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub weight_bytes: usize,
    /// The bytes of each matrix times its tokens, summed.
    pub token_bytes: usize,
}

impl Load {
    /// From the bytes and the tokens of each matrix.
    pub fn of(products: impl IntoIterator<Item = (usize, usize)>) -> Self {
        products.into_iter().fold(Self::default(), |sum, (bytes, tokens)| Self {
            weight_bytes: sum.weight_bytes + bytes,
            token_bytes: sum.token_bytes + bytes * tokens,
        })
    }

    pub fn is_decode(self) -> bool {
        self.token_bytes <= MOST_DECODE_TOKENS * self.weight_bytes
    }
}

/// How many threads matmuls are given at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunedThreads {
    pub prefill: usize,
    pub decode: usize,
}

impl ThreadPool {
    /// Work is cut for `threads`. Threads beyond the CPUs at hand are not started, since they would
    /// only interrupt each other's tasks.
    pub fn new(threads: usize) -> Self {
        let pool = Self::on(Topology::current(), threads.min(coli_host::allowed_cpus()));
        pool.threads.store(threads.max(1), Relaxed);
        pool
    }

    /// Starts `threads` threads for a machine of this topology. If the system refuses a thread, the
    /// others steal its tasks.
    pub fn on(topology: &Topology, threads: usize) -> Self {
        let threads = threads.max(1);
        let queues = Arc::new(Queues::new(Layout::new(topology, threads)));
        let spawn = |rank| {
            let queues = Arc::clone(&queues);
            thread::Builder::new().name(format!("compute-{rank}")).spawn(move || queues.help(rank))
        };
        let helpers = (1..threads).map_while(|rank| spawn(rank).ok()).collect();
        let tuners = Some(Tuners::new(threads, topology.fast_cores()));
        let (successors, reader) = (Successors::default(), Reader::new(queues.layout.seat(0)));
        let turn =
            Mutex::new(Turn { shares: Vec::new(), tuners, recorder: None, successors, reader });
        Self { queues, helpers, threads: threads.into(), turn, throttle: None }
    }

    pub fn threads(&self) -> usize {
        self.threads.load(Relaxed)
    }

    fn running(&self) -> usize {
        self.threads().min(self.helpers.len() + 1)
    }

    /// The memory nodes among which [`Self::run_matmul`] divides its tasks.
    pub fn nodes(&self) -> usize {
        self.queues.layout.nodes
    }

    pub fn tuned_threads(&self) -> TunedThreads {
        let turn = self.turn.lock();
        let threads = |is_decode| {
            turn.tuners.as_ref().map_or(self.running(), |tuners| tuners.best(is_decode).threads)
        };
        TunedThreads { prefill: threads(false), decode: threads(true) }
    }

    /// From now on, work is cut for `threads` and run on no more, and nothing is tuned. This is for
    /// benchmarks: a RAM budget covers only the number that it was made for.
    pub fn fix_threads(&self, threads: usize) {
        self.turn.lock().tuners = None;
        self.threads.store(threads.max(1), Relaxed);
    }

    /// Does `work` on the calling thread alone, and times each task.
    pub fn record<R>(&self, recorded: Recorded, work: impl FnOnce() -> R) -> (R, Trace) {
        self.turn.lock().recorder = Some(Recorder::start(recorded));
        let result = work();
        let recorder = self.turn.lock().recorder.take();
        (result, recorder.unwrap_or_else(|| Recorder::start(recorded)).finish(self.threads()))
    }

    /// Calls `task(i)` for each `i` below `count`. While the pool is busy, as in a nested call,
    /// the caller does all the work itself.
    #[track_caller]
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_region(&[count], None, &task);
    }

    /// Hands each item to one task, so that tasks can write to their own parts of a result.
    #[track_caller]
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        struct Items<T>(*const T);
        // SAFETY: each item is moved to one thread, and is never shared.
        unsafe impl<T: Send> Sync for Items<T> {}

        let mut items: SmallVec<[T; 4]> = items.into_iter().collect();
        let count = items.len();
        // SAFETY: the vector gives up its items and keeps its memory. A panic at most leaks some.
        unsafe { items.set_len(0) };
        let items = &Items(items.as_ptr());
        // SAFETY: `run` calls its task at most once with each index below the number of items.
        self.run(count, move |index| task(unsafe { items.0.add(index).read() }));
    }

    /// As [`Self::run`], for tasks that multiply. They are numbered node after node, with `counts`
    /// on each of [`Self::nodes`], and get as many threads as have proved fastest.
    #[track_caller]
    pub fn run_matmul(&self, load: Load, counts: &[usize], task: impl Fn(usize) + Sync) {
        assert_eq!(counts.len(), self.nodes());
        self.run_region(counts, Some(load), &task);
    }

    /// Says which weights are about to be multiplied, if every step multiplies them at this point.
    /// Idle threads then read ahead in those that followed them last time.
    pub fn announce<'a>(&self, matrices: impl Iterator<Item = &'a [u8]>) {
        if let Some(mut turn) = self.turn.try_lock() {
            self.queues.prediction.0.set(turn.successors.advance(Weights::of(matrices)));
        }
    }

    /// A vector of which each task zeroes one chunk, and then calls `fill` with the chunk's index.
    #[track_caller]
    pub fn build<T: Zeroable + Send>(
        &self,
        len: usize,
        chunk: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        let mut values = Vec::<T>::with_capacity(len);
        let room = &mut values.spare_capacity_mut()[..len];
        coli_host::prepare_scratch(room);
        let chunks = room.chunks_mut(chunk.max(1));
        self.for_each(chunks.enumerate(), |(index, chunk)| {
            chunk.iter_mut().for_each(|value| _ = value.write(T::zeroed()));
            // SAFETY: every value of the chunk has just been written.
            fill(index, unsafe { chunk.assume_init_mut() });
        });
        // SAFETY: `for_each` has run on every chunk, or else it has panicked.
        unsafe { values.set_len(len) };
        values
    }

    /// A vector that all threads zero together, if it is long.
    #[track_caller]
    pub fn zeros<T: Zeroable + Send>(&self, len: usize) -> Vec<T> {
        if len * size_of::<T>() < LEAST_SHARED_ZEROS {
            return bytemuck::zeroed_vec(len);
        }
        let least = ZEROED_BYTES_PER_TASK / size_of::<T>().max(1);
        self.build(len, least.max(len.div_ceil(2 * self.threads())), |_, _| ())
    }

    #[track_caller]
    fn run_region(&self, counts: &[usize], load: Option<Load>, task: Task<'_>) {
        let count: usize = counts.iter().sum();
        let is_divisible = count > 1 && count < u32::MAX as usize;
        let Some(mut turn) = is_divisible.then(|| self.turn.try_lock()).flatten() else {
            return (0..count).for_each(task);
        };
        let (Turn { shares, tuners, recorder, reader, .. }, site) =
            (&mut *turn, Location::caller());
        if let Some(recorder) = recorder {
            let skips = load.is_some() && recorder.recorded == Recorded::OneThreadsShare;
            let own = if skips { count.div_ceil(self.threads()) } else { count };
            return recorder.run(site, count, |index| {
                if index < own {
                    task(index);
                }
            });
        }
        let mut run_on = |limit| {
            if limit == 1 {
                return (0..count).for_each(task);
            }
            self.queues.layout.share_out(counts, limit, shares);
            // SAFETY: only the holder of the turn gets here.
            unsafe { self.queues.run(shares, count, limit, reader, task) };
        };
        let Some((load, tuners)) = load.zip(tuners.as_mut()) else { return run_on(self.running()) };
        // Equal loads from different lines are not the same work.
        let size = load.token_bytes as u64 ^ u64::from(site.line()) << 48;
        let (work, start) = (Work { is_decode: load.is_decode(), size }, Instant::now());
        let settings = tuners.next(work);
        cpu::set_prefetch_factor(settings.prefetch_factor);
        run_on(settings.threads.min(self.running()));
        tuners.note(work, start.elapsed().as_secs_f64());
    }
}

impl fmt::Display for ThreadPool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (threads, running) = (self.threads(), self.running());
        write!(out, "{threads} {}", if threads == 1 { "thread" } else { "threads" })?;
        if running < threads { write!(out, ", {running} at a time") } else { Ok(()) }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.queues.stop();
        for helper in self.helpers.drain(..) {
            // Helpers catch their tasks' panics, so there is no failure to pass on.
            let _ = helper.join();
        }
    }
}
