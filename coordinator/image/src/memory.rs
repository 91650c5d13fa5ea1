//! The RAM that decoding borrows.

use anyhow::Result;

/// Whoever keeps the process under its RAM ceiling.
pub trait Memory: Sync {
    /// Makes room for so many bytes, or says why there is none.
    fn take(&self, bytes: u64) -> Result<()>;
    fn give_back(&self, bytes: u64);
}

/// The memory of a process that has no ceiling.
pub struct Unlimited;

impl Memory for Unlimited {
    fn take(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn give_back(&self, _: u64) {}
}

/// Bytes that go back when this is dropped.
pub(crate) struct Loan<'a> {
    memory: &'a dyn Memory,
    bytes: u64,
}

impl<'a> Loan<'a> {
    pub fn new(memory: &'a dyn Memory, bytes: usize) -> Result<Self> {
        memory.take(bytes as u64)?;
        Ok(Self { memory, bytes: bytes as u64 })
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        coli_host::release_free_memory();
        self.memory.give_back(self.bytes);
    }
}
