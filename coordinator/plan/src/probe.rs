//! Timing this machine's memory, kernels and disk, in about a second.

use std::cell::Cell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coli_host::Buffer;
use coli_kernels::format::Format;
use coli_kernels::{Activations, Matrix, Rows, ThreadPool};
use coli_store::ReadTest;
use rand::{RngCore, SeedableRng};

use super::workload::{Load, Workload};

/// This is larger than the caches of nearly any processor.
const PROBE_BYTES: u64 = 384 << 20;
/// As a scale or a weight, in every format, this byte is an ordinary number.
const FILLER: u8 = 0x3c;
const COLS: usize = 2048;
const BATCH_TOKENS: usize = 48;
const BATCH_ROWS_PER_THREAD: usize = 1024;
const DISK_READ_BYTES: usize = 4 << 20;

/// Attention multiplies f32 by the KV cache, as a matmul does by weights of this format.
const ATTENTION_FORMAT: Format = Format::F16;

/// How long the machine is timed for.
#[derive(Clone, Copy)]
pub struct Effort {
    passes: usize,
    disk_bytes: usize,
    disk_time: Duration,
}

impl Effort {
    pub const FULL: Self =
        Self { passes: 5, disk_bytes: 256 << 20, disk_time: Duration::from_millis(500) };
    /// For a list of many models, which has many formats to time and shows rough figures.
    pub const QUICK: Self =
        Self { passes: 3, disk_bytes: 64 << 20, disk_time: Duration::from_millis(150) };
}

/// How fast the kernels run, by format.
#[derive(Clone, Debug)]
pub struct Rates {
    pub(super) threads: usize,
    /// Attention's comes first.
    formats: Vec<Rate>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rate {
    pub format: Format,
    /// How many bytes of weights it multiplies in a second, for one token.
    pub bytes: f64,
    /// How many multiplications it does in a second, for many tokens.
    pub products: f64,
}

impl Rates {
    /// Runs the engine's own kernels, in each format that the models have.
    pub fn measure<'a>(
        workloads: impl IntoIterator<Item = &'a Workload>,
        threads: usize,
        effort: Effort,
    ) -> Result<Self> {
        let thread_pool = ThreadPool::new(threads);
        let mut weights = Buffer::zeroed(
            PROBE_BYTES.min(coli_host::available_memory() / 4).max(8 << 20) as usize,
        )?;
        thread_pool.for_each(weights.chunks_mut(2 << 20), |piece| piece.fill(FILLER));
        let rate = |format: Format| {
            let rows = weights.len() / format.panel_bytes(COLS) * coli_kernels::format::PANEL;
            let bytes = format.matrix_bytes(rows, COLS);
            let matrix = Matrix::new(format, rows, COLS, &weights[..bytes]);
            let part = matrix.slice(0, rows.min(BATCH_ROWS_PER_THREAD * threads));
            Rate {
                format,
                bytes: bytes as f64 / seconds(&thread_pool, matrix, 1, effort),
                products: (part.rows() * COLS * BATCH_TOKENS) as f64
                    / seconds(&thread_pool, part, BATCH_TOKENS, effort),
            }
        };
        Ok(Self::new(workloads, threads, rate))
    }

    pub(super) fn new<'a>(
        workloads: impl IntoIterator<Item = &'a Workload>,
        threads: usize,
        rate: impl Fn(Format) -> Rate,
    ) -> Self {
        let mut formats = vec![rate(ATTENTION_FORMAT)];
        for format in workloads.into_iter().flat_map(Workload::formats) {
            if formats.iter().all(|known| known.format != format) {
                formats.push(rate(format));
            }
        }
        Self { threads, formats }
    }

    /// Multiply-adds a second.
    pub(super) fn attention_products(&self) -> f64 {
        self.formats[0].products
    }

    /// Bytes a second of the fastest format, which is what the memory delivers.
    pub fn memory_speed(&self) -> f64 {
        self.formats.iter().map(|rate| rate.bytes).fold(0.0, f64::max)
    }

    /// Seconds for one token, and for each token of a batch.
    pub(super) fn seconds(&self, loads: impl IntoIterator<Item = Load>) -> (f64, f64) {
        loads.into_iter().fold((0.0, 0.0), |(single, batched), load| {
            let rate = self.formats.iter().find(|rate| rate.format == load.format);
            let rate = rate.expect("every format of the workload was measured");
            (single + load.bytes / rate.bytes, batched + load.weights / rate.products)
        })
    }
}

/// The median time of one matmul.
fn seconds(thread_pool: &ThreadPool, matrix: Matrix, tokens: usize, effort: Effort) -> f64 {
    let input = Rows::from_values(COLS, vec![0.5; COLS * tokens]);
    let input = Activations::new(thread_pool, &input, matrix.format().input_form(false));
    let time = |_| {
        let start = Instant::now();
        Matrix::matmul_all(thread_pool, &[(matrix, &input)]);
        start.elapsed()
    };
    let mut times: Vec<_> = (0..effort.passes).map(time).collect();
    times.sort();
    times[effort.passes / 2].as_secs_f64().max(1e-9)
}

/// Times the disk when its speed is first asked for.
pub struct DiskProbe {
    files: Vec<PathBuf>,
    folder: PathBuf,
    effort: Effort,
    known: Cell<Option<f64>>,
}

impl DiskProbe {
    /// It reads a model's own `files`, or else a file that it writes in `folder`.
    pub fn new(files: Vec<PathBuf>, folder: PathBuf, effort: Effort) -> Self {
        Self { files, folder, effort, known: Cell::new(None) }
    }

    /// Bytes a second.
    pub fn speed(&self) -> Result<f64> {
        let measure = || disk_speed(&self.files, &self.folder, self.effort);
        self.known.get().map_or_else(measure, Ok).inspect(|&speed| self.known.set(Some(speed)))
    }
}

fn disk_speed(files: &[PathBuf], folder: &Path, effort: Effort) -> Result<f64> {
    let is_large = |path: &&PathBuf| {
        path.metadata().is_ok_and(|file| file.len() >= 4 * DISK_READ_BYTES as u64)
    };
    let mut files: Vec<_> = files.iter().filter(is_large).cloned().collect();
    let scratch = files
        .is_empty()
        .then(|| scratch_file(folder, effort.disk_bytes))
        .transpose()
        .with_context(|| {
            format!(
                "cannot write a file in {} to time its disk; set COLI_STATE_DIR to a folder that \
                 you can write, or give the speed to `coli plan` as --disk-limit",
                folder.display()
            )
        })?;
    files.extend(scratch.as_ref().map(|file| file.path().to_owned()));
    let test = |direct| ReadTest {
        read_bytes: DISK_READ_BYTES,
        threads: 4,
        direct,
        duration: effort.disk_time,
    };
    test(true).run(&files).or_else(|_| test(false).run(&files))
}

fn scratch_file(folder: &Path, bytes: usize) -> std::io::Result<tempfile::NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    // Random, so that a file system that compresses has to store it.
    let mut block = vec![0; 1 << 20];
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut block);
    for _ in 0..bytes / block.len() {
        file.write_all(&block)?;
    }
    coli_host::sync(file.as_file())?;
    Ok(file)
}
