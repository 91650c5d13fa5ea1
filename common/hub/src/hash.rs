//! The hashes by which the hub names a file's contents.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use ring::digest;

pub(crate) const BUFFER_BYTES: usize = 1 << 20;

/// Hashes bytes in the way that gave `expected`: SHA-256 for a large file, else Git's SHA-1.
#[derive(Clone)]
pub(crate) struct Hasher<'a> {
    expected: &'a str,
    context: digest::Context,
}

impl<'a> Hasher<'a> {
    pub(crate) fn new(expected: &'a str, size: u64) -> Self {
        if is_sha256(expected) {
            return Self { expected, context: digest::Context::new(&digest::SHA256) };
        }
        let mut context = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {size}\0").as_bytes());
        Self { expected, context }
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    /// Hashes the rest of `file`, and tells `advance` the length of each piece.
    pub(crate) fn read(&mut self, file: &mut File, mut advance: impl FnMut(u64)) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let read @ 1.. = file.read(&mut buffer)? {
            self.update(&buffer[..read]);
            advance(read as u64);
        }
        Ok(())
    }

    pub(crate) fn matches(&self) -> bool {
        let digest = self.context.clone().finish();
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        hex == self.expected
    }
}

/// Reads a whole file, and says whether it has the `expected` hash. `advance` is told of progress.
pub fn file_matches(path: &Path, expected: &str, advance: impl FnMut(u64)) -> Result<bool> {
    let check = || {
        let mut file = File::open(path)?;
        let mut hasher = Hasher::new(expected, file.metadata()?.len());
        hasher.read(&mut file, advance)?;
        io::Result::Ok(hasher.matches())
    };
    check().with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

/// Commits and small files are named by SHA-1.
pub(crate) fn is_sha1(text: &str) -> bool {
    is_hex(text, 40)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
