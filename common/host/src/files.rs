//! Positioned and direct file I/O, and the descriptor limit.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Direct reads need their address, offset and length to be multiples of this.
pub const DIRECT_ALIGN: usize = 4096;

/// The state folder that is used without `--state-dir`.
pub fn default_state_dir() -> PathBuf {
    dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("coli")
}

/// The absolute path without links, in the form that people write: where it can, it leaves out the
/// `\\?\` that Windows puts in front.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    #[cfg(unix)]
    return path.canonicalize();
    #[cfg(windows)]
    return dunce::canonicalize(path);
}

/// Raises the soft limit on open files and sockets as far as the system allows, and returns it.
/// Calling it again only returns the limit.
pub fn raise_descriptor_limit() -> Result<u64> {
    // Windows has no such limit and echoes the request, so the request is a plausible number.
    const WANTED: u64 = 1 << 20;
    rlimit::increase_nofile_limit(WANTED).context("cannot raise the limit on open files")
}

/// Fills `buffer` from `offset`. Many threads may read one file at once, but Windows serves one
/// handle's reads in turn, so reads that are meant to overlap each open the file.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    read_at_least(file, buffer, offset, buffer.len())
}

/// Reads into `buffer` until it holds `needed` bytes: an aligned direct read may ask for more
/// than is left of the file.
pub fn read_at_least(file: &File, buffer: &mut [u8], offset: u64, needed: usize) -> io::Result<()> {
    transfer(needed, ErrorKind::UnexpectedEof, |done| {
        read_at(file, &mut buffer[done..], offset + done as u64)
    })
}

/// Writes all of `bytes` at `offset`. Many threads may write to one file at once.
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    transfer(bytes.len(), ErrorKind::WriteZero, |done| {
        write_at(file, &bytes[done..], offset + done as u64)
    })
}

/// Repeats `step` through short transfers and interruptions.
fn transfer(
    needed: usize,
    stalled: ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        match step(done) {
            Ok(0) => return Err(stalled.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Opens `path` for reads that bypass the page cache. Some file systems accept this and then
/// refuse the reads, so the caller should try one.
#[allow(unsafe_code)]
pub fn open_direct(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true);
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_DIRECT);
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::custom_flags(
        &mut options,
        windows_sys::Win32::Storage::FileSystem::FILE_FLAG_NO_BUFFERING,
    );
    let file = options.open(path)?;
    #[cfg(target_vendor = "apple")]
    // SAFETY: the descriptor is open, and the command takes an integer.
    if unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), libc::F_NOCACHE, 1) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}

/// Fills `buffer`, past the page cache where the file system allows. Nothing need be aligned.
pub fn read_uncached(path: &Path, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let file = File::open(path)?;
    // The whole blocks land on an aligned address within the buffer, and then move into place.
    let landing = buffer.as_ptr().addr().wrapping_neg() % DIRECT_ALIGN;
    let head = (offset.wrapping_neg() % DIRECT_ALIGN as u64) as usize;
    let len = buffer.len().saturating_sub(landing.max(head)) / DIRECT_ALIGN * DIRECT_ALIGN;
    let read = |direct| read_exact_at(&direct, &mut buffer[landing..][..len], offset + head as u64);
    if len == 0 || open_direct(path).and_then(read).is_err() {
        return read_exact_at(&file, buffer, offset);
    }
    buffer.copy_within(landing..landing + len, head);
    read_exact_at(&file, &mut buffer[..head], offset)?;
    read_exact_at(&file, &mut buffer[head + len..], offset + (head + len) as u64)
}

/// Drops the file's clean pages from the page cache, and says whether the system can.
#[allow(unsafe_code)]
pub fn drop_cached(file: &File) -> bool {
    #[cfg(target_os = "linux")]
    {
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
        // SAFETY: the descriptor is open, and the advice changes no data.
        unsafe { libc::posix_fadvise(descriptor, 0, 0, libc::POSIX_FADV_DONTNEED) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    {
        let _ = file;
        false
    }
}

/// Opens a file of which scattered ranges are read, so that the system reads nothing beyond them.
#[allow(unsafe_code)]
pub fn open_scattered(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and the advice changes no data.
    unsafe {
        libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(&file), 0, 0, libc::POSIX_FADV_RANDOM);
    }
    #[cfg(target_vendor = "apple")]
    // SAFETY: the descriptor is open, and the command takes an integer.
    unsafe {
        libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), libc::F_RDAHEAD, 0);
    }
    Ok(file)
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}

fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_at(file, bytes, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree;

    #[test]
    fn an_uncached_read_needs_no_alignment() {
        let bytes: Vec<u8> = (0..40_000).map(|index| (index % 251) as u8).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let mut buffer = crate::Buffer::zeroed(50_000).unwrap();
        for (start, offset, len) in [(0, 0, 8192), (64, 8, 39_992), (4000, 4000, 9000), (1, 2, 30)]
        {
            let window = &mut buffer[start..][..len];
            read_uncached(file.path(), window, offset as u64).unwrap();
            assert!(*window == bytes[offset..][..len], "{len} bytes from {offset} to {start}");
        }
        assert!(read_uncached(file.path(), &mut buffer, 0).is_err());
    }

    #[test]
    fn short_and_interrupted_transfers_carry_on() {
        let mut replies = [Ok(3), Err(ErrorKind::Interrupted.into()), Ok(1), Ok(6)].into_iter();
        let mut positions = Vec::new();
        let step = |done| {
            positions.push(done);
            replies.next().unwrap()
        };
        transfer(10, ErrorKind::UnexpectedEof, step).unwrap();
        assert_eq!(positions, [0, 3, 3, 4]);
    }

    #[test]
    fn a_read_may_ask_for_more_than_it_needs_but_not_need_more_than_there_is() {
        let root = tree(&[("file", "abcdef")]);
        let file = File::open(root.path().join("file")).unwrap();
        let mut buffer = [0; 8];
        read_at_least(&file, &mut buffer, 2, 4).unwrap();
        assert_eq!(&buffer[..4], b"cdef");
        let error = read_exact_at(&file, &mut buffer, 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }
}
