//! What a model remembers of a sequence: KV caches, which can be cut, and recurrent state, which
//! can go back only within a trial.

use std::io::{Read, Write};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::Device;
use crate::gpu::card::Card;
use crate::kv_cache::{KvCache, KvShape, PAGE, read_count};
use crate::page::{self, Page};

#[derive(Clone, Copy, Debug)]
pub struct KvId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecurrentId(usize);

/// The parts that a family's layers asked for.
#[derive(Clone, Debug, Default)]
pub struct StateLayout {
    kv_caches: Vec<KvShape>,
    /// How many f32 values each recurrent state has.
    recurrent: Vec<usize>,
    /// How many f32 values a trial keeps of each token.
    trial_values: usize,
    /// The layer of each KV cache and of each recurrent state, and of those that are added next.
    kv_layers: Vec<usize>,
    recurrent_layers: Vec<usize>,
    layer: usize,
}

impl StateLayout {
    /// What is added from here on belongs to this layer, and goes to a card with it.
    pub fn in_layer(&mut self, layer: usize) -> &mut Self {
        self.layer = layer;
        self
    }

    pub(crate) fn kv_layer(&self, id: KvId) -> usize {
        self.kv_layers[id.0]
    }

    pub(crate) fn recurrent_layer(&self, id: RecurrentId) -> usize {
        self.recurrent_layers[id.0]
    }

    pub(crate) fn recurrent_values(&self, id: RecurrentId) -> usize {
        self.recurrent[id.0]
    }

    pub fn kv_caches(&self) -> &[KvShape] {
        &self.kv_caches
    }

    pub fn has_recurrent_state(&self) -> bool {
        !self.recurrent.is_empty()
    }

    /// What these layers' state takes on a card at a length of `tokens`. That includes the tables of
    /// pages, and a copy of whatever a step writes while a snapshot shares it.
    pub fn card_bytes(&self, layers: RangeInclusive<usize>, tokens: usize) -> u64 {
        let caches =
            self.kv_caches.iter().zip(&self.kv_layers).filter(|(_, layer)| layers.contains(layer));
        let caches = caches.map(|(shape, _)| {
            let pages = shape.kept_pages(tokens / shape.tokens_per_entry);
            (pages.len() + 1) * shape.card_page_words() + 2 * pages.end + 64
        });
        let states = self
            .recurrent
            .iter()
            .zip(&self.recurrent_layers)
            .filter(|(_, layer)| layers.contains(layer));
        4 * caches.chain(states.map(|(values, _)| 2 * values + 64)).sum::<usize>() as u64
    }

    pub fn add_kv_cache(&mut self, shape: KvShape) -> KvId {
        self.kv_layers.push(self.layer);
        self.kv_caches.push(shape);
        KvId(self.kv_caches.len() - 1)
    }

    /// Counts `cache` to the layer of `other`, so that both share a bank on a card.
    pub fn keep_beside(&mut self, cache: KvId, other: KvId) {
        self.kv_layers[cache.0] = self.kv_layer(other);
    }

    pub fn add_recurrent(&mut self, values: usize) -> RecurrentId {
        self.recurrent_layers.push(self.layer);
        self.recurrent.push(values);
        RecurrentId(self.recurrent.len() - 1)
    }

    /// Counts what an operation on recurrent state reads for each token, since a trial keeps that.
    pub fn add_trial_values(&mut self, values: usize) {
        self.trial_values = self.trial_values.saturating_add(values);
    }

    /// The size of a sequence of `tokens`.
    pub fn bytes(&self, tokens: usize) -> u64 {
        let cache = |shape: &KvShape| {
            shape.kept_pages(tokens / shape.tokens_per_entry).len() * shape.page_bytes()
        };
        (self.kv_caches.iter().map(cache).sum::<usize>() + 4 * self.recurrent.iter().sum::<usize>())
            as u64
    }

    /// Together with [`Self::bytes_per_token`], this gives an upper bound of [`Self::bytes`].
    pub fn fixed_bytes(&self) -> u64 {
        let slack = |shape: &KvShape| {
            (1 + shape.window.map_or(0, |window| window.div_ceil(PAGE))) * shape.page_bytes()
        };
        self.bytes(0) + self.kv_caches.iter().map(slack).sum::<usize>() as u64
    }

    pub fn bytes_per_token(&self) -> u64 {
        self.growth(|shape| shape.window.is_none())
    }

    /// What windows grow by during a step, before their old pages are freed.
    pub fn window_bytes_per_token(&self) -> u64 {
        self.growth(|shape| shape.window.is_some())
    }

    fn growth(&self, counts: impl Fn(&&KvShape) -> bool) -> u64 {
        let per_token =
            |shape: &KvShape| shape.page_bytes().div_ceil(PAGE * shape.tokens_per_entry) as u64;
        self.kv_caches.iter().filter(counts).map(per_token).sum()
    }
}

