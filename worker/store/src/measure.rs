//! What this machine can do at best, and how near the expert kernels come to it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_checkpoint::expert::{ExpertLayer, ExpertNames};
use coli_host::Buffer;
use coli_kernels::format::{BlockScale, Element, Encoding, Format, Ggml, PANEL, Planar};
use coli_kernels::simd::{Kernel, Lanes, Tile};
use coli_kernels::{Activation, Activations, Load, Rows, ThreadPool};
use serde::Serialize;

use crate::{ExpertOutputs, Job, compute};

const REPEATS: usize = 7;
/// Kernels take the same time on any numbers but the subnormal, which these bytes avoid.
const ORDINARY: u8 = 0x3c;
const ORDINARY_EXPONENT: u8 = 0x78;

/// Far more than any CPU's cache, where the machine can spare it.
fn working_set() -> usize {
    // A server has up to 12 MB of cache for each core.
    let most = (coli_host::default_threads() as u64 * (48 << 20)).max(512 << 20);
    (coli_host::available_memory() / 4).clamp(64 << 20, most) as usize
}

fn filled(bytes: usize, byte: u8) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(bytes)?;
    coli_host::place(&mut buffer);
    buffer.fill(byte);
    Ok(buffer)
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The median of each figure. They are taken in turn, so that a noisy spell hits all alike.
fn medians<const N: usize>(mut measure: impl FnMut() -> [f64; N]) -> [f64; N] {
    let mut runs: Vec<_> = (0..REPEATS).map(|_| measure()).collect();
    std::array::from_fn(|figure| {
        runs.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        runs[REPEATS / 2][figure]
    })
}

/// Bytes a second, with each thread reading four streams and doing next to nothing with them.
fn read_speed(thread_pool: &ThreadPool, bytes: &[u8]) -> f64 {
    const STREAM_BYTES: usize = 1 << 18;
    const DEPTH: usize = STREAM_BYTES / (PANEL * 4);
    let read = |bytes| {
        let lanes = Lanes {
            element: Element::F32,
            bytes,
            depth: DEPTH,
            groups: 4,
            depth_stride: PANEL * 4,
            group_stride: STREAM_BYTES,
            prefetch: 1024,
        };
        Kernel::selected().accumulate(
            &lanes,
            &[&[0.0; DEPTH]],
            0,
            &mut Tile::new(black_box(&mut [0.0; 4 * PANEL]), 4 * PANEL),
        );
    };
    let node = |bytes: &[u8]| {
        coli_host::node_of(bytes[bytes.len() / 2..].as_ptr().addr(), thread_pool.nodes())
    };
    let (mut tasks, mut counts) =
        (Vec::from_iter(bytes.chunks_exact(4 * STREAM_BYTES)), vec![0; thread_pool.nodes()]);
    tasks.sort_by_key(|bytes| node(bytes));
    tasks.iter().for_each(|bytes| counts[node(bytes)] += 1);
    let total = tasks.len() * 4 * STREAM_BYTES;
    let load = Load::of([(total, 1)]);
    total as f64 / seconds(|| thread_pool.run_matmul(load, &counts, |task| read(tasks[task])))
}

/// Bytes a second that the thread pool reads from RAM.
pub fn memory_bandwidth(thread_pool: &ThreadPool) -> Result<f64> {
    memory_bandwidth_within(thread_pool, u64::MAX)
}

/// As [`memory_bandwidth`], with about half of a RAM ceiling at most.
pub fn memory_bandwidth_within(thread_pool: &ThreadPool, ceiling: u64) -> Result<f64> {
    let buffer = filled((working_set() as u64).min(ceiling / 2).max(1 << 20) as usize, ORDINARY)?;
    Ok(medians(|| [read_speed(thread_pool, &buffer)])[0])
}

/// f32 multiply-adds a second, on operands in the first cache.
pub fn multiply_adds(thread_pool: &ThreadPool) -> Result<f64> {
    const DEPTH: usize = 256;
    const TOKENS: usize = 12;
    const ROUNDS: usize = 2000;
    let (weights, input) = (filled(DEPTH * PANEL * 4, ORDINARY)?, [1.0; DEPTH]);
    let lanes = Lanes {
        element: Element::F32,
        bytes: &weights,
        depth: DEPTH,
        groups: 1,
        depth_stride: PANEL * 4,
        group_stride: 0,
        prefetch: 0,
    };
    let spin = |_| {
        let mut sums = [0.0; TOKENS * PANEL];
        for _ in 0..ROUNDS {
            Kernel::selected().accumulate(
                &lanes,
                &[&input[..]; TOKENS],
                0,
                &mut Tile::new(black_box(&mut sums), PANEL),
            );
        }
    };
    let tasks = 4 * thread_pool.threads();
    Ok((tasks * ROUNDS * TOKENS * DEPTH * PANEL) as f64
        / medians(|| [seconds(|| thread_pool.run(tasks, spin))])[0])
}

