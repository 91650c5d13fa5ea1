//! Repacking ggml's blocks into panels, all sixteen rows at a time.
//!
//! The offsets are those of each type's fields in its stored block. A *quad* is the four lines
//! that sixteen stored bytes become.

use std::array::from_fn;

use super::super::{PanelRows, nvfp4};
use super::Ggml;
use super::transpose::{AS_STORED, EVEN_ODD, NIBBLES, StoredRows};
use crate::cpu::{prefetch, vectorised_narrowly};
use crate::format::planar::{Line, add_shifted};
use crate::format::{LINE_BYTES, PANEL, Planar};

type Quad = [Line; 4];

/// Each of these pairs exchanges two bits of the numbers that a word's bits have. This list moves
/// bit `8 * unit + column` to `4 * column + unit`, as a plane of one bit has it.
const ONE_BIT_PLANE: [(u32, u32); 4] = [(0, 3), (1, 4), (2, 3), (3, 4)];
const TWO_BIT_PLANE: [(u32, u32); 3] = [(1, 4), (2, 4), (3, 4)];
/// These move the high bits of consecutive grid indices to the places of their low bytes.
const ONE_HIGH_BIT: [(u32, u32); 4] = [(3, 4), (2, 3), (1, 4), (0, 3)];
const TWO_HIGH_BITS: [(u32, u32); 2] = [(1, 3), (2, 4)];
const FOUR_HIGH_BITS: [(u32, u32); 2] = [(2, 4), (3, 4)];

pub(super) fn pack_panel(ggml: Ggml, rows: &PanelRows, panel: &mut [u8]) {
    let groups = if ggml == Ggml::Nvfp4 { nvfp4::write_header(rows.factor, panel) } else { panel };
    let mut block = Repacker { rows: &StoredRows::new(rows.weights), start: 0, out: groups };
    let block_bytes = ggml.kind().block_bytes;
    // Rows that were just read from a disk are in no cache, and the CPU cannot foresee the turns
    // among sixteen of them. So each block fetches its share of the next panel, and of the output.
    let (next_rows, share) = (rows.weights[PANEL - 1].as_ptr_range().end, PANEL * block_bytes);
    vectorised_narrowly(
        #[inline(always)]
        || {
            while !block.out.is_empty() {
                prefetch(next_rows.wrapping_add(PANEL * block.start), share);
                prefetch(block.out.as_ptr().wrapping_add(4096), share);
                block.repack(ggml);
                block.start += block_bytes;
            }
        },
    );
}

/// Reads one stored block of each row, and appends to a panel.
struct Repacker<'a> {
    rows: &'a StoredRows<'a>,
    /// Where the block starts in each row.
    start: usize,
    /// The part of the panel that is not written yet.
    out: &'a mut [u8],
}