/// One sequence's tokens and state. A clone is a snapshot, and copies only what is later changed.
#[derive(Clone)]
pub struct Sequence {
    layout: Arc<StateLayout>,
    tokens: Vec<u32>,
    kv_caches: Vec<KvCache>,
    /// Each is allocated when it is first used.
    recurrent: Vec<Option<Arc<Page>>>,
    /// The card that has written some of the state.
    card: Option<Arc<Card>>,
    trial: Option<Trial>,
}

/// What it takes to undo the end of a step.
#[derive(Clone)]
struct Trial {
    /// The sequence's length and recurrent states before the step.
    start: usize,
    recurrent: Vec<Option<Arc<Page>>>,
    operations: Vec<Noted>,
}

/// An operation that has advanced a recurrent state during a trial.
#[derive(Clone)]
pub(crate) struct Noted {
    pub state: RecurrentId,
    pub is_on_card: bool,
    pub run_again: Arc<RunAgain>,
}

/// Advances the state by those of the operation's tokens that the sequence still has.
type RunAgain = dyn Fn(&dyn Device, &mut Sequence) + Send + Sync;

fn writable(state: &mut Option<Arc<Page>>, values: usize) -> &mut [f32] {
    let page = state.get_or_insert_with(|| Arc::new(Page::zeroed(4 * values)));
    bytemuck::cast_slice_mut(&mut Arc::<Page>::make_mut(page)[..])
}

impl Sequence {
    pub fn new(layout: Arc<StateLayout>) -> Self {
        let kv_caches = layout.kv_caches.iter().copied().map(KvCache::new).collect();
        Self {
            tokens: Vec::new(),
            kv_caches,
            recurrent: vec![None; layout.recurrent.len()],
            layout,
            card: None,
            trial: None,
        }
    }

