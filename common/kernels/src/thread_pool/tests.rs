use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use super::layout::tests::{machine, two_sockets};
use super::*;

const DECODE: Load = Load { weight_bytes: 1, token_bytes: 1 };

#[test]
fn every_task_runs_exactly_once() {
    let machines = [(two_sockets(), 32), (machine([(0, 2, 4), (0, 4, 2)]), 6)];
    let described = machines.map(|(topology, threads)| ThreadPool::on(&topology, threads));
    for pool in [1, 2, 5, 128].map(ThreadPool::new).iter().chain(&described) {
        for count in (0..40).chain([127, 128, 129, 1000]).cycle().take(500) {
            let mut runs = vec![0; count];
            pool.for_each(&mut runs, |runs| *runs += 1);
            let again: Vec<_> = runs.iter_mut().map(Mutex::new).collect();
            let counts =
                if pool.nodes() == 2 { vec![count / 3, count - count / 3] } else { vec![count] };
            let counts = [counts, vec![0; pool.nodes().saturating_sub(2)]].concat();
            pool.run_matmul(DECODE, &counts, |index| **again[index].lock() += 1);
            drop(again);
            assert_eq!(runs, vec![2; count]);
        }
    }
}

#[test]
fn a_task_starts_on_its_own_node() {
    let pool = ThreadPool::on(&machine([(0, 4, 2), (1, 4, 2)]), 4);
    // Every thread holds its one task until all have one, so none can steal.
    let all_started = Barrier::new(4);
    let check = |task: usize| {
        all_started.wait();
        let rank =
            thread::current().name().and_then(|name| name.strip_prefix("compute-")?.parse().ok());
        let layout = &pool.queues.layout;
        let node = layout.queues[layout.queue_of(rank.unwrap_or(0))].node;
        assert_eq!(node, Some(task / 2));
    };
    pool.run_matmul(DECODE, &[2, 2], check);
}

#[test]
fn a_fixed_count_leaves_the_other_threads_idle() {
    let (pool, workers) = (ThreadPool::on(&Topology::uniform(40), 40), Mutex::new(BTreeSet::new()));
    pool.fix_threads(3);
    pool.run(3000, |_| {
        workers.lock().insert(thread::current().name().map(str::to_owned));
        thread::yield_now();
    });
    assert!(workers.into_inner().len() <= 3);
    assert_eq!(pool.tuned_threads(), TunedThreads { prefill: 3, decode: 3 });
}

#[test]
fn regions_nest() {
    let (pool, total) = (ThreadPool::new(3), AtomicUsize::new(0));
    pool.run(4, |_| pool.run(5, |index| _ = total.fetch_add(index, Relaxed)));
    assert_eq!(total.into_inner(), 40);
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let (pool, item) = (ThreadPool::new(3), Arc::new(()));
    let fail = || pool.for_each((0..9).map(|i| (i, item.clone())), |(i, _item)| assert_ne!(i, 8));
    assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
    assert_eq!(Arc::strong_count(&item), 1);
    let mut done = [false; 9];
    pool.for_each(&mut done, |done| *done = true);
    assert_eq!(done, [true; 9]);
}

#[test]
fn a_built_vector_is_zero_where_its_tasks_leave_it() {
    let pool = ThreadPool::new(4);
    drop(vec![7_u32; 100_000]);
    assert!(pool.zeros::<u32>(100_000) == vec![0; 100_000]);
    assert_eq!(pool.build(5, 2, |index, chunk| chunk[0] = index + 1), [1, 0, 2, 0, 3]);
}

#[test]
fn a_recording_has_each_outer_region_with_its_tasks() {
    let pool = ThreadPool::new(128);
    let ((), trace) = pool.record(Recorded::AllTasks, || {
        pool.run(300, |_| pool.run(2, |_| ()));
        pool.run(1, |_| pool.run(7, |_| ()));
    });
    let regions: Vec<_> =
        trace.regions.iter().map(|one| (one.site.file(), one.tasks.len())).collect();
    assert_eq!((trace.threads, regions), (128, vec![(file!(), 300), (file!(), 7)]));
}
