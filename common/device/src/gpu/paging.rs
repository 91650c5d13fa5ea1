//! Keeping the pages of running sequences on the card.
//!
//! A layer's pages share a bank with cached experts, and evict them as they grow. When idle
//! sequences take too much of it, every page goes back to RAM and the running ones return. A layer
//! whose sequences have outgrown the bank attends on the CPU.

use std::sync::{Arc, Weak};

use super::card::{Card, Recording};
use super::codes::words;
use super::kernel::Kernel;
use super::key_order::KeyOrder;
use super::memory::{Block, CardRows, End};
use super::schedule::{Access, Job};
use crate::batch::Batch;
use crate::kv_cache::{KvCache, KvLayout, KvShape, PAGE};
use crate::page::{CardCopy, Copies, Page, fetch_while};

/// The words that a workgroup of `copy_state.wgsl` copies.
const COPY_WORDS: usize = 512;

/// The pages in one bank.
#[derive(Default)]
pub struct BankPages {
    pages: Vec<Weak<Copies>>,
    /// The most words that running sequences have needed since the pages last went back.
    peak_need: usize,
}

/// Putting one operation's pages on the card. Each method gives `None` if there is no room.
pub struct Pager<'a, 'r> {
    pub recording: &'a mut Recording<'r>,
    card: &'a Arc<Card>,
    bank: usize,
    own: &'a mut BankPages,
    /// The most words that pages may take.
    limit: usize,
}

/// The words of the batch's state in these layers.
pub fn need(batch: &Batch, layers: std::ops::RangeInclusive<usize>) -> usize {
    let sequences = batch.segments.iter().map(|segment| &*segment.sequence);
    let bytes = sequences.map(|own| own.layout().card_bytes(layers.clone(), own.tokens().len()));
    bytes.sum::<u64>() as usize / 4
}

impl BankPages {
    /// Runs `prepare`, and once more after sending all pages back if it found no room. `need` is that
    /// of the bank's layers up to this one, so the first layers keep their place.
    pub fn admit<T>(
        &mut self,
        card: &Arc<Card>,
        recording: &mut Recording,
        bank: usize,
        need: usize,
        mut prepare: impl FnMut(&mut Pager) -> Option<T>,
    ) -> Option<T> {
        let capacity = recording.memory.capacity(bank);
        if need > capacity / 8 * 7 || card.driver.failure().is_some() {
            return None;
        }
        self.peak_need = self.peak_need.max(need);
        let limit = (capacity / 4).max(3 * self.peak_need);
        prepare(&mut Pager { recording, card, bank, own: self, limit }).or_else(|| {
            self.send_back(recording)?;
            self.peak_need = need;
            prepare(&mut Pager { recording, card, bank, own: self, limit: capacity })
        })
    }

    fn send_back(&mut self, recording: &mut Recording) -> Option<()> {
        let pages: Vec<Arc<Copies>> = self.pages.iter().filter_map(Weak::upgrade).collect();
        fetch_while(recording, &pages.iter().map(|page| &**page).collect::<Vec<_>>()).ok()?;
        pages.iter().for_each(|page| page.set_on_card(None));
        self.pages.clear();
        Some(())
    }
}

fn key_order(shape: &KvShape) -> Option<KeyOrder> {
    let order = KeyOrder { width: shape.width, element_bytes: shape.element.bytes() };
    (shape.layout == KvLayout::Keys).then_some(order)
}

impl Pager<'_, '_> {
    /// Takes room, evicting the experts that lie next to the pages.
    fn allocate(&mut self, words: usize, keys: Option<KeyOrder>) -> Option<CardCopy> {
        if self.recording.state_words(self.bank) + words > self.limit {
            return None;
        }
        loop {
            if let Some(block) = self.recording.take(self.bank, words, End::Low) {
                return Some(CardCopy {
                    card: Arc::clone(self.card),
                    words: CardRows::new(block, 1, words),
                    keys,
                });
            }
            let (&key, _) = self.recording.experts[self.bank]
                .blocks
                .iter()
                .min_by_key(|(_, block)| block.range.start)?;
            self.recording.experts[self.bank].remove(key);
            self.recording.evicted.push(key);
        }
    }

    fn register(&mut self, page: &Page) {
        if self.own.pages.len() == self.own.pages.capacity() {
            self.own.pages.retain(|page| page.strong_count() > 0);
            self.own.pages.reserve(self.own.pages.len());
        }
        self.own.pages.push(Arc::downgrade(&page.0));
    }

