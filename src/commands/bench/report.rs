//! `coli bench report`
//!
//! The result is meant to be made public, so it names no path, host or model folder.

use anyhow::Result;
use coli_engine::Engine;
use coli_host::Topology;
use coli_kernels::simd::Kernel;
use coli_kernels::{ThreadPool, TunedThreads};
use coli_plan::Workload;
use coli_store::measure;
use indicatif::DecimalBytes;

use super::feeder::{self, Feeder, WARM_UP_TOKENS, timed};
use crate::commands::plan::ShapeArgs;
use crate::gpu_options;
use crate::options::EngineArgs;
use crate::output::{self, Report};

#[derive(clap::Args)]
pub struct Args {
    /// Tokens to prefill at each thread count; 0 leaves prefill out
    #[arg(long, default_value_t = 256, value_name = "N")]
    prompt_tokens: usize,
    /// Tokens to decode at each thread count; 0 leaves decode out
    #[arg(long, default_value_t = 64, value_name = "N")]
    ngen: usize,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    shape: ShapeArgs,
}

/// The thread counts to time, the highest first.
fn sweep(threads: usize) -> Vec<usize> {
    let mut counts = [8, 6, 4, 2, 1].map(|eighths| (threads * eighths / 8).max(1)).to_vec();
    counts.dedup();
    counts
}

pub fn run(mut args: Args) -> Result<()> {
    let (kernel, resources) = (Kernel::from_env()?, &args.engine.resources);
    let threads = resources.threads().unwrap_or_else(coli_host::default_threads);
    let counts = sweep(threads.min(coli_host::allowed_cpus()));
    // The memory is timed first, while the model does not yet fill it.
    let (pool, ceiling) = (ThreadPool::new(counts[0]), resources.ram_bytes().unwrap_or(u64::MAX));
    let bandwidth = |&count: &usize| {
        pool.fix_threads(count);
        measure::memory_bandwidth_within(&pool, ceiling)
    };
    let bandwidths = counts.iter().map(bandwidth).collect::<Result<Vec<_>>>()?;
    drop(pool);

    let (engine, shape) = feeder::load(&mut args.engine, args.shape.sample()?)?;
    engine.check_tokens(&[0], args.prompt_tokens.max(args.ngen))?;
    let warm_up = WARM_UP_TOKENS.min(engine.context());
    let tokens = warm_up + (counts.len() + 1) * (args.prompt_tokens + args.ngen);
    let mut feeder = Feeder::new(&engine, tokens);
    feeder.decode(vec![engine.new_sequence()], warm_up)?;
    let bytes = Workload::of_running(engine.blueprint()).bytes_per_token();
    let best_bandwidth = bandwidths.iter().copied().fold(0.0, f64::max);
    let mut time = |bandwidth: f64| -> Result<String> {
        let (before, Args { prompt_tokens, ngen, .. }) = (engine.stats(), &args);
        let prefill =
            timed(*prompt_tokens, || feeder.prefill(engine.new_sequence(), *prompt_tokens))?;
        let decode = timed(*ngen, || feeder.decode(vec![engine.new_sequence()], *ngen))?;
        let report = Report::new(prefill, decode, engine.stats().since(&before));
        Ok(cells(&report, bandwidth, bytes))
    };

    let tuned_cells = time(best_bandwidth)?;
    let TunedThreads { prefill, decode } = engine.thread_pool().tuned_threads();
    let mut rows =
        vec![format!("| Tuned: {prefill} in prefill, {decode} in decode | {tuned_cells} |")];
    for (&count, &bandwidth) in counts.iter().zip(&bandwidths) {
        engine.thread_pool().fix_threads(count);
        rows.push(format!("| {count} | {} |", time(bandwidth)?));
    }
    drop(feeder);

    let kernels: Vec<_> = Kernel::supported().iter().map(|kernel| kernel.name()).collect();
    let facts = [
        format!("Machine: {}", coli_host::describe_machine()),
        format!("Cores: {}; {} hardware threads", Topology::current(), coli_host::allowed_cpus()),
        format!("RAM: {}", DecimalBytes(coli_host::total_memory())),
        format!("Kernels: {}, of {}", kernel.name(), kernels.join(", ")),
        format!("Devices: {}", devices(&engine)),
        format!("Model: {}; a token reads {}", model(&engine, shape), DecimalBytes(bytes)),
        format!("Run: {} random tokens of prefill and {} of decode", args.prompt_tokens, args.ngen),
    ];
    output::line(format_args!(
        "### coli {}\n\n- {}\n\n\
         | Threads | Memory, GB/s | Prefill, tok/s | Decode, tok/s | Decode's share of memory bandwidth | Expert cache hits |\n\
         |---|--:|--:|--:|--:|--:|\n{}",
        env!("CARGO_PKG_VERSION"),
        facts.join("\n- "),
        rows.join("\n")
    ))
}

fn devices(engine: &Engine) -> String {
    let experts = engine.blueprint().running_catalog().resident_bytes();
    engine.gpu().map_or("CPU".into(), |gpu| format!("CPU; {}", gpu_options::summary(gpu, experts)))
}

fn model(engine: &Engine, shape: Option<String>) -> String {
    let blueprint = engine.blueprint();
    let name =
        shape.map_or_else(|| blueprint.family.to_string(), |shape| format!("{shape} (synthetic)"));
    let experts = blueprint
        .catalog
        .layer(blueprint.dimensions.layers as u32 - 1)
        .map(|layer| format!(", experts in {}", layer.encodings[0]));
    let stats = engine.stats();
    let lossy = output::lossy_warning(stats.routes.share_changed(), stats.lossy_past);
    format!(
        "{name}, {} layers{}{}{}",
        engine.layers(),
        experts.unwrap_or_default(),
        if blueprint.exact { ", exact" } else { "" },
        lossy.map(|warning| format!(", {warning}")).unwrap_or_default()
    )
}

fn cells(report: &Report, bandwidth: f64, bytes_per_token: u64) -> String {
    let speed = |speed: Option<f64>| speed.map_or_else(String::new, |speed| format!("{speed:.2}"));
    let percent = |share: Option<f64>| {
        share.map_or_else(String::new, |share| format!("{:.0}%", 100.0 * share))
    };
    // What workers compute is not read from this machine's memory.
    let local_speed =
        report.decode_tok_s.filter(|_| report.remote_share.is_none_or(|share| share == 0.0));
    [
        format!("{:.1}", bandwidth / 1e9),
        speed(report.prefill_tok_s),
        speed(report.decode_tok_s),
        percent(local_speed.map(|speed| speed * bytes_per_token as f64 / bandwidth)),
        percent(report.hit_rate),
    ]
    .join(" | ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_sweep_goes_down_to_an_eighth_and_repeats_no_count() {
        assert_eq!(
            [128, 6, 1].map(super::sweep),
            [&[128, 96, 64, 32, 16][..], &[6, 4, 3, 1], &[1]]
        );
    }
}
