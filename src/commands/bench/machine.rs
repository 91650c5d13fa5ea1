//! `coli bench machine`

use anyhow::Result;
use coli_kernels::ThreadPool;
use coli_kernels::simd::Kernel;
use coli_store::measure::{self, ExpertSpeed};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Threads for arithmetic [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Measure only the memory bandwidth and the f32 peak, not the expert kernels
    #[arg(long)]
    peaks: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let kernel = Kernel::from_env()?.name();
    let thread_pool =
        ThreadPool::new(args.threads.map_or_else(coli_host::default_threads, usize::from));
    let (bandwidth, peak) =
        (measure::memory_bandwidth(&thread_pool)?, measure::multiply_adds(&thread_pool)?);
    let experts = measure::expert_formats()
        .into_iter()
        .filter(|_| !args.peaks)
        .map(|format| measure::experts(&thread_pool, format))
        .collect::<Result<Vec<_>>>()?;
    if args.json {
        return output::json(&json!({
            "kernel": kernel,
            "threads": thread_pool.threads(),
            "memory_bytes_s": bandwidth,
            "f32_multiply_adds_s": peak,
            "experts": experts,
        }));
    }
    output::line(format_args!(
        "{thread_pool} ({kernel}): memory {:.1} GB/s, f32 {:.0} G multiply-adds/s",
        bandwidth / 1e9,
        peak / 1e9
    ))?;
    if experts.is_empty() {
        return Ok(());
    }
    let heading = ["Synthetic experts", "one row", "of memory", "four rows cost", "96 rows"];
    let rows = experts.iter().map(|speed: &ExpertSpeed| {
        [
            speed.format.to_string(),
            format!("{:5.1} GB/s", speed.bytes_s / 1e9),
            format!("{:3.0}%", speed.bandwidth_share * 100.0),
            format!("{:.2}×", speed.four_rows_cost),
            format!("{:4.0} G multiply-adds/s", speed.multiply_adds_s / 1e9),
        ]
    });
    output::line(format!(
        "\n{}",
        output::table([heading.map(String::from)].into_iter().chain(rows))
    ))
}
