//! A matmul's input, quantised for its weight format. It travels between machines in this form too.

use anyhow::{Result, ensure};

use crate::cpu::vectorised;
use crate::format::{BLOCK_HEADER, Element, Form, Precision, UNIT, UNIT_ORDER, rotate};
use crate::rows::build_rows;
use crate::vector::{flush_all, narrow_bf16, widen_bf16};
use crate::{AlignedScratch, Rows, ThreadPool, scratch};

/// A batch of vectors in one [`Form`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Activations {
    form: Form,
    rows: usize,
    cols: usize,
    row_words: usize,
    words: Vec<u32>,
}

impl Activations {
    fn zeros(form: Form, rows: usize, cols: usize) -> Self {
        let row_words = form.row_words(cols);
        Self { form, rows, cols, row_words, words: vec![0; rows * row_words] }
    }

    #[track_caller]
    pub fn new(thread_pool: &ThreadPool, input: &Rows, form: Form) -> Self {
        let (rows, cols, row_words) = (input.len(), input.width(), form.row_words(input.width()));
        let words = build_rows(thread_pool, rows, row_words, cols, |index, words| {
            prepare_row(form, &input[index], words);
        });
        Self { form, rows, cols, row_words, words }
    }

    /// Rounds vectors of `cols` values in this thread's scratch, and lends them to `task`. A task
    /// with a short input of its own does that sooner than it waits for one thread to round them all.
    pub fn lend<'a, R>(
        input: impl ExactSizeIterator<Item = &'a [f32]>,
        cols: usize,
        form: Form,
        task: impl FnOnce(&Self) -> R,
    ) -> R {
        let (rows, row_words) = (input.len(), form.row_words(cols));
        let mut words: Vec<u32> = bytemuck::cast_vec(scratch::take(rows * row_words));
        words.resize(rows * row_words, 0);
        for (values, words) in input.zip(words.chunks_exact_mut(row_words)) {
            prepare_row(form, &values[..cols], words);
        }
        let rounded = Self { form, rows, cols, row_words, words };
        let result = task(&rounded);
        scratch::keep(bytemuck::cast_vec(rounded.words));
        result
    }

    /// Takes rows that a device has rounded, each of [`Form::row_words`].
    pub fn from_words(form: Form, cols: usize, words: Vec<u32>) -> Self {
        let row_words = form.row_words(cols);
        Self { form, rows: words.len() / row_words, cols, row_words, words }
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// Adds the rows of another batch of the same form.
    pub fn append(&mut self, other: &Self) {
        assert_eq!((self.form, self.cols), (other.form, other.cols));
        self.rows += other.rows;
        self.words.extend(&other.words);
    }

    pub fn form(&self) -> Form {
        self.form
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_words * 4
    }

    pub(crate) fn row(&self, row: usize) -> &[u32] {
        &self.words[row * self.row_words..][..self.row_words]
    }

    /// Appends one row's [`Form::wire_bytes`].
    pub fn write_row(&self, row: usize, wire: &mut Vec<u8>) {
        let words = self.row(row);
        match self.form.precision {
            Precision::F32 => wire.extend_from_slice(bytemuck::cast_slice(words)),
            Precision::Bf16 => {
                wire.extend(words.iter().flat_map(|word| ((word >> 16) as u16).to_le_bytes()))
            }
            Precision::Int8 { block } => {
                for block in words.chunks_exact(BLOCK_HEADER + usize::from(block) / 4) {
                    wire.extend_from_slice(&block[0].to_le_bytes());
                    wire.extend_from_slice(bytemuck::cast_slice(&block[BLOCK_HEADER..]));
                }
            }
        }
    }

    /// Reads rows written by [`Self::write_row`]. The bytes need not be trusted.
    pub fn from_wire(form: Form, cols: usize, wire: &[u8]) -> Result<Self> {
        if let Precision::Int8 { block } = form.precision {
            ensure!(matches!(block, 16 | 32 | 64), "activations in blocks of {block}");
        }
        let row_bytes = form.wire_bytes(cols);
        ensure!(
            cols > 0 && wire.len().is_multiple_of(row_bytes),
            "{} bytes of activations are no whole number of rows of {row_bytes}",
            wire.len()
        );
        let mut rounded = Self::zeros(form, wire.len() / row_bytes, cols);
        let words = &mut rounded.words[..];
        match form.precision {
            Precision::F32 => Element::F32.decode(wire, bytemuck::cast_slice_mut(words)),
            Precision::Bf16 => Element::Bf16.decode(wire, bytemuck::cast_slice_mut(words)),
            Precision::Int8 { block } => {
                let block = usize::from(block);
                for (words, wire) in words
                    .chunks_exact_mut(BLOCK_HEADER + block / 4)
                    .zip(wire.chunks_exact(4 + block))
                {
                    let (header, codes) = words.split_at_mut(BLOCK_HEADER);
                    bytemuck::cast_slice_mut(codes).copy_from_slice(&wire[4..]);
                    ensure!(!wire[4..].contains(&0x80), "an activation outside -127 to 127");
                    header.copy_from_slice(&[
                        u32::from_le_bytes(wire.as_chunks().0[0]),
                        half_sums(codes),
                    ]);
                }
            }
        }
        Ok(rounded)
    }
}

