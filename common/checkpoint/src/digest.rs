//! The SHA-256 of a file, which is also the hash that the hub lists for it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use coli_host::Buffer;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

const READ_BYTES: usize = 1 << 20;

/// Written as 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_ring(ring::digest::digest(&SHA256, bytes))
    }

    /// Hashes `len` bytes. `read(offset, buffer, needed)` fills the first `needed` bytes of a
    /// buffer that is aligned for direct I/O.
    pub(crate) fn of_reads(
        len: u64,
        mut read: impl FnMut(u64, &mut [u8], usize) -> Result<()>,
    ) -> Result<Self> {
        let (mut hash, mut buffer) = (Context::new(&SHA256), Buffer::zeroed(READ_BYTES)?);
        for offset in (0..len).step_by(READ_BYTES) {
            let needed = (len - offset).min(READ_BYTES as u64) as usize;
            read(offset, &mut buffer, needed)?;
            hash.update(&buffer[..needed]);
        }
        Ok(Self::from_ring(hash.finish()))
    }

    fn from_ring(digest: ring::digest::Digest) -> Self {
        Self(digest.as_ref().try_into().expect("a SHA-256 has 32 bytes"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_hex = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_hex, "a SHA-256 has 64 hex digits");
        let mut bytes = [0; 32];
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&text[2 * index..][..2], 16)?;
        }
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}
