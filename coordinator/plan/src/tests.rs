//! Plans against the published sizes, and random weights against the engine.

use std::path::Path;

use anyhow::bail;
use coli_engine::{Engine, Logits, Options, Weights};
use coli_kernels::format::{BlockScale, Encoding};
use coli_models::{Blueprint, Quant};

use super::probe::Rate;
use super::synthetic::write_random;
use super::*;

const GB: u64 = 1_000_000_000;

fn workload(shape: &str, quant: Option<Quant>) -> Workload {
    Subject::of_shape(&shape.parse().unwrap()).unwrap().workload(quant, 16)
}

/// On a machine that reads 50 GB/s from memory and 5 GB/s from disk.
fn plan(workload: &Workload, ram: u64, workers: &[&str]) -> Plan {
    plan_with(workload, ram, workers, |_| {})
}

fn rates<'a>(workloads: impl IntoIterator<Item = &'a Workload>) -> Rates {
    Rates::new(workloads, 16, |format| Rate { format, bytes: 50e9, products: 1e12 })
}

fn setup(ram: u64, workers: &[&str]) -> Setup {
    Setup {
        coordinator: Machine { disk_speed: Some(5e9), ..Machine::default() },
        default_ram: ram,
        workers: workers.iter().map(|text| text.parse().unwrap()).collect(),
        replicas: 1,
        local_experts: false,
        dense_slices: true,
        context: None,
        cap: None,
    }
}

fn plan_with(workload: &Workload, ram: u64, workers: &[&str], adjust: fn(&mut Setup)) -> Plan {
    let (mut setup, rates) = (setup(ram, workers), rates([workload]));
    adjust(&mut setup);
    Plan::new(workload, &setup, &rates, || bail!("the disk does not matter")).unwrap()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found} is not {expected}");
}

#[test]
fn shapes_have_the_published_counts_of_routed_parameters() {
    let billions = [
        ("glm-5.2", 724.78),
        ("kimi-k3", 2722.74),
        ("olmoe", 6.44),
        ("qwen3.6", 32.21),
        ("qwen3.8-flash-next", 120.80),
        ("deepseek-v4-flash", 277.03),
        ("deepseek-v4.1-flash", 543.58),
        ("granite-1b", 1.21),
        ("mixtral-8x7b", 45.10),
        ("qwen3-30b", 28.99),
        ("qwen4", 32.21),
        ("glm-5.3-flash", 304.41),
        ("inkling", 927.71),
        ("gpt-oss-20b", 19.11),
        ("gpt-oss-120b", 114.66),
        ("gemma-4", 22.84),
        ("qwen3-next", 77.31),
        ("glm-4.5-air", 99.66),
        ("glm-4.7", 335.96),
        ("deepseek-v3", 653.91),
        ("kimi-k2", 1014.69),
        ("mimo-v2.6", 302.80),
        ("minimax-m2", 224.68),
    ];
    assert_eq!(billions.len(), Shape::all().count());
    for (name, expected) in billions {
        let found = workload(name, None).routed_parameters() as f64 / 1e9;
        assert!((found - expected).abs() < 0.006, "{name}: {found}");
        name.parse::<Shape>().unwrap().sample(None, None).unwrap().blueprint().unwrap();
    }
}

#[test]
fn shapes_have_the_published_sizes() {
    let glm = workload("glm-5.2", None);
    assert_eq!(glm.catalog.stored_bytes(), 19_200 * (18_874_368 + 2_359_296));
    assert_near(glm.dense_download_bytes as f64, 11_595_965_440.0, 0.015);
    let gpt_oss = workload("gpt-oss-20b", None);
    assert_near(
        (gpt_oss.catalog.stored_bytes() + gpt_oss.dense_download_bytes) as f64,
        13.76e9,
        0.001,
    );
    let kimi = workload("kimi-k3", None);
    assert_eq!(kimi.catalog.stored_bytes(), 82_432 * 17_547_264);
    assert_near(kimi.dense.iter().map(|load| load.bytes).sum(), 111.2e9, 0.002);
    // V4.1's download also holds a drafter and a vision tower, and Qwen4's table is 38.15 GiB.
    for (name, bytes, tolerance) in [
        ("deepseek-v4.1-flash", 510e9, 0.025),
        ("granite-1b", 2.0 * 1.335e9, 0.002),
        ("mixtral-8x7b", 2.0 * 46.7e9, 0.002),
        ("qwen3-30b", 2.0 * 30.5e9, 0.002),
        ("qwen4", 2.0 * 35e9 + 40.96e9, 0.01),
    ] {
        assert_near(workload(name, None).download_bytes as f64, bytes, tolerance);
    }
}

