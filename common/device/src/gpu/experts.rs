//! Routed experts on the card: keeping them there, running them, and summing their outputs.

use std::sync::Arc;

use anyhow::Result;
use coli_kernels::format::Format;
use coli_kernels::{Activation, Activations, Precision};
use parking_lot::Mutex;

use super::card::Recording;
use super::codes::{NONE, Opcode, PACKED, UNROUNDED, words};
use super::device::Gpu;
use super::fault::Fault;
use super::instructions::{Heads, instruction};
use super::kernel::Matmul;
use super::matmul::{Panels, Product, Strided};
use super::memory::{Block, CardRows, End, SCRATCH, TRANSIT};
use super::schedule::Access;
use crate::tensor::{Rounded, Tensor};

/// What the experts of a layer are like. The arrays are for the gate, up and down projections.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    pub formats: [Format; 3],
    /// Where each projection starts in a record, in bytes.
    pub offsets: [usize; 3],
    /// Where their biases start, if they have any. Those are f32, and follow one another.
    pub biases: Option<usize>,
    pub width: usize,
    pub inner: usize,
    pub activation: Activation,
}

/// One expert's part of a call.
#[derive(Clone, Copy)]
pub struct ExpertJob<'a> {
    /// The rows of the input that were routed to it.
    pub rows: &'a [u32],
    /// The output row for the first of them.
    pub first_output: usize,
}

/// One of the outputs that a token's sum is made of.
#[derive(Debug, PartialEq)]
pub struct Term {
    pub output_row: usize,
    pub weight: f32,
}

/// Output rows that are still on the card, in f32, each run with the number of its first row.
#[derive(Clone, Default)]
pub struct CardOutputs(Vec<(usize, CardRows)>);

impl CardOutputs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Consecutive output rows in their wire form.
pub struct ReadRows {
    pub first_output: usize,
    pub words: Vec<u32>,
}

/// The card's part of one call. Several threads may feed it.
pub struct ExpertWork<'a> {
    gpu: &'a Gpu,
    shape: ExpertShape,
    input: Rounded,
    results: Mutex<Results>,
}

#[derive(Default)]
struct Results {
    on_card: CardOutputs,
    /// What was read back early, to make room.
    read: Vec<ReadRows>,
}

/// A job whose record lies at an address in the bank.
#[derive(Clone, Copy)]
struct Located<'a> {
    address: usize,
    job: ExpertJob<'a>,
}

impl Gpu {
    /// The buffer of one of the placement's shared banks.
    pub(super) fn buffer_of(bank: usize) -> usize {
        TRANSIT + 1 + bank
    }

    /// The bytes of a shared bank that sequences leave to experts.
    pub fn expert_room(&self, bank: usize) -> u64 {
        let (recording, buffer) = (self.card.record(), Self::buffer_of(bank));
        4 * (recording.memory.capacity(buffer) - recording.state_words(buffer)) as u64
    }

    /// The bytes of sequences' state on the card.
    pub fn state_bytes(&self) -> u64 {
        let recording = self.card.record();
        (0..self.placement.banks.len())
            .map(|bank| 4 * recording.state_words(Self::buffer_of(bank)) as u64)
            .sum()
    }

    /// The experts that sequences have evicted since this was last called.
    pub fn take_evicted(&self) -> Vec<usize> {
        std::mem::take(&mut self.card.record().evicted)
    }

    pub fn evict(&self, bank: usize, key: usize) {
        self.card.record().experts[Self::buffer_of(bank)].remove(key);
    }

    /// Puts an expert's record in a shared bank and waits for it, unless there is no room.
    pub fn promote(&self, bank: usize, key: usize, record: &[u8]) -> bool {
        let buffer = Self::buffer_of(bank);
        let Some(block) = self.card.record().take(buffer, record.len() / 4, End::High) else {
            return false;
        };
        let mut parcel = self.card.parcel();
        parcel.push(&self.as_sent(record));
        let mut recording = self.card.record();
        recording.deliver(parcel, buffer, block.range.start, &[&block]);
        recording.submit();
        recording.experts[buffer].insert(key, block);
        drop(recording);
        self.card.counts.lock().promotions += 1;
        self.card.wait_for_parcels();
        self.failure().is_none()
    }

