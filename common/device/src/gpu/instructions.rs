//! Writing the row instructions that need no sequence. `rows.wgsl` and `elementwise.wgsl` read them.

use coli_kernels::format::rotation_segments;
use coli_kernels::{Activation, Form, Precision};

use super::card::{Recording, Table};
use super::codes::{Addressing, Function, Opcode, Reduction, words};
use super::memory::{Block, CardRows};
use super::schedule::{Access, Instruction};

/// Where an instruction finds one of its values. A row is cut into groups of one size.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    block: Option<&'a Block>,
    address: usize,
    row_stride: usize,
    /// The distance from one group to the next.
    step: usize,
    addressing: Addressing,
}

impl CardRows {
    /// Each value at its own place in the row.
    pub fn flat(&self) -> Operand<'_> {
        let (block, addressing) = (Some(&*self.block), Addressing::Flat);
        Operand { block, address: self.address, row_stride: self.width, step: 0, addressing }
    }

    /// The same values for every row.
    pub fn shared(&self) -> Operand<'_> {
        Operand { row_stride: 0, ..self.flat() }
    }
}

impl Operand<'_> {
    pub fn constant(value: f32) -> Self {
        let address = value.to_bits() as usize;
        Self { block: None, address, row_stride: 0, step: 0, addressing: Addressing::Constant }
    }

    pub fn skip(self, values: usize) -> Self {
        Self { address: self.address + values, ..self }
    }

    /// The groups lie `step` apart.
    pub fn strided(self, step: usize) -> Self {
        Self { step, addressing: Addressing::Strided, ..self }
    }

    /// A whole group shares one value, and the groups' values lie `step` apart.
    pub fn per_group(self, step: usize) -> Self {
        Self { step, addressing: Addressing::PerGroup, ..self }
    }

    fn words(self) -> impl Iterator<Item = u32> {
        let kind = (self.addressing as usize) << 30;
        let (words, count) = match self.addressing {
            Addressing::Constant => (words![kind, self.address, 0], 2),
            Addressing::Flat => (words![kind | self.address, self.row_stride, 0], 2),
            _ => (words![kind | self.address, self.row_stride, self.step], 3),
        };
        words.into_iter().take(count)
    }
}

/// An instruction that sets values to a function of others.
#[derive(Clone, Copy)]
pub struct Map<'a> {
    pub function: Function,
    pub out: Operand<'a>,
    pub rows: usize,
    pub count: usize,
    pub group: usize,
    /// This is false where the CPU keeps the value in a register, for a further step.
    pub flushes: bool,
    /// A function's last constant.
    pub setting: f32,
    /// The products that a multiply-add sums, and the distances between each factor's terms.
    pub terms: usize,
    pub term_strides: [usize; 2],
}

impl<'a> Map<'a> {
    pub fn new(function: Function, out: &'a CardRows) -> Self {
        Self {
            function,
            out: out.flat(),
            rows: out.rows,
            count: out.width,
            group: out.width,
            flushes: true,
            setting: 0.0,
            terms: 1,
            term_strides: [0; 2],
        }
    }

    pub fn in_groups(self, group: usize) -> Self {
        Self { group, ..self }
    }

    pub fn unflushed(self) -> Self {
        Self { flushes: false, ..self }
    }
}

/// An instruction that gives each group of a row one number, made from a dot product.
#[derive(Clone, Copy)]
pub struct Reduce {
    pub kind: Reduction,
    pub rows: usize,
    pub groups: usize,
    pub group: usize,
    /// What an inverse is multiplied by.
    pub numerator: f32,
    pub epsilon: f32,
}

impl Reduce {
    pub fn new(kind: Reduction, x: &CardRows, group: usize) -> Self {
        Self { kind, rows: x.rows, groups: x.width / group, group, numerator: 1.0, epsilon: 0.0 }
    }
}

/// The values that a matmul takes from each row: the first `cols` of each of its heads.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub cols: usize,
}

impl Heads {
    pub fn whole(x: &CardRows) -> Self {
        Self { count: 1, cols: x.width }
    }
}

/// An instruction that stays within its row and uses no bank.
pub fn instruction(
    opcode: Opcode,
    rows: usize,
    args: impl IntoIterator<Item = u32>,
) -> Instruction {
    let mut words: Vec<u32> = [0].into_iter().chain(args).collect();
    words[0] = opcode as u32 | (words.len() as u32) << 8;
    Instruction { rows, bank: None, words, crosses_rows: false }
}

