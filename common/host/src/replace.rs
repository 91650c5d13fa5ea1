//! Replacing a file whole or not at all, and waiting for the drive.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

/// `ERROR_ACCESS_DENIED` and `ERROR_SHARING_VIOLATION`, by which Windows says that a file is held.
const HELD: [i32; 2] = [5, 32];
/// The pauses between tries to rename a held file. They double, and come to about a second.
const PAUSES_MS: [u64; 7] = [8, 16, 32, 64, 128, 256, 512];

/// Replaces `path`, creating its folder, so that readers and crashes see the old or the new bytes.
/// A crash may leave `NAME.RANDOM.tmp` beside it.
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<()> {
    // The permissions are left to the umask, as shared caches need.
    write_synced(path, bytes, File::options())
}

/// As [`write_atomic`], for a file that only its owner may read, such as a conversation.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    write_synced(path, bytes, private())
}

/// As [`write_private`], for a file that `write` fills and that is not synced. Its folder must
/// exist, and a crash may leave a file with the extension `unfinished` there.
pub fn write_private_with(
    path: &Path,
    unfinished: &str,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    replace(path, unfinished, private(), write)
}

/// Moves a file over any other, even one that is open. On Windows it waits a moment for programs
/// such as virus scanners, which hold a new file and do not share it.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    for pause in PAUSES_MS {
        match fs::rename(from, to) {
            Err(error) if cfg!(windows) && HELD.map(Some).contains(&error.raw_os_error()) => {
                std::thread::sleep(Duration::from_millis(pause));
            }
            outcome => return outcome,
        }
    }
    fs::rename(from, to)
}

/// Waits until the drive has the file. On Windows the file must be open for writing.
pub fn sync(file: &File) -> io::Result<()> {
    let outcome = file.sync_all();
    // That is `F_FULLFSYNC` on macOS, which SMB shares and some other file systems do not offer.
    #[cfg(target_vendor = "apple")]
    if let Err(error) = &outcome
        && let Some(libc::ENOTSUP | libc::ENOTTY | libc::EINVAL) = error.raw_os_error()
    {
        // SAFETY: the descriptor is open.
        return match unsafe { libc::fsync(std::os::fd::AsRawFd::as_raw_fd(file)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
    }
    outcome
}

/// On Windows a file takes its folder's permissions, which in a user's profile admit no other user.
fn private() -> OpenOptions {
    #[cfg(unix)]
    return std::os::unix::fs::OpenOptionsExt::mode(&mut File::options(), 0o600).clone();
    #[cfg(windows)]
    return File::options();
}

fn write_synced(path: &Path, bytes: &[u8], options: OpenOptions) -> Result<()> {
    let write = |mut file: &File| file.write_all(bytes).and_then(|()| sync(file));
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| replace(path, "tmp", options, write))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn replace(
    path: &Path,
    extension: &str,
    mut options: OpenOptions,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".");
    let create = |path: &Path| options.write(true).create_new(true).open(path);
    let temporary = tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(&format!(".{extension}"))
        .make_in(path.parent().unwrap_or(path), create)?;
    write(temporary.as_file())?;
    // On Windows the library's `persist` takes neither a long path nor a target that is open.
    let mut temporary = temporary.into_temp_path();
    rename(&temporary, path)?;
    temporary.disable_cleanup(true);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree;

    #[cfg(unix)]
    #[test]
    fn only_a_private_file_is_closed_to_other_users() {
        use std::os::unix::fs::PermissionsExt;
        let root = tree(&[("atomic", "")]);
        fs::write(root.path().join("plain"), "").unwrap();
        write_private(&root.path().join("private"), b"").unwrap();
        let mode = |name| root.path().join(name).metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((mode("atomic"), mode("private")), (mode("plain"), 0o600));
    }

    #[test]
    fn replacing_a_file_leaves_nothing_else_behind() {
        let root = tree(&[("state", "old"), ("state", "new"), ("folder/inside", "")]);
        let state = root.path().join("state");
        assert!(write_private_with(&state, "part", |_| Err(io::Error::other("full"))).is_err());
        assert_eq!(fs::read(state).unwrap(), b"new");
        assert!(write_atomic(&root.path().join("folder"), b"in the way").is_err());
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_path_may_pass_260_characters() {
        let name = format!("{}/{}/état", "a b".repeat(50), "é".repeat(120));
        let root = tree(&[(&name, "old"), (&name, "new")]);
        assert_eq!(fs::read(root.path().join(name)).unwrap(), b"new");
    }

    #[test]
    fn a_reader_keeps_the_file_that_was_replaced() {
        let root = tree(&[("state", "old")]);
        let path = root.path().join("state");
        let reader = File::open(&path).unwrap();
        write_atomic(&path, b"new").unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
        assert_eq!(fs::read(path).unwrap(), b"new");
    }

    #[cfg(windows)]
    #[test]
    fn a_program_that_does_not_share_the_file_is_waited_for() {
        use std::os::windows::fs::OpenOptionsExt;
        let root = tree(&[("state", "old"), ("next", "new")]);
        let (path, next) = (root.path().join("state"), root.path().join("next"));
        let scanner = File::options().read(true).share_mode(0).open(&next).unwrap();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(30));
            drop(scanner);
        });
        rename(&next, &path).unwrap();
        assert_eq!(fs::read(path).unwrap(), b"new");
    }
}