#[test]
fn quant_never_counts_a_copy_of_four_bit_experts() {
    let kimi = workload("kimi-k3", Some(Quant::Int4));
    assert!((31 * GB..45 * GB).contains(&kimi.converted_bytes), "{}", kimi.converted_bytes);
    assert_eq!(workload("glm-5.2", Some(Quant::Int4)).converted_bytes, 0);
    assert!(workload("olmoe", Some(Quant::Int4)).converted_bytes > 3 * GB);
}

#[test]
fn the_ram_figures_are_where_the_answer_changes() {
    let glm = workload("glm-5.2", None);
    let Ram { least, resident, .. } = plan(&glm, GB, &[]).ram;
    assert!(plan(&glm, least - 1, &[]).refusal.unwrap().contains("--ram"));
    let hit_rate = |ram| plan(&glm, ram, &[]).forecast.unwrap().hit_rate.low;
    assert!(hit_rate(least) < 0.001 && hit_rate(resident / 100 * 99) < 1.0);
    assert_eq!(hit_rate(resident), 1.0);
}

#[test]
fn the_bottleneck_moves_from_disk_to_memory_to_the_network() {
    let kimi = workload("kimi-k3", None);
    let forecast = |workload, ram, workers| plan(workload, ram, workers).forecast.unwrap();
    // A token reads 111.2 GB of dense weights and 25.8 GB of experts.
    let resident = forecast(&kimi, 2000 * GB, &[]);
    assert_eq!(resident.bottleneck, "dense");
    assert_near(resident.decode_tok_s.expected, 50.0 / 137.0, 0.02);
    assert_eq!(forecast(&kimi, 120 * GB, &[]).bottleneck, "disk");
    let far = forecast(&kimi, 120 * GB, &["count=8,ram=250,rtt=80"]);
    assert_eq!((far.bottleneck, far.hit_rate.low > 0.999), ("network", true));
}

#[test]
fn slices_divide_the_dense_time_on_a_fast_link_and_take_their_ram_from_the_experts() {
    let kimi = workload("kimi-k3", None);
    let forecast =
        |workers, adjust| plan_with(&kimi, 120 * GB, &[workers], adjust).forecast.unwrap();
    let ideal = "count=4,ram=120,disk=5000,link=1000,rtt=0.001";
    let (sliced, whole) =
        (forecast(ideal, |_| {}), forecast(ideal, |setup| setup.dense_slices = false));
    // Of five equal machines the coordinator takes a little under a fifth, since it also sends the
    // inputs and gathers the outputs.
    assert!((0.8..0.85).contains(&sliced.dense_remote_share), "{}", sliced.dense_remote_share);
    assert!((3.0..5.0).contains(&(whole.seconds.dense / sliced.seconds.dense)));
    let [with, without] = [&sliced, &whole].map(|forecast| &forecast.placement[0]);
    assert_near((with.cached_bytes + with.slice_bytes) as f64, without.cached_bytes as f64, 0.002);
    assert_eq!(whole.dense_remote_share, 0.0);
    assert_eq!(forecast("count=4,ram=120,disk=5000,rtt=80", |_| {}).dense_remote_share, 0.0);
}

#[test]
fn the_disk_is_timed_where_it_decides_whether_slices_get_room() {
    let glm = workload("glm-5.2", None);
    let share = |workers| {
        let setup = Setup { replicas: 2, ..setup(120 * GB, &[workers]) };
        let plan = Plan::new(&glm, &setup, &rates([&glm]), || Ok(3e9)).unwrap();
        plan.forecast.unwrap().dense_remote_share
    };
    let described = share("count=4,ram=120,link=10,disk=3000");
    assert!(described > 0.0);
    assert_eq!(share("count=4,ram=120,link=10"), described);
}

