//! Recording the operations that write a sequence's state. `state.wgsl` and `delta_rule.wgsl` run them.

use std::ops::Range;
use std::sync::Arc;

use super::card::Recording;
use super::codes::{Function, Number, Opcode, Reduction, words};
use super::instructions::{Map, Operand, Reduce, instruction};
use super::kernel::Kernel;
use super::memory::{Block, CardRows};
use super::schedule::{Access, Instruction, Job};
use crate::kv_cache::KvShape;
use crate::ops::{ConvOutput, ConvShape, DeltaShape, PoolShape};

/// The delta rule's kernel keeps this many key channels in a thread, and has as many threads.
pub const DELTA_WIDTH: usize = 128;

/// One sequence's rows, and its state or its table of pages.
pub struct CardSegment {
    pub rows: Range<usize>,
    pub first_position: usize,
    pub state: Arc<Block>,
}

impl CardSegment {
    fn words(&self) -> [u32; 4] {
        words![self.rows.start, self.rows.end, self.first_position, self.state.range.start]
    }
}

fn states(segments: &[CardSegment]) -> impl Iterator<Item = &Block> {
    segments.iter().map(|segment| &*segment.state)
}

/// An instruction whose arguments end in the list of segments.
fn with_segments(
    opcode: Opcode,
    rows: usize,
    args: &[u32],
    segments: &[CardSegment],
) -> Instruction {
    let args = args.iter().copied().chain(segments.iter().flat_map(CardSegment::words));
    Instruction { bank: Some(segments[0].state.buffer), ..instruction(opcode, rows, args) }
}

/// The delta rule's inputs, which it overwrites, and its learned vectors.
pub struct Delta {
    pub shape: DeltaShape,
    pub queries: CardRows,
    pub keys: CardRows,
    pub values: CardRows,
    pub decays: CardRows,
    pub betas: CardRows,
    pub rates: CardRows,
    pub bias: CardRows,
    pub lower_bound: Option<f32>,
}

