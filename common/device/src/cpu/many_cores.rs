//! Tests that decode at real sizes has work for 128 threads, with the bits of one thread and with
//! no allocation in its tasks.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use coli_kernels::{Recorded, ThreadPool};

use super::tests::{cache, random, vector, weight};
use crate::ops::*;
use crate::*;

const DEPTH: usize = 4096;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `op` on the last of [`DEPTH`] tokens, with random entries in the `filled` caches. Returns
/// the tasks of each of its regions on 128 threads.
fn decode(
    state: StateLayout,
    filled: &[KvId],
    op: impl Fn(&Cpu, &mut Batch) -> Tensor,
) -> Vec<usize> {
    let mut context = Sequence::new(Arc::new(state));
    for (seed, &id) in (100..).zip(filled) {
        let cache = context.kv_mut(id);
        // A prime number of entries, repeated, is quick to make and gives no two runs alike.
        let entries = random(seed, 251, cache.shape().heads * cache.shape().width);
        entries.iter().cycle().take(DEPTH).for_each(|entry| cache.push(entry));
    }
    let run = |threads| {
        let pool = Arc::new(ThreadPool::new(threads));
        let (cpu, mut sequence) = (Cpu::new(pool.clone(), true), context.clone());
        let segments = vec![Segment { rows: 0..1, sequence: &mut sequence }];
        let batch = &mut Batch { tokens: &[0], positions: &[DEPTH - 1], segments };
        let (result, _) = pool.record(Recorded::AllTasks, || op(&cpu, batch).rows);
        let before = ALLOCATIONS.get();
        let (_, trace) = pool.record(Recorded::AllTasks, || op(&cpu, batch));
        let tasks: Vec<_> = trace.regions.iter().map(|region| region.tasks.len()).collect();
        (result, tasks, ALLOCATIONS.get() - before)
    };
    let [alone, few, many] = [1, 3, 128].map(run);
    assert!(alone.0 == few.0 && alone.0 == many.0, "the bits differ");
    let (_, tasks, allocations) = many;
    assert!(2 * allocations < tasks.iter().sum(), "{allocations} allocations for {tasks:?}");
    tasks
}

#[test]
fn gqa_with_two_kv_heads_is_split_by_position_and_by_head() {
    let mut state = StateLayout::default();
    let op = Attention {
        shape: AttentionShape { heads: 16, kv_heads: 2, head_dim: 64, scale: 0.5, window: None },
        keys: cache(&mut state, KvLayout::Keys, 2, 64),
        values: cache(&mut state, KvLayout::Values, 2, 64),
        sinks: None,
    };
    let queries = random(1, 1, 16 * 64);
    let attend =
        |cpu: &Cpu, batch: &mut Batch| cpu.attention(&op, batch, &cpu.write(queries.clone()), None);
    assert_eq!(decode(state, &[op.keys, op.values], attend), [128, 16]);
}

#[test]
fn mla_and_its_indexer_are_split_by_position_and_by_head() {
    let (heads, mut state) = (64, StateLayout::default());
    let keys = cache(&mut state, KvLayout::Keys, 1, 16);
    let cache = cache(&mut state, KvLayout::Values, 1, 72);
    let top_k = TopK { keys, group: 1, budget: 2048, drops_tail: false };
    let op = LatentAttention {
        attention: SparseAttention {
            heads,
            kv_heads: 1,
            key: 0..72,
            value: 0..64,
            scale: 0.25,
            sinks: None,
        },
        key_up: vec![weight(&random(1, 64, 8)); heads],
        value_up: vec![weight(&random(2, 16, 64)); heads],
    };
    let inputs = [random(3, 1, heads * 16), random(4, 1, 4 * 16)];
    let attend = |cpu: &Cpu, batch: &mut Batch| {
        let [queries, index_queries] = inputs.clone().map(|rows| cpu.write(rows));
        let selection = &cpu.top_k(&top_k, batch, &index_queries, None);
        cpu.latent_attention(&op, batch, &queries, KvView::Tokens { cache, selection })
    };
    assert_eq!(decode(state, &[keys, cache], attend), [DEPTH / 16, heads, 128, heads, heads]);
}

#[test]
fn the_delta_rule_of_32_heads_is_split_by_value_column() {
    let shape = DeltaShape { key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128 };
    let mut state = StateLayout::default();
    let decay = Decay {
        rates: vector(&random(1, 1, 32)),
        bias: vector(&random(2, 1, 32)),
        lower_bound: None,
    };
    let op = DeltaRule { shape, decay, state: state.add_recurrent(shape.state_values()) };
    let inputs = [(3, 2048), (4, 2048), (5, 4096), (6, 32), (7, 32)]
        .map(|(seed, width)| random(seed, 1, width));
    let advance = |cpu: &Cpu, batch: &mut Batch| {
        let [queries, keys, values, decay_logits, beta_logits] =
            inputs.clone().map(|rows| cpu.write(rows));
        cpu.delta_rule(&op, batch, DeltaInput { queries, keys, values, decay_logits, beta_logits })
    };
    assert_eq!(decode(state, &[], advance), [128]);
}
