//! `coli bench vision`

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coli_device::Cpu;
use coli_kernels::format::Format;
use coli_kernels::simd::Kernel;
use coli_kernels::{Activations, Matrix, Rows, ThreadPool};
use coli_models::{Design, Encoding, Tower};
use serde_json::json;

use crate::output;

const PATCH: usize = 16;
const WIDTH: usize = 1152;
const INNER: usize = 4304;
/// The rows of the matmul that the tower is compared with.
const MATMUL_ROWS: usize = 512;
/// That matmul runs after so many bands, so that both meet the same load and the same clock.
const BANDS_PER_MATMUL: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The side of the square image, a multiple of 32
    #[arg(long, value_name = "PIXELS", default_value_t = 1024, value_parser = clap::value_parser!(u16).range(32..=4096))]
    side: u16,
    /// Threads for arithmetic [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn wave(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 251) as f32 / 125.0 - 1.0).collect()
}

/// Returns a function that times one BF16 matmul of the size of a block's largest.
fn matmul_timer(threads: &ThreadPool) -> impl Fn() -> Duration {
    let (format, input) = (Format::Bf16, Rows::from_values(WIDTH, wave(MATMUL_ROWS * WIDTH)));
    let input = Activations::new(threads, &input, format.input_form(false));
    let weights = vec![0x3c; format.matrix_bytes(INNER, WIDTH)];
    move || {
        let start = Instant::now();
        Matrix::matmul_all(threads, &[(Matrix::new(format, INNER, WIDTH, &weights), &input)]);
        start.elapsed()
    }
}

pub fn run(args: Args) -> Result<()> {
    let (kernel, side) = (Kernel::from_env()?.name(), usize::from(args.side));
    ensure!(side.is_multiple_of(2 * PATCH), "--side must be a multiple of {}", 2 * PATCH);
    let threads = Arc::new(ThreadPool::new(
        args.threads.map_or_else(coli_host::default_threads, usize::from),
    ));
    let config = json!({
        "depth": 27, "hidden_size": WIDTH, "intermediate_size": INNER, "num_heads": 16,
        "num_position_embeddings": 2304, "out_hidden_size": 2048, "patch_size": PATCH,
    });
    let (cpu, design) = (Cpu::new(Arc::clone(&threads), false), Design::of("qwen3_5_moe"));
    let tower = Arc::new(Tower::random(design.context("Qwen3.6 has a tower")?, &config, &cpu)?);
    let (grid, time_matmul) = (side / PATCH, matmul_timer(&threads));
    let patches = grid * grid;
    let band = Encoding::cpu_band(&tower, patches, threads.threads());
    let mut encoding = Encoding::new(Arc::clone(&tower), grid, grid, wave(6 * side * side));

    let (mut bands, mut matmuls) = (Vec::new(), Vec::new());
    loop {
        matmuls.extend(bands.len().is_multiple_of(BANDS_PER_MATMUL).then(&time_matmul));
        let start = Instant::now();
        let rows = encoding.advance(&cpu, band)?;
        bands.push(start.elapsed());
        if rows.is_some() {
            break;
        }
    }
    matmuls.sort();
    let of_matmul = (MATMUL_ROWS * INNER * WIDTH) as f64 / matmuls[matmuls.len() / 2].as_secs_f64();
    let seconds = bands.iter().sum::<Duration>().as_secs_f64();
    let longest = bands.into_iter().max().unwrap_or_default().as_secs_f64();
    let rate = tower.work(patches) as f64 / seconds;
    let budgeted = patches as u64 * tower.bytes_per_patch()
        + patches.min(band) as u64 * tower.scratch_per_patch();
    if args.json {
        return output::json(&json!({
            "kernel": kernel,
            "threads": threads.threads(),
            "patches": patches,
            "seconds": seconds,
            "longest_band_s": longest,
            "multiply_adds_s": rate,
            "matmul_multiply_adds_s": of_matmul,
            "share_of_matmul": rate / of_matmul,
            "weight_bytes": tower.weight_bytes(),
            "budgeted_bytes": budgeted,
        }));
    }
    output::line(format_args!(
        "{threads} ({kernel}): {side} × {side} pixels in {seconds:.1} s, in bands of {longest:.2} s at most\n\
         {:.0} G multiply-adds/s, {:.0}% of a BF16 matmul's {:.0}\n\
         RAM budgeted: {} MB of weights, and {} MB for the image",
        rate / 1e9,
        rate / of_matmul * 100.0,
        of_matmul / 1e9,
        tower.weight_bytes() / 1_000_000,
        budgeted / 1_000_000
    ))
}