impl Recording<'_> {
    pub fn map(&mut self, map: Map, inputs: &[Operand]) {
        let kind = map.function as usize | inputs.len() << 8 | usize::from(map.flushes) << 10;
        let sums = map.function == Function::MultiplyAdd;
        let last = if sums { map.terms as u32 } else { map.setting.to_bits() };
        let operands = [&map.out].into_iter().chain(inputs).flat_map(|operand| operand.words());
        let strides =
            map.term_strides.into_iter().filter(|_| map.terms > 1).map(|stride| stride as u32);
        let args =
            words![kind, map.count, map.group, last].into_iter().chain(operands).chain(strides);
        let reads: Vec<_> = inputs.iter().filter_map(|input| input.block).collect();
        let access = Access { reads: &reads, writes: map.out.block.as_slice() };
        self.instruct(instruction(Opcode::Map, map.rows, args), access);
    }

    /// `x += scale * other`
    pub fn add_scaled(&mut self, x: &CardRows, scale: f32, other: Operand) {
        self.map(Map::new(Function::MultiplyAdd, x), &[x.flat(), other, Operand::constant(scale)]);
    }

    pub fn glu(&mut self, activation: Activation, out: &CardRows, gate: Operand, up: Operand) {
        match activation {
            Activation::Silu => self.map(Map::new(Function::Swiglu, out), &[gate, up]),
            Activation::ClampedSilu { limit } => {
                self.map(
                    Map::new(Function::ClampedSwiglu, out),
                    &[gate, up, Operand::constant(limit)],
                );
            }
            Activation::Situ { gate_cap, up_cap } => {
                let map = Map { setting: up_cap, ..Map::new(Function::Situ, out) };
                self.map(map, &[gate, up, Operand::constant(gate_cap)]);
            }
            Activation::OffsetSwiglu { limit, alpha } => {
                let map = Map { setting: alpha, ..Map::new(Function::OffsetSwiglu, out) };
                self.map(map, &[gate, up, Operand::constant(limit)]);
            }
            Activation::Geglu => self.map(Map::new(Function::Geglu, out), &[gate, up]),
        }
    }

    /// The results are not flushed.
    pub fn reduce(&mut self, reduce: Reduce, a: Operand, b: Operand) -> CardRows {
        let Reduce { kind, rows, groups, group, numerator, epsilon } = reduce;
        let out = self.rows(rows, groups);
        let own = words![kind, groups, group, numerator.to_bits(), epsilon.to_bits(), out.address];
        let args = own.into_iter().chain(a.words()).chain(b.words());
        let reads: Vec<_> = a.block.into_iter().chain(b.block).collect();
        self.instruct(
            instruction(Opcode::Reduce, rows, args),
            Access { reads: &reads, writes: &[&out.block] },
        );
        out
    }

    /// What RMSNorm multiplies each group by.
    pub fn inverse_rms(&mut self, x: &CardRows, group: usize, epsilon: f32) -> CardRows {
        self.reduce(
            Reduce { epsilon, ..Reduce::new(Reduction::InverseRms, x, group) },
            x.flat(),
            x.flat(),
        )
    }

    pub fn gather(&mut self, x: &CardRows, rows: &[usize]) -> CardRows {
        let out = self.rows(rows.len(), x.width);
        let most = self.arg_limit() / 2;
        for (first, rows) in (0..).step_by(most).zip(rows.chunks(most)) {
            let listed = rows.iter().map(|&row| row as u32);
            let args = words![x.address, x.width, out.row(first)].into_iter().chain(listed);
            let gather =
                Instruction { crosses_rows: true, ..instruction(Opcode::Gather, rows.len(), args) };
            self.instruct(gather, Access { reads: &[&x.block], writes: &[&out.block] });
        }
        out
    }

    /// Adds to each row the values at its own address in a bank, where they lie within `blocks`.
    pub fn add_biases(&mut self, x: &CardRows, bank: usize, addresses: &[u32], blocks: &[&Block]) {
        let most = self.arg_limit() / 2;
        for (first, addresses) in (0..).step_by(most).zip(addresses.chunks(most)) {
            let args = words![x.row(first), x.width].into_iter().chain(addresses.iter().copied());
            let add = instruction(Opcode::AddBiases, addresses.len(), args);
            let access = Access { reads: blocks, writes: &[&x.block] };
            self.instruct(Instruction { bank: Some(bank), ..add }, access);
        }
    }

    /// Rounds each head of `x` to the words of [`coli_kernels::Activations`], head after head.
    pub fn round(&mut self, x: &CardRows, heads: Heads, form: Form) -> CardRows {
        let x = &if form.rotated { self.rotated(x, heads) } else { x.clone() };
        let head_dim = x.width / heads.count;
        if form.precision == Precision::F32 && head_dim == heads.cols {
            return x.clone();
        }
        let out = self.rows(x.rows, heads.count * form.row_words(heads.cols));
        if let Precision::Int8 { block } = form.precision {
            let args =
                words![x.address, x.width, heads.count, head_dim, heads.cols, block, out.address];
            let access = Access { reads: &[&x.block], writes: &[&out.block] };
            self.instruct(instruction(Opcode::RoundInt8, x.rows, args), access);
        } else {
            let function =
                if form.precision == Precision::Bf16 { Function::ToBf16 } else { Function::Copy };
            self.map(Map::new(function, &out).in_groups(heads.cols), &[x.flat().strided(head_dim)]);
        }
        out
    }

    fn rotated(&mut self, x: &CardRows, Heads { count, cols }: Heads) -> CardRows {
        let signs = || rotation_segments(cols).flatten().map(f32::to_bits).collect();
        let (signs, out) =
            (self.table(Table::Rotation(cols), signs), self.rows(x.rows, count * cols));
        let inputs = [x.flat().strided(x.width / count), signs.shared().strided(0)];
        self.map(Map::new(Function::Multiply, &out).in_groups(cols).unflushed(), &inputs);
        let mut address = out.address;
        for segment in rotation_segments(cols) {
            let args = words![address, out.width, count, cols, segment.len()];
            self.instruct(
                instruction(Opcode::Hadamard, x.rows, args),
                Access { reads: &[], writes: &[&out.block] },
            );
            address += segment.len();
        }
        self.map(Map::new(Function::Copy, &out), &[out.flat()]);
        out
    }

    /// Rounds rows of an even width to bf16, two values to a word.
    pub fn pack_bf16(&mut self, x: &CardRows, out: &CardRows) {
        let pack = instruction(Opcode::PackBf16, x.rows, words![x.address, x.width, out.address]);
        self.instruct(pack, Access { reads: &[&x.block], writes: &[&out.block] });
    }
}
