//! What a machine tells placement about itself.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_host::Buffer;
use coli_kernels::{Activations, Rows, ThreadPool};
use coli_store::{ExpertOutputs, Job, ReadTest, compute};
use xxhash_rust::xxh3::xxh3_64;

/// The best of several runs is taken, since a busy moment must not decide a share.
const RUNS: usize = 12;
const ENOUGH: Duration = Duration::from_millis(200);
const PROBE_BYTES: usize = 16 << 20;
const LEAST_READ_BYTES: usize = 256 << 10;

/// Bytes of `layer`'s records that the thread pool multiplies with one row each second.
pub fn compute_rate(thread_pool: &ThreadPool, layer: &ExpertLayer) -> Result<f64> {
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

/// The read speed of the disk that `files` are on, in reads of one expert.
pub(super) fn disk_rate(files: &[PathBuf], layer: &ExpertLayer) -> Result<f64> {
    let read_bytes = layer.resident_bytes().clamp(LEAST_READ_BYTES, PROBE_BYTES / 4);
    let test = ReadTest { read_bytes, threads: 4, direct: true, duration: ENOUGH / 2 };
    test.run(files).or_else(|_| ReadTest { direct: false, ..test }.run(files))
}

/// As [`disk_rate`], for a folder that may have nothing to read yet.
pub(super) fn probe_disk(folder: &Path, catalog: &Catalog) -> Result<f64> {
    let probe = folder.join("probe");
    let len = (catalog.resident_bytes() as usize).clamp(LEAST_READ_BYTES, PROBE_BYTES);
    // Noise, since some file systems compress.
    let noise: Vec<u64> = (0..len as u64 / 8).map(|at| xxh3_64(&at.to_le_bytes())).collect();
    coli_host::write_atomic(&probe, bytemuck::cast_slice(&noise))?;
    let rate = disk_rate(std::slice::from_ref(&probe), &catalog.layers[0]);
    std::fs::remove_file(&probe)?;
    rate
}
