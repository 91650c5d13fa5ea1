//! What a machine tells placement about itself.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use coli_checkpoint::expert::{Catalog, ExpertLayer};
use coli_store::{ReadTest, RecordFolder};
use xxhash_rust::xxh3::xxh3_64;

const PROBE_TIME: Duration = Duration::from_millis(100);
/// Assumed of a drive that cannot be timed, in bytes a second.
const UNTIMED_RATE: f64 = 1e9;
const MOST_RECORDS_TIMED: usize = 64;
const PROBE_BYTES: usize = 16 << 20;
const LEAST_READ_BYTES: usize = 256 << 10;

/// The read speed of the disk that `files` are on, in reads of one expert.
pub(super) fn disk_rate(files: &[PathBuf], layer: &ExpertLayer) -> Result<f64> {
    let read_bytes = layer.resident_bytes().clamp(LEAST_READ_BYTES, PROBE_BYTES / 4);
    let test = ReadTest { read_bytes, threads: 4, direct: true, duration: PROBE_TIME };
    test.run(files).or_else(|_| ReadTest { direct: false, ..test }.run(files))
}

/// As [`disk_rate`], for the store folder. A drive that is too full for a probe is timed on the
/// records that it has, since the worker can still serve those.
pub(super) fn store_rate(folder: &Path, catalog: &Catalog) -> f64 {
    let of_records = |_| {
        let records = RecordFolder::of_all_models(folder)?.into_iter().take(MOST_RECORDS_TIMED);
        disk_rate(&records.map(|record| record.path).collect::<Vec<_>>(), &catalog.layers[0])
    };
    probe(folder, catalog).or_else(of_records).unwrap_or(UNTIMED_RATE)
}

fn probe(folder: &Path, catalog: &Catalog) -> Result<f64> {
    let probe = folder.join("probe");
    let len = (catalog.resident_bytes() as usize).clamp(LEAST_READ_BYTES, PROBE_BYTES);
    // The probe is noise, since some file systems compress.
    let noise: Vec<u64> = (0..len as u64 / 8).map(|at| xxh3_64(&at.to_le_bytes())).collect();
    coli_host::write_atomic(&probe, bytemuck::cast_slice(&noise))?;
    let rate = disk_rate(std::slice::from_ref(&probe), &catalog.layers[0]);
    std::fs::remove_file(&probe)?;
    rate
}
