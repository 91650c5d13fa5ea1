//! Free space on a drive.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use indicatif::DecimalBytes;

/// Bytes that this user can still write on the drive that holds, or would hold, `path`.
pub fn free_space(path: &Path) -> Result<u64> {
    let measure = || {
        let path = std::path::absolute(path)?;
        available(path.ancestors().find(|folder| folder.is_dir()).unwrap_or(&path))
    };
    measure().with_context(|| format!("cannot tell the free space at {}", path.display()))
}

/// Refuses work that would fill the disk of `folder`, which need not exist yet.
pub fn ensure_space(folder: &Path, needed: u64, remedy: &str) -> Result<()> {
    let free = free_space(folder)?;
    anyhow::ensure!(
        needed <= free,
        "{} needs {} more, but its disk has {} free; {remedy}",
        folder.display(),
        DecimalBytes(needed),
        DecimalBytes(free)
    );
    Ok(())
}

#[cfg(all(unix, not(target_vendor = "apple")))]
fn available(folder: &Path) -> io::Result<u64> {
    fs4::available_space(folder)
}

/// `statvfs` counts blocks in 32 bits on macOS, which wrap at 17.6 TB.
#[cfg(target_vendor = "apple")]
fn available(folder: &Path) -> io::Result<u64> {
    let name = std::ffi::CString::new(folder.as_os_str().as_encoded_bytes())?;
    // SAFETY: `statfs` is plain integers, and the call writes only into it.
    let (status, volume) = unsafe {
        let mut volume: libc::statfs = std::mem::zeroed();
        (libc::statfs(name.as_ptr(), &mut volume), volume)
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(volume.f_bavail.saturating_mul(volume.f_bsize.into()))
}

#[cfg(windows)]
fn available(folder: &Path) -> io::Result<u64> {
    use std::os::windows::ffi::OsStrExt;
    use std::ptr::null_mut;

    use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;

    // Only the canonical form may pass 260 characters, and some RAM disks have none. The name of a
    // network share must end in a backslash.
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned()).join("");
    let name: Vec<u16> = folder.as_os_str().encode_wide().chain([0]).collect();
    let mut bytes = 0;
    // SAFETY: the name ends in a zero, and the call writes only into `bytes`.
    if unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &mut bytes, null_mut(), null_mut()) } == 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_need_not_exist_and_may_have_a_long_name() {
        let root = tempfile::tempdir().unwrap();
        let deep = root.path().join("ü".repeat(100)).join("a b".repeat(70));
        std::fs::create_dir_all(&deep).unwrap();
        assert!(free_space(&deep.join("not/made/yet")).unwrap() > 0);
        let error = ensure_space(&deep, u64::MAX, "make room").unwrap_err();
        assert!(error.to_string().ends_with("free; make room"), "{error}");
    }
}
