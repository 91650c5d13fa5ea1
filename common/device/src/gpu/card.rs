//! A card with its memory allocated. Operations are recorded under one lock and submitted together.
//!
//! Once the card has failed, recording does nothing and every read reports the failure.

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;

use super::driver::{Driver, PATIENCE, Staging};
use super::fault::Fault;
use super::kernel::{Kernel, Variant};
use super::memory::{Block, CardRows, End, Memory, SCRATCH, TRANSIT};
use super::queue::{Queue, Sizes, Span};
use super::schedule::{Access, Instruction, Job, Schedule, Source, Transfer};

/// Running totals. Loading is not counted, and promotions only as such and in `upload_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub submissions: u64,
    pub readbacks: u64,
    pub dispatches: u64,
    pub upload_bytes: u64,
    pub readback_bytes: u64,
    /// Uses of experts that were on the card already.
    pub expert_hits: u64,
    /// Uses for which an expert passed through the card.
    pub experts_streamed: u64,
    pub promotions: u64,
    /// The time spent waiting for read-backs.
    #[serde(rename = "wait_seconds", serialize_with = "as_seconds")]
    pub wait: Duration,
}

fn as_seconds<S: serde::Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

impl Counts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            submissions: self.submissions - earlier.submissions,
            readbacks: self.readbacks - earlier.readbacks,
            dispatches: self.dispatches - earlier.dispatches,
            upload_bytes: self.upload_bytes - earlier.upload_bytes,
            readback_bytes: self.readback_bytes - earlier.readback_bytes,
            expert_hits: self.expert_hits - earlier.expert_hits,
            experts_streamed: self.experts_streamed - earlier.experts_streamed,
            promotions: self.promotions - earlier.promotions,
            wait: self.wait - earlier.wait,
        }
    }
}

pub struct Card {
    pub driver: Arc<Driver>,
    pub sizes: Sizes,
    /// The multiply-adds in one submission. Windows resets a card that takes two seconds.
    pub work_limit: usize,
    pub counts: Mutex<Counts>,
    recorder: Mutex<Recorder>,
    parcels: Mutex<VecDeque<Staging>>,
    parcel_returned: Condvar,
}

pub struct Recorder {
    pub memory: Memory,
    /// One for each buffer. State may evict them at any time.
    pub experts: Vec<CachedExperts>,
    /// The keys that state has evicted, until the store hears of them.
    pub evicted: Vec<usize>,
    pub transit: Arc<Block>,
    schedule: Schedule,
    queue: Queue,
    staged: Vec<u32>,
    parcel: Option<Staging>,
    work: usize,
    /// Results that the CPU has computed too, to be compared at the next read-back.
    expected: Vec<(CardRows, Vec<u32>)>,
    tables: Vec<(Table, CardRows)>,
    released: bool,
}

/// The experts in one bank, by key.
#[derive(Default)]
pub struct CachedExperts {
    pub blocks: HashMap<usize, Arc<Block>>,
    words: usize,
}

impl CachedExperts {
    pub fn insert(&mut self, key: usize, block: Arc<Block>) {
        self.remove(key);
        self.words += block.range.len();
        self.blocks.insert(key, block);
    }

    pub fn remove(&mut self, key: usize) {
        self.words -= self.blocks.remove(&key).map_or(0, |block| block.range.len());
    }
}

/// Constants that stay on the card once they are used.
#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    /// The points of a grid, by their address on the host.
    Grid(usize),
    /// The signs of the rotation of this width.
    Rotation(usize),
}

/// A mapped buffer that any thread can fill with weights, while others record.
pub struct Parcel<'a> {
    card: &'a Card,
    staging: Option<Staging>,
    bytes: usize,
}

impl Parcel<'_> {
    /// The bytes that still fit.
    pub fn room(&self) -> usize {
        self.card.sizes.parcel as usize - self.bytes
    }

    /// Appends whole lines of sixteen bytes, and returns their address in the transit bank.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        if let Some(staging) = &self.staging {
            // A failure stays with the driver, where the next read finds it.
            let _ = self.card.driver.guarded(|| staging.write(self.bytes, bytes));
        }
        self.bytes += bytes.len();
        (self.bytes - bytes.len()) / 4
    }
}

impl Drop for Parcel<'_> {
    fn drop(&mut self) {
        self.card.return_parcel(self.staging.take());
    }
}

