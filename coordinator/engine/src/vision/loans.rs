//! The RAM that images borrow from the expert cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, bail};
use coli_image::Memory;
use indicatif::DecimalBytes;

use crate::Engine;

/// The bytes of all loans together.
#[derive(Default)]
pub(crate) struct Loans(Arc<AtomicU64>);

/// Bytes that go back to the expert cache, at its next step, once this is dropped.
pub(crate) struct Loan {
    all: Arc<AtomicU64>,
    bytes: u64,
}

impl Loan {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.all.fetch_sub(self.bytes, Relaxed);
    }
}

impl Engine {
    pub(super) fn lend(&self, bytes: u64) -> Result<Loan> {
        self.take(bytes).map(|()| Loan { all: Arc::clone(&self.loans.0), bytes })
    }

    /// All that the sequences and a whole step leave over, whether it is lent or not.
    pub(super) fn lendable_bytes(&self) -> u64 {
        self.spare_bytes(0, self.running_tokens.load(Relaxed).max(self.chunk()))
    }

    /// Drops an idle tower if experts could use its RAM. Every token would gain by them, and reading
    /// the tower again takes far less time than encoding an image does.
    pub(crate) fn rest_tower(&self) {
        let wanted = || self.blueprint.catalog.resident_bytes() + self.loans.0.load(Relaxed);
        let has_room = || wanted() <= self.lendable_bytes();
        self.vision.iter().for_each(|vision| vision.drop_idle_tower_unless(has_room));
    }

    /// Ends idle loans until the rest fit in `spare` bytes, and returns the bytes that are still lent.
    pub(crate) fn recall_loans(&self, spare: u64) -> u64 {
        let lent = || self.loans.0.load(Relaxed);
        if lent() > spare {
            self.vision.iter().for_each(|vision| vision.give_up(|| lent() <= spare));
        }
        lent()
    }
}

impl Memory for Engine {
    fn take(&self, bytes: u64) -> Result<()> {
        let lendable = self.lendable_bytes();
        if bytes <= lendable {
            self.recall_loans(lendable - bytes);
        }
        let grown = |lent: u64| lent.checked_add(bytes).filter(|&all| all <= lendable);
        if let Err(lent) = self.loans.0.fetch_update(Relaxed, Relaxed, grown) {
            bail!(
                "that takes {} of RAM, and the ceiling leaves {}; raise --ram, or use a smaller image or a lower --image-tokens",
                DecimalBytes(bytes),
                DecimalBytes(lendable.saturating_sub(lent))
            );
        }
        self.make_room(0, self.running_tokens.load(Relaxed).max(self.chunk()));
        Ok(())
    }

    fn give_back(&self, bytes: u64) {
        self.loans.0.fetch_sub(bytes, Relaxed);
    }
}
