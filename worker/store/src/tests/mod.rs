//! The store as a whole, with its threads and files.

mod copies;
mod model;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use model::{EXPERTS, LAYERS, Model};

const ALL: [u32; EXPERTS as usize] = [0, 1, 2, 3, 4, 5, 6, 7];

fn capped(cap: usize) -> StoreOptions {
    StoreOptions { cache_bytes: 1 << 30, cap: Some(cap), ..StoreOptions::default() }
}

fn id(layer: u32, expert: u32) -> ExpertId {
    ExpertId { layer, expert }
}

/// Runs a call and checks its answer.
fn run(model: &Model, store: &Arc<Store>, layer: u32, experts: &[u32]) -> Result<()> {
    let call = model.call(layer, experts);
    assert!(store.clone().submit(call.clone())?.collect()? == model.expected(&call));
    Ok(())
}

fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "{what} never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Calls with hints that overlap, are collected in any order or dropped, while the cache changes.
fn churn(model: &Model, store: &Arc<Store>, seed: u64) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut open = Vec::new();
    for _ in 0..100 {
        let experts: Vec<u32> = ALL.into_iter().filter(|_| rng.random_bool(0.4)).collect();
        let mut call = model.call(LAYERS[rng.random_range(0..2)], &experts);
        call.hints = (0..3).map(|_| id(rng.random_range(0..3), rng.random_range(0..9))).collect();
        open.push((store.clone().submit(call.clone()).unwrap(), call));
        while !open.is_empty() && rng.random_bool(0.55) {
            let (pending, call) = open.swap_remove(rng.random_range(0..open.len()));
            if rng.random_bool(0.8) {
                assert!(pending.collect().unwrap() == model.expected(&call));
            }
        }
        if rng.random_bool(0.1) {
            store.set_cache_bytes(rng.random_range(0..250_000));
        }
    }
}

#[test]
fn answers_never_depend_on_the_cache_the_reads_or_other_calls() {
    for (model, direct) in [(Model::publishers(), true), (Model::container(), false)] {
        for (cap, reads_in_flight) in [(0, 1), (0, 16), (1, 2), (3, 4), (8, 2)] {
            let direct = Some(direct == (cap != 1));
            let store = model.store(StoreOptions { reads_in_flight, direct, ..capped(cap) });
            std::thread::scope(|scope| {
                scope.spawn(|| churn(&model, &store, 1));
                churn(&model, &store, 2);
            });
        }
    }
}

#[test]
fn two_memory_nodes_give_the_answers_of_one() {
    let model = Model::container();
    let group =
        |node| coli_host::CoreGroup { node: Some(node), speed: 4, cores: 2, cpus: vec![100_000] };
    let threads = ThreadPool::on(&coli_host::Topology { groups: vec![group(0), group(1)] }, 4);
    assert_eq!(threads.nodes(), 2);
    let store =
        Store::open(model.checkpoint.clone(), model.catalog.clone(), threads.into(), capped(3));
    churn(&model, &store.unwrap(), 1);
}

#[test]
fn each_expert_of_a_batch_is_read_once_and_no_cache_means_no_hits() {
    let model = Model::container();
    let store = model.store(capped(0));
    (0..3).for_each(|_| run(&model, &store, 1, &ALL).unwrap());
    let (stats, record) = (store.stats(), model.record(id(1, 0)).len() as u64);
    assert_eq!((stats.uses, stats.hits, stats.bytes_read), (24, 0, 24 * record));
    assert!(store.resident().is_empty());
}

#[test]
fn a_model_that_fits_is_warmed_and_then_needs_no_disk_or_hints() {
    let model = Model::publishers();
    let store = model.store(capped(8));
    store.wait_until_warm();
    std::fs::remove_dir_all(model.path("model")).unwrap();
    LAYERS.into_iter().for_each(|layer| run(&model, &store, layer, &ALL).unwrap());
    assert_eq!((store.stats().hit_rate(), store.wants_hints()), (Some(1.0), false));
}

#[test]
fn the_cache_gives_memory_back_and_refills() {
    let model = Model::container();
    let store = model.store(capped(8));
    store.wait_until_warm();
    (0..3).for_each(|_| run(&model, &store, 2, &[5]).unwrap());
    store.set_cache_bytes(pool::footprint(model.record(id(2, 5)).len()));
    assert_eq!((store.resident(), store.wants_hints()), (vec![id(2, 5)], true));
    store.set_cache_bytes(u64::MAX);
    store.wait_until_warm();
    assert_eq!(store.resident().len(), 16);
}

#[test]
fn a_prefill_that_comes_in_parts_leaves_the_cache_to_the_experts_of_decode() {
    let model = Model::container();
    let survivors = |is_weighed_whole: bool| {
        let store = model.store(capped(2));
        (0..40).for_each(|_| run(&model, &store, 2, &[0, 2]).unwrap());
        for expert in ALL {
            let groups = vec![Group { expert, rows: vec![0; 500] }];
            let whole_rows = if is_weighed_whole { 500 * ALL.len() } else { 500 };
            let part = ExpertCall { groups, ..model.call(1, &[]) };
            store.clone().submit_part(part, whole_rows).unwrap().collect().unwrap();
        }
        store.resident().iter().filter(|id| id.layer == 2).count()
    };
    assert_eq!([true, false].map(survivors), [2, 0]);
}