impl Card {
    pub fn new(
        driver: &Arc<Driver>,
        sizes: Sizes,
        kernels: &[Kernel],
        variant: Variant,
        work_limit: usize,
    ) -> Result<Arc<Self>> {
        let queue = Queue::new(driver, &sizes, kernels, variant)?;
        let parcels = (0..sizes.parcels).map(|_| Staging::for_uploads(driver, sizes.parcel));
        let mut memory = Memory::new(sizes.bound());
        let whole = memory.take(TRANSIT, memory.capacity(TRANSIT), End::Low, 0);
        let mut recorder = Recorder {
            transit: whole.unwrap_or_else(|| memory.nothing()),
            memory,
            experts: sizes.bound().map(|_| CachedExperts::default()).collect(),
            evicted: Vec::new(),
            schedule: Schedule::default(),
            queue,
            staged: Vec::new(),
            parcel: None,
            work: 0,
            expected: Vec::new(),
            tables: Vec::new(),
            released: false,
        };
        // wgpu would otherwise clear each buffer at its first use, in the middle of a request.
        for (buffer, bytes) in sizes.bound().enumerate() {
            let clear =
                Transfer { source: Source::Zeros, buffer, address: 0, words: bytes as usize / 4 };
            recorder.schedule.transfer(clear, Access { reads: &[], writes: &[] });
        }
        let card = Arc::new(Self {
            driver: Arc::clone(driver),
            parcels: Mutex::new(parcels.collect::<Result<_>>()?),
            sizes,
            work_limit,
            counts: Mutex::default(),
            recorder: Mutex::new(recorder),
            parcel_returned: Condvar::new(),
        });
        card.record().finish()?;
        Ok(card)
    }

    pub fn record(&self) -> Recording<'_> {
        Recording { card: self, recorder: self.recorder.lock() }
    }

    /// Waits for a free parcel. The caller must not be recording, since parcels return by that way.
    pub fn parcel(&self) -> Parcel<'_> {
        let mut free = self.parcels.lock();
        while free.is_empty() && self.driver.failure().is_none() {
            self.parcel_returned.wait_for(&mut free, Duration::from_millis(100));
        }
        let mut staging = free.pop_front();
        drop(free);
        staging.take_if(|staging| self.driver.guarded(|| staging.wait(&self.driver)).is_err());
        Parcel { card: self, staging, bytes: 0 }
    }

    /// Waits until the parcel that was sent last has arrived.
    pub fn wait_for_parcels(&self) {
        let mut last = self.parcels.lock().pop_back();
        last.take_if(|staging| self.driver.guarded(|| staging.wait(&self.driver)).is_err());
        self.return_parcel(last);
    }

    fn return_parcel(&self, staging: Option<Staging>) {
        self.parcels.lock().extend(staging);
        self.parcel_returned.notify_one();
    }
}

pub struct Recording<'a> {
    pub card: &'a Card,
    recorder: MutexGuard<'a, Recorder>,
}

impl Deref for Recording<'_> {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.recorder
    }
}

impl DerefMut for Recording<'_> {
    fn deref_mut(&mut self) -> &mut Recorder {
        &mut self.recorder
    }
}