impl Recording<'_> {
    /// A segment's position is that of its first new entry. `pages` are those that are written.
    pub fn kv_append(
        &mut self,
        shape: &KvShape,
        entries: &CardRows,
        segments: &[CardSegment],
        pages: &[Arc<Block>],
    ) {
        assert_eq!(entries.width, shape.heads * shape.width);
        let args = words![
            entries.address,
            shape.heads,
            shape.width,
            shape.card_entry_words(),
            Number::from(shape.element)
        ];
        let writes: Vec<&Block> =
            states(segments).chain(pages.iter().map(|page| &**page)).collect();
        let append = with_segments(Opcode::KvAppend, entries.rows, &args, segments);
        self.instruct(append, Access { reads: &[&entries.block], writes: &writes });
    }

    /// Keeps each sequence's last `reach` rows, each at its position modulo that.
    fn save_recent(&mut self, x: &CardRows, reach: usize, segments: &[CardSegment]) {
        let save =
            with_segments(Opcode::SaveRecent, x.rows, &words![x.address, x.width, reach], segments);
        self.instruct(
            save,
            Access { reads: &[&x.block], writes: &states(segments).collect::<Vec<_>>() },
        );
    }

    pub fn conv1d(
        &mut self,
        shape: ConvShape,
        weights: &CardRows,
        x: &CardRows,
        segments: &[CardSegment],
    ) {
        let sums = self.rows(x.rows, x.width);
        let args = words![
            x.address,
            x.width,
            shape.reach(),
            sums.address,
            weights.address,
            shape.taps,
            shape.dilation
        ];
        let crosses_rows = segments.len() < x.rows;
        let convolve = Instruction {
            crosses_rows,
            ..with_segments(Opcode::Convolve, x.rows, &args, segments)
        };
        let reads: Vec<&Block> = states(segments).chain([&*x.block, &weights.block]).collect();
        self.instruct(convolve, Access { reads: &reads, writes: &[&sums.block] });
        self.save_recent(x, shape.reach(), segments);
        match shape.output {
            ConvOutput::Silu => self.map(Map::new(Function::Swiglu, x), &[sums.flat()]),
            ConvOutput::AddInput => self.add_scaled(x, 1.0, sums.flat()),
        }
    }

    /// A row of `tokens` has a token's values and then its gates.
    pub fn pool(
        &mut self,
        shape: PoolShape,
        tokens: &CardRows,
        segments: &[CardSegment],
    ) -> CardRows {
        let PoolShape { group, width, .. } = shape;
        let completed = segments.iter().flat_map(|segment| {
            let groups = segment.first_position / group
                ..(segment.first_position + segment.rows.len()) / group;
            groups.map(|index| [&[(index * group) as u32][..], &segment.words()].concat())
        });
        let completed: Vec<Vec<u32>> = completed.collect();
        let out = self.rows(completed.len(), width);
        let reads: Vec<&Block> = states(segments).chain([&*tokens.block]).collect();
        let most = self.arg_limit() / 8;
        for (first, listed) in (0..).step_by(most).zip(completed.chunks(most)) {
            let own = words![
                tokens.address,
                width,
                shape.input_width(),
                group,
                shape.reach(),
                out.row(first)
            ];
            let pool =
                instruction(Opcode::Pool, listed.len(), own.into_iter().chain(listed.concat()));
            let pool =
                Instruction { bank: Some(segments[0].state.buffer), crosses_rows: true, ..pool };
            self.instruct(pool, Access { reads: &reads, writes: &[&out.block] });
        }
        self.save_recent(tokens, shape.reach(), segments);
        out
    }

    pub fn delta_rule(&mut self, op: &Delta, segments: &[CardSegment]) -> CardRows {
        let Delta { shape, queries, keys, values, decays, betas, rates, bias, lower_bound } = op;
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = *shape;
        assert_eq!(
            [queries.width, values.width, betas.width],
            [shape.key_width(), shape.value_width(), value_heads]
        );
        for (x, numerator) in [(queries, 1.0 / (key_dim as f32).sqrt()), (keys, 1.0)] {
            let epsilon = DeltaShape::LENGTH_EPSILON;
            let length =
                Reduce { numerator, epsilon, ..Reduce::new(Reduction::InverseLength, x, key_dim) };
            let factors = self.reduce(length, x.flat(), x.flat());
            self.map(
                Map::new(Function::Multiply, x).in_groups(key_dim),
                &[x.flat(), factors.flat().per_group(1)],
            );
        }
        let alignments =
            self.reduce(Reduce::new(Reduction::Dot, keys, key_dim), queries.flat(), keys.flat());
        let function =
            if lower_bound.is_some() { Function::BoundedDecay } else { Function::SoftplusDecay };
        let per_head = decays.width / value_heads;
        let decay = Map {
            setting: lower_bound.unwrap_or(0.0),
            ..Map::new(function, decays).in_groups(per_head)
        };
        let inputs: [Operand; 3] = [decays.flat(), bias.shared(), rates.shared().per_group(1)];
        self.map(decay, &inputs);

        let out = self.rows(values.rows, values.width);
        let tensors = [queries, keys, values, decays, betas, &alignments];
        let reads = tensors.map(|rows| &*rows.block);
        let writes: Vec<&Block> = states(segments).chain([&*out.block]).collect();
        // Tokens follow one another, so each counts for more than its multiply-adds.
        let token_work = 32 * shape.state_values();
        let longest = segments.iter().map(|segment| segment.rows.len()).max().unwrap_or(0);
        let wave = (self.card.work_limit / token_work).max(1);
        for done in (0..longest).step_by(wave) {
            let job = |CardSegment { rows, state, .. }: &CardSegment| {
                let (first, end) = (rows.start + done, rows.end.min(rows.start + done + wave));
                let own = words![
                    out.address,
                    state.range.start,
                    first,
                    end,
                    key_heads,
                    value_heads,
                    key_dim,
                    value_dim,
                    per_head
                ];
                let args = [&tensors.map(|rows| rows.address as u32)[..], &own].concat();
                Job {
                    groups: if first < end {
                        value_heads * value_dim.div_ceil(DELTA_WIDTH)
                    } else {
                        0
                    },
                    args,
                }
            };
            let (bank, jobs) = (Some(segments[0].state.buffer), segments.iter().map(job).collect());
            let work = token_work * wave.min(longest - done);
            self.dispatch(
                Kernel::DeltaRule,
                bank,
                jobs,
                work,
                Access { reads: &reads, writes: &writes },
            );
        }
        out
    }
}
