//! What a model remembers of a sequence: logs that can be cut, and fixed parts that cannot.

mod log;
mod page;

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use log::{Log, LogShape, Order, PAGE};
use page::Page;
pub use page::live_bytes;

#[derive(Clone, Copy, Debug)]
pub struct LogId(usize);

#[derive(Clone, Copy, Debug)]
pub struct FixedId(usize);

/// The parts that a family's layers asked for.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    logs: Vec<LogShape>,
    /// In f32 values.
    fixed: Vec<usize>,
}

impl Layout {
    pub fn add_log(&mut self, shape: LogShape) -> LogId {
        self.logs.push(shape);
        LogId(self.logs.len() - 1)
    }

    pub fn add_fixed(&mut self, values: usize) -> FixedId {
        self.fixed.push(values);
        FixedId(self.fixed.len() - 1)
    }

    /// Bytes of a sequence of `tokens`.
    pub fn bytes(&self, tokens: usize) -> u64 {
        let log = |shape: &LogShape| {
            shape.kept_pages(tokens / shape.tokens_per_entry).len() * shape.page_bytes()
        };
        (self.logs.iter().map(log).sum::<usize>() + 4 * self.fixed.iter().sum::<usize>()) as u64
    }

    /// With [`Self::bytes_per_token`], an upper bound of [`Self::bytes`].
    pub fn fixed_bytes(&self) -> u64 {
        let slack = |shape: &LogShape| {
            (1 + shape.window.map_or(0, |window| window.div_ceil(PAGE))) * shape.page_bytes()
        };
        self.bytes(0) + self.logs.iter().map(slack).sum::<usize>() as u64
    }

    pub fn bytes_per_token(&self) -> u64 {
        self.growth(|shape| shape.window.is_none())
    }

    /// What windows grow by during a step, before their old pages are freed.
    pub fn window_bytes_per_token(&self) -> u64 {
        self.growth(|shape| shape.window.is_some())
    }

    fn growth(&self, counts: impl Fn(&&LogShape) -> bool) -> u64 {
        let per_token =
            |shape: &LogShape| shape.page_bytes().div_ceil(PAGE * shape.tokens_per_entry) as u64;
        self.logs.iter().filter(counts).map(per_token).sum()
    }
}

/// One sequence's tokens and state. A clone is a snapshot, and copies only what is later changed.
#[derive(Clone)]
pub struct Sequence {
    layout: Arc<Layout>,
    tokens: Vec<u32>,
    logs: Vec<Log>,
    /// Allocated when first used.
    fixed: Vec<Option<Arc<Page>>>,
}

impl Sequence {
    pub fn new(layout: Arc<Layout>) -> Self {
        let logs = layout.logs.iter().copied().map(Log::new).collect();
        Self { tokens: Vec::new(), logs, fixed: vec![None; layout.fixed.len()], layout }
    }

    /// During a step, this includes the step's tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Pages shared with snapshots are counted in full.
    pub fn bytes(&self) -> u64 {
        let fixed = self.fixed.iter().flatten().map(|page| page.len());
        self.logs.iter().map(Log::bytes).chain(fixed).sum::<usize>() as u64
    }

    /// False where going back needs a snapshot.
    pub fn can_truncate(&self) -> bool {
        self.fixed.is_empty() && self.layout.logs.iter().all(|shape| shape.window.is_none())
    }

    pub fn truncate(&mut self, len: usize) {
        assert!(self.can_truncate() || len >= self.tokens.len());
        self.tokens.truncate(len);
        self.logs.iter_mut().for_each(|log| log.truncate(len));
    }

    pub fn log(&self, id: LogId) -> &Log {
        &self.logs[id.0]
    }

    pub fn log_mut(&mut self, id: LogId) -> &mut Log {
        &mut self.logs[id.0]
    }

    /// Zeros before the first token.
    pub fn fixed_mut(&mut self, id: FixedId) -> &mut [f32] {
        let page = self.fixed[id.0]
            .get_or_insert_with(|| Arc::new(Page::zeroed(4 * self.layout.fixed[id.0])));
        bytemuck::cast_slice_mut(&mut Arc::<Page>::make_mut(page)[..])
    }

    pub fn begin_step(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
    }

    pub fn end_step(&mut self) {
        self.logs.iter_mut().for_each(Log::forget_past_window);
    }

    /// The token count and ids, each log's length and pages, then the fixed parts; all
    /// little-endian. The file around it supplies version and checksum.
    pub fn write_to(&self, out: &mut impl Write) -> std::io::Result<()> {
        out.write_all(&(self.tokens.len() as u64).to_le_bytes())?;
        out.write_all(bytemuck::cast_slice(&self.tokens))?;
        self.logs.iter().try_for_each(|log| log.write_to(out))?;
        self.fixed.iter().zip(&self.layout.fixed).try_for_each(|(page, values)| match page {
            Some(page) => out.write_all(page),
            None => out.write_all(&vec![0; 4 * values]),
        })
    }

    pub fn read_from(layout: Arc<Layout>, context: usize, input: &mut impl Read) -> Result<Self> {
        let count = read_count(input)?;
        ensure!(count <= context as u64, "its {count} tokens exceed the context of {context}");
        let mut tokens = vec![0_u32; count as usize];
        input.read_exact(bytemuck::cast_slice_mut(&mut tokens))?;
        let logs = layout
            .logs
            .iter()
            .map(|&shape| Log::read_from(shape, tokens.len(), input))
            .collect::<Result<_>>()?;
        let mut sequence = Self { tokens, logs, ..Self::new(layout) };
        for index in 0..sequence.fixed.len() {
            input.read_exact(bytemuck::cast_slice_mut(sequence.fixed_mut(FixedId(index))))?;
        }
        Ok(sequence)
    }
}

fn read_count(input: &mut impl Read) -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
}
