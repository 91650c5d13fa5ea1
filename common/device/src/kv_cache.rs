//! The paged KV cache: the part of a sequence's state that grows, such as keys, values or latents.

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use coli_kernels::cpu::{prefetch_lines, prefetch_pages};
use coli_kernels::format::{Element, PANEL};
use coli_kernels::simd::{Kernel, Lanes, Tile};

use crate::page::Page;

/// How many entries a page holds.
pub(crate) const PAGE: usize = 64;

/// Which product a cache's layout serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvLayout {
    /// Sixteen entries lie side by side, for their dot products with a query.
    Keys,
    /// One entry follows another, for weighted sums and for reading single entries.
    Values,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub layout: KvLayout,
    pub heads: usize,
    /// How many values one head's entry has.
    pub width: usize,
    /// F16, or Bf16 where values may overflow it. `--exact` overrides it with F32.
    pub element: Element,
    /// An entry is complete after this many tokens.
    pub tokens_per_entry: usize,
    /// Only this many of the latest entries are ever read, and older pages are freed.
    pub window: Option<usize>,
}

impl KvShape {
    pub fn new(layout: KvLayout, heads: usize, width: usize) -> Self {
        Self { layout, heads, width, element: Element::F16, tokens_per_entry: 1, window: None }
    }

    /// A weighted sum takes sixteen values at a time.
    fn padded_width(&self) -> usize {
        if self.layout == KvLayout::Values {
            self.width.next_multiple_of(PANEL)
        } else {
            self.width
        }
    }

    fn entry_bytes(&self) -> usize {
        self.padded_width() * self.element.bytes()
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.heads * PAGE * self.entry_bytes()
    }

    /// Decode reads a little of every page, so translating their addresses is much of its time.
    fn new_page(&self) -> Page {
        let page = Page::zeroed(self.page_bytes());
        coli_host::collapse_heap_behind(&page);
        page
    }

    /// On a card every cache has the layout for values.
    pub(crate) fn card_entry_words(&self) -> usize {
        self.width.next_multiple_of(PANEL) * self.element.bytes() / 4
    }

    pub(crate) fn card_page_words(&self) -> usize {
        self.heads * PAGE * self.card_entry_words()
    }

    /// The pages that are kept at a length of `entries`.
    pub(crate) fn kept_pages(&self, entries: usize) -> Range<usize> {
        self.window.map_or(0, |window| entries.saturating_sub(window) / PAGE)
            ..entries.div_ceil(PAGE)
    }
}

/// Append-only entries in pages, which clones share until one of them writes.
#[derive(Clone)]
pub(crate) struct KvCache {
    shape: KvShape,
    len: usize,
    /// Pages before this one fell out of the window.
    first_page: usize,
    pages: Vec<Arc<Page>>,
    /// An empty page, whose copy on a card lists where the others lie there.
    card_table: OnceLock<Arc<Page>>,
}

impl KvCache {
    pub(crate) fn new(shape: KvShape) -> Self {
        Self { shape, len: 0, first_page: 0, pages: Vec::new(), card_table: OnceLock::new() }
    }

    pub fn shape(&self) -> &KvShape {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pages.len() * self.shape.page_bytes()
    }

    /// The page that the next entry is written into, unless it starts a new one.
    pub(crate) fn open_page(&self) -> Option<&Arc<Page>> {
        self.pages.last().filter(|_| !self.len.is_multiple_of(PAGE))
    }