    fn as_sent<'a>(&self, record: &'a [u8]) -> std::borrow::Cow<'a, [u8]> {
        match self.card.driver.fault {
            Fault::Bit => record.iter().map(|byte| byte ^ 1).collect(),
            _ => record.into(),
        }
    }

    /// Begins a call, unless its input is too large. `on_card` is that input, if the card has it.
    pub fn expert_work(
        &self,
        shape: ExpertShape,
        input: &Activations,
        on_card: Option<&Rounded>,
    ) -> Option<ExpertWork<'_>> {
        let input = on_card.cloned().or_else(|| {
            let mut recording = self.card.record();
            (input.words().len() <= recording.workspace()).then_some(())?;
            let words = recording.try_rows(input.rows(), input.form().row_words(input.cols()))?;
            recording.upload(&words.block, input.words());
            Some(Rounded { words, form: input.form() })
        })?;
        Some(ExpertWork { gpu: self, shape, input, results: Mutex::default() })
    }

    /// Each token's weighted sum. `host` has every output row in its wire form, of which those that
    /// are not on the card go up.
    pub fn combine(
        &self,
        terms: &[Vec<Term>],
        width: usize,
        host: &[u8],
        on_card: &CardOutputs,
    ) -> Tensor {
        let count: usize = terms.iter().map(Vec::len).sum();
        let (row_bytes, mut places) = (host.len() / count, vec![NONE; count]);
        let is_packed = row_bytes < 4 * width;
        for (first, rows) in &on_card.0 {
            let flag = if is_packed { UNROUNDED } else { 0 };
            (0..rows.rows).for_each(|row| places[first + row] = rows.row(row) as u32 | flag);
        }
        let missed: Vec<usize> = (0..count).filter(|&row| places[row] == NONE).collect();
        let mut words = vec![0; missed.len() * row_bytes / 4];
        for (&row, out) in
            missed.iter().zip(bytemuck::cast_slice_mut(&mut words).chunks_mut(row_bytes))
        {
            out.copy_from_slice(&host[row * row_bytes..][..row_bytes]);
        }
        let mut recording = self.card.record();
        let uploaded = recording.uploaded(row_bytes / 4, &words);
        for (index, row) in missed.into_iter().enumerate() {
            places[row] = uploaded.row(index) as u32 | if is_packed { PACKED } else { 0 };
        }
        let mut reads: Vec<&Block> = on_card.0.iter().map(|(_, rows)| &*rows.block).collect();
        reads.push(&uploaded.block);
        let (out, most) =
            (recording.rows(terms.len(), width), terms.iter().map(Vec::len).max().unwrap_or(1));
        let band = (recording.arg_limit() / (4 * most)).max(1);
        for (first, terms) in (0..).step_by(band).zip(terms.chunks(band)) {
            let listed = terms.iter().flat_map(|own| {
                (0..most).flat_map(|index| {
                    own.get(index)
                        .map_or([NONE; 2], |term| [places[term.output_row], term.weight.to_bits()])
                })
            });
            let args = words![out.row(first), width, most].into_iter().chain(listed);
            recording.instruct(
                instruction(Opcode::Combine, terms.len(), args),
                Access { reads: &reads, writes: &[&out.block] },
            );
        }
        Tensor::on_card(out)
    }
}

