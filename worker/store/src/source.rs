//! Where experts' bytes come from, and how one thread reads them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use anyhow::{Result, anyhow};
use coli_checkpoint::expert::ExpertId;
use coli_host::{Buffer, DIRECT_ALIGN};

/// A prefetch is read in pieces of this size, so that a wrong one soon frees the drive.
pub(super) const PREFETCH_PIECE: usize = 2 << 20;

/// One copy of some or all experts, on one drive.
pub trait Source: Send + Sync {
    /// Names the copy in messages.
    fn folder(&self) -> &Path;

    fn holds(&self, id: ExpertId) -> bool;

    /// Fills `record`, which is page-aligned and of the layer's resident size, and checks it.
    fn read(&self, id: ExpertId, record: &mut [u8], reader: &mut Reader) -> Result<()>;
}

/// Whether a read in progress is needed, only predicted, or no longer wanted.
#[derive(Clone, Default)]
pub(super) struct Interest(Arc<AtomicU8>);

impl Interest {
    pub const NEEDED: u8 = 0;
    pub const PREDICTED: u8 = 1;
    pub const DROPPED: u8 = 2;

    pub fn set(&self, interest: u8) {
        self.0.store(interest, Relaxed);
    }

    fn get(&self) -> u8 {
        self.0.load(Relaxed)
    }
}

/// One thread's staging buffer, and the state of its current read.
#[derive(Default)]
pub struct Reader {
    /// Go through the page cache even where direct I/O works.
    pub(super) buffered: bool,
    pub(super) interest: Interest,
    /// Bytes read since the store last took the count.
    pub(super) bytes_read: u64,
    /// Whether the last read failed only because it was no longer wanted.
    pub(super) gave_up: bool,
    staging: Option<Buffer>,
}

/// Remembers that a file refused direct I/O, as on tmpfs, FUSE and some network mounts.
#[derive(Default)]
pub(super) struct RefusesDirect(AtomicBool);

impl Reader {
    /// Lends `task` page-aligned room that is kept from one read to the next.
    pub(super) fn with_staging(
        &mut self,
        len: usize,
        task: impl FnOnce(&mut Self, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let kept = self.staging.take().filter(|staging| staging.len() >= len);
        let mut staging = kept.map_or_else(|| Buffer::zeroed(len), Ok)?;
        let result = task(self, &mut staging[..len]);
        self.staging = Some(staging);
        result
    }

    /// Reads at least `needed` bytes at `offset` into `window`; both are aligned for direct I/O.
    /// A file's first read is its probe: it is direct, and if only that fails, no other is.
    /// Returns the file as it was opened for this read.
    pub(super) fn read(
        &mut self,
        path: &Path,
        refuses: &RefusesDirect,
        offset: u64,
        window: &mut [u8],
        needed: usize,
    ) -> io::Result<File> {
        let direct = !self.buffered && !refuses.0.load(Relaxed);
        let mut read = |file: File| self.read_pieces(&file, offset, window, needed).map(|()| file);
        if direct && let Ok(file) = coli_host::open_direct(path).and_then(&mut read) {
            return Ok(file);
        }
        let file = coli_host::open_scattered(path).and_then(read)?;
        if direct && !refuses.0.swap(true, Relaxed) {
            tracing::debug!("{} refuses direct I/O; using the page cache", path.display());
        }
        Ok(file)
    }

    fn read_pieces(
        &mut self,
        file: &File,
        offset: u64,
        window: &mut [u8],
        needed: usize,
    ) -> io::Result<()> {
        debug_assert!(offset.is_multiple_of(DIRECT_ALIGN as u64));
        let mut done = 0;
        while done < needed {
            self.gave_up |= self.interest.get() == Interest::DROPPED;
            let end = match self.interest.get() {
                _ if self.gave_up => return Err(io::Error::other("it is no longer wanted")),
                Interest::PREDICTED => window.len().min(done + PREFETCH_PIECE),
                _ => window.len(),
            };
            let wanted = needed.min(end) - done;
            coli_host::read_at_least(file, &mut window[done..end], offset + done as u64, wanted)?;
            self.bytes_read += wanted as u64;
            done = end;
        }
        Ok(())
    }
}

pub(super) fn read_error(path: &Path, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => anyhow!("{} is truncated", path.display()),
        _ => anyhow!("cannot read {}: {error}", path.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (tempfile::NamedTempFile, Vec<u8>) {
        let bytes: Vec<u8> = (0..PREFETCH_PIECE + 9000).map(|index| (index % 251) as u8).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        (file, bytes)
    }

    #[test]
    fn a_prediction_is_read_in_pieces_up_to_the_unaligned_end_of_the_file() {
        let ((file, bytes), mut reader) = (sample(), Reader::default());
        let mut window = Buffer::zeroed(PREFETCH_PIECE + 8192).unwrap();
        let (path, refuses, needed) = (file.path(), &RefusesDirect::default(), bytes.len() - 4096);
        reader.interest.set(Interest::PREDICTED);
        reader.read(path, refuses, 4096, &mut window, needed).unwrap();
        assert!(window[..needed] == bytes[4096..] && reader.bytes_read == needed as u64);

        let error = reader.read(path, refuses, 4096, &mut window, needed + 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        reader.interest.set(Interest::DROPPED);
        assert!(reader.read(path, refuses, 4096, &mut window, needed).is_err() && reader.gave_up);
    }

    #[test]
    fn a_refused_direct_read_is_repeated_through_the_page_cache() {
        // An odd address makes the system refuse, as a file system without direct I/O does.
        let ((file, bytes), mut buffer) = (sample(), Buffer::zeroed(8192).unwrap());
        let (window, refuses) = (&mut buffer[1..4097], RefusesDirect::default());
        let direct = coli_host::open_direct(file.path());
        let refused = direct.and_then(|file| coli_host::read_exact_at(&file, window, 0)).is_err();
        Reader::default().read(file.path(), &refuses, 0, window, 4096).unwrap();
        assert!(*window == bytes[..4096]);
        assert_eq!(refuses.0.load(Relaxed), refused);
    }
}
