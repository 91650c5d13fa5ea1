//! Measures how fast a drive serves expert-sized reads.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coli_host::{Buffer, DIRECT_ALIGN};
use xxhash_rust::xxh3::xxh3_64;

/// More places than a test of some seconds can visit.
const MOST_READS: u64 = 200_000;

/// Reads at scattered places of some files, none twice, so that no cache flatters the result.
#[derive(Clone, Copy, Debug)]
pub struct ReadTest {
    pub read_bytes: usize,
    pub threads: usize,
    pub direct: bool,
    /// The test ends sooner if it has read everything.
    pub duration: Duration,
}

impl ReadTest {
    /// Bytes a second. A buffered test first drops the files from the page cache, where it can.
    pub fn run(&self, files: &[PathBuf]) -> Result<f64> {
        let len = self.read_bytes.max(1).next_multiple_of(DIRECT_ALIGN);
        let places = self.places(files, len as u64)?;
        ensure!(!places.is_empty(), "no file is as long as one read of {len} bytes");
        let buffers = (0..self.threads.max(1)).map(|_| Buffer::zeroed(len));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        buffers.iter_mut().for_each(|buffer| buffer.fill(1));

        let (next, start) = (AtomicUsize::new(0), Instant::now());
        let read = |mut buffer: Buffer| -> Result<()> {
            while let Some(&(path, offset)) = places.get(next.fetch_add(1, Relaxed)) {
                let file =
                    if self.direct { coli_host::open_direct(path) } else { File::open(path) };
                file.and_then(|file| coli_host::read_exact_at(&file, &mut buffer, offset))
                    .with_context(|| format!("cannot read {}", path.display()))?;
                if start.elapsed() >= self.duration {
                    break;
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                buffers.into_iter().map(|buffer| scope.spawn(|| read(buffer))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("reading cannot panic"))
        })?;
        let reads = next.into_inner().min(places.len());
        Ok((reads * len) as f64 / start.elapsed().as_secs_f64())
    }

    fn places<'a>(&self, files: &'a [PathBuf], len: u64) -> Result<Vec<(&'a PathBuf, u64)>> {
        let mut places = Vec::new();
        for path in files {
            let file =
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
            if !self.direct {
                coli_host::drop_cached(&file);
            }
            let count = file.metadata()?.len() / len;
            let step = (count * files.len() as u64).div_ceil(MOST_READS).max(1);
            places.extend((0..count).step_by(step as usize).map(|index| (path, index * len)));
        }
        let mut position = 0_u64;
        places.sort_by_cached_key(|_| {
            position += 1;
            xxh3_64(&position.to_le_bytes())
        });
        Ok(places)
    }
}