impl ExpertWork<'_> {
    /// Runs the experts, given by key, that a shared bank still holds, and says which those were.
    pub fn run_cached(&self, bank: usize, jobs: &[(usize, ExpertJob)]) -> Vec<bool> {
        let (mut recording, buffer) = (self.gpu.card.record(), Gpu::buffer_of(bank));
        let blocks: Vec<_> = jobs
            .iter()
            .map(|(key, _)| recording.experts[buffer].blocks.get(key).cloned())
            .collect();
        let held = || {
            blocks.iter().zip(jobs).filter_map(|(block, (_, job))| Some((&**block.as_ref()?, *job)))
        };
        let located: Vec<_> =
            held().map(|(block, job)| Located { address: block.range.start, job }).collect();
        let ran = self
            .run(
                &mut recording,
                buffer,
                &located,
                &held().map(|(block, _)| block).collect::<Vec<_>>(),
            )
            .is_some();
        self.gpu.card.counts.lock().expert_hits += if ran { located.len() as u64 } else { 0 };
        blocks.iter().map(|block| ran && block.is_some()).collect()
    }

    /// The most records that [`Self::run_streamed`] takes at once.
    pub fn records_per_parcel(&self, record_bytes: usize) -> usize {
        self.gpu.card.sizes.parcel as usize / record_bytes
    }

    /// Sends records through the card and starts them, and says whether that could be done.
    pub fn run_streamed(&self, jobs: &[(&[u8], ExpertJob)]) -> bool {
        let mut parcel = self.gpu.card.parcel();
        let located: Vec<_> = jobs
            .iter()
            .map(|&(record, job)| Located { address: parcel.push(&self.gpu.as_sent(record)), job })
            .collect();
        let mut recording = self.gpu.card.record();
        let transit = Arc::clone(&recording.transit);
        recording.deliver(parcel, TRANSIT, 0, &[&transit]);
        let ran = self.run(&mut recording, TRANSIT, &located, &[&transit]).is_some();
        recording.submit();
        self.gpu.card.counts.lock().experts_streamed += if ran { jobs.len() as u64 } else { 0 };
        ran
    }

    /// Records jobs in batches that fit the scratch buffer.
    fn run(
        &self,
        recording: &mut Recording,
        bank: usize,
        jobs: &[Located],
        weights: &[&Block],
    ) -> Option<()> {
        let (ExpertShape { width, inner, .. }, scratch) =
            (self.shape, recording.memory.capacity(SCRATCH));
        let most = (scratch / 8 / (width + 5 * inner)).max(1);
        let pieces = jobs.iter().flat_map(|&Located { address, job }| {
            let pieces = (job.first_output..).step_by(most).zip(job.rows.chunks(most));
            pieces.map(move |(first_output, rows)| Located {
                address,
                job: ExpertJob { rows, first_output },
            })
        });
        let (mut pieces, mut results) = (pieces.peekable(), self.results.lock());
        while let Some(first) = pieces.next() {
            let (mut pairs, mut batch) = (first.job.rows.len(), vec![first]);
            while let Some(next) = pieces.next_if(|next| pairs + next.job.rows.len() <= most) {
                pairs += next.job.rows.len();
                batch.push(next);
            }
            // What a batch needs while it runs must be free, or the card would fail for it.
            let needed = pairs * (width + 5 * inner);
            if recording.workspace() < needed.max(scratch / 12) {
                self.drain(recording, &mut results).ok()?;
            }
            let out = (2 * recording.workspace() >= needed)
                .then(|| self.record(recording, bank, &batch, weights))??;
            let mut next = 0;
            for Located { job, .. } in batch {
                results.on_card.0.push((job.first_output, out.band(next..next + job.rows.len())));
                next += job.rows.len();
            }
        }
        self.gpu.failure().is_none().then_some(())
    }

    fn record(
        &self,
        recording: &mut Recording,
        bank: usize,
        jobs: &[Located],
        weights: &[&Block],
    ) -> Option<CardRows> {
        let ExpertShape { formats, offsets, biases, width, inner, activation } = self.shape;
        let (Rounded { words: input, form }, pairs) =
            (&self.input, jobs.iter().map(|own| own.job.rows.len()).sum());
        let firsts = || {
            jobs.iter().scan(0, |next, own| {
                Some((std::mem::replace(next, *next + own.job.rows.len()), own))
            })
        };
        let panels = |own: &Located, which: usize, rows| Panels {
            bank,
            address: own.address + offsets[which] / 4,
            rows,
        };
        let add_biases = |recording: &mut Recording, x: &CardRows, skipped: usize| {
            let Some(offset) = biases else { return };
            let of_rows = |own: &Located| {
                std::iter::repeat_n((own.address + offset / 4 + skipped) as u32, own.job.rows.len())
            };
            let addresses: Vec<_> = jobs.iter().flat_map(of_rows).collect();
            recording.add_biases(x, bank, &addresses, weights);
        };
        let (out, both) =
            (recording.try_rows(pairs, width)?, recording.try_rows(pairs, 2 * inner)?);
        let products = firsts().flat_map(|(first, own)| {
            [0, 1].map(|which| Product {
                matmul: Matmul::new(formats[which], *form),
                weights: panels(own, which, inner),
                cols: width,
                input: Strided { address: input.address, stride: input.width },
                tokens: own.job.rows.len(),
                listed: Some(own.job.rows),
                out: Strided { address: both.row(first) + which * inner, stride: both.width },
                flushes: false,
            })
        });
        let reads = [weights, &[&input.block]].concat();
        recording.multiply(
            &products.collect::<Vec<_>>(),
            Access { reads: &reads, writes: &[&both.block] },
        );
        add_biases(recording, &both, 0);

        let activated = recording.try_rows(pairs, inner)?;
        recording.glu(activation, &activated, both.flat(), both.flat().skip(inner));
        drop(both);
        let form = formats[2].input_form(form.precision == Precision::F32);
        let input = recording.round(&activated, Heads::whole(&activated), form);
        let products = firsts().map(|(first, own)| Product {
            matmul: Matmul::new(formats[2], form),
            weights: panels(own, 2, width),
            cols: inner,
            input: Strided { address: input.row(first), stride: input.width },
            tokens: own.job.rows.len(),
            listed: None,
            out: Strided { address: out.row(first), stride: width },
            flushes: biases.is_none(),
        });
        let reads = [weights, &[&input.block]].concat();
        recording.multiply(
            &products.collect::<Vec<_>>(),
            Access { reads: &reads, writes: &[&out.block] },
        );
        add_biases(recording, &out, 2 * inner);
        Some(out)
    }

    /// Rows in their wire form, which is bf16 unless the input is f32.
    fn wire_form(&self, recording: &mut Recording, rows: &CardRows) -> CardRows {
        if self.input.form.precision == Precision::F32 {
            return rows.clone();
        }
        let packed = recording.rows(rows.rows, rows.width / 2);
        recording.pack_bf16(rows, &packed);
        packed
    }

    fn drain(&self, recording: &mut Recording, results: &mut Results) -> Result<()> {
        let all = std::mem::take(&mut results.on_card.0);
        // The runs of one batch lie together, and are packed as one.
        let batches: Vec<_> = all.chunk_by(|a, b| Arc::ptr_eq(&a.1.block, &b.1.block)).collect();
        let mut rest = &batches[..];
        while !rest.is_empty() {
            let mut packed = Vec::new();
            while let Some(runs) = rest.get(packed.len()) {
                let whole = CardRows {
                    rows: runs.iter().map(|(_, rows)| rows.rows).sum(),
                    ..runs[0].1.clone()
                };
                if !packed.is_empty() && whole.words() > 2 * recording.workspace() {
                    break;
                }
                packed.push(self.wire_form(recording, &whole));
            }
            let contents = recording.read(&packed.iter().collect::<Vec<_>>())?;
            for ((runs, packed), words) in rest.iter().zip(&packed).zip(contents) {
                let mut words = &words[..];
                results.read.extend(runs.iter().map(|(first_output, rows)| ReadRows {
                    first_output: *first_output,
                    words: words.split_off(..rows.rows * packed.width).unwrap_or_default().to_vec(),
                }));
            }
            rest = &rest[packed.len()..];
        }
        Ok(())
    }

    /// Fails the card, at its next read-back, unless its output row equals the CPU's `wire` form.
    pub fn expect(&self, output_row: usize, wire: &[u8]) {
        let (mut recording, expected) =
            (self.gpu.card.record(), bytemuck::pod_collect_to_vec(wire));
        let results = self.results.lock();
        if let Some((_, rows)) = results.on_card.0.iter().find(|(first, _)| *first == output_row) {
            let row = self.wire_form(&mut recording, &rows.band(0..1));
            recording.expect(row, expected);
        } else if let Some(read) = results.read.iter().find(|read| read.first_output == output_row)
        {
            recording.compare(&expected, &read.words[..expected.len()]);
        }
    }

    /// Ends the call. What was computed stays on the card if `keep` is set, as far as there is room.
    pub fn finish(self, keep: bool) -> Result<(CardOutputs, Vec<ReadRows>)> {
        let mut results = std::mem::take(&mut *self.results.lock());
        if !keep {
            self.drain(&mut self.gpu.card.record(), &mut results)?;
        }
        self.gpu.card.driver.check().map(|()| (results.on_card, results.read))
    }
}