impl Recording<'_> {
    fn has_failed(&self) -> bool {
        self.card.driver.failure().is_some()
    }

    pub fn take(&mut self, buffer: usize, words: usize, end: End) -> Option<Arc<Block>> {
        let is_full = |count| buffer == SCRATCH && self.card.counts.lock().submissions >= count;
        if matches!(self.card.driver.fault, Fault::Scratch(count) if is_full(count)) {
            return None;
        }
        let now = self.schedule.now();
        self.memory.take(buffer, words, end, now)
    }

    pub fn try_rows(&mut self, rows: usize, width: usize) -> Option<CardRows> {
        Some(CardRows::new(self.take(SCRATCH, rows * width, End::Low)?, rows, width))
    }

    /// Room in the scratch buffer, whose contents are undefined. Without it the card fails.
    pub fn rows(&mut self, rows: usize, width: usize) -> CardRows {
        self.try_rows(rows, width).unwrap_or_else(|| self.out_of_scratch(rows, width))
    }

    fn out_of_scratch(&self, rows: usize, width: usize) -> CardRows {
        self.card.driver.fail("it ran out of memory");
        CardRows::new(self.memory.nothing(), rows, width)
    }

    /// The words of a shared bank that are not experts'.
    pub fn state_words(&self, buffer: usize) -> usize {
        self.memory.used(buffer) - self.experts[buffer].words
    }

    /// The words that one operation may take for its own use.
    pub fn workspace(&self) -> usize {
        (self.memory.capacity(SCRATCH) - self.memory.used(SCRATCH)) / 4
    }

    pub fn uploaded(&mut self, width: usize, words: &[u32]) -> CardRows {
        let rows = self.rows(words.len() / width.max(1), width);
        self.upload(&rows.block, words);
        rows
    }

    /// Uploads one row that is to stay.
    pub fn lasting(&mut self, words: &[u32]) -> CardRows {
        let Some(block) = self.take(SCRATCH, words.len(), End::High) else {
            return self.out_of_scratch(1, words.len());
        };
        self.upload(&block, words);
        CardRows::new(block, 1, words.len())
    }

    pub fn table(&mut self, table: Table, words: impl FnOnce() -> Vec<u32>) -> CardRows {
        if let Some((_, rows)) = self.tables.iter().find(|(known, _)| *known == table) {
            return rows.clone();
        }
        let rows = self.lasting(&words());
        self.tables.push((table, rows.clone()));
        rows
    }

    /// Writes the start of a block.
    pub fn upload(&mut self, block: &Block, words: &[u32]) {
        let capacity = self.card.sizes.staged() as usize / 4;
        for (index, words) in words.chunks(capacity).enumerate() {
            if self.staged.len() + words.len() > capacity {
                self.submit();
            }
            let (source, address) =
                (Source::Staged(self.staged.len()), block.range.start + index * capacity);
            self.staged.extend(words);
            self.transfer(
                Transfer { source, buffer: block.buffer, address, words: words.len() },
                &[block],
            );
        }
    }

    pub fn clear(&mut self, block: &Block) {
        let (buffer, address, words) = (block.buffer, block.range.start, block.range.len());
        self.transfer(Transfer { source: Source::Zeros, buffer, address, words }, &[block]);
    }

    /// Copies a parcel to an address in a bank, which lies in the `blocks` if in any.
    pub fn deliver(
        &mut self,
        mut parcel: Parcel,
        buffer: usize,
        address: usize,
        blocks: &[&Block],
    ) {
        if self.parcel.is_some() {
            self.submit();
        }
        self.parcel = parcel.staging.take();
        self.card.counts.lock().upload_bytes += parcel.bytes as u64;
        self.transfer(
            Transfer { source: Source::Parcel, buffer, address, words: parcel.bytes / 4 },
            blocks,
        );
    }

    fn transfer(&mut self, transfer: Transfer, writes: &[&Block]) {
        if !self.has_failed() {
            self.schedule.transfer(transfer, Access { reads: &[], writes });
        }
    }

    /// The most arguments that one operation may have.
    pub fn arg_limit(&self) -> usize {
        self.card.sizes.args() as usize / 4
    }

    /// Submits first if need be, and says whether the operation can be recorded.
    fn make_room(&mut self, args: usize, work: usize) -> bool {
        if args > self.arg_limit() {
            self.card.driver.fail("an operation has too many arguments");
        }
        if self.schedule.arg_words() + args > self.arg_limit()
            || self.work + work > self.card.work_limit
        {
            self.submit();
        }
        self.work += work;
        !self.has_failed()
    }

    /// Records jobs that do `work` multiply-adds in all.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        bank: Option<usize>,
        jobs: Vec<Job>,
        work: usize,
        access: Access,
    ) {
        let (mut jobs, mut work) = (jobs.into_iter().filter(|job| job.groups > 0).peekable(), work);
        while let Some(first) = jobs.next() {
            let size = |job: &Job| job.args.len() + Schedule::JOB_OVERHEAD;
            let (mut args, mut some) = (size(&first), vec![first]);
            while let Some(job) = jobs.next_if(|job| args + size(job) <= self.arg_limit()) {
                args += size(&job);
                some.push(job);
            }
            if self.make_room(args, std::mem::take(&mut work)) {
                self.schedule.jobs(kernel, bank, some, access);
            }
        }
    }

    pub fn instruct(&mut self, instruction: Instruction, access: Access) {
        if instruction.rows > 0
            && self.make_room(instruction.words.len() + Schedule::JOB_OVERHEAD, 0)
        {
            self.schedule.instruction(instruction, access);
        }
    }

    /// Has the next read-back check that `rows` hold these words. Any NaN equals any other.
    pub fn expect(&mut self, rows: CardRows, words: Vec<u32>) {
        self.expected.push((rows, words));
    }

    pub fn compare(&self, expected: &[u32], found: &[u32]) {
        if !same_bits(expected, found) {
            self.card.driver.fail("an expert's result differs from the CPU's");
        }
    }

    /// Starts what has been recorded, without waiting.
    pub fn submit(&mut self) {
        if !self.schedule.is_empty() || self.has_failed() {
            // A failure stays with the driver, where the next read finds it.
            let _ = self.send(&[]);
        }
    }

    /// Waits for all that has been recorded.
    pub fn finish(&mut self) -> Result<()> {
        self.send(&[Span { buffer: SCRATCH, address: 0, words: 1 }]).map(drop)
    }

    /// Reads rows back, in one wait if they fit the buffer for that.
    pub fn read(&mut self, wanted: &[&CardRows]) -> Result<Vec<Vec<u32>>> {
        let expected = std::mem::take(&mut self.expected);
        let all: Vec<&CardRows> =
            wanted.iter().copied().chain(expected.iter().map(|(rows, _)| rows)).collect();
        let mut results: Vec<Vec<u32>> =
            all.iter().map(|rows| Vec::with_capacity(rows.words())).collect();
        self.card.driver.check()?;
        loop {
            let (mut room, mut spans) = (self.card.sizes.read_back() as usize / 4, Vec::new());
            for (rows, done) in all.iter().zip(&results) {
                let words = (rows.words() - done.len()).min(room);
                spans.push(Span {
                    buffer: rows.block.buffer,
                    address: rows.address + done.len(),
                    words,
                });
                room -= words;
            }
            let reads: Vec<Span> = spans.iter().copied().filter(|span| span.words > 0).collect();
            if reads.is_empty() {
                break;
            }
            let words = self.send(&reads)?;
            let mut rest = &words[..];
            for (span, result) in spans.iter().zip(&mut results) {
                result.extend(rest.split_off(..span.words).unwrap_or_default());
            }
        }
        let found = results.split_off(wanted.len());
        expected
            .iter()
            .zip(&found)
            .for_each(|((_, expected), found)| self.compare(expected, found));
        self.card.driver.check().map(|()| results)
    }

    fn send(&mut self, reads: &[Span]) -> Result<Vec<u32>> {
        let (card, recorder, start) = (self.card, &mut *self.recorder, Instant::now());
        let (commands, mut parcel) = (recorder.schedule.take(), recorder.parcel.take());
        let before = *card.counts.lock();
        let outcome = card.driver.guarded(|| {
            match card.driver.fault {
                Fault::Loss(count) if before.submissions >= count => card.driver.device.destroy(),
                Fault::Hang(count) if before.readbacks >= count && !reads.is_empty() => {
                    bail!("it did not answer in {} s", PATIENCE.as_secs())
                }
                _ => {}
            }
            recorder.queue.submit(&commands, &recorder.staged, parcel.as_mut(), reads)
        });
        card.return_parcel(parcel);
        if let Ok(words) = &outcome {
            let mut counts = card.counts.lock();
            counts.submissions += u64::from(
                !commands.args.is_empty() || !recorder.staged.is_empty() || !reads.is_empty(),
            );
            counts.dispatches += commands.dispatches();
            counts.upload_bytes += 4 * (commands.args.len() + recorder.staged.len()) as u64;
            counts.readbacks += u64::from(!reads.is_empty());
            counts.readback_bytes += 4 * words.len() as u64;
            counts.wait += if reads.is_empty() { Duration::ZERO } else { start.elapsed() };
        }
        recorder.staged.clear();
        recorder.work = 0;
        recorder.memory.reclaim(0);
        outcome
    }

    /// Gives the memory of a failed card back, and says whether that was still to be done.
    pub fn release(&mut self) -> bool {
        self.experts.fill_with(CachedExperts::default);
        self.queue.release();
        !std::mem::replace(&mut self.released, true)
    }
}

pub fn same_bits(a: &[u32], b: &[u32]) -> bool {
    let is_nan = |word: u32| f32::from_bits(word).is_nan();
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| a == b || is_nan(a) && is_nan(b))
}