    fn uploaded(&mut self, bytes: &[u8], words: usize, keys: Option<KeyOrder>) -> Option<CardCopy> {
        let (copy, mut arranged) = (self.allocate(words, keys)?, vec![0_u32; words]);
        match keys {
            Some(order) => order.to_card(bytes, bytemuck::cast_slice_mut(&mut arranged)),
            None => bytemuck::cast_slice_mut(&mut arranged).copy_from_slice(bytes),
        }
        self.recording.upload(&copy.words.block, &arranged);
        Some(copy)
    }

    fn readable(
        &mut self,
        page: &Page,
        words: usize,
        keys: Option<KeyOrder>,
    ) -> Option<Arc<Block>> {
        if page.0.on_card().is_none() {
            page.0.set_on_card(Some(self.uploaded(page.0.in_ram()?, words, keys)?));
            self.register(page);
        }
        Some(page.0.on_card()?.words.block)
    }

    /// Leaves a page on the card alone, and this sequence's alone. A missing one starts as zeros.
    fn writable(
        &mut self,
        page: Option<&Arc<Page>>,
        len: usize,
        words: usize,
        keys: Option<KeyOrder>,
    ) -> Option<Arc<Page>> {
        let copy = match page.map(|page| (page, page.0.on_card())) {
            Some((page, Some(copy))) if Arc::strong_count(page) == 1 => match page.0.in_ram() {
                None => return Some(Arc::clone(page)),
                Some(_) => copy,
            },
            Some((_, Some(CardCopy { words: from, .. }))) => {
                let copy = self.allocate(words, keys)?;
                let job = Job {
                    groups: words.div_ceil(COPY_WORDS),
                    args: words![from.address, copy.words.address, words].into(),
                };
                let access = Access { reads: &[&from.block], writes: &[&copy.words.block] };
                self.recording.dispatch(Kernel::CopyState, Some(self.bank), vec![job], 0, access);
                copy
            }
            Some((page, None)) => self.uploaded(page.0.in_ram()?, words, keys)?,
            None => {
                let copy = self.allocate(words, keys)?;
                self.recording.clear(&copy.words.block);
                copy
            }
        };
        let page = Page::on_card(len, copy);
        self.register(&page);
        Some(Arc::new(page))
    }

    /// A recurrent state, ready to be overwritten.
    pub fn recurrent(
        &mut self,
        state: &mut Option<Arc<Page>>,
        values: usize,
    ) -> Option<Arc<Block>> {
        let page = self.writable(state.as_ref(), 4 * values, values, None)?;
        Some(state.insert(page).0.on_card()?.words.block)
    }

    /// Readies the pages for entries up to `len`, and returns those that will be written.
    pub fn extend(&mut self, cache: &mut KvCache, len: usize) -> Option<Vec<Arc<Block>>> {
        let (shape, mut blocks) = (*cache.shape(), Vec::new());
        for index in (cache.len() / PAGE..len.div_ceil(PAGE))
            .filter(|_| len > cache.len())
            .collect::<Vec<_>>()
        {
            let before = cache.page(index).and_then(|page| page.0.on_card());
            let page = self.writable(
                cache.page(index),
                shape.page_bytes(),
                shape.card_page_words(),
                key_order(&shape),
            )?;
            let block = page.0.on_card()?.words.block;
            cache.set_page(
                index,
                page,
                before.is_some_and(|old| Arc::ptr_eq(&old.words.block, &block)),
            );
            blocks.push(block);
        }
        Some(blocks)
    }

    /// The table of a cache's pages, all of which are then on the card. An operation on the cache
    /// names this block in place of the pages.
    pub fn table(&mut self, cache: &KvCache) -> Option<Arc<Block>> {
        let (shape, table) = (cache.shape(), cache.card_table());
        if let Some(copy) = table.0.on_card() {
            return Some(copy.words.block);
        }
        let pages = cache
            .pages()
            .map(|page| self.readable(page, shape.card_page_words(), key_order(shape)));
        let pages: Vec<Arc<Block>> = pages.collect::<Option<_>>()?;
        let mut addresses = vec![0; cache.first_page()];
        addresses.extend(pages.iter().map(|page| page.range.start as u32));
        let copy = self.allocate(addresses.len(), None)?;
        let block = Arc::clone(&copy.words.block);
        pages.iter().for_each(|page| block.follow(page));
        self.recording.upload(&block, &addresses);
        table.0.set_on_card(Some(copy));
        self.register(table);
        Some(block)
    }
}