/// Bytes of `layer`'s records that the thread pool multiplies with one row each second.
pub fn compute_rate(thread_pool: &ThreadPool, layer: &ExpertLayer) -> Result<f64> {
    // The best of several runs is taken, since a busy moment must not decide a share.
    const RUNS: usize = 12;
    const ENOUGH: Duration = Duration::from_millis(200);
    let record = Buffer::zeroed(layer.resident_bytes())?;
    let input =
        Activations::new(thread_pool, &Rows::zeros(1, layer.width), layer.input_form(false));
    let job = |first_output| Job { expert: layer.view(&record), rows: &[0], first_output };
    let jobs = [job(0), job(1)];
    let mut outputs = ExpertOutputs::zeros(input.form(), jobs.len(), layer.width);
    let (start, mut best) = (Instant::now(), Duration::MAX);
    for _ in (0..RUNS).take_while(|&run| run < 2 || start.elapsed() < ENOUGH) {
        let run = Instant::now();
        compute(thread_pool, &input, &jobs, &mut outputs);
        best = best.min(run.elapsed());
    }
    Ok((jobs.len() * record.len()) as f64 / best.as_secs_f64().max(1e-7))
}

#[derive(Serialize)]
pub struct ExpertSpeed {
    pub format: String,
    /// Weights read with one row to an expert, as in decode.
    pub bytes_s: f64,
    /// That, over the memory bandwidth as measured in alternation with it.
    pub bandwidth_share: f64,
    /// The time of four rows over that of one.
    pub four_rows_cost: f64,
    /// With 96 rows to an expert, as in prefill.
    pub multiply_adds_s: f64,
}

pub fn expert_formats() -> [Encoding; 12] {
    let colibri = |group| Encoding::Colibri { bits: 4, group };
    let gguf = |planar| Encoding::Ggml(Ggml::Planar(planar));
    let (int4, int8) = (Encoding::Packed(Format::INT4), Encoding::Packed(Format::INT8));
    [
        int4,
        colibri(64),
        colibri(0),
        Encoding::Mxfp4,
        Encoding::Nvfp4,
        int8,
        Encoding::Fp8(BlockScale::F32),
        Encoding::Bf16,
        gguf(Planar::Q4K),
        gguf(Planar::Iq4Xs),
        gguf(Planar::Q2K),
        gguf(Planar::Iq2Xs),
    ]
}

/// Times synthetic experts of 6144 × 2048.
pub fn experts(thread_pool: &ThreadPool, encoding: Encoding) -> Result<ExpertSpeed> {
    let (width, inner, names) = (6144, 2048, ExpertNames::Records { tensor: String::new() });
    let layer = ExpertLayer {
        layer: 0,
        count: 1,
        width,
        inner,
        activation: Activation::Silu,
        names,
        encodings: [encoding; 3],
        biases: None,
    };
    let size = layer.resident_bytes();
    let byte = if encoding == Encoding::Mxfp4 { ORDINARY_EXPONENT } else { ORDINARY };
    let records = filled(working_set().div_ceil(size) * size, byte)?;
    let time = |rows: usize, experts: usize| {
        let input = Rows::from_values(
            width,
            (0..rows * width).map(|index| (index % 7) as f32 * 1e-4).collect(),
        );
        let (input, all_rows) = (
            Activations::new(thread_pool, &input, layer.input_form(false)),
            Vec::from_iter(0..rows as u32),
        );
        let job = |(index, record)| Job {
            expert: layer.view(record),
            rows: &all_rows,
            first_output: index * rows,
        };
        let jobs: Vec<_> = records.chunks(size).take(experts).enumerate().map(job).collect();
        let mut outputs = ExpertOutputs::zeros(input.form(), jobs.len() * rows, width);
        seconds(|| compute(thread_pool, &input, &jobs, &mut outputs))
    };
    let [bytes_s, bandwidth_share, four_rows_cost, multiply_adds_s] = medians(|| {
        let (bandwidth, one_row) = (read_speed(thread_pool, &records), time(1, usize::MAX));
        let bytes_s = records.len() as f64 / one_row;
        let prefill = (96 * 3 * width * inner) as f64 / time(96, 1);
        [bytes_s, bytes_s / bandwidth, time(4, usize::MAX) / one_row, prefill]
    });
    let format = match encoding {
        Encoding::Colibri { .. } => format!("{encoding} (colibri)"),
        _ => encoding.to_string(),
    };
    Ok(ExpertSpeed { format, bytes_s, bandwidth_share, four_rows_cost, multiply_adds_s })
}
