//! Computing the bytes of a job, in bounded memory.

use anyhow::{Context, Result};
use coli_checkpoint::expert::{ExpertLayer, Location};
use coli_checkpoint::{Checkpoint, Stored};
use coli_kernels::format::{Encoding, Format, PANEL};
use xxhash_rust::xxh3::Xxh3;

use crate::layout::{Job, Work};

/// The most output that is in memory at once, but for a single larger record.
const WAVE_BYTES: u64 = 256 << 20;
/// A large tensor is written in pieces of about this size.
const PIECE_BYTES: usize = 16 << 20;

/// Splits the jobs into groups that may be in memory together.
pub(crate) fn waves<'a, 'j>(jobs: &'a [&'a Job<'j>]) -> impl Iterator<Item = &'a [&'a Job<'j>]> {
    let mut held = 0;
    jobs.chunk_by(move |job, _| {
        held = if held >= WAVE_BYTES { 0 } else { held + job.writes.len };
        held > 0
    })
}

/// Gives `write` each piece of the job's output with its offset, and returns the checksum of them
/// all. `advance` is told of source bytes as they are done.
pub(crate) fn run(
    job: &Job,
    source: &Checkpoint,
    write: impl Fn(u64, &[u8]) -> Result<()>,
    advance: impl Fn(u64),
) -> Result<u64> {
    let (mut hash, mut written) = (Xxh3::new(), 0);
    let share = |bytes: u64| {
        (u128::from(job.bytes_read()) * u128::from(bytes) / u128::from(job.writes.len.max(1)))
            as u64
    };
    let mut emit = |bytes: &[u8]| -> Result<()> {
        write(written, bytes)?;
        hash.update(bytes);
        let before = share(written);
        written += bytes.len() as u64;
        advance(share(written) - before);
        Ok(())
    };
    match job.work {
        Work::Copy => {
            let (extent, len) = (job.reads[0], job.reads[0].len as usize);
            for start in (0..len).step_by(PIECE_BYTES) {
                emit(&source.read(extent.part(start, PIECE_BYTES.min(len - start)))?)?;
            }
        }
        Work::Matrix { stored, format } => {
            for piece in pieces(stored, format) {
                let mut panels = vec![0; format.matrix_bytes(piece.rows, piece.cols)];
                piece.load(source, format, &mut panels)?;
                emit(&panels)?;
            }
        }
        Work::Expert { from, to, expert } => {
            let record = record(source, from, to, expert);
            emit(&record.with_context(|| {
                format!("cannot convert expert {expert} of layer {}", to.layer)
            })?)?;
        }
    }
    Ok(hash.digest())
}

fn pieces(stored: &Stored, format: Format) -> Vec<Stored> {
    // A container's matrix has one checksum, which only a whole read can verify.
    if let Encoding::Packed(_) = stored.encoding {
        return vec![stored.clone()];
    }
    let rows = PIECE_BYTES.div_ceil(format.panel_bytes(stored.cols)) * PANEL;
    let piece = |first| stored.select(first, 1, rows.min(stored.rows - first));
    (0..stored.rows).step_by(rows).map(piece).collect()
}

fn record(
    source: &Checkpoint,
    from: &ExpertLayer,
    to: &ExpertLayer,
    expert: u32,
) -> Result<Vec<u8>> {
    let Location { matrices, biases, .. } = from.locate(source, expert)?;
    let bias_ranges = to.bias_ranges().into_iter().flatten();
    let mut record = vec![0; to.resident_bytes()];
    let targets = to.formats().into_iter().zip(to.record_ranges());
    if matrices.is_empty() {
        let bytes = from.read(source, expert)?;
        let old = from.view(&bytes);
        for (matrix, (format, range)) in [old.gate, old.up, old.down].iter().zip(targets) {
            matrix.convert_into(format, &mut record[range]);
        }
        for (bias, range) in old.biases.iter().flatten().zip(bias_ranges) {
            record[range].copy_from_slice(bias.as_flattened());
        }
    } else {
        for (stored, (format, range)) in matrices.iter().zip(targets) {
            stored.load(source, format, &mut record[range])?;
        }
        for (bias, range) in biases.iter().zip(bias_ranges) {
            bias.widen(&source.read(bias.extent)?, &mut record[range]);
        }
    }
    Ok(record)
}
