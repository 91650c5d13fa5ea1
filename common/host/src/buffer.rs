//! Page-aligned memory for weights.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use memmap2::MmapMut;

/// Zeroed, page-aligned bytes that go back to the system when dropped.
pub struct Buffer(MmapMut);

impl Buffer {
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut map = MmapMut::map_anon(len).with_context(|| {
            format!("cannot reserve {len} bytes of memory; close other programs or lower --ram")
        })?;
        crate::prepare_resident(&mut map);
        Ok(Self(map))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
