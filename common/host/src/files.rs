//! Positioned and direct file I/O, free space and atomic replacement.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

/// Direct reads need their address, offset and length to be multiples of this.
pub const DIRECT_ALIGN: usize = 4096;

/// Where learned state goes without `--state-dir`.
pub fn default_state_dir() -> PathBuf {
    dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("coli")
}

/// Replaces `path`, creating its folder, so that readers and crashes see the old or the new bytes.
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let mut temporary = path.as_os_str().to_owned();
    // Processes in different containers can have the same id, hence the clock.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let count = WRITES.fetch_add(1, Ordering::Relaxed);
    temporary.push(format!(".{}-{count}-{now:x}.tmp", std::process::id()));
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create(&temporary)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        drop(file);
        fs::rename(&temporary, path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Bytes that this user can still write on the drive that holds, or would hold, `path`.
pub fn free_space(path: &Path) -> Result<u64> {
    let measure = || {
        let path = std::path::absolute(path)?;
        os::free_space(path.ancestors().find(|folder| folder.is_dir()).unwrap_or(&path))
    };
    measure().with_context(|| format!("cannot tell the free space at {}", path.display()))
}

/// Fills `buffer` from `offset`. Many threads may read one file at once.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    read_at_least(file, buffer, offset, buffer.len())
}

/// Reads into `buffer` until it holds `needed` bytes: an aligned direct read may ask for more
/// than is left of the file.
pub fn read_at_least(file: &File, buffer: &mut [u8], offset: u64, needed: usize) -> io::Result<()> {
    transfer(needed, ErrorKind::UnexpectedEof, |done| {
        os::read_at(file, &mut buffer[done..], offset + done as u64)
    })
}

pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    transfer(bytes.len(), ErrorKind::WriteZero, |done| {
        os::write_at(file, &bytes[done..], offset + done as u64)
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
/// refuse the reads, so try one.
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

#[cfg(unix)]
mod os {
    use std::ffi::CString;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::FileExt;

    use super::{File, Path, io};

    pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.read_at(buffer, offset)
    }

    pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.write_at(bytes, offset)
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' widths differ between systems")]
    pub fn free_space(folder: &Path) -> io::Result<u64> {
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        // SAFETY: `statvfs` is plain integers, and the call writes only into it.
        let (status, drive) = unsafe {
            let mut drive: libc::statvfs = std::mem::zeroed();
            (libc::statvfs(folder.as_ptr(), &mut drive), drive)
        };
        match status {
            0 => Ok((drive.f_bavail as u64).saturating_mul(drive.f_frsize as u64)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(windows)]
mod os {
    use std::os::windows::ffi::OsStrExt;
    use std::os::windows::fs::FileExt;
    use std::ptr::null_mut;

    use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;

    use super::{File, Path, io};

    pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.seek_read(buffer, offset)
    }

    pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.seek_write(bytes, offset)
    }

    pub fn free_space(folder: &Path) -> io::Result<u64> {
        let folder: Vec<u16> = folder.as_os_str().encode_wide().chain([0]).collect();
        let mut free = 0;
        // SAFETY: `folder` ends in a zero, and the totals that are not wanted may be null.
        match unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut free, null_mut(), null_mut()) } {
            0 => Err(io::Error::last_os_error()),
            _ => Ok(free),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    #[test]
    fn an_uncached_read_needs_no_alignment() {
        let bytes: Vec<u8> = (0..40_000).map(|index| (index % 251) as u8).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &bytes).unwrap();
        let mut buffer = crate::Buffer::zeroed(50_000).unwrap();
        for (start, offset, len) in [(0, 0, 8192), (64, 8, 39_992), (4000, 4000, 9000), (1, 2, 30)]
        {
            let window = &mut buffer[start..][..len];
            read_uncached(file.path(), window, offset as u64).unwrap();
            assert!(*window == bytes[offset..][..len], "{len} bytes from {offset} to {start}");
        }
        assert!(read_uncached(file.path(), &mut buffer, 0).is_err());
    }

    /// A temporary folder that holds the given files.
    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            write_atomic(&root.path().join(name), text.as_bytes()).unwrap();
        }
        root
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

    #[test]
    fn replacing_a_file_leaves_nothing_else_behind() {
        let root = tree(&[("state", "old"), ("state", "new"), ("folder/inside", "")]);
        assert_eq!(fs::read(root.path().join("state")).unwrap(), b"new");
        assert!(write_atomic(&root.path().join("folder"), b"in the way").is_err());
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 2);
        assert!(free_space(&root.path().join("not/made/yet")).unwrap() > 0);
    }
}