impl Repacker<'_> {
    #[inline(always)]
    fn repack(&mut self, ggml: Ggml) {
        match ggml {
            Ggml::Q8_0 => {
                self.copy_halves(0);
                self.push(&self.read::<EVEN_ODD>(2));
                self.push(&self.read::<EVEN_ODD>(18));
            }
            Ggml::Q4_0 | Ggml::Planar(Planar::Iq4Nl) => {
                self.copy_halves(0);
                self.push(&self.nibbles(2));
            }
            Ggml::Mxfp4 => {
                self.push(&self.rows.items::<u8>(self.start));
                self.push(&self.nibbles(1));
            }
            Ggml::Nvfp4 => self.nvfp4(),
            Ggml::Planar(planar @ (Planar::Q4_1 | Planar::Q5_0 | Planar::Q5_1)) => {
                let (has_min, has_high) = (planar != Planar::Q5_0, planar != Planar::Q4_1);
                self.copy_halves(0);
                if has_min {
                    self.copy_halves(2);
                }
                let high_at = 2 + 2 * usize::from(has_min);
                self.push(&self.nibbles(high_at + 4 * usize::from(has_high)));
                if has_high {
                    self.push(&[move_bits(self.words(high_at)[0], ONE_BIT_PLANE)]);
                }
            }
            Ggml::Planar(Planar::Q2_0) => {
                self.copy_halves(0);
                for line in self.words(2) {
                    self.push(&[move_bits(line, TWO_BIT_PLANE)]);
                }
            }
            Ggml::Planar(Planar::Q1_0) => {
                self.copy_halves(0);
                for line in self.words(2) {
                    self.push(&[move_bits(line, ONE_BIT_PLANE)]);
                }
            }
            Ggml::Planar(Planar::Q2K) => self.q2_k(),
            Ggml::Planar(Planar::Q3K) => self.q3_k(),
            Ggml::Planar(planar @ (Planar::Q4K | Planar::Q5K)) => {
                self.q4_k_or_q5_k(planar == Planar::Q5K);
            }
            Ggml::Planar(Planar::Q6K) => self.q6_k(),
            Ggml::Planar(Planar::Iq4Xs) => self.iq4_xs(),
            Ggml::Planar(Planar::Iq3Xxs) => self.iq3_xxs(),
            Ggml::Planar(Planar::Iq3S) => self.iq3_s(),
            Ggml::Planar(Planar::Iq2Xxs) => self.iq2_xxs(),
            Ggml::Planar(Planar::Iq2Xs) => self.iq2_xs(),
            Ggml::Planar(Planar::Iq2S) => self.iq2_s(),
            Ggml::Planar(Planar::Iq1S) => self.iq1_s(),
            Ggml::Planar(Planar::Iq1M) => self.iq1_m(),
        }
    }

    #[inline(always)]
    fn nvfp4(&mut self) {
        let scales = self.words(0)[0];
        for pair in 0..2 {
            let nibbles = self.nibbles(4 + 16 * pair);
            for group in 0..2 {
                // ggml's E4M3 has no sign, and reads the NaN as zero.
                let bytes = each(scales, |word| word >> (16 * pair + 8 * group) & 255);
                self.push_bytes(each(bytes, |byte| if byte == 127 { 0 } else { byte & 127 }));
                self.push(&[nibbles[group], nibbles[2 + group]]);
            }
        }
    }

    #[inline(always)]
    fn q2_k(&mut self) {
        let head = self.words(68)[3];
        self.push_scale_and_subtracted_min(head);
        self.push_fields(&self.words(0), 0);
        let blocks = self.take_blocks(2);
        self.write_plane::<2, 32>(16, blocks, 0);
    }

    #[inline(always)]
    fn q3_k(&mut self) {
        self.copy_halves(108);
        let [_, first, second, high] = self.words(92);
        let scales: Quad = from_fn(|quarter| {
            zip([first, second][quarter % 2], high, |low, high| {
                low >> (quarter / 2 * 4) & 0x0f0f_0f0f | (high >> (2 * quarter) & 0x0303_0303) << 4
            })
        });
        self.push_fields(&scales, 32);
        let blocks = self.take_blocks(3);
        self.write_plane::<2, 32>(32, blocks, 0);
        self.write_plane::<1, 32>(0, blocks, 2);
    }

    #[inline(always)]
    fn q4_k_or_q5_k(&mut self, fifth_bit: bool) {
        let [head, scales, mins, rest] = self.words(0);
        self.push_scale_and_subtracted_min(head);
        for half in 0..2 {
            let six_bits = |first: Line, shift: u32| {
                zip(first, rest, |first, rest| match half {
                    0 => first & 0x3f3f_3f3f,
                    _ => rest >> shift & 0x0f0f_0f0f | first >> 2 & 0x3030_3030,
                })
            };
            let (scales, mins) = (six_bits(scales, 0), six_bits(mins, 4));
            for byte in 0..4 {
                self.push_bytes(each(scales, |word| word >> (8 * byte)));
                self.push_bytes(each(mins, |word| word >> (8 * byte)));
            }
        }
        let blocks = self.take_blocks(4 + usize::from(fifth_bit));
        self.write_plane::<4, 32>(if fifth_bit { 48 } else { 16 }, blocks, 0);
        if fifth_bit {
            self.write_plane::<1, 32>(16, blocks, 4);
        }
    }

    #[inline(always)]
    fn q6_k(&mut self) {
        self.copy_halves(208);
        self.push_fields(&self.words(192), 0);
        let blocks = self.take_blocks(6);
        self.write_plane::<4, 64>(0, blocks, 0);
        self.write_plane::<2, 32>(128, blocks, 4);
    }

    #[inline(always)]
    fn iq4_xs(&mut self) {
        let [head, low, ..] = self.words(0);
        self.push_halves(head);
        for block in 0..8 {
            self.push_bytes(zip(low, head, |low, head| {
                (low >> (4 * block) & 15 | (head >> (16 + 2 * block) & 3) << 4).wrapping_sub(32)
            }));
        }
        for block in 0..8 {
            self.push(&self.nibbles(8 + 16 * block));
        }
    }

    #[inline(always)]
    fn iq3_xxs(&mut self) {
        self.copy_halves(0);
        let words = self.eight_words(66);
        self.push_scales_of_words(&words);
        for (pair, words) in words.chunks_exact(2).enumerate() {
            for (indices, &word) in self.words(2 + 16 * pair).chunks_exact(2).zip(words) {
                self.push(indices);
                self.push(&[signs_of_word(word)]);
            }
        }
    }

    #[inline(always)]
    fn iq3_s(&mut self) {
        self.copy_halves(0);
        self.push_fields(&self.words(94)[3..], 0);
        for &high in &self.words(66)[..2] {
            self.push(&[move_bits(high, ONE_HIGH_BIT)]);
        }
        for (pair, signs) in self.eight_words(74).chunks_exact(2).enumerate() {
            for (indices, &signs) in self.words(2 + 16 * pair).chunks_exact(2).zip(signs) {
                self.push(indices);
                self.push(&[move_bits(signs, ONE_BIT_PLANE)]);
            }
        }
    }

    #[inline(always)]
    fn iq2_xxs(&mut self) {
        self.copy_halves(0);
        let lines = [self.eight_words(2), self.eight_words(34)];
        let blocks = lines.as_flattened().as_chunks::<2>().0;
        self.push_scales_of_words(&from_fn(|block| blocks[block][1]));
        for &[indices, word] in blocks {
            self.push(&[indices, signs_of_word(word)]);
        }
    }

    #[inline(always)]
    fn iq2_xs(&mut self) {
        self.copy_halves(0);
        self.push_fields(&self.words(58)[2..], 0);
        let lines: [Quad; 4] = from_fn(|pair| self.read::<EVEN_ODD>(2 + 16 * pair));
        let blocks = lines.as_flattened().as_chunks::<2>().0;
        let mut high = [0; PANEL];
        for (block, &[_, upper]) in blocks.iter().enumerate() {
            add_shifted(&mut high, each(upper, |bytes| bytes & 0x0101_0101), block);
        }
        self.push(&[high]);
        for &[lower, upper] in blocks {
            self.push(&[lower, sign_plane(each(upper, |bytes| bytes >> 1 & 0x7f7f_7f7f))]);
        }
    }

    #[inline(always)]
    fn iq2_s(&mut self) {
        self.copy_halves(0);
        let tail = self.words(66);
        self.push_fields(&tail[2..], 0);
        for &high in &tail[..2] {
            self.push(&[move_bits(high, TWO_HIGH_BITS)]);
        }
        for (&indices, &signs) in self.eight_words(2).iter().zip(&self.eight_words(34)) {
            self.push(&[indices, move_bits(signs, ONE_BIT_PLANE)]);
        }
    }

    #[inline(always)]
    fn iq1_s(&mut self) {
        self.copy_halves(0);
        let pairs = self.words(34);
        for pair in pairs {
            self.push_bytes(each(pair, |pair| pair >> 12 & 7 | pair >> 24 & 0x70));
        }
        let high = |u: u32| {
            let minus = (u >> 15 & 1) * 0x0808_0808;
            u & 7 | u << 5 & 0x700 | u << 10 & 0x7_0000 | u << 15 & 0x700_0000 | minus
        };
        for pair in pairs {
            self.push(&[each(pair, |pair| high(pair) | high(pair >> 16) << 4)]);
        }
        self.push(&self.eight_words(2));
    }

    #[inline(always)]
    fn iq1_m(&mut self) {
        let [.., first, second] = self.words(40);
        let top_nibbles = |pair: u32| pair >> 12 & 15 | pair >> 24 & 0xf0;
        self.push_halves(zip(first, second, |a, b| top_nibbles(a) | top_nibbles(b) << 8));
        for pair in [first, second] {
            for shift in [0, 6, 16, 22] {
                self.push_bytes(each(pair, |pair| pair >> shift & 7 | pair >> shift << 1 & 0x70));
            }
        }
        for high in self.words(32) {
            self.push(&[move_bits(high, FOUR_HIGH_BITS)]);
        }
        self.push(&self.eight_words(0));
    }
}