#[test]
fn a_compute_limit_sets_the_pace() {
    let olmoe = workload("olmoe", None);
    let limited =
        plan_with(&olmoe, 64 * GB, &[], |setup| setup.coordinator.compute_limit = Some(1e9));
    let expected = 1e9 / olmoe.bytes_per_token() as f64;
    assert_near(limited.forecast.unwrap().decode_tok_s.expected, expected, 0.005);
}

#[test]
fn a_worker_with_a_slow_disk_gets_less() {
    let workers = ["count=2,ram=16,disk=5000", "ram=16,disk=500"];
    let placement = plan(&workload("glm-5.2", None), 32 * GB, &workers).forecast.unwrap().placement;
    assert!(placement[1].share < placement[0].share / 2.0);
    assert_near(2.0 * placement[0].share + placement[1].share, 1.0, 1e-9);
}

#[test]
fn more_threads_need_more_ram() {
    let glm = Subject::of_shape(&"glm-5.2".parse().unwrap()).unwrap();
    let [few, many] = [2, 128].map(|threads| plan(&glm.workload(None, threads), GB, &[]).ram.least);
    assert!(many > few + 100_000_000, "{few} and {many}");
}

#[test]
fn attention_costs_what_a_count_of_each_tokens_entries_gives() {
    let sum = |per_token: PerToken| (1..=LONG_PROMPT_TOKENS).map(per_token).sum::<usize>();
    type PerToken = fn(usize) -> usize;
    let cases: [(_, PerToken); 4] = [
        ("qwen3-30b", |seen| 48 * 32 * 256 * seen),
        ("qwen3.8-flash-next", |seen| 12 * (24 * 512 * seen.min(2048) + 4 * 128 * (seen / 4))),
        ("deepseek-v3", |seen| 61 * 128 * (576 + 512) * seen),
        ("deepseek-v4.1-flash", |seen| {
            let entries = 40 * seen.min(128) + 18 * (seen / 2).min(512) + 20 * seen.min(512);
            64 * 1024 * entries + 32 * 128 * (3 * (seen / 2) + 5 * seen)
        }),
    ];
    for (name, per_token) in cases {
        assert_near(workload(name, None).attention, sum(per_token) as f64, 0.001);
    }
}

#[test]
fn a_long_prompt_waits_for_its_matmuls_and_its_attention_if_it_fits() {
    let forecast = plan(&workload("qwen3-30b", None), 100 * GB, &[]).forecast.unwrap();
    let attention = 48.0 * 32.0 * 256.0 * 15e3 * 15e3 / 2.0 / 0.75e12;
    let expected = 15e3 / forecast.prefill_tok_s.expected + attention;
    assert_near(forecast.long_prompt_seconds.unwrap().expected, expected, 0.02);
    let short = plan(&workload("olmoe", None), 100 * GB, &[]).forecast.unwrap();
    assert!(short.long_prompt_seconds.is_none());
}

fn space(download: (u64, u64), copy: (u64, u64)) -> Space {
    let part =
        |folder: &str, (needed, free)| Some(Shortfall { folder: folder.into(), needed, free });
    Space { download: part("hub", download), copy: part("state", copy) }
}

#[test]
fn a_download_and_its_copy_add_up_only_on_one_disk() {
    let short = |space: Space| space.shortfall().map(|it| (it.folder, it.needed / GB));
    assert_eq!(
        short(space((70 * GB, 80 * GB), (20 * GB, 80 * GB + 4096))),
        Some(("hub".into(), 90))
    );
    assert_eq!(short(space((70 * GB, 80 * GB), (20 * GB, 30 * GB))), None);
    assert_eq!(short(space((70 * GB, 80 * GB), (20 * GB, 10 * GB))), Some(("state".into(), 20)));
}