fn prepare_row(form: Form, values: &[f32], words: &mut [u32]) {
    if !form.rotated {
        return round_row(form.precision, values, words);
    }
    let mut row = AlignedScratch::new(values.len());
    row.copy_from_slice(values);
    rotate(&mut row);
    flush_all(&mut row);
    round_row(form.precision, &row, words);
}

fn round_row(precision: Precision, values: &[f32], words: &mut [u32]) {
    vectorised(
        #[inline(always)]
        || match precision {
            Precision::F32 => words.copy_from_slice(bytemuck::cast_slice(values)),
            Precision::Bf16 => {
                for (word, &value) in words.iter_mut().zip(values) {
                    *word = widen_bf16(narrow_bf16(value)).to_bits();
                }
            }
            Precision::Int8 { block: 64 } => round_blocks::<64>(values, words),
            Precision::Int8 { block: 32 } => round_blocks::<32>(values, words),
            Precision::Int8 { .. } => round_blocks::<16>(values, words),
        },
    );
}

#[inline(always)]
fn round_blocks<const BLOCK: usize>(values: &[f32], words: &mut [u32]) {
    let (blocks, tail) = values.as_chunks::<BLOCK>();
    let mut padded = [0.0; BLOCK];
    padded[..tail.len()].copy_from_slice(tail);
    for (index, words) in words.chunks_exact_mut(BLOCK_HEADER + BLOCK / 4).enumerate() {
        let block = blocks.get(index).unwrap_or(&padded);
        // As integers, magnitudes keep their order and a NaN is the largest, so it spreads.
        let largest = f32::from_bits(
            block.iter().fold(0, |max, value| max.max(value.to_bits() & 0x7fff_ffff)),
        );
        let inverse =
            if largest > 1e-30 && largest < f32::INFINITY { 127.0 / largest } else { 0.0 };
        let mut in_order = [0_i8; BLOCK];
        if inverse > 0.0 {
            for (code, value) in in_order.iter_mut().zip(block) {
                // The sum's low byte is the nearest integer, in two's complement.
                *code = (value * inverse + 12_582_912.0).to_bits() as i8;
            }
        }
        let (header, codes) = words.split_at_mut(BLOCK_HEADER);
        let units: &mut [[u8; UNIT]] = bytemuck::cast_slice_mut(&mut codes[..BLOCK / 4]);
        for (unit, in_order) in units.iter_mut().zip(in_order.as_chunks::<UNIT>().0) {
            for (code, column) in unit.iter_mut().zip(UNIT_ORDER) {
                *code = in_order[column] as u8;
            }
        }
        header.copy_from_slice(&[(largest / 127.0).to_bits(), half_sums(&codes[..BLOCK / 4])]);
    }
}

/// Computes the second word of a block's header; see [`BLOCK_HEADER`].
#[inline(always)]
fn half_sums(codes: &[u32]) -> u32 {
    let code = |word: u32, at: u32| (word << (24 - 8 * at)) as i32 >> 24;
    let sum =
        |at| codes.iter().map(|&word| code(word, at) + code(word, at + 1)).sum::<i32>() as u32;
    sum(0) & 0xffff | sum(2) << 16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(precision: Precision) -> Form {
        Form { precision, rotated: false }
    }

    #[test]
    fn the_wire_loses_nothing() {
        let input =
            Rows::from_values(100, (0..300).map(|i| (i as f32 * 0.7).sin() * 9.0).collect());
        let integers = [16, 32, 64].map(|block| Precision::Int8 { block });
        for precision in [Precision::F32, Precision::Bf16].into_iter().chain(integers) {
            let rounded = Activations::new(&ThreadPool::new(1), &input, form(precision));
            let mut wire = Vec::new();
            (0..3).for_each(|row| rounded.write_row(row, &mut wire));
            assert_eq!(wire.len(), 3 * form(precision).wire_bytes(100));
            assert_eq!(Activations::from_wire(form(precision), 100, &wire).unwrap(), rounded);
        }
    }

    #[test]
    fn malformed_wire_rows_are_refused() {
        let int8 = |block| form(Precision::Int8 { block });
        assert!(Activations::from_wire(int8(16), 16, &[0; 20]).is_ok());
        assert!(Activations::from_wire(int8(16), 16, &[0; 21]).is_err());
        assert!(Activations::from_wire(int8(16), 16, &[0x80; 20]).is_err());
        assert!(Activations::from_wire(int8(0), 16, &[0; 20]).is_err());
        assert!(Activations::from_wire(int8(16), 0, &[]).is_err());
    }
}