impl<'a> Repacker<'a> {
    #[inline(always)]
    fn read<const ORDER: u8>(&self, at: usize) -> Quad {
        self.rows.lines::<ORDER>(self.start + at)
    }

    #[inline(always)]
    fn words(&self, at: usize) -> Quad {
        self.read::<AS_STORED>(at)
    }

    #[inline(always)]
    fn eight_words(&self, at: usize) -> [Line; 8] {
        bytemuck::cast([self.words(at), self.words(at + 16)])
    }

    #[inline(always)]
    fn nibbles(&self, at: usize) -> Quad {
        self.read::<NIBBLES>(at)
    }

    #[inline(always)]
    fn take(&mut self, bytes: usize) -> &'a mut [u8] {
        self.out.split_off_mut(..bytes).expect("a panel has room for its rows")
    }

    #[inline(always)]
    fn push<T: bytemuck::Pod>(&mut self, items: &[T]) {
        self.take(size_of_val(items)).copy_from_slice(bytemuck::cast_slice(items));
    }

    /// Appends the low byte of each word.
    #[inline(always)]
    fn push_bytes(&mut self, line: Line) {
        self.push(&from_fn::<_, PANEL, _>(|row| line[row] as u8));
    }

    /// Appends the low half of each word.
    #[inline(always)]
    fn push_halves(&mut self, line: Line) {
        self.push(&from_fn::<_, PANEL, _>(|row| line[row] as u16));
    }

    #[inline(always)]
    fn copy_halves(&mut self, at: usize) {
        self.push(&self.rows.items::<u16>(self.start + at));
    }

    /// A panel's minimum is always added, so one that ggml subtracts changes its sign.
    #[inline(always)]
    fn push_scale_and_subtracted_min(&mut self, pairs: Line) {
        self.push_halves(pairs);
        self.push_halves(each(pairs, |pair| pair >> 16 ^ 0x8000));
    }

    /// Appends each byte of each line, less `offset`.
    #[inline(always)]
    fn push_fields(&mut self, lines: &[Line], offset: u32) {
        for &line in lines {
            for byte in 0..4 {
                self.push_bytes(each(line, |word| (word >> (8 * byte)).wrapping_sub(offset)));
            }
        }
    }

    /// Appends the scales that lie in the top four bits of each block's word of signs.
    #[inline(always)]
    fn push_scales_of_words(&mut self, words: &[Line; 8]) {
        for &[even, odd] in words.as_chunks().0 {
            self.push_bytes(zip(even, odd, |even, odd| even >> 28 | odd >> 28 << 4));
        }
    }

    /// Makes room for a group's eight blocks, of this many lines each.
    #[inline(always)]
    fn take_blocks(&mut self, lines: usize) -> &'a mut [[u8; LINE_BYTES]] {
        self.take(8 * lines * LINE_BYTES).as_chunks_mut().0
    }

    /// Fills each block's lines from `first_line` with a stored field of 256 codes. Each run of `RUN`
    /// stored bytes gives first the lowest bits of every byte, then their next bits, and so on.
    #[inline(always)]
    fn write_plane<const BITS: usize, const RUN: usize>(
        &self,
        at: usize,
        blocks: &mut [[u8; LINE_BYTES]],
        first_line: usize,
    ) {
        let block_lines = blocks.len() / 8;
        // Each 32 stored bytes hold one field of several blocks.
        for chunk in 0..BITS {
            let (front, back) = (self.nibbles(at + 32 * chunk), self.nibbles(at + 32 * chunk + 16));
            for field in 0..8 / BITS {
                let block = match RUN {
                    32 => chunk * 8 / BITS + field,
                    _ => chunk / 2 * 4 + field * 2 + chunk % 2,
                };
                let (nibble, shift) = (field * BITS / 4 * 2, field * BITS % 4);
                let units = [&front[nibble], &front[nibble + 1], &back[nibble], &back[nibble + 1]];
                join_units::<BITS>(units, shift, &mut blocks[block * block_lines + first_line..]);
            }
        }
    }
}

