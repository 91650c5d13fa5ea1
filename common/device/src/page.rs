//! The memory that sequences are made of, counted so that the expert cache can make room for it.
//!
//! A page may lie in RAM, on a card or in both. Whoever writes one copy drops the other. RAM is
//! counted for it wherever it lies, so it can always come back.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use aligned_vec::{AVec, ConstAlign};
use anyhow::Result;
use parking_lot::Mutex;

use crate::gpu::card::{Card, Recording};
use crate::gpu::key_order::KeyOrder;
use crate::gpu::memory::CardRows;

const CACHE_LINE: usize = 64;
/// So many pages are read back together.
const PAGES_AT_ONCE: usize = 64;

/// The count is process-wide, like the RAM ceiling. A page that snapshots share counts once.
static LIVE_BYTES: AtomicU64 = AtomicU64::new(0);

/// How many bytes all sequences hold together.
pub fn live_bytes() -> u64 {
    LIVE_BYTES.load(Ordering::Relaxed)
}

type Lines = AVec<[u8; CACHE_LINE], ConstAlign<CACHE_LINE>>;

/// Bytes that start on a cache line. Looking at them fetches them from a card if need be.
pub(crate) struct Page(pub Arc<Copies>);

/// A card keeps a weak reference to these, to send the page back when it needs the room.
pub(crate) struct Copies {
    len: usize,
    ram: OnceLock<Lines>,
    card: Mutex<Option<CardCopy>>,
}

#[derive(Clone)]
pub(crate) struct CardCopy {
    pub card: Arc<Card>,
    pub words: CardRows,
    /// How a page of keys is rearranged on its way.
    pub keys: Option<KeyOrder>,
}

fn zeros(len: usize) -> Lines {
    AVec::from_iter(CACHE_LINE, std::iter::repeat_n([0; CACHE_LINE], len.div_ceil(CACHE_LINE)))
}

impl Page {
    pub fn zeroed(len: usize) -> Self {
        Self::new(len, zeros(len).into(), None)
    }

    pub fn on_card(len: usize, copy: CardCopy) -> Self {
        Self::new(len, OnceLock::new(), Some(copy))
    }

    fn new(len: usize, ram: OnceLock<Lines>, card: Option<CardCopy>) -> Self {
        LIVE_BYTES.fetch_add(len as u64, Ordering::Relaxed);
        Self(Arc::new(Copies { len, ram, card: Mutex::new(card) }))
    }

    pub fn len(&self) -> usize {
        self.0.len
    }
}

impl Copies {
    pub fn in_ram(&self) -> Option<&[u8]> {
        self.ram.get().map(|lines| &lines.as_flattened()[..self.len])
    }

    pub fn on_card(&self) -> Option<CardCopy> {
        self.card.lock().clone()
    }

    /// The caller is recording, and the page is in RAM unless it is given a copy.
    pub fn set_on_card(&self, copy: Option<CardCopy>) {
        *self.card.lock() = copy;
    }
}

/// Brings pages into RAM. They stay on their card too.
pub(crate) fn fetch<'a>(pages: impl IntoIterator<Item = &'a Copies>) -> Result<()> {
    let away: Vec<_> = pages.into_iter().filter(|page| page.ram.get().is_none()).collect();
    let Some(CardCopy { card, .. }) = away.iter().find_map(|page| page.on_card()) else {
        return Ok(());
    };
    // The card is let go in between, so that saving a long prefix stalls no step.
    away.chunks(PAGES_AT_ONCE).try_for_each(|some| fetch_while(&mut card.record(), some))
}

/// As [`fetch`], for a caller that is recording.
pub(crate) fn fetch_while(recording: &mut Recording, pages: &[&Copies]) -> Result<()> {
    for pages in pages.chunks(PAGES_AT_ONCE) {
        let away = pages.iter().filter(|page| page.ram.get().is_none());
        let (away, copies): (Vec<&Copies>, Vec<_>) =
            away.filter_map(|&page| Some((page, page.on_card()?))).unzip();
        let contents =
            recording.read(&copies.iter().map(|copy| &copy.words).collect::<Vec<_>>())?;
        for ((page, copy), words) in away.into_iter().zip(copies).zip(contents) {
            let mut lines = zeros(page.len);
            let (found, bytes) =
                (bytemuck::cast_slice(&words), &mut lines.as_flattened_mut()[..page.len]);
            match copy.keys {
                Some(order) => order.to_host(found, bytes),
                None => bytes.copy_from_slice(found),
            }
            page.ram.get_or_init(|| lines);
        }
    }
    Ok(())
}

impl Clone for Page {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.len as u64, Ordering::Relaxed);
    }
}

impl Deref for Page {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.in_ram().unwrap_or_else(|| {
            // What a failed card held reads as zeros, and its sequence counts as lost.
            let _ = fetch([&*self.0]);
            &self.0.ram.get_or_init(|| zeros(self.len())).as_flattened()[..self.len()]
        })
    }
}

impl DerefMut for Page {
    fn deref_mut(&mut self) -> &mut [u8] {
        if Arc::get_mut(&mut self.0).is_none_or(|copies| copies.card.get_mut().is_some()) {
            *self = self.clone();
        }
        let copies = Arc::get_mut(&mut self.0).expect("no card knows of this page");
        &mut copies.ram.get_mut().expect("it is on no card").as_flattened_mut()[..copies.len]
    }
}