#[test]
fn a_hinted_expert_is_read_early_and_counts_as_a_miss() {
    let model = Model::container();
    let store = model.store(capped(0));
    let hint = |expert| {
        let call = ExpertCall { hints: vec![id(2, expert)], ..model.call(1, &[]) };
        drop(store.clone().submit(call));
    };
    // The first hint shows how much time there is between a hint and its call.
    hint(0);
    std::thread::sleep(Duration::from_millis(300));
    run(&model, &store, 2, &[0]).unwrap();
    let before = store.stats();
    hint(3);
    let record = model.record(id(2, 3)).len() as u64;
    eventually("the prefetch", || store.stats().since(&before).bytes_read == record);
    std::fs::remove_file(model.file(2)).unwrap();
    run(&model, &store, 2, &[3]).unwrap();
    assert_eq!((store.stats().uses, store.stats().hits), (2, 0));
}

#[test]
fn only_the_share_is_cached_but_every_expert_runs() {
    let model = Model::container();
    let store = model.store(StoreOptions { cache_only: Some(vec![id(2, 1)]), ..capped(8) });
    store.wait_until_warm();
    run(&model, &store, 1, &ALL).unwrap();
    assert_eq!(store.resident(), [id(2, 1)]);
    store.cache_only(&[id(1, 4), id(1, 2)]);
    store.wait_until_warm();
    assert_eq!(store.resident(), [id(1, 2), id(1, 4)]);
}

#[test]
fn heat_is_saved_in_a_pause_and_warms_the_next_start() {
    let model = Model::container();
    let options = || StoreOptions { state_dir: Some(model.path("state")), ..capped(1) };
    let first = model.store(options());
    run(&model, &first, 1, &[2, 3]).unwrap();
    run(&model, &first, 2, &[7]).unwrap();
    eventually("the save", || model.store(options()).heat() == first.heat());
    let second = model.store(options());
    second.wait_until_warm();
    assert_eq!(second.resident(), [id(1, 3), id(2, 7)]);
}

#[test]
fn colibris_usage_is_imported_once() {
    let model = Model::publishers();
    let usage = "-1 3 8\n0 1 999\n1 6 50\n2 9 999\n2 2 10\n2 2 30\n";
    std::fs::write(model.path("model/.coli_usage"), usage).unwrap();
    let options = || StoreOptions { state_dir: Some(model.path("state")), ..capped(1) };
    for runs in [0.0, 1.0, 2.0] {
        let store = model.store(options());
        store.wait_until_warm();
        assert_eq!(store.resident(), [id(1, 6), id(2, 2)]);
        assert_eq!(store.heat().iter().sum::<f32>(), 90.0 + runs);
        run(&model, &store, 1, &[6]).unwrap();
    }
}

#[test]
fn a_flipped_byte_fails_the_calls_that_need_it_until_it_is_repaired() {
    let model = Model::container();
    let store = model.store(capped(2));
    model.flip_byte(id(2, 4));
    let error = run(&model, &store, 2, &ALL).unwrap_err().to_string();
    assert!(error.contains("2.safetensors is damaged: expert 4 of layer 2 fails"), "{error}");
    run(&model, &store, 2, &[3, 5]).unwrap();
    model.flip_byte(id(2, 4));
    run(&model, &store, 2, &ALL).unwrap();
}

#[test]
fn a_file_cut_mid_run_fails_only_its_own_calls() {
    for (model, cause) in
        [(Model::publishers(), "has changed"), (Model::container(), "is truncated")]
    {
        let store = model.store(capped(0));
        let file = std::fs::File::options().write(true).open(model.file(2)).unwrap();
        file.set_len(file.metadata().unwrap().len() - 100).unwrap();
        let error = run(&model, &store, 2, &ALL).unwrap_err().to_string();
        assert!(error.contains(&format!("2.safetensors {cause}")), "{error}");
        run(&model, &store, 1, &ALL).unwrap();
    }
}

#[test]
fn a_file_lost_mid_run_fails_only_its_own_calls() {
    for model in [Model::publishers(), Model::container()] {
        let store = model.store(capped(0));
        // Only a call that succeeds leaves no read under way, which could still serve the next.
        run(&model, &store, 2, &ALL).unwrap();
        std::fs::remove_file(model.file(2)).unwrap();
        let error = run(&model, &store, 2, &[0]).unwrap_err().to_string();
        assert!(
            error.contains("expert 0 of layer 2") && error.contains("2.safetensors"),
            "{error}"
        );
        run(&model, &store, 1, &ALL).unwrap();
    }
}

#[test]
fn weights_that_are_rewritten_or_renamed_over_are_never_used() {
    for is_renamed in [false, true] {
        let model = Model::publishers();
        let store = model.store(capped(0));
        let (file, next) = (model.file(2), model.path("next"));
        // The same bytes under a new stamp are still the model.
        std::fs::copy(&file, &next).and_then(|_| std::fs::rename(&next, &file)).unwrap();
        run(&model, &store, 2, &ALL).unwrap();
        assert_eq!(store.check_available(), Ok(()));

        model.flip_byte(id(2, 4));
        if is_renamed {
            std::fs::copy(&file, &next).and_then(|_| std::fs::rename(&next, &file)).unwrap();
        }
        let errors = [run(&model, &store, 2, &[4]).err(), store.read(id(2, 4)).err()];
        assert!(errors.into_iter().all(|error| error.unwrap().to_string().contains("has changed")));
        let Unavailable(reason) = store.check_available().unwrap_err();
        assert!(reason.contains("8 of the 16 experts") && reason.contains("layer 2: experts 0-7"));
        run(&model, &store, 1, &ALL).unwrap();
    }
}

#[test]
fn an_unknown_expert_is_an_error() {
    let model = Model::container();
    for (layer, expert) in [(0, 0), (1, EXPERTS)] {
        let result = model.store(capped(1)).submit(model.call(layer, &[expert]));
        assert!(result.err().unwrap().to_string().contains("the model has no expert"));
    }
}