#[test]
fn weights_are_rounded_only_where_that_is_needed_and_the_copy_fits() {
    let verdict = |name, ram: u64, free: u64| {
        let ways =
            [None, Some(Quant::Int4)].map(|quant| workload(name, quant)).map(|workload| Way {
                space: space(
                    (workload.download_bytes, free * GB),
                    (workload.converted_bytes, free * GB),
                ),
                workload,
            });
        let rates = rates(ways.iter().map(|way| &way.workload));
        match Verdict::new(&ways, &setup(ram * GB, &[]), &rates, || bail!("it is given")).unwrap() {
            Verdict::Runs { quant, .. } => Ok(quant),
            Verdict::Lacks { ram, disk, .. } => Err([ram, disk].map(|it| it.map(|it| it / GB))),
        }
    };
    assert_eq!(verdict("olmoe", 32, 100), Ok(None));
    assert_eq!(verdict("qwen3.6", 32, 100), Ok(Some(Quant::Int4)));
    assert_eq!(verdict("qwen3.6", 32, 75), Ok(None));
    assert_eq!(verdict("qwen3.6", 32, 50), Err([None, Some(69)]));
    assert_eq!(verdict("kimi-k3", 64, 2000), Ok(Some(Quant::Int4)));
    assert_eq!(verdict("kimi-k3", 16, 2000), Err([Some(33), None]));
}

/// Tiny widths in the shapes' formats: logits that overflowed or died would time the wrong work.
#[test]
fn random_weights_run_in_every_format() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let config = coli_host::json::read(&fixtures.join("olmoe/config.json")).unwrap();
    let fp8 = [BlockScale::F32, BlockScale::Bf16, BlockScale::E8m0].map(Encoding::Fp8);
    let colibri = [(4, 64), (8, 0)].map(|(bits, group)| Encoding::Colibri { bits, group });
    let folder = tempfile::tempdir().unwrap();
    for encoding in [Encoding::Bf16, Encoding::Mxfp4, Encoding::Mxfp8, Encoding::Nvfp4]
        .into_iter()
        .chain(fp8)
        .chain(colibri)
    {
        let mut blueprint = Blueprint::from_config(&config).unwrap();
        blueprint.matrices.iter_mut().for_each(|plan| plan.encoding = encoding);
        blueprint.catalog.layers.iter_mut().for_each(|layer| layer.encodings = [encoding; 3]);
        write_random(&config, &blueprint, folder.path()).unwrap();

        let options = Options { threads: Some(1), ..Options::default() };
        let engine = Engine::open(Weights::open(folder.path()).unwrap(), options).unwrap();
        assert_eq!(engine.blueprint().catalog.stored_bytes(), blueprint.catalog.stored_bytes());
        let logits = engine.extend(engine.new_sequence(), &[1, 2, 3], Logits::Last).unwrap().logits;
        let power =
            logits.values().iter().map(|logit| logit * logit).sum::<f32>() / engine.vocab() as f32;
        assert!((0.2..5.0).contains(&power), "{encoding}: {power}");
    }
}

#[test]
fn a_card_takes_the_dense_weights_out_of_ram_and_speeds_up_both_phases() {
    let workload = workload("qwen3.6", Some(Quant::Int4));
    let with_card =
        |setup: &mut Setup| setup.coordinator.card = Some(Card::described(12 * GB, Some(500e9)));
    let (alone, beside) =
        (plan(&workload, 64 * GB, &[]), plan_with(&workload, 64 * GB, &[], with_card));
    let OnCard { layers, head, dense, experts, .. } = beside.gpu.unwrap();
    assert!(
        alone.gpu.is_none()
            && (layers, head) == (40, true)
            && (8 * GB..12 * GB).contains(&(dense + experts))
    );
    assert!(beside.ram.resident + 7 * GB < alone.ram.resident);
    let (alone, beside) = (alone.forecast.unwrap(), beside.forecast.unwrap());
    assert!(beside.decode_tok_s.expected > 1.5 * alone.decode_tok_s.expected);
    assert!(beside.prefill_tok_s.expected > 1.5 * alone.prefill_tok_s.expected);
}
