//! What the file system says of a file without reading it, as in git's index.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// Differs after any write to a file, unless the write falls within [`Stamp::tick`] of the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// The device is left out, because its number changes between mounts.
    inode: u64,
    /// Both times are in nanoseconds since 1970. Programs can set this one back.
    modified: i128,
    /// The system sets this time at every change, whatever a program does to `modified`.
    changed: i128,
}

impl Stamp {
    #[cfg(unix)]
    pub fn of(file: &File) -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;

        let metadata = file.metadata()?;
        let time = |seconds, nanos| i128::from(seconds) * NANOS_PER_SECOND + i128::from(nanos);
        Ok(Self {
            size: metadata.len(),
            inode: metadata.ino(),
            modified: time(metadata.mtime(), metadata.mtime_nsec()),
            changed: time(metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    #[cfg(windows)]
    pub fn of(file: &File) -> io::Result<Self> {
        use std::os::windows::io::AsRawHandle;

        use windows_sys::Win32::Storage::FileSystem::{
            BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FileBasicInfo, GetFileInformationByHandle,
            GetFileInformationByHandleEx,
        };

        // Windows counts steps of 100 ns from 1601.
        const STEPS_BEFORE_1970: i128 = 116_444_736_000_000_000;
        let time = |steps: i64| (i128::from(steps) - STEPS_BEFORE_1970) * 100;
        let (handle, size) = (file.as_raw_handle(), size_of::<FILE_BASIC_INFO>() as u32);
        let (mut times, mut ids) =
            (FILE_BASIC_INFO::default(), BY_HANDLE_FILE_INFORMATION::default());
        // SAFETY: the handle is open, and each call writes only into the structure of its class.
        let failed = unsafe {
            GetFileInformationByHandleEx(handle, FileBasicInfo, (&raw mut times).cast(), size) == 0
                || GetFileInformationByHandle(handle, &raw mut ids) == 0
        };
        if failed {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            size: u64::from(ids.nFileSizeHigh) << 32 | u64::from(ids.nFileSizeLow),
            inode: u64::from(ids.nFileIndexHigh) << 32 | u64::from(ids.nFileIndexLow),
            modified: time(times.LastWriteTime),
            changed: time(times.ChangeTime),
        })
    }

    /// The longest that the file system's clock can stand still. One that keeps whole seconds may
    /// be FAT, which counts in twos; the others follow the system's timer interrupt.
    pub fn tick(&self) -> Duration {
        match self.modified.max(self.changed) % NANOS_PER_SECOND {
            0 => Duration::from_secs(2),
            _ => Duration::from_millis(20),
        }
    }

    pub fn is_newer_than(&self, time: SystemTime) -> bool {
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        self.modified.max(self.changed) > nanos as i128
    }
}
