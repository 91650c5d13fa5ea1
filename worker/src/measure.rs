//! What this machine can do at best, and how near the expert kernels come to it.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use coli_common::expert::{Activation, ExpertLayer, ExpertNames};
use coli_common::format::{BlockScale, Element, Encoding, Format, PANEL};
use coli_common::kernels::{Kernel, Lanes, Tile};
use coli_common::{Activations, Buffer, Rows, Team, host};
use serde::Serialize;

use crate::{ExpertOutputs, Job, compute};

const REPEATS: usize = 7;
/// Kernels take the same time on any numbers but the subnormal, which these bytes avoid.
const ORDINARY: u8 = 0x3c;
const ORDINARY_EXPONENT: u8 = 0x78;

/// Far more than any CPU's cache, where the machine can spare it.
fn working_set() -> usize {
    (host::available_memory() / 4).clamp(64 << 20, 512 << 20) as usize
}

fn filled(bytes: usize, byte: u8) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(bytes)?;
    buffer.fill(byte);
    Ok(buffer)
}

/// The best of several runs, since everything else on the machine only slows one down.
fn seconds(mut work: impl FnMut()) -> f64 {
    let run = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..REPEATS).map(run).fold(f64::INFINITY, f64::min)
}

/// Bytes a second that the team reads from RAM, each thread in four streams.
pub fn memory_bandwidth(team: &Team) -> Result<f64> {
    const STREAM_BYTES: usize = 1 << 18;
    let buffer = filled(working_set().next_multiple_of(4 * STREAM_BYTES), ORDINARY)?;
    let read = |bytes| {
        let (depth, depth_stride) = (STREAM_BYTES / (PANEL * 4), PANEL * 4);
        let lanes = Lanes {
            element: Element::F32,
            bytes,
            depth,
            groups: 4,
            depth_stride,
            group_stride: STREAM_BYTES,
            prefetch: 1024,
        };
        let input = &bytemuck::cast_slice(&buffer)[..depth];
        Kernel::selected().accumulate(
            &lanes,
            &[input],
            0,
            &mut Tile::new(black_box(&mut [0.0; 4 * PANEL]), 4 * PANEL),
        );
    };
    Ok(buffer.len() as f64 / seconds(|| team.for_each(buffer.chunks(4 * STREAM_BYTES), read)))
}

/// f32 multiply-adds a second, on operands in the first cache.
pub fn multiply_adds(team: &Team) -> Result<f64> {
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
    let tasks = 4 * team.threads();
    Ok((tasks * ROUNDS * TOKENS * DEPTH * PANEL) as f64 / seconds(|| team.run(tasks, spin)))
}

#[derive(Serialize)]
pub struct ExpertSpeed {
    pub format: String,
    /// Weights read with one row to an expert, as in decode.
    pub bytes_s: f64,
    /// The time of four rows over that of one.
    pub four_rows_cost: f64,
    /// With 96 rows to an expert, as in prefill.
    pub multiply_adds_s: f64,
}

pub fn expert_formats() -> [Encoding; 8] {
    let colibri = |group| Encoding::Colibri { bits: 4, group };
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
    ]
}

/// Times synthetic experts of 6144 × 2048.
pub fn experts(team: &Team, encoding: Encoding) -> Result<ExpertSpeed> {
    let (width, inner, names) = (6144, 2048, ExpertNames::Records { tensor: String::new() });
    let layer = ExpertLayer {
        layer: 0,
        count: 1,
        width,
        inner,
        activation: Activation::Silu,
        names,
        encodings: [encoding; 3],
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
            Activations::new(team, &input, layer.input_form(false)),
            Vec::from_iter(0..rows as u32),
        );
        let job = |(index, record)| Job {
            expert: layer.view(record),
            rows: &all_rows,
            first_output: index * rows,
        };
        let jobs: Vec<_> = records.chunks(size).take(experts).enumerate().map(job).collect();
        let mut outputs = ExpertOutputs::zeros(input.form(), jobs.len() * rows, width);
        seconds(|| compute(team, &input, &jobs, &mut outputs))
    };
    let one_row = time(1, usize::MAX);
    let format = match encoding {
        Encoding::Colibri { .. } => format!("{encoding} (colibri)"),
        _ => encoding.to_string(),
    };
    Ok(ExpertSpeed {
        format,
        bytes_s: records.len() as f64 / one_row,
        four_rows_cost: time(4, usize::MAX) / one_row,
        multiply_adds_s: (96 * 3 * width * inner) as f64 / time(96, 1),
    })
}
