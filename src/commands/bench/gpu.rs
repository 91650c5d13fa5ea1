//! `coli bench gpu`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coli_device::gpu::Report;
use indicatif::DecimalBytes;

use crate::gpu_options::GpuArgs;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpu: GpuArgs,
    /// Where the results are kept for --gpu auto [default: the user's cache folder]
    #[arg(long, env = "COLI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn rows(report: &Report) -> Vec<[String; 2]> {
    let (Report { device, self_test, .. }, speed) =
        (report, |bytes: f64| format!("{}/s", DecimalBytes(bytes as u64)));
    let memory =
        format!("{} free of {}", DecimalBytes(device.free_bytes), DecimalBytes(device.total_bytes));
    let verdict = match (&self_test.fault, self_test.variant) {
        (Some(fault), _) => format!("FAILED: {fault}"),
        (None, Some(variant)) if variant.unfused => "passed, with fma emulated".into(),
        (None, _) => "passed".into(),
    };
    let mut rows =
        vec![["device".into(), format!("{device}, {memory}")], ["self-test".into(), verdict]];
    rows.extend(report.read_bytes_per_s.map(|read| ["plain reads".into(), speed(read)]));
    let prefill =
        |multiply_adds: f64| format!("prefill {:.1} G multiply-adds/s", multiply_adds / 1e9);
    rows.extend(report.formats.iter().map(|own| {
        let (decode, share) = (speed(own.speeds.decode_bytes_per_s), own.bandwidth_share * 100.0);
        [
            own.format.clone(),
            format!(
                "decode {decode} ({share:.0}% of plain reads), {}",
                prefill(own.speeds.prefill_multiply_adds_per_s)
            ),
        ]
    }));
    if let Some(rates) = &report.rates {
        let cpu = format!(
            "decode {}, {}",
            speed(rates.cpu.decode_bytes_per_s),
            prefill(rates.cpu.prefill_multiply_adds_per_s)
        );
        rows.extend([
            ["the CPU, int4".into(), cpu],
            ["uploads".into(), speed(rates.upload_bytes_per_s)],
            ["a dispatch".into(), format!("{:.1} µs", rates.dispatch_s * 1e6)],
            ["a round trip".into(), format!("{:.0} µs", rates.round_trip_s * 1e6)],
        ]);
    }
    rows
}

pub fn run(args: Args) -> Result<()> {
    let report =
        args.gpu.settings(args.state_dir.unwrap_or_else(coli_host::default_state_dir)).report()?;
    if args.json {
        output::json(&report)?
    } else {
        output::line(output::table(rows(&report)))?
    }
    ensure!(
        report.self_test.passed,
        "the GPU failed its self-test, so coli does not use it; update its driver"
    );
    Ok(())
}