    pub(crate) fn first_page(&self) -> usize {
        self.first_page
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = &Page> {
        self.pages.iter().map(|page| &**page)
    }

    pub(crate) fn page(&self, index: usize) -> Option<&Arc<Page>> {
        self.pages.get(index - self.first_page)
    }

    /// Replaces a page, or adds the next one. `in_place` says that its place on a card is the same.
    pub(crate) fn set_page(&mut self, index: usize, page: Arc<Page>, in_place: bool) {
        let index = index - self.first_page;
        self.pages.splice(index..self.pages.len().min(index + 1), [page]);
        if !in_place {
            self.card_table.take();
        }
    }

    pub(crate) fn card_table(&self) -> &Page {
        self.card_table.get_or_init(|| Arc::new(Page::zeroed(0)))
    }

    /// Counts entries that a card has written into the pages.
    pub(crate) fn advance(&mut self, entries: usize) {
        self.len += entries;
    }

    /// Appends entries, each of which has every head's values in turn.
    pub fn push(&mut self, entries: &[f32]) {
        self.grow(entries).for_each(HeadWrite::run);
    }

    /// As [`Self::push`], but the caller must run the writes, which it may do on any threads.
    pub fn grow<'a>(&'a mut self, entries: &'a [f32]) -> impl Iterator<Item = HeadWrite<'a>> {
        let (shape, start, stride) = (self.shape, self.len, self.shape.heads * self.shape.width);
        assert!(entries.len().is_multiple_of(stride));
        self.len += entries.len() / stride;
        self.card_table.take();
        let (end, fresh) = (self.len, || Arc::new(shape.new_page()));
        self.pages.resize_with(end.div_ceil(PAGE) - self.first_page, fresh);
        let pages = (start / PAGE..).zip(&mut self.pages[start / PAGE - self.first_page..]);
        pages.filter(move |_| end > start).flat_map(move |(index, page)| {
            let own = start.max(index * PAGE)..end.min((index + 1) * PAGE);
            let entries = &entries[(own.start - start) * stride..(own.end - start) * stride];
            let heads = Arc::make_mut(page).chunks_mut(PAGE * shape.entry_bytes()).enumerate();
            let first_slot = own.start % PAGE;
            heads.map(move |(head, out)| HeadWrite { shape, head, first_slot, entries, out })
        })
    }

    /// One head's bytes in the page of `entry`, and the distance to the same in the next page.
    fn head_bytes(&self, head: usize, entry: usize) -> (&[u8], usize) {
        let index = entry / PAGE - self.first_page;
        let (page, size) = (&self.pages[index], PAGE * self.shape.entry_bytes());
        let to_next = self
            .pages
            .get(index + 1)
            .map_or(0, |next| next.as_ptr().addr().wrapping_sub(page.as_ptr().addr()));
        (&page[head * size..][..size], to_next)
    }

    /// Says that one head's part of `entries` will be read soon.
    pub fn prefetch(&self, head: usize, entries: Range<usize>) {
        self.runs(entries).for_each(|run| prefetch_pages(self.head_bytes(head, run.start).0));
    }

    /// Says that they will be read at once. The kernels prefetch each page from the one before it,
    /// which leaves the first.
    pub fn prefetch_start(&self, head: usize, entries: Range<usize>) {
        let Some(run) = self.runs(entries).next() else { return };
        let bytes =
            &self.head_bytes(head, run.start).0[run.start % PAGE * self.shape.entry_bytes()..];
        let len = run.len().next_multiple_of(PANEL) * self.shape.entry_bytes();
        prefetch_lines(&bytes[..len.min(bytes.len())]);
    }

    /// The start of one head's entry, as stored.
    pub fn read(&self, head: usize, entry: usize, out: &mut [f32]) {
        assert!(
            self.shape.layout == KvLayout::Values
                && entry < self.len
                && out.len() <= self.shape.width
        );
        self.shape.element.decode(
            &self.head_bytes(head, entry).0[entry % PAGE * self.shape.entry_bytes()..],
            out,
        );
    }

    /// Adds each query's dot product with each of `entries`, which start on a multiple of 16.
    /// `out` is as wide as their count rounded up to 16; what lands in the excess means nothing.
    pub fn scores(
        &self,
        head: usize,
        entries: Range<usize>,
        queries: &[&[f32]],
        out: &mut Tile<f32>,
    ) {
        assert!(self.shape.layout == KvLayout::Keys && entries.start.is_multiple_of(PANEL));
        let (element, entry_bytes) = (self.shape.element, self.shape.entry_bytes());
        for run in self.runs(entries.clone()) {
            let (bytes, prefetch) = self.head_bytes(head, run.start);
            let keys = Lanes {
                element,
                bytes: &bytes[run.start % PAGE * entry_bytes..],
                depth: self.shape.width,
                groups: run.len().div_ceil(PANEL),
                depth_stride: PANEL * element.bytes(),
                group_stride: PANEL * entry_bytes,
                prefetch,
            };
            Kernel::selected().accumulate(
                &keys,
                queries,
                0,
                &mut out.skip_cols(run.start - entries.start),
            );
        }
    }

    /// Adds, for each row of `weights`, the weighted sum of `entries`. `out` is a multiple of 16
    /// wide, and receives that many of each entry's leading values.
    pub fn weighted_sum(
        &self,
        head: usize,
        entries: Range<usize>,
        weights: &[&[f32]],
        out: &mut Tile<f32>,
    ) {
        assert!(self.shape.layout == KvLayout::Values && out.cols() <= self.shape.padded_width());
        let (element, entry_bytes) = (self.shape.element, self.shape.entry_bytes());
        for run in self.runs(entries.clone()) {
            let (bytes, prefetch) = self.head_bytes(head, run.start);
            let values = Lanes {
                element,
                bytes: &bytes[run.start % PAGE * entry_bytes..],
                depth: run.len(),
                groups: out.cols() / PANEL,
                depth_stride: entry_bytes,
                group_stride: PANEL * element.bytes(),
                prefetch,
            };
            Kernel::selected().accumulate(&values, weights, run.start - entries.start, out);
        }
    }

    /// Cuts a range at the page boundaries.
    fn runs(&self, entries: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        assert!(entries.end <= self.len);
        let pages = entries.start / PAGE..entries.end.div_ceil(PAGE);
        pages.map(move |page| entries.start.max(page * PAGE)..entries.end.min((page + 1) * PAGE))
    }

    pub(crate) fn truncate(&mut self, tokens: usize) {
        self.len = self.len.min(tokens / self.shape.tokens_per_entry);
        self.pages.truncate(self.len.div_ceil(PAGE) - self.first_page);
    }

    pub(crate) fn forget_past_window(&mut self) {
        let first = self.shape.kept_pages(self.len).start.max(self.first_page);
        self.pages.drain(..first - self.first_page);
        self.first_page = first;
    }

    /// The pages of which a copy at a length of `tokens` lacks something.
    pub(crate) fn pages_since(&self, tokens: usize) -> Range<usize> {
        let kept = self.shape.kept_pages(self.len);
        kept.start.max(tokens / self.shape.tokens_per_entry / PAGE)..kept.end
    }

    pub(crate) fn write_since(&self, tokens: usize, out: &mut impl Write) -> std::io::Result<()> {
        out.write_all(&(self.len as u64).to_le_bytes())?;
        // A cache that was cut still has the later entries in its last page, and they may be another
        // request's. Zeros take their place.
        let mut padded = self.clone();
        padded.push_zeros(self.len.next_multiple_of(PAGE) - self.len);
        let first = self.pages_since(tokens).start - self.first_page;
        padded.pages[first..].iter().try_for_each(|page| out.write_all(page))
    }

    pub(crate) fn push_zeros(&mut self, entries: usize) {
        let zeros = vec![0.0; self.shape.heads * self.shape.width];
        (0..entries).for_each(|_| self.push(&zeros));
    }

    /// Grows from `before` tokens to `tokens`, by what [`Self::write_since`] wrote.
    pub(crate) fn read_more(
        &mut self,
        before: usize,
        tokens: usize,
        input: &mut impl Read,
    ) -> anyhow::Result<()> {
        self.len = tokens / self.shape.tokens_per_entry;
        self.card_table.take();
        let count = read_count(input)?;
        anyhow::ensure!(count == self.len as u64, "a KV cache's length contradicts the tokens");
        let (first, new) = (self.shape.kept_pages(self.len).start, self.pages_since(before));
        self.pages.truncate(new.start - self.first_page);
        self.pages.drain(..self.pages.len().min(first - self.first_page));
        self.first_page = first;
        for _ in new {
            let mut page = self.shape.new_page();
            input.read_exact(&mut page)?;
            self.pages.push(Arc::new(page));
        }
        Ok(())
    }
}

/// One head's part of some new entries that lie in one page.
pub(crate) struct HeadWrite<'a> {
    shape: KvShape,
    head: usize,
    first_slot: usize,
    entries: &'a [f32],
    out: &'a mut [u8],
}

impl HeadWrite<'_> {
    pub fn run(self) {
        let Self { shape, head, first_slot, entries, out } = self;
        let entry_bytes = shape.entry_bytes();
        for (slot, entry) in (first_slot..).zip(entries.chunks(shape.heads * shape.width)) {
            let values = &entry[head * shape.width..][..shape.width];
            match shape.layout {
                KvLayout::Values => shape.element.encode(values, &mut out[slot * entry_bytes..]),
                KvLayout::Keys => shape.element.encode_lane(
                    values,
                    slot % PANEL,
                    &mut out[slot / PANEL * PANEL * entry_bytes..],
                ),
            }
        }
    }
}

pub(crate) fn read_count(input: &mut impl Read) -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
}