/// Writes a block's plane from the `BITS` bits at `shift` in each nibble of its units.
#[inline(always)]
fn join_units<const BITS: usize>(units: [&Line; 4], shift: usize, out: &mut [[u8; LINE_BYTES]]) {
    let mask = 0x1111_1111 * ((1 << BITS) - 1);
    for (out, units) in out[..BITS].iter_mut().zip(units.chunks_exact(4 / BITS)) {
        let mut line = [0; PANEL];
        for (index, &&unit) in units.iter().enumerate() {
            add_shifted(&mut line, each(unit, |word| word >> shift & mask), index * BITS);
        }
        *out = bytemuck::cast(line);
    }
}

#[inline(always)]
fn each(line: Line, change: impl Fn(u32) -> u32) -> Line {
    zip(line, line, |word, _| change(word))
}

#[inline(always)]
fn zip(mut first: Line, second: Line, join: impl Fn(u32, u32) -> u32) -> Line {
    for row in 0..PANEL {
        first[row] = join(first[row], second[row]);
    }
    first
}

/// Permutes each word's bits; see [`ONE_BIT_PLANE`].
#[inline(always)]
fn move_bits<const N: usize>(mut line: Line, exchanges: [(u32, u32); N]) -> Line {
    const WITH_BIT: [u32; 5] = [0xaaaa_aaaa, 0xcccc_cccc, 0xf0f0_f0f0, 0xff00_ff00, 0xffff_0000];
    for (low, high) in exchanges {
        let mask = WITH_BIT[low as usize] & !WITH_BIT[high as usize];
        let distance = (1 << high) - (1 << low);
        line = each(line, |word| {
            let differing = (word ^ word >> distance) & mask;
            word ^ differing ^ differing << distance
        });
    }
    line
}

/// The plane of signs from four fields of seven bits, end to end.
#[inline(always)]
fn signs_of_word(words: Line) -> Line {
    sign_plane(each(words, |word| {
        word & 0x7f | word << 1 & 0x7f00 | word << 2 & 0x7f_0000 | word << 3 & 0x7f00_0000
    }))
}

/// The plane of signs from seven bits in each byte. The eighth sign is their parity.
#[inline(always)]
fn sign_plane(sevens: Line) -> Line {
    let signs = each(sevens, |sevens| {
        let parity = sevens ^ sevens >> 4;
        let parity = parity ^ parity >> 2;
        sevens | ((parity ^ parity >> 1) & 0x0101_0101) << 7
    });
    move_bits(signs, ONE_BIT_PLANE)
}