    /// During a step, this includes the step's tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn into_tokens(self) -> Vec<u32> {
        self.tokens
    }

    /// Pages shared with snapshots are counted in full.
    pub fn bytes(&self) -> u64 {
        let recurrent = self.recurrent.iter().flatten().map(|page| page.len());
        self.kv_caches.iter().map(KvCache::bytes).chain(recurrent).sum::<usize>() as u64
    }

    /// The most that the next step must copy before it writes, because snapshots share those pages.
    pub fn copy_on_write_bytes(&self) -> u64 {
        let open = self.kv_caches.iter().filter_map(KvCache::open_page);
        let written = open.chain(self.recurrent.iter().flatten());
        written.filter(|page| Arc::strong_count(page) > 1).map(|page| page.len() as u64).sum()
    }

    /// This is false where going back needs a snapshot.
    pub fn can_truncate(&self) -> bool {
        self.recurrent.is_empty()
            && self.layout.kv_caches.iter().all(|shape| shape.window.is_none())
    }

    pub fn truncate(&mut self, len: usize) {
        assert!(self.can_truncate() || len >= self.tokens.len());
        self.tokens.truncate(len);
        self.kv_caches.iter_mut().for_each(|cache| cache.truncate(len));
    }

    /// Makes the next step a trial, whose last tokens [`Self::end_trial`] can take back in any family.
    pub fn begin_trial(&mut self) {
        let (start, recurrent) = (self.tokens.len(), self.recurrent.clone());
        self.trial = Some(Trial { start, recurrent, operations: Vec::new() });
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// The memory that a trial keeps of a step of so many tokens.
    pub fn trial_bytes(&self, tokens: usize) -> u64 {
        self.trial.as_ref().map_or(0, |_| (4 * tokens * self.layout.trial_values) as u64)
    }

    pub(crate) fn note(&mut self, operation: Noted) {
        self.trial.iter_mut().for_each(|trial| trial.operations.push(operation.clone()));
    }

    /// A state that an operation on so many rows need not write: they are the whole of a trial,
    /// at whose end it runs again.
    pub(crate) fn state_on_trial(&self, id: RecurrentId, rows: usize) -> Option<&[f32]> {
        self.trial.as_ref().filter(|trial| trial.start + rows == self.tokens.len())?;
        Some(bytemuck::cast_slice(&self.recurrent[id.0].as_ref()?[..]))
    }

    /// Ends any trial, and keeps the first `len` tokens. Recurrent states go back to where the trial
    /// began and take in the tokens that stay, which reads no matrix.
    pub fn end_trial(&mut self, len: usize, cpu: &dyn Device, card: Option<&dyn Device>) {
        let Some(Trial { start, recurrent, operations }) = self.trial.take() else { return };
        assert!(len >= start);
        let is_cut = len < self.tokens.len();
        self.tokens.truncate(len);
        self.kv_caches.iter_mut().for_each(|cache| cache.truncate(len));
        let go_back = |(now, before): (&mut Option<Arc<Page>>, Option<Arc<Page>>)| {
            let is_stale =
                is_cut || now.as_ref().map(Arc::as_ptr) == before.as_ref().map(Arc::as_ptr);
            if is_stale {
                *now = before;
            }
            is_stale
        };
        let is_stale: Vec<bool> = self.recurrent.iter_mut().zip(recurrent).map(go_back).collect();
        for Noted { state, is_on_card, run_again } in operations {
            if is_stale[state.0] && !self.is_lost() {
                run_again(card.filter(|_| is_on_card).unwrap_or(cpu), self);
            }
        }
        self.end_step();
    }

    /// Whether the state went with a card that failed, so that it must be computed again.
    pub fn is_lost(&self) -> bool {
        self.card.as_ref().is_some_and(|card| card.driver.failure().is_some())
    }

    pub(crate) fn depend_on(&mut self, card: &Arc<Card>) {
        self.card.get_or_insert_with(|| Arc::clone(card));
    }

    /// Brings the state into RAM, but for the pages that the first `tokens` tokens fill.
    pub fn fetch_since(&self, tokens: usize) -> Result<()> {
        let Some(card) = &self.card else { return Ok(()) };
        let caches = self.kv_caches.iter();
        let pages = caches.flat_map(|cache| {
            cache.pages().skip(cache.pages_since(tokens).start - cache.first_page())
        });
        page::fetch(
            pages.chain(self.recurrent.iter().flatten().map(|page| &**page)).map(|page| &*page.0),
        )?;
        card.driver.check()
    }

    pub(crate) fn layout(&self) -> &StateLayout {
        &self.layout
    }

    pub(crate) fn recurrent_page(&mut self, id: RecurrentId) -> &mut Option<Arc<Page>> {
        &mut self.recurrent[id.0]
    }

    pub(crate) fn kv(&self, id: KvId) -> &KvCache {
        &self.kv_caches[id.0]
    }

    pub(crate) fn kv_mut(&mut self, id: KvId) -> &mut KvCache {
        &mut self.kv_caches[id.0]
    }

    /// The state is all zeros before the first token.
    pub(crate) fn recurrent_state(&mut self, id: RecurrentId) -> &mut [f32] {
        writable(&mut self.recurrent[id.0], self.layout.recurrent[id.0])
    }

    /// Several of those at once. The ids must rise.
    pub(crate) fn recurrent_states(
        &mut self,
        ids: &[RecurrentId],
    ) -> impl Iterator<Item = &mut [f32]> {
        let (mut all, mut next) = (self.recurrent.iter_mut().zip(&self.layout.recurrent), 0);
        ids.iter().map(move |id| {
            let skipped = id.0 - std::mem::replace(&mut next, id.0 + 1);
            let (state, &values) = all.nth(skipped).expect("the layout has this state");
            writable(state, values)
        })
    }

    pub fn begin_step(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
    }

    pub fn end_step(&mut self) {
        if self.trial.is_none() {
            self.kv_caches.iter_mut().for_each(KvCache::forget_past_window);
        }
    }

    /// Adds tokens whose KV entries are zeros, so that a benchmark can start at any depth at once.
    pub fn push_blanks(&mut self, count: usize) {
        self.tokens.resize(self.tokens.len() + count, 0);
        for cache in &mut self.kv_caches {
            cache.push_zeros(self.tokens.len() / cache.shape().tokens_per_entry - cache.len());
        }
        self.end_step();
    }

    /// The bytes of the pages and states that [`Self::write_since`] writes.
    pub fn bytes_since(&self, tokens: usize) -> u64 {
        let pages = |cache: &KvCache| cache.pages_since(tokens).len() * cache.shape().page_bytes();
        self.layout.bytes(0) + self.kv_caches.iter().map(pages).sum::<usize>() as u64
    }

    /// Writes what a copy of the first `tokens` tokens lacks: the token count and the new ids, each
    /// KV cache's length and changed pages, then the recurrent states; all little-endian. The file
    /// around it supplies version and checksum.
    pub fn write_since(&self, tokens: usize, out: &mut impl Write) -> std::io::Result<()> {
        self.fetch_since(tokens).map_err(std::io::Error::other)?;
        out.write_all(&(self.tokens.len() as u64).to_le_bytes())?;
        out.write_all(bytemuck::cast_slice(&self.tokens[tokens..]))?;
        self.kv_caches.iter().try_for_each(|cache| cache.write_since(tokens, out))?;
        self.recurrent.iter().zip(&self.layout.recurrent).try_for_each(
            |(page, values)| match page {
                Some(page) => out.write_all(page),
                None => out.write_all(&vec![0; 4 * values]),
            },
        )
    }

    /// Grows by what [`Self::write_since`] wrote for a copy of this length.
    pub fn read_more(mut self, context: usize, input: &mut impl Read) -> Result<Self> {
        let (before, count) = (self.tokens.len(), read_count(input)?);
        ensure!(count <= context as u64, "its {count} tokens exceed the context of {context}");
        ensure!(count >= before as u64, "its {count} tokens are fewer than the {before} before");
        self.tokens.resize(count as usize, 0);
        input.read_exact(bytemuck::cast_slice_mut(&mut self.tokens[before..]))?;
        for cache in &mut self.kv_caches {
            cache.read_more(before, self.tokens.len(), input)?;
        }
        for index in 0..self.recurrent.len() {
            input.read_exact(bytemuck::cast_slice_mut(self.recurrent_state(RecurrentId(index))))?;
        }
        Ok(self)
    }
}
